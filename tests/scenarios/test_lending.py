"""Timers, the overview, and restarting a standing cluster."""

import asyncio
import os
from datetime import timedelta

import pytest

from changeover import Fleet, Refused, Restart, Resume, Suspend
from changeover.kinds import is_suspended
from changeover.objects import now, uid
from tests.harness import BIN, eventually


async def timers(env):
    query = f"TaskQueue = '{env.ns}' AND WorkflowType = 'Timer' AND ExecutionStatus = 'Running'"
    return [run async for run in env.client.temporal.list_workflows(query)]


async def has_timers(env, number):
    return len(await timers(env)) == number


async def test_a_timer_outlives_the_worker_and_list_says_who_why_and_until_when(env):
    target, other = await env.add(env.samples.jobset()), await env.add(env.samples.jobset("other", pods=1))
    ran = await env.cli("suspend", target, "--for", "15s", "--reason", "lent to the evals")
    assert "it resumes at" in ran.out, ran.err
    env.kill_worker()

    lent, running = (await env.cli("list", "-o", "json", TEMPORAL_ADDRESS="")).json

    assert running == {"namespace": env.ns, "target": other, "state": "running", "gpus": 1}
    assert (lent["state"], lent["suspended_by"], lent["reason"]) == ("suspended", "admin", "lent to the evals")
    assert lent["until"] > lent["suspended_at"]
    env.start_worker()
    assert [(e.operation, e.by) for e in await env.history(target, 2)][1] == ("resume", "timer set by admin")
    assert "lent" not in (await env.cli("list")).out


async def test_a_resume_or_a_new_suspend_by_hand_replaces_the_timer(env):
    target = await env.add_kind("jobset")
    await env.do(Suspend, target, resume_after="1h")
    await env.do(Suspend, target, until=now() + timedelta(days=30))
    await eventually(lambda: has_timers(env, 1))
    (timer,) = await timers(env)
    await env.do(Suspend, target)
    await eventually(lambda: has_timers(env, 0))
    assert (await env.do(Resume, target, timer=timer.id)).outcome == "unchanged"
    assert is_suspended(await env.get(target))

    await env.do(Suspend, target, resume_after="1h")
    await env.do(Resume, target)
    await eventually(lambda: has_timers(env, 0))
    with pytest.raises(Refused, match="has passed"):
        await env.do(Suspend, target, until=now() - timedelta(minutes=1))
    assert "is not a time" in (await env.cli("suspend", target, "--until", "noon")).err


async def test_a_fleets_timer_resumes_only_what_it_suspended(env):
    parked, lent = [await env.add(env.samples.jobset(name, pods=1)) for name in ("parked", "lent")]
    await env.do(Suspend, parked)

    await env.client.run(Fleet(operation="suspend", namespace=env.ns, all=True, resume_after=5))

    await env.history(lent, 2)
    await eventually(lambda: has_timers(env, 0))
    assert [is_suspended(await env.get(target)) for target in (parked, lent)] == [True, False]


async def test_a_standing_cluster_gets_a_new_image_once_it_is_idle(env):
    target = await env.add_kind("raycluster")
    (head,) = await env.all("Pod")
    await (cluster := await env.ray(target)).submit("busy", "python /programs/train.py")
    handle = await env.start(Restart, target, when_idle=True, image=env.other_image)

    async def waits():
        return await handle.waiting_for() == "it runs busy"

    await eventually(waits)
    assert await env.holds() == [] and [uid(head)] == [*map(uid, await env.all("Pod"))]
    await cluster.stop("busy")

    assert (await handle.result()).old_image == env.samples.image
    assert [pod["spec"]["containers"][0]["image"] for pod in await env.all("Pod")] == [env.other_image]
    assert (await env.do(Restart, target, image=env.other_image)).outcome == "unchanged"


@pytest.mark.local_only
async def test_an_image_that_cannot_be_set_is_refused_before_anything_stops(env):
    target, job = await env.add_kind("raycluster"), await env.add_kind("jobset")
    head = (await env.get(target))["spec"]["headGroupSpec"]
    head["rayStartParams"]["num-cpus"] = "2"
    await env.patch(target, {"spec": {"headGroupSpec": head}}, manager="argocd-controller")
    running = set(map(uid, await env.all("Pod")))

    with pytest.raises(Refused, match="argocd-controller owns /spec/headGroupSpec"):
        await env.do(Restart, target, image=env.other_image)
    with pytest.raises(Refused, match="are for a RayCluster"):
        await env.do(Restart, job, image=env.other_image)

    assert set(map(uid, await env.all("Pod"))) == running


@pytest.mark.local_only
async def test_list_can_watch(env):
    target = await env.add_kind("jobset")
    pipe, variables = asyncio.subprocess.PIPE, os.environ | env.variables
    process = await asyncio.create_subprocess_exec(BIN / "changeover", "list", "--watch", stdout=pipe, env=variables)
    try:
        await process.stdout.readuntil(b"running")
        await env.do(Suspend, target, reason="the night")
        await process.stdout.readuntil(b"the night")
    finally:
        process.kill()
        await process.wait()


@pytest.mark.private_network
@pytest.mark.local_only
async def test_a_timer_is_refused_on_the_embedded_temporal(env, embedded):
    target = await env.add_kind("jobset")
    ran = await embedded.cli("suspend", target, "--for", "2h")
    assert ran.status == 2 and "a timer needs a Temporal and a worker that stay up" in ran.err
