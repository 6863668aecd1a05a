"""Kueue: it admits by GPUs, frees the quota the moment that a Workload is deactivated, and owns `spec.suspend`."""

from changeover.local.standins import trainer
from changeover.local.standins.fields import group_name, group_size, job_ended, ray_groups, suspended
from changeover.local.standins.world import World, conditions
from changeover.objects import Obj, controller, deleting, dig, is_true, label, name, namespace, uid

_QUEUE = "kueue.x-k8s.io/queue-name"
_GPU = "nvidia.com/gpu"


async def reconcile(world: World, job: Obj) -> float | None:
    if not label(job, _QUEUE) or controller(job) or deleting(job):
        return None
    workload = next(iter(world.owned(job, "Workload")), None)
    if workload and is_true(workload, "Finished"):
        return None
    if job_ended(job):
        if workload:
            await world.put(workload, "status", conditions=conditions(Finished=True))
        return None
    if not workload:
        await _enqueue(world, job)
        return None
    active = workload["spec"]["active"]
    admitted = active and (is_true(workload, "Admitted") or _fits(world, workload))
    state = conditions(Admitted=admitted, Evicted=not active)
    state += [{"type": "QuotaReserved", "status": str(admitted), "message": "" if admitted else "insufficient quota"}]
    await world.put(workload, "status", conditions=state)
    await world.put(job, "spec", suspend=not admitted)
    return 0.3 if active and not admitted else None


async def _enqueue(world: World, job: Obj) -> None:
    """A job with no Workload is stopped first, and gets one only when it has stopped."""
    if not suspended(job):
        await world.put(job, "spec", suspend=True)
    elif all(map(suspended, world.owned(job, "JobSet"))) and (pod_sets := _pod_sets(world, job)):
        spec = {"queueName": label(job, _QUEUE), "podSets": pod_sets}
        body = {"metadata": {"labels": {"kueue.x-k8s.io/job-uid": uid(job)}}, "spec": spec}
        await world.create(job, "Workload", f"{job['kind'].lower()}-{name(job)}", body)


def _pod_sets(world: World, job: Obj) -> list[Obj]:
    if job["kind"] in ("RayJob", "RayCluster"):
        groups = ray_groups(job["spec"].get("rayClusterSpec", job["spec"]))
        return [{"name": group_name(g), "count": group_size(g), "template": g["template"]} for g in groups]
    jobset_spec = trainer.render(world, job) if job["kind"] == "TrainJob" else job["spec"]
    return [
        {
            "name": replicated["name"],
            "count": replicated["replicas"] * replicated["template"]["spec"].get("parallelism", 1),
            "template": replicated["template"]["spec"]["template"],
        }
        for replicated in dig(jobset_spec, "replicatedJobs", default=[])
    ]


def _gpus(workload: Obj) -> int:
    return sum(
        pod_set["count"] * int(dig(container, "resources", "limits", _GPU, default=0))
        for pod_set in workload["spec"]["podSets"]
        for container in pod_set["template"]["spec"]["containers"]
    )


def _fits(world: World, workload: Obj) -> bool:
    local = world.get("LocalQueue", workload, workload["spec"]["queueName"])
    queue = world.get("ClusterQueue", None, dig(local, "spec", "clusterQueue", default=""))
    resources = dig(queue, "spec", "resourceGroups", 0, "flavors", 0, "resources", default=[])
    quota = next((int(r["nominalQuota"]) for r in resources if r["name"] == _GPU), 0)
    near = (o for key, o in world.objects.items() if key[:2] == ("Workload", namespace(workload)))
    return _gpus(workload) + sum(_gpus(other) for other in near if is_true(other, "Admitted")) <= quota
