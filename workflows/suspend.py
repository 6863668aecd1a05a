"""Suspend. A suspend that has begun always runs to the end, and "done" means that the pods are gone."""

from temporalio import workflow

from changeover.workflows.operation import OperationWorkflow
from changeover.workflows.timer import start_timer

with workflow.unsafe.imports_passed_through():
    from changeover.activities import prepare, suspend
    from changeover.api import requests
    from changeover.api.results import Result
    from changeover.lock.cleanups import DeletePods, DrainRequests, RequestSuspension, SaveWork
    from changeover.records import Start, Stop


@workflow.defn(name="Suspend")
class Suspend(OperationWorkflow):
    @workflow.run
    async def run(self, request: requests.Suspend) -> Result:
        async with self.locked(request) as plan:
            await start_timer(self, will_stop=bool(plan.stop))
            if plan.stop:
                await get_ready_to_stop(self, plan.stop, request)
                await stop_run(self, plan.stop)
        return self.result


async def get_ready_to_stop(op: OperationWorkflow, stop: Stop, request: requests.StopRequest) -> None:
    """Until the commit point, a refusal or a cancel leaves the job running."""
    if stop.notice == "jobs":
        stop.saving = await op.wait(prepare.prepare_notice, prepare.Prepare(stop=stop, request=request))
    if stop.saving.wait:
        stop.saving = await op.wait(prepare.await_checkpoint, stop)


async def stop_run(op: OperationWorkflow, stop: Stop, then: Start | None = None) -> None:
    """No cancel stops these steps. The first lists the rest in the lock, so that recovery can finish them."""
    op.commit()
    stop = (await op.do(suspend.commit_suspend, RequestSuspension(stop=stop, then=then))).stop
    if stop.notice == "jobs":
        await op.do(suspend.save_work, SaveWork(stop=stop))
    if stop.notice == "requests":
        await op.do(suspend.drain_requests, DrainRequests(stop=stop))
    await op.do(suspend.delete_pods, DeletePods(stop=stop))  # returns only when no pod is left
