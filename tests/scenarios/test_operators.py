"""What other scenarios take for granted of the operators and their CRDs. It holds the stand-ins to the real ones."""

import json

import pytest

from changeover import Refused, Rollout
from changeover.kinds import is_suspended, jobset, pods
from changeover.kube.client import ApiError
from changeover.objects import deleting, dig, label, uid
from tests.harness import eventually
from tests.scenarios.test_trainjob import placement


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


async def test_a_rollout_to_a_spec_that_the_crd_does_not_allow_is_refused(env):
    target = await env.add_kind("rayservice")
    before = await env.get(target)
    container = "/spec/rayClusterConfig/headGroupSpec/template/spec/containers/0"
    for path, value, why in (
        ("/spec/serveConfig", "", "unknown field.*spec.serveConfig"),
        (f"{container}/imag", "example/new:1", r"unknown field.*containers\[0\].imag"),
        (f"{container}/env/2/value", 2, r"env\[2\].value.*must be of type string"),
        ("/spec/rayClusterDeletionDelaySeconds", "60", "must be of type integer"),
    ):
        with pytest.raises(Refused, match=f"Kubernetes refuses the new spec.*{why}"):
            await env.do(Rollout, target, patch=json.dumps([{"op": "add", "path": path, "value": value}]))
    assert (await env.get(target))["metadata"]["generation"] == before["metadata"]["generation"]


async def test_what_the_crd_fills_in_is_no_change_to_roll_out(env):
    service = {"apiVersion": "ray.io/v1"} | env.samples.rayservice()
    (written,) = service["spec"]["rayClusterConfig"]["workerGroupSpecs"]
    written["template"]["spec"]["containers"][0]["ports"] = [{"name": "extra", "containerPort": 9000}]
    target = await env.add(service)

    (stored,) = (await env.get(target))["spec"]["rayClusterConfig"]["workerGroupSpecs"]

    assert stored["numOfHosts"] == 1
    assert dig(stored, "template", "spec", "containers", 0, "ports", 0, "protocol") == "TCP"
    assert (await env.do(Rollout, target, manifest=json.dumps(service))).outcome == "unchanged"


async def test_a_trainjob_has_its_own_settings_and_cannot_change_them(env):
    await env.kube.create(env.samples.runtime())
    trainjob, variable = env.samples.trainjob(), {"name": "SAVE_SECONDS", "value": "0.3"}
    trainjob["spec"]["trainer"] = {"image": env.other_image, "numNodes": 1, "env": [variable]}
    trainjob["spec"]["runtimePatches"] = [placement("example.com/mine", nodeSelector={"kubernetes.io/os": "linux"})]
    target = await env.add(trainjob)

    (pod,) = await env.all("Pod")

    (node,) = pod["spec"]["containers"]
    assert node["image"] == env.other_image and [e for e in node["env"] if e["name"] == "SAVE_SECONDS"] == [variable]
    assert pod["spec"]["nodeSelector"] == {"kubernetes.io/os": "linux"}
    for change in (
        {"trainer": {"image": env.samples.image}},
        {"runtimeRef": {"name": "other"}},
        {"managedBy": "kueue.x-k8s.io/multikueue"},
    ):
        with pytest.raises(ApiError, match="immutable"):
            await env.patch(target, {"spec": change})


@pytest.mark.parametrize("suspend", [False, True])
async def test_a_jobset_may_change_only_its_placement_and_only_around_a_suspension(env, suspend):
    made = await env.kube.create(env.samples.jobset())

    async def accepted(pod_spec=(), **fields):
        spec = (await env.get("jobset/batch"))["spec"] | {"suspend": suspend, **fields}
        jobset.templates(spec)["node"]["spec"].update(pod_spec)
        try:
            return bool(await env.kube.send_patch(made, {"spec": spec}, dry_run=True))
        except ApiError as error:
            assert "immutable" in str(error)
            return False

    assert await accepted()
    assert await accepted({"nodeSelector": {"pool": "spot"}}) == suspend
    assert not await accepted({"containers": [{"name": "node", "image": env.other_image}]})
    assert not await accepted({"priorityClassName": "urgent"})
    assert not await accepted({"initContainers": None})
    assert not await accepted(managedBy="example.com/other")


@pytest.mark.local_only  # Trainer 2.3 renders from a snapshot, so an edit of the runtime does not hinder it
async def test_trainer_cannot_suspend_a_jobset_once_its_runtime_has_been_edited(env):
    target = await env.add_kind("trainjob")
    await env.edit_runtime(image=env.other_image)

    await env.patch(target, {"spec": {"suspend": True}})

    assert "immutable" in (await eventually(lambda: warnings(env, "TrainJobResourcesCreationFailed")))[0]
    assert not is_suspended((await env.look(target)).one("JobSet"))
