import asyncio
import re

import pytest

from changeover import Failed, Refused, Restart, Resume, Suspend, names
from changeover.kinds import is_suspended, pods, ray
from changeover.objects import deleting, dig, finalizers, label, name, uid
from tests.harness import eventually
from tests.worker import Fault

SAVING = "Give the job notice"


def state(s):
    return dig(s.target, "status", "jobDeploymentStatus")


async def add_job(env, save="1", wait=True, workers=0, **spec):
    job = env.samples.rayjob(workers=workers, SAVE_SECONDS=save)
    job["spec"] |= spec
    return await env.add(job, wait)


async def saved_step(env, target):
    return re.search(r"saved step (\d+)", await env.kept_log(target))[1]


async def test_a_job_resumes_from_the_step_that_it_saved_though_the_worker_is_killed(env):
    target = await add_job(env, save="6", workers=1)
    handle = await env.start(Suspend, target)
    await env.reached(handle, SAVING)
    await env.replace_worker()

    (saved,) = (await handle.result()).stopped.saved

    assert saved.outcome == "exited"
    assert await env.none("Pod")
    step = await saved_step(env, target)
    await env.do(Resume, target)
    assert await eventually(lambda: env.driver_says(target, "starting at step")) == step


@pytest.mark.parametrize(
    ("mode", "token"),
    [
        ("HTTPMode", False),
        pytest.param("SidecarMode", True, marks=pytest.mark.kuberay((1, 5))),
        ("InteractiveMode", True),
    ],
)
@pytest.mark.sampled("SidecarMode-True")
async def test_every_submission_mode_saves_and_resumes(env, mode, token):
    env.samples = type(env.samples)(env.ns, env.samples.image, token and env.samples.token_auth)
    target = await add_job(env, submissionMode=mode)
    if mode == "InteractiveMode":
        await (await env.ray(target)).submit("by-hand", "python /programs/train.py")
        await env.patch(target, {"spec": {"jobId": "by-hand"}})
        await eventually(lambda: env.driver_says(target, "starting at step", "by-hand"))

    result = await env.do(Suspend, target)

    assert [saved.outcome for saved in result.stopped.saved] == ["exited"]
    assert await env.none("Pod")
    assert await saved_step(env, target)
    await env.do(Resume, target)
    assert state(await env.look(target)) == ("Waiting" if mode == "InteractiveMode" else "Running")


async def test_a_slow_save_is_cut_at_the_deadline_from_its_annotation(env):
    target = await add_job(env, save="300")
    await env.patch(target, {"metadata": {"annotations": {names.CHECKPOINT_TIMEOUT: "2s"}}})

    result = await env.do(Suspend, target)

    assert [saved.outcome for saved in result.stopped.saved] == ["cut"]
    assert "cut at the deadline" in result.summary
    assert await env.none("Pod")


async def test_before_the_commit_point_a_failed_command_or_a_cancel_leaves_the_job_running(env):
    target = await add_job(env)
    before = await env.look(target)

    with pytest.raises(Failed, match="checkpoint command exited with 3, so the job keeps running"):
        await env.do(Suspend, target, checkpoint_command="echo disk full; exit 3")
    assert "disk full" in (await env.cli("logs", target)).out
    handle = await env.start(Suspend, target, checkpoint_command="sleep 200; exit 0")
    await env.reached(handle, "Get ready")
    await handle.cancel()
    with pytest.raises(Failed, match="cancelled"):
        await handle.result()

    after = await env.look(target)
    assert after.target["spec"] == before.target["spec"] and state(after) == "Running"
    assert {uid(pod) for pod in after.pods} == {uid(pod) for pod in before.pods}
    assert await env.holds() == []
    await env.patch(target, {"metadata": {"annotations": {names.CHECKPOINT_COMMAND: "exit 0"}}})
    assert "the checkpoint command succeeded" in (await env.do(Suspend, target)).notes
    assert await env.none("Secret", "changeover.io/single-use")


@pytest.mark.parametrize("how", ["cancel", "terminate"])
async def test_after_the_commit_point_ending_the_workflow_stops_nothing(env, how):
    target = await add_job(env, save="4")
    handle = await env.start(Suspend, target)
    await env.reached(handle, SAVING)

    await getattr(handle.workflow, how)()

    await env.until(target, lambda s: state(s) == "Suspended")
    await env.settled()
    assert await env.none("Pod")
    assert await saved_step(env, target)
    assert (await env.history(target))[-1].outcome == "done"


async def test_a_held_teardown_a_flipped_flag_and_a_killed_worker_end_in_exactly_one_new_run(env):
    target = await add_job(env)
    before = await env.look(target)
    old = before.one("RayCluster")
    await env.patch(old, {"metadata": {"finalizers": [*finalizers(old), "example.com/hold"]}})
    handle = await env.start(Suspend, target)
    await env.reached(handle, "Delete the pods")

    async def explains():
        return "example.com/hold" in await handle.waiting_for()

    await eventually(explains)
    await env.patch(target, {"spec": {"suspend": False}})
    await env.replace_worker()
    assert await env.none("Pod") and state(await env.look(target)) == "Suspending"
    await env.patch(old, {"metadata": {"finalizers": None}})

    assert (await handle.result()).outcome == "done"
    first = (await env.until(target, lambda s: s.one("RayCluster"))).one("RayCluster")
    after = await env.running(target)
    assert [uid(cluster) for cluster in await env.all("RayCluster")] == [uid(first)] != [uid(old)]
    assert {label(pod, ray.CLUSTER) for pod in await env.all("Pod", ray.CLUSTER)} == {name(first)}
    assert after.target["spec"] | {"suspend": False} == before.target["spec"] | {"suspend": False}
    assert await env.holds() == []


@pytest.mark.stops_operator
async def test_with_the_operator_down_the_job_saves_and_its_pods_go(env):
    target = await add_job(env)
    async with env.operator_down():
        result = await env.do(Suspend, target)
        assert await env.none("Pod")
    assert result.stopped.saved[0].outcome == "exited"
    assert any("has not updated the status" in note for note in result.notes)
    await env.until(target, lambda s: state(s) == "Suspended")
    assert await env.none("RayCluster")


@pytest.mark.own_worker
async def test_if_every_worker_dies_the_pods_end_by_themselves_and_release_does_the_rest(env):
    target = await add_job(env, save="300")
    handle = await env.start(Suspend, target, checkpoint_timeout=4)
    await env.until(target, lambda s: all("activeDeadlineSeconds" in pod["spec"] for pod in s.pods))
    env.kill_worker()

    await env.until(target, lambda s: all(map(pods.ended, s.pods)))

    assert (await env.cli("release", target)).status == 2  # its lock has not expired yet
    await env.expire_lock(target)
    assert "changeover release" in (await env.cli("doctor")).out
    released = await env.cli("release", target, TEMPORAL_ADDRESS="127.0.0.1:1")
    assert released.status == 0, released.err
    assert await env.none("Pod") and await env.holds() == []
    env.start_worker()
    assert (await handle.result()).outcome == "forced"  # it never finished saving


async def test_a_pod_that_will_not_go_is_named_and_never_forced(env):
    target = await add_job(env)
    head = (await env.all("Pod", ray.CLUSTER))[0]
    await env.patch(head, {"metadata": {"finalizers": ["example.com/stuck"]}})
    handle = await env.start(Suspend, target, checkpoint=False)

    async def explains():
        return (
            f"pod {name(head)} on node {head['spec']['nodeName']}, with finalizer example.com/stuck"
            in await handle.waiting_for()
        )

    await eventually(explains)
    (stuck,) = await env.all("Pod", ray.CLUSTER)
    assert finalizers(stuck) == ["example.com/stuck"]
    await env.patch(head, {"metadata": {"finalizers": None}})
    assert (await handle.result()).stopped.saved == []
    assert await env.none("Pod")


@pytest.mark.kuberay((1, 5))
async def test_resume_rescues_a_job_from_validation_failed(env):
    target = await add_job(env)
    before = await env.look(target)
    await env.patch(target, {"spec": {"suspend": True}})
    await env.until(target, lambda s: state(s) == "ValidationFailed")
    assert f"changeover resume {target}" in (await env.cli("doctor")).out
    with pytest.raises(Refused, match="ValidationFailed"):
        await env.do(Suspend, target)

    await env.do(Resume, target)

    after = await env.look(target)
    assert state(after) == "Running"
    assert {uid(pod) for pod in after.pods} == {uid(pod) for pod in before.pods}


async def test_a_head_that_is_not_ready_blocks_nothing_and_git_does(env):
    target = await env.add(env.samples.rayjob(gated=True), wait=False)
    await env.until(target, lambda s: len(s.pods) == 2)
    await env.patch(target, {"spec": {"shutdownAfterJobFinishes": False, "suspend": False}}, "argocd-controller")
    with pytest.raises(Refused, match=r"argocd-controller owns .*/spec/suspend.*ignoreDifferences"):
        await env.do(Suspend, target)
    await env.patch(target, {"metadata": {"annotations": {names.GIT_IGNORES: "true"}}})

    assert (await env.do(Suspend, target)).stopped.pods == 2

    assert await env.none("Pod")
    resuming = await env.start(Resume, target)
    await env.reached(resuming, "Wait until it runs")
    await env.do(Suspend, target)  # a resume that waits for a node gives way
    assert (await resuming.result()).outcome == "waiting"
    assert await env.none("Pod")


async def test_a_suspend_after_someone_elses_waits_for_the_pods(env):
    job = env.samples.rayjob(workers=0)
    job["spec"] |= {"shutdownAfterJobFinishes": True, "submissionMode": "HTTPMode"}
    job["spec"]["rayClusterSpec"]["headGroupSpec"]["template"]["spec"]["terminationGracePeriodSeconds"] = 6
    target = await env.add(job)
    await env.patch(target, {"spec": {"suspend": True}})
    await env.until(target, lambda s: state(s) == "Suspended" and s.pods)

    await env.do(Suspend, target)

    assert await env.none("Pod")


@pytest.mark.firewall
async def test_a_ready_head_that_cannot_be_reached_is_refused(env):
    target = await env.add(env.samples.rayjob())
    await env.block_port(8265)

    with pytest.raises(Refused, match=r"cannot be reached on port 8265.*--no-checkpoint"):
        await env.do(Suspend, target)

    assert not is_suspended(await env.get(target))
    assert "Ray cannot be reached" in (await env.cli("doctor")).out
    await env.do(Suspend, target, checkpoint=False)
    assert await env.none("Pod")


@pytest.mark.local_only
async def test_a_job_that_cannot_be_suspended_can_still_be_restarted(env):
    target = await add_job(env, deletionStrategy={"onSuccess": {"policy": "DeleteNone"}})
    before = await env.look(target)
    with pytest.raises(Refused, match="DeleteNone"):
        await env.do(Suspend, target)

    result = await env.do(Restart, target)

    assert result.stopped.saved[0].outcome == "exited"
    assert (await env.get(target))["metadata"]["generation"] == before.target["metadata"]["generation"]
    assert await env.driver_says(target, "starting at step") == await saved_step(env, target)


@pytest.mark.local_only
async def test_a_denied_flag_is_a_refusal_with_nothing_left(env):
    target = await add_job(env)
    env.arm(Fault("commit_suspend: PATCH rayjobs spec", "403"))

    with pytest.raises(Refused, match="Kubernetes refuses the change"):
        await env.do(Suspend, target)

    assert await env.holds() == []
    assert not any(map(deleting, await env.all("Pod")))


@pytest.mark.local_only
async def test_a_pod_with_its_own_grace_keeps_it(env):
    job = env.samples.rayjob()
    job["spec"]["rayClusterSpec"]["workerGroupSpecs"][0]["template"]["spec"]["terminationGracePeriodSeconds"] = 4
    handle = await env.start(Suspend, await env.add(job), checkpoint=False)
    graces = {}
    result = asyncio.create_task(handle.result())
    while not result.done():
        for pod in filter(deleting, await env.all("Pod", ray.CLUSTER)):
            graces.setdefault(label(pod, "ray.io/node-type"), pod["metadata"]["deletionGracePeriodSeconds"])
        await asyncio.sleep(0.05)
    assert graces == {"head": 1, "worker": 4}


async def test_jobs_on_a_raycluster_get_the_same_notice(env):
    target = await env.add_kind("raycluster", SAVE_SECONDS="4")
    await (await env.ray(target)).submit("notebook", "python /programs/train.py")
    await eventually(lambda: env.driver_says(target, "starting at step", "notebook"))

    result = await env.do(Suspend, target)

    assert [(saved.job, saved.outcome) for saved in result.stopped.saved] == [("notebook", "exited")]
    assert any("will not start its Ray jobs again" in note for note in result.notes)
    assert await saved_step(env, target)
    assert await env.none("Pod")
