"""What Temporal's own features do to an operation: timers, resets, queries and cancels."""

import asyncio
import uuid

import pytest
from temporalio.api.common.v1 import WorkflowExecution
from temporalio.api.workflowservice.v1 import ResetWorkflowExecutionRequest

from changeover import Failed, Resume, Rollout, Suspend
from changeover.api.client import Handle
from changeover.api.results import Result
from changeover.objects import query, uid
from tests.harness import eventually
from tests.scenarios.test_rayjob import SAVING, saved_step
from tests.scenarios.test_rollout import BAKING, PAUSED, add_service, version


async def events(handle):
    return [event.WhichOneof("attributes") async for event in handle.workflow.fetch_history_events()]


async def reset(env, handle, to_task):
    """As the history UI does. `to_task` counts the workflow's tasks, from the end if it is negative."""
    temporal, first_run = env.client.temporal, handle.workflow.first_execution_run_id
    history = await temporal.get_workflow_handle(handle.id, run_id=first_run).fetch_history()
    tasks = [event for event in history.events if event.HasField("workflow_task_completed_event_attributes")]
    reply = await temporal.workflow_service.reset_workflow_execution(
        ResetWorkflowExecutionRequest(
            namespace=temporal.namespace,
            workflow_execution=WorkflowExecution(workflow_id=handle.id, run_id=first_run),
            workflow_task_finish_event_id=tasks[to_task].event_id,
            request_id=str(uuid.uuid4()),
        )
    )
    return Handle(temporal, temporal.get_workflow_handle(handle.id, run_id=reply.run_id), Result, None)


@pytest.mark.parametrize("to_task", [0, 1, -1])
@pytest.mark.sampled("1")
async def test_a_suspend_that_is_reset_while_the_job_saves_still_ends_with_its_checkpoint(env, to_task):
    target = await env.add_kind("rayjob", SAVE_SECONDS="3")
    handle = await env.start(Suspend, target)
    await env.reached(handle, SAVING)

    result = await (await reset(env, handle, to_task)).result()

    assert (result.outcome, result.stopped.saved[0].outcome) == ("done", "exited")
    assert await env.none("Pod") and await env.holds() == [] and await saved_step(env, target)
    assert len(await env.history(target)) == 1


async def test_resetting_a_suspend_that_has_ended_leaves_the_next_run_alone(env):
    target = await env.add_kind("jobset")
    handle = await env.start(Suspend, target)
    await handle.result()
    await env.do(Resume, target)
    pods, past = set(map(uid, await env.all("Pod"))), await env.history(target)

    for to_task in range((await events(handle)).count("workflow_task_completed_event_attributes")):
        assert (await (await reset(env, handle, to_task)).result()).outcome == "done"

    assert set(map(uid, await env.all("Pod"))) == pods and await env.history(target) == past
    assert await env.holds() == []


@pytest.mark.exhaustive
async def test_a_rollout_that_is_reset_after_the_switch_goes_back_and_loses_no_request(env):
    target, spec, old = await add_service(env)
    async with env.load(target) as answers:
        handle = await env.start(Rollout, target, patch=version("v2"), bake=300)
        await env.reached(handle, BAKING)

        with pytest.raises(Failed, match="back on its old spec"):
            await (await reset(env, handle, 2)).result()

    assert "lost" not in answers
    await env.assert_one_cluster(target, spec, old)


async def test_waiting_for_a_person_or_the_lock_is_timers_and_the_status_query_says_why(env):
    target, _, _ = await add_service(env)
    paused = await env.start(Rollout, target, patch=version("v2"), pause=True)
    await env.reached(paused, PAUSED)
    queued = await env.start(Rollout, target, patch=version("v3"))

    async def sleeps(handle):
        status, run = await handle.status(), await handle.workflow.describe()
        return status.waiting_for and not run.raw_description.pending_activities and status

    first, second = await eventually(lambda: sleeps(paused)), await eventually(lambda: sleeps(queued))
    assert (first.phase, first.can_be_undone, first.waiting_for[:6]) == ("preparing", True, "paused")
    assert (second.phase, second.waiting_for) == ("queued", f"waiting for rollout ({paused.id}) to end")
    for handle in (queued, paused):
        await handle.cancel()
        with pytest.raises(Failed, match="cancelled"):
            await handle.result()
        assert "timer_started_event_attributes" in await events(handle)
    assert await env.holds() == []


@pytest.mark.own_worker
@pytest.mark.exhaustive
async def test_a_bake_does_not_count_the_time_in_which_no_worker_ran(env):
    target, _, _ = await add_service(env)
    handle = await env.start(Rollout, target, patch=version("v2"), bake=6)
    await env.reached(handle, BAKING)
    env.kill_worker()
    await asyncio.sleep(7)
    timers = (await events(handle)).count("timer_started_event_attributes")

    env.start_worker()

    assert (await handle.result()).outcome == "done"
    assert (await events(handle)).count("timer_started_event_attributes") >= timers + 3


@pytest.mark.exhaustive
async def test_a_rollout_whose_lease_is_deleted_can_still_go_back(env):
    target, spec, old = await add_service(env)
    handle = await env.start(Rollout, target, patch=version("v2"), bake=300)
    await env.reached(handle, BAKING)
    for lease in await env.all("Lease"):
        await env.kube.delete(query(lease), uid(lease))

    await handle.cancel()

    with pytest.raises(Failed, match="back on its old spec"):
        await handle.result()
    await env.assert_one_cluster(target, spec, old)
