"""Resume. A resumed TrainJob runs the images that it was created with."""

from temporalio import workflow

from changeover.workflows.operation import OperationWorkflow
from changeover.workflows.steps import Cancelled, TimedOut
from changeover.workflows.suspend import stop_run

with workflow.unsafe.imports_passed_through():
    from changeover.activities import lock, resume, running
    from changeover.api import requests
    from changeover.api.errors import Failed, Refused
    from changeover.api.results import Data, Result, Stopped
    from changeover.lock.cleanups import AdoptRuntime, AwaitLastRun, ClearFailure, SetImage, Unsuspend
    from changeover.lock.facts import Unsuspended
    from changeover.lock.record import Phase
    from changeover.records import Start
    from changeover.words import span


@workflow.defn(name="Resume")
class Resume(OperationWorkflow):
    @workflow.run
    async def run(self, request: requests.Resume) -> Result:
        async with self.locked(request) as plan:
            if plan.start:
                before = await start_run(self, plan.start)
                try:
                    await wait_until_running(self, before, plan.start.timeout)
                except Cancelled as cancel:
                    if before.suspended_at and await suspend_again(self):
                        raise Cancelled(f"{cancel}; it is suspended") from None
                    raise
        return self.result


async def start_run(op: OperationWorkflow, start: Start) -> Unsuspended:
    """A TrainJob keeps its JobSet, whose images Kubernetes lets nobody change. Only --adopt-runtime replaces it."""
    if start.revive:
        op.commit()
        await op.do(resume.clear_failure, ClearFailure(start=start))
    await op.wait(resume.await_last_run, AwaitLastRun(start=start))
    op.commit()
    if start.image:
        await op.do(resume.set_image, SetImage(start=start))
    if start.adopt is not None:
        await op.do(resume.adopt_runtime, AdoptRuntime(start=start))
    return await op.do(resume.unsuspend, Unsuspend(start=start))  # notes the images, and refuses a replaced JobSet


async def wait_until_running(op: OperationWorkflow, before: Unsuspended, timeout: float) -> None:
    """Fails if the new pods' images are not those of `before`. A job that is merely late is left to go on trying."""
    while True:
        op.enter(Phase.STARTING)
        try:
            run = await op.wait(running.await_running, before, timeout)
        except TimedOut as waiting:
            why = "; ".join(filter(None, [str(waiting), await op.do(running.find_rejection, Data())]))
            raise Failed(f"it was resumed, and does not run after {span(timeout)}: {why}") from None
        run.add_to(op.result)
        if run.state != "needs quota" or not await wait_for_quota(op, timeout):
            return


async def wait_for_quota(op: OperationWorkflow, timeout: float) -> bool:
    """Without the lock, since quota may take days and must not block a suspend. True once it has both."""
    await op.do(lock.give_up_lock, Data())
    op.enter(Phase.QUEUED)
    await tell_fleet_that_it_waits(op)
    try:
        admitted = await op.poll(running.check_quota, Data(), timeout)
    except TimedOut as waiting:
        op.result.summary = f"still {waiting}"
        return False
    if admitted:
        await take_lock_again(op)
    else:
        op.result.summary = "it was suspended again while it waited for quota"
    return admitted


async def take_lock_again(op: OperationWorkflow) -> None:
    await op.poll(lock.take_lock_again, lock.TakeLockAgain(result=op.result, requester=op.requester))


async def tell_fleet_that_it_waits(op: OperationWorkflow) -> None:
    """So that the fleet starts another in its place."""
    if (parent := workflow.info().parent) and workflow.memo_value("fleet", False):
        fleet = workflow.get_external_workflow_handle(parent.workflow_id)
        await op.try_to(fleet.signal("waiting", op.operation.uid))


async def suspend_again(op: OperationWorkflow) -> bool:
    """For a resume that is cancelled before the job runs. False if it cannot be."""
    has_lock = op.phase is not Phase.QUEUED
    op.enter(Phase.UNDOING)
    if not has_lock:
        await take_lock_again(op)
    try:
        if again := await op.do(running.plan_suspending_again, Data()):
            op.result.stopped = Stopped(pods=again.pods, gpus=again.gpus)
            await stop_run(op, again.stop)
    except Refused as error:
        op.result.note(f"it could not be suspended again: {error}")
        return False
    op.result.started = None
    return True
