"""Work leaves a node: by `evacuate`, and by the guard when someone drains it."""

import asyncio
import json
from contextlib import asynccontextmanager

import pytest

from changeover import Evacuate, Refused, names
from changeover.embedded import programs
from changeover.kinds import pods, ray, rayservice
from changeover.kube.client import ApiError, Call
from changeover.local import gpus
from changeover.objects import dig, name, query, uid
from changeover.plans import serve
from tests.harness import eventually, run
from tests.scenarios.test_steps import replicas, streams

pytestmark = [pytest.mark.two_nodes, pytest.mark.timeout(900)]


@asynccontextmanager
async def closed(env, node):
    """So that what is started meanwhile runs on the other."""
    await env.cordon(node)
    await asyncio.sleep(0.3)
    yield
    await env.cordon(node, False)


def moved_on_drain(obj):
    obj["metadata"] |= {"annotations": {names.ON_DRAIN: "move"}}
    obj["metadata"]["labels"][names.GUARD] = "true"
    return obj


async def where(env, target):
    """Less its submitter, which may run anywhere."""
    return sorted({pods.node(pod) for pod in (await env.look(target)).pods if "nodeSelector" in pod["spec"]})


async def is_cordoned(env, node):
    return bool(dig(await env.node(node), "spec", "unschedulable"))


async def add_split_service(env, head_node, worker_node, edit=lambda obj: obj):
    """Its head is on one node, and its one worker on the other, which at first has the only GPUs."""
    await env.cordon(worker_node)
    await gpus.set_gpus(env.kube, head_node, env.samples.gpu, 0)
    await asyncio.sleep(2 if env.real else 0.3)
    target = await env.add(edit(env.samples.gpu_service(workers=1)), wait=False)
    await env.until(target, lambda s: any(ray.is_head(pod) and pods.node(pod) for pod in s.pods))
    await env.cordon(worker_node, False)
    await env.running(target)
    await gpus.set_gpus(env.kube, head_node, env.samples.gpu, 2)
    await asyncio.sleep(2 if env.real else 0.3)
    return target


async def drain(env, node):
    kubectl = await programs.find("kubectl", "kubernetes-client")
    flags = ("--ignore-daemonsets", "--delete-emptydir-data", "--timeout=600s")
    ran = await run(kubectl, "drain", node, *flags, env=env.variables)
    assert ran.status == 0, ran.err


async def evicts(env, pod):
    body = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": name(pod)}}
    try:
        await env.kube.read(Call("POST", await env.kube.path(query(pod)) + "/eviction", body, {"dryRun": "All"}))
    except ApiError as error:
        assert error.status == 429, error
        return False
    return True


async def budgets(env):
    return await env.all("PodDisruptionBudget", names.BUDGET)


async def told(env, words):
    async def said():
        return [event for event in await env.all("Event") if words in event["message"]]

    await eventually(said)


async def assert_lost_no_step(env, target):
    saved = (await env.kept_log(target)).rpartition("saved step")[2].split()[0]
    await env.running(target)
    assert await env.driver_says(target, "starting at step") == saved


async def test_evacuate_moves_each_job_once_names_what_stays_and_leaves_the_node_cordoned(env):
    doomed, other = await env.add_pool(8, 3)
    await env.kube.create(env.samples.runtime())
    async with closed(env, other):
        job, gang = await env.add(env.samples.rayjob(workers=0)), await env.add(env.samples.trainjob())
        large = await env.add(env.samples.jobset("large", pods=4))
        await env.add(env.samples.job("backup"))
    staying = {uid(pod) for pod in (await env.look(large)).pods}

    plan = await env.cli("evacuate", doomed, "--dry-run")
    assert "no other node has room for 4 pods with 4 GPUs; it is left running" in plan.out
    assert f"pod {env.ns}/backup-" in plan.out and not await is_cordoned(env, doomed)
    assert "pass --yes" in (await env.cli("evacuate", doomed)).err
    ran = await env.cli("evacuate", doomed, "--yes", "-o", "json")

    outcomes = {member["target"]: member["outcome"] for member in ran.json["members"]}
    assert (ran.status, outcomes) == (1, {job: "done", gang: "done", large: "no room"})
    assert (await where(env, job), await where(env, gang)) == ([other], [other])
    assert {uid(pod) for pod in (await env.look(large)).pods} == staying
    await assert_lost_no_step(env, job)
    assert await is_cordoned(env, doomed) and await env.holds() == []

    again = await env.temporal("Evacuate", json.dumps({"nodes": [doomed], "suspend_if_no_room": True}))
    assert [member["outcome"] for member in again.json["result"]["members"]] == ["done"]
    assert await where(env, large) == []


@pytest.mark.exhaustive
async def test_a_services_worker_moves_alone_and_its_head_takes_a_rollout(env):
    first, second = await env.add_pool(2, 2)
    target = await add_split_service(env, first, second)
    before = await env.look(target)
    head, config = ray.head(before.pods, rayservice.active(before.target)), await deployed(env, target)
    async with env.load(target) as answers, streams(env, target, 25 if env.real else 7) as streamed:
        (member,) = (await env.client.run(Evacuate(nodes=[second]))).members
        after = await env.look(target)
        assert (member.outcome, await where(env, target)) == ("done", [first]), member
        assert uid(head) in map(uid, after.pods) and await deployed(env, target) == config
        assert (after.target["spec"], after.parts[0]["spec"]) == (before.target["spec"], before.parts[0]["spec"])

        await env.cordon(second, False)
        (member,) = (await env.client.run(Evacuate(nodes=[first]))).members

    assert (member.outcome, await where(env, target)) == ("done", [second])
    assert {*answers, *streamed} == {"v1"} and await env.holds() == []


async def deployed(env, target):
    status = await (await env.ray(target)).serve()
    return [(each["target_num_replicas"], each["deployment_config"]) for each in serve.deployments(status).values()]


@pytest.mark.local_only
@pytest.mark.exhaustive
async def test_a_cancel_undoes_the_moves_and_uncordons_only_what_we_cordoned(env):
    first, second, theirs = await env.add_pool(2, 2, 0)
    await env.cordon(theirs)
    target = await add_split_service(env, first, second, lambda _: env.samples.gpu_service(workers=1, LOAD_SECONDS="5"))
    before = await env.look(target)
    serving = await replicas(env, target, None)
    handle = await env.client.start(Evacuate(nodes=[second, theirs]))
    await env.until(target, lambda s: len(s.pods) == 3)

    await handle.cancel()

    result, after = await handle.result(), await env.look(target)
    assert (result.halted, result.members[0].outcome) == ("it was cancelled", "cancelled")
    assert [await is_cordoned(env, node) for node in (second, theirs)] == [False, True]
    assert (set(map(uid, after.pods)), after.parts[0]["spec"]) == (set(map(uid, before.pods)), before.parts[0]["spec"])
    assert await replicas(env, target, None) == serving and await env.holds() == []


@pytest.mark.local_only
@pytest.mark.exhaustive
async def test_in_a_pool_a_job_moves_once_by_the_deadline_and_a_terminated_evacuation_is_uncordoned(env):
    first, second, third = await env.add_pool(1, 1, 1)
    job = env.samples.rayjob(workers=0)
    job["metadata"]["annotations"] = {"changeover.io/checkpoint-log": "a line that never comes"}
    target = await env.add(job)
    for node in (first, second):
        await env.patch_node(node, {"metadata": {"labels": {"old": env.ns}}})
    with pytest.raises(Refused, match="there is no node absent"):
        await env.client.run(Evacuate(nodes=[first, "absent"]))

    handle = await env.client.start(Evacuate(selector=f"old={env.ns}"))
    await eventually(lambda: is_cordoned(env, second))
    await eventually(lambda: env.all("Lease", "changeover.io/turn=busy"))
    await handle.workflow.terminate()
    await env.client.abort(target, env.ns)
    await env.settled()
    assert not await is_cordoned(env, first)

    (member,) = (await env.client.run(Evacuate(selector=f"old={env.ns}", deadline=24))).members
    assert (member.outcome, await where(env, target)) == ("done", [third])


@pytest.mark.parametrize("queue", [None, "team"])
@pytest.mark.sampled("team")
async def test_kubectl_drain_finishes_by_itself_and_no_guarded_job_loses_a_step(env, queue):
    doomed, other = await env.add_pool(3, 3)
    await env.kube.create(env.samples.runtime())
    if queue:
        await env.add_queue(gpus=3)
    async with closed(env, other):
        job = await env.add(moved_on_drain(env.samples.rayjob(workers=0, queue=queue, SAVE_SECONDS="3")))
        gang = await env.add(moved_on_drain(env.samples.trainjob(queue=queue)))

    async def protected():
        return len(await budgets(env)) == 2

    await eventually(protected)

    await drain(env, doomed)

    for target in (job, gang):
        assert [(entry.by, entry.outcome) for entry in await env.history(target)] == [("guard", "done")]
        assert await where(env, target) == [other]
    await assert_lost_no_step(env, job)
    await env.patch(job, {"metadata": {"annotations": {names.ON_DRAIN: None}}})
    assert (await env.cli("release", "--all")).status == 0
    await env.patch(gang, {"metadata": {"labels": {names.GUARD: None}}})
    await eventually(lambda: env.none("PodDisruptionBudget"))


@pytest.mark.exhaustive
async def test_kubectl_drain_costs_a_guarded_service_no_request(env):
    first, second = await env.add_pool(2, 2)
    target = await add_split_service(env, first, second, moved_on_drain)
    await eventually(lambda: budgets(env))
    async with env.load(target) as answers:
        await drain(env, second)
        await env.history(target)
        await env.cordon(second, False)
        await drain(env, first)
        past = await env.history(target, 2)

    assert [entry.outcome for entry in past] == ["done", "done"] and await where(env, target) == [second]
    assert set(answers) == {"v1"}


@pytest.mark.local_only
async def test_with_no_room_it_keeps_running_and_the_budget_lifts_at_the_cap_even_with_no_worker(env):
    doomed, _ = await env.add_pool(2, 1)
    target = await env.add(moved_on_drain(env.samples.jobset(pods=2)))
    pod = next(pod for pod in await env.all("Pod") if pods.node(pod) == doomed)
    await eventually(lambda: budgets(env))

    await env.patch_node(doomed, {"spec": {"taints": [{"key": "karpenter.sh/disrupted", "effect": "NoSchedule"}]}})
    await told(env, "no other node has room for 2 pods")
    env.kill_worker()
    await env.cli("release", "--expired")
    assert not await evicts(env, pod) and await where(env, target) == [doomed]
    await env.cli("release", "--expired", "--drain-cap", "1s")
    assert await evicts(env, pod)

    await env.patch_node(doomed, {"spec": {"taints": None}})
    env.start_worker(drain_cap=2)

    async def evictable(wanted):
        return await evicts(env, pod) == wanted

    await eventually(lambda: evictable(False))
    await env.cordon(doomed)
    await eventually(lambda: evictable(True))


@pytest.mark.local_only
async def test_an_uncordon_before_the_commit_point_cancels_the_move(env):
    doomed, _ = await env.add_pool(1, 1)
    job = moved_on_drain(env.samples.rayjob(workers=0))
    job["metadata"]["annotations"]["changeover.io/checkpoint-log"] = "a line that never comes"
    target = await env.add(job)
    running = set(map(uid, await env.all("Pod")))

    await env.cordon(doomed)
    await eventually(lambda: env.all("Lease", "changeover.io/turn=busy"))
    await env.cordon(doomed, False)

    assert [entry.outcome for entry in await env.history(target)] == ["cancelled"]
    assert set(map(uid, await env.all("Pod"))) == running


@pytest.mark.local_only
async def test_no_budget_stands_beside_a_users_own_or_where_git_would_refuse_the_move(env):
    await env.add_pool(4)
    _, in_git = [await env.add(moved_on_drain(env.samples.jobset(each, pods=1))) for each in ("own", "git")]

    async def both():
        return len(await budgets(env)) == 2

    await eventually(both)
    spec = {"minAvailable": 1, "selector": {"matchLabels": {"jobset.sigs.k8s.io/jobset-name": "own"}}}
    await env.kube.create(
        {"kind": "PodDisruptionBudget", "metadata": {"name": "mine", "namespace": env.ns}, "spec": spec}
    )
    await env.patch(in_git, {"spec": {"suspend": False}}, manager="argocd-controller")

    await told(env, "your poddisruptionbudget/mine selects its pods")
    await told(env, "a restart would be refused, since argocd-controller owns /spec/suspend")
    await eventually(lambda: env.none("PodDisruptionBudget", names.BUDGET))
