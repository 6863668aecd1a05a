"""The activities by which a schedule's firings make way for later ones."""

import asyncio
from collections.abc import Callable
from datetime import datetime, timedelta
from typing import Any

from temporalio import activity
from temporalio.client import WorkflowHandle
from temporalio.service import RPCError, RPCStatusCode

from changeover.api import schedules
from changeover.api.results import Data, FleetResult

QUERY_TIMEOUT = timedelta(seconds=15)
POLL_SECONDS = 1.0


class Firing(Data):
    id: str
    """Its schedule's."""
    due: datetime
    started: datetime | None = None


class Begun(Data):
    """An operation that an earlier firing had begun when it was halted."""

    fleet: str
    workflow_id: str
    uid: str


class Operations(Data):
    begun: list[Begun] = []


@activity.defn(name="changeover.superseded")
async def superseded(firing: Firing) -> str | None:
    since = firing.due + timedelta(seconds=1)
    later = await schedules.due_since(activity.client(), firing.id, since, activity.info().started_time)
    return later.isoformat() if later else None


@activity.defn(name="changeover.halt_earlier")
async def halt_earlier(firing: Firing) -> Operations:
    """Makes the other half's earlier firings start nothing more, and returns what they have begun."""
    client, begun = activity.client(), []
    due, started = firing.due, firing.started or firing.due
    for name in await schedules.opposed_firings(client, firing.id, before=(due, started)):
        earlier = client.get_workflow_handle(name)
        try:
            await earlier.signal("supersede", due.isoformat())
        except RPCError as error:
            if error.status != RPCStatusCode.NOT_FOUND:
                raise
            continue  # it has ended
        # A fleet that is just starting or ending is not found. The activity's retry sees it started, or gone.
        for fleet in await earlier.query("fleets", rpc_timeout=QUERY_TIMEOUT):
            begun += await _halt(client.get_workflow_handle(fleet), due)
    return Operations(begun=begun)


async def _halt(fleet: WorkflowHandle[Any, Any], due: datetime) -> list[Begun]:
    await fleet.signal("supersede", due.isoformat())
    # A query is answered after the signals before it, so the fleet starts no child after this one.
    result = FleetResult.model_validate(await fleet.query("progress", rpc_timeout=QUERY_TIMEOUT))
    children = {child.rpartition("/")[0]: child for child in await _children(fleet)}
    return [
        Begun(fleet=fleet.id, workflow_id=child, uid=member.uid)
        for member in result.members
        if (child := children.get(f"{member.namespace}/{member.target}"))
    ]


async def _children(fleet: WorkflowHandle[Any, Any]) -> set[str]:
    return {child.workflow_id for child in (await fleet.describe()).raw_description.pending_children}


@activity.defn(name="changeover.await_earlier")
async def await_earlier(operations: Operations) -> list[str]:
    """Returns the ids of those that have ended, once there are any."""
    begun = operations.begun
    fleets = [activity.client().get_workflow_handle(name) for name in {each.fleet for each in begun}]
    while True:
        running = {child for fleet in fleets for child in await _children(fleet)}
        if ended := [each.workflow_id for each in begun if each.workflow_id not in running]:
            return ended
        activity.heartbeat()
        await asyncio.sleep(POLL_SECONDS)


ACTIVITIES: list[Callable[..., Any]] = [superseded, halt_earlier, await_earlier]
