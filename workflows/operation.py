"""What every operation on one object does around its own steps: lock and plan, undo on failure, and release."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

from temporalio import workflow
from temporalio.exceptions import ApplicationError

from changeover.workflows.steps import Cancelled, Steps, seconds_since

with workflow.unsafe.imports_passed_through():
    from changeover.activities import cleanup, lock
    from changeover.api.errors import Failed, Refused
    from changeover.api.requests import ObjectRequest, StartOptions
    from changeover.api.results import CanaryStep, Data, Status
    from changeover.execution.activity import Activity
    from changeover.lock.held import LockLost
    from changeover.lock.record import Claim, Operation, Phase, Requester
    from changeover.records import Plan, Start

MOST_LATENESS = 2.0


def own_claim() -> Claim:
    info = workflow.info()
    # A reset or an upgrade goes on with the same operation. A retry, or a cron schedule's next run, is a new one.
    anew = info.attempt > 1 or info.cron_schedule
    operation_id = info.original_execution_run_id if anew else info.first_execution_run_id
    return Claim(id=operation_id, workflow_id=info.workflow_id, run_id=info.run_id, started=info.workflow_start_time)


class OperationWorkflow(Steps):
    canary: CanaryStep | None = None

    @workflow.query
    def status(self) -> Status:
        return Status(
            operation=self.operation.action,
            target=self.operation.target,
            phase=self.phase,
            step=self.step,
            waiting_for=self.waiting_for,
            can_be_undone=not self.phase.must_finish,
            canary=self.canary,
        )

    @workflow.signal
    def wake(self) -> None:
        """Workers send this when the lock that it waits for is free."""
        self.woken = True

    @asynccontextmanager
    async def locked(self, request: ObjectRequest, after: Activity[Data, None] | None = None) -> AsyncIterator[Plan]:
        """Gives the plan. If the body fails or is cancelled before its commit point, the lock's cleanups undo it.

        `after` is a check that must pass first, which is waited for without the lock.
        """
        self._accept(request)
        try:
            if after:
                await self.poll(after, Data())
            yield await self._lock_and_plan(request)
        except (Refused, Failed, Cancelled) as error:
            await self._give_up(error)
        except LockLost:
            await self._finish_earlier_run()
        await self._release(request)
        if self.result.outcome in ("refused", "failed", "cancelled"):
            kind = "Refused" if self.result.outcome == "refused" else "Failed"
            message = f"{self.result.target}: {self.result.summary}"
            raise ApplicationError(message, self.result.json_value(), type=kind, non_retryable=True)

    def _accept(self, request: ObjectRequest) -> None:
        operation = Operation(
            claim=own_claim(), action=request.action, target=request.target, namespace=request.namespace
        )
        self.begin(operation)
        self.requester, self._is_recorded = Requester.of(request, operation.claim), False
        if given := [f for f in request.private if f != "checkpoint_command" and getattr(request, f, None)]:
            message = f"{given[0]} may hold secrets, which do not belong in Temporal; name a Secret in `staged`"
            raise ApplicationError(message, type="Refused", non_retryable=True)
        if "object" not in workflow.memo():
            workflow.upsert_memo(request.memo())

    async def _lock_and_plan(self, request: ObjectRequest) -> Plan:
        info = workflow.info()
        # Requests that waited for a worker all start at once. Each leaves time for earlier ones to join the queue.
        lateness = 0 if info.parent else min(seconds_since(info.workflow_start_time), MOST_LATENESS)
        follows_upgrade = self.operation.claim.id != info.original_execution_run_id
        if not follows_upgrade:
            with suppress(LockLost):  # which shows that this run follows a reset
                return await self._take_lock(lock.TakeLock(request=request, lateness=lateness))
        return await self._go_on_from_earlier_run(request, follows_upgrade)

    async def _go_on_from_earlier_run(self, request: ObjectRequest, follows_upgrade: bool) -> Plan:
        """What that run began is finished, or else undone and begun again."""
        found = await self._finish_earlier_run()
        if not found or (self.result.outcome == "cancelled" and (follows_upgrade or not self._is_recorded)):
            self.enter(Phase.QUEUED)
            self._is_recorded = False
            return await self._take_lock(lock.TakeLock(request=request, again=True))
        has_yet_to_run = self.result.started and not (self._is_recorded or self.result.summary)
        if has_yet_to_run and isinstance(request, StartOptions):
            return Plan(start=Start(timeout=request.ready_timeout))
        return Plan()

    async def _take_lock(self, order: lock.TakeLock) -> Plan:
        planned = await self.poll(lock.take_lock, order)
        self.result = planned.result
        self.enter(Phase.PREPARING)
        if planned.plan.idle:
            self.result.outcome, self.result.summary = "unchanged", planned.plan.idle
        return planned.plan

    async def _finish_earlier_run(self) -> bool:
        """Takes its result. False if it left no trace."""
        self.enter(Phase.COMMITTED)
        earlier = await self.poll(cleanup.finish_earlier_run, Data())
        self._is_recorded = earlier.has_ended
        if earlier.result:
            self.result = earlier.result
        else:
            self.result.outcome, self.result.summary = "failed", "its lock expired, and it was released"
        return bool(earlier.result)

    async def _give_up(self, error: Exception) -> None:
        self.result.outcome = "cancelled" if isinstance(error, Cancelled) else "failed"
        self.result.outcome = "refused" if isinstance(error, Refused) else self.result.outcome
        self.result.summary = str(error)
        if isinstance(error, Cancelled) and self.result.started:
            self.result.summary += "; it has been started, and nobody waits for it to run"
        if self.phase is Phase.QUEUED:
            return
        self.enter(Phase.UNDOING)
        try:
            self.result = await self.do(cleanup.undo, cleanup.Undo(result=self.result, cleanups=self.to_undo))
        except LockLost:
            await self._finish_earlier_run()

    async def _release(self, request: ObjectRequest) -> None:
        if self._is_recorded:
            return
        self.result.finish(workflow.now())
        self.cancel_requested = False
        if self.phase is not Phase.QUEUED:  # an operation that never had the lock has nothing that must be recorded
            self.enter(Phase.COMMITTED)
        with suppress(Refused, Failed, Cancelled):
            outcome = lock.Outcome(result=self.result, requester=self.requester, uid=request.uid)
            stale_timers = await self.do(lock.release_lock, outcome) or []
            parent = workflow.info().parent
            for timer in (timer for timer in stale_timers if not parent or timer != parent.workflow_id):
                await self.try_to(workflow.get_external_workflow_handle(timer).cancel())
