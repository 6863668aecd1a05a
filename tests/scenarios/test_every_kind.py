"""What every kind must pass."""

import pytest

from changeover import Refused, Restart, Resume, Suspend, names
from changeover.kinds import KINDS, pods
from changeover.objects import annotation, controller, uid

each_kind = pytest.mark.parametrize("kind", KINDS)


@pytest.mark.parametrize(
    "kind", [pytest.param(kind, marks=[pytest.mark.kuberay((1, 7))] * (kind == "rayservice")) for kind in KINDS]
)
async def test_suspend_ends_every_pod_and_resume_puts_everything_back(env, kind):
    target = await env.add_kind(kind)
    before = await env.look(target)
    assert (await env.do(Resume, target)).outcome == "unchanged"
    plan = await env.cli("suspend", target, "--dry-run", "-o", "json", TEMPORAL_ADDRESS="127.0.0.1:1")
    assert plan.status == 0 and any(step.startswith("commit") for step in plan.json["steps"])
    assert (await env.get(target))["metadata"]["generation"] == before.target["metadata"]["generation"]

    result = await env.do(Suspend, target)

    assert await env.none("Pod")
    assert await env.holds() == []
    assert result.outcome == "done"
    assert result.stopped.pods == len(before.pods)
    assert result.stopped.gpus == sum(pods.gpus(pod["spec"]) for pod in before.pods) > 0
    assert result.started_at < result.stopped.committed_at < result.stopped.freed_at < result.finished_at
    assert (await env.cli("status", target, "-o", "json")).json["state"] == "suspended"
    suspended = await env.get(target)
    assert (await env.do(Suspend, target)).outcome == "unchanged"
    assert (await env.get(target))["metadata"]["generation"] == suspended["metadata"]["generation"]

    resumed = await env.do(Resume, target)

    after = await env.look(target)
    assert KINDS[kind].state(after) == "running"
    assert resumed.started.pods == len(after.pods) == len(before.pods)
    assert after.target["spec"] | {"suspend": False} == before.target["spec"] | {"suspend": False}
    assert not annotation(after.target, names.SUSPENDED)


@each_kind
@pytest.mark.sampled("rayjob", "raycluster", "job")
async def test_restart_replaces_every_pod(env, kind):
    target = await env.add_kind(kind)
    old = {uid(pod) for pod in (await env.look(target)).pods}

    await env.do(Restart, target)

    after = await env.look(target)
    assert KINDS[kind].state(after) == "running"
    assert not old & {uid(pod) for pod in await env.all("Pod")}
    assert await env.holds() == []
    for part in (part for part in after.parts if part["kind"].lower() in KINDS):
        with pytest.raises(Refused, match=f"belongs to {controller(part)['kind'].lower()}/{target.partition('/')[2]}"):
            await env.do(Suspend, f"{part['kind']}/{part['metadata']['name']}")


@each_kind
@pytest.mark.sampled("rayjob")
async def test_a_missing_object_is_refused(env, kind):
    with pytest.raises(Refused, match=f"{kind}/absent: there is no such object"):
        await env.do(Suspend, f"{kind}/absent")
    assert await env.none("Lease")


@pytest.mark.own_worker
async def test_operations_run_in_the_order_asked_even_if_they_waited_for_a_worker(env):
    target = await env.add_kind("jobset")
    env.kill_worker()
    order = [Suspend, Resume, Suspend, Resume, Restart, Suspend]
    handles = [await env.start(model, target) for model in order]
    env.start_worker()

    results = [await handle.result() for handle in handles]

    assert [result.outcome for result in results] == ["done"] * len(order)
    history = (await env.cli("history", target, "-o", "json")).json
    assert [entry["workflow_id"] for entry in history] == [handle.id for handle in handles]
    assert await env.none("Pod")
