"""A broken namespace or object is reported, and stops neither recovery, the guard nor `release` for the others."""

import asyncio
from contextlib import asynccontextmanager

import aiohttp
import pytest
from temporalio.client import Client
from temporalio.service import RPCError, RPCStatusCode

from changeover import names
from changeover.embedded import programs
from changeover.kube import kubeconfig
from changeover.kube.client import ApiError, Kube
from changeover.lock import lease
from changeover.lock.record import EXPIRY, Claim, Holder
from changeover.objects import finalizers, label, name, now, uid
from changeover.worker import process
from changeover.worker.plugin import ChangeoverPlugin
from tests.harness import eventually
from tests.scenarios.test_guard import guarded

pytestmark = pytest.mark.local_only


@asynccontextmanager
async def serving(env, *namespaces):
    """A worker with rights only in the test's namespace. Yields a function that reads one of its pages."""
    env.kill_worker()
    plugin = ChangeoverPlugin(namespaces=namespaces, cluster=kubeconfig.require(files=str(env.folder / "worker")))
    worker = process.make_worker(await Client.connect(env.servers.temporal), env.ns, plugin)
    address = f"127.0.0.1:{programs.free_ports(1)[0]}"

    async def page(path, containing=""):
        async def read():
            async with aiohttp.request("GET", f"http://{address}/{path}") as reply:
                return containing in (text := await reply.text()) and (reply.status, text)

        return await eventually(read, timeout=30)

    async with worker, process.serve_health(worker, plugin.loops, address):
        yield page


async def add_orphan(env, target):
    """Leaves the lock as an operation does whose worker died long ago, before it had changed anything."""
    obj, long_ago = await env.get(target), now() - 2 * EXPIRY
    claim = Claim(id=uid(obj), workflow_id="lost", run_id=uid(obj), started=long_ago, renewed=long_ago)
    result = {"operation": "suspend", "target": target, "namespace": env.ns, "started_at": long_ago}

    def take(record):
        record.holder = Holder(claim=claim, result=result, agent_id=claim.id)

    await lease.update_or_create(env.kube, obj, take)


async def add_guarded_job(env, name):
    job = guarded(env.samples.rayjob(name, workers=0, gated=True))
    job["spec"]["shutdownAfterJobFinishes"] = True
    await env.until(target := await env.add(job, wait=False), lambda s: s.one("RayCluster"))
    return target


async def guarded_clusters(env):
    return [name(cluster) for cluster in await env.all("RayCluster") if names.GUARD in finalizers(cluster)]


async def test_a_namespace_that_cannot_be_read_is_reported_once_and_the_others_are_served(env, caplog):
    env.kill_worker()
    await add_orphan(env, target := await add_guarded_job(env, "train"))

    async with serving(env, "deleted", env.ns) as page:
        await eventually(lambda: guarded_clusters(env), timeout=30)
        assert (await env.history(target))[0].outcome == "cancelled"

        status, text = await page("readyz", "recovery: namespace deleted")
        assert status == 200 and "forbidden" in text and f"namespace {env.ns}:" not in text
        await page("metrics", 'changeover_loop_problems{loop="guard",watched_namespace="deleted"} 1.0')
        await page("metrics", f'changeover_loop_problems{{loop="recovery",watched_namespace="{env.ns}"}} 0.0')
        await asyncio.sleep(2)  # for another round
    assert sum("recovery: namespace deleted" in message for message in caplog.messages) == 1


async def test_a_worker_that_can_serve_no_namespace_is_not_ready(env):
    async with serving(env, "deleted") as page:
        assert (await page("readyz", "forbidden"))[0] == 503


async def test_an_object_that_cannot_be_changed_is_reported_until_it_can_and_the_others_are_served(env, monkeypatch):
    env.kill_worker()
    await asyncio.gather(add_guarded_job(env, "denied"), add_guarded_job(env, "fine"))
    write = Kube.write

    async def deny(self, call):
        if "/rayclusters/denied" in call.path:
            raise ApiError(403, "a policy forbids it")
        return await write(self, call)

    monkeypatch.setattr(Kube, "write", deny)
    async with serving(env, env.ns) as page:
        (cluster,) = await eventually(lambda: guarded_clusters(env), timeout=30)
        assert cluster.startswith("fine")
        assert "a policy forbids it" in (await page("readyz", "guard: raycluster/denied"))[1]

        monkeypatch.undo()
        await page("metrics", f'changeover_loop_problems{{loop="guard",watched_namespace="{env.ns}"}} 0.0')
        await env.until("rayjob/denied", lambda s: names.GUARD in finalizers(s.one("RayCluster")))


async def test_a_worker_is_ready_with_a_key_that_is_good_only_for_its_namespace(env, monkeypatch):
    async def denied(*_, **__):
        raise RPCError("Request unauthorized.", RPCStatusCode.PERMISSION_DENIED, b"")

    monkeypatch.setattr(type(env.client.temporal.service_client), "check_health", denied)
    async with serving(env, env.ns) as page:
        assert await page("readyz", "ok") == (200, "ok")


async def test_release_frees_what_it_can_and_fails_for_the_rest(env):
    env.kill_worker()
    for job in ("damaged", "stray"):
        obj = env.samples.job(job)
        obj["spec"]["suspend"], obj["metadata"]["finalizers"] = True, [names.HOLD]
        obj["metadata"]["labels"][names.HOLD] = job
        await env.kube.create(obj)
    metadata = {"name": "changeover-damaged", "namespace": env.ns, "labels": {names.LOCK_STATE: "busy"}}
    await env.kube.create({"kind": "Lease", "metadata": metadata | {"annotations": {names.LOCK_RECORD: "{"}}})
    await add_orphan(env, "job/stray")

    words = ["release", "--expired", "--namespaces", f"deleted,{env.ns}", "-o", "json"]
    ran = await env.cli(*words, KUBECONFIG=str(env.folder / "worker"))

    assert [name(job) for job in await env.all("Job") if label(job, names.HOLD)] == ["damaged"]
    assert [result["target"] for result in ran.json["operations"]] == ["job/stray"]
    assert {(problem["namespace"], problem["object"]) for problem in ran.json["problems"]} == {
        ("deleted", ""),
        (env.ns, "job/damaged"),
        (env.ns, "lease/changeover-damaged"),
    }
    assert ran.status == 1 and "namespace deleted" in ran.err
