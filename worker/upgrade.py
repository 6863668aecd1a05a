"""Takes over the operations that release 0.1.0 began, whose histories this code cannot replay.

Each is continued as a new run with the same input. That run finds the old one's cleanups in the lock, and finishes the
operation, or undoes it and begins again. Temporal's clients and parent workflows follow such a chain by themselves.

Only the answer to a workflow task can continue a run, and the SDK would replay the history first. So this polls for the
task and answers it directly.
"""

import logging
import time
from contextlib import suppress
from datetime import timedelta

from temporalio.api.command.v1 import Command, ContinueAsNewWorkflowExecutionCommandAttributes
from temporalio.api.common.v1 import WorkflowExecution
from temporalio.api.enums.v1 import CommandType
from temporalio.api.taskqueue.v1 import TaskQueue
from temporalio.api.workflowservice import v1 as service
from temporalio.client import Client, WorkflowHandle
from temporalio.service import RPCError
from temporalio.worker import Worker

log = logging.getLogger(__name__)

RUNNING = (
    "ExecutionStatus = 'Running' AND WorkflowType IN ('Suspend', 'Resume', 'Restart', 'Rollout', 'Guard', 'Recover')"
)
OLD_OPERATION, OLD_RECOVERY = "changeover.begin", "changeover.take_over"
"""The first activities of that release's workflows."""
MOST_SECONDS = 30.0
"""A task that an old worker died with comes back after 10 s. What is not taken over in this time is tried again."""

Run = WorkflowHandle[object, object]


async def take_over_old_runs(worker: Worker) -> None:
    try:
        if old := await _find_old_runs(worker.client, worker.task_queue):
            await _continue_all(worker.client, worker.task_queue, old)
    except RPCError as error:
        log.warning("cannot look for operations that an earlier release began: %s", error.message)


async def _find_old_runs(client: Client, task_queue: str) -> dict[str, Run]:
    """By their run ids. An old recovery is only ended, since it has nobody to answer to."""
    old: dict[str, Run] = {}
    async for found in client.list_workflows(RUNNING):
        run: Run = client.get_workflow_handle(found.id, run_id=found.run_id)
        first = await _first_activity(run) if found.task_queue == task_queue else None
        if first == OLD_RECOVERY:
            await run.terminate(reason="Changeover was upgraded, and starts this recovery again")
        elif first == OLD_OPERATION:
            old[found.run_id] = run
    return old


async def _first_activity(run: Run) -> str | None:
    async for event in run.fetch_history_events(page_size=10):
        if event.HasField("activity_task_scheduled_event_attributes"):
            return event.activity_task_scheduled_event_attributes.activity_type.name
    return None


async def _continue_all(client: Client, task_queue: str, old: dict[str, Run]) -> None:
    poll = service.PollWorkflowTaskQueueRequest(
        namespace=client.namespace, task_queue=TaskQueue(name=task_queue), identity=client.identity
    )
    others: list[bytes] = []
    deadline = time.monotonic() + MOST_SECONDS
    await _cause_tasks(client, old)
    try:
        while old and time.monotonic() < deadline:
            task = await client.workflow_service.poll_workflow_task_queue(poll, timeout=timedelta(seconds=5))
            if not task.task_token:  # another worker may have got them
                await _cause_tasks(client, old)
            elif task.HasField("query"):
                continue
            elif task.workflow_execution.run_id not in old:
                others.append(task.task_token)
            elif await _continue(client, old[task.workflow_execution.run_id], task):
                del old[task.workflow_execution.run_id]
    finally:
        for token in others:  # a task that is failed is given out again at once
            with suppress(RPCError):
                await client.workflow_service.respond_workflow_task_failed(
                    service.RespondWorkflowTaskFailedRequest(namespace=client.namespace, task_token=token)
                )


async def _cause_tasks(client: Client, old: dict[str, Run]) -> None:
    for run_id, run in list(old.items()):
        execution = WorkflowExecution(workflow_id=run.id, run_id=run_id)
        try:
            await client.workflow_service.reset_sticky_task_queue(
                service.ResetStickyTaskQueueRequest(namespace=client.namespace, execution=execution)
            )
            await run.signal("wake")
        except RPCError:  # it has ended
            del old[run_id]


async def _continue(client: Client, run: Run, task: service.PollWorkflowTaskQueueResponse) -> bool:
    """False if an event arrived meanwhile. Temporal then gives the task out again."""
    first, now = task.history.events[0], (await run.describe()).raw_description
    started = first.workflow_execution_started_event_attributes
    attributes = ContinueAsNewWorkflowExecutionCommandAttributes(
        workflow_type=started.workflow_type,
        task_queue=started.task_queue,
        input=started.input,
        header=started.header,
        memo=now.workflow_execution_info.memo,
        search_attributes=started.search_attributes,
    )
    command = Command(
        command_type=CommandType.COMMAND_TYPE_CONTINUE_AS_NEW_WORKFLOW_EXECUTION,
        continue_as_new_workflow_execution_command_attributes=attributes,
        user_metadata=first.user_metadata,
    )
    try:
        await client.workflow_service.respond_workflow_task_completed(
            service.RespondWorkflowTaskCompletedRequest(
                namespace=client.namespace, task_token=task.task_token, commands=[command], identity=client.identity
            )
        )
    except RPCError:
        return False
    if now.workflow_extended_info.cancel_requested:
        await client.get_workflow_handle(run.id).cancel()
    log.info("took over %s, which an earlier release began", run.id)
    return True
