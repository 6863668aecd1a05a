"""Suspending and resuming a fleet by the clock. One schedule of ours is two of Temporal's."""

import asyncio
import zoneinfo
from datetime import datetime
from typing import Annotated, Any

from pydantic import AfterValidator, Field
from temporalio.api.enums.v1 import TaskQueueType
from temporalio.api.taskqueue.v1 import TaskQueue
from temporalio.api.workflowservice.v1 import DescribeTaskQueueRequest, ListScheduleMatchingTimesRequest
from temporalio.client import (
    Client,
    ScheduleActionExecutionStartWorkflow,
    ScheduleActionStartWorkflow,
    ScheduleAlreadyRunningError,
    ScheduleDescription,
    ScheduleHandle,
    ScheduleOverlapPolicy,
    SchedulePolicy,
    ScheduleSpec,
)
from temporalio.client import Schedule as TemporalSchedule
from temporalio.common import SearchAttributeKey
from temporalio.service import RPCError, RPCStatusCode

from changeover.api import selectors
from changeover.api.errors import Refused
from changeover.api.requests import Fleet, Model, Name, StartOptions, StopOptions
from changeover.api.results import Data

_PREFIX = "changeover/"
_DUE = SearchAttributeKey.for_datetime("TemporalScheduledStartTime")
_HALVES: dict[str, type[Model]] = {"suspend": StartOptions, "resume": StopOptions}
"""Each half, with the options that do not apply to it."""


def _zone(name: str) -> str:
    if found := next((zone for zone in zoneinfo.available_timezones() if zone.lower() == name.lower()), None):
        return found
    raise ValueError(f"{name[:40]!r} is not a time zone, such as Europe/Berlin")


Cron = Annotated[str, Field(pattern=r"^[a-zA-Z0-9*/,@? -]+$", max_length=200)]


class Schedule(Model):
    name: Name
    suspend: Cron
    """When to suspend, as a cron line."""
    resume: Cron
    """When to resume, as a cron line."""
    timezone: Annotated[str, AfterValidator(_zone)] = "UTC"
    """The time zone of both."""


class Listed(Data):
    name: str
    operation: str
    cron: str
    objects: str
    paused: bool
    next: datetime | None


async def create(client: Client, task_queue: str, schedule: Schedule, fleet: dict[str, Any]) -> None:
    """`fleet` holds the fields of a Fleet request, other than its operation."""
    if schedule.suspend.split() == schedule.resume.split():
        raise Refused("--suspend and --resume name the same times")
    requests = {
        half: Fleet.parse({k: v for k, v in fleet.items() if k not in other.model_fields} | {"operation": half})
        for half, other in _HALVES.items()
    }
    if (selector := requests["suspend"].selector.strip()) and not selectors.is_valid(selector):
        raise Refused(f"{selector[:100]!r} is not a label selector, such as team=a or 'tier in (dev,test)'")
    await _require_worker(client, task_queue)
    made: list[ScheduleHandle] = []
    try:
        for half in ("resume", "suspend"):  # so that nothing is suspended by a schedule that is then refused
            made.append(await _create_half(client, task_queue, schedule, half, requests[half]))
            if not (await made[-1].describe()).info.next_action_times:
                raise Refused(f"--{half} {getattr(schedule, half)!r} never fires")
    except (ScheduleAlreadyRunningError, RPCError, Refused) as error:
        await asyncio.gather(*(handle.delete() for handle in made))
        if isinstance(error, RPCError) and error.status != RPCStatusCode.INVALID_ARGUMENT:
            raise
        raise Refused(f"cannot create schedule {schedule.name}: {error}") from None


async def _create_half(
    client: Client, task_queue: str, schedule: Schedule, half: str, request: Fleet
) -> ScheduleHandle:
    name, cron = f"{_PREFIX}{schedule.name}/{half}", getattr(schedule, half)
    action = ScheduleActionStartWorkflow(
        "Scheduled",
        request.json_value(),
        id=name,
        task_queue=task_queue,
        static_summary=f"{schedule.name}: {half}",
    )
    scope = "every namespace" if request.all_namespaces else request.namespace
    return await client.create_schedule(
        name,
        TemporalSchedule(
            action,
            ScheduleSpec(cron_expressions=[cron], time_zone_name=schedule.timezone),
            # A firing that still waits for a worker must not hide a later one. Each checks that it is the latest.
            SchedulePolicy(overlap=ScheduleOverlapPolicy.ALLOW_ALL),
        ),
        memo={"cron": f"{cron} ({schedule.timezone})", "objects": f"{request.selector or 'all'} in {scope}"},
    )


async def _require_worker(client: Client, task_queue: str) -> None:
    request = DescribeTaskQueueRequest(
        namespace=client.namespace,
        task_queue=TaskQueue(name=task_queue),
        task_queue_type=TaskQueueType.TASK_QUEUE_TYPE_WORKFLOW,
    )
    if not (await client.workflow_service.describe_task_queue(request)).pollers:
        raise Refused(f"no worker serves the task queue {task_queue}; start `changeover worker` first")


async def listed(client: Client) -> list[Listed]:
    found = []
    async for entry in await client.list_schedules():
        if entry.id.startswith(_PREFIX):
            name, _, half = entry.id.removeprefix(_PREFIX).partition("/")
            if not (live := await _describe(client, entry.id)):  # the list lags behind a delete
                continue
            upcoming = next(iter(live.info.next_action_times), None)
            paused = live.schedule.state.paused
            found.append(Listed(name=name, operation=half, paused=paused, next=upcoming, **await _memo(live)))
    return sorted(found, key=lambda entry: (entry.name, entry.operation == "resume"))


async def _describe(client: Client, schedule_id: str) -> ScheduleDescription | None:
    try:
        return await client.get_schedule_handle(schedule_id).describe()
    except RPCError as error:
        if error.status != RPCStatusCode.NOT_FOUND:
            raise
        return None


async def _memo(schedule: ScheduleDescription) -> dict[str, str]:
    try:
        return {key: await schedule.memo_value(key, "", type_hint=str) for key in ("cron", "objects")}
    except Exception:  # it was made with another codec, and a codec may raise anything
        return {"cron": "(encoded)", "objects": "(encoded)"}


async def change(client: Client, name: str, verb: str) -> None:
    """`verb` is pause, unpause or delete. A half that is missing does not keep the other from changing."""
    missing = 0
    for half in _HALVES:
        try:
            await getattr(client.get_schedule_handle(f"{_PREFIX}{name}/{half}"), verb)()
        except RPCError as error:
            if error.status != RPCStatusCode.NOT_FOUND:
                raise
            missing += 1
    if missing == len(_HALVES):
        raise Refused(f"there is no schedule named {name}")


async def opposed_firings(client: Client, schedule_id: str, before: tuple[datetime, datetime]) -> list[str]:
    """The other half's firings that may still run. Firings are ordered by when they were due, then by their start."""
    name, _, half = schedule_id.rpartition("/")
    other = f"{name}/{'resume' if half == 'suspend' else 'suspend'}"
    found = {}
    # The search lags behind a firing that has just begun, and the schedule remembers only its last few.
    if live := await _describe(client, other):
        for fired in live.info.recent_actions:
            if isinstance(fired.action, ScheduleActionExecutionStartWorkflow):
                found[fired.action.workflow_id] = fired.scheduled_at.replace(microsecond=0), fired.started_at
    async for run in client.list_workflows(f"TemporalScheduledById = {other!r} AND ExecutionStatus = 'Running'"):
        found[run.id] = run.typed_search_attributes.get(_DUE) or run.start_time, run.start_time
    return [workflow_id for workflow_id, order in found.items() if order < before]


async def due_since(client: Client, schedule_id: str, since: datetime, until: datetime) -> datetime | None:
    """A time in this range at which either half was due. A schedule that is gone has nothing left to do."""
    for half in _HALVES if since < until else ():
        request = ListScheduleMatchingTimesRequest(
            namespace=client.namespace, schedule_id=f"{schedule_id.rpartition('/')[0]}/{half}"
        )
        request.start_time.FromDatetime(since)
        request.end_time.FromDatetime(until)
        try:
            times = (await client.workflow_service.list_schedule_matching_times(request)).start_time
        except RPCError as error:
            if error.status != RPCStatusCode.NOT_FOUND:
                raise
            return until
        if times:
            return times[-1].ToDatetime(until.tzinfo)
    return None
