"""Evacuate: cordon some nodes, and move each workload off them with an ordinary restart."""

import asyncio
from collections.abc import Coroutine
from datetime import timedelta
from typing import Any

from temporalio import workflow
from temporalio.exceptions import FailureError

from changeover.workflows.many import CANCELLED, ManyObjects, ask

with workflow.unsafe.imports_passed_through():
    from changeover.activities.fleet import Cordons, FleetActivities
    from changeover.api import requests
    from changeover.api.results import FleetResult, Member

CORDON_SECONDS = 15
"""An attempt that takes longer is repeated, and goes on from the nodes that are left."""


@workflow.defn(name="Evacuate")
class Evacuate(ManyObjects):
    @workflow.run
    async def run(self, request: requests.Evacuate) -> FleetResult:
        self.request = request
        plan = await self._do(ask(FleetActivities.plan_evacuation, request, "Find the nodes"))
        request.nodes, request.selector = plan.nodes, ""
        cordons = Cordons(nodes=plan.nodes, evacuation=workflow.info().workflow_id, uncordon=True)
        try:
            # Every node is cordoned before anything moves, so that nothing moves from one of them to the next.
            await self._do(ask(FleetActivities.cordon, cordons, "Cordon them", CORDON_SECONDS))
            plan = await self._do(ask(FleetActivities.plan_evacuation, request, "Find the work on them"))
            self.departures = {departure.member.uid: departure for departure in plan.departures}
            self.result = plan.result().model_copy(update={"halted": self.result.halted})
            await self._move_all()
            cordons.uncordon = self.result.halted == CANCELLED
        except FailureError:
            await self._end_cordons(cordons)
            raise
        await self._end_cordons(cordons)
        if cordons.uncordon:
            await self.wait(lambda: all(child.done() for child in self.children))
        return self.finished()

    async def _end_cordons(self, cordons: Cordons) -> None:
        summary = "Uncordon what we cordoned" if cordons.uncordon else "Leave the nodes cordoned"
        await self._do(ask(FleetActivities.end_cordons, cordons, summary, CORDON_SECONDS))

    async def _move_all(self) -> None:
        """A cancel undoes the moves that can still be undone. At the deadline, those under way go on without us."""
        pending = [member for member in self.result.members if member.outcome == "pending"]
        ends = [asyncio.create_task(self.work(pending, self.request.concurrency))]
        if (left := self._seconds_left()) is not None:
            ends.append(asyncio.create_task(workflow.sleep(max(left, 0.001), summary="The deadline")))
        await self.wait(lambda: any(end.done() for end in ends) or self.result.halted == CANCELLED)
        if self.result.halted == CANCELLED:
            for child in self.children:
                child.cancel()
        elif not ends[0].done():
            self.result.halted = "the deadline has passed"

    def request_for(self, member: Member) -> requests.ObjectRequest:
        departure, left = self.departures[member.uid], self._seconds_left()
        assert departure.request
        return departure.request if left is None else departure.within(left)

    def _seconds_left(self) -> float | None:
        if self.request.deadline is None:
            return None
        end = workflow.info().workflow_start_time + timedelta(seconds=self.request.deadline)
        return (end - workflow.now()).total_seconds()

    async def _do[T](self, step: Coroutine[Any, Any, T]) -> T:
        """To its end, whatever a cancel says, so that no uncordon can overlap with a cordon."""
        task = asyncio.create_task(step)
        await self.wait(task.done)
        return task.result()
