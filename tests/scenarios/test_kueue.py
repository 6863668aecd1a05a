import asyncio

import pytest

from changeover import Refused, Resume, Rollout, Suspend
from changeover.kinds import kueue, pods
from changeover.objects import is_true, query, uid
from tests.harness import eventually


@pytest.mark.parametrize("kind", ["raycluster", "jobset"])
async def test_suspend_and_resume_go_through_the_workload(env, kind):
    await env.add_queue(gpus=2)
    target = await env.add_kind(kind, queue="team")

    await env.do(Suspend, target)
    assert await env.none("Pod") and not kueue.active((await env.look(target)).workload)
    await env.do(Resume, target)

    s = await env.look(target)
    assert s.pods and kueue.admitted(s)


async def test_a_rayjob_keeps_its_quota_until_its_pods_are_gone_and_then_waits_its_turn(env):
    await env.add_queue(gpus=2)
    first = await env.add_kind("rayjob", queue="team", SAVE_SECONDS="4")
    second = await env.add(env.samples.jobset(queue="team"), wait=False)
    await env.until(second, lambda s: s.workload)

    suspending = asyncio.create_task(env.do(Suspend, first))
    while not is_true((await env.look(second)).workload, "Admitted"):
        await asyncio.sleep(0.05)
    assert await env.none("Pod", "ray.io/cluster")
    assert (await suspending).stopped.saved[0].outcome == "exited"

    await env.running(second)
    resuming = await env.start(Resume, first)
    await env.reached(resuming, "Wait for quota")
    assert (await env.cli("status", first, "-o", "json")).json["state"] == "waiting for quota"
    assert await env.none("Pod", "ray.io/cluster") and await env.holds() == []
    await env.do(Suspend, second)
    assert (await resuming.result()).outcome == "done"
    assert await eventually(lambda: env.driver_says(first, "starting at step")) != "0"


async def test_a_job_that_waits_for_quota_can_be_suspended_and_is_never_run(env):
    await env.add_queue(gpus=1)
    await env.kube.create(env.samples.runtime())
    target = await env.add(env.samples.trainjob(queue="team"), wait=False)
    await env.until(target, lambda s: s.workload and s.one("JobSet"))
    resuming = await env.start(Resume, target)
    await env.reached(resuming, "Wait for quota")

    assert (await env.do(Suspend, target)).outcome == "done"

    assert "suspended again" in (await resuming.result()).summary
    assert (await env.do(Resume, target, ready_timeout=4)).outcome == "waiting"
    assert not any(not pods.ended(pod) for pod in await env.all("Pod"))


@pytest.mark.local_only
async def test_what_kueue_cannot_be_asked_for_is_refused(env):
    service = await env.add_kind("rayservice")
    await env.patch(service, {"metadata": {"labels": {kueue.QUEUE: "team"}}})
    jobset = env.samples.jobset()
    jobset["spec"]["managedBy"] = "kueue.x-k8s.io/multikueue"
    remote = await env.add(jobset, wait=False)
    for model, target, options, why in (
        (Suspend, service, {}, "Kueue"),
        (Rollout, service, {"image": "new"}, "would suspend the serving cluster"),
        (Suspend, remote, {}, "MultiKueue"),
    ):
        with pytest.raises(Refused, match=why):
            await env.do(model, target, **options)


async def test_a_drifted_job_whose_workload_kueue_has_deleted_is_suspended_and_stays_so(env):
    await env.add_queue(gpus=2)
    target = await env.add_kind("trainjob", queue="team")
    await env.edit_runtime(image=env.other_image)
    workload = (await env.look(target)).workload
    await env.patch(target, {"metadata": {"annotations": {"example.com/wake": "kueue"}}})
    if not env.real:  # what the real Kueue does at its next pass
        await env.kube.delete(query(workload), uid(workload))
        await env.patch(target, {"spec": {"suspend": True}})
    await env.until(target, lambda s: not s.workload or uid(s.workload) != uid(workload))

    await env.do(Suspend, target)

    await asyncio.sleep(1)
    assert await env.none("Pod") and not kueue.active((await env.look(target)).workload)
    await env.do(Resume, target)
    assert {pod["spec"]["containers"][0]["image"] for pod in await env.all("Pod")} == {env.samples.image}


@pytest.mark.local_only
async def test_a_suspend_waits_a_moment_for_a_workload_that_kueue_has_yet_to_make(env):
    await env.add_queue(gpus=2)
    async with env.operator_down():
        target = await env.add(env.samples.jobset(queue="team"), wait=False)
        suspending = await env.start(Suspend, target)
        await eventually(lambda: env.all("Lease"))
        await asyncio.sleep(0.5)  # until it has looked at the job

    assert (await suspending.result()).outcome == "done"
    assert await env.none("Pod") and not kueue.active((await env.look(target)).workload)


@pytest.mark.local_only
async def test_a_job_for_which_kueue_makes_no_workload_is_refused(env):
    async with env.operator_down():
        target = await env.add(env.samples.jobset(queue="team"), wait=False)
        with pytest.raises(Refused, match="has no Workload"):
            await env.do(Suspend, target)
