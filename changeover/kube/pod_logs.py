"""Sees a job's checkpoints in its pods' logs, by the line that `--checkpoint-log` names."""

import asyncio
import math
from datetime import datetime

from changeover.api.errors import Refused
from changeover.kube.client import ApiError, Kube
from changeover.objects import Obj, age, annotation, name
from changeover.plans import containers
from changeover.plans.work import Work
from changeover.records import Saving

HISTORY_LINES = 20_000
FOLLOWED = 32
"""How many pods' logs are read. Jobs log from their first rank or their last, so half are taken from each end."""


def followed(running: list[Obj]) -> list[Obj]:
    def rank(pod: Obj) -> tuple[int, str]:
        return int(annotation(pod, "batch.kubernetes.io/job-completion-index") or 0), name(pod)

    ranked = sorted(running, key=rank)
    return ranked if len(ranked) <= FOLLOWED else ranked[: FOLLOWED // 2] + ranked[-FOLLOWED // 2 :]


async def logged_saves(kube: Kube, pod: Obj, container: str, text: str) -> list[datetime]:
    return [at async for at, line in kube.log(pod, container=container, tailLines=str(HISTORY_LINES)) if text in line]


async def history(kube: Kube, running: list[Obj], saving: Saving) -> Work:
    """The age and rhythm of the saves so far. It is for messages: `next_save` decides, by the nodes' own clocks."""
    assert saving.log
    reads = (logged_saves(kube, pod, containers.trainer(pod)["name"], saving.log) for pod in followed(running))
    try:
        by_pod = await asyncio.gather(*reads)
    except ApiError as error:
        if error.transient:
            raise
        raise Refused(f"--checkpoint-log needs its pods' logs: {error}") from None
    # Ranks may tell of one checkpoint seconds apart, so the rhythm is one pod's: that which told of one last.
    times = [at.timestamp() for at in max(by_pod, key=lambda saves: saves[-1:], default=[])]
    last = max(0, kube.now().timestamp() - max(times)) if times else None
    loss = (
        last if last is not None else max((age(pod["status"]["startTime"], kube.now()) for pod in running), default=0)
    )
    ready = saving.max_loss == "any" or loss <= saving.max_loss
    return Work(periodic=True, age=last, times=times, loss=loss, ready=ready)


async def next_save(kube: Kube, running: list[Obj], text: str, within: float, timeout: float) -> datetime | None:
    """When a pod logged a save: one from the last `within` seconds, or else the next. None if none comes in time."""

    async def follow(pod: Obj) -> datetime:
        params = {"container": containers.trainer(pod)["name"], "sinceSeconds": str(max(1, math.floor(within)))}
        if earlier := [at async for at, line in kube.log(pod, **params) if text in line] if within > 1 else []:
            return earlier[-1]
        async for at, line in kube.log(pod, timeout + 5, follow="true", **params | {"sinceSeconds": "1"}):
            if text in line:
                return at
        raise ApiError(410, f"the log of pod {name(pod)} has ended")

    tasks = [asyncio.create_task(follow(pod)) for pod in followed(running)]
    try:
        done, _ = await asyncio.wait(tasks, timeout=max(1, timeout), return_when=asyncio.FIRST_COMPLETED)
        return max((task.result() for task in done), default=None)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
