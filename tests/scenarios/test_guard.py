import asyncio
import re

import pytest

from changeover import names
from changeover.kinds import is_suspended, ray, rayservice
from changeover.kube.client import Call
from changeover.objects import dig, finalizers, uid
from changeover.plans import serve
from tests import worker
from tests.harness import eventually


def guarded(obj, **annotations):
    obj["metadata"]["labels"][names.GUARD] = "true"
    obj["metadata"]["annotations"] = {f"changeover.io/{key}": value for key, value in annotations.items()}
    return obj


async def add_job(env, **options):
    job = guarded(env.samples.rayjob(workers=0, **options))
    job["spec"]["shutdownAfterJobFinishes"] = True
    target = await env.add(job)
    await env.until(target, lambda s: names.GUARD in finalizers(s.one("RayCluster")))
    return target


async def set_version(env, target, text):
    config = (await env.get(target))["spec"]["rayClusterConfig"]
    config["headGroupSpec"]["template"]["spec"]["containers"][0]["env"][2]["value"] = text
    return await env.patch(target, {"spec": {"rayClusterConfig": config}}, manager="argocd-controller")


async def test_a_job_that_someone_else_suspends_gets_its_checkpoint_once(env):
    target = await add_job(env, SAVE_SECONDS="4")
    second = env.worker and worker.start(env.folder, str(env.folder / "worker"), env.servers.temporal, env.ns)

    suspended = await env.patch(target, {"spec": {"suspend": True}})

    await env.until(target, lambda s: dig(s.target, "status", "jobDeploymentStatus") == "Suspended")
    assert await env.none("Pod", ray.CLUSTER)
    (entry,) = await env.history(target)
    assert (entry.operation, entry.outcome) == ("guard", "done")
    assert "saved step" in await env.kept_log(target)
    assert (await env.get(target))["spec"] == suspended["spec"]
    if second:
        second.kill()


@pytest.mark.real_only
async def test_a_job_that_kueue_preempts_resumes_from_its_step(env):
    await env.add_queue(gpus=2)
    target = await add_job(env, queue="team", SAVE_SECONDS="4")
    priority = {"apiVersion": "kueue.x-k8s.io/v1beta2", "kind": "WorkloadPriorityClass", "value": 100}
    await env.kube.write(
        Call("POST", "/apis/kueue.x-k8s.io/v1beta2/workloadpriorityclasses", priority | {"metadata": {"name": env.ns}})
    )
    urgent = env.samples.jobset(queue="team")
    urgent["metadata"]["labels"]["kueue.x-k8s.io/priority-class"] = env.ns

    urgent = await env.add(urgent)

    assert await env.none("Pod", ray.CLUSTER)
    step = re.search(r"saved step (\d+)", await env.kept_log(target))[1]
    await env.delete(urgent)
    await env.running(target)
    assert await env.driver_says(target, "starting at step") == step


@pytest.mark.local_only
async def test_the_cap_limits_how_long_urgent_work_waits(env):
    env.start_worker(guard_cap=3)
    target = await add_job(env, SAVE_SECONDS="300")
    await env.patch(target, {"spec": {"suspend": True}})
    assert "cut at the deadline" in (await env.history(target))[0].summary
    assert await env.none("Pod", ray.CLUSTER)


@pytest.mark.local_only
@pytest.mark.parametrize("how", ["delete", "unlabel", "no worker", "uninstall"])
async def test_the_guard_lets_go(env, how):
    target = await add_job(env)
    if how in ("no worker", "uninstall"):
        env.kill_worker()
    if how == "unlabel":
        await env.patch(target, {"metadata": {"labels": {names.GUARD: None}}})
    elif how == "uninstall":
        await env.cli("release", "--expired")
        assert await env.all("RayCluster", names.GUARDED)
        await env.cli("release", "--all")
    else:
        await env.delete(target)
    if how == "no worker":
        await eventually(lambda: env.none("RayJob"))
        await env.cli("release", "--expired")

    await eventually(lambda: env.none("RayCluster", names.GUARDED))
    assert not any(finalizers(cluster) for cluster in await env.all("RayCluster"))


async def test_a_service_changed_from_git_loses_no_request_and_its_spec_is_never_edited(env):
    target = await env.add(guarded(env.samples.rayservice(workers=0), probe="/"))
    old = rayservice.active(await env.get(target))
    async with env.load(target) as answers:
        changed = await set_version(env, target, "v2")
        (entry,) = await env.history(target)

    assert (entry.operation, entry.outcome) == ("guard", "done")
    assert set(answers) == {"v1", "v2"}
    assert await env.none("Pod", f"{ray.CLUSTER}={old}")
    await env.assert_one_cluster(target, changed["spec"])
    assert (await env.get(target))["metadata"]["generation"] == changed["metadata"]["generation"]


async def rejection(env):
    return next((event["message"] for event in await env.all("Event") if event["reason"] == "GuardRejected"), None)


@pytest.mark.stops_operator
async def test_a_rejected_cluster_stays_shut_out_when_kuberay_restarts_and_sends_its_config_again(env):
    target = await env.add(guarded(env.samples.rayservice(workers=0), probe="/"))
    async with env.load(target) as answers:
        await set_version(env, target, "broken")
        await eventually(lambda: rejection(env))
        rejected = await env.ray(target, rayservice.pending(await env.get(target)))

        async def shut():
            return names.GATE in (await rejected.serve())["applications"]

        for _ in range(3):
            await env.restart_operator()
            await eventually(shut)
    assert set(answers) == {"v1"}


@pytest.mark.local_only
async def test_a_gate_that_is_put_back_too_late_does_not_stay_on_the_serving_cluster(env):
    target = await env.add(guarded(env.samples.rayservice(workers=0), probe="/"))
    config = serve.config((await set_version(env, target, "broken"))["spec"])
    await eventually(lambda: rejection(env))
    bad = rayservice.pending(await env.get(target))
    rejected = await env.ray(target, bad)
    env.kill_worker()
    await rejected.deploy(config)
    await env.until(target, lambda s: rayservice.active(s.target) == bad)
    await rejected.deploy(serve.gated(config))

    env.start_worker()

    assert "KubeRay switched to it nevertheless" in (await env.history(target))[0].summary
    assert list((await rejected.serve())["applications"]) == ["echo"]
    await env.assert_one_cluster(target, (await env.get(target))["spec"], bad)


@pytest.mark.parametrize("then", ["revert", "unlabel"])
async def test_a_failed_probe_keeps_the_gate_shut_and_says_what_to_do(env, then):
    target = await env.add(guarded(env.samples.rayservice(workers=0), probe="/"))
    async with env.load(target) as answers:
        await set_version(env, target, "broken")
        assert re.search("returned 500.*revert the change", await eventually(lambda: rejection(env)))
        await asyncio.sleep(3)
    assert set(answers) == {"v1"}
    bad = rayservice.pending(await env.get(target))

    if then == "revert":
        await set_version(env, target, "v1")
        assert [entry.outcome for entry in await env.history(target, 2)] == ["failed", "done"]
        await env.assert_one_cluster(target, (await env.get(target))["spec"])
    else:
        await env.patch(target, {"metadata": {"labels": {names.GUARD: None}}})
        await env.until(target, lambda s: rayservice.active(s.target) == bad)
        await env.settled()


@pytest.mark.local_only
async def test_a_drifted_trainjobs_jobset_is_made_to_follow(env):
    await env.kube.create(env.samples.runtime())
    target = await env.add(guarded(env.samples.trainjob()))
    jobset = (await env.look(target)).one("JobSet")
    await env.edit_runtime(image=env.other_image)

    await env.patch(target, {"spec": {"suspend": True}})
    await eventually(lambda: env.none("Pod"))
    await env.patch(target, {"spec": {"suspend": False}})

    s = await env.running(target)
    assert uid(s.one("JobSet")) == uid(jobset) and not is_suspended(s.one("JobSet"))
    assert {pod["spec"]["containers"][0]["image"] for pod in s.pods} == {env.samples.image}
