"""Many objects, each through its own operation."""

import asyncio
from collections.abc import Callable
from datetime import timedelta
from typing import Any

from temporalio import workflow
from temporalio.common import RetryPolicy
from temporalio.exceptions import ActivityError, ApplicationError, ChildWorkflowError

from changeover.api import requests
from changeover.api.results import FleetResult, Member
from changeover.workflows.child import run_child, why
from changeover.workflows.operation import parse

SELECT = "changeover.select"
PER_RUN = 250
"""Children per run. Each costs about ten events, so this keeps a history well under Temporal's limits."""


async def ask(activity: str, argument: Any, summary: str) -> Any:
    try:
        return await workflow.execute_activity(
            activity,
            argument,
            summary=summary,
            start_to_close_timeout=timedelta(minutes=2),
            retry_policy=RetryPolicy(maximum_attempts=8),
        )
    except ActivityError as error:
        if isinstance(error.cause, ApplicationError):
            raise ApplicationError(error.cause.message, type="Refused") from None
        raise


@workflow.defn(name="Fleet", sandboxed=False)
class Fleet:
    def __init__(self) -> None:
        self.result = FleetResult(operation="")
        self.superseded_at: str | None = None
        self.busy: set[str] = set()
        self.children: list[asyncio.Task[None]] = []

    @workflow.run
    async def run(self, *arguments: Any) -> dict[str, Any]:
        continued = bool(workflow.info().continued_run_id) and len(arguments) == 2
        self.request: requests.Fleet = parse(requests.Fleet, arguments[:1] if continued else arguments)
        if continued:
            self.result = FleetResult.model_validate(arguments[1])
        else:
            members = await ask(SELECT, self.request.json_value(), "Find the objects")
            self.result = FleetResult.model_validate({"operation": self.request.operation, "members": members})
        pending = [member for member in self.result.members if member.outcome == "pending"]
        canaries = 0 if continued else min(self.request.canary, PER_RUN)
        await self.work(pending[:canaries], budget=0)
        await self.work(pending[canaries:PER_RUN], self.request.max_failures)
        if pending[PER_RUN:] and not self.result.halted:
            request = self.request.model_copy(update={"only": None})
            workflow.continue_as_new(args=[request.json_value(), self.progress()])
        for member in (member for member in pending if member.outcome == "pending"):
            member.outcome = "not started"
        return self.progress()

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
    def progress(self) -> dict[str, Any]:
        return self.result.model_dump(mode="json", exclude_defaults=True)
