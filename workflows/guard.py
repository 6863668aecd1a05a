"""The guard: the same care for a change that someone else has made. It never edits a spec."""

from typing import Any

from temporalio import workflow

from changeover.activities import prepare
from changeover.api import requests
from changeover.workflows.operation import OperationWorkflow
from changeover.workflows.restart import undo_roll_or_stop
from changeover.workflows.resume import unsuspend
from changeover.workflows.rollout import roll
from changeover.workflows.runner import Runner
from changeover.workflows.suspend import finish_stop


@workflow.defn(name="Guard", sandboxed=False)
class Guard(OperationWorkflow):
    @workflow.run
    async def run(self, *request: Any) -> dict[str, Any]:
        return await self.operate(requests.Guard, request, guard, undo=undo_roll_or_stop)


async def guard(runner: Runner) -> None:
    if runner.op.plan.roll:
        await roll(runner)
    elif runner.op.plan.stop:
        runner.commit()  # whoever suspended it has passed the commit point for us
        if runner.op.stop.saving.wait:
            await runner.do(prepare.await_checkpoint)
        await finish_stop(runner)
    else:
        await unsuspend(runner)
        runner.op.result.summary = "its JobSet was made to follow it"
