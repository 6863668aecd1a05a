"""What other scenarios take for granted of the operators and their CRDs. It holds the stand-ins to the real ones."""

import pytest

from changeover.kinds import pods
from changeover.objects import deleting, label, uid
from tests.harness import eventually


async def warnings(env, reason):
    return [event["message"] for event in await env.all("Event") if event["reason"] == reason]


@pytest.mark.kuberay((1, 6))
async def test_kuberay_leaves_a_cluster_alone_while_it_uses_a_feature_that_is_off(env):
    target = await env.add(env.samples.raycluster())
    before = await env.look(target)
    groups = [group | {"suspend": True} for group in before.target["spec"]["workerGroupSpecs"]]

    invalid = {"enableInTreeAutoscaling": True, "workerGroupSpecs": groups, "suspend": True}
    await env.patch(target, {"spec": invalid})

    assert "gpu cannot be suspended" in (await eventually(lambda: warnings(env, "InvalidRayClusterSpec")))[0]
    s = await env.look(target)
    assert {uid(pod) for pod in s.pods if pods.ready(pod)} == set(map(uid, before.pods))

    await env.patch(target, {"spec": {"enableInTreeAutoscaling": False, "suspend": False}})
    await env.until(target, lambda s: [label(p, "ray.io/node-type") for p in s.pods if not deleting(p)] == ["head"])
