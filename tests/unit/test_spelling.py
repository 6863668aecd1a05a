"""Which specs are the same to KubeRay."""

import pytest

from changeover import Refused
from changeover.objects import dig
from changeover.plans import serve
from changeover.plans.checks import notes_on_git
from changeover.plans.spelling import quantity, same, spelled_like
from tests.unit.test_plans import HEAD, SPEC, WORKERS, changed, plan, service

POD = (*HEAD, "template", "spec")
CONTAINER = (*POD, "containers", 0)
LEFT_OUT = object()


def specs(path, *values):
    return [SPEC if value is LEFT_OUT else changed(SPEC, *path, value) for value in values]


@pytest.mark.parametrize(
    ("written", "by_go"),
    [
        ("2048Mi", "2Gi"),
        ("1.5Gi", "1536Mi"),
        ("0.5Ki", "512"),
        ("0.1Gi", "107374182400m"),
        ("2147483648", "2147483648"),
        ("2000M", "2G"),
        (1000, "1k"),
        (1, "1"),
        (0.5, "500m"),
        ("1000m", "1"),
        ("1.500", "1.500"),
        ("10e2", "1e3"),
        ("0.0000000001", "1n"),
        ("0Gi", "0"),
        ("plenty", "plenty"),
    ],
)
def test_a_quantity_is_written_as_go_writes_it(written, by_go):
    assert quantity(written) == by_go


@pytest.mark.parametrize(
    ("path", "one", "other"),
    [
        ((*HEAD, "template", "metadata"), LEFT_OUT, {"creationTimestamp": None, "labels": {}}),
        ((*CONTAINER, "resources"), {}, {"limits": {}}),
        ((*CONTAINER, "resources"), {"limits": {"a.io/gpu": 1}}, {"limits": {"a.io/gpu": "1000m"}}),
        ((*CONTAINER, "env"), [{"name": "A"}], [{"name": "A", "value": ""}]),
        ((*CONTAINER, "args"), LEFT_OUT, []),
        ((*CONTAINER, "ports"), [{"containerPort": 1}], [{"containerPort": 1, "protocol": "TCP"}]),
        ((*CONTAINER, "livenessProbe"), {"exec": {}}, {"exec": {}, "initialDelaySeconds": 0}),
        ((*POD, "hostNetwork"), LEFT_OUT, False),
        ((*POD, "volumes"), [{"emptyDir": {"sizeLimit": "1024Mi"}}], [{"emptyDir": {"sizeLimit": "1Gi"}}]),
        ((*WORKERS, "scaleStrategy"), LEFT_OUT, {}),
        ((*WORKERS, "numOfHosts"), LEFT_OUT, 1),
        (("serveService",), {}, {"metadata": {}, "spec": {}, "status": {"loadBalancer": {}}}),
        (("suspend",), LEFT_OUT, False),
    ],
)
def test_another_spelling_is_no_change_and_is_not_written(path, one, other):
    for stored, wanted in (specs(path, one, other), specs(path, other, one)):
        assert plan(service(**stored), wanted).idle
        assert spelled_like(stored, wanted) == stored


@pytest.mark.parametrize(
    ("path", "one", "other"),
    [
        ((*POD, "volumes"), [{"name": "a"}], [{"name": "a", "emptyDir": {}}]),
        ((*POD, "securityContext"), {}, {"runAsUser": 0}),
        ((*POD, "securityContext"), LEFT_OUT, {}),
        ((*POD, "automountServiceAccountToken"), LEFT_OUT, False),
        ((*POD, "terminationGracePeriodSeconds"), LEFT_OUT, 0),
        ((*POD, "nodeSelector"), LEFT_OUT, {"metadata": ""}),
        ((*POD, "aFieldOfTomorrow"), LEFT_OUT, False),
        ((*CONTAINER, "args"), ["a"], ["a", ""]),
        ((*CONTAINER, "resources"), {"limits": {"memory": "2Gi"}}, {"limits": {"memory": 2147483648}}),
        ((*CONTAINER, "resources"), {}, {"limits": {"cpu": 0}}),
        ((*HEAD, "resources"), {"memory": "2Gi"}, {"memory": "2048Mi"}),
        ((*WORKERS, "suspend"), LEFT_OUT, False),
        (("rayClusterConfig", "autoscalerOptions"), {}, {"resources": {}}),
    ],
)
def test_an_empty_value_or_a_spelling_that_go_keeps_needs_a_new_cluster(path, one, other):
    for stored, wanted in (specs(path, one, other), specs(path, other, one)):
        assert plan(service(**stored), wanted).roll.effect == "new cluster"
        assert spelled_like(stored, wanted) == wanted


def test_beside_a_change_the_rest_keeps_its_stored_spelling():
    stored, wanted = specs((*CONTAINER, "resources"), {"limits": {"memory": "2Gi"}}, {"limits": {"memory": "2048Mi"}})
    dig(wanted, *CONTAINER).update(image="new", args=[])

    written = spelled_like(stored, wanted)

    assert written == changed(stored, *CONTAINER, "image", "new")
    assert same(written, wanted)


def test_git_stands_in_the_way_only_of_fields_that_change():
    s = service()
    owned = {"manager": "argocd-controller", "fieldsV1": {"f:spec": {"f:rayClusterConfig": {}}}}
    s.target["metadata"]["managedFields"] = [owned]
    respelled = changed(SPEC, *CONTAINER, "args", []) | {"serveConfigV2": "applications: [{name: b}]"}

    assert plan(s, spelled_like(SPEC, respelled)).roll.effect == "in place"
    with pytest.raises(Refused, match="owns /spec/rayClusterConfig"):
        plan(s, spelled_like(SPEC, changed(SPEC, *CONTAINER, "args", ["a"])))


@pytest.mark.parametrize(("kind", "noted"), [("RayJob", True), ("RayCluster", False)])
def test_a_false_suspend_in_git_is_noted_only_where_the_operator_erases_it(kind, noted):
    owned = {"manager": "argocd-controller", "fieldsV1": {"f:spec": {"f:rayVersion": {}}}}
    target = {"kind": kind, "metadata": {"name": "a", "managedFields": [owned]}, "spec": {}}
    assert bool(notes_on_git(target, {"suspend": True})) == noted


def test_a_withheld_serve_config_is_given_back_to_the_letter():
    spec = SPEC | {"serveConfigV2": SPEC["serveConfigV2"] + '# "naïve" \\ 😀\n'}
    assert serve.without_gate(serve.withheld(spec, spec, without_workers=False)) == spec
