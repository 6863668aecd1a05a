"""Operations, outside edits and faults in any order. Once they stop, every operation ends and the state stays put."""

import asyncio
from contextlib import suppress

import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from temporalio.service import RPCError

from changeover import Restart, Resume, Rollout, Suspend
from changeover.kinds import is_suspended, pods, ray
from changeover.objects import dig, label, query, uid
from tests.harness import environment, eventually
from tests.scenarios import test_steps as steps
from tests.scenarios.test_rollout import version
from tests.worker import Fault

pytestmark = [pytest.mark.local_only, pytest.mark.timeout(3600)]

TROUBLE = ["cancel", "terminate", "kill the worker", "storm", "deny", "skew the clock"]
COMMON = ["suspend", "resume", "restart", "flag", "unflag", *TROUBLE]
MOVES = {
    "rayjob": COMMON,
    "raycluster": [*COMMON, "delete a pod"],
    "jobset": COMMON,
    "trainjob": [*COMMON, "edit the runtime"],
    "rayservice": ["roll out", "roll out badly", "restart", *TROUBLE],
    "steps": ["roll out in steps", "roll out in steps badly", "cancel", *TROUBLE],
}


async def make(env, target, move, handles):
    if model := {"suspend": Suspend, "resume": Resume, "restart": Restart}.get(move):
        handles.append(await env.start(model, target))
    elif move.startswith("roll out in steps"):
        patch = steps.version("broken" if "badly" in move else f"v{len(handles) + 2}")
        handles.append(await env.start(Rollout, target, patch=patch, probe="/", max_surge=len(handles) % 2))
    elif move.startswith("roll out"):
        text = "broken" if "badly" in move else f"v{len(handles) + 2}"
        handles.append(await env.start(Rollout, target, patch=version(text), probe="/"))
    elif move in ("cancel", "terminate") and handles:
        with suppress(RPCError):  # it has ended already
            await getattr(handles[-1].workflow, move)()
    elif move in ("flag", "unflag"):
        await env.patch(target, {"spec": {"suspend": move == "flag"}})
    elif move == "delete a pod":
        for pod in (await env.all("Pod"))[:1]:
            await env.kube.delete(query(pod), uid(pod))
    elif move == "edit the runtime":
        await env.edit_runtime(image=env.other_image)
    elif move == "kill the worker":
        env.start_worker()
    elif move == "storm":
        env.arm(Fault(".*", "503", times=4))
    elif move == "deny":
        env.arm(Fault(".*", "403", nth=len(handles), times=2))
    elif move == "skew the clock":
        env.start_worker(skew=120 if len(handles) % 2 else -120)


async def invalid(env, target):
    """KubeRay takes a RayJob's bare flag for an invalid spec, now or as soon as it looks. Only a resume mends that."""
    job = await env.get(target)
    bare = is_suspended(job) and not job["spec"].get("shutdownAfterJobFinishes")
    return bare or dig(job, "status", "jobDeploymentStatus") == "ValidationFailed"


async def play(servers, kind, moves):
    async with environment(servers) as env:
        target, handles = await (steps.add_service(env, spare=1) if kind == "steps" else env.add_kind(kind)), []
        serves = target.startswith("rayservice")
        async with env.load(target) if serves else asyncio.timeout(None) as answers:
            for move, pause in moves:
                await make(env, target, move, handles)
                await asyncio.sleep(pause * (8 if kind == "steps" else 1))
            await asyncio.wait_for(
                asyncio.gather(*(h.result() for h in handles), return_exceptions=True), 240 * max(1, len(handles))
            )
            await env.settled()
        env.arm()

        if serves:
            assert not {"lost", "broken"} & set(answers)
            await env.assert_one_cluster(target, (await env.get(target))["spec"])
            assert len(await env.all("Pod")) == (3 if kind == "steps" else 1)
        else:
            if kind == "rayjob" and await invalid(env, target):
                await env.do(Resume, target)
            await env.do(Suspend, target)
            assert await env.none("Pod")
            await env.do(Resume, target)
        listed = await env.all("Pod")
        assert len({label(pod, ray.CLUSTER) for pod in listed} - {""}) <= 1
        if kind == "trainjob":
            assert {c["image"] for pod in listed for c in pods.containers(pod["spec"])} == {env.samples.image}
        await asyncio.sleep(1)
        assert await eventually(lambda: env.all("Pod")) and set(map(uid, await env.all("Pod"))) == set(map(uid, listed))
        assert await env.holds() == []


@pytest.mark.parametrize("kind", MOVES)
@pytest.mark.sampled("trainjob")
def test_any_sequence_ends_well(servers, kind):
    move = st.tuples(st.sampled_from(MOVES[kind]), st.sampled_from([0, 0.1, 0.4, 1.5]))

    sequences = []

    @settings(max_examples=25 if servers.options.all_faults else 2, phases=[Phase.generate])
    @given(st.lists(move, min_size=4, max_size=7))
    def draw(moves):
        sequences.append(moves)

    async def play_all():
        room = asyncio.Semaphore(5)

        async def play_one(moves):
            async with room:
                await play(servers, kind, moves)

        return await asyncio.gather(*map(play_one, sequences), return_exceptions=True)

    draw()
    if kind == "steps":  # each begins with a rollout, and the one that Hypothesis draws first repeats only that
        sequences = [[("roll out in steps", 1.5), *moves[:4]] for moves in sequences[1:]]
    errors = zip(sequences, asyncio.run(play_all()), strict=True)
    assert not (failed := [f"{moves}: {error!r}" for moves, error in errors if error]), "\n".join(failed)
