"""The guard: the same care for a change that someone else has made. It never edits a spec."""

from temporalio import workflow

from changeover.workflows.canary import RollingWorkflow, run_canary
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
class Guard(RollingWorkflow):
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


async def guard_rollout(op: RollingWorkflow, roll: Roll) -> None:
    await op.do(rollout.change_spec, ChangeSpec(roll=roll))  # it only detaches the old cluster
    try:
        if roll.held_back:
            raise Failed(roll.held_back)
        release = await wait_until_ready(op, rollout.Release(roll=roll))
        if not release.has_traffic:
            await run_canary(op, release)
    except Superseded:
        raise
    except Failed as why:
        await op.do(rollout.reject, rollout.Rejection(roll=roll, why=str(why)))
        raise
    await replace_cluster(op, release)


async def guard_suspend(op: RollingWorkflow, stop: Stop) -> None:
    op.commit()  # whoever suspended it has decided for us
    if stop.saving.wait:
        stop.saving = await op.do(prepare.await_checkpoint, stop)
    await stop_run(op, stop)
