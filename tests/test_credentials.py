"""Signing in, and staying signed in as the same user."""

import asyncio
import os
import pty
import ssl
from pathlib import Path

import psutil
import pytest
from aiohttp import test_utils, web
from yarl import URL

from changeover import Refused
from changeover.kinds import ray
from changeover.kube import exec_plugin, kubeconfig
from changeover.kube.client import ApiError, Call, Kube
from changeover.kube.login import log_in
from changeover.kube.proxy import proxy_for
from changeover.objects import Query, label
from changeover.ray.dashboard import Ray
from tests.harness import BIN, eventually
from tests.kubeconfigs import Files

pytestmark = pytest.mark.local_only


@pytest.fixture
def files(env, tmp_path):
    return Files(env, tmp_path)


def connect(path):
    return Kube(kubeconfig.require(files=path))


async def test_a_rejected_token_is_replaced_but_never_by_another_servers_or_users(env, files):
    maps = Query("ConfigMap", env.ns)
    async with connect(files.write({"token": "expired"})) as kube:
        for changes in ({"user": files.admin | {"as": "viewer"}}, {"cluster": {"server": "https://127.0.0.1:1"}}):
            files.write(**changes)
            await kube._renew(older_than=0, reread=True)
            with pytest.raises(ApiError, match="Unauthorized"):
                await kube.list(maps)
        files.write()
        assert await eventually(lambda: kube.list(maps))


async def test_a_token_that_works_is_kept_when_the_file_gets_another(env, files):
    async with connect(files.write(files.worker)) as kube:
        files.write(files.admin)
        await kube._renew(older_than=0)
        with pytest.raises(ApiError, match="forbidden"):
            await kube.list(Query("Secret", "default"))


async def test_a_plugin_that_fails_is_tried_again_and_we_are_never_anonymous(env, files):
    maps, token = Query("ConfigMap", env.ns), Path(files.raw("token", "expired"))
    async with connect(files.write(files.script('token=$(cat token) && answer "$token"'))) as kube:
        token.unlink()
        await kube._renew(older_than=0)
        with pytest.raises(ApiError, match="exited with status 1") as raised:
            await kube.list(maps)
        assert raised.value.transient

        token.write_text(files.admin["token"])
        assert await eventually(lambda: kube.list(maps))

        token.unlink()
        await kube._renew(older_than=0)
        assert await kube.list(maps)


async def test_a_plugin_that_hangs_with_nobody_there_is_ended_with_its_children(files, monkeypatch):
    monkeypatch.setattr(exec_plugin, "UNATTENDED_SECONDS", 2)
    monkeypatch.setattr(os, "isatty", lambda _: False)
    path = files.write(files.script("sleep 100 & echo $! >child; wait"))

    with pytest.raises(Refused, match="did not finish"):
        await log_in(kubeconfig.require(files=path))

    child = int((files.folder / "child").read_text())
    await eventually(lambda: not psutil.pid_exists(child) or psutil.Process(child).status() == "zombie", timeout=30)


async def test_a_plugin_can_ask_at_the_terminal(env, files):
    target, path = await env.add_kind("jobset"), files.write(files.script('echo Token: >&2; read t; answer "$t"'))
    keyboard, terminal = pty.openpty()
    with open(keyboard, "wb", buffering=0) as typing, open(terminal) as stdin:
        command = await asyncio.create_subprocess_exec(
            BIN / "changeover", "status", target, f"--kubeconfig={path}", stdin=stdin, stderr=asyncio.subprocess.PIPE
        )
        try:
            assert await asyncio.wait_for(command.stderr.readline(), 60) == b"Token:\n"
        finally:
            typing.write(f"{files.admin['token']}\n".encode())
        assert await command.wait() == 0


async def test_what_a_plugin_prints_is_not_quoted(files):
    with pytest.raises(Refused, match="did not print an ExecCredential") as refusal:
        await log_in(kubeconfig.require(files=files.write(files.script("echo hunter2"))))
    assert "hunter2" not in str(refusal.value)


async def test_as_holds_through_the_pod_proxy(env, files):
    pods = (await env.look(await env.add_kind("raycluster"))).pods
    head = ray.head(pods, label(pods[0], ray.CLUSTER))
    async with connect(files.write(files.admin | {"as": f"system:serviceaccount:{env.ns}:worker"})) as kube:
        assert await (await Ray.connect(kube, head)).jobs() == []
    async with connect(files.write(files.admin | {"as": "viewer"})) as kube:
        with pytest.raises(ApiError, match='"viewer" cannot get resource "pods/proxy"'):
            await Ray.connect(kube, head)


async def test_over_plain_http_as_is_sent_and_the_token_is_not(files):
    async def echo(request):
        return web.json_response(dict(request.headers))

    async with test_utils.RawTestServer(echo) as server:
        path = files.write(files.admin | {"as": "viewer"}, cluster={"server": str(server.make_url(""))})
        async with connect(path) as kube:
            headers = (await kube.read(Call("GET", "/"))).json()
    assert (headers["Impersonate-User"], headers.get("Authorization")) == ("viewer", None)


async def test_an_old_authority_is_accepted_where_python_is_strict_by_default(files, monkeypatch):
    def as_in_python_3_13(create=ssl.create_default_context, **options):
        context = create(**options)
        context.verify_flags |= ssl.VERIFY_X509_STRICT
        return context

    monkeypatch.setattr(ssl, "create_default_context", as_in_python_3_13)
    tls = (await log_in(kubeconfig.require(files=files.write()))).tls
    assert not tls.verify_flags & ssl.VERIFY_X509_STRICT
    assert (tls.verify_mode, tls.check_hostname) == (ssl.CERT_REQUIRED, True)


@pytest.mark.parametrize(
    ("server", "no_proxy", "direct"),
    [
        ("192.0.2.7:6443", "", False),
        ("192.0.2.7:6443", "example.com, 192.0.2.0/24", True),
        ("192.0.2.7:6443", "192.0.2.128/25", False),
        ("192.0.2.7:6443", "192.0.2.7:6443", True),
        ("192.0.2.7:6443", "192.0.2.7:443", False),
        ("[2001:db8::1]", "2001:db8::/32", True),
        ("[2001:db8::1]", "[2001:db8::1]:443", True),
        ("api.example.com", "192.0.2.0/24,EXAMPLE.com", True),
        ("api.example.com", "*.example.com", True),
        ("example.com", ".example.com", False),
        ("anexample.com", "example.com", False),
        ("example.com", "*", True),
        ("127.0.0.1:6443", "", True),
        ("localhost:6443", "", True),
    ],
)
def test_the_proxy_variables_are_read_as_by_kubectl(monkeypatch, server, no_proxy, direct):
    for name, value in {
        "HTTPS_PROXY": "upper:1",
        "https_proxy": "lower:1",
        "NO_PROXY": no_proxy,
        "no_proxy": "",
    }.items():
        monkeypatch.setenv(name, value)
    assert proxy_for(URL(f"https://{server}")) == (None if direct else "http://upper:1")


async def test_proxy_url_is_obeyed_and_socks_is_refused(files):
    def cluster(proxy):
        return kubeconfig.require(files=files.write(cluster=files.cluster | {"proxy-url": proxy}))

    assert (await log_in(cluster("http://127.0.0.1:1"))).proxy == "http://127.0.0.1:1"
    with pytest.raises(Refused, match="socks5 proxy is not supported") as refusal:
        await log_in(cluster("socks5://me:hunter2@127.0.0.1:1"))
    assert "hunter2" not in str(refusal.value)
