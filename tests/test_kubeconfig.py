"""The same kubeconfig gives the same identity as with kubectl, or fails as it does. The API server says who asked."""

import asyncio
import base64
import socket
from pathlib import Path

import pytest

from changeover import Changeover, Failed, Refused
from changeover.cli.options import Invocation
from changeover.embedded import programs
from changeover.kinds import is_suspended
from changeover.kube.client import Call
from tests.harness import run
from tests.kubeconfigs import PLUGIN, Files

pytestmark = pytest.mark.local_only

REVIEWS = "/apis/authentication.k8s.io/v1/selfsubjectreviews"


def flag(path):
    return path, None


def merged(*paths):
    return None, ":".join(paths)


def relative_plugin(f):
    f.raw("sub/beside", PLUGIN)
    return flag(f.write({"exec": f.plugin(f.worker["token"], "./beside")}, "sub/config"))


def relative_token_file(f):
    f.raw("sub/token", f.worker["token"] + "\n")
    return merged(f.write(users=[]), f.write({"tokenFile": "token"}, "sub/config"))


def authority_twice(f):
    data = base64.b64encode(Path(f.cluster["certificate-authority"]).read_bytes()).decode()
    return flag(f.write(cluster=f.cluster | {"certificate-authority-data": data}))


def oidc(f):
    settings = {"id-token": f.worker["token"], "client-id": "us", "idp-issuer-url": f.cluster["server"]}
    return flag(f.write({"auth-provider": {"name": "oidc", "config": settings}}))


INSECURE = {"insecure-skip-tls-verify": True}
EVERYTHING = {
    "as": "zoë",
    "as-uid": "1234",
    "as-groups": ["one", "two, three"],
    "as-user-extra": {"example.com/scope 100%": ["read", "write"], "Reason": ["a test"]},
}

# Case: who is expected, or None for an error; and the --kubeconfig and KUBECONFIG that it makes.
CASES = {
    "a plain file": ("admin", lambda f: flag(f.write())),
    "a missing file": (None, lambda f: ("absent", f.write())),
    "a directory": (None, lambda f: (str(f.folder), f.write())),
    "a list in the flag": (None, lambda f: flag(f"{f.write()}:{f.write(name='b')}")),
    "a colon in the name": ("admin", lambda f: flag(f.write(name="arn:aws:eks"))),
    "an empty flag": ("worker", lambda f: ("", f.write(f.worker))),
    "no current context": (None, lambda f: (f.write(name="b", current_context=""), f.write())),
    "an empty file": (None, lambda f: (f.raw("empty", ""), f.write())),
    "only missing files listed": (None, lambda f: merged("absent")),
    "a missing file listed": ("admin", lambda f: merged("absent", f.write())),
    "an empty file listed": ("admin", lambda f: merged(f.raw("empty", ""), f.write(), "/dev/null")),
    "a directory listed": (None, lambda f: merged(str(f.folder), f.write())),
    "a tilde listed": ("admin", lambda f: (f.write(f.worker, "b"), merged("~/b", f.write()))[1]),
    "the first user wins": ("worker", lambda f: merged(f.write(f.worker), f.write(f.admin | {"as": "x"}, "b"))),
    "the first current context wins": ("admin", lambda f: merged(f.write(), f.write(name="b", current_context="x"))),
    "a path is relative to its own file": ("worker", relative_token_file),
    "UTF-16": ("admin", lambda f: flag(f.write(encoding="utf-16"))),
    "UTF-8 with a mark": ("admin", lambda f: flag(f.write(encoding="utf-8-sig"))),
    "nulls and blanks": ("admin", lambda f: flag(f.write(f.admin | {"exec": None, "as": "", "client-key-data": ""}))),
    "a name twice": (None, lambda f: flag(f.write(users=[{"name": "me", "user": u} for u in (f.admin, f.worker)]))),
    "the wrong shape": (None, lambda f: flag(f.write(users={"me": f.admin}))),
    "an authority twice": (None, authority_twice),
    "no verification": ("admin", lambda f: flag(f.write(cluster={"server": f.cluster["server"]} | INSECURE))),
    "an authority and no verification": (None, lambda f: flag(f.write(cluster=f.cluster | INSECURE))),
    "the wrong server name": (None, lambda f: flag(f.write(cluster=f.cluster | {"tls-server-name": "wrong"}))),
    "oidc": ("worker", oidc),
    "as": ("viewer", lambda f: flag(f.write(f.admin | {"as": "viewer"}))),
    "as, with everything": ("zoë", lambda f: flag(f.write(f.admin | EVERYTHING))),
    "as, without the right": (None, lambda f: flag(f.write(f.worker | {"as": "admin"}))),
    "groups without as": (None, lambda f: flag(f.write(f.admin | {"as-groups": ["one"]}))),
    "a token and a token file": (
        "worker",
        lambda f: flag(f.write(f.admin | {"tokenFile": f.raw("t", f.worker["token"])})),
    ),
    "a token and a password": (None, lambda f: flag(f.write(f.admin | {"username": "a", "password": "b"}))),
    "a token and a plugin": ("worker", lambda f: flag(f.write(f.worker | {"exec": f.plugin(f.admin["token"])}))),
    "a plugin and as": ("viewer", lambda f: flag(f.write({"exec": f.plugin(f.admin["token"]), "as": "viewer"}))),
    "a relative plugin": ("worker", relative_plugin),
    "a plugin that wants the cluster": (
        "admin",
        lambda f: flag(f.write({"exec": f.plugin(f.admin["token"], WANTS_CLUSTER="1") | {"provideClusterInfo": True}})),
    ),
    "a missing plugin": (None, lambda f: flag(f.write({"exec": f.plugin("", "./absent")}))),
    "a plugin that gives nothing": (None, lambda f: flag(f.write({"exec": f.plugin("")}))),
}


@pytest.fixture
def files(env, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("KUBERNETES_SERVICE_HOST", raising=False)
    return Files(env, tmp_path)


@pytest.fixture
def nowhere():
    """An address of our own that refuses connections."""
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        yield f"127.0.0.1:{unused.getsockname()[1]}"


async def who_kubectl_is(kubectl, path, nowhere):
    words = [] if path is None else [f"--kubeconfig={path}"]
    # With no cluster configured, kubectl dials KUBERNETES_MASTER.
    ran = await run(kubectl, *words, "auth", "whoami", "-o=json", env={"KUBERNETES_MASTER": f"http://{nowhere}"})
    return ran.json["status"]["userInfo"] if ran.status == 0 else None


async def who_we_are(path):
    try:
        async with Invocation(None, None, path, False).kube() as kube:
            return (await kube.read(Call("POST", REVIEWS, {}))).json()["status"]["userInfo"]
    except Refused, Failed:
        return None


async def test_we_are_whoever_kubectl_is(files, monkeypatch, nowhere, subtests):
    kubectl = await programs.install("kubectl", "kubernetes-client=1.34")
    monkeypatch.setenv("HOME", str(files.folder))
    for case, (expected, make) in CASES.items():
        with subtests.test(case):
            path, listed = make(files)
            monkeypatch.setenv("KUBECONFIG", listed or "")
            theirs = await who_kubectl_is(kubectl, path, nowhere)
            assert (theirs and theirs["username"].rpartition(":")[2]) == expected
            assert await who_we_are(path) == theirs


COMMANDS = [
    "suspend {}",
    "suspend {} --dry-run",
    "resume --all --yes",
    "restart {}",
    "promote {}",
    "abort {}",
    "undo rayservice/echo",
    "status {}",
    "history {}",
    "logs {}",
    "doctor -A",
    "release --all -A",
    "schedule list",
    "ui",
    "worker",
]


async def test_every_command_refuses_a_kubeconfig_that_does_not_exist(env, subtests):
    target = await env.add_kind("jobset")
    for command in COMMANDS:
        with subtests.test(command):
            words = command.format(target).split()
            ran = await asyncio.wait_for(env.cli(*words, "-n", env.ns, "--kubeconfig", env.folder / "absent"), 120)
            assert (ran.status, "absent does not exist" in ran.err) == (2, True), ran.err
    assert not is_suspended(await env.get(target))


async def test_a_kubeconfig_that_names_no_cluster_does_not_mean_the_workers(env, files):
    target, unset = await env.add_kind("jobset"), files.write(name=".kube/config", current_context="")
    for variables in ({"KUBECONFIG": "absent"}, {"KUBECONFIG": unset}, {"KUBECONFIG": None, "HOME": str(files.folder)}):
        ran = await env.cli("suspend", target, "-n", env.ns, **variables)
        assert ran.status == 2, ran.err
    assert not is_suspended(await env.get(target))


async def test_a_named_kubeconfig_never_means_the_pods_own_account(env, files, monkeypatch):
    files.raw("account/namespace", "pods-own")
    files.raw("account/ca.crt", "")
    monkeypatch.setattr("changeover.kube.kubeconfig.ACCOUNT", files.folder / "account")
    monkeypatch.setenv("KUBERNETES_SERVICE_HOST", "127.0.0.1")
    monkeypatch.setenv("TEMPORAL_ADDRESS", env.servers.temporal)
    monkeypatch.setenv("KUBECONFIG", "absent")

    assert (await Changeover.connect()).cluster.namespace == "pods-own"
    for named in ("absent", f"absent:{files.write()}", files.write(name="unset", current_context="")):
        with pytest.raises(Refused, match=r"does not exist|no current context"):
            await Changeover.connect(kubeconfig_files=named)


@pytest.mark.parametrize("text", ["users: [{name: me, user: {token: [hunter2]}}]", "token: 'hunter2", "hunter2"])
async def test_a_broken_kubeconfig_is_not_quoted(tmp_path, text):
    (tmp_path / "config").write_text(text)
    with pytest.raises(Refused, match="kubeconfig") as refusal:
        await Changeover.connect(kubeconfig_files=str(tmp_path / "config"))
    assert "hunter2" not in str(refusal.value)
