"""The main paths of every workflow. The crash matrix and the recorded histories are both derived from these."""

import json
import re
from contextlib import suppress

from changeover import Evacuate, Failed, Fleet, Restart, Resume, Rollout, Suspend, names
from changeover.kinds import kind_of, pods, ray
from changeover.local.samples import serve_config
from changeover.objects import Query, annotation, deleting, dig, finalizers, label, uid
from tests.harness import eventually
from tests.scenarios import test_nodes as nodes
from tests.scenarios import test_steps as steps
from tests.scenarios.test_guard import add_service, change_behind_the_gate, change_from_git, guarded, rejection
from tests.scenarios.test_restart import add_failed, add_ranks, finish_first_rank
from tests.scenarios.test_rollout import BAKING, version

PATHS = {}
"""Name: a function that sets the scene, and returns the target and the function that acts on it."""


def _cycle(kind, models, queue=None, drift=False, every=None, **fields):
    async def prepare(env):
        if queue:
            await env.add_queue(gpus=2)
        target = await env.add_kind(kind, **({"queue": queue} if queue else {"SAVE_EVERY": every} if every else {}))
        if kind == "raycluster":
            await (await env.ray(target)).submit("job", "python /programs/train.py")
        if drift:
            await env.edit_runtime(image=env.other_image)
        for model in models[:-1]:
            await env.do(model, target)
        return target, lambda: env.do(models[-1], target, **fields)

    return prepare


for _kind in ("rayjob", "raycluster", "rayservice", "jobset", "trainjob", "job"):
    for _models in ([Suspend], [Suspend, Resume], [Restart]):
        PATHS[f"{_models[-1].action} {_kind}"] = _cycle(_kind, _models, drift=_kind == "trainjob")
for _kind in ("rayjob", "trainjob"):
    for _models in ([Suspend], [Suspend, Resume]):
        PATHS[f"{_models[-1].action} {_kind} under kueue"] = _cycle(_kind, _models, "team", _kind == "trainjob")
PATHS["suspend rayjob with a command"] = _cycle("rayjob", [Suspend], checkpoint_command="exit 0")
for _kind, _line in (("rayjob", "saved step"), ("jobset", "checkpoint saved")):
    PATHS[f"suspend {_kind} after its checkpoint"] = _cycle(_kind, [Suspend], every="3", checkpoint_log=_line)
PATHS["restart with an image"] = _cycle("raycluster", [Restart], image="example/ray:2")
PATHS["adopt"] = _cycle("trainjob", [Suspend, Resume], drift=True, adopt_runtime=True)
PATHS["rollout"] = _cycle("rayservice", [Rollout], patch=version("v2"), probe="/")
PATHS["rollout that fails"] = _cycle("rayservice", [Rollout], patch=version("broken"), probe="/")
PATHS["rollout in place that fails"] = _cycle(
    "rayservice", [Rollout], patch=json.dumps({"spec": {"serveConfigV2": serve_config({}, "missing:app")}})
)


def _restart_failed(kind, queue=None):
    async def prepare(env):
        if queue:
            await env.add_queue(gpus=2)
        target = await add_failed(env, kind, queue)
        if kind == "trainjob":
            await env.edit_runtime(image=env.other_image)
        return target, lambda: env.do(Restart, target)

    return prepare


async def _restart_finished_rank(env):
    target = await add_ranks(env, "trainjob")
    await finish_first_rank(env, target)
    return target, lambda: env.do(Restart, target)


for _kind in ("rayjob", "jobset", "trainjob"):
    PATHS[f"restart failed {_kind}"] = _restart_failed(_kind)
for _kind in ("rayjob", "trainjob"):
    PATHS[f"restart failed {_kind} under kueue"] = _restart_failed(_kind, "team")
PATHS["restart with a finished rank"] = _restart_finished_rank


async def _abort(env):
    target = await env.add_kind("rayservice")

    async def act():
        handle = await env.start(Rollout, target, patch=version("v2"), bake=300)
        await env.reached(handle, BAKING)
        await handle.cancel()
        await handle.result()

    return target, act


async def _canary_fails(env):
    target = await env.add_kind("rayservice")

    async def act():
        async with env.load(target):
            await env.do(Rollout, target, patch=version("broken"))

    return target, act


async def _in_steps(env):
    target = await steps.add_service(env, spare=1)
    return target, lambda: env.do(Rollout, target, patch=steps.version("v2"), max_surge=1)


def _abort_in_steps(step, **options):
    async def prepare(env):
        target = await steps.add_service(env, spare=0)
        handle = await env.start(Rollout, target, patch=steps.version("v2"), max_surge=0, **options)
        await env.reached(handle, step)

        async def act():
            await handle.cancel()
            await handle.result()

        return target, act

    return prepare


async def _timer(env):
    target = await env.add_kind("jobset")

    async def act():
        await env.do(Suspend, target, resume_after=2)
        await env.history(target, 2)

    return target, act


async def _evacuate(env):
    doomed, _ = await env.add_pool(2, 2)
    target = await env.add(nodes.moved_on_drain(env.samples.jobset()))
    await eventually(lambda: nodes.budgets(env))

    async def act():
        await env.client.run(Evacuate(nodes=[doomed]))
        await env.patch(target, {"metadata": {"labels": {names.GUARD: None}}})
        await eventually(lambda: env.none("PodDisruptionBudget"))

    return target, act


async def _abort_evacuation(env):
    first, second = await env.add_pool(2, 2)
    # The cancel must beat the commit point, and Temporal waits 10 s for a workflow task that a killed worker took.
    slow = env.samples.gpu_service(workers=1, LOAD_SECONDS="15")
    target = await nodes.add_split_service(env, first, second, lambda _: slow)

    async def act():
        handle = await env.client.start(Evacuate(nodes=[second]))
        await env.until(target, lambda s: len(s.pods) == 3)
        await handle.cancel()
        await handle.result()

    return target, act


async def _move_worker(env):
    first, second = await env.add_pool(2, 2)
    target = await nodes.add_split_service(env, first, second)
    return target, lambda: env.client.run(Evacuate(nodes=[second]))


async def _recover(env):
    target = await env.add_kind("rayjob", SAVE_SECONDS="3")

    async def act():
        handle = await env.start(Suspend, target)
        await env.reached(handle, "Give the job notice")
        await handle.workflow.terminate()
        await env.history(target)

    return target, act


async def _guard_job(env):
    job = guarded(env.samples.rayjob(workers=0))
    job["spec"] |= {"shutdownAfterJobFinishes": True, "submissionMode": "HTTPMode"}
    target = await env.add(job)
    await env.until(target, lambda s: names.GUARD in finalizers(s.parts[0]))

    async def act():
        await env.patch(target, {"spec": {"suspend": True}})
        await env.history(target)

    return target, act


async def _guard_service(env):
    target = await add_service(env)

    async def act():
        await change_behind_the_gate(env, target, "v2")
        await env.history(target)

    return target, act


async def _guard_rejects(env):
    target = await add_service(env)

    async def act():
        await change_behind_the_gate(env, target, "broken")
        await eventually(lambda: rejection(env))
        await env.history(target)
        await change_from_git(env, target, "v1")
        await env.until(target, lambda s: len(s.parts) == 1)

    return target, act


async def _fleet(env):
    target = await env.add_kind("jobset")
    return target, lambda: env.client.run(Fleet(operation="suspend", namespace=env.ns, all=True))


PATHS |= {
    "abort after the switch": _abort,
    "canary that fails": _canary_fails,
    "rollout in steps": _in_steps,
    "abort half-way through the steps": _abort_in_steps(steps.JUDGING, step_time=300),
    "abort after the steps": _abort_in_steps(BAKING, bake=300),
    "timer": _timer,
    "evacuate": _evacuate,
    "evacuate a worker": _move_worker,
    "abort an evacuation": _abort_evacuation,
    "recover": _recover,
    "guard rayjob": _guard_job,
    "guard rayservice": _guard_service,
    "guard rejects": _guard_rejects,
    "fleet": _fleet,
}


async def walk(env, path, before_acting=None):
    """Runs a path, and returns its end state with whatever differs from run to run taken out."""
    target, act = await PATHS[path](env)
    old = {uid(pod) for pod in await env.all("Pod")}
    if before_acting:
        await before_acting()
    with suppress(Failed):
        await act()
    await env.settled()
    s = await eventually(lambda: _at_rest(env, target))
    (*_, last), logs = await env.history(target), await env.kept_log(target)
    spec = re.sub(r'restartedAt": "[^"]+', "", json.dumps(s.target["spec"], sort_keys=True))
    return {
        "outcome": last.outcome,
        "unwatched": "they went while no worker was watching" in last.summary,
        "state": kind_of(target).state(s),
        "spec": spec.replace(env.ns, "NAMESPACE").replace(uid(s.target), "UID"),
        "marked": bool(annotation(s.target, names.SUSPENDED)),
        "pods": sorted((uid(p) in old, [c["image"] for c in pods.containers(p["spec"])]) for p in await env.all("Pod")),
        "clusters": len({label(pod, ray.CLUSTER) for pod in s.pods}),
        "counts": [ray.counts(cluster["spec"]) for cluster in s.all("RayCluster")],
        "cordons": [
            dig(node, "spec", "unschedulable") for node in await env.kube.list(Query("Node", labels=f"pool={env.ns}"))
        ],
        "owners": len(await env.all("RayCluster")),
        "saved": "saved step" in logs,
        "staged": len(await env.all("Secret", "changeover.io/single-use")),
    }


async def _at_rest(env, target):
    s = await env.look(target)
    moving = any(map(deleting, [*await env.all("Pod"), *await env.all("RayCluster")]))
    return s if kind_of(target).state(s) in ("running", "suspended") and not moving else None
