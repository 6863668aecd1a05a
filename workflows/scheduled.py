"""One firing of a schedule. For every object, the latest firing wins."""

import asyncio
from datetime import timedelta

from temporalio import workflow
from temporalio.common import RetryPolicy
from temporalio.exceptions import ApplicationError

from changeover.workflows.many import ask

with workflow.unsafe.imports_passed_through():
    from changeover.activities import firings
    from changeover.activities.firings import Begun, Firing, Operations
    from changeover.api import requests
    from changeover.api.results import FleetResult


def this_firing() -> Firing:
    info = workflow.info()
    attributes = {pair.key.name: pair.value for pair in info.typed_search_attributes}
    if "TemporalScheduledById" not in attributes:
        raise ApplicationError("only a schedule starts this; use Fleet", type="Refused")
    schedule, due = attributes["TemporalScheduledById"], attributes["TemporalScheduledStartTime"]
    return Firing.model_validate({"id": schedule, "due": due, "started": info.workflow_start_time})


@workflow.defn(name="Scheduled")
class Scheduled:
    def __init__(self) -> None:
        self.superseded_at: str | None = None
        self.halted = False
        self.running: list[str] = []

    @workflow.run
    async def run(self, request: requests.Fleet) -> FleetResult:
        firing = this_firing()
        # After an outage, many firings arrive at once.
        later = await ask(firings.superseded, firing, "Check that nothing later is due")
        begun = await self.halt_earlier(firing) if not later and workflow.patched("latest-firing-wins") else []
        if later := later or self.superseded_at:
            return FleetResult(operation=request.operation, halted=f"superseded at {later}")
        request.unattended = request.operation != "resume"
        following = asyncio.create_task(self.follow(request, begun))
        result = await self.start_fleet(request, "fleet")
        self.halted = bool(result.halted)
        members = {member.uid: member for member in result.members}
        for member in (member for again in await following for member in again.members):
            if member.outcome not in ("skipped", "unchanged"):
                members[member.uid] = member
        result.members = list(members.values())
        return result

    async def halt_earlier(self, firing: Firing) -> list[Begun]:
        try:
            return (await ask(firings.halt_earlier, firing, "Halt earlier firings")).begun
        except ApplicationError as error:  # most objects are right without it
            workflow.logger.warning("cannot halt earlier firings: %s", error.message)
            return []

    async def follow(self, request: requests.Fleet, begun: list[Begun]) -> list[FleetResult]:
        """Looks at each object again as the earlier operation on it ends, so that a slow one delays no other."""
        fleets: list[asyncio.Task[FleetResult]] = []
        while begun:
            if not (ended := await self.next_to_end(begun)):
                break
            only = [each.uid for each in begun if each.workflow_id in ended]
            begun = [each for each in begun if each.workflow_id not in ended]
            again = request.model_copy(update={"only": only, "canary": 0})
            fleets.append(asyncio.create_task(self.start_fleet(again, f"fleet-{len(fleets) + 2}")))
        return await asyncio.gather(*fleets)

    async def next_to_end(self, begun: list[Begun]) -> list[str]:
        """The ids of those that end next. Empty once this firing is to start nothing more."""
        waiting = workflow.start_activity(
            firings.await_earlier,
            Operations(begun=begun),
            summary="Wait for what earlier firings had begun",
            start_to_close_timeout=timedelta(days=30),
            heartbeat_timeout=timedelta(seconds=30),
            retry_policy=RetryPolicy(maximum_interval=timedelta(seconds=5)),
        )
        await workflow.wait_condition(lambda: waiting.done() or self.halted or bool(self.superseded_at))
        if self.halted or self.superseded_at:
            waiting.cancel()
            await asyncio.gather(waiting, return_exceptions=True)
            return []
        return list(waiting.result())

    async def start_fleet(self, request: requests.Fleet, suffix: str) -> FleetResult:
        name = f"{workflow.info().workflow_id}/{suffix}"
        self.running.append(name)
        try:
            value = await workflow.execute_child_workflow("Fleet", request.json_value(), id=name)
        finally:
            self.running.remove(name)
        return FleetResult.model_validate(value)

    @workflow.signal
    def supersede(self, due: str) -> None:
        """A later firing has begun, so this one starts no further fleet."""
        self.superseded_at = due

    @workflow.query
    def fleets(self) -> list[str]:
        return self.running
