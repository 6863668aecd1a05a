"""The activities by which a schedule's firings make way for later ones."""

import asyncio
from collections.abc import Callable
from datetime import datetime, timedelta
from typing import Any

from temporalio import activity
from temporalio.client import WorkflowHandle
from temporalio.service import RPCError, RPCStatusCode

from changeover.api import schedules
from changeover.api.results import FleetResult
from changeover.objects import now
from changeover.workflows.scheduled import AWAIT_EARLIER, HALT_EARLIER, SUPERSEDED, Begun

QUERY_TIMEOUT = timedelta(seconds=15)
POLL_SECONDS = 1.0


@activity.defn(name=SUPERSEDED)
async def superseded(firing: dict[str, str]) -> str | None:
    since = datetime.fromisoformat(firing["due"]) + timedelta(seconds=1)
    later = await schedules.due_since(activity.client(), firing["id"], since, now())
    return later.isoformat() if later else None


@activity.defn(name=HALT_EARLIER)
async def halt_earlier(firing: dict[str, str]) -> list[dict[str, Any]]:
    """Makes the other half's earlier firings start nothing more, and returns what they have begun."""
    client, begun = activity.client(), []
    due, started = datetime.fromisoformat(firing["due"]), datetime.fromisoformat(firing["started"])
    for name in await schedules.opposed_firings(client, firing["id"], before=(due, started)):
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
    return [each.model_dump() for each in begun]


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


@activity.defn(name=AWAIT_EARLIER)
async def await_earlier(values: list[dict[str, Any]]) -> list[str]:
    """Returns the ids of those that have ended, once there are any."""
    begun = [Begun.model_validate(value) for value in values]
    fleets = [activity.client().get_workflow_handle(name) for name in {each.fleet for each in begun}]
    while True:
        running = {child for fleet in fleets for child in await _children(fleet)}
        if ended := [each.workflow_id for each in begun if each.workflow_id not in running]:
            return ended
        activity.heartbeat()
        await asyncio.sleep(POLL_SECONDS)


ACTIVITIES: list[Callable[..., Any]] = [superseded, halt_earlier, await_earlier]
