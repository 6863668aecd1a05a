"""Suspend. A suspend that has begun always runs to the end, and "done" means that the pods are gone."""

from typing import Any

from temporalio import workflow

from changeover.activities import checkpoint, drain, prepare, suspend
from changeover.api import requests
from changeover.workflows.operation import OperationWorkflow
from changeover.workflows.runner import Runner


@workflow.defn(name="Suspend", sandboxed=False)
class Suspend(OperationWorkflow):
    @workflow.run
    async def run(self, *request: Any) -> dict[str, Any]:
        return await self.operate(requests.Suspend, request, stop, undo=undo_stop)


async def stop(runner: Runner) -> None:
    """Until `finish_stop`, a refusal or a cancel leaves the job running."""
    if runner.op.stop.notice == "jobs":
        await runner.do(prepare.prepare)
    if runner.op.stop.saving.wait:
        await runner.do(prepare.await_checkpoint)
    await finish_stop(runner)


async def finish_stop(runner: Runner) -> None:
    """From the commit point on. If this workflow is terminated, recovery runs the same steps."""
    runner.commit()
    if runner.op.stop.notice == "pods":
        await runner.do(suspend.commit_and_watch_pods)
    else:
        await runner.do(suspend.commit)
    if runner.op.stop.notice == "jobs":
        await runner.do(checkpoint.checkpoint)
    if runner.op.stop.notice == "requests":
        await runner.do(drain.drain_for_suspend)
    await runner.do(suspend.tear_down)  # returns only when no pod is left


async def undo_stop(runner: Runner) -> None:
    if runner.op.plan.stop and runner.op.phase == "planned":
        await runner.do(prepare.stand_down)
