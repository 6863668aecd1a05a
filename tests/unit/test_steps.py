"""The arithmetic of a rollout in steps."""

import re
from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from changeover import Refused, Rollout
from changeover.api.requests import StepOptions
from changeover.local.samples import Samples
from changeover.plans import moves, serve, stepping
from changeover.plans.moves import Cluster, Worker
from changeover.plans.placement import Placement
from changeover.records import Size


def cluster(*workers, head=""):
    """Each worker is "group:replicas", with a letter for each replica."""
    made = [Worker(str(i), w.partition(":")[0], Counter(w.partition(":")[2])) for i, w in enumerate(workers)]
    groups = dict(Counter(worker.group for worker in made))
    replicas = sum((worker.replicas for worker in made), Counter(head))
    return Cluster(Size(workers=groups, replicas=replicas), groups, made, Counter(head))


def config(workers):
    spec = Samples().cluster_spec("any")
    (gpu,) = spec["workerGroupSpecs"]
    cpu = gpu | {"template": spec["headGroupSpec"]["template"]}
    return spec | {"workerGroupSpecs": [(cpu if g == "cpu" else gpu) | {"groupName": g} for g in workers]}


def forecast(old, new=None, **options):
    new = new or old.asked
    limits = stepping.limits_asked_for(StepOptions(**options), old.asked, new)
    return stepping.forecast(old, new, limits, (config(old.asked), config(new)))


@given(st.integers(1, 30), st.integers(1, 30), st.integers(0, 5), st.integers(0, 5), st.integers(1, 3))
def test_any_sizes_finish_within_their_limits(old, new, surge, unavailable, on_each):
    unavailable = unavailable or int(not surge)
    options = {"max_surge": surge, "max_unavailable": unavailable}

    expected = forecast(cluster(*["gpu:" + "a" * on_each] * old), {"gpu": new}, **options)

    assert expected.most_gpus <= max(old, new) + surge
    assert expected.least_capacity >= 1 - unavailable / old - 1e-9
    assert sum(int(n) for step in expected.steps for n in re.findall(r"^add (\d+)", step)) == new


@pytest.mark.parametrize(
    ("old", "options", "most_gpus", "least_capacity"),
    [
        (cluster("gpu:ab", "gpu:ab", "gpu:ab"), {"max_surge": 1}, 4, 1),
        (cluster("gpu:a", "gpu:a", "gpu:b", "gpu:b"), {"max_surge": 2}, 6, 1),
        (cluster("gpu:ai", "gpu:a", "gpu:a"), {"max_surge": 1}, 4, 1),  # an ingress with one replica
        (cluster("gpu:a", "gpu:a", "gpu:a", head="i"), {"max_surge": 1}, 4, 1),
        (cluster("cpu:i", "gpu:a", "gpu:a", "gpu:a"), {"max_surge": 2}, 4, 1),
        (cluster("east:a", "east:a", "west:a", "west:a"), {"max_surge": 1}, 5, 1),
        (cluster("gpu:a", "gpu:", "gpu:a", "gpu:a"), {"max_surge": 1}, 5, 1),
        (cluster(*["gpu:a"] * 8), {"max_surge": "25%"}, 10, 1),
        (cluster(*["gpu:a"] * 4), {"max_surge": 0}, 4, 0.75),
        (cluster("gpu:a", "gpu:b"), {"max_unavailable": "100%"}, 2, 0),
    ],
)
def test_what_a_layout_needs(old, options, most_gpus, least_capacity):
    assert forecast(old, **options)[1:] == (most_gpus, least_capacity)


def test_replicas_that_span_pods_leave_all_at_once_or_not_at_all():
    old = cluster("gpu:a", "gpu:", "gpu:a", "gpu:")
    old.is_divisible = False
    with pytest.raises(Refused, match="its replicas span pods"):
        forecast(old, max_surge=1)
    assert forecast(old, max_unavailable="100%").steps[0].startswith("drain and remove 4 old workers")


@pytest.mark.parametrize(
    ("actors", "bundles", "is_divisible"),
    [([], "11", True), ([("Engine", "1")], "", True), ([("Engine", "2")], "", False), ([], "12", False)],
)
def test_a_replica_that_uses_another_pod_shows_in_rays_state(actors, bundles, is_divisible):
    pod = {"metadata": {"name": "one", "labels": {"ray.io/cluster": "c"}}, "status": {"podIP": "192.0.2.1"}}
    replica = {"state": "RUNNING", "node_id": "1", "node_ip": "192.0.2.1"}
    status = {"applications": {"app": {"deployments": {"D": {"replicas": [replica]}}}}}
    listed = [{"class_name": name, "node_id": node} for name, node in [("ProxyActor", "2"), *actors]]
    groups = [{"bundles": [{"node_id": node} for node in bundles]}]
    assert Placement({"metadata": {"name": "c"}}, [pod], status).is_divisible(listed, groups) == is_divisible


def test_deployments_grow_in_proportion_and_none_is_lowered():
    target = Cluster(Size(workers={"gpu": 8}, replicas={"a": 6, "b": 2}), {"gpu": 4})
    assert moves.replicas_to_ask(target, Counter(a=1), {}) == {"a": 1, "b": 1}
    assert moves.replicas_to_ask(target, Counter("ab"), {}) == {"a": 3, "b": 1}
    assert moves.replicas_to_ask(target, Counter("ab"), {"a": 5}) == {"a": 5, "b": 1}


def test_a_spec_that_was_left_with_no_workers_gets_them_back_with_the_gate_removed():
    spec = Samples().gpu_service(workers=3)["spec"]
    withheld = serve.withheld(spec, spec, without_workers=True)
    assert withheld["rayClusterConfig"]["workerGroupSpecs"][0]["replicas"] == 0
    assert serve.without_gate(withheld) == spec


@pytest.mark.parametrize(
    "options", [{"max_surge": "-1"}, {"max_surge": "1.5"}, {"max_unavailable": "101%"}, {"max_surge": True}]
)
def test_a_bad_number_of_workers_is_refused(options):
    with pytest.raises(Refused, match="neither a number of workers nor a percentage"):
        Rollout.parse({"target": "rayservice/echo", **options})


def test_limits_that_allow_no_move_are_refused():
    with pytest.raises(Refused, match="no worker could move"):
        Rollout.parse({"target": "rayservice/echo", "max_surge": 0, "max_unavailable": "0%"})
