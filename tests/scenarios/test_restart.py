"""Restarting a job that has failed, and starting one again when some of its indexes have finished."""

import asyncio

import pytest

from changeover import Failed, Fleet, Refused, Restart, Resume, Suspend, names
from changeover.kinds import is_suspended, jobset, kind_of, kueue, pods
from changeover.objects import Query, annotation, deleting, dig, is_true, label, uid
from tests.harness import eventually

INDEX = "batch.kubernetes.io/job-completion-index"
EXIT = "example.com/exit"
RANK = "trap 'sleep $SAVE_SECONDS; exit 0' TERM; until [ -s /pod/exit ]; do sleep 0.2; done; exit $(cat /pod/exit)"


async def add_ranks(env, kind, queue=None, replicas=1, save_seconds="0.2", spec=(), **job_spec):
    """A job whose pods exit when they are told to, and that fails with its first pod."""
    made = getattr(env.samples, kind)(queue=queue)
    made["spec"] |= dict(spec)
    runtime = env.samples.runtime()
    (job,) = (runtime["spec"]["template"] if kind == "trainjob" else made)["spec"]["replicatedJobs"]
    job["replicas"] = replicas
    job["template"]["spec"] |= {"backoffLimit": 0, **job_spec}
    pod = job["template"]["spec"]["template"]["spec"]
    told = {"path": "exit", "fieldRef": {"fieldPath": f"metadata.annotations['{EXIT}']"}}
    pod["volumes"] = [{"name": "pod", "downwardAPI": {"items": [told]}}]
    pod["containers"][0] |= {
        "command": ["bash", "-c", RANK],
        "env": [{"name": "SAVE_SECONDS", "value": save_seconds}],
        "volumeMounts": [{"name": "pod", "mountPath": "/pod"}],
    }
    if kind == "trainjob":
        await env.kube.create(runtime)
    target = await env.add(made)
    await env.until(target, lambda s: len(s.all("Job")) == replicas and all(map(pods.ready, s.pods)))
    return target


def rank(pod):
    return int(label(pod, "jobset.sigs.k8s.io/job-index")), int(annotation(pod, INDEX))


async def running_ranks(env):
    """Each as its Job's index and its own."""
    return sorted(rank(pod) for pod in await env.all("Pod", jobset.NAME) if pods.ready(pod) and not pods.ended(pod))


async def ranks_are(env, ranks):
    return await running_ranks(env) == ranks


async def exit_with(env, pod, code):
    if env.real:
        await env.patch(pod, {"metadata": {"annotations": {EXIT: str(code)}}})
    else:  # the local node runs no commands
        await env.patch(pod, {"status": {"phase": "Failed" if code else "Succeeded"}}, status=True)


async def finish_first_rank(env, target):
    await exit_with(env, min((await env.look(target)).pods, key=rank), 0)
    await env.until(target, lambda s: any(dig(job, "status", "succeeded") for job in s.all("Job")))


async def fail(env, target):
    await exit_with(env, max((await env.look(target)).pods, key=rank), 1)
    return await env.until(target, lambda s: is_true(s.target, "Failed") and not s.workload)


async def add_failed(env, kind, queue=None, **spec):
    """A job that has failed, and that would keep running if it were started again."""
    if kind != "rayjob":
        target = await add_ranks(env, kind, queue, spec=spec)
        await fail(env, target)
        return target
    made = env.samples.rayjob(workers=0, queue=queue)
    entrypoint = made["spec"]["entrypoint"]
    made["spec"] |= {"entrypoint": "exit 1", **spec}
    if cleans_up := made["spec"].get("shutdownAfterJobFinishes"):
        made["spec"]["rayClusterSpec"]["headGroupSpec"]["template"]["spec"]["terminationGracePeriodSeconds"] = 3
    target = await env.add(made, wait=False)
    await env.until(target, lambda s: kind_of(target).state(s) == "failed" and not (cleans_up and s.one("RayCluster")))
    await env.patch(target, {"spec": {"entrypoint": entrypoint}})
    return target


async def choose(env, target, choice):
    await env.patch(target, {"metadata": {"annotations": {"changeover.io/finished-indexes": choice}}})


# A job that has failed


@pytest.mark.parametrize("kind", ["rayjob", "jobset", "trainjob"])
@pytest.mark.sampled("jobset")
async def test_only_restart_by_name_runs_a_failed_job_again(env, kind):
    target = await add_failed(env, kind)
    before, old = await env.get(target), set(map(uid, await env.all("Pod")))
    if kind == "trainjob":
        await env.edit_runtime(image=env.other_image)
    for model in (Suspend, Resume):
        with pytest.raises(Refused, match=f"it has failed.*`changeover restart {target}`"):
            await env.do(model, target)
    fleet = Fleet(operation="restart", namespace=env.ns, all=True)
    assert [member.outcome for member in (await env.client.run(fleet)).members] == ["skipped"]
    # What a fleet asks for when the job fails only after it was selected.
    with pytest.raises(Refused, match="it has failed"):
        await env.client.run(fleet.member(target, env.ns, uid(before)))

    assert (await env.do(Restart, target)).outcome == "done"

    s = await env.running(target)
    assert uid(s.target) == uid(before) and s.target["spec"] | {"suspend": 0} == before["spec"] | {"suspend": 0}
    assert not is_suspended(s.target) and not annotation(s.target, names.SUSPENDED)
    assert not old & set(map(uid, await env.all("Pod"))) and await env.holds() == []
    if kind == "rayjob":
        assert not s.target["status"].get("endTime") and not s.target["status"].get("failed")
    else:
        assert await running_ranks(env) == [(0, 0), (0, 1)]
        assert {c["image"] for pod in s.pods for c in pods.containers(pod["spec"])} == {env.samples.image}


@pytest.mark.parametrize(
    ("kind", "drift"), [("rayjob", False), ("jobset", False), ("trainjob", False), ("trainjob", True)]
)
@pytest.mark.sampled("rayjob-False", "trainjob-True")
async def test_under_kueue_a_failed_job_queues_again_and_has_no_pod_until_it_has_quota(env, kind, drift):
    await env.add_queue(gpus=2)
    target = await add_failed(env, kind, "team", **({"submissionMode": "HTTPMode"} if kind == "rayjob" else {}))
    other = await env.add(env.samples.jobset("other", queue="team"))
    if drift:
        await env.edit_runtime(image=env.other_image)
    listed, version = await env.kube.listing(Query("Pod", env.ns), cached=False)
    seen = set()

    async def watch():
        async for _, pod in env.kube.watch(Query("Pod", env.ns), version):
            seen.add(uid(pod))

    watching = asyncio.create_task(watch())
    restarting = await env.start(Restart, target)
    await env.reached(restarting, "Wait for quota")
    watching.cancel()
    assert seen <= set(map(uid, listed)) and is_suspended(await env.get(target))
    await env.do(Suspend, other)

    assert (await restarting.result()).outcome == "done"
    s = await env.look(target)
    assert s.workload and kueue.admitted(s)
    assert {pod["spec"]["containers"][0]["image"] for pod in s.pods} == {env.samples.image}


@pytest.mark.exhaustive
async def test_a_job_that_fails_again_is_reported_and_left_failed(env):
    target = await add_failed(env, "jobset")
    await env.do(Restart, target)
    await fail(env, target)
    gate = {"schedulingGates": [{"name": "example.com/never"}]}
    spec = (await env.get(target))["spec"]
    jobset.templates(spec)["node"]["spec"] |= gate
    await env.patch(target, {"spec": spec | {"suspend": True}})

    restarting = await env.start(Restart, target)
    await env.reached(restarting, "Wait until it runs")
    s = await env.until(target, lambda s: s.pods)
    await env.patch(s.pods[0], {"status": {"phase": "Failed"}}, status=True)

    with pytest.raises(Failed, match="is now failed"):
        await restarting.result()
    assert is_true(await env.get(target), "Failed") and await env.holds() == []


async def test_a_trainjob_that_lost_its_jobset_at_its_deadline_restarts_only_by_adopting(env):
    target = await add_ranks(env, "trainjob", spec={"activeDeadlineSeconds": 20 if env.real else 5})
    await env.until(target, lambda s: is_true(s.target, "Failed") and not s.one("JobSet"))
    await env.edit_runtime(image=env.other_image)

    with pytest.raises(Refused, match=r"its JobSet is gone.*--adopt-runtime"):
        await env.do(Restart, target)
    assert not is_suspended(await env.get(target))

    result = await env.do(Restart, target, adopt_runtime=True)
    assert set(result.started.images.values()) == {env.other_image} and result.started.pods == 2


@pytest.mark.local_only
async def test_a_failure_that_trainer_writes_back_from_its_cache_is_cleared_again(env):
    target = await add_ranks(env, "trainjob", spec={"activeDeadlineSeconds": 5})
    failed = (await env.until(target, lambda s: is_true(s.target, "Failed") and not s.one("JobSet"))).target
    async with env.operator_down():
        handle = await env.start(Restart, target, adopt_runtime=True)
        await env.until(target, lambda s: not is_true(s.target, "Failed"))
        await env.patch(target, {"status": failed["status"]}, status=True)
        await env.until(target, lambda s: not is_true(s.target, "Failed"))
    assert (await handle.result()).started.pods == 2


async def test_a_job_that_succeeded_is_not_restarted(env):
    target = await add_ranks(env, "jobset")
    for pod in await env.all("Pod"):
        await exit_with(env, pod, 0)
    await env.until(target, lambda s: is_true(s.target, "Completed"))
    with pytest.raises(Refused, match="it has finished"):
        await env.do(Restart, target)


# A job that has partly finished


@pytest.mark.parametrize("models", [[Restart], [Suspend, Resume]], ids=["restart", "resume"])
@pytest.mark.parametrize("queue", [None, "team"])
@pytest.mark.sampled("None-restart", "team-resume")
async def test_every_rank_of_a_trainjob_comes_back(env, models, queue):
    if queue:
        await env.add_queue(gpus=2)
    target = await add_ranks(env, "trainjob", queue)
    await finish_first_rank(env, target)

    for model in models:
        assert any("index 0 of job/tune-node-0" in note for note in (await env.do(model, target)).notes)

    await eventually(lambda: ranks_are(env, [(0, 0), (0, 1)]))


@pytest.mark.parametrize("choice", ["rerun", "keep"])
@pytest.mark.parametrize("replicas", [1, 2], ids=["one job", "a job for each"])
@pytest.mark.sampled("a job for each-keep", "one job-rerun")
async def test_a_jobset_that_may_be_ranks_or_shards_is_not_started_until_its_owner_says_which(env, replicas, choice):
    await env.add_queue(gpus=2)
    size = 2 // replicas
    target = await add_ranks(env, "jobset", "team", replicas, parallelism=size, completions=size)
    both = await running_ranks(env)
    await finish_first_rank(env, target)
    (left,) = (await env.look(target)).pods
    named = "index 0 of job/batch-node-0"

    with pytest.raises(Refused, match=f"{named}.*changeover.io/finished-indexes"):
        await env.do(Restart, target)
    assert [(uid(pod), deleting(pod)) for pod in (await env.look(target)).pods] == [(uid(left), False)]
    assert named in (await env.do(Suspend, target)).notes[0]
    with pytest.raises(Refused, match=named):
        await env.do(Resume, target)

    await choose(env, target, choice)
    assert named in (await env.do(Resume, target)).notes[0]

    await eventually(lambda: ranks_are(env, both if choice == "rerun" else both[1:]))
    if choice == "rerun":
        assert not dig((await env.look(target)).workload, "status", "reclaimablePods")


async def test_shards_that_take_turns_carry_on_and_are_run_again_only_on_request(env):
    target = await add_ranks(env, "jobset", parallelism=1, completions=3)
    await finish_first_rank(env, target)
    await env.running(target)

    (note,) = (await env.do(Restart, target)).notes
    assert "index 0 of job/batch-node-0" in note and "will not run again" in note
    assert await running_ranks(env) == [(0, 1)]

    await fail(env, target)
    with pytest.raises(Refused, match=r"index 0 of job/batch-node-0.*finished-indexes=rerun"):
        await env.do(Restart, target)
    await choose(env, target, "rerun")
    await env.do(Restart, target)
    assert await running_ranks(env) == [(0, 0)]


async def test_a_rank_that_exits_0_on_sigterm_has_not_finished(env):
    target = await add_ranks(env, "jobset", save_seconds="3")
    suspending = await env.start(Suspend, target)
    s = await env.until(target, lambda s: s.pods and all(map(deleting, s.pods)))
    await exit_with(env, s.pods[0], 0)
    await suspending.result()

    assert not dig((await env.all("Job"))[0], "status", "succeeded")
    assert (await env.do(Resume, target)).notes == []
    assert await running_ranks(env) == [(0, 0), (0, 1)]
