"""Whether KubeRay will make a new cluster: the spellings that mean nothing, and the guesses that turn out wrong."""

import asyncio
import json

import pytest
import yaml

from changeover import Failed, Refused, Rollout, names
from changeover.kinds import ray, rayservice
from changeover.local.samples import serve_config
from changeover.objects import dig
from changeover.plans import serve
from tests.harness import eventually
from tests.scenarios.test_rollout import PAUSED, add_service, version

ONE_REPLICA = serve_config({"num_replicas": 1})
RENAMED = ONE_REPLICA.replace("name: echo", "name: other\n  route_prefix: /other")
NO_NEW_CLUSTERS = {"type": "None"}


def head(config):
    return dig(config, "headGroupSpec", "template", "spec", "containers", 0)


def as_people_write_it(env):
    service = {"apiVersion": "ray.io/v1"} | env.samples.rayservice(workers=0)
    service["spec"] |= {"serveConfigV2": ONE_REPLICA, "excludeHeadPodFromServeSvc": False}
    container = head(service["spec"]["rayClusterConfig"])
    container["resources"] = {"limits": {"nvidia.com/gpu": 1}, "requests": {"cpu": "0.1", "memory": "1024Mi"}}
    container["env"].append({"name": "EMPTY", "value": ""})
    container["args"] = []
    return service


async def roll_out_file(env, target, service, *flags):
    ran = await env.cli("rollout", target, "-f", "-", "-o", "json", *flags, stdin=yaml.safe_dump(service).encode())
    assert ran.status == 0, ran.err
    return ran.json


async def applications(env, target, cluster):
    return (await (await env.ray(target, cluster)).serve())["applications"]


async def drifted(env):
    """A service whose spec says v2 while its cluster runs v1, as upgradeStrategy None leaves it."""
    target, _, old = await add_service(env, serveConfigV2=ONE_REPLICA, upgradeStrategy=NO_NEW_CLUSTERS)
    await env.kube.send_patch(await env.get(target), json.loads(version("v2")))
    s = await env.until(target, lambda s: rayservice.observed(s.target))
    return target, s.target["spec"], old


@pytest.mark.exhaustive
async def test_the_file_that_made_a_service_changes_nothing_and_its_serve_config_changes_in_place(env):
    service = as_people_write_it(env)
    target = await env.add(service)
    made = await env.get(target)
    if env.servers.options.kuberay >= (1, 7):  # which spells the spec anew as it adds its finalizer
        assert head(made["spec"]["rayClusterConfig"])["resources"]["requests"] == {"cpu": "100m", "memory": "1Gi"}

    assert (await roll_out_file(env, target, service))["outcome"] == "unchanged"
    assert (await env.get(target))["metadata"]["generation"] == made["metadata"]["generation"]

    config = {"serveConfigV2": serve_config({"num_replicas": 2})}
    service["spec"] |= config
    shown = (await roll_out_file(env, target, service, "--dry-run"))["difference"].splitlines()[2:]
    assert [line for line in shown if line[0] in "+-"] == ["-- '    num_replicas: 1'", "+- '    num_replicas: 2'"]
    assert (await roll_out_file(env, target, service))["rolled"]["effect"] == "in place"
    await env.assert_one_cluster(target, made["spec"] | config, rayservice.active(made))
    assert len(serve.replicas(serve.deployments(await (await env.ray(target)).serve())["echo", "Echo"])) == 2

    assert (await env.do(Rollout, target, undo=True)).rolled.effect == "in place"
    await env.assert_one_cluster(target, made["spec"], rayservice.active(made))


@pytest.mark.exhaustive
async def test_a_spec_that_is_only_spelled_anew_during_a_rollout_is_still_ours(env):
    target, _, old = await add_service(env)
    handle = await env.start(Rollout, target, patch=version("v2"), pause=True)
    await env.reached(handle, PAUSED)
    config = (await env.get(target))["spec"]["rayClusterConfig"]
    head(config).update(args=[], resources={"limits": {"nvidia.com/gpu": "1000m"}})
    await env.patch(target, {"spec": {"rayClusterConfig": config}}, manager="their-pipeline")

    await env.client.promote(target, env.ns)

    assert (await handle.result()).outcome == "done"
    assert await env.request(target) == "v2"
    assert await env.none("Pod", f"{ray.CLUSTER}={old}")


async def test_where_kuberay_makes_no_new_cluster_the_serving_one_is_sent_nothing(env):
    target, spec, old = await drifted(env)
    change = [
        *json.loads(version("v1")),
        {"op": "remove", "path": "/spec/upgradeStrategy"},
        {"op": "replace", "path": "/spec/serveConfigV2", "value": RENAMED},
    ]
    seen = set()
    async with env.load(target) as answers:
        result = asyncio.create_task(env.do(Rollout, target, patch=json.dumps(change), ready_timeout=6))

        async def ended():
            seen.update(await applications(env, target, old))
            return result.done()

        await eventually(ended)

    assert seen == {"echo"}
    assert set(answers) == {"v1"}
    with pytest.raises(Failed, match=r"KubeRay made no new cluster.*back on its old spec"):
        await result
    await env.assert_one_cluster(target, spec, old)


async def test_a_new_cluster_that_the_plan_did_not_foresee_gets_no_traffic(env):
    target, spec, old = await drifted(env)
    allow = json.dumps({"spec": {"upgradeStrategy": None}})
    with pytest.raises(Refused, match=f"{old} was not made from"):
        await env.do(Rollout, target, patch=allow)

    # With the RayCluster edited to match, only KubeRay's hash knows that its pods are from another spec.
    (cluster,) = await env.all("RayCluster")
    await env.patch(cluster, {"spec": spec["rayClusterConfig"]})
    async with env.load(target) as answers:
        with pytest.raises(Failed, match=r"KubeRay began a new cluster.*back on its old spec"):
            await env.do(Rollout, target, patch=allow)

    assert set(answers) == {"v1"}
    await env.assert_one_cluster(target, spec, old)


@pytest.mark.local_only
async def test_with_no_worker_to_shut_the_gate_kuberay_still_cannot_switch(env):
    target, _, old = await add_service(env)
    async with env.operator_down():
        handle = await env.start(Rollout, target, patch=version("v2"))
        await env.until(target, lambda s: names.GATE in s.target["spec"]["serveConfigV2"])
        env.kill_worker()
    s = await env.until(target, lambda s: len(s.pods) == 2)
    await env.restart_operator()

    assert await applications(env, target, rayservice.pending(s.target)) == {}
    assert rayservice.active(await env.get(target)) == old
    env.start_worker()
    assert (await handle.result()).outcome == "done"


async def test_after_going_back_in_place_the_old_application_answers_at_once(env):
    target, spec, old = await add_service(env, serveConfigV2=ONE_REPLICA)
    bad = {"serveConfigV2": RENAMED.replace("echo:app", "missing:app")}

    with pytest.raises(Failed, match="back on its old spec"):
        await env.do(Rollout, target, patch=json.dumps({"spec": bad}))

    assert await env.request(target) == "v1"
    assert {name: app["status"] for name, app in (await applications(env, target, old)).items()} == {"echo": "RUNNING"}
    await env.assert_one_cluster(target, spec, old)


@pytest.mark.local_only
@pytest.mark.parametrize(
    "change",
    [version("v2"), json.dumps({"spec": {"serveConfigV2": RENAMED.replace("echo:", "no:")}})],
    ids=["new cluster", "in place"],
)
@pytest.mark.exhaustive
async def test_a_service_whose_old_applications_do_not_run_is_not_said_to_be_back(env, change):
    target, _, old = await add_service(env)
    bad = {"serveConfigV2": serve_config({"num_replicas": 1}, "missing:app")}
    await env.patch(target, {"spec": bad})
    spec = (await env.until(target, lambda s: rayservice.observed(s.target))).target["spec"]

    with pytest.raises(Failed) as failure:
        await env.do(Rollout, target, patch=change)

    assert "is back" not in str(failure.value)
    assert any("application echo is DEPLOY_FAILED" in note for note in failure.value.result.notes)
    await env.assert_one_cluster(target, spec, old)
