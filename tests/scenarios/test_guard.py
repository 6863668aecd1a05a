import re

import pytest

from changeover import names
from changeover.kinds import is_suspended, pods, ray, rayservice
from changeover.kube.client import Call
from changeover.objects import dig, finalizers, uid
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


async def add_service(env, workers=1):
    return await env.add(guarded(env.samples.rayservice(workers=workers), probe="/"))


async def change_from_git(env, target, version, unscheduled=None, **variables):
    """Returns the changed service. The new pods of the group `unscheduled` get no node until `schedule` is called."""
    workers = len((await env.get(target))["spec"]["rayClusterConfig"].get("workerGroupSpecs", []))
    config = env.samples.rayservice(workers=workers, VERSION=version, **variables)["spec"]["rayClusterConfig"]
    if unscheduled:
        ray.groups(config)[unscheduled]["template"]["spec"]["schedulingGates"] = [{"name": "example.com/no-node"}]
    return await env.patch(target, {"spec": {"rayClusterConfig": config}}, manager="argocd-controller")


async def unscheduled_pod(env):
    async def waiting():
        return next((pod for pod in await env.all("Pod") if pod["spec"].get("schedulingGates")), None)

    return await eventually(waiting)


async def schedule(env, pod):
    await env.patch(pod, {"spec": {"schedulingGates": None}})


async def applications(env, target, cluster):
    """Each one's status, or none while the cluster has no head that answers."""
    head = ray.head((await env.look(target)).pods, cluster)
    status = await (await env.ray(target, cluster)).serve() if head and pods.ready(head) else {"applications": {}}
    return {name: application["status"] for name, application in status["applications"].items()}


async def gate_shut(env, target, cluster):
    async def shut():
        return names.GATE in await applications(env, target, cluster)

    await eventually(shut)


async def change_behind_the_gate(env, target, version):
    """The new cluster's worker gets its node only once the gate is shut, so the guard wins however slow it is.

    Returns the new cluster's name.
    """
    earlier = rayservice.pending(await env.get(target))
    await change_from_git(env, target, version, unscheduled="gpu")
    s = await env.until(target, lambda s: rayservice.pending(s.target) not in ("", earlier))
    await gate_shut(env, target, cluster := rayservice.pending(s.target))
    await schedule(env, await unscheduled_pod(env))
    return cluster


async def last_result(env, target):
    entry = (await env.history(target))[-1]
    return await env.client.temporal.get_workflow_handle(entry.workflow_id).result()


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
    target = await add_service(env, workers=0)
    old = rayservice.active(await env.get(target))
    async with env.load(target) as answers:
        changed = await change_from_git(env, target, "v2", LOAD_SECONDS="15")
        (entry,) = await env.history(target)

    assert (entry.operation, entry.outcome) == ("guard", "done")
    assert (await last_result(env, target))["rolled"]["gate_held"] is True
    assert set(answers) == {"v1", "v2"}
    assert await env.none("Pod", f"{ray.CLUSTER}={old}")
    await env.assert_one_cluster(target, changed["spec"])
    assert (await env.get(target))["metadata"]["generation"] == changed["metadata"]["generation"]


@pytest.mark.own_worker
async def test_a_guard_that_loses_the_race_says_so_and_still_retires_the_old_cluster(env):
    target = await add_service(env, workers=0)
    old = rayservice.active(await env.get(target))
    changed = await change_from_git(env, target, "v2", unscheduled="headgroup")
    await eventually(lambda: env.all("RayCluster", names.HOLD))  # the guard has begun
    env.kill_worker()
    await schedule(env, await unscheduled_pod(env))
    await env.until(target, lambda s: rayservice.active(s.target) != old)

    env.start_worker()

    result = await last_result(env, target)
    assert (result["outcome"], result["rolled"]["gate_held"]) == ("done", False)
    assert any("got traffic unchecked" in note for note in result["notes"])
    assert await env.request(target) == "v2"
    await env.assert_one_cluster(target, changed["spec"])


async def rejection(env):
    return next((event["message"] for event in await env.all("Event") if event["reason"] == "GuardRejected"), None)


async def shut_out(env, target, cluster):
    """Returns why, once the guard has ended."""
    entry = (await env.history(target))[-1]
    assert entry.outcome == "failed" and await env.none("Pod", f"{ray.CLUSTER}={cluster}")
    assert rayservice.pending(await env.get(target)) == cluster and await env.holds() == []
    return entry.summary


@pytest.mark.stops_operator
@pytest.mark.own_worker
async def test_a_release_that_the_canary_rejects_stays_out_with_no_worker_whatever_restarts(env):
    target = await env.add(guarded(env.samples.rayservice()))
    async with env.load(target):
        bad = await change_behind_the_gate(env, target, "broken")
        assert "the new version is worse at 33%" in await shut_out(env, target, bad)
    assert not env.real or "replica_echo" in await env.kept_log(target)
    env.kill_worker()

    async with env.load(target) as answers:
        await env.restart_operator()
        assert "Nothing needed releasing" in (await env.cli("release", "--expired")).out

    assert set(answers) == {"v1"} and await shut_out(env, target, bad)
    assert "the guard has rejected its change" in (await env.cli("status", target)).out


@pytest.mark.parametrize("then", ["revert", "unlabel", "release"])
@pytest.mark.exhaustive
async def test_a_failed_probe_is_a_rejection_that_says_what_to_do_and_ends_when_told(env, then):
    target = await add_service(env)
    old = rayservice.active(await env.get(target))
    async with env.load(target) as answers:
        bad = await change_behind_the_gate(env, target, "broken")
        assert re.search("returned 500.*revert or mend the change", await eventually(lambda: rejection(env)))
        await shut_out(env, target, bad)
    assert set(answers) == {"v1"}

    if then == "revert":
        reverted = await change_from_git(env, target, "v1")
        await env.until(target, lambda s: len(s.parts) == 1 and not rayservice.pending(s.target))
        await env.assert_one_cluster(target, reverted["spec"], old)
        return
    if then == "unlabel":
        await env.patch(target, {"metadata": {"labels": {names.GUARD: None}}})
    else:
        assert "released the rejection" in (await env.cli("release", target)).out
    await env.until(target, lambda s: rayservice.pending(s.target) not in ("", bad))


@pytest.mark.local_only
@pytest.mark.exhaustive
async def test_an_annotation_is_read_as_meant_or_else_holds_the_change_back(env):
    target = await env.add(guarded(env.samples.rayservice(workers=0), **{"probe": "healthz", "drain-timeout": "soon"}))
    old = rayservice.active(await env.get(target))
    await change_from_git(env, target, "v2", LOAD_SECONDS="8")
    assert "drain_timeout: 'soon' is not a duration" in (await env.history(target))[0].summary
    assert rayservice.active(await env.get(target)) == old

    await env.patch(target, {"metadata": {"annotations": {"changeover.io/drain-timeout": "5min"}}})

    assert (await env.history(target, 2))[-1].outcome == "done" and await env.request(target) == "v2"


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
