"""How an operation's workflow runs an activity, sleeps, keeps a deadline and takes a cancel."""

import asyncio
import math
from collections.abc import Awaitable, Callable
from datetime import datetime, timedelta

from temporalio import workflow
from temporalio.common import RetryPolicy
from temporalio.exceptions import ActivityError, ApplicationError

with workflow.unsafe.imports_passed_through():
    from pydantic import BaseModel

    from changeover.api.errors import Failed
    from changeover.api.results import Result
    from changeover.execution.activity import ERRORS, Activity, Reply
    from changeover.lock.cleanups import AnyCleanup
    from changeover.lock.facts import Fact
    from changeover.lock.record import Operation, Phase
    from changeover.words import span

HEARTBEAT_TIMEOUTS = (timedelta(seconds=6), timedelta(minutes=2))
"""The first and the longest. Each that runs out doubles the next, so that a starved worker still gets to the end."""
RETRY = RetryPolicy(
    initial_interval=timedelta(milliseconds=200),
    maximum_interval=timedelta(seconds=5),
    non_retryable_error_types=["TemporalTimeout:Heartbeat"],
)
FIRST_LOOK = 1.0
"""However short its deadline, an activity gets this long."""
LAST_LOOK = 10.0
"""A deadline can pass while no worker runs. The activity then gets this long to see whether its wait is over."""


class Cancelled(Exception):
    """A cancel has arrived while the operation can still be undone."""


class TimedOut(Exception):
    """A deadline has passed. The message is what was still waited for."""


def seconds_since(moment: datetime) -> float:
    return (workflow.now() - moment).total_seconds()


def check_interval(waited: float) -> float:
    """How long to sleep between two checks: 2 s after ten seconds, 3 min after an hour, 15 min after a day."""
    return max(0.5, min(waited / 5, 3 * math.sqrt(waited)))


class Steps:
    operation: Operation
    result: Result

    def __init__(self) -> None:
        self.step, self.waiting_for = "", ""
        self.cancel_requested = False
        self.woken = False
        """Ends the present sleep, or else the next."""
        self.to_undo: list[AnyCleanup] = []
        self._heartbeat_timeout = HEARTBEAT_TIMEOUTS[0]

    def begin(self, operation: Operation) -> None:
        self.operation, self.result = operation, operation.blank_result()

    @property
    def phase(self) -> Phase:
        return self.operation.phase

    def enter(self, phase: Phase) -> None:
        self.operation.phase = phase

    def commit(self) -> None:
        """The last moment for a cancel. The next activity writes the commit point in the lock."""
        self._raise_if_cancelled()
        if not self.phase.must_finish:
            self.enter(Phase.COMMITTED)

    async def do[In: BaseModel, Out](self, activity: Activity[In, Out], order: In) -> Out:
        """Runs an activity to its end. If it returns a fact, that is added to the result."""
        return self._value(await self._call(activity, order, interruptible=False))

    async def wait[In: BaseModel, Out](
        self, activity: Activity[In, Out], order: In, timeout: float = math.inf, idle: float = 0
    ) -> Out:
        """As `do`, but a cancel or the deadline interrupts it. `idle` is how long the workflow will sleep next."""
        reply = await self._call(activity, order, interruptible=True, timeout=timeout, idle=idle)
        if reply.waiting_for is not None:
            raise TimedOut(reply.waiting_for)
        return self._value(reply)

    async def require[In: BaseModel, Out](
        self, activity: Activity[In, Out], order: In, timeout: float, or_else: str, idle: float = 0
    ) -> Out:
        """As `wait`, but the deadline fails the operation. `or_else` is followed by the time, and by the reason."""
        try:
            return await self.wait(activity, order, timeout, idle)
        except TimedOut as waiting:
            raise Failed(f"{or_else} {span(timeout)}: {waiting}") from None

    async def poll[In: BaseModel, Out](self, check: Activity[In, Out], order: In, timeout: float = math.inf) -> Out:
        """Runs a short check until it passes, with timers between. For waits that can last days."""
        began = workflow.now()
        while True:
            interval = check_interval(seconds_since(began))
            reply = await self._call(check, order, interruptible=True, idle=interval)
            if reply.waiting_for is None:
                return self._value(reply)
            if (left := timeout - seconds_since(began)) <= 0:
                raise TimedOut(reply.waiting_for)
            await self.sleep(min(interval, left), reply.waiting_for)

    async def sleep(self, seconds: float, waiting_for: str) -> None:
        self._show(self.step, waiting_for)
        await self.until(lambda: self.woken or self._is_cancelled(), seconds, summary=waiting_for[:300])
        self.woken = False
        self._raise_if_cancelled()

    async def try_to(self, call: Awaitable[object]) -> None:
        """For a call to another workflow, which may have ended, or have been started already."""
        sent = asyncio.gather(call, return_exceptions=True)
        await self.until(sent.done)

    async def until(self, condition: Callable[[], bool], timeout: float = math.inf, summary: str | None = None) -> None:
        """Every wait of the workflow is here, so this is where Temporal's cancel arrives. It is only noted."""
        began = workflow.now()
        while not condition() and (left := timeout - seconds_since(began)) > 0:
            try:
                await workflow.wait_condition(
                    condition, timeout=None if left == math.inf else left, timeout_summary=summary
                )
            except asyncio.CancelledError:
                self.cancel_requested = True
            except TimeoutError:
                return

    def _is_cancelled(self) -> bool:
        return self.cancel_requested and not self.phase.must_finish

    def _raise_if_cancelled(self) -> None:
        if self._is_cancelled():
            raise Cancelled("it was cancelled")

    def _show(self, step: str, waiting_for: str) -> None:
        self.step, self.waiting_for = step, waiting_for
        doing = f"{step}: {waiting_for}" if waiting_for else step
        workflow.set_current_details(f"**{self.operation.action} {self.operation.target}**: {doing}")

    def _value[Out](self, reply: Reply[Out]) -> Out:
        if isinstance(reply.value, Fact):
            reply.value.add_to(self.result)
        return reply.value  # type: ignore[return-value]

    async def _call[In: BaseModel, Out](
        self, activity: Activity[In, Out], order: In, *, interruptible: bool, timeout: float = math.inf, idle: float = 0
    ) -> Reply[Out]:
        """Returns or raises only once the activity has ended, so that no cleanup can overlap with it."""
        self._raise_if_cancelled()
        self._show(activity.summary, self.waiting_for if activity.summary == self.step else "")
        self.operation.step += 1
        self.operation.claim.idle_seconds = idle
        began, least = workflow.now(), FIRST_LOOK
        while True:
            self.operation.waited = seconds_since(began)
            running = self._start(activity, order)
            await self.until(
                lambda: running.done() or (interruptible and self._is_cancelled()),  # noqa: B023
                max(timeout - self.operation.waited, least),
            )
            running.cancel()
            await self.until(running.done)
            reply = self._reply(running)
            if reply and reply.waiting_for is None:
                return reply
            if interruptible:
                self._raise_if_cancelled()
            if reply and (reply.waiting_for or least == LAST_LOOK):
                return reply
            least = LAST_LOOK

    def _start[In: BaseModel, Out](self, activity: Activity[In, Out], order: In) -> workflow.ActivityHandle[Reply[Out]]:
        return workflow.start_activity(
            activity.name,
            args=[self.operation, order],
            result_type=activity.reply_type,
            summary=activity.summary,
            start_to_close_timeout=timedelta(days=30),
            heartbeat_timeout=self._heartbeat_timeout,
            retry_policy=RETRY,
            cancellation_type=workflow.ActivityCancellationType.WAIT_CANCELLATION_COMPLETED,
        )

    def _reply[Out](self, ended: workflow.ActivityHandle[Reply[Out]]) -> Reply[Out] | None:
        """None if its worker went silent, or if it was cancelled before it began."""
        if ended.cancelled():
            return None
        if isinstance(error := ended.exception(), ActivityError):
            if isinstance(error.cause, ApplicationError):
                raise ERRORS.get(error.cause.type or "", Failed)(error.cause.message) from None
            self._heartbeat_timeout = min(2 * self._heartbeat_timeout, HEARTBEAT_TIMEOUTS[1])
            return None
        reply = ended.result()
        self.operation.uid = reply.uid or self.operation.uid
        self.to_undo = self.to_undo if reply.to_undo is None else reply.to_undo
        self.result.note(*reply.notes)
        return reply
