import asyncio
import json
from datetime import UTC, datetime, timedelta

import pytest
from temporalio.client import ScheduleBackfill, ScheduleOverlapPolicy

from changeover import ChangeoverPlugin, Fleet, Refused, names
from changeover.kinds import is_suspended
from changeover.kube import kubeconfig
from changeover.kube.client import Kube
from changeover.objects import name
from changeover.planner.members import select
from changeover.worker.process import make_worker
from changeover.workflows import fleet
from tests.harness import eventually


async def add_fleet(env, size, save="0.2", **labels):
    async def add(index):
        jobset = env.samples.jobset(f"{labels.get('team', 'job')}-{index}", pods=1)
        jobset["metadata"]["labels"] = labels
        jobset["spec"]["replicatedJobs"][0]["template"]["spec"]["template"]["spec"]["containers"][0]["env"][0][
            "value"
        ] = save
        return await env.add(jobset)

    return await asyncio.gather(*map(add, range(size)))


async def suspended(env):
    return sorted(name(obj) for obj in await env.all("JobSet") if is_suspended(obj))


def outcomes(result):
    return [member.outcome for member in result.members]


async def test_a_fleet_is_planned_confirmed_done_once_and_resumed_only_where_we_suspended(env):
    await add_fleet(env, 3, team="research")
    await add_fleet(env, 1, team="prod")
    gated = env.samples.rayjob(gated=True)
    gated["metadata"]["labels"] = {"team": "research"}
    await env.until(await env.add(gated, wait=False), lambda s: s.pods)
    await env.patch("jobset/research-2", {"spec": {"suspend": True}})
    await env.until("jobset/research-2", lambda s: not s.pods)

    unasked = await env.cli("suspend", "-l", "team=research")
    assert unasked.status == 2 and "jobset/research-0" in unasked.err and "--yes" in unasked.err
    assert (await env.cli("suspend", "jobsets,rayjobs", "--yes")).status == 2
    assert await suspended(env) == ["research-2"]

    done = await env.cli("suspend", "JobSets,rayjobs", "-l", "team=research", "--yes", "--canary", "1", "-o", "json")
    assert done.status == 0, done.err
    assert [member["outcome"] for member in done.json["members"]] == ["done", "done", "unchanged", "done"]
    assert [name(pod).startswith("prod") for pod in await env.all("Pod")] == [True]
    request = {"operation": "suspend", "namespace": env.ns, "selector": "team=research"}
    again = (await env.temporal("Fleet", json.dumps(request))).json["result"]
    assert {member["outcome"] for member in again["members"]} == {"unchanged", "skipped"}

    resumed = await env.client.run(Fleet(operation="resume", namespace=env.ns, kinds=["jobset"], all=True))
    assert outcomes(resumed) == ["skipped", "done", "done", "skipped"]
    assert await suspended(env) == ["research-2"]


@pytest.mark.local_only
@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"canary": 1}, ["refused", "not started", "not started", "not started"]),
        ({"max_failures": 1, "concurrency": 1}, ["refused", "refused", "not started", "not started"]),
        ({}, ["refused", "refused", "done", "done"]),
    ],
)
async def test_a_canary_or_a_spent_budget_halts_the_rest(env, options, expected):
    await add_fleet(env, 2)
    for foreign in (env.samples.jobset("foreign-0"), env.samples.jobset("foreign-1")):
        foreign["spec"]["managedBy"] = "example.com/other"
        await env.add(foreign, wait=False)
    result = await env.client.run(Fleet(operation="suspend", namespace=env.ns, all=True, **options))
    assert outcomes(result) == expected
    assert bool(result.halted) == bool(options)
    assert len(await suspended(env)) == expected.count("done")


@pytest.mark.local_only
async def test_a_cancel_starts_nothing_new_and_lets_begun_operations_finish(env):
    await add_fleet(env, 5, save="3")
    handle = await env.client.start(Fleet(operation="suspend", namespace=env.ns, all=True, concurrency=2))

    async def two():
        return len(await suspended(env)) == 2

    await eventually(two)
    await handle.cancel()

    assert outcomes(await handle.result()) == ["done"] * 2 + ["not started"] * 3
    assert len(await env.all("Pod")) == 3


@pytest.mark.local_only
async def test_a_job_that_waits_for_quota_does_not_hold_up_the_fleet(env):
    await env.add_queue(gpus=1)
    for index in range(2):
        await env.until(
            await env.add(env.samples.jobset(f"job-{index}", queue="team"), wait=False), lambda s: s.workload
        )
    await env.client.run(Fleet(operation="suspend", namespace=env.ns, all=True))
    handle = await env.client.start(Fleet(operation="resume", namespace=env.ns, all=True, concurrency=1))

    async def both_active():
        return all(workload["spec"]["active"] for workload in await env.all("Workload"))

    assert await eventually(both_active)
    await handle.workflow.terminate()


@pytest.mark.local_only
@pytest.mark.exhaustive
async def test_a_large_fleet_continues_as_new_and_reports_every_object(env):
    spec = {"suspend": True, "managedBy": "kueue.x-k8s.io/multikueue", "headGroupSpec": {"template": {}}}
    for index in range(fleet.PER_RUN + 2):
        await env.kube.create(env.samples.raycluster(f"c{index}") | {"spec": spec})
    result = await env.client.run(Fleet(operation="suspend", namespace=env.ns, all=True, concurrency=50))
    assert outcomes(result) == ["refused"] * (fleet.PER_RUN + 2)


@pytest.mark.local_only
@pytest.mark.parametrize(
    ("max_failures", "unlisted", "done"), [(None, {"done": 5}, 5), (1, {"done": 2, "not started": 3}, 2)]
)
@pytest.mark.sampled("1-unlisted1-2")
async def test_a_fleet_of_several_pages_counts_every_object_and_lists_the_failures(
    env, monkeypatch, max_failures, unlisted, done
):
    targets = await add_fleet(env, 7)
    for target in (targets[0], targets[3]):  # one on each of the first two pages
        await env.patch(target, {"metadata": {"annotations": {"changeover.io/max-loss": "plenty"}}})
    monkeypatch.setattr("changeover.activities.fleet.PAGE", 3)
    env.kill_worker()
    plugin = ChangeoverPlugin(namespaces=[env.ns], cluster=env.kube.cluster)

    async with make_worker(env.client.temporal, env.ns, plugin):
        request = Fleet(operation="suspend", namespace=env.ns, all=True, concurrency=1, max_failures=max_failures)
        result = await env.client.run(request)

    assert [(each.target, each.outcome) for each in result.members] == [
        (targets[0], "refused"),
        (targets[3], "refused"),
    ]
    assert (result.unlisted, len(await suspended(env))) == (unlisted, done)


@pytest.mark.local_only
async def test_every_selector_that_is_given_counts(env):
    await add_fleet(env, 1, team="a", tier="dev")
    await add_fleet(env, 1, team="b", tier="dev")
    plan = await env.cli("suspend", "-l", "team=a", "-l", "tier=dev", "--dry-run", "-o", "json")
    assert [member["target"] for member in plan.json["members"]] == ["jobset/a-0"]


@pytest.mark.local_only
async def test_a_namespace_that_is_closed_to_the_worker_stops_no_fleet_in_the_others(env):
    await add_fleet(env, 1)
    async with Kube(kubeconfig.require(files=str(env.folder / "worker")), ["deleted", env.ns]) as kube:
        members = await select(kube, Fleet(operation="suspend", all=True, all_namespaces=True))
    assert [(member.namespace, member.outcome) for member in members] == [(env.ns, "pending"), ("deleted", "skipped")]


@pytest.mark.local_only
async def test_a_bad_selector_is_refused_by_name(env):
    with pytest.raises(Refused, match=r"cannot select.*team in \("):
        await env.client.run(Fleet(operation="suspend", namespace=env.ns, selector="team in (", all=False))


@pytest.mark.local_only
async def test_after_an_outage_only_the_latest_due_state_applies(env):
    await add_fleet(env, 1)
    now = datetime.now(UTC)
    evening, morning = now - timedelta(hours=16), now - timedelta(hours=5)
    crons = ["--suspend", f"0 {evening.hour} * * *", "--resume", f"0 {morning.hour} * * *"]

    async def created():
        return (await env.cli("schedule", "create", env.ns, *crons, "--all")).status == 0

    await eventually(created)  # refused until the worker polls

    async def fire(half, when):
        handle = env.client.temporal.get_schedule_handle(f"changeover/{env.ns}/{half}")
        hour = when.replace(minute=0, second=0, microsecond=0)
        count = (await handle.describe()).info.num_actions
        await handle.backfill(
            ScheduleBackfill(hour - timedelta(minutes=1), hour + timedelta(minutes=1), ScheduleOverlapPolicy.ALLOW_ALL)
        )

        async def started():
            info = (await handle.describe()).info
            return info.num_actions > count and info.recent_actions[-1].action.workflow_id

        return await env.client.temporal.get_workflow_handle(await eventually(started)).result()

    assert "superseded" in (await fire("suspend", evening))["halted"]
    assert await suspended(env) == []
    await env.cli("suspend", "jobset/job-0")
    assert [member["outcome"] for member in (await fire("resume", morning))["members"]] == ["done"]
    assert (await env.cli("history", "jobset/job-0", "-o", "json")).json[-1]["by"] == f"schedule {env.ns}"

    assert (await env.cli("schedule", "pause", env.ns)).status == 0

    async def listed():
        return [
            entry["paused"]
            for entry in (await env.cli("schedule", "list", "-o", "json")).json
            if entry["name"] == env.ns
        ]

    assert all(await eventually(listed))
    assert (await env.cli("schedule", "delete", env.ns)).status == 0
    assert (await env.cli("schedule", "delete", env.ns)).status == 2


@pytest.mark.local_only
@pytest.mark.parametrize(
    ("words", "variables", "why"),
    [
        (["--resume", "0 7 * * *"], {"TEMPORAL_ADDRESS": None}, "embedded ones exit when idle"),
        (["--resume", "0 7 * * *"], {"CHANGEOVER_TASK_QUEUE": names.MANAGER + "-unserved"}, "no worker serves"),
        (["--resume", "0 77 * * *"], {}, "cannot create schedule"),
        (["--resume", "0 7 * * *", "--timezone", "Mars/Olympus"], {}, "not a time zone"),
    ],
)
async def test_a_schedule_that_could_not_work_is_refused_and_leaves_no_half(env, words, variables, why):
    async def refused():
        ran = await env.cli("schedule", "create", env.ns, "--all", "--suspend", "0 20 * * *", *words, **variables)
        return ran.status == 2 and why in ran.err

    await eventually(refused, timeout=60)
    assert (await env.cli("schedule", "delete", env.ns)).status == 2
