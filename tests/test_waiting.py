"""`status` and `doctor` say what an operation waits for, with no Temporal."""

import asyncio
from datetime import timedelta

import pytest

from changeover import Resume, Suspend
from changeover.lock import lease
from changeover.lock.findings import lock_findings
from changeover.lock.record import RENEW
from changeover.objects import name, uid
from tests.harness import eventually
from tests.worker import Fault

pytestmark = pytest.mark.local_only


async def status_and_doctor(env, target):
    no_temporal = {"TEMPORAL_ADDRESS": "127.0.0.1:1"}
    return await asyncio.gather(env.cli("status", target, **no_temporal), env.cli("doctor", **no_temporal))


async def lock_mentions(env, words):
    async def mentioned():
        return words in str([obj["metadata"]["annotations"] for obj in await env.all("Lease")])

    await eventually(mentioned, timeout=30)


async def test_a_denied_write_is_a_finding_until_it_is_allowed(env):
    target = await env.add_kind("raycluster")
    env.arm(Fault("delete_pods: DELETE pods", "403", times=1000))
    handle = await env.start(Suspend, target, checkpoint=False)
    await lock_mentions(env, "injected HTTP 403")

    status, doctor = await status_and_doctor(env, target)

    assert "injected HTTP 403" in status.out
    assert doctor.status == 1 and "injected HTTP 403" in doctor.out and "Nothing is stuck" not in doctor.out
    writes = [write["write"] for write in env.writes()]
    assert writes.count("delete_pods: PATCH leases") < writes.count("delete_pods: DELETE pods")
    env.arm()
    await handle.result()
    assert "injected" not in str(await env.all("Lease"))


async def test_a_wait_for_a_pod_or_the_lock_is_shown_and_is_a_finding_only_once_it_is_long(env):
    target = await env.add_kind("raycluster")
    (pod,) = await env.all("Pod")
    await env.patch(pod, {"metadata": {"finalizers": ["example.com/keep"]}})
    suspend = await env.start(Suspend, target, checkpoint=False)
    await env.until(target, lambda s: s.pods[0]["metadata"].get("deletionTimestamp"))
    resume = await env.start(Resume, target)
    where = lease.where(env.ns, uid(await env.get(target)))

    def make_renewal_due(record):
        record.holder.claim.renewed -= RENEW

    await lease.update(env.kube, where, make_renewal_due)
    await lock_mentions(env, "example.com/keep")

    status, doctor = await status_and_doctor(env, target)
    for ran in (status, doctor):
        assert f"pod {name(pod)}" in ran.out and "example.com/keep" in ran.out
        assert f"{resume.id} has waited" in ran.out and f"for the lock, behind {suspend.id}" in ran.out

    def age(record):
        record.waiting.since -= timedelta(hours=1)
        record.queue[0].joined -= timedelta(hours=1)

    short = await lease.read(env.kube, env.ns, uid(await env.get(target)))
    await lease.update(env.kube, where, age)
    long = await lease.read(env.kube, env.ns, uid(await env.get(target)))

    assert lock_findings(env.ns, short, env.kube.now()) == []
    on_pod, on_lock = lock_findings(env.ns, long, env.kube.now())
    assert "example.com/keep" in on_pod.problem and resume.id in on_lock.problem
    await env.patch(pod, {"metadata": {"finalizers": None}})
    assert (await suspend.result()).outcome == "done"
