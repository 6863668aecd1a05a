"""One half of a schedule fires while the other is still running. The latest firing wins for every job."""

import asyncio

import pytest

from changeover import Fleet, Refused
from changeover.api import schedules
from changeover.kinds import is_suspended
from changeover.lock import lease, queue
from changeover.lock.record import Claim
from changeover.objects import name, now, uid
from tests.harness import eventually
from tests.scenarios.test_fleet import add_fleet, suspended

pytestmark = pytest.mark.local_only


@pytest.fixture
async def fire(env):
    """Makes a schedule that works on two jobs at once. Yields a function that fires a half."""
    schedule = schedules.Schedule(name=env.ns, suspend="0 20 29 2 *", resume="0 7 29 2 *")
    temporal, fleet = env.client.temporal, {"all": True, "namespace": env.ns, "concurrency": 2}

    async def created():
        try:
            await schedules.create(temporal, env.ns, schedule, fleet)
        except Refused:  # until the worker polls
            return False
        return True

    async def fire(half):
        handle = temporal.get_schedule_handle(f"changeover/{env.ns}/{half}")
        await handle.trigger()

        async def started():
            return (await handle.describe()).info.recent_actions

        return temporal.get_workflow_handle((await eventually(started))[0].action.workflow_id)

    await eventually(created)
    yield fire
    await schedules.change(temporal, env.ns, "delete")


async def block(env, target):
    """Takes the first place in the queue for the object's lock. Returns a function that gives it up."""
    obj = await env.get(target)
    claim = Claim(id="elsewhere", workflow_id="elsewhere", run_id="elsewhere", started=now())
    await lease.update_or_create(env.kube, obj, lambda record: queue.join(record, claim, now()))
    return lambda: lease.update_or_create(env.kube, obj, lambda record: record.drop_from_queue([claim.run_id]))


async def queued(env, target):
    async def behind_the_block():
        return len((await lease.read(env.kube, env.ns, uid(await env.get(target)))).queue) > 1

    await eventually(behind_the_block)


async def operations(env, target, count):
    return [entry.operation for entry in await env.history(target, count) if entry.outcome == "done"]


@pytest.mark.exhaustive
async def test_a_resume_halts_the_suspend_and_takes_each_job_as_that_lets_go_of_it(env, fire):
    done, slow, slower, not_begun = await add_fleet(env, 4)
    unblock_slow, unblock_slower = await block(env, slow), await block(env, slower)
    suspend = await fire("suspend")
    await queued(env, slower)

    resume = await fire("resume")

    assert await operations(env, done, 2) == ["suspend", "resume"]
    await unblock_slow()
    assert await asyncio.wait_for(operations(env, slow, 2), 30) == ["suspend", "resume"]
    await unblock_slower()
    earlier, later = await suspend.result(), await resume.result()
    assert await suspended(env) == []
    assert "superseded" in earlier["halted"]
    assert [member["target"] for member in earlier["members"] if member["outcome"] == "not started"] == [not_begun]
    assert [member["outcome"] for member in later["members"]] == ["done", "done", "done", "skipped"]


async def test_a_suspend_halts_the_resume_and_ends_what_that_still_starts(env, fire):
    targets = await asyncio.gather(*(env.add_kind("raycluster", name=f"lab-{index}") for index in range(3)))
    await env.client.run(Fleet(operation="suspend", namespace=env.ns, all=True, checkpoint=False))
    unblocks = [await block(env, target) for target in targets[:2]]
    resume = await fire("resume")
    await queued(env, targets[1])

    suspend = await fire("suspend")

    async def has_looked():
        return any(
            [
                e.HasField("child_workflow_execution_completed_event_attributes")
                async for e in suspend.fetch_history_events()
            ]
        )

    await eventually(has_looked)
    await asyncio.gather(*(unblock() for unblock in unblocks))
    await asyncio.gather(resume.result(), suspend.result())
    assert [name(cluster) for cluster in await env.all("RayCluster") if not is_suspended(cluster)] == []
    assert await env.none("Pod")
