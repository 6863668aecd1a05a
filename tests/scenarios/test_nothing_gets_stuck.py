"""Denied writes, aborts, and other people's changes in the middle of an operation."""

import asyncio
from contextlib import asynccontextmanager

import pytest

from changeover import Failed, Refused, Restart, Resume, Rollout, Suspend, names
from changeover.kinds import is_suspended, kueue
from changeover.kube.client import ApiError, Call
from changeover.objects import annotation, deleting, uid
from tests.harness import RBAC, eventually
from tests.scenarios.test_guard import add_service, change_behind_the_gate
from tests.scenarios.test_rollout import version
from tests.worker import Fault

ADMISSION = "/apis/admissionregistration.k8s.io/v1"


@asynccontextmanager
async def policy_against_resuming(env, target):
    rule = {"apiGroups": ["*"], "apiVersions": ["*"], "operations": ["UPDATE"], "resources": ["jobsets"]}
    here = {"matchLabels": {"kubernetes.io/metadata.name": env.ns}}
    check = {"expression": "object.spec.suspend == true", "message": "GPUs are frozen"}
    specs = {
        "validatingadmissionpolicies": {
            "matchConstraints": {"resourceRules": [rule], "namespaceSelector": here},
            "validations": [check],
        },
        "validatingadmissionpolicybindings": {"policyName": env.ns, "validationActions": ["Deny"]},
    }

    async def denies():
        try:
            await env.kube.send_patch(await env.get(target), {"spec": {"suspend": False}}, dry_run=True)
        except ApiError as error:
            return "GPUs are frozen" in str(error)
        return False

    for plural, spec in specs.items():
        await env.kube.write(Call("POST", f"{ADMISSION}/{plural}", {"metadata": {"name": env.ns}, "spec": spec}))
    try:
        await eventually(denies)
        yield
    finally:
        for plural in specs:
            await env.kube.write(Call("DELETE", f"{ADMISSION}/{plural}/{env.ns}"))


async def test_a_resume_that_a_policy_denies_is_refused_by_the_plan(env):
    target = await env.add_kind("jobset")
    await env.do(Suspend, target)
    async with policy_against_resuming(env, target):
        plan = await env.cli("resume", target, "--dry-run")
        with pytest.raises(Refused, match="GPUs are frozen"):
            await env.do(Resume, target)
    assert plan.status == 2 and "GPUs are frozen" in plan.err
    assert is_suspended(await env.get(target)) and await env.holds() == []


@pytest.mark.own_worker
@pytest.mark.parametrize(("model", "resource"), [(Restart, "rayjobs/status"), (Suspend, "rayclusters")])
async def test_a_missing_right_is_a_refusal_with_nothing_changed(env, model, resource):
    target = await env.add_kind("rayjob")
    before, path = set(map(uid, await env.all("Pod"))), f"{RBAC}/namespaces/{env.ns}/roles/{env.ns}"
    rules = (await env.kube.read(Call("GET", path))).json()["rules"]
    for rule in (rule for rule in rules if rule["resources"] == [resource]):
        rule["verbs"] = ["get", "list", "watch", "patch"] if model is Suspend else ["get"]
    await env.kube.write(Call("PUT", path, {"metadata": {"name": env.ns}, "rules": rules}))
    await asyncio.sleep(0.5)

    with pytest.raises(Refused, match=f'cannot (patch|delete) resource "{resource}"'):
        await env.do(model, target)

    assert {uid(pod) for pod in await env.all("Pod") if not deleting(pod)} == before and await env.holds() == []


@pytest.mark.local_only
@pytest.mark.parametrize(
    ("model", "write"),
    [(Resume, "unsuspend: PATCH rayjobs spec"), (Restart, "commit_suspend: PATCH rayjobs status status")],
)
async def test_a_write_that_is_denied_only_after_its_dry_run_is_a_refusal_too(env, model, write):
    target = await env.add_kind("rayjob")
    if model is Resume:
        await env.do(Suspend, target)
    env.arm(Fault(write, "403", times=1000))

    with pytest.raises(Refused, match="Kubernetes refuses"):
        await env.do(model, target)

    assert is_suspended(await env.get(target)) == (model is Resume) and await env.holds() == []


async def add_job_that_waits_for_a_node(env):
    job = env.samples.rayjob(gated=True)
    job["spec"]["shutdownAfterJobFinishes"] = True
    await env.until(target := await env.add(job, wait=False), lambda s: s.pods)
    await env.do(Suspend, target)
    handle = await env.start(Resume, target)
    await env.reached(handle, "Wait until it runs")
    await env.until(target, lambda s: s.pods)
    return target, handle


@pytest.mark.own_worker
async def test_recovery_does_not_resume_what_someone_has_suspended_since(env):
    target, handle = await add_job_that_waits_for_a_node(env)
    env.kill_worker()
    await handle.workflow.terminate()
    await env.patch(target, {"spec": {"suspend": True}})

    env.start_worker()

    assert "so it stays suspended" in (await env.history(target, 2))[-1].summary
    assert is_suspended(await env.get(target))


async def test_aborting_a_resume_that_waits_for_a_node_suspends_it_again(env):
    target, _ = await add_job_that_waits_for_a_node(env)

    ran = await env.cli("abort", target)

    assert ran.status == 0 and "it was cancelled; it is suspended" in ran.out
    assert await env.none("Pod") and await env.holds() == []
    assert is_suspended(job := await env.get(target)) and annotation(job, names.SUSPENDED)


async def test_aborting_a_resume_that_waits_for_quota_takes_it_out_of_the_queue(env):
    await env.add_queue(gpus=1)
    target = await env.add(env.samples.jobset(queue="team"), wait=False)
    await env.until(target, lambda s: s.workload)
    await env.do(Suspend, target)
    handle = await env.start(Resume, target)
    await env.reached(handle, "Wait for quota")

    await handle.cancel()

    with pytest.raises(Failed, match="it is suspended"):
        await handle.result()
    assert not kueue.active((await env.look(target)).workload) and await env.holds() == []


async def test_a_raycluster_that_kuberay_rejects_gets_its_spec_back_and_the_rejection_is_named(env):
    cluster = env.samples.raycluster()
    cluster["spec"]["enableInTreeAutoscaling"] = cluster["spec"]["workerGroupSpecs"][0]["suspend"] = True
    target = await env.add(cluster, wait=False)
    await eventually(lambda: env.all("Event"))

    assert any("it rejects the spec" in note for note in (await env.do(Suspend, target)).notes)
    with pytest.raises(Failed, match=r"KubeRay has rejected its spec: .*suspend"):
        await env.do(Resume, target, ready_timeout=1)

    assert not is_suspended(await env.get(target))


@pytest.mark.kuberay((1, 7))
@pytest.mark.exhaustive
async def test_nothing_waits_on_a_change_that_the_guard_has_rejected(env):
    target = await add_service(env)
    await change_behind_the_gate(env, target, "broken")
    await env.history(target)

    assert "is under way" in (await env.cli("abort", target)).err
    with pytest.raises(Refused, match="revert the change"):
        await env.do(Rollout, target, patch=version("v2"))
    assert await env.request(target) == "v1"
    await env.do(Suspend, target)

    assert await env.none("Pod")


@pytest.mark.local_only
async def test_a_cleanup_begins_only_when_the_cancelled_step_has_ended(env):
    target = await env.add_kind("rayjob")
    handle = await env.start(Suspend, target, checkpoint_command="sleep 200; exit 0")
    await env.reached(handle, "Get ready")
    status = await handle.workflow.query("status")
    assert (status["step"], status["can_be_undone"]) == ("Get ready to give the job notice", True)
    await handle.cancel()
    await asyncio.gather(handle.result(), return_exceptions=True)

    events = [event.WhichOneof("attributes") async for event in handle.workflow.fetch_history_events()]

    after_cancel = events[events.index("activity_task_cancel_requested_event_attributes") :]
    ended = next(i for i, event in enumerate(after_cancel) if "_canceled_" in event or "y_task_completed" in event)
    assert "activity_task_scheduled_event_attributes" not in after_cancel[:ended]


@pytest.mark.local_only
async def test_recovering_a_change_that_cannot_go_back_says_that_it_was_made(env):
    target = await env.add_kind("rayservice")
    env.arm(Fault("change_spec: PATCH rayservices spec", "kill after"))
    handle = await env.start(Rollout, target, patch='{"spec": {"rayClusterDeletionDelaySeconds": 7}}')
    await eventually(lambda: not env.worker.is_alive())
    await handle.workflow.terminate()

    env.start_worker()

    assert (await env.history(target))[-1].outcome == "done"
    assert (await env.get(target))["spec"]["rayClusterDeletionDelaySeconds"] == 7


@pytest.mark.own_worker
async def test_a_worker_whose_clock_is_slow_leaves_the_pods_their_time_to_save(env):
    env.start_worker(skew=-120)
    target = await env.add_kind("rayjob", SAVE_SECONDS="3")
    handle = await env.start(Suspend, target, checkpoint_timeout=100)

    s = await env.until(target, lambda s: s.pods and all("activeDeadlineSeconds" in pod["spec"] for pod in s.pods))

    assert min(pod["spec"]["activeDeadlineSeconds"] for pod in s.pods) > 100
    assert (await handle.result()).outcome == "done"


@pytest.mark.own_worker
@pytest.mark.exhaustive
async def test_a_worker_whose_clock_is_fast_still_bakes(env):
    env.start_worker(skew=120)
    target = await env.add_kind("rayservice")
    handle = await env.start(Rollout, target, patch=version("v2"), bake=100)

    async def baking():
        return "baking" in await handle.waiting_for()

    await eventually(baking, timeout=90)
    await handle.cancel()
    with pytest.raises(Failed, match="back on its old spec"):
        await handle.result()


@pytest.mark.own_worker
async def test_workers_whose_clocks_disagree_share_a_lock_and_a_deadline(env):
    env.start_worker(skew=-120)
    target = await env.add_kind("rayjob", SAVE_SECONDS="15")
    handle = await env.start(Suspend, target, checkpoint_timeout=100)
    await env.until(target, lambda s: s.pods and all("activeDeadlineSeconds" in pod["spec"] for pod in s.pods))

    assert "Nothing needed releasing" in (await env.cli("release", "--expired")).out
    env.start_worker(skew=120)

    assert (await handle.result()).stopped.saved[0].outcome == "exited"
