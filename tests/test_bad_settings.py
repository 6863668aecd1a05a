"""Settings, patches and schedules that cannot work are refused with the cause, and never with a traceback."""

import json
from itertools import product

import pytest

from changeover import Refused, Rollout
from changeover.api import selectors
from changeover.kube.client import ApiError
from tests.harness import eventually

pytestmark = pytest.mark.local_only


async def test_a_temporal_namespace_that_does_not_exist_is_named_by_every_kind_of_command(env):
    for words in (["suspend", "rayjob/a"], ["abort", "rayjob/a"], ["schedule", "list"], ["worker"]):
        ran = await env.cli(*words, TEMPORAL_NAMESPACE="nowhere")
        assert (ran.status, "'nowhere'" in ran.err, "TEMPORAL_NAMESPACE" in ran.err) == (2, True, True), ran.err


async def test_temporals_other_settings_are_checked_too(env):
    for variables, why in (
        ({"TEMPORAL_NAMESPACE": ""}, "TEMPORAL_NAMESPACE"),
        ({"TEMPORAL_ADDRESS": "a b:x"}, "invalid target URL"),
        ({"TEMPORAL_TLS_CLIENT_CERT_PATH": str(env.folder / "absent")}, "No such file"),
        ({"TEMPORAL_TLS_CLIENT_CERT_DATA": "s3cret"}, "both client cert and private key"),
    ):
        ran = await env.cli("schedule", "list", **variables)
        assert (ran.status, why in ran.err, "s3cret" in ran.err) == (2, True, False), ran.err


async def test_any_other_error_from_temporal_is_one_line(env):
    ran = await env.cli("suspend", "rayjob/a", "-o", "json", CHANGEOVER_TASK_QUEUE="q" * 2000)
    assert (ran.status, "Traceback" in ran.err) == (1, False), ran.err
    assert ran.json["summary"].startswith("a call to Temporal failed: ")


def remove(path):
    return [{"op": "remove", "path": f"/spec/{path}"}]


BAD_PATCHES = [
    *({"spec": spec} for spec in (None, 5, "text", [], True)),
    {"spec": {"rayClusterConfig": None}},
    {"spec": {"rayClusterConfig": {"headGroupSpec": None}}},
    {"spec": {"rayClusterConfig": {"workerGroupSpecs": [None]}}},
    {"spec": {"serveConfigV2": "[]"}},
    remove("rayClusterConfig/headGroupSpec/template/spec"),
    remove("absent"),
    [{"op": "move", "from": "/spec", "path": "/spec/serveService"}],
    [{"op": "move", "from": "/metadata/name", "path": "/spec/serveConfigV2"}],
    [{"path": "/spec/suspend"}],
    [None],
    {"spec": {"rayClusterDeletionDelaySeconds": "30"}},
]


async def test_a_patch_that_leaves_no_usable_spec_is_refused(env):
    target = await env.add_kind("rayservice")
    spec = (await env.get(target))["spec"]
    for patch in BAD_PATCHES:
        ran = await env.cli("rollout", target, "--dry-run", "--patch", json.dumps(patch))
        assert (ran.status, "Traceback" in ran.err) == (2, False), (patch, ran.err[-500:])
    with pytest.raises(Refused, match="must change only the spec"):
        await env.do(Rollout, target, patch='{"spec":null}')
    assert (await env.get(target))["spec"] == spec


@pytest.mark.parametrize(
    ("suspend", "resume", "selector", "why"),
    [
        ("0 20 * * *", "0 7 * * *", "team: a", "'team: a' is not a label selector"),
        ("0 0 30 2 *", "0 7 * * *", "team=a", "--suspend '0 0 30 2 *' never fires"),
        ("0 20 * * *", "0 7 1 1 * 2020", "team=a", "--resume '0 7 1 1 * 2020' never fires"),
    ],
)
async def test_a_schedule_that_would_never_act_is_refused_and_leaves_no_half(env, suspend, resume, selector, why):
    async def answered():
        ran = await env.cli("schedule", "create", env.ns, "--suspend", suspend, "--resume", resume, "-l", selector)
        return "no worker serves" not in ran.err and ran

    ran = await eventually(answered)

    assert (ran.status, why in ran.err) == (2, True), ran.err
    assert (await env.cli("schedule", "delete", env.ns)).status == 2


async def test_a_schedules_selector_is_judged_as_the_api_server_judges_it(env):
    keys = ["team", "a.io/B_c", "A.io/b", "a/b/c", "/a", "-a", "in", "é", "", "k" * 64]
    tests = ["", "=a", " == a ", "!=", "=a=b", ": a", " a", "=a b", "=-a", "=in", "='a'", f"={'v' * 64}", ">5", "<a"]
    tests += [">-5", " in (a, b)", " notin(a,)", " in ()", " in a", "in (a)", " IN (a)", " in (a b)", " in (a"]
    typed = {*map("".join, product(keys, ["", "=a"])), *(f"team{test}" for test in tests)} - {""}
    typed |= {"!a", "! a", "!a=b", "!!a", "a,", ",a", "a,,b", "a=,b", "a in (b,c),!d , e!=f", "a;b", "{a: b}", "a=(b)"}
    disputed = []
    for selector in sorted(typed):
        try:
            accepted = await env.all("Pod", selector) == []
        except ApiError:
            accepted = False
        if selectors.is_valid(selector) != accepted:
            disputed.append(selector)
    assert disputed == []
