"""KubeRay's RayCluster and RayJob controllers. Neither looks at pods when it deletes a cluster."""

import copy
import itertools
import secrets

from changeover.local.standins.features import why_invalid
from changeover.local.standins.fields import (
    CLUSTER,
    GROUP,
    NODE_TYPE,
    ORIGIN,
    group_name,
    group_size,
    managed_elsewhere,
    pod_ended,
    pod_ready,
    ray_groups,
    suspended,
)
from changeover.local.standins.ray import TOKEN, Network
from changeover.local.standins.world import World, conditions, stamp
from changeover.objects import Obj, age, deleting, dig, is_true, label, name, namespace, now, walk

OPERATOR = "ray.io/kuberay-operator"


def origin(owner: Obj) -> dict[str, str]:
    return {ORIGIN: name(owner), "ray.io/originated-from-crd": owner["kind"]}


def new_name(owner: Obj) -> str:
    return f"{name(owner)}-{secrets.token_hex(3)[:5]}"


async def make_cluster(world: World, owner: Obj, cluster: str, spec: Obj, **annotations: str) -> None:
    labels = dig(owner, "metadata", "labels", default={}) | origin(owner)
    metadata = {"labels": labels, "annotations": {"ray.io/kuberay-version": "v1.7.0", **annotations}}
    await world.create(owner, "RayCluster", cluster, {"metadata": metadata, "spec": spec})


async def raycluster(world: World, cluster: Obj) -> None:
    if deleting(cluster) or managed_elsewhere(cluster, OPERATOR):
        return
    if why := why_invalid(cluster["spec"]):  # no pod is made or deleted, and the status stays as it was
        message = f"The RayCluster spec is invalid {namespace(cluster)}/{name(cluster)}: {why}"
        await world.warn(cluster, "InvalidRayClusterSpec", message)
        return
    own, groups = world.owned(cluster, "Pod"), ray_groups(cluster["spec"])
    if suspended(cluster) or is_true(cluster, "RayClusterSuspending"):
        state = conditions(RayClusterSuspending=bool(own), RayClusterSuspended=not own)
        await world.put(cluster, "status", conditions=state)
        await world.delete(*own)
        return
    idle = [group_name(group) for group in groups if group.get("suspend")]
    await world.delete(*(pod for pod in own if label(pod, GROUP) in idle))
    token = dig(cluster, "spec", "authOptions", "mode") == "token"
    if token:
        await world.create(cluster, "Secret", name(cluster), {"stringData": {"auth_token": TOKEN}})
    for group in groups:
        await _scale(world, cluster, group, _pod(cluster, group, token))
    await world.delete(*filter(pod_ended, own))
    workers = sum(map(group_size, groups)) - 1
    ready = sum(map(pod_ready, own)) > workers
    await world.put(
        cluster, "status", desiredWorkerReplicas=workers, conditions=conditions(RayClusterProvisioned=ready)
    )


async def _scale(world: World, cluster: Obj, group: Obj, pod: Obj) -> None:
    """A pod that is terminating still counts, unless workersToDelete names it. A surplus is deleted at random."""
    listed = [each for each in world.owned(cluster, "Pod") if label(each, GROUP) == group_name(group)]
    named = dig(group, "scaleStrategy", "workersToDelete", default=[])
    counted, taken = [each for each in listed if name(each) not in named], {*named, *map(name, listed)}
    await world.delete(*(each for each in listed if name(each) in named), *counted[::-1][group_size(group) :])
    candidates = (f"{name(cluster)}-{group_name(group)}-{index}" for index in itertools.count())
    free = (candidate for candidate in candidates if candidate not in taken)
    for pod_name in itertools.islice(free, max(0, group_size(group) - len(counted))):
        await world.create(cluster, "Pod", pod_name, pod)


def _pod(cluster: Obj, group: Obj, token: bool) -> Obj:
    pod: Obj = copy.deepcopy(group["template"])
    role = "worker" if "groupName" in group else "head"
    labels = {CLUSTER: name(cluster), GROUP: group_name(group), NODE_TYPE: role, "ray.io/serve": "true"}
    labels[ORIGIN] = label(cluster, ORIGIN)
    pod.setdefault("metadata", {}).setdefault("labels", {}).update(labels)
    if token:
        source = {"secretKeyRef": {"name": name(cluster), "key": "auth_token"}}
        env = [{"name": "RAY_AUTH_MODE", "value": "token"}, {"name": "RAY_AUTH_TOKEN", "valueFrom": source}]
        pod["spec"]["containers"][0].setdefault("env", []).extend(env)
    return pod


class RayJobs:
    def __init__(self, network: Network) -> None:
        self.network = network

    async def reconcile(self, world: World, job: Obj) -> float | None:
        spec, state = job["spec"], dig(job, "status", "jobDeploymentStatus", default="")
        cluster = world.get("RayCluster", job, dig(job, "status", "rayClusterName", default=""))

        async def become(state: str | None, **fields: object) -> None:
            await world.put(job, "status", jobDeploymentStatus=state, **fields)

        if deleting(job) or managed_elsewhere(job, OPERATOR):
            return None
        if why := why_invalid(spec.get("rayClusterSpec", {})):
            await become("ValidationFailed", message=why)
        elif suspended(job) and (not spec.get("shutdownAfterJobFinishes") or "DeleteNone" in walk(spec)):
            await become("ValidationFailed", message="shutdownAfterJobFinishes must be true to suspend")
        elif not state:
            job_id = spec.get("jobId") or (None if spec.get("submissionMode") == "InteractiveMode" else new_name(job))
            await become("Initializing", rayClusterName=new_name(job), jobId=job_id)
        elif state in ("Initializing", "Running") and suspended(job):
            await become("Suspending")
        elif state in ("Suspending", "Retrying"):
            submitter = world.get("Job", job, name(job))
            await world.delete(cluster, submitter)
            if not (cluster or submitter):
                after = "Suspended" if state == "Suspending" else None
                await become(after, rayClusterName=None, jobId=None, jobStatus=None)
        elif state == "Suspended" and not suspended(job):
            await become(None)
        elif state in ("Initializing", "Running", "Waiting"):
            return await self._run(world, job, cluster)
        elif state in ("Complete", "Failed") and spec.get("shutdownAfterJobFinishes"):
            if (left := spec["ttlSecondsAfterFinished"] - age(job["status"]["endTime"], now())) > 0:
                return float(left)
            await world.delete(cluster)
        return None

    async def _run(self, world: World, job: Obj, cluster: Obj | None) -> float | None:
        status, mode = job["status"], job["spec"]["submissionMode"]
        await make_cluster(world, job, status["rayClusterName"], job["spec"]["rayClusterSpec"])
        running = self.network.cluster(cluster)
        if not (cluster and running and is_true(cluster, "RayClusterProvisioned")):
            return None
        if mode == "InteractiveMode":
            await world.put(job, "status", jobDeploymentStatus="Waiting")
            return None
        if mode == "K8sJobMode":
            pod = {"containers": [{"name": "submitter", "image": "ray"}], "restartPolicy": "Never"}
            await world.create(job, "Job", name(job), {"spec": {"template": {"spec": pod}}})
            submitters = [pod for owner in world.owned(job, "Job") for pod in world.owned(owner, "Pod")]
            if status["jobId"] not in running.jobs and not any(map(pod_ready, submitters)):
                return None
        running.submit(status["jobId"], job["spec"]["entrypoint"])
        result = running.describe(status["jobId"])["status"]
        state = {"RUNNING": "Running", "FAILED": "Failed"}.get(result, "Complete")
        end = (
            {} if state == "Running" else {"endTime": stamp(), "failed": status.get("failed", 0) + (state == "Failed")}
        )
        await world.put(job, "status", jobDeploymentStatus=state, jobStatus=result, **end)
        return 1
