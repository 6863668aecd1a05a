"""A suspend waits for a job's next checkpoint, and work that is lost is never called success."""

import asyncio
import re
from datetime import UTC, datetime, timedelta

import pytest
from temporalio.client import ScheduleBackfill, ScheduleOverlapPolicy

from changeover import Fleet, Refused, Restart, Resume, Suspend, names
from changeover.kinds import is_suspended
from changeover.objects import finalizers, uid
from tests.harness import eventually
from tests.scenarios.test_guard import guarded


async def add_rayjob(env, name="train", annotations=(), **variables):
    job = env.samples.rayjob(name, workers=0, **variables)
    job["metadata"]["annotations"] = {f"changeover.io/{key}": value for key, value in dict(annotations).items()}
    return await env.add(job)


async def add_jobset(env, name="batch", grace=30, **variables):
    jobset = env.samples.jobset(name, **variables)
    jobset["spec"]["replicatedJobs"][0]["template"]["spec"]["template"]["spec"]["terminationGracePeriodSeconds"] = grace
    return await env.add(jobset)


@pytest.mark.parametrize(
    ("on_signal", "outcome", "says"),
    [("raise", "crashed", "OSError: no space left under ***"), ("nothing", "unhandled", "did not handle the signal")],
)
async def test_a_ray_job_that_crashes_or_has_no_handler_is_forced(env, on_signal, outcome, says):
    target = await add_rayjob(env, ON_SIGNAL=on_signal)

    ran = await env.cli("suspend", target, "-o", "json")

    assert (ran.status, ran.json["outcome"]) == (3, "forced")
    assert [saved["outcome"] for saved in ran.json["stopped"]["saved"]] == [outcome]
    assert says in ran.json["summary"]
    assert await env.none("Pod")


@pytest.mark.parametrize(
    ("variables", "outcome", "says"),
    [
        ({}, "exited", "exited by itself"),
        ({"EXIT_STATUS": "1", "LAST_WORDS": "OSError:"}, "crashed", "crashed"),
        ({"EXIT_STATUS": "143"}, "unhandled", "did not handle the signal"),
        ({"SAVE_SECONDS": "300"}, "cut", "killed after"),
    ],
)
async def test_how_a_pod_ends_is_told_apart_and_its_log_is_kept(env, variables, outcome, says):
    target = await add_jobset(env, grace=4, **variables)

    ran = await env.cli("suspend", target, "-o", "json")

    assert (ran.status, ran.json["outcome"]) == ((0, "done") if outcome == "exited" else (3, "forced"))
    assert [saved["outcome"] for saved in ran.json["stopped"]["saved"]] == [outcome]
    assert says in ran.json["summary"]
    log = (await env.cli("logs", target)).out
    assert log.count("training") == 2 and (outcome == "cut" or variables.get("LAST_WORDS", "stopping") in log)


async def test_a_restart_that_lost_work_runs_again_and_is_still_forced(env):
    result = await env.do(Restart, await add_jobset(env, EXIT_STATUS="143"))
    assert result.outcome == "forced" and re.search("did not handle the signal.*running on 2 pods", result.summary)


@pytest.mark.parametrize("words", [["--max-loss", "any"], ["--no-checkpoint"]])
@pytest.mark.sampled("words0")
async def test_a_loss_that_was_accepted_exits_0_however_the_process_ends(env, words):
    assert (await env.cli("suspend", await add_jobset(env, EXIT_STATUS="143"), *words)).status == 0


async def test_a_ray_job_is_stopped_just_after_the_line_in_its_annotation(env):
    target = await add_rayjob(env, annotations={"checkpoint-log": "saved step"}, ON_SIGNAL="nothing", SAVE_EVERY="15")
    plan = (await env.cli("suspend", target, "--dry-run", "-o", "json")).json
    assert re.search("a script; gets SIGTERM, and has 5 min to save", plan["work"][0])

    result = await env.do(Suspend, target)

    (saved,) = result.stopped.saved
    assert (result.outcome, saved.outcome, saved.forced) == ("done", "unhandled", False)
    step = re.findall(r"saved step (\d+)", (await env.cli("logs", target)).out)[-1]
    await env.do(Resume, target)
    assert await eventually(lambda: env.driver_says(target, "starting at step")) == step


async def test_pods_are_stopped_just_after_their_line(env):
    target = await add_jobset(env, SAVE_EVERY="12", EXIT_STATUS="143")

    result = await env.do(Suspend, target, checkpoint_log="checkpoint saved")

    assert (result.outcome, result.stopped.saved[0].outcome) == ("done", "unhandled")
    assert "checkpoint saved" in await env.kept_log(target)


@pytest.mark.parametrize("add", [add_rayjob, add_jobset])
async def test_with_no_checkpoint_in_time_the_job_keeps_running_unless_the_loss_is_accepted(env, add):
    target = await add(env, ON_SIGNAL="nothing", EXIT_STATUS="143")
    before = set(map(uid, await env.all("Pod")))

    with pytest.raises(Refused, match=r"keeps running: no checkpoint comes within 2 s.*would lose [\d.]+ .*--max-loss"):
        await env.do(Suspend, target, checkpoint_log="never logged", checkpoint_timeout=2)

    assert not is_suspended(await env.get(target)) and set(map(uid, await env.all("Pod"))) == before
    assert await env.holds() == []
    assert (await env.do(Suspend, target, checkpoint_log="never logged", max_loss="1h")).outcome == "done"


async def test_a_rhythm_that_gives_no_hope_is_refused_by_the_plan_and_a_recent_save_needs_no_wait(env):
    target = await add_jobset(env, SAVE_EVERY="8", EXIT_STATUS="143")

    async def refused():
        ran = await env.cli("suspend", target, "--dry-run", "--checkpoint-log=saved", "--checkpoint-timeout=1s")
        return ran.err if ran.status == 2 else None

    assert re.search(r"one comes every (7\.9|8|8\.\d) s", await eventually(refused))
    result = await env.do(Suspend, target, checkpoint_log="saved", checkpoint_timeout=1, max_loss=60)
    assert result.outcome == "done" and result.stopped.saved[0].checkpoint_age is not None


async def test_lost_work_counts_against_a_canary_and_a_fleet_exits_3(env):
    await add_jobset(env, "a-crashes", EXIT_STATUS="1")
    await add_jobset(env, "b-is-cut", grace=2, SAVE_SECONDS="300")
    await add_jobset(env, "c-has-no-handler", EXIT_STATUS="143")

    result = await env.client.run(Fleet(operation="suspend", namespace=env.ns, all=True, canary=2, max_failures=0))

    assert [member.outcome for member in result.members] == ["forced", "forced", "not started"]
    assert "2 failed or lost work" in result.halted
    assert (await env.cli("suspend", "--all", "--yes")).status == 3


@pytest.mark.local_only
async def test_a_schedule_waits_as_long_as_it_may_and_then_stops_the_job_as_forced(env):
    target = await add_rayjob(env, ON_SIGNAL="nothing")
    options = ["--suspend", "* * * * *", "--resume", "0 0 29 2 *", "--checkpoint-log=never", "--checkpoint-timeout=3s"]

    async def created():
        return (await env.cli("schedule", "create", env.ns, "--all", *options)).status == 0

    await eventually(created)
    now, schedule = datetime.now(UTC), env.client.temporal.get_schedule_handle(f"changeover/{env.ns}/suspend")
    await schedule.backfill(ScheduleBackfill(now - timedelta(minutes=1), now, ScheduleOverlapPolicy.ALLOW_ALL))
    entry = (await env.history(target))[0]
    await env.cli("schedule", "delete", env.ns)

    assert (entry.outcome, entry.by) == ("forced", f"schedule {env.ns}")
    assert await env.none("Pod")


@pytest.mark.parametrize(("every", "outcome"), [("8", "done"), ("0", "forced")])
async def test_the_guard_waits_for_the_next_checkpoint_and_never_refuses(env, every, outcome):
    job = env.samples.rayjob(workers=0, ON_SIGNAL="nothing", SAVE_EVERY=every)
    job["spec"]["shutdownAfterJobFinishes"] = True
    timeout = "40s" if outcome == "done" else "10s"
    target = await env.add(guarded(job, **{"checkpoint-log": "saved step", "checkpoint-timeout": timeout}))
    await env.until(target, lambda s: names.GUARD in finalizers(s.one("RayCluster")))

    await env.patch(target, {"spec": {"suspend": True}})

    assert (await env.history(target))[0].outcome == outcome


async def test_an_agent_that_is_stopped_during_the_command_is_started_again(env):
    target = await add_rayjob(env)
    cluster, handle = await env.ray(target), await env.start(Suspend, target, checkpoint_command="sleep 5; exit 0")

    async def ours(task):
        return [job["submission_id"] for job in await cluster.jobs() if f"changeover-{task}" in job["submission_id"]]

    await eventually(lambda: ours("command"))
    await asyncio.gather(*map(cluster.stop, await ours("notice")))

    assert [saved.outcome for saved in (await handle.result()).stopped.saved] == ["exited"]
    assert "saved step" in await env.kept_log(target)
