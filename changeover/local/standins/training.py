"""JobSet, Trainer 2.2 and Kueue."""

import copy

from changeover.kinds import is_suspended, pods, ray, runtime
from changeover.kinds import jobset as jobsets
from changeover.kinds import kueue as queues
from changeover.local.standins.world import World, conditions, stamp
from changeover.objects import Obj, age, condition, controller, deleting, dig, is_true, label, name, uid

_REPLICATED_JOB = "jobset.sigs.k8s.io/replicatedjob-name"


def _condition(kind: str, reason: str, status: bool = True) -> Obj:
    return {"type": kind, "status": str(status), "reason": reason, "lastTransitionTime": stamp()}


async def jobset(world: World, owner: Obj) -> None:
    """With no failure policy: the first Job that fails ends the JobSet, which then makes no more."""
    if deleting(owner):
        return
    jobs = world.owned(owner, "Job")
    owner = await _count_jobs(world, owner, jobs)
    wanted = [(job, index) for job in owner["spec"]["replicatedJobs"] for index in range(job.get("replicas", 1))]
    if is_true(owner, "Failed") or is_true(owner, "Completed"):
        await world.delete(*(job for job in jobs if not _ended(job)))
    elif any(is_true(job, "Failed") for job in jobs):
        await world.put(owner, "status", terminalState="Failed", conditions=[_condition("Failed", "FailedJobs")])
    elif sum(is_true(job, "Complete") for job in jobs) == len(wanted):
        completed = [_condition("Completed", "AllJobsCompleted")]
        await world.put(owner, "status", terminalState="Completed", conditions=completed)
    else:
        for replicated, index in wanted:
            await _job(world, owner, replicated, index)


def _ended(obj: Obj) -> bool:
    in_conditions = any(is_true(obj, kind) for kind in ("Complete", "Completed", "Failed"))
    return in_conditions or dig(obj, "status", "jobDeploymentStatus") in ("Complete", "Failed")


async def _count_jobs(world: World, owner: Obj, jobs: list[Obj]) -> Obj:
    counts = []
    for replicated in owner["spec"]["replicatedJobs"]:
        own = [job for job in jobs if label(job, _REPLICATED_JOB) == replicated["name"]]
        succeeded, failed = (sum(is_true(job, kind) for job in own) for kind in ("Complete", "Failed"))
        counts.append({"name": replicated["name"], "succeeded": succeeded, "failed": failed})
    return await world.put(owner, "status", replicatedJobsStatus=counts)


async def _job(world: World, owner: Obj, replicated: Obj, index: int) -> None:
    job_name = f"{name(owner)}-{replicated['name']}-{index}"
    spec = {"completionMode": "Indexed"} | copy.deepcopy(replicated["template"]["spec"])
    labels = dig(replicated, "template", "metadata", "labels", default={}) | {
        jobsets.NAME: name(owner),
        _REPLICATED_JOB: replicated["name"],
        "jobset.sigs.k8s.io/job-index": str(index),
    }
    spec["template"].setdefault("metadata", {}).setdefault("labels", {}).update(labels)
    job = world.get("Job", owner, job_name)
    if not job:
        await world.create(
            owner, "Job", job_name, {"metadata": {"labels": labels}, "spec": spec | {"suspend": is_suspended(owner)}}
        )
    elif controller(job)["uid"] == uid(owner) and is_suspended(job) != is_suspended(owner) and not _ended(job):
        template = copy.deepcopy(job["spec"]["template"])
        if not is_suspended(owner):
            job = await world.put(job, "status", startTime=None)
            template["spec"] |= {
                k: v for k, v in spec["template"]["spec"].items() if k in ("nodeSelector", "tolerations")
            }
        await world.put(job, "spec", suspend=is_suspended(owner), template=template)


async def trainjob_status(world: World, trainjob: Obj) -> float | None:
    """Copies the JobSet's end, and takes a failure back when the JobSet does. Only a missed deadline is final."""
    live, failed = world.get("JobSet", trainjob, name(trainjob)), condition(trainjob, "Failed")
    suspended = condition(trainjob, "Suspended")
    if is_suspended(trainjob) != is_true(trainjob, "Suspended"):
        suspended = _condition(
            "Suspended", "Suspended" if is_suspended(trainjob) else "Resumed", is_suspended(trainjob)
        )
    if failed.get("reason") != "DeadlineExceeded":
        failed = condition(live or {}, "Failed")
    completed = condition(live or {}, "Completed")
    left = None
    if (limit := trainjob["spec"].get("activeDeadlineSeconds")) and not (is_suspended(trainjob) or failed or completed):
        left = limit - age(suspended.get("lastTransitionTime", trainjob["metadata"]["creationTimestamp"]))
    overdue = left is not None and left <= 0
    failed = _condition("Failed", "DeadlineExceeded") if overdue else failed
    state = [c for c in (suspended, failed, completed and completed | {"type": "Complete"}) if c]
    await world.put(trainjob, "status", conditions=state or None)
    await world.delete(live if overdue else None)
    return None if overdue else left


async def trainer(world: World, trainjob: Obj) -> float | None:
    """Renders from the live runtime. The JobSet's webhook refuses the write if a container would change."""
    source = world.get("TrainingRuntime", trainjob, trainjob["spec"]["runtimeRef"]["name"])
    if deleting(trainjob) or condition(trainjob, "Failed").get("reason") == "DeadlineExceeded":
        return None
    if not source:
        return 0.1  # each kind has its own watch, so the runtime may only be late
    spec: Obj = runtime.expected(trainjob, source) | {"suspend": is_suspended(trainjob)}
    runtime.place(trainjob, spec)
    for job in spec["replicatedJobs"]:
        job["template"]["spec"] |= dict.fromkeys(("parallelism", "completions"), source["spec"]["mlPolicy"]["numNodes"])
    if not (live := world.get("JobSet", trainjob, name(trainjob))):
        await world.create(trainjob, "JobSet", name(trainjob), {"spec": spec})
    elif (is_suspended(trainjob) or is_suspended(live)) and _containers(spec) == _containers(live["spec"]):
        await world.put(live, "spec", **spec)
    return None


def _containers(spec: Obj) -> list[list[Obj]]:
    return [pods.containers(template["spec"]) for template in jobsets.templates(spec).values()]


async def kueue(world: World, job: Obj) -> float | None:
    """Admits by GPUs, frees the quota the moment that a Workload is deactivated, and undoes any flip of the flag."""
    if not label(job, queues.QUEUE) or controller(job) or deleting(job):
        return None
    workload = next(iter(world.owned(job, "Workload")), None)
    if workload and is_true(workload, "Finished"):
        return None
    if _ended(job):
        if workload:
            await world.put(workload, "status", conditions=conditions(Finished=True))
        return None
    if not workload:
        if not is_suspended(job):
            await world.put(job, "spec", suspend=True)
            return None
        if any(not is_suspended(part) for part in world.owned(job, "JobSet")):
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
