"""How the stand-ins read objects. Changeover has its own code for this, so a mistake in either shows in a test."""

from changeover.objects import Obj, deleting, dig, is_true

CLUSTER = "ray.io/cluster"
GROUP = "ray.io/group"
NODE_TYPE = "ray.io/node-type"
ORIGIN = "ray.io/originated-from-cr-name"


def suspended(obj: Obj) -> bool:
    return dig(obj, "spec", "suspend") is True


def managed_elsewhere(obj: Obj, operator: str) -> bool:
    return bool(dig(obj, "spec", "managedBy", default=operator) != operator)


def pod_ready(pod: Obj) -> bool:
    return dig(pod, "status", "phase") == "Running" and is_true(pod, "Ready") and not deleting(pod)


def pod_ended(pod: Obj) -> bool:
    return dig(pod, "status", "phase") in ("Succeeded", "Failed")


def job_ended(job: Obj) -> bool:
    """Of a Job, JobSet, TrainJob or RayJob."""
    in_conditions = any(is_true(job, kind) for kind in ("Complete", "Completed", "Failed"))
    return in_conditions or dig(job, "status", "jobDeploymentStatus") in ("Complete", "Failed")


def ray_groups(cluster_spec: Obj) -> list[Obj]:
    return [cluster_spec["headGroupSpec"], *cluster_spec.get("workerGroupSpecs", [])]


def group_name(group: Obj) -> str:
    return str(group.get("groupName", "headgroup"))


def group_size(group: Obj) -> int:
    """The pods that KubeRay wants in a group."""
    if "groupName" not in group:
        return 1
    replicas = min(max(group["replicas"], group["minReplicas"]), group["maxReplicas"])
    return 0 if group.get("suspend") else int(replicas * group["numOfHosts"])
