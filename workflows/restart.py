"""Restart: a suspend and a resume under one lock or, for a RayService, a rollout of the same spec."""

from temporalio import workflow

from changeover.workflows.canary import RollingWorkflow
from changeover.workflows.resume import start_run, wait_until_running
from changeover.workflows.rollout import bring_up, change_spec, replace_cluster
from changeover.workflows.suspend import get_ready_to_stop, stop_run

with workflow.unsafe.imports_passed_through():
    from changeover.api import requests
    from changeover.api.results import Result


@workflow.defn(name="Restart")
class Restart(RollingWorkflow):
    @workflow.run
    async def run(self, request: requests.Restart) -> Result:
        async with self.locked(request) as plan:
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
