"""GPUs that are only counted, for filling a cluster in the demo, the tests and the benchmarks."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass

from changeover.kinds import pods
from changeover.kube.client import Kube
from changeover.kube.view import View
from changeover.objects import Query


async def set_gpus(kube: Kube, node: str, resource: str, number: int | None) -> None:
    amount = {resource: None if number is None else str(number)}
    await kube.edit(Query("Node", name=node), None, lambda _: {"status": {"capacity": amount, "allocatable": amount}})


@dataclass
class Usage:
    most_asked: int = 0
    """By pods with or without a node."""
    most_held: int = 0
    gpu_seconds: float = 0


@asynccontextmanager
async def usage(kube: Kube, namespace: str) -> AsyncIterator[Usage]:
    """Follows a namespace's pods."""
    seen, clock = Usage(), asyncio.get_running_loop().time

    async def follow(view: View) -> None:
        while True:
            listed = [pod for pod in await view.list(Query("Pod", namespace)) if not pods.ended(pod)]
            asked, held, since = sum(pods.gpus(pod["spec"]) for pod in listed), pods.gpus_held(listed), clock()
            seen.most_asked, seen.most_held = max(seen.most_asked, asked), max(seen.most_held, held)
            await view.changed(0.5)
            seen.gpu_seconds += held * (clock() - since)

    async with View(kube) as view:
        following = asyncio.create_task(follow(view))
        try:
            yield seen
        finally:
            if not following.cancel():
                following.result()
