"""The chart, the alert rules and the wheel."""

import re
import shutil
import sys
import zipfile
from importlib import import_module
from pathlib import Path

import pytest
import yaml
from prometheus_client import generate_latest

from changeover import permissions
from changeover.embedded import programs
from changeover.kube.client import Call
from tests.harness import run

pytestmark = pytest.mark.local_only


async def render(*settings, namespace="ops"):
    values = [f"--set={setting}" for setting in ("image=example/changeover:1", "temporal.secret=temporal", *settings)]
    ran = await run(
        await programs.find("helm", "kubernetes-helm"),
        "template",
        "changeover",
        "deploy/chart",
        "-n",
        namespace,
        *values,
    )
    assert ran.status == 0, ran.err
    return list(filter(None, yaml.load_all(ran.out, yaml.CSafeLoader)))


def granted(role):
    return {
        (group, name): tuple(r["verbs"]) for r in role["rules"] for group in r["apiGroups"] for name in r["resources"]
    }


def test_the_charts_rules_are_the_registrys():
    assert Path("deploy/chart/files/rules.yaml").read_text() == permissions.chart_rules() + "\n", "run `make rules`"


async def test_the_chart_grants_in_the_listed_namespaces_just_what_the_tests_workers_get():
    roles = [obj for obj in await render("namespaces={a,b}") if obj["kind"].endswith("Role")]
    assert {role["metadata"].get("namespace") for role in roles} == {"a", "b", None}
    for role in roles:
        assert granted(role) == (permissions.NAMESPACED if role["kind"] == "Role" else permissions.CLUSTER_WIDE)
    with_nodes = [obj for obj in await render("nodes=true") if obj["kind"] == "ClusterRole"]
    assert [granted(role) for role in with_nodes] == [permissions.CLUSTER_WIDE | permissions.ON_NODES] * 2
    everywhere = [obj for obj in await render("allNamespaces=true") if obj["kind"].endswith("Role")]
    assert [granted(role) for role in everywhere] == [permissions.NAMESPACED | permissions.CLUSTER_WIDE] * 2


@pytest.mark.parametrize(
    ("setting", "limit"),
    [
        ("allNamespaces=true", "512Mi"),
        ("namespaces={" + ",".join(f"team-{index}" for index in range(200)) + "}", "1712Mi"),
        ("resources.limits.memory=2Gi", "2Gi"),
    ],
    ids=["all", "200", "set"],
)
async def test_the_workers_memory_limit_grows_with_their_namespaces_unless_it_is_set(setting, limit):
    (workers,) = (obj for obj in await render(setting) if obj["kind"] == "Deployment")
    resources = workers["spec"]["template"]["spec"]["containers"][0]["resources"]
    assert resources == {"requests": {"cpu": "100m", "memory": "256Mi"}, "limits": {"memory": limit}}


async def test_kubernetes_accepts_the_chart_under_the_restricted_pod_security_standard(env):
    await env.patch(
        {"kind": "Namespace", "metadata": {"name": env.ns}},
        {"metadata": {"labels": {"pod-security.kubernetes.io/enforce": "restricted"}}},
    )
    objects, strict = await render(namespace=env.ns), {"dryRun": "All", "fieldValidation": "Strict"}
    for obj in objects:
        scope = "" if obj["kind"].startswith("Cluster") else f"/namespaces/{env.ns}"
        root = "/api" if obj["apiVersion"] == "v1" else "/apis"
        await env.kube.read(Call("POST", f"{root}/{obj['apiVersion']}{scope}/{obj['kind'].lower()}s", obj, strict))
    specs = [
        obj["spec"].get("jobTemplate", obj)["spec"]
        for obj in objects
        if obj["kind"] in ("Deployment", "CronJob", "Job")
    ]
    assert len(specs) == 3
    for pod in (spec["template"]["spec"] for spec in specs):
        await env.kube.read(
            Call("POST", f"/api/v1/namespaces/{env.ns}/pods", {"metadata": {"name": "p"}, "spec": pod}, strict)
        )
        assert pod["containers"][0]["securityContext"]["readOnlyRootFilesystem"]


async def test_the_chart_leaves_the_uid_to_the_cluster_and_the_image_has_one_that_is_not_root():
    assert not re.search("runAsUser|runAsGroup|fsGroup", str(await render()))
    # The kubelet can enforce runAsNonRoot only on a number.
    assert re.search(r"^USER [1-9]\d*:", Path("deploy/Dockerfile").read_text(), re.MULTILINE)


async def test_the_alerts_name_only_metrics_that_exist():
    (rule,) = (obj for obj in await render("monitoring=true") if obj["kind"] == "PrometheusRule")
    used = set(re.findall(r"changeover_\w+", str(rule)))
    import_module("changeover.metrics")
    assert len(used) == 5
    assert used <= set(re.findall(r"^# TYPE (\w+)", generate_latest().decode(), re.MULTILINE))


async def test_the_wheel_holds_one_top_level_package_with_everything_in_it(tmp_path):
    source = shutil.copytree(
        ".", tmp_path / "source", symlinks=True, ignore=shutil.ignore_patterns(".*", "*.egg-info", "build")
    )
    ran = await run(sys.executable, "-m", "pip", "wheel", "--no-deps", "--no-build-isolation", "-w", tmp_path, source)
    assert ran.status == 0, ran.err
    wheel = zipfile.ZipFile(next(tmp_path.glob("*.whl")))
    names = set(wheel.namelist())
    expected = {
        f"changeover/{file}" for folder in ("workflows", "activities", "worker") for file in Path(folder).rglob("*.py")
    }
    assert expected | {"changeover/py.typed"} <= names
    (scripts,) = (wheel.read(name).decode() for name in names if name.endswith("entry_points.txt"))
    assert "kubectl-changeover = changeover.cli:main" in scripts
    assert {name.split("/")[0].split("-")[0] for name in names} == {"changeover"}
