"""A release is judged by real traffic."""

import asyncio
import json

import pytest

from changeover import Failed, Refused, Rollout, names
from changeover.kinds import ray
from changeover.local.samples import serve_config
from changeover.objects import label
from changeover.plans import serve
from tests.harness import eventually
from tests.scenarios.test_rollout import add_service, version

JUDGING = "Judge the new version"


def with_variable(name, value):
    path = "/spec/rayClusterConfig/headGroupSpec/template/spec/containers/0/env/-"
    return json.dumps(
        [*json.loads(version("v2")), {"op": "add", "path": path, "value": {"name": name, "value": value}}]
    )


async def test_a_release_that_fails_every_request_goes_back_with_no_flags_and_a_good_one_passes(env):
    target, spec, old = await add_service(env)
    async with env.load(target) as answers:
        with pytest.raises(
            Failed, match=r"worse at 50% \(new: (\d+) of \1 failed; old: 0 of \d+\).*back on"
        ) as failure:
            await env.do(Rollout, target, patch=version("broken"))
        assert failure.value.result.rolled.verdict == "failed"
        await env.assert_one_cluster(target, spec, old)

        proof = ("--steps", "50", "--step-time", "5s")  # so that it waits for enough requests on a slow machine too
        ran = await env.cli("rollout", target, "--patch", version("v2"), *proof, "-o", "json")

    (step,) = ran.json["rolled"]["steps"]
    assert (step["verdict"], step["new"]["errors"], step["new"]["share"]) == ("passed", 0, 0.5)
    assert "VERSION  PODS  SHARE  REQUESTS  ERRORS  P95" in ran.err and "✓ Verdict at 50%: passed" in ran.err
    assert set(answers) == {"v1", "broken", "v2"}
    await env.assert_one_cluster(target, (await env.get(target))["spec"])


@pytest.mark.exhaustive
async def test_a_slower_release_goes_back_under_max_latency(env):
    target, spec, old = await add_service(env)
    async with env.load(target):
        with pytest.raises(Failed, match=r"a p95 of .* and --max-latency is 2x"):
            await env.do(Rollout, target, patch=with_variable("DELAY_SECONDS", "0.5"), max_latency="2x")
    await env.assert_one_cluster(target, spec, old)


@pytest.mark.local_only
@pytest.mark.exhaustive
async def test_a_quiet_service_goes_on_unless_proof_was_asked_for_and_then_takes_each_step(env):
    target = await env.add(env.samples.rayservice())
    assert (await env.do(Rollout, target, image=env.other_image)).rolled.verdict == "not enough traffic to tell"

    handle = await env.start(Rollout, target, image=env.samples.image, steps="10,50,70")

    async def waits():
        return "not enough traffic to tell: `changeover promote`" in await handle.waiting_for()

    await env.reached(handle, JUDGING)
    await eventually(waits)
    assert len(await env.all("Pod", names.TRAFFIC)) == 3
    await env.client.promote(target, env.ns)
    steps = (await handle.result()).rolled.steps
    assert [(step.new.pods, step.old.pods) for step in steps] == [(1, 2), (2, 2), (2, 1)]
    assert await env.holds() == []


@pytest.mark.local_only
@pytest.mark.exhaustive
async def test_with_no_canary_the_versions_never_serve_together_and_the_drain_still_judges(env):
    target, spec, old = await add_service(env)
    async with env.load(target):
        with pytest.raises(Failed, match=r"worse after the switch.*back on its old spec"):
            await env.do(Rollout, target, patch=version("broken"), canary=False)
    await env.assert_one_cluster(target, spec, old)
    assert not any("services" in write["write"].split() for write in env.writes())


async def test_a_change_in_place_is_judged_against_the_requests_before_it(env):
    target, spec, old = await add_service(
        env, serveConfigV2=serve_config({"num_replicas": 1, "user_config": {"broken": False}})
    )
    broken = {"serveConfigV2": serve_config({"num_replicas": 1, "user_config": {"broken": True}})}
    async with env.load(target):
        with pytest.raises(Failed, match=r"worse after the change \(new: \d+ of \d+ failed; old: 0 of.*back on"):
            await env.do(Rollout, target, patch=json.dumps({"spec": broken}))
    await env.assert_one_cluster(target, spec, old)


@pytest.mark.own_worker
@pytest.mark.exhaustive
async def test_release_ends_a_canary_whose_worker_has_gone_and_loses_no_request(env):
    target, spec, old = await add_service(env)
    async with env.load(target) as answers:
        await env.reached(await env.start(Rollout, target, patch=version("v2"), step_time=600), JUDGING)
        await eventually(lambda: "v2" in answers)
        env.kill_worker()
        stream = asyncio.gather(*(env.request(target, stream=8) for _ in range(8)))
        await asyncio.sleep(1)

        ran = await env.cli("release", target, "--force")

    assert ran.status == 0 and "lost" not in [*answers, *await stream]
    await env.assert_one_cluster(target, spec, old)


@pytest.mark.exhaustive
async def test_a_deployment_that_is_scaled_to_zero_must_prove_that_it_starts(env):
    idle = {"autoscaling_config": {"min_replicas": 0, "max_replicas": 2}}
    target, spec, old = await add_service(env, serveConfigV2=serve_config(idle))

    with pytest.raises(Failed, match=r"DEPLOY_FAILED|UNHEALTHY"):
        await env.do(Rollout, target, patch=with_variable("LOAD_SECONDS", "cannot start"), ready_timeout=200)

    await env.assert_one_cluster(target, spec, old)


@pytest.mark.local_only
@pytest.mark.exhaustive
async def test_a_change_to_http_options_alone_makes_a_new_cluster_and_the_same_file_then_nothing(env):
    target, spec, _ = await add_service(env)
    config = json.dumps(serve.config(spec) | {"http_options": {"request_timeout_s": 5}})
    manifest = json.dumps(env.samples.rayservice(workers=0) | {"spec": spec | {"serveConfigV2": config}})

    assert (await env.do(Rollout, target, manifest=manifest)).rolled.effect == "new cluster"
    assert (await env.do(Rollout, target, manifest=manifest)).outcome == "unchanged"


@pytest.mark.local_only
async def test_what_cannot_work_is_refused_by_the_plan(env):
    storage = {"gcsFaultToleranceOptions": {"backend": "rocksdb", "storage": {"claimName": "gcs"}}}
    grpc = serve.config({"serveConfigV2": serve_config({"num_replicas": 1})}) | {"grpc_options": {"port": 9001}}
    service = env.samples.rayservice(workers=0)
    service["spec"]["serveConfigV2"] = json.dumps(grpc)
    target = await env.add(service)
    head = "/spec/rayClusterConfig/headGroupSpec/template/spec"
    volume = [
        {"op": "add", "path": f"{head}/volumes/-", "value": {"name": "more", "configMap": {"name": "absent"}}},
    ]

    async with env.operator_down():  # to which that storage is a feature that is off
        await env.patch(target, {"spec": {"rayClusterConfig": storage}})
        with pytest.raises(Refused, match="both heads would write to the GCS storage on the volume claim gcs"):
            await env.do(Rollout, target, image=env.other_image)
        await env.patch(target, {"spec": {"rayClusterConfig": dict.fromkeys(storage)}})
    with pytest.raises(Refused, match="configmap/absent, which does not exist"):
        await env.do(Rollout, target, patch=json.dumps(volume))
    own = {"selector": {ray.SERVE: "true"}, "ports": [{"port": 80, "targetPort": 9001}]}
    await env.kube.create({"kind": "Service", "metadata": {"name": "grpc", "namespace": env.ns}, "spec": own})
    with pytest.raises(Refused, match="service/grpc sends traffic to its pods"):
        await env.do(Rollout, target, image=env.other_image)
    assert {label(pod, ray.CLUSTER) for pod in await env.all("Pod")} == {
        (await env.all("RayCluster"))[0]["metadata"]["name"]
    }
