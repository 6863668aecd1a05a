"""A rollout on one spare worker, or on none."""

import asyncio
import json
from contextlib import asynccontextmanager

import pytest

from changeover import Failed, Refused, Rollout
from changeover.kinds import pods, ray, rayservice
from changeover.local import gpus
from changeover.local.samples import ONE_GPU_EACH, serve_config
from changeover.objects import label, name, query, uid
from changeover.plans import serve, spelling
from tests.harness import eventually

pytestmark = pytest.mark.timeout(900)

ADDING, JUDGING, REMOVING = "Add new workers", "Judge the new version", "Drain old workers"


def version(text, groups=1):
    templates = ["headGroupSpec", *(f"workerGroupSpecs/{index}" for index in range(groups))]
    paths = (f"/spec/rayClusterConfig/{each}/template/spec/containers/0/env/2/value" for each in templates)
    return json.dumps([{"op": "replace", "path": path, "value": text} for path in paths])


async def add_service(env, spare, workers=2, config=None):
    await env.limit_gpus(workers + spare)
    service = env.samples.gpu_service(workers=workers)
    service["spec"] |= {"serveConfigV2": config} if config else {}
    return await env.add(service)


async def replicas(env, target, cluster):
    status = await (await env.ray(target, cluster)).serve()
    return {replica["replica_id"] for each in serve.deployments(status).values() for replica in serve.replicas(each)}


async def shape(env, target):
    """What a rollout that goes back must leave as it found it."""
    s = await env.until(target, lambda s: all(map(pods.ready, s.pods)))
    status = await (await env.ray(target)).serve()
    return {
        "spec": s.target["spec"],
        "clusters": [(name(c), c["metadata"]["labels"], c["spec"]) for c in s.parts],
        "pods": sorted(label(pod, ray.GROUP) for pod in s.pods),
        "selectors": {name(service): service["spec"]["selector"] for service in await env.all("Service")},
        "deployments": {k: (len(d["replicas"]), d["deployment_config"]) for k, d in serve.deployments(status).items()},
        "holds": await env.holds(),
    }


async def assert_as_it_began(env, target, before):
    async def same():
        return await shape(env, target) == before

    try:
        await eventually(same, timeout=20)  # KubeRay and the garbage collector remove a cluster's own Service
    except AssertionError:
        assert await shape(env, target) == before


@asynccontextmanager
async def streams(env, target, seconds):
    """Two at a time, so that one is under way on each replica."""
    answers, stop = [], asyncio.Event()

    async def client():
        while not stop.is_set() and len(answers) < 1000:
            answers.append(await env.request(target, stream=seconds))
            await asyncio.sleep(0.1)

    tasks = [asyncio.create_task(client()) for _ in range(2)]
    try:
        yield answers
    finally:
        stop.set()
        await asyncio.gather(*tasks)


async def reached(handle, step, times=1):
    async for progress in handle.progress():
        if progress.step.startswith(step) and not progress.done and not (times := times - 1):
            return
    raise AssertionError(f"it never reached {step!r}: {await handle.result()}")


async def test_one_spare_worker_is_enough_and_no_stream_is_cut_or_replica_restarted(env):
    target = await add_service(env, spare=1)
    flags = ("--patch", version("v2"), "--max-surge", "1", "--probe", "/")
    plan = (await env.cli("rollout", target, *flags, "--dry-run", "-o", "json")).json
    assert plan["steps"][1:4] == [
        "add 1 new worker, and judge the new version (3 GPUs in use, 100% of the capacity)",
        "drain and remove 1 old worker (2 GPUs in use, 100% of the capacity)",
        "add 1 new worker, and judge the new version (3 GPUs in use, 100% of the capacity)",
    ]
    old = rayservice.active(await env.get(target))
    old_replicas = await replicas(env, target, old)

    # Serve itself gives a replica 20 s to finish.
    streaming = streams(env, target, 40 if env.real else 8)
    async with env.load(target) as answers, streaming as streamed, gpus.usage(env.kube, env.ns) as used:
        handle = await env.start(Rollout, target, patch=version("v2"), max_surge=1, probe="/")
        await reached(handle, REMOVING)
        first = await replicas(env, target, new := rayservice.pending(await env.get(target)))
        await reached(handle, ADDING, times=2)
        assert await replicas(env, target, old) < old_replicas
        result = await handle.result()

    assert (result.outcome, result.rolled.removed_workers, used.most_asked) == ("done", 1, 3)
    assert [step.name for step in result.rolled.steps] == ["with 1 of 2 workers", "with 2 of 2 workers"]
    assert set(answers) == {"v1", "v2"} and set(streamed) <= {"v1", "v2"}
    assert first < await replicas(env, target, new)
    s = await env.look(target)
    await env.assert_one_cluster(target, s.target["spec"], new)
    assert spelling.same(
        {"rayClusterConfig": s.parts[0]["spec"]}, {"rayClusterConfig": s.target["spec"]["rayClusterConfig"]}
    )


@pytest.mark.exhaustive
async def test_with_no_flags_a_full_cluster_goes_on_in_steps_and_pauses_before_any_traffic(env):
    target = await add_service(env, spare=1)
    async with env.load(target) as answers:
        handle = await env.start(Rollout, target, patch=version("v2"), capacity_wait=2, pause=True)
        await env.reached(handle, "Wait for `changeover promote`")
        assert not any(map(pods.unscheduled, await env.all("Pod"))) and set(answers) == {"v1"}
        await env.client.promote(target, env.ns)
        result = await handle.result()

    assert result.rolled.removed_workers == 1 and "going back will need a model load" in result.notes[-1]
    assert set(answers) == {"v1", "v2"}


@pytest.mark.exhaustive
async def test_with_nothing_spare_it_names_the_flag_and_that_flag_loses_no_request(env):
    target = await add_service(env, spare=0)
    async with env.load(target) as answers:
        with pytest.raises(Failed, match="no worker is spare, so only --max-surge 0"):
            await env.do(Rollout, target, patch=version("v2"), capacity_wait=1, ready_timeout=12 if env.real else 6)
        async with gpus.usage(env.kube, env.ns) as used:
            ran = await env.cli("restart", target, "--max-surge", "0", "-o", "json")

    assert (ran.json["outcome"], ran.json["rolled"]["removed_workers"], used.most_asked) == ("done", 2, 2)
    assert set(answers) == {"v1"}


@pytest.mark.exhaustive
async def test_a_model_that_fills_the_cluster_is_drained_stopped_and_started(env):
    target = await add_service(env, spare=0)
    plan = await env.cli("rollout", target, "--patch", version("v2"), "--max-unavailable", "100%", "--dry-run")
    assert "there will be downtime" in plan.out
    handle = await env.start(Rollout, target, patch=version("v2"), max_unavailable="100%", pause=True)
    await env.reached(handle, "Wait for `changeover promote`")
    stream = asyncio.create_task(env.request(target, stream=15 if env.real else 8))
    await env.client.promote(target, env.ns)

    assert (await handle.result()).rolled.removed_workers == 2
    assert (await stream, await env.request(target)) == ("v1", "v2")


ABORTS = [
    *((1, REMOVING, 1), (1, JUDGING, 1), (1, ADDING, 2), (1, "Bake", 1)),
    *((0, REMOVING, 1), (0, ADDING, 2), (0, REMOVING, 2), (0, ADDING, 3), (0, "Bake", 1)),
]


@pytest.mark.parametrize(("spare", "step", "times"), ABORTS)
@pytest.mark.sampled("1-Drain old workers-1")
async def test_an_abort_at_any_step_loses_no_request_and_ends_as_it_began(env, spare, step, times):
    target = await add_service(env, spare)
    before = await shape(env, target)
    async with env.load(target) as answers, gpus.usage(env.kube, env.ns) as used:
        handle = await env.start(Rollout, target, patch=version("v2"), max_surge=spare, bake=300, step_time=1)
        await reached(handle, step, times)
        await handle.cancel()
        with pytest.raises(Failed, match="cancelled; it is back on its old spec"):
            await handle.result()

    assert "lost" not in answers and used.most_asked <= 2 + spare
    await assert_as_it_began(env, target, before)


@pytest.mark.exhaustive
async def test_an_abort_before_kuberay_has_made_the_next_worker_keeps_the_only_one_that_serves(env):
    target = await add_service(env, spare=0)
    before = await shape(env, target)
    async with env.load(target) as answers:
        handle = await env.start(Rollout, target, patch=version("v2"), max_surge=0, bake=300, step_time=1)
        await reached(handle, ADDING, 3)
        await env.until(target, lambda s: len(s.pods) == 4)  # two heads, and two new workers
        async with env.operator_down():
            newest = max(await env.all("Pod"), key=lambda pod: pod["metadata"]["creationTimestamp"])
            await env.kube.delete(query(newest), uid(newest))
            await handle.cancel()
            await asyncio.sleep(8)
        with pytest.raises(Failed, match="cancelled; it is back on its old spec"):
            await handle.result()

    assert "lost" not in answers
    await assert_as_it_began(env, target, before)


async def test_a_bad_version_leaves_traffic_at_its_first_step_even_with_a_worker_short(env):
    target = await add_service(env, spare=0)
    before = await shape(env, target)
    async with env.load(target) as answers:
        with pytest.raises(Failed, match=r"worse with 1 of 2 workers.*back on its old spec"):
            await env.do(Rollout, target, patch=version("broken"), max_surge=0)

    assert "lost" not in answers and answers["broken"] < 30
    await assert_as_it_began(env, target, before)


def two_applications():
    """Four replicas on two GPUs. One application is autoscaled."""
    half = {"ray_actor_options": {"num_cpus": 0, "num_gpus": 0.5}, "max_replicas_per_node": 1}
    scaled = {"autoscaling_config": {"min_replicas": 2, "max_replicas": 4}}
    apps = [
        serve.config({"serveConfigV2": serve_config(half | size)})["applications"][0]
        for size in ({"num_replicas": 2}, scaled)
    ]
    return json.dumps({"applications": [apps[0], apps[1] | {"name": "other", "route_prefix": "/other"}]})


@pytest.mark.exhaustive
async def test_several_deployments_on_each_pod_move_together(env):
    target = await add_service(env, spare=1, config=two_applications())
    before = await shape(env, target)
    async with env.load(target) as answers, gpus.usage(env.kube, env.ns) as used:
        await env.do(Rollout, target, patch=version("v2"), max_surge=1)

    assert set(answers) == {"v1", "v2"} and used.most_asked == 3
    assert (await shape(env, target))["deployments"] == before["deployments"]


@pytest.mark.local_only
async def test_what_steps_cannot_help_is_refused_with_the_reason(env):
    single = serve.config({"serveConfigV2": serve_config({"num_replicas": 1, **ONE_GPU_EACH})})["applications"][0]
    config = json.dumps({"applications": [single, single | {"name": "other", "route_prefix": "/other"}]})
    target = await add_service(env, spare=1, config=config)
    group = "/spec/rayClusterConfig/workerGroupSpecs/0"
    head = "/spec/rayClusterConfig/headGroupSpec/template/spec/containers/0/resources"
    for options, path, value, why in (
        ({"max_surge": 1}, None, None, "could not run every deployment on 1 worker; give a larger --max-surge"),
        ({"max_surge": 2}, f"{group}/numOfHosts", 2, "group gpu sets numOfHosts"),
        ({"max_surge": 0}, head, {"limits": {"nvidia.com/gpu": 1}}, "the new head needs 1 GPU"),
        ({"max_surge": 2, "canary": False}, None, None, "cannot go with --no-canary"),
    ):
        patch = json.loads(version("v2")) + [{"op": "add", "path": path, "value": value}] * bool(path)
        with pytest.raises(Refused, match=why):
            await env.do(Rollout, target, patch=json.dumps(patch), **options)
    plan = await env.cli("rollout", target, "--patch", version("v2"), "--dry-run")
    assert "with only one, steps cannot help" in plan.out
    assert len(await env.all("RayCluster")) == 1


# When something else happens half-way


async def half_way(env, target, **options):
    """Returns with one worker in each cluster serving, and the second new one being judged."""
    handle = await env.start(Rollout, target, patch=version("v2"), max_surge=0, step_time=8, **options)
    await reached(handle, JUDGING)
    return handle


@pytest.mark.local_only  # a real head starts so slowly that the rollout ends first
@pytest.mark.exhaustive
async def test_an_old_head_that_dies_gets_its_applications_back(env):
    target = await add_service(env, spare=0)
    handle = await half_way(env, target)
    old = rayservice.active(await env.get(target))
    head = ray.head(await env.all("Pod"), old)
    await env.kube.delete(query(head), uid(head), gracePeriodSeconds=1)

    async def serves_again():
        now = ray.head(await env.all("Pod"), old)
        return now and uid(now) != uid(head) and pods.ready(now) and await replicas(env, target, old)

    await eventually(serves_again, timeout=400)
    assert (await handle.result()).outcome == "done"
    assert await env.request(target) == "v2"


@pytest.mark.real_only
async def test_an_abort_after_the_old_head_has_died_ends_with_the_old_version_serving(env):
    target = await add_service(env, spare=0)
    before = await shape(env, target)
    handle = await half_way(env, target)
    head = ray.head(await env.all("Pod"), rayservice.active(await env.get(target)))
    await env.kube.delete(query(head), uid(head), gracePeriodSeconds=1)
    await handle.cancel()

    with pytest.raises(Failed, match="cancelled"):
        await handle.result()
    await assert_as_it_began(env, target, before)
    assert await env.request(target) == "v1"


@pytest.mark.stops_operator
@pytest.mark.exhaustive
async def test_kuberay_restarting_and_the_gate_being_removed_promote_nothing_early(env):
    target = await add_service(env, spare=0)
    config, old = (await env.get(target))["spec"]["serveConfigV2"], rayservice.active(await env.get(target))
    async with env.load(target) as answers:
        handle = await half_way(env, target)
        await env.restart_operator()
        await env.patch(target, {"spec": {"serveConfigV2": config}})
        await reached(handle, ADDING, times=3)
        assert rayservice.active(await env.get(target)) == old
        assert (await handle.result()).outcome == "done"

    assert set(answers) == {"v1", "v2"}
    await env.assert_one_cluster(target, (await env.get(target))["spec"])


@pytest.mark.exhaustive
async def test_a_spec_that_someone_reverts_ends_as_it_began(env):
    target = await add_service(env, spare=0)
    before = await shape(env, target)
    async with env.load(target) as answers:
        handle = await half_way(env, target)
        await env.patch(target, {"spec": before["spec"]})
        with pytest.raises(Failed, match="someone put the old spec back"):
            await handle.result()

    assert "lost" not in answers
    await assert_as_it_began(env, target, before)


@pytest.mark.parametrize("change", ["image", "replicas"])
@pytest.mark.exhaustive
async def test_someone_elses_edit_stays_and_the_old_cluster_is_whole_again(env, change):
    target = await add_service(env, spare=0)
    old = rayservice.active(await env.get(target))
    async with env.load(target) as answers:
        handle = await half_way(env, target)
        config = (await env.get(target))["spec"]["rayClusterConfig"]
        if change == "image":
            config["headGroupSpec"]["template"]["spec"]["containers"][0]["image"] = env.other_image
        else:
            config["workerGroupSpecs"][0]["maxReplicas"] = 5
        await env.patch(target, {"spec": {"rayClusterConfig": config}})
        with pytest.raises(Failed, match="kubectl-edit changed its spec"):
            await handle.result()

    s = await env.until(target, lambda s: len(s.parts) == 2 and rayservice.pending(s.target) in map(name, s.parts))
    assert "lost" not in answers and await env.holds() == []
    assert (rayservice.active(s.target), s.target["spec"]["rayClusterConfig"]) == (old, config)
    assert len(await replicas(env, target, old)) == 2


@pytest.mark.own_worker
@pytest.mark.exhaustive
async def test_with_our_worker_gone_both_versions_serve_on_until_release_goes_back(env):
    target = await add_service(env, spare=0)
    before = await shape(env, target)
    async with env.load(target) as answers:
        await half_way(env, target)
        env.kill_worker()
        await asyncio.sleep(3)
        answers.clear()
        await eventually(lambda: set(answers) == {"v1", "v2"})
        ran = await env.cli("release", target, "--force")

    assert ran.status == 0 and "lost" not in answers, ran.err
    await assert_as_it_began(env, target, before)


@pytest.mark.exhaustive
async def test_when_a_tenant_takes_the_freed_gpu_status_names_the_pod_and_it_goes_on_later(env):
    target = await add_service(env, spare=1)
    async with env.load(target) as answers:
        handle = await env.start(Rollout, target, patch=version("v2"), max_surge=1)
        await reached(handle, JUDGING)
        tenant = await env.add(env.samples.job(), wait=False)

        async def status_names_it():
            pending = [name(pod) for pod in await env.all("Pod", ray.CLUSTER) if pods.has_no_room(pod)]
            return pending and f"pod {pending[0]} is pending" in (await env.cli("status", target)).out

        await eventually(status_names_it)
        answers.clear()
        await eventually(lambda: set(answers) == {"v1", "v2"})
        await env.delete(tenant)
        assert (await handle.result()).outcome == "done"

    assert "lost" not in answers
