"""JobSet, Trainer 2.2 and Kueue."""

import copy

from changeover.kinds import jobset as jobsets
from changeover.kinds import kueue as queues
from changeover.kinds import pods, ray, runtime
from changeover.local.standins.world import World, conditions
from changeover.objects import Obj, controller, deleting, dig, flagged, is_true, label, name, uid


async def jobset(world: World, owner: Obj) -> None:
    for replicated in [] if deleting(owner) else owner["spec"]["replicatedJobs"]:
        job_name, spec = f"{name(owner)}-{replicated['name']}-0", copy.deepcopy(replicated["template"]["spec"])
        labels = {jobsets.NAME: name(owner), "jobset.sigs.k8s.io/replicatedjob-name": replicated["name"]}
        spec["template"].setdefault("metadata", {}).setdefault("labels", {}).update(labels)
        job = world.get("Job", owner, job_name)
        if not job:
            await world.create(
                owner, "Job", job_name, {"metadata": {"labels": labels}, "spec": spec | {"suspend": flagged(owner)}}
            )
        elif controller(job)["uid"] == uid(owner) and flagged(job) != flagged(owner):
            template = copy.deepcopy(job["spec"]["template"])
            if not flagged(owner):
                job = await world.put(job, "status", startTime=None)
                template["spec"] |= {
                    k: v for k, v in spec["template"]["spec"].items() if k in ("nodeSelector", "tolerations")
                }
            await world.put(job, "spec", suspend=flagged(owner), template=template)


async def trainer(world: World, trainjob: Obj) -> float | None:
    """Renders from the live runtime. The JobSet's webhook refuses the write if a container would change."""
    source = world.get("TrainingRuntime", trainjob, trainjob["spec"]["runtimeRef"]["name"])
    if deleting(trainjob):
        return None
    if not source:
        return 0.1  # each kind has its own watch, so the runtime may only be late
    spec: Obj = runtime.expected(trainjob, source) | {"suspend": flagged(trainjob)}
    runtime.place(trainjob, spec)
    for job in spec["replicatedJobs"]:
        job["template"]["spec"] |= dict.fromkeys(("parallelism", "completions"), source["spec"]["mlPolicy"]["numNodes"])
    if not (live := world.get("JobSet", trainjob, name(trainjob))):
        await world.create(trainjob, "JobSet", name(trainjob), {"spec": spec})
    elif (flagged(trainjob) or flagged(live)) and _containers(spec) == _containers(live["spec"]):
        await world.put(live, "spec", **spec)
    return None


def _containers(spec: Obj) -> list[list[Obj]]:
    return [pods.containers(template["spec"]) for template in jobsets.templates(spec).values()]


async def kueue(world: World, job: Obj) -> float | None:
    """Admits by GPUs, frees the quota the moment that a Workload is deactivated, and undoes any flip of the flag."""
    if not label(job, queues.QUEUE) or controller(job) or deleting(job):
        return None
    workload = next(iter(world.owned(job, "Workload")), None)
    if not workload:
        if any(not flagged(part) for part in world.owned(job, "JobSet")):
            return None
        cluster = job["spec"].get("rayClusterSpec", job["spec"])
        spec = {"gpus": ray.gpus(cluster) if "headGroupSpec" in cluster else 2, "queueName": label(job, queues.QUEUE)}
        body = {"metadata": {"labels": {"kueue.x-k8s.io/job-uid": uid(job)}}, "spec": spec}
        await world.create(job, "Workload", f"{job['kind'].lower()}-{name(job)}", body)
        return None
    wanted = queues.active(workload)
    admitted = wanted and (is_true(workload, "Admitted") or _fits(world, workload))
    state = conditions(Admitted=admitted, Evicted=not wanted)
    state += [{"type": "QuotaReserved", "status": str(admitted), "message": "" if admitted else "insufficient quota"}]
    await world.put(workload, "status", conditions=state)
    await world.put(job, "spec", suspend=not admitted)
    return 0.3 if wanted and not admitted else None


def _fits(world: World, workload: Obj) -> bool:
    local = world.get("LocalQueue", workload, workload["spec"]["queueName"])
    queue = world.get("ClusterQueue", None, dig(local, "spec", "clusterQueue", default=""))
    resources = dig(queue, "spec", "resourceGroups", 0, "flavors", 0, "resources", default=[])
    quota = next((int(r["nominalQuota"]) for r in resources if r["name"] == "nvidia.com/gpu"), 0)
    near = (o for key, o in world.objects.items() if key[:2] == ("Workload", workload["metadata"]["namespace"]))
    return bool(workload["spec"]["gpus"] + sum(o["spec"]["gpus"] for o in near if is_true(o, "Admitted")) <= quota)
