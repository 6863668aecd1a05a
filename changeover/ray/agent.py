"""The agent: our small job inside a Ray cluster, which does what Ray's HTTP API cannot. Its code is in `in_ray`.

It starts, looks around and reports through its log. It changes nothing until it is told to go, and takes its
changes back when it is stopped.
"""

import json
import shlex
import time
from functools import cache
from importlib.resources import files
from typing import Literal

from changeover.objects import Obj, dig
from changeover.ray.dashboard import Ray

Task = Literal["Checkpoint", "Drain"]
PREFIX = "changeover-"
MOST_STARTS = 5
_PYTHON = 'exec "$(command -v python || command -v python3)"'  # an image may have either name alone
_REPORT = "changeover: "
# Each task's name in its jobs' ids, and its modules, each after those that it imports.
_TASKS = {
    "Checkpoint": ("notice", ("actors", "processes", "storage", "tune", "driver", "train", "checkpoint")),
    "Drain": ("drain", ("traffic", "replicas", "drain")),
}


@cache
def _source(module: str) -> str:
    return (files("changeover.ray.in_cluster") / f"{module}.py").read_text()


class Agent:
    """One task of one operation. If someone stops its Ray job, or it is killed, it is started again."""

    def __init__(self, ray: Ray, operation: str, task: Task, /, **settings: object) -> None:
        self.ray, self._task, self._settings = ray, task, settings
        self._name, self._starts = f"{PREFIX}{_TASKS[task][0]}-{operation}", 1
        self._checked_at = time.monotonic()
        if task == "Drain":
            self._settings["name"] = self._name

    @property
    def job(self) -> str:
        return self._name if self._starts == 1 else f"{self._name}-{self._starts}"

    async def _find(self) -> Obj | None:
        """Its Ray job, passing over those that were cut short. None if it has yet to be started."""
        while (job := await self.ray.job(self.job)) and self._starts < MOST_STARTS:
            if job["status"] not in ("STOPPED", "FAILED") or "error" in await self._last_report():
                break
            self._starts += 1
        return job

    async def start(self) -> None:
        """Does nothing if it runs, or has run to its end."""
        if await self._find():
            return
        sources = {module: _source(module) for module in _TASKS[self._task][1]}
        order = {"task": self._task, "go": f"gcs://{self._name}.zip", "settings": self._settings, "sources": sources}
        await self.ray.submit(self.job, f"{_PYTHON} -c {shlex.join([_source('main'), json.dumps(order)])}")

    async def go(self, **order: object) -> None:
        # An uploaded package is the one message that the dashboard lets us send to a running job.
        await self.ray.put_package(f"{self._name}.zip", json.dumps(order).encode())

    async def tell(self, word: str, **details: object) -> None:
        """It replaces the last message with the same word."""
        await self.ray.put_package(f"{self._name}-{word}.zip", json.dumps(details).encode())

    async def exists(self) -> bool:
        return bool(await self.ray.job(self._name))

    async def stop(self) -> None:
        if await self._find():
            await self.ray.stop(self.job)

    async def report(self) -> Obj:
        """The latest report, or {} if there is none at the moment. One with "error" is the last."""
        if time.monotonic() - self._checked_at > 1:
            await self.start()
            self._checked_at = time.monotonic()
            if self._starts == MOST_STARTS and dig(await self._find(), "status") in ("STOPPED", "FAILED"):
                return {"error": f"it was stopped or killed {MOST_STARTS} times"}
        return await self._last_report()

    async def _last_report(self) -> Obj:
        for line in reversed((await self.ray.log(self.job)).split("\n")[:-1]):
            if line.startswith(_REPORT):
                return dict(json.loads(line.removeprefix(_REPORT)))
        return {}


async def user_jobs(cluster: Ray, only: str | None) -> list[Obj]:
    """The RayJob's own job, or all on the cluster that are not ours. A bare driver has no submission id."""
    listed = [found for found in [await cluster.job(only)] if found] if only else await cluster.jobs()
    return [job for job in listed if not (job["submission_id"] or "").startswith(PREFIX)]
