"""What a fleet and an evacuation share: each object goes through its own operation, a few at a time."""

import asyncio
from collections.abc import Awaitable, Callable
from datetime import timedelta

from temporalio import workflow
from temporalio.common import RetryPolicy
from temporalio.exceptions import ActivityError, ApplicationError, ChildWorkflowError

from changeover.workflows.child import run_child, why

with workflow.unsafe.imports_passed_through():
    from changeover.api import requests
    from changeover.api.results import FleetResult, Member

CANCELLED = "it was cancelled"


async def ask[T](activity: Callable[..., Awaitable[T]], argument: object, summary: str, seconds: float = 120) -> T:
    """Runs a short activity. If it fails, the workflow is refused."""
    try:
        return await workflow.execute_activity(
            activity,
            args=[argument],
            summary=summary,
            start_to_close_timeout=timedelta(seconds=seconds),
            retry_policy=RetryPolicy(maximum_attempts=8),
        )
    except ActivityError as error:
        if isinstance(error.cause, ApplicationError):
            raise ApplicationError(error.cause.message, type="Refused") from None
        raise


class ManyObjects:
    def __init__(self) -> None:
        self.result = FleetResult(operation="")
        self.busy: set[str] = set()
        self.children: list[asyncio.Task[None]] = []

    def request_for(self, member: Member) -> requests.ObjectRequest:
        raise NotImplementedError

    def why_halt(self, budget: int | None) -> str | None:
        """Why no more should be started. `budget` is how many may fail."""
        return None

    async def work(self, members: list[Member], concurrency: int, budget: int | None = None) -> None:
        """Starts these in order, and returns when every one that was started has ended."""
        for member in members:
            await self.wait(lambda: len(self.busy) < concurrency)
            if self._is_halted(budget):
                break
            member.outcome = "running"
            self.busy.add(member.uid)
            self.children.append(asyncio.create_task(self._operate(member)))
        await self.wait(lambda: all(child.done() for child in self.children))
        if members and self.result.count("pending"):
            self._is_halted(budget)

    def _is_halted(self, budget: int | None) -> bool:
        why_halt = self.why_halt(budget)
        self.result.halted = self.result.halted or why_halt
        return bool(self.result.halted)

    async def wait(self, condition: Callable[[], bool]) -> None:
        """A cancel is only noted."""
        while not condition():
            try:
                await workflow.wait_condition(condition)
            except asyncio.CancelledError:
                self.result.halted = CANCELLED

    async def _operate(self, member: Member) -> None:
        request = self.request_for(member)
        try:
            result = await run_child(request, memo={"fleet": True, **request.memo()})
            outcome, summary = str(result.outcome), result.summary
        except ChildWorkflowError as error:
            outcome, summary = why(error)
        except asyncio.CancelledError:
            outcome, summary = "cancelled", ""
        member.outcome, member.summary = outcome, summary[:200]
        self.busy.discard(member.uid)

    def finished(self) -> FleetResult:
        for member in (member for member in self.result.members if member.outcome == "pending"):
            member.outcome = "not started"
        return self.result

    @workflow.signal
    def waiting(self, uid: str) -> None:
        """A job that waits for quota does not count towards the cap."""
        self.busy.discard(uid)

    @workflow.query
    def progress(self) -> FleetResult:
        return self.result
