"""Restart: a suspend and a resume under one lock or, for a RayService, a rollout of the same spec."""

from temporalio import workflow

from changeover.workflows.canary import RollingWorkflow
from changeover.workflows.resume import start_run, wait_until_running
from changeover.workflows.rollout import bring_up, change_spec, replace_cluster
from changeover.workflows.suspend import get_ready_to_stop, stop_run

with workflow.unsafe.imports_passed_through():
    from changeover.activities import move, prepare
    from changeover.api import requests
    from changeover.api.results import Data, Result
    from changeover.records import Move


@workflow.defn(name="Restart")
class Restart(RollingWorkflow):
    @workflow.run
    async def run(self, request: requests.Restart) -> Result:
        async with self.locked(request, after=prepare.check_idle if request.when_idle else None) as plan:
            if plan.stop and request.when_idle:  # a job may have come while it waited for the lock
                await self.poll(prepare.check_idle, Data())
            if plan.move:
                await move_workers(self, plan.move)
            if plan.roll:
                release = await change_spec(self, plan.roll, request)
                release = await bring_up(self, release)
                await replace_cluster(self, release)
            if plan.stop:
                await get_ready_to_stop(self, plan.stop, request)
                await stop_run(self, plan.stop, then=plan.start)
            if plan.start:
                before = await start_run(self, plan.start)
                await wait_until_running(self, before, plan.start.timeout)
        return self.result


async def move_workers(op: RollingWorkflow, planned: Move) -> None:
    """The old workers go only when others have their replicas, and their own requests have finished."""
    await op.require(move.add_replacements, planned, planned.roll.ready_timeout, "the new workers did not serve in")
    op.commit()
    await op.do(move.commit_move, Data())
