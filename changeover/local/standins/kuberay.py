"""KubeRay's RayCluster and RayJob controllers. Neither looks at pods when it deletes a cluster."""

import copy
import secrets

from changeover.kinds import is_suspended, pods, ray
from changeover.local.standins.features import why_invalid
from changeover.local.standins.ray import TOKEN, Network
from changeover.local.standins.world import World, conditions, stamp
from changeover.objects import Obj, age, deleting, dig, is_true, label, name, namespace, walk


def origin(owner: Obj) -> dict[str, str]:
    return {ray.ORIGIN: name(owner), "ray.io/originated-from-crd": owner["kind"]}


def new_name(owner: Obj) -> str:
    return f"{name(owner)}-{secrets.token_hex(3)[:5]}"


async def make_cluster(world: World, owner: Obj, cluster: str, spec: Obj, **annotations: str) -> None:
    labels = dig(owner, "metadata", "labels", default={}) | origin(owner)
    metadata = {"labels": labels, "annotations": {ray.VERSION: "v1.7.0", **annotations}}
    await world.create(owner, "RayCluster", cluster, {"metadata": metadata, "spec": spec})


async def raycluster(world: World, cluster: Obj) -> None:
    if deleting(cluster):
        return
    if why := why_invalid(cluster["spec"]):  # no pod is made or deleted, and the status stays as it was
        message = f"The RayCluster spec is invalid {namespace(cluster)}/{name(cluster)}: {why}"
        await world.warn(cluster, "InvalidRayClusterSpec", message)
        return
    own, groups = world.owned(cluster, "Pod"), ray.groups(cluster["spec"])
    if is_suspended(cluster) or is_true(cluster, "RayClusterSuspending"):
        state = conditions(RayClusterSuspending=bool(own), RayClusterSuspended=not own)
        await world.put(cluster, "status", conditions=state)
        await world.delete(*own)
        return
    groups = {group: spec for group, spec in groups.items() if not spec.get("suspend")}
    await world.delete(*(pod for pod in own if label(pod, "ray.io/group") in _suspended_groups(cluster)))
    token = dig(cluster, "spec", "authOptions", "mode") == "token"
    if token:
        await world.create(cluster, "Secret", name(cluster), {"stringData": {"auth_token": TOKEN}})
    for group, spec in groups.items():
        pod = _pod(cluster, group, spec, token)
        for index in range(spec.get("replicas", 1)):
            await world.create(cluster, "Pod", f"{name(cluster)}-{group}-{index}", pod)
    await world.delete(*filter(pods.ended, own))
    workers = sum(spec.get("replicas", 1) for spec in groups.values()) - 1
    ready = sum(map(pods.ready, own)) > workers
    await world.put(
        cluster, "status", desiredWorkerReplicas=workers, conditions=conditions(RayClusterProvisioned=ready)
    )


def _suspended_groups(cluster: Obj) -> list[str]:
    return [group["groupName"] for group in cluster["spec"].get("workerGroupSpecs", []) if group.get("suspend")]


def _pod(cluster: Obj, group: str, spec: Obj, token: bool) -> Obj:
    pod: Obj = copy.deepcopy(spec["template"])
    role = "head" if group == "headgroup" else "worker"
    labels = {ray.CLUSTER: name(cluster), "ray.io/group": group, "ray.io/node-type": role, "ray.io/serve": "true"}
    labels[ray.ORIGIN] = label(cluster, ray.ORIGIN)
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

        if deleting(job):
            return None
        if why := why_invalid(spec.get("rayClusterSpec", {})):
            await become("ValidationFailed", message=why)
        elif is_suspended(job) and (not spec.get("shutdownAfterJobFinishes") or "DeleteNone" in walk(spec)):
            await become("ValidationFailed", message="shutdownAfterJobFinishes must be true to suspend")
        elif not state:
            job_id = spec.get("jobId") or (None if spec.get("submissionMode") == "InteractiveMode" else new_name(job))
            await become("Initializing", rayClusterName=new_name(job), jobId=job_id)
        elif state in ("Initializing", "Running") and is_suspended(job):
            await become("Suspending")
        elif state in ("Suspending", "Retrying"):
            submitter = world.get("Job", job, name(job))
            await world.delete(cluster, submitter)
            if not (cluster or submitter):
                after = "Suspended" if state == "Suspending" else None
                await become(after, rayClusterName=None, jobId=None, jobStatus=None)
        elif state == "Suspended" and not is_suspended(job):
            await become(None)
        elif state in ("Initializing", "Running", "Waiting"):
            return await self._run(world, job, cluster)
        elif state in ("Complete", "Failed") and spec.get("shutdownAfterJobFinishes"):
            if (left := spec.get("ttlSecondsAfterFinished", 0) - age(job["status"]["endTime"])) > 0:
                return float(left)
            await world.delete(cluster)
        return None

    async def _run(self, world: World, job: Obj, cluster: Obj | None) -> float | None:
        status, mode = job["status"], job["spec"].get("submissionMode", "K8sJobMode")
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
            if status["jobId"] not in running.jobs and not any(map(pods.ready, submitters)):
                return None
        running.submit(status["jobId"], job["spec"]["entrypoint"])
        result = running.describe(status["jobId"])["status"]
        state = {"RUNNING": "Running", "FAILED": "Failed"}.get(result, "Complete")
        end = (
            {} if state == "Running" else {"endTime": stamp(), "failed": status.get("failed", 0) + (state == "Failed")}
        )
        await world.put(job, "status", jobDeploymentStatus=state, jobStatus=result, **end)
        return 1
