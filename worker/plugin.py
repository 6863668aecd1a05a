"""Adds Changeover to a Temporal worker: ours, or one that a team already runs."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import replace

from temporalio.plugin import SimplePlugin
from temporalio.worker import Worker, WorkflowRunner
from temporalio.worker.workflow_sandbox import SandboxedWorkflowRunner

from changeover.kube import kubeconfig
from changeover.kube.client import Kube
from changeover.worker.activities import Activities
from changeover.worker.input_check import InputCheck
from changeover.worker.loops import Loops
from changeover.worker.upgrade import take_over_old_runs
from changeover.workflows import evacuate, fleet, guard, recover, restart, resume, rollout, scheduled, suspend, timer

WORKFLOWS = [
    suspend.Suspend,
    resume.Resume,
    restart.Restart,
    rollout.Rollout,
    guard.Guard,
    timer.Timer,
    fleet.Fleet,
    evacuate.Evacuate,
    scheduled.Scheduled,
    recover.Recover,
]


_SHARED_BY_RUNS = ("changeover.kinds", "changeover.workflows.steps", "changeover.workflows.operation")
"""They keep no state, so the sandbox need not load them again for every run. Checking a request imports the first."""


def with_shared_modules(runner: WorkflowRunner | None) -> WorkflowRunner:
    runner = runner or SandboxedWorkflowRunner()
    if not isinstance(runner, SandboxedWorkflowRunner):
        return runner
    return replace(runner, restrictions=runner.restrictions.with_passthrough_modules(*_SHARED_BY_RUNS))


class ChangeoverPlugin(SimplePlugin):
    """Pass it to `Worker(..., plugins=[ChangeoverPlugin()])`.

    `namespaces` limits the worker to those. `guard_cap` is the most seconds that a guarded job gets to save when
    someone else suspends it, and None turns the guard off. `drain_cap` is the most seconds that it may block a drain.
    """

    def __init__(
        self,
        *,
        namespaces: Sequence[str] = (),
        guard_cap: float | None = 60,
        drain_cap: float = 1800,
        cluster: kubeconfig.Cluster | None = None,
        aliases: Sequence[str] = (),
    ) -> None:
        self.kube = Kube(cluster or kubeconfig.require(), namespaces, aliases)
        self.loops = Loops(self.kube, self.scopes, guard_cap, drain_cap)
        activities = Activities(self.kube).all()
        super().__init__(
            "changeover",
            workflows=WORKFLOWS,
            activities=activities,
            interceptors=[InputCheck()],
            workflow_runner=with_shared_modules,
        )

    def scopes(self) -> list[str]:
        """The namespaces to watch, where "" is all."""
        return list(self.kube.namespaces or [""])

    async def run_worker(self, worker: Worker, next: Callable[[Worker], Awaitable[None]]) -> None:
        async with self.kube:
            await take_over_old_runs(worker)  # before this worker polls, and gets tasks that it cannot replay
            loops = asyncio.create_task(self.loops.run(worker))
            try:
                await next(worker)
            finally:
                loops.cancel()
                await asyncio.gather(loops, return_exceptions=True)


class PersonalPlugin(ChangeoverPlugin):
    def scopes(self) -> list[str]:
        """A person's kubeconfig is seldom allowed to watch the whole cluster."""
        return sorted(self.kube.visited)
