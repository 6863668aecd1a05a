"""JobSet's controller."""

import copy

from changeover.local.standins.fields import job_ended, managed_elsewhere, suspended
from changeover.local.standins.world import World, new_condition
from changeover.objects import Obj, controller, deleting, dig, is_true, label, name, uid

_REPLICATED_JOB = "jobset.sigs.k8s.io/replicatedjob-name"


async def reconcile(world: World, owner: Obj) -> None:
    """With no failure policy: the first Job that fails ends the JobSet, which then makes no more."""
    if deleting(owner) or managed_elsewhere(owner, "jobset.sigs.k8s.io/jobset-controller"):
        return
    jobs = world.owned(owner, "Job")
    owner = await _count_jobs(world, owner, jobs)
    wanted = [(job, index) for job in owner["spec"]["replicatedJobs"] for index in range(job["replicas"])]
    if is_true(owner, "Failed") or is_true(owner, "Completed"):
        await world.delete(*(job for job in jobs if not job_ended(job)))
    elif any(is_true(job, "Failed") for job in jobs):
        await world.put(owner, "status", terminalState="Failed", conditions=[new_condition("Failed", "FailedJobs")])
    elif sum(is_true(job, "Complete") for job in jobs) == len(wanted):
        completed = [new_condition("Completed", "AllJobsCompleted")]
        await world.put(owner, "status", terminalState="Completed", conditions=completed)
    else:
        for replicated, index in wanted:
            await _job(world, owner, replicated, index)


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
        "jobset.sigs.k8s.io/jobset-name": name(owner),
        _REPLICATED_JOB: replicated["name"],
        "jobset.sigs.k8s.io/job-index": str(index),
    }
    spec["template"].setdefault("metadata", {}).setdefault("labels", {}).update(labels)
    job = world.get("Job", owner, job_name)
    if not job:
        await world.create(
            owner, "Job", job_name, {"metadata": {"labels": labels}, "spec": spec | {"suspend": suspended(owner)}}
        )
    elif controller(job)["uid"] == uid(owner) and suspended(job) != suspended(owner) and not job_ended(job):
        template = copy.deepcopy(job["spec"]["template"])
        if not suspended(owner):
            job = await world.put(job, "status", startTime=None)
            template["spec"] |= {
                k: v for k, v in spec["template"]["spec"].items() if k in ("nodeSelector", "tolerations")
            }
        await world.put(job, "spec", suspend=suspended(owner), template=template)
