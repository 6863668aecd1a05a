"""Planning is pure, so these are tables."""

import copy

import pytest

from changeover import Refused, Resume, Rollout, Suspend
from changeover.kinds import Snapshot, pods, ray, runtime
from changeover.local.samples import Samples
from changeover.objects import dig
from changeover.plans import rollout
from changeover.plans.resume import plan_resume, start_spec
from changeover.plans.suspend import plan_suspend

SAMPLES = Samples()
HEAD = ("rayClusterConfig", "headGroupSpec")
WORKERS = ("rayClusterConfig", "workerGroupSpecs", 0)


def stored(obj, status=None, **metadata):
    return obj | {
        "metadata": obj["metadata"] | {"uid": obj["kind"], "generation": 1, **metadata},
        "status": status or {},
    }


def changed(spec, *path_and_value):
    *path, key, value = path_and_value
    result = copy.deepcopy(spec)
    dig(result, *path)[key] = value
    return result


def service(kuberay="v1.7.0", pending=None, **spec):
    made = SAMPLES.rayservice()
    made["spec"] |= spec
    status = {"activeServiceStatus": {"rayClusterName": "old"}, "pendingServiceStatus": {"rayClusterName": pending}}
    return Snapshot(stored(made, status), [stored(SAMPLES.raycluster("old"), annotations={ray.VERSION: kuberay})])


def plan(s, after, exposure=None, **request):
    return rollout.plan_rollout(s, Rollout(target="rayservice/echo", **request), after, exposure)


SPEC = service().target["spec"]
NEW_IMAGE = rollout.with_image(SPEC, "new")
TOLERATING = changed(SPEC, *HEAD, "template", "spec", "tolerations", [{"operator": "Exists"}])
GROWN = changed(SPEC, *WORKERS[:-1], [dig(SPEC, *WORKERS), dig(SPEC, *WORKERS) | {"groupName": "more"}])


@pytest.mark.parametrize(
    ("kuberay", "after", "effect"),
    [
        ("v1.7.0", NEW_IMAGE, "new cluster"),
        ("v1.7.0", changed(SPEC, *WORKERS[:-1], []), "new cluster"),
        ("v1.7.0", changed(SPEC, *WORKERS, "replicas", 5), "nothing"),
        ("v1.7.0", TOLERATING, "nothing"),
        ("v1.5.1", TOLERATING, "new cluster"),
        ("nightly", GROWN, "in place"),
        ("v1.7.0", SPEC | {"serveConfigV2": "applications: [{name: b}]"}, "in place"),
    ],
)
def test_what_a_change_means(kuberay, after, effect):
    assert plan(service(kuberay), after).roll.effect == effect


REDIS = changed(
    SPEC, "rayClusterConfig", "gcsFaultToleranceOptions", {"redisAddress": "r", "externalStorageNamespace": "a"}
)


@pytest.mark.parametrize(
    ("s", "after", "why"),
    [
        (service(**REDIS), rollout.with_image(REDIS, "new"), "share the Redis storage namespace a"),
        (service(pending="other"), NEW_IMAGE, "a rollout to other is already under way"),
        (service(upgradeStrategy={"type": "NewClusterWithIncrementalUpgrade"}), NEW_IMAGE, "incremental"),
        (service(), NEW_IMAGE | {"upgradeStrategy": {"type": "None"}}, "needs a new cluster"),
        (service("v1.3.2"), NEW_IMAGE, "needs KubeRay 1.4 or later, and this is v1.3.2"),
        (service(), NEW_IMAGE | {"serveConfigV2": "[1"}, "cannot read serveConfigV2"),
        (service(), GROWN | {"serveConfigV2": "applications: [{name: b}]"}, "add it first"),
    ],
)
def test_a_harmful_rollout_is_refused(s, after, why):
    with pytest.raises(Refused, match=why):
        plan(s, after)


@pytest.mark.parametrize(
    ("delay", "exposure", "linger"), [(None, None, 5), (None, "x", 60), (0, "x", 5), (20, "x", 20), (300, None, 300)]
)
def test_how_long_the_old_cluster_is_kept(delay, exposure, linger):
    given = {} if delay is None else {"rayClusterDeletionDelaySeconds": delay}
    assert plan(service(**given), NEW_IMAGE | given, exposure).roll.linger == linger


@pytest.mark.parametrize(
    ("kind", "route", "exposed"),
    [
        ("ClusterIP", None, False),
        ("LoadBalancer", None, True),
        ("ClusterIP", {"rules": [{"backendRefs": [{"name": "echo-serve-svc"}]}]}, True),
        ("ClusterIP", {"rules": [{"backendRefs": [{"name": "other"}]}]}, False),
    ],
)
def test_what_counts_as_exposed(kind, route, exposed):
    own = {"metadata": {"name": "echo-serve-svc"}, "spec": {"type": kind}}
    routes = [{"kind": "HTTPRoute", "metadata": {"name": "r"}, "spec": route}] if route else []
    assert bool(rollout.exposure([own], routes)) == exposed


@pytest.mark.parametrize(("before", "after"), [(SAMPLES.image, "example/ray:2"), ("example/own:1", "example/own:1")])
def test_the_autoscalers_image_moves_with_rays_if_it_was_the_same(before, after):
    spec = changed(SAMPLES.rayservice()["spec"], "rayClusterConfig", "autoscalerOptions", {"image": before})
    assert rollout.with_image(spec, "example/ray:2")["rayClusterConfig"]["autoscalerOptions"]["image"] == after


def test_one_image_cannot_replace_two():
    with pytest.raises(Refused, match="different images"):
        rollout.with_image(changed(SPEC, *HEAD, "template", "spec", "containers", 0, "image", "cpu"), "new")


def job(state="Running", cluster=(), **spec):
    made, owned = SAMPLES.rayjob(), SAMPLES.raycluster("c")
    made["spec"] |= spec
    owned["spec"] |= dict(cluster)
    return Snapshot(stored(made, {"jobDeploymentStatus": state, "rayClusterName": "c", "jobId": "j"}), [stored(owned)])


@pytest.mark.parametrize(
    ("s", "why"),
    [
        (job("Complete"), "it has finished"),
        (job(clusterSelector={"a": "b"}), "shared cluster"),
        (job(deletionStrategy={"deletionRules": [{}]}), "deletionRules"),
        (job(managedBy="kueue.x-k8s.io/multikueue"), "MultiKueue"),
        (job(cluster={"gcsFaultToleranceOptions": {"redisAddress": "r"}}), "Redis.*--no-checkpoint"),
    ],
)
def test_what_cannot_be_suspended_is_refused(s, why):
    with pytest.raises(Refused, match=why):
        plan_suspend(s, Suspend(target="rayjob/train"))


def test_a_service_cannot_be_suspended_before_kuberay_1_7():
    with pytest.raises(Refused, match=r"needs KubeRay 1\.7"):
        plan_suspend(service("v1.6.2"), Suspend(target="rayservice/echo"))


def test_a_workload_that_kueue_deactivated_itself_is_not_overruled():
    evicted = {
        "conditions": [{"type": "Evicted", "status": "True", "reason": "DeactivatedDueToMaximumExecutionTimeExceeded"}]
    }
    s = job("Suspended", suspend=True)
    s.workload = {"metadata": {"name": "w"}, "spec": {"active": False}, "status": evicted}
    with pytest.raises(Refused, match="Kueue deactivated it itself"):
        plan_resume(s, Resume(target="rayjob/train"))


def test_adopting_is_refused_if_it_would_delete_volumes_and_resume_if_the_jobset_is_missing():
    trainjob, jobset = SAMPLES.trainjob(), SAMPLES.jobset()
    trainjob["spec"]["suspend"] = True
    jobset["spec"] |= {"suspend": True, "volumeClaimPolicies": [{"templates": [{"metadata": {"name": "data"}}]}]}
    parts = [stored(SAMPLES.runtime()), stored(jobset)]
    with pytest.raises(Refused, match="volumes made from data"):
        plan_resume(Snapshot(stored(trainjob), parts), Resume(target="trainjob/tune", adopt_runtime=True))
    with pytest.raises(Refused, match=r"JobSet is missing.*--adopt-runtime"):
        plan_resume(Snapshot(stored(trainjob), parts[:1]), Resume(target="trainjob/tune"))


@pytest.mark.parametrize(
    ("spec", "keeps"),
    [
        ({"containers": [{"name": "ray"}, {"name": "autoscaler"}]}, False),
        ({"containers": [{"name": "ray"}, {"name": "log-shipper"}]}, True),
        ({"containers": [{"name": "ray"}], "initContainers": [{"name": "mesh", "restartPolicy": "Always"}]}, True),
        ({"containers": [{"name": "ray", "lifecycle": {"preStop": {"sleep": {}}}}]}, True),
        ({"containers": [{"name": "ray"}], "terminationGracePeriodSeconds": 120}, True),
    ],
)
def test_which_pods_keep_their_grace(spec, keeps):
    assert pods.needs_its_grace({"spec": spec}) == keeps


def test_what_the_trainjob_itself_overrides_is_not_drift():
    source, trainjob, jobset = SAMPLES.runtime(), SAMPLES.trainjob(), SAMPLES.jobset()
    trainjob["spec"]["trainer"] = {"image": "mine", "env": [{"name": "SAVE_SECONDS", "value": "9"}]}
    dig(jobset, "spec", "replicatedJobs", 0, "template", "spec", "template", "spec", "containers", 0).update(
        image="mine", env=[{"name": "SAVE_SECONDS", "value": "9"}, {"name": "PET_NNODES", "value": "2"}]
    )
    assert runtime.drift(Snapshot(trainjob, [jobset]), source) == []
    del trainjob["spec"]["trainer"]["image"]
    assert runtime.drift(Snapshot(trainjob, [jobset]), source) == [
        f"node/node: running mine, the runtime now says {SAMPLES.image}"
    ]


@pytest.mark.parametrize(
    ("trainer", "wrapped"),
    [({"command": ["lmp"], "args": ["-v", "x"]}, "lmp -v x"), ({}, ""), ({}, "run it")],
    ids=["the TrainJob's command", "none, as in Trainer 2.2", "the runtime's"],
)
def test_what_trainers_flux_policy_rewrites_is_not_drift(trainer, wrapped):
    source, trainjob, jobset = SAMPLES.runtime(), SAMPLES.trainjob(), SAMPLES.jobset()
    pod = ("spec", "replicatedJobs", 0, "template", "spec", "template", "spec")
    source["spec"]["mlPolicy"], trainjob["spec"]["trainer"] = {"flux": {}}, trainer
    node = dig(source["spec"]["template"], *pod, "containers", 0)
    node["command"] = ["run", "it"]
    dig(jobset, *pod, "containers", 0)["command"] = ["/bin/bash", "/etc/flux-config/entrypoint.sh", wrapped]
    dig(jobset, *pod, "initContainers").append({"name": "flux-installer", "image": "flux-view"})
    s = Snapshot(trainjob, [jobset])

    assert runtime.drift(s, source) == []
    node["command"] = ["another"]
    assert len(runtime.drift(s, source)) == (wrapped == "run it")
    del source["spec"]["mlPolicy"]["flux"]
    assert "node/flux-installer: running flux-view, the runtime now says nothing" in runtime.drift(s, source)


def test_a_raycluster_whose_flag_was_removed_is_told_false():
    cluster = stored(SAMPLES.raycluster(), {"conditions": [{"type": "RayClusterSuspended", "status": "True"}]})
    assert start_spec(Snapshot(cluster)) == {"suspend": False}


def test_an_elastic_job_with_two_live_workloads_is_refused():
    s = job()
    s.workloads = [{"metadata": {"name": "admitted"}}, {"metadata": {"name": "larger"}}]
    s.workload = s.workloads[1]
    with pytest.raises(Refused, match="elastic job that is being resized, with the Workloads admitted, larger"):
        plan_suspend(s, Suspend(target="rayjob/train"))


def test_a_job_whose_rank_has_finished_is_not_resumed_without_it():
    made = SAMPLES.job()
    made["spec"] |= {"suspend": True, "parallelism": 2, "completions": 2}
    with pytest.raises(Refused, match="index 1 has finished"):
        plan_resume(Snapshot(stored(made, {"completedIndexes": "1"})), Resume(target="job/solo"))
