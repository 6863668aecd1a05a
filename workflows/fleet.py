"""Many objects, each through its own operation."""

import asyncio
from collections.abc import Awaitable, Callable
from datetime import timedelta

from temporalio import workflow
from temporalio.common import RetryPolicy
from temporalio.exceptions import ActivityError, ApplicationError, ChildWorkflowError

from changeover.workflows.child import run_child, why

with workflow.unsafe.imports_passed_through():
    from changeover.activities.fleet import FleetActivities
    from changeover.api import requests
    from changeover.api.results import FleetResult, Member

NOTHING_YET = FleetResult(operation="")
PER_RUN = 250
"""Children per run. Each costs about ten events, so this keeps a history well under Temporal's limits."""


async def ask[T](activity: Callable[..., Awaitable[T]], argument: object, summary: str) -> T:
    """Runs a short activity. If it fails, the workflow is refused."""
    try:
        return await workflow.execute_activity(
            activity,
            args=[argument],
            summary=summary,
            start_to_close_timeout=timedelta(minutes=2),
            retry_policy=RetryPolicy(maximum_attempts=8),
        )
    except ActivityError as error:
        if isinstance(error.cause, ApplicationError):
            raise ApplicationError(error.cause.message, type="Refused") from None
        raise


@workflow.defn(name="Fleet")
class Fleet:
    def __init__(self) -> None:
        self.result = FleetResult(operation="")
        self.superseded_at: str | None = None
        self.busy: set[str] = set()
        self.children: list[asyncio.Task[None]] = []

    @workflow.run
    async def run(self, request: requests.Fleet, so_far: FleetResult = NOTHING_YET) -> FleetResult:
        """`so_far` is for the later runs of a large fleet."""
        self.request, continued = request, bool(workflow.info().continued_run_id and so_far.operation)
        if continued:
            self.result = so_far
        else:
            members = await ask(FleetActivities.select, request, "Find the objects")
            self.result = FleetResult(operation=request.operation, members=members.root)
        pending = [member for member in self.result.members if member.outcome == "pending"]
        canaries = 0 if continued else min(self.request.canary, PER_RUN)
        await self.work(pending[:canaries], budget=0)
        await self.work(pending[canaries:PER_RUN], self.request.max_failures)
        if pending[PER_RUN:] and not self.result.halted:
            workflow.continue_as_new(args=[request.model_copy(update={"only": None}), self.result])
        for member in (member for member in pending if member.outcome == "pending"):
            member.outcome = "not started"
        return self.result

    async def work(self, members: list[Member], budget: int | None) -> None:
        """Starts these in order, and returns when every one that was started has ended."""

        def halted() -> bool:
            if self.superseded_at and not self.result.halted:
                self.result.halted = f"superseded at {self.superseded_at}"
            failures, forced = self.result.failures, self.result.count("forced")
            if forced and not workflow.patched("forced-is-a-failure"):
                failures -= forced
            if budget is not None and failures > budget and not self.result.halted:
                self.result.halted = f"{failures} failed or lost work, and the budget was {budget}"
            return bool(self.result.halted)

        for member in members:
            await self.wait(lambda: len(self.busy) < self.request.concurrency)
            if halted():
                break
            member.outcome = "running"
            self.busy.add(member.uid)
            self.children.append(asyncio.create_task(self.operate(member)))
        await self.wait(lambda: all(child.done() for child in self.children))
        if members and any(member.outcome == "pending" for member in self.result.members):
            halted()

    async def wait(self, condition: Callable[[], bool]) -> None:
        while not condition():
            try:
                await workflow.wait_condition(condition)
            except asyncio.CancelledError:
                self.result.halted = "it was cancelled"

    async def operate(self, member: Member) -> None:
        request = self.request.member(member.target, member.namespace, member.uid)
        try:
            result = await run_child(request, memo={"fleet": True, **request.memo()})
            outcome, summary = str(result.outcome), result.summary
        except ChildWorkflowError as error:
            outcome, summary = why(error)
        member.outcome, member.summary = outcome, summary[:200]
        self.busy.discard(member.uid)

    @workflow.signal
    def waiting(self, uid: str) -> None:
        """A job that waits for quota does not count towards the cap."""
        self.busy.discard(uid)

    @workflow.signal
    def supersede(self, due: str) -> None:
        """A later firing of its schedule has begun, so it starts nothing new."""
        self.superseded_at = due

    @workflow.query
    def progress(self) -> FleetResult:
        return self.result
