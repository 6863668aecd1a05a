"""Services and networks that differ from our samples."""

import asyncio
import json

import pytest

from changeover import Refused, Rollout
from changeover.kinds import pods, rayservice
from changeover.kube.client import Call
from changeover.local import gpus
from changeover.plans import serve
from tests.harness import eventually
from tests.scenarios import test_steps
from tests.scenarios.test_rollout import BAKING, add_service, version

GATEWAY = "gateway.networking.k8s.io"


@pytest.mark.firewall
async def test_a_port_that_the_api_server_cannot_reach_is_refused_at_once_by_its_number(env):
    target, _, _ = await add_service(env)
    for port in (8265, 8000):
        await env.block_port(port)
        with pytest.raises(Refused, match=f"cannot be reached on port {port}"):
            await env.do(Rollout, target, patch=version("v2"), probe="/")
    assert len(await env.all("RayCluster")) == 1


@pytest.mark.local_only
@pytest.mark.exhaustive
async def test_a_dashboard_that_cannot_be_read_for_part_of_the_bake_fails_no_release(env):
    target, _, _ = await add_service(env)
    handle = await env.start(Rollout, target, patch=version("v2"), bake=3, probe="/", canary=False)
    await env.reached(handle, BAKING)
    await env.block_port(8265)
    await asyncio.sleep(6)
    assert "its health is not known" in await handle.waiting_for()
    await env.block_port(None)

    assert (await handle.result()).outcome == "done"


@pytest.mark.local_only
async def test_a_referencegrant_is_seen_at_a_version_that_its_group_does_not_prefer(env):
    for kind, api_version in (("HTTPRoute", "v1"), ("ReferenceGrant", "v1beta1")):
        schema = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
        spec = {
            "group": GATEWAY,
            "scope": "Namespaced",
            "names": {"kind": kind, "plural": (plural := f"{kind.lower()}s")},
            "versions": [{"name": api_version, "served": True, "storage": True, "schema": schema}],
        }
        metadata = {"name": f"{plural}.{GATEWAY}", "annotations": {"api-approved.kubernetes.io": "unapproved"}}
        await env.kube.create({"kind": "CustomResourceDefinition", "metadata": metadata, "spec": spec})
    target, _, _ = await add_service(env)
    grant = {"apiVersion": f"{GATEWAY}/v1beta1", "kind": "ReferenceGrant", "metadata": {"name": "others"}}
    path = f"/apis/{GATEWAY}/v1beta1/namespaces/{env.ns}/referencegrants"
    await eventually(lambda: env.kube.write(Call("POST", path, grant)))

    plan = await env.cli("rollout", target, "--patch", version("v2"), "--dry-run")

    assert "kept at least 60 s after the switch, since referencegrant/others" in plan.out


@pytest.mark.real_only
async def test_workers_with_no_proxy_never_turn_ready_and_do_not_hold_a_rollout_up(env):
    service = env.samples.gpu_service(workers=1)
    config = serve.config(service["spec"]) | {"proxy_location": "HeadOnly"}
    service["spec"]["serveConfigV2"] = json.dumps(config)
    target = await env.add(service, wait=False)
    await env.until(target, lambda s: rayservice.active(s.target))
    await eventually(lambda: env.serves(target))

    with pytest.raises(Refused, match="its workers have no proxy"):
        await env.do(Rollout, target, patch=test_steps.version("v2"), max_surge=1)
    async with env.load(target) as answers:
        await env.do(Rollout, target, patch=test_steps.version("v2"), ready_timeout=300)

    assert set(answers) == {"v1", "v2"}
    assert sorted(map(pods.ready, await env.all("Pod"))) == [False, True]


@pytest.mark.real_only
async def test_rays_autoscaler_is_held_during_the_steps_and_then_has_its_bounds_again(env):
    await env.limit_gpus(3)
    service = env.samples.gpu_service()
    service["spec"]["rayClusterConfig"]["enableInTreeAutoscaling"] = True
    service["spec"]["rayClusterConfig"]["workerGroupSpecs"][0] |= {"replicas": 0, "maxReplicas": 4}
    target = await env.add(service)

    async with env.load(target) as answers, gpus.usage(env.kube, env.ns) as used:
        result = await env.do(Rollout, target, patch=test_steps.version("v2"), max_surge=1)

    assert (set(answers), used.most_asked, result.rolled.removed_workers) == ({"v1", "v2"}, 3, 1)
    ((group,),) = (cluster["spec"]["workerGroupSpecs"] for cluster in await env.all("RayCluster"))
    assert (group["minReplicas"], group["replicas"], group["maxReplicas"]) == (0, 2, 4)
