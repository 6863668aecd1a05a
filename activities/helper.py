"""Our small job inside a Ray cluster, which does what Ray's HTTP API cannot. Its code is in `in_ray`.

It starts, looks around and reports through its log. It changes nothing until it is told to go, and takes its
changes back when it is stopped.
"""

import json
import shlex
from contextlib import suppress
from functools import cache
from importlib.resources import files
from typing import Literal

from changeover.activities.kube import ApiError
from changeover.activities.ray import ENDED, Ray
from changeover.activities.step import Context
from changeover.activities.view import Reader
from changeover.kinds import pods, ray
from changeover.objects import Obj
from changeover.records import Pin

Task = Literal["Checkpoint", "Drain"]
PREFIX = "changeover-"
_REPORT = "changeover: "


@cache
def _source(task: Task) -> str:
    folder = files("changeover.activities.in_ray")
    return "\n".join((folder / f"{module}.py").read_text() for module in (task.lower(), "main"))


class Helper:
    def __init__(self, ray: Ray, operation: str, task: Task) -> None:
        self.ray, self._task = ray, task
        self._job = f"{PREFIX}{task.lower()}-{operation}"

    async def start(self, **settings: object) -> None:
        order = json.dumps({"task": self._task, "go": f"gcs://{self._job}.zip", "settings": settings})
        await self.ray.submit(self._job, shlex.join(["python", "-c", _source(self._task), order]))

    async def go(self) -> None:
        # An uploaded package is the one message that the dashboard lets us send to a running job.
        await self.ray.put_package(f"{self._job}.zip")

    async def stop(self) -> None:
        await self.ray.stop(self._job)

    async def report(self) -> Obj:
        """The latest report, or {} while it starts. One with "error" is the last."""
        for line in reversed((await self.ray.log(self._job)).split("\n")[:-1]):
            if line.startswith(_REPORT):
                return dict(json.loads(line.removeprefix(_REPORT)))
        return {}

    async def exists(self) -> bool:
        return bool(await self.ray.job(self._job))

    async def died(self) -> bool:
        job = await self.ray.job(self._job)
        return not job or job["status"] in ENDED


async def cluster_pods(ctx: Context, cluster: Pin, reader: Reader | None = None) -> list[Obj]:
    return await ctx.pods([ray.selector([cluster.name])], reader)


async def reach(ctx: Context, cluster: Pin, reader: Reader | None = None) -> Ray | None:
    """None if the cluster has no running head."""
    head = ray.head(await cluster_pods(ctx, cluster, reader), cluster.name)
    running = head and not pods.ended(head) and head["status"].get("podIP")
    return await Ray.connect(ctx.kube, head) if head and running else None


async def dismiss(ctx: Context, cluster: Pin, task: Task) -> None:
    """Stops a helper if Ray can be reached. One that is left behind does no harm, and ends with its cluster."""
    with suppress(ApiError):
        if found := await reach(ctx, cluster):
            await Helper(found, ctx.op.id, task).stop()
