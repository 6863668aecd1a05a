"""Runs the background loops in each of the worker's namespaces, and sums up how they fare."""

import asyncio
from collections.abc import Callable

from temporalio.worker import Worker

from changeover import metrics
from changeover.kube.client import Kube
from changeover.worker.cordon_loop import CordonLoop
from changeover.worker.drain_loop import DrainLoop
from changeover.worker.guard_loop import GuardLoop
from changeover.worker.loop import Loop
from changeover.worker.recovery_loop import RecoveryLoop
from changeover.worker.upgrade import take_over_old_runs


async def _take_over_when(old_format_seen: asyncio.Event, worker: Worker) -> None:
    """A worker of the earlier release may still have been running when this one started."""
    while await old_format_seen.wait():
        await take_over_old_runs(worker)
        await asyncio.sleep(10)
        old_format_seen.clear()


class Loops:
    def __init__(self, kube: Kube, scopes: Callable[[], list[str]], guard_cap: float | None, drain_cap: float) -> None:
        self._kube, self._scopes, self._guard_cap, self._drain_cap = kube, scopes, guard_cap, drain_cap
        self._recovery: dict[str, RecoveryLoop] = {}
        self._others: list[Loop] = []

    @property
    def serving(self) -> bool:
        """Whether at least one namespace can be read."""
        return any(loop.serving for loop in self._recovery.values())

    def problems(self) -> list[str]:
        loops: list[Loop] = [*self._recovery.values(), *self._others]
        return [f"{loop.name}: {problem}" for loop in loops for problem in loop.problems.values()]

    async def run(self, worker: Worker) -> None:
        self._recovery, self._others = {}, [CordonLoop(self._kube, worker, "")]
        old_format_seen = asyncio.Event()
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(_take_over_when(old_format_seen, worker))
            tasks.create_task(self._others[0].run())
            while True:  # the embedded worker gains namespaces as it is used
                for scope in set(self._scopes()) - self._recovery.keys():
                    self._recovery[scope] = RecoveryLoop(self._kube, worker, scope, old_format_seen.set)
                    tasks.create_task(self._recovery[scope].run())
                    if self._guard_cap is not None:
                        for kind, cap in ((GuardLoop, self._guard_cap), (DrainLoop, self._drain_cap)):
                            self._others.append(kind(self._kube, worker, scope, cap))
                            tasks.create_task(self._others[-1].run())
                metrics.OLDEST_HOLD.set(max((loop.oldest for loop in self._recovery.values()), default=0))
                await asyncio.sleep(1)
