import asyncio
import ctypes
import json
import os
import random
import re
import signal
import socket
import struct
import tempfile
from contextlib import AsyncExitStack
from pathlib import Path

import pytest
from aiohttp import test_utils, web
from temporalio.client import Client

from changeover import Failed, Refused, Resume, Rollout, Suspend
from changeover.embedded import programs
from changeover.kube import client as kube_module
from changeover.kube import keepalive
from changeover.kube.client import ApiError, Call, Reply
from changeover.kube.view import View
from changeover.local.stack import ControlPlane
from changeover.objects import Query, deleting, query, uid
from changeover.plans import spelling
from tests.faults.paths import PATHS
from tests.harness import RBAC, environment, eventually
from tests.scenarios.test_rayjob import SAVING, saved_step
from tests.scenarios.test_rollout import BAKING, PAUSED, add_service, version
from tests.worker import Fault

pytestmark = pytest.mark.local_only


@pytest.mark.parametrize("status", ["409", "429", "500", "503"])
@pytest.mark.sampled("409")
async def test_every_kind_of_write_may_be_turned_away_twice(env, status):
    job, service = await env.add_kind("rayjob"), await env.add_kind("rayservice")
    env.arm(Fault(".*", status, times=2, each=True))

    await env.do(Suspend, job)
    assert await env.none("Pod", "ray.io/originated-from-cr-name=train")
    await env.do(Resume, job)
    await env.do(Rollout, service, patch=version("v2"))

    assert await env.request(service) == "v2"
    assert await env.holds() == []
    assert sum(write["fault"] == status for write in env.writes()) > 40


async def test_retry_after_is_obeyed(env):
    replies = iter([(429, {"Retry-After": "7"})])

    async def busy(request):
        status, headers = next(replies)
        return web.Response(status=status, headers=headers, text="too many requests")

    async with test_utils.RawTestServer(busy) as server:
        env.kube._login, real = env.kube._login._replace(host=str(server.make_url("")).rstrip("/")), env.kube._login
        with pytest.raises(ApiError) as raised:
            await env.kube.list(Query("Pod", env.ns))
        env.kube._login = real
    assert (raised.value.transient, raised.value.retry_after) == (True, 7)


@pytest.mark.parametrize("trouble", ["expired", "silent"])
async def test_a_watch_that_expires_or_goes_silent_is_replaced(env, monkeypatch, trouble):
    real, first = kube_module.Kube._request, []

    async def request(self, call):
        if "watch" in (call.params or {}) and not first:
            first.append(call)
            change = (
                {"resourceVersion": "1"}
                if trouble == "expired"
                else {"labelSelector": "never=1", "timeoutSeconds": "600"}
            )
            call = call._replace(params=call.params | change, timeout=1)
        return await real(self, call)

    monkeypatch.setattr(kube_module.Kube, "_request", request)

    async def gone(view):
        return "still there" if await view.list(Query("ConfigMap", env.ns)) else None

    async with View(env.kube) as view:
        waiting = asyncio.create_task(view.until(gone, lambda _: None, 60, 60))
        await eventually(lambda: first)
        for obj in await env.all("ConfigMap"):
            await env.kube.delete(query(obj), uid(obj))
        assert await waiting is None


async def test_the_kernel_ends_a_watch_within_a_minute_of_its_connection_dying(env):
    call = Call("GET", await env.kube.path(Query("ConfigMap", env.ns)), params={"watch": "1"})
    async with env.kube._open(call) as response:
        sock = response.connection.transport.get_extra_info("socket")
        options = socket.TCP_KEEPIDLE, socket.TCP_KEEPINTVL, socket.TCP_KEEPCNT
        idle, interval, probes = (sock.getsockopt(socket.IPPROTO_TCP, option) for option in options)
        assert sock.getsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE)
        assert idle + interval * probes <= 60


def drop_incoming_packets(sock):
    """As a dead network would, with a socket filter, which needs no root."""
    so_attach_filter, bpf_return = 26, 6
    accept_no_bytes = ctypes.create_string_buffer(struct.pack("HBBI", bpf_return, 0, 0, 0))
    sock.setsockopt(socket.SOL_SOCKET, so_attach_filter, struct.pack("HP", 1, ctypes.addressof(accept_no_bytes)))


async def test_a_long_watch_ends_when_its_connection_dies(env, monkeypatch):
    sockets = []

    def recorded(address):
        sockets.append(keepalive.keepalive_socket(address))
        return sockets[-1]

    monkeypatch.setattr(keepalive, "IDLE_SECONDS", 1)
    monkeypatch.setattr(keepalive, "PROBE_SECONDS", 1)
    monkeypatch.setattr(kube_module, "keepalive_socket", recorded)
    async with kube_module.Kube(env.kube.cluster) as kube, asyncio.timeout(120):
        _, version = await kube.listing(where := Query("ConfigMap", env.ns))
        await env.kube.create({"kind": "ConfigMap", "metadata": {"name": "first", "namespace": env.ns}})
        events = kube.watch(where, version, seconds=3600)
        await anext(events)

        drop_incoming_packets(sockets[-1])

        with pytest.raises(ApiError) as raised:
            await anext(events)
    assert raised.value.transient


async def test_a_list_of_several_pages_is_whole(env, monkeypatch):
    monkeypatch.setattr(kube_module, "PAGE", 2)
    for index in range(5):
        metadata = {"name": f"page-{index}", "namespace": env.ns, "labels": {"paged": "yes"}}
        await env.kube.create({"kind": "ConfigMap", "metadata": metadata})
    assert [obj["metadata"]["name"] for obj in await env.all("ConfigMap", "paged")] == [f"page-{n}" for n in range(5)]


async def test_a_kind_that_drops_out_of_discovery_is_still_read(env, monkeypatch):
    await env.add_queue(gpus=1)
    real = kube_module.Kube.read

    async def restarting(self, call):
        return Reply(200, b'{"groups": []}') if call.path == "/apis" else await real(self, call)

    monkeypatch.setattr(kube_module.Kube, "read", restarting)
    monkeypatch.setattr(kube_module, "DISCOVERY_SECONDS", 0)
    assert len(await env.all("LocalQueue")) == 1


async def test_a_kind_that_is_not_installed_has_no_objects_and_cannot_be_written(env, monkeypatch):
    monkeypatch.setattr(kube_module, "DISCOVERY_SECONDS", 0)
    where = Query("HTTPRoute", env.ns, "web")

    assert await env.kube.listing(where) == ([], "")
    assert await env.kube.get(where) is None
    assert [event async for event in env.kube.watch(where, "", seconds=0)] == []
    with pytest.raises(kube_module.ApiError, match="not installed, so there is no HTTPRoute"):
        await env.kube.create({"kind": "HTTPRoute", "metadata": {"name": "web", "namespace": env.ns}})


@pytest.mark.parametrize("odd", ["{},metadata.namespace!=x", "{}?x=", "{}#", "{} x\\"])
async def test_a_name_from_someones_annotation_stays_a_name(env, odd):
    where = Query("ConfigMap", env.ns, "plain")
    await env.kube.create({"kind": where.kind, "metadata": {"name": where.name, "namespace": env.ns}})
    assert await env.kube.list(where) and await env.kube.get(where)

    where = where._replace(name=odd.format(where.name))

    assert await env.kube.list(where) == []
    assert await env.kube.get(where) is None


async def test_a_withdrawn_permission_is_named_and_the_suspend_ends_when_it_is_back(env):
    target = await env.add_kind("rayjob", SAVE_SECONDS="3")
    path = f"{RBAC}/namespaces/{env.ns}/roles/{env.ns}"
    rules = (await env.kube.read(Call("GET", path))).json()["rules"]

    async def allow(allowed):
        await env.kube.write(Call("PUT", path, {"metadata": {"name": env.ns}, "rules": allowed}))

    handle = await env.start(Suspend, target)
    await env.reached(handle, SAVING)
    await allow([rule | {"verbs": [verb for verb in rule["verbs"] if verb != "delete"]} for rule in rules])

    async def explains():
        return "cannot delete resource" in await handle.waiting_for()

    await eventually(explains)
    await allow(rules)
    assert (await handle.result()).outcome == "done"
    assert await env.none("Pod")

    await allow([rule for rule in rules if rule["resources"] != ["leases"]])
    with pytest.raises(Refused, match=r"leases.* is forbidden"):
        await env.do(Resume, target)


@pytest.mark.parametrize("kind", ["rayjob", "rayservice"])
@pytest.mark.sampled("rayjob")
async def test_an_object_that_is_deleted_and_made_again_is_left_alone(env, kind):
    target = await env.add_kind(kind, SAVE_SECONDS="3")
    handle = await (
        env.start(Suspend, target) if kind == "rayjob" else env.start(Rollout, target, patch=version("v2"), pause=True)
    )
    await env.reached(handle, SAVING if kind == "rayjob" else PAUSED)
    await env.delete(target)
    await env.add(getattr(env.samples, kind)(workers=0), wait=False)
    made = await env.get(target)

    await asyncio.gather(handle.result(), return_exceptions=True)

    await env.settled()
    s = await env.until(target, lambda s: s.pods and not any(map(deleting, s.pods)))
    assert uid(s.target) == uid(made) and spelling.same(s.target["spec"], made["spec"])
    assert "changeover" not in json.dumps(s.target["metadata"].get("annotations", {}))


@pytest.mark.parametrize("kind", ["rayjob", "rayservice"])
@pytest.mark.exhaustive
async def test_no_hold_keeps_a_namespace_from_being_deleted(env, kind):
    env.kill_worker()
    (env.folder / "worker").write_text((env.folder / "user").read_text())  # its own account goes with the namespace
    env.start_worker()
    target = await env.add_kind(kind, SAVE_SECONDS="4")
    handle = await (
        env.start(Suspend, target) if kind == "rayjob" else env.start(Rollout, target, patch=version("v2"), bake=300)
    )
    await env.reached(handle, SAVING if kind == "rayjob" else BAKING)
    namespace = await env.kube.get(Query("Namespace", name=env.ns))

    await env.kube.delete(query(namespace), uid(namespace))

    (outcome,) = await asyncio.gather(handle.result(), return_exceptions=True)
    assert outcome.outcome == "done" if kind == "rayjob" else isinstance(outcome, Failed)
    await eventually(lambda: env.none("RayCluster"))


@pytest.mark.parametrize("path", ["suspend rayjob", "restart trainjob", "resume rayjob under kueue", "rollout"])
@pytest.mark.exhaustive
async def test_a_denied_write_ends_the_operation_cleanly_or_is_outlasted(servers, path):
    """Past the commit point a denial is retried. Before it, the operation fails and everything is as it was."""

    async def run(*faults):
        async with environment(servers) as env:
            target, act = await PATHS[path](env)
            spec, pods, earlier = (
                (await env.get(target))["spec"],
                set(map(uid, await env.all("Pod"))),
                len(env.writes()),
            )
            env.arm(*faults)
            (outcome,) = await asyncio.gather(act(), return_exceptions=True)
            await env.settled()
            if isinstance(outcome, Exception):
                assert isinstance(outcome, Refused | Failed) and "injected HTTP 403" in str(outcome), faults
                s = await env.until(target, lambda s: not any(map(deleting, s.pods)))
                as_it_was = spelling.same(s.target["spec"], spec) and set(map(uid, s.pods)) == pods
                assert as_it_was or ("it stays suspended" in str(outcome) and not s.pods), faults
            return [write["write"] for write in env.writes()[earlier:]]

    writes = sorted(set(await run()))
    room = asyncio.Semaphore(8)

    async def deny(write):
        async with room:
            await run(Fault(re.escape(write), "403", times=2))

    await asyncio.gather(*map(deny, writes if servers.options.all_faults else random.Random(path).sample(writes, 1)))


@pytest.mark.exhaustive
async def test_a_worker_with_a_sliver_of_a_core_is_slow_but_gets_there(env):
    target = await env.add_kind("jobset")
    await env.do(Resume, target)  # so that it has started

    async def starve():
        while True:  # it runs for 3% of the time, and is stopped for longer than the first heartbeat timeout
            os.kill(env.worker.pid, signal.SIGSTOP)
            await asyncio.sleep(6.5)
            os.kill(env.worker.pid, signal.SIGCONT)
            await asyncio.sleep(0.2)

    starving = asyncio.create_task(starve())
    try:
        await env.do(Suspend, target, checkpoint=False)
    finally:
        starving.cancel()
    assert await env.none("Pod") and await env.holds() == []


@pytest.mark.exhaustive
async def test_a_rollout_outlasts_an_operator_that_is_down_and_can_go_back_without_it(env):
    target, spec, old = await add_service(env)
    handle = await env.start(Rollout, target, patch=version("v2"), pause=True)
    await env.reached(handle, PAUSED)
    async with env.operator_down():
        await env.client.promote(target, env.ns)
        await env.reached(handle, "Wait for the EndpointSlices")
        await handle.cancel()
        with pytest.raises(Failed, match="cancelled"):
            await handle.result()
    await asyncio.sleep(1)
    await env.assert_one_cluster(target, spec, old)


async def test_a_suspend_outlasts_restarts_of_the_api_server_and_of_temporal(servers):
    async with AsyncExitStack() as exits:
        folder, ports = Path(exits.enter_context(tempfile.TemporaryDirectory())), programs.free_ports(2)
        await exits.enter_async_context((plane := ControlPlane(folder)).running())
        temporal = await exits.enter_async_context(programs.temporal_server(servers.temporal_program, folder, ports))
        env = await exits.enter_async_context(
            environment(servers._replace(kubeconfig=str(plane.kubeconfig), temporal=temporal.address))
        )
        target = await env.add_kind("rayjob", SAVE_SECONDS="5")
        handle = await env.start(Suspend, target)
        await env.reached(handle, SAVING)

        os.kill(temporal.process.pid, signal.SIGKILL)
        await plane.start_api_server()
        await exits.enter_async_context(programs.temporal_server(servers.temporal_program, folder, ports))

        result = await (await Client.connect(temporal.address)).get_workflow_handle(handle.id).result()
        assert result["stopped"]["saved"][0]["outcome"] == "exited"
        assert await env.none("Pod") and await env.holds() == []
        assert await saved_step(env, target)
