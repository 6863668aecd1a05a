"""Resume. A resumed TrainJob runs the images that it was created with."""

from typing import Any

from temporalio import workflow

from changeover.activities import lock as locking
from changeover.activities import resume, revive
from changeover.api import requests
from changeover.workflows.operation import OperationWorkflow
from changeover.workflows.runner import Runner
from changeover.workflows.suspend import finish_stop


@workflow.defn(name="Resume", sandboxed=False)
class Resume(OperationWorkflow):
    @workflow.run
    async def run(self, *request: Any) -> dict[str, Any]:
        return await self.operate(requests.Resume, request, start, undo=suspend_again)


async def start(runner: Runner) -> None:
    await unsuspend(runner)
    await runner.do(resume.await_running)  # fails if the images are not those that `unsuspend` saw
    while runner.op.plan.needs_quota:
        await runner.do(locking.step_aside)  # quota may take days, and must not block a suspend
        await runner.waiting_for_quota()
        await runner.do(resume.await_quota)
        if runner.op.plan.needs_quota:
            return
        await runner.do(locking.begin)
        await runner.do(resume.await_running)


async def unsuspend(runner: Runner) -> None:
    """A TrainJob keeps its JobSet, whose images Kubernetes lets nobody change. Only `adopt` replaces it."""
    if runner.op.plan.revive and runner.op.phase != "starting":
        runner.commit()
        await runner.do(revive.revive)
    if runner.op.phase != "starting":
        await runner.do(resume.await_rest)
    runner.commit()
    if runner.op.plan.adopt is not None:
        await runner.do(resume.adopt)
    await runner.do(resume.start)  # refuses a JobSet that was replaced, and unsuspends it if Trainer cannot
    runner.relax()


async def suspend_again(runner: Runner) -> None:
    """Only after a cancel. A job that merely failed to run in time is left to go on trying."""
    if not (runner.cancelled and runner.op.plan.suspended_at):
        return
    if runner.op.phase == "queued":  # it released the lock while it waited for quota
        await runner.do(locking.begin)
    await runner.do(resume.plan_suspending_again)
    if runner.op.plan.stop:
        await finish_stop(runner)
