"""Counting room on other nodes, and telling whose budget covers a pod."""

import pytest

from changeover.kube import nodes
from changeover.lock import budget
from changeover.plans.evacuation import Room

GPU = "nvidia.com/gpu"
TAINT = {"key": "team", "value": "a", "effect": "NoSchedule"}


def node(name, gpus, labels=None, **spec):
    return {"metadata": {"name": name, "labels": labels}, "spec": spec, "status": {"allocatable": {GPU: str(gpus)}}}


def pod(gpus, **spec):
    return {"spec": {"containers": [{"resources": {"limits": {GPU: gpus}}}], **spec}}


@pytest.mark.parametrize(
    ("staying", "wanted", "fits"),
    [
        ([node("a", 1), node("b", 1)], [pod(1), pod(1)], True),
        ([node("a", 1), node("b", 1)], [pod(2)], False),
        ([node("a", 2), node("b", 1)], [pod(1), pod(2)], True),
        ([node("a", 8, unschedulable=True)], [pod(0)], False),
        ([node("a", 8, {"gpu": "l4"})], [pod(1, nodeSelector={"gpu": "h100"})], False),
        ([node("a", 8, taints=[TAINT])], [pod(1)], False),
        ([node("a", 8, taints=[TAINT])], [pod(1, tolerations=[{"key": "team", "value": "b"}])], False),
        ([node("a", 8, taints=[TAINT])], [pod(1, tolerations=[{"operator": "Exists"}])], True),
    ],
)
def test_what_has_room(staying, wanted, fits):
    assert Room(staying, []).take(wanted, freed=[]) == fits


def test_a_job_can_use_the_gpus_that_it_frees_and_one_that_does_not_fit_takes_none():
    own = pod(1, nodeName="a")
    room = Room([node("a", 3)], [own])
    assert not room.take([pod(1)] * 3, freed=[])
    assert room.take([pod(1)] * 3, freed=[own])
    assert not room.take([pod(1)], freed=[])


@pytest.mark.parametrize(
    ("selector", "selects"),
    [
        (None, False),
        ({}, True),
        ({"matchLabels": {"app": "a"}}, True),
        ({"matchLabels": {"app": "a", "tier": "gpu"}}, False),
        ({"matchExpressions": [{"key": "app", "operator": "NotIn", "values": ["a"]}]}, False),
        ({"matchExpressions": [{"key": "tier", "operator": "NotIn", "values": ["a"]}]}, True),
        ({"matchExpressions": [{"key": "app", "operator": "Exists"}]}, True),
        ({"matchExpressions": [{"key": "app", "operator": "DoesNotExist"}]}, False),
    ],
)
def test_which_budget_selects_a_pod(selector, selects):
    assert budget.selects({"spec": {"selector": selector}}, {"metadata": {"labels": {"app": "a"}}}) == selects


@pytest.mark.parametrize(
    ("key", "is_notice"),
    [
        ("aws-node-termination-handler/spot-itn", True),
        ("cloud.google.com/impending-node-termination", True),
        (GPU, False),
    ],
)
def test_which_taints_announce_a_drain(key, is_notice):
    assert bool(nodes.notice(node("a", 1, taints=[{"key": key}]))) == is_notice
