"""Runs an operation's steps as Temporal activities.

Everything crosses as plain JSON, so these workflows work under any data converter.
"""

import asyncio
from collections.abc import Callable
from datetime import timedelta
from typing import Any

from temporalio import workflow
from temporalio.common import RetryPolicy
from temporalio.exceptions import ActivityError, ApplicationError

from changeover.activities import lock as locking
from changeover.api.errors import Failed, Refused
from changeover.api.requests import Model, ObjectRequest
from changeover.api.results import Result
from changeover.execution.activity import Step
from changeover.lock.lease import Overtaken
from changeover.records import Claim, Operation
from changeover.workflows.runner import Runner, Sequence

HEARTBEAT = timedelta(seconds=6)
RETRY = RetryPolicy(initial_interval=timedelta(milliseconds=200), maximum_interval=timedelta(seconds=5))
LONGEST_SETTLE = 2.0
_Cancel = workflow.ActivityCancellationType
_ERRORS: dict[str | None, type[Exception]] = {"Refused": Refused, "Failed": Failed, "Overtaken": Overtaken}


def parse(model: type[Model], arguments: tuple[Any, ...]) -> Any:
    """Bad input ends the workflow at once. Left to Temporal's converter, it would be retried for ever."""
    try:
        return model.parse(arguments[0] if len(arguments) == 1 else None)
    except Refused as error:
        raise ApplicationError(str(error), type="Refused", non_retryable=True) from None


def ticket() -> Claim:
    info = workflow.info()
    return Claim(workflow_id=info.workflow_id, run_id=info.run_id, started=info.workflow_start_time)


class InTemporal(Runner):
    step = ""

    async def do(self, step: Step, until: Callable[[], bool] | None = None) -> None:
        self.raise_if_cancelled()
        self.step = step.summary
        workflow.set_current_details(f"**{self.op.action} {self.op.result.target}**: {step.summary}")
        # A cleanup must not begin while the step that it cleans up after can still write.
        awaits_cancel = step.waits and workflow.patched("await-cancelled-steps")
        activity = workflow.start_activity(
            step.name,
            self.op.model_dump(mode="json", exclude_defaults=True),
            summary=step.summary,
            start_to_close_timeout=timedelta(days=30),
            heartbeat_timeout=HEARTBEAT,
            retry_policy=RETRY,
            cancellation_type=_Cancel.WAIT_CANCELLATION_COMPLETED if awaits_cancel else _Cancel.TRY_CANCEL,
        )
        while not activity.done():
            try:
                await workflow.wait_condition(lambda: activity.done() or bool(until and until()))
            except asyncio.CancelledError:
                self.cancelled = True
            abandon = (self.cancelled and not self.op.must_finish) or (until and until())
            if step.waits and abandon and not activity.done():
                activity.cancel()
                await asyncio.gather(activity, return_exceptions=True)
                self.raise_if_cancelled()
                return
        try:
            must_finish, self.op = self.op.must_finish, Operation.model_validate(activity.result())
            self.op.must_finish = must_finish
        except ActivityError as error:
            cause = error.cause if isinstance(error.cause, ApplicationError) else ApplicationError(str(error))
            raise _ERRORS.get(cause.type, Failed)(cause.message) from None

    async def waiting_for_quota(self) -> None:
        if (parent := workflow.info().parent) and workflow.memo_value("fleet", False):
            handle = workflow.get_external_workflow_handle(parent.workflow_id)
            await asyncio.gather(handle.signal("waiting", self.op.uid), return_exceptions=True)


def _new_operation(model: type[ObjectRequest], arguments: tuple[Any, ...]) -> Operation:
    request: ObjectRequest = parse(model, arguments)
    info = workflow.info()
    if given := [f for f in request.private if f != "checkpoint_command" and getattr(request, f, None)]:
        message = f"{given[0]} may hold secrets, which do not belong in Temporal; name a Secret in `staged`"
        raise ApplicationError(message, type="Refused", non_retryable=True)
    if "object" not in workflow.memo():
        workflow.upsert_memo(request.memo())
    result = Result(
        operation=request.action,
        target=request.target,
        namespace=request.namespace,
        started_at=ticket().started,
    )
    op = Operation(id=info.run_id, action=request.action, input=request.json_value(), ticket=ticket(), result=result)
    # Requests that waited for a worker all start at once. Each leaves time for earlier ones to join the queue.
    late = (workflow.now() - info.workflow_start_time).total_seconds()
    op.settle = 0 if info.parent else min(late, LONGEST_SETTLE)
    return op


class OperationWorkflow:
    """What the workflows that act on one object share."""

    _runner: InTemporal | None = None

    @workflow.query
    def status(self) -> dict[str, Any]:
        """The step that runs now, and whether a cancel could still undo the operation."""
        if not self._runner:
            return {}
        op, step = self._runner.op, self._runner.step
        return {"operation": op.action, "target": op.result.target, "step": step, "can_be_undone": not op.must_finish}

    async def operate(
        self, model: type[ObjectRequest], arguments: tuple[Any, ...], body: Sequence, undo: Sequence
    ) -> dict[str, Any]:
        """The frame of every operation: take the lock and plan, do the body, undo it if it fails, leave."""
        self._runner = InTemporal(_new_operation(model, arguments))

        async def planned(runner: Runner) -> None:
            await runner.do(locking.begin)
            if runner.op.plan.idle:
                runner.op.result.outcome, runner.op.result.summary = "unchanged", runner.op.plan.idle
            else:
                await body(runner)

        return conclude(await self._runner.run(planned, undo))


def conclude(result: Result) -> dict[str, Any]:
    value = result.model_dump(mode="json", exclude_none=True)
    if result.outcome in ("refused", "failed", "cancelled"):
        kind = "Refused" if result.outcome == "refused" else "Failed"
        raise ApplicationError(f"{result.target}: {result.summary}", value, type=kind, non_retryable=True)
    return value
