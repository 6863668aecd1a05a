"""The guard: the same care for a change that someone else has made. It never edits a spec."""

from temporalio import workflow

from changeover.workflows.operation import OperationWorkflow
from changeover.workflows.resume import start_run
from changeover.workflows.rollout import replace_cluster, wait_until_ready
from changeover.workflows.suspend import stop_run

with workflow.unsafe.imports_passed_through():
    from changeover.activities import prepare, rollout
    from changeover.api import requests
    from changeover.api.errors import Failed, Superseded
    from changeover.api.results import Result
    from changeover.lock.cleanups import ChangeSpec
    from changeover.records import Roll, Stop


@workflow.defn(name="Guard")
class Guard(OperationWorkflow):
    @workflow.run
    async def run(self, request: requests.Guard) -> Result:
        async with self.locked(request) as plan:
            if plan.roll:
                await guard_rollout(self, plan.roll)
            if plan.stop:
                await guard_suspend(self, plan.stop)
            if plan.start:
                await start_run(self, plan.start)
                self.result.summary = "its JobSet was made to follow it"
        return self.result


async def guard_rollout(op: OperationWorkflow, roll: Roll) -> None:
    await op.do(rollout.change_spec, ChangeSpec(roll=roll))  # it only detaches the old cluster
    try:
        release = await wait_until_ready(op, rollout.Release(roll=roll))
    except Superseded:
        raise
    except Failed as why:
        then = await op.wait(rollout.keep_gate_shut, rollout.Rejection(roll=roll, why=str(why)))
        raise Failed(f"{why}; the gate was kept shut until {then}") from None
    await replace_cluster(op, release)


async def guard_suspend(op: OperationWorkflow, stop: Stop) -> None:
    op.commit()  # whoever suspended it has decided for us
    if stop.saving.wait:
        stop.saving = await op.do(prepare.await_checkpoint, stop)
    await stop_run(op, stop)
