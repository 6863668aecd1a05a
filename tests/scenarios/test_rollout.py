import asyncio
import json
from contextlib import asynccontextmanager

import pytest

from changeover import Failed, Refused, Rollout, Suspend
from changeover.kinds import ray, rayservice
from changeover.kube.client import ApiError, Call
from changeover.local.samples import serve_config
from changeover.objects import Query, deleting, label, name
from changeover.plans import serve
from tests.harness import eventually

READY, PAUSED, ENDPOINTS, BAKING, DRAINING = (
    "Wait until the new",
    "Wait for `changeover",
    "Wait for the End",
    "Bake",
    "Move clients",
)


def version(text):
    path = "/spec/rayClusterConfig/headGroupSpec/template/spec/containers/0/env/2/value"
    return json.dumps([{"op": "replace", "path": path, "value": text}])


async def add_service(env, **spec):
    service = env.samples.rayservice(workers=0)
    service["spec"] |= spec
    target = await env.add(service)
    made = await env.get(target)
    return target, made["spec"], rayservice.active(made)


async def test_a_rollout_loses_no_request_waits_for_a_stream_and_can_be_undone(env):
    target = await env.add(env.samples.rayservice())
    before = await env.get(target)
    async with env.load(target) as answers:
        handle = await env.start(Rollout, target, image=env.other_image, probe="/", pause=True, idle_check="/")
        await env.reached(handle, PAUSED)
        assert rayservice.active(await env.get(target)) == rayservice.active(before)
        stream = asyncio.create_task(env.request(target, stream=14))
        assert (await env.cli("promote", target, "--no-wait")).status == 0
        await env.reached(handle, DRAINING)
        await env.replace_worker()
        result = await handle.result()
        assert await stream == "v1"
        assert (result.outcome, result.stopped.pods, result.stopped.drained.forced) == ("done", 2, False)
        assert {pod["spec"]["containers"][0]["image"] for pod in await env.all("Pod")} == {env.other_image}
        assert (await env.do(Rollout, target, image=env.other_image)).outcome == "unchanged"

        undone = await env.cli("undo", target)

    assert undone.status == 0, undone.err
    await env.assert_one_cluster(target, before["spec"])
    assert set(answers) == {"v1"}


async def test_every_failure_before_the_switch_goes_back_and_says_why(env):
    target, spec, old = await add_service(env)
    bad = {"serveConfigV2": serve_config({"num_replicas": 1}, "missing:app")}
    gates = [{"name": "example.com/no-gpus"}]
    pending = [
        {"op": "add", "path": "/spec/rayClusterConfig/headGroupSpec/template/spec/schedulingGates", "value": gates}
    ]
    broken = [
        *json.loads(version("v2")),
        {"op": "replace", "path": "/spec/serveConfigV2", "value": bad["serveConfigV2"]},
    ]
    async with env.load(target) as answers:
        for request, why in (
            ({"patch": version("broken"), "probe": "/"}, r"probe GET / on pod echo-\S+ returned 500"),
            ({"patch": json.dumps(broken)}, "application echo is DEPLOY_FAILED.*missing"),
            (
                {"patch": json.dumps([*json.loads(version("v2")), *pending]), "ready_timeout": 3},
                r"pod echo-\S+ is pending",
            ),
        ):
            with pytest.raises(Failed, match=f"{why}.*back on its old spec"):
                await env.do(Rollout, target, **request)
            await env.assert_one_cluster(target, spec, old)
    assert set(answers) == {"v1"}


async def test_a_serve_config_alone_changes_in_place_or_goes_back(env):
    # Ray 2.46 goes on applying a max_replicas_per_node that has been removed, so there is none here.
    target, spec, old = await add_service(env, serveConfigV2=serve_config({"num_replicas": 1}))

    with pytest.raises(Failed, match="application echo is DEPLOY_FAILED"):
        await env.do(
            Rollout,
            target,
            patch=json.dumps({"spec": {"serveConfigV2": serve_config({"num_replicas": 1}, "missing:app")}}),
        )
    await env.assert_one_cluster(target, spec, old)
    assert await env.request(target) == "v1"

    good = {"serveConfigV2": serve_config({"num_replicas": 2})}
    assert (await env.do(Rollout, target, patch=json.dumps({"spec": good}), probe="/")).rolled.effect == "in place"
    await env.assert_one_cluster(target, spec | good, old)
    assert len(serve.replicas(serve.deployments(await (await env.ray(target)).serve())["echo", "Echo"])) == 2


@pytest.mark.parametrize("phase", [READY, PAUSED, BAKING, DRAINING])
@pytest.mark.sampled("Wait until the new", "Move clients")
async def test_an_abort_and_a_killed_worker_in_any_phase_end_on_the_old_cluster(env, phase):
    target, spec, old = await add_service(env)
    waits = {READY: {"pause": True}, PAUSED: {"pause": True}, BAKING: {"bake": 300}, DRAINING: {"idle_check": "/busy"}}
    async with env.load(target) as answers:
        handle = await env.start(Rollout, target, patch=version("v2"), **waits[phase], drain_timeout=20)
        await env.reached(handle, phase)
        await handle.cancel()
        await env.replace_worker()
        with pytest.raises(Failed, match="cancelled"):
            await handle.result()
        await env.assert_one_cluster(target, spec, old)
        assert await env.request(target) == "v1"
    assert "lost" not in answers
    assert ("v2" in answers) <= (phase in (BAKING, DRAINING))


@asynccontextmanager
async def frozen_endpoints(env):
    base = "/apis/admissionregistration.k8s.io/v1/validatingadmissionpolic"
    rule = {
        "apiGroups": ["discovery.k8s.io"],
        "apiVersions": ["v1"],
        "operations": ["*"],
        "resources": ["endpointslices"],
    }
    # Only the serve Service's: KubeRay needs the new head's own to reach it.
    here = {"matchLabels": {"kubernetes.io/service-name": "echo-serve-svc"}}
    there = {"matchLabels": {"kubernetes.io/metadata.name": env.ns}}
    policy = {
        "matchConstraints": {"resourceRules": [rule], "objectSelector": here, "namespaceSelector": there},
        "validations": [{"expression": "false"}],
    }
    binding = {"policyName": env.ns, "validationActions": ["Deny"]}
    for plural, spec in (("ies", policy), ("ybindings", binding)):
        await env.kube.write(Call("POST", base + plural, {"metadata": {"name": env.ns}, "spec": spec}))

    async def frozen():
        try:
            await env.kube.send_patch(
                (await env.all("EndpointSlice", "kubernetes.io/service-name=echo-serve-svc"))[0],
                {"metadata": {"labels": {"a": "b"}}},
                dry_run=True,
            )
        except ApiError as error:
            return error.status == 422

    await eventually(frozen)
    try:
        yield
    finally:
        for plural in ("ies", "ybindings"):
            await env.kube.write(Call("DELETE", f"{base}{plural}/{env.ns}"))


async def test_while_endpointslices_are_held_back_nothing_is_deleted_and_no_success_is_reported(env):
    target, _, old = await add_service(env)
    async with frozen_endpoints(env):
        handle = await env.start(Rollout, target, patch=version("v2"))
        result = asyncio.create_task(handle.result())
        await env.until(target, lambda s: rayservice.active(s.target) != old)
        await asyncio.sleep(8)  # longer than the rest of a rollout takes
        assert not result.done()
        assert "still lists" in await handle.waiting_for()
        assert not any(map(deleting, [*await env.all("Pod"), *await env.all("RayCluster")]))
    assert (await result).outcome == "done"
    assert await env.none("Pod", f"{ray.CLUSTER}={old}")


@pytest.mark.exhaustive
async def test_at_a_drain_timeout_that_the_user_set_the_result_says_what_was_cut(env):
    target, _, _ = await add_service(env)
    handle = await env.start(Rollout, target, patch=version("v2"), pause=True, drain_timeout=9)
    await env.reached(handle, PAUSED)
    stream = asyncio.create_task(env.request(target, stream=120))
    await asyncio.sleep(0.5)
    await env.client.promote(target, env.ns)

    result = await handle.result()

    assert (result.outcome, result.stopped.drained.cut) == ("done", "1 open connection")
    assert "drain forced, cutting 1 open connection" in result.summary
    assert await stream != "v1"


@pytest.mark.kuberay((1, 7))
async def test_a_drain_that_cuts_requests_which_nobody_gave_up_exits_3(env):
    target, _, _ = await add_service(env)
    stream = asyncio.create_task(env.request(target, stream=120))
    await asyncio.sleep(0.5)

    ran = await env.cli("suspend", target, "--checkpoint-timeout", "9s", "-o", "json")

    assert (ran.status, ran.json["outcome"], ran.json["stopped"]["drained"]["forced"]) == (3, "forced", True)
    assert await stream != "v1"


@pytest.mark.exhaustive
async def test_an_autoscaled_deployment_has_its_replicas_at_the_switch(env):
    scaling = {"min_replicas": 1, "max_replicas": 5, "downscale_delay_s": 3600}
    target, spec, old = await add_service(env, serveConfigV2=serve_config({"autoscaling_config": scaling}))

    async def replicas(cluster):
        deployment = serve.deployments(await (await env.ray(target, cluster)).serve())["echo", "Echo"]
        return len(serve.replicas(deployment)), deployment["deployment_config"]["autoscaling_config"]["min_replicas"]

    async def has(cluster, expected):
        return await replicas(cluster) == expected

    for least in (3, 1):  # as if load had scaled it up
        config = serve_config({"autoscaling_config": scaling | {"min_replicas": least}})
        await (await env.ray(target)).deploy(serve.config({"serveConfigV2": config}))
        await eventually(lambda: has(old, (3, least)))  # noqa: B023

    handle = await env.start(Rollout, target, patch=version("v2"))
    new = rayservice.active((await env.until(target, lambda s: rayservice.active(s.target) != old)).target)

    assert await replicas(new) == (3, 1)
    await handle.result()
    assert (await env.get(target))["spec"]["serveConfigV2"] == spec["serveConfigV2"]


async def test_someone_elses_change_is_named_and_left_with_no_hold_gate_or_abandoned_cluster(env):
    target, _, _ = await add_service(env)
    handle = await env.start(Rollout, target, patch=version("v2"), pause=True)
    await env.reached(handle, PAUSED)
    service = await env.get(target)
    config = service["spec"]["rayClusterConfig"]
    config["headGroupSpec"]["template"]["spec"]["containers"][0]["env"][2]["value"] = "theirs"
    await env.patch(target, {"spec": {"rayClusterConfig": config}}, manager="their-pipeline")

    with pytest.raises(Failed, match="their-pipeline changed its spec"):
        await handle.result()

    assert await env.holds() == []
    assert await env.none("Pod", f"{ray.CLUSTER}={rayservice.pending(service)}")
    assert (await env.get(target))["spec"]["rayClusterConfig"] == config

    async def theirs():
        return await env.request(target) == "theirs"

    await eventually(theirs)


@pytest.mark.kuberay((1, 7))
async def test_suspending_a_service_lets_its_requests_finish(env):
    target, _, _ = await add_service(env)
    stream = asyncio.create_task(env.request(target, stream=10))
    await asyncio.sleep(1)

    result = await env.do(Suspend, target)

    assert await stream == "v1"
    assert any("addresses may change" in note for note in result.notes)
    assert await env.none("Pod")


@pytest.mark.stops_operator
@pytest.mark.parametrize("then", ["finish", "abort"])
@pytest.mark.exhaustive
async def test_a_restarted_kuberay_neither_opens_the_gate_nor_deletes_the_old_cluster(env, then):
    target, spec, old = await add_service(env, rayClusterDeletionDelaySeconds=1)
    async with env.load(target) as answers:
        bake = 600 if then == "abort" else 0
        handle = await env.start(Rollout, target, patch=version("v2"), pause=True, bake=bake)
        await env.reached(handle, PAUSED)
        await env.restart_operator()
        assert set(answers) == {"v1"}

        stream = asyncio.create_task(env.request(target, stream=35 if env.real else 8))
        await env.client.promote(target, env.ns)
        await env.reached(handle, BAKING if bake else DRAINING)
        await env.restart_operator()
        if then == "abort":
            await handle.cancel()
        (outcome,) = await asyncio.gather(handle.result(), return_exceptions=True)
        assert await stream == "v1"

    assert set(answers) == {"v1", "v2"}
    if then == "abort":
        assert "cancelled" in str(outcome)
        await env.assert_one_cluster(target, spec, old)
    else:
        assert outcome.outcome == "done"
        await env.assert_one_cluster(target, (await env.get(target))["spec"], outcome.rolled.new_cluster)


@pytest.mark.local_only
@pytest.mark.exhaustive
async def test_a_gate_that_is_shut_again_behind_kuberays_back_is_opened(env):
    target, _, _ = await add_service(env)
    handle = await env.start(Rollout, target, patch=version("v2"), pause=True)
    await env.reached(handle, PAUSED)
    gated = await env.get(target)
    new = await env.ray(target, rayservice.pending(gated))
    async with env.operator_down():
        await env.client.promote(target, env.ns)
        await env.reached(handle, ENDPOINTS)
        await new.deploy(serve.config(gated["spec"]))

        async def opened():
            return list((await new.serve())["applications"]) == ["echo"]

        await eventually(opened)
    assert (await handle.result()).outcome == "done"


@pytest.mark.local_only
async def test_a_terminated_rollout_is_taken_back_by_a_worker(env):
    target, spec, old = await add_service(env)
    handle = await env.start(Rollout, target, patch=version("v2"), bake=300)
    await env.reached(handle, BAKING)
    await handle.workflow.terminate()
    await env.settled()
    await env.assert_one_cluster(target, spec, old)


@pytest.mark.local_only
@pytest.mark.exhaustive
async def test_after_an_abort_the_next_rollout_still_waits_for_requests(env):
    target, _, old = await add_service(env, rayClusterDeletionDelaySeconds=0)
    await env.reached(await env.start(Rollout, target, patch=version("v2"), bake=300), BAKING)
    aborted = await env.cli("abort", target)
    assert aborted.status == 0 and f"on {old}" in aborted.out
    stream = asyncio.create_task(env.request(target, stream=8))
    await asyncio.sleep(0.3)
    await env.do(Rollout, target, patch=version("v3"))
    assert (await stream, await env.request(target)) == ("v1", "v3")


@pytest.mark.local_only
@pytest.mark.exhaustive
async def test_a_pause_has_a_deadline_and_a_users_delay_is_a_minimum(env):
    target, spec, old = await add_service(env, rayClusterDeletionDelaySeconds=8)
    with pytest.raises(Failed, match="nobody promoted it"):
        await env.do(Rollout, target, patch=version("v2"), pause=True, pause_timeout=1)
    await env.assert_one_cluster(target, spec, old)

    result = await env.do(Rollout, target, patch=version("v2"), drain_timeout=1)

    assert result.outcome == "done"
    assert (result.stopped.committed_at - result.rolled.switched_at).total_seconds() >= 8


@pytest.mark.local_only
async def test_dry_run_shows_the_difference_the_gpus_and_what_points_at_the_service(env):
    target, spec, _ = await add_service(env)
    backend = {"service": {"name": "echo-serve-svc", "port": {"number": 8000}}}
    await env.kube.create(
        {"kind": "Ingress", "metadata": {"name": "web", "namespace": env.ns}, "spec": {"defaultBackend": backend}}
    )

    shown = (await env.cli("rollout", target, "--image", "example/new:1", "--dry-run")).out

    for expected in ("+          image: example/new:1", "new cluster", "1 extra GPU", "at least 60 s", "ingress/web"):
        assert expected in shown
    own = {"selector": {"ray.io/serve": "true"}, "ports": [{"port": 80, "targetPort": 8000}]}
    await env.kube.create({"kind": "Service", "metadata": {"name": "mine", "namespace": env.ns}, "spec": own})
    with pytest.raises(Refused, match="service/mine sends traffic to its pods"):
        await env.do(Rollout, target, image="example/new:1")
    assert (await env.get(target))["spec"] == spec


@pytest.mark.local_only
async def test_raw_input_names_a_staged_secret_and_no_other(env):
    target, _, _ = await add_service(env)
    request = {"target": target, "namespace": env.ns}
    for secret, kind in (("mine", "changeover.io/staged"), ("theirs", "Opaque")):
        metadata = {"name": secret, "namespace": env.ns}
        await env.kube.create(
            {"kind": "Secret", "metadata": metadata, "type": kind, "stringData": {"patch": version("v2")}}
        )

    assert "do not belong in Temporal" in (await env.temporal("Rollout", json.dumps(request | {"patch": "{}"}))).out
    assert "no Secret theirs of type" in (await env.temporal("Rollout", json.dumps(request | {"staged": "theirs"}))).out
    assert (await env.temporal("Rollout", json.dumps(request | {"staged": "mine"}))).status == 0

    assert await env.request(target) == "v2"
    assert await env.kube.get(Query("Secret", env.ns, "mine"))
    assert {label(pod, ray.CLUSTER) for pod in await env.all("Pod")} == {name((await env.all("RayCluster"))[0])}
