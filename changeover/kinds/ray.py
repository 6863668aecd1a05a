"""What the three Ray kinds share: the RayCluster and its pods."""

import math
import re
from abc import abstractmethod
from collections.abc import Iterable

from changeover.api.errors import Refused
from changeover.kinds import pods
from changeover.kinds.base import Kind, Snapshot
from changeover.objects import Obj, annotation, deleting, dig, label, name, uid

CLUSTER = "ray.io/cluster"
ORIGIN = "ray.io/originated-from-cr-name"
SERVE = "ray.io/serve"
GROUP = "ray.io/group"
COUNTS = ("replicas", "minReplicas", "maxReplicas", "scaleStrategy")
VERSION = "ray.io/kuberay-version"


def selector(clusters: Iterable[str]) -> str:
    # Redis clean-up pods carry the cluster's label too, and wait for the others to go.
    return f"{CLUSTER} in ({','.join(sorted(clusters))}),ray.io/node-type in (head,worker)"


def pod_selector(owner: Obj) -> str:
    """The pods of a RayCluster, or of a submitter Job."""
    is_job = owner["kind"] == "Job"
    return f"batch.kubernetes.io/controller-uid={uid(owner)}" if is_job else selector([name(owner)])


def is_head(pod: Obj) -> bool:
    return label(pod, "ray.io/node-type") == "head"


def head(listed: list[Obj], cluster: str) -> Obj | None:
    heads = (p for p in listed if label(p, CLUSTER) == cluster and is_head(p))
    return next((pod for pod in heads if not deleting(pod)), None)


def container(pod: Obj) -> Obj:
    """The one that runs Ray. KubeRay takes the first, but a webhook may then put a sidecar before it."""
    listed: list[Obj] = pod["spec"]["containers"]
    return next(
        (c for c in listed if any(e["name"] == "KUBERAY_GEN_RAY_START_CMD" for e in c.get("env", []))), listed[0]
    )


def port(pod: Obj, port_name: str, default: int) -> int:
    ports = container(pod).get("ports", [])
    return next((p["containerPort"] for p in ports if p.get("name") == port_name), default)


def groups(spec: Obj) -> dict[str, Obj]:
    """The head and worker groups of a cluster's spec, by their pods' ray.io/group label."""
    return {"headgroup": spec["headGroupSpec"]} | worker_groups(spec)


def worker_groups(spec: Obj) -> dict[str, Obj]:
    return {group["groupName"]: group for group in spec.get("workerGroupSpecs") or []}


def group_size(group: Obj) -> int:
    """The replicas that KubeRay wants in a worker group."""
    replicas = max(min(group.get("replicas", 0), group.get("maxReplicas", math.inf)), group.get("minReplicas", 0))
    return 0 if group.get("suspend") else int(replicas)


def with_counts(spec: Obj, counts: dict[str, Obj]) -> Obj:
    """A cluster's spec, with these fields set in these worker groups. None removes a field."""
    groups = [group | counts.get(name, {}) for name, group in worker_groups(spec).items()]
    return spec | {"workerGroupSpecs": [{k: v for k, v in group.items() if v is not None} for group in groups]}


def counts(spec: Obj) -> dict[str, Obj]:
    """The fields that set each worker group's size, which KubeRay leaves out when it compares specs."""
    return {name: {field: group.get(field) for field in COUNTS} for name, group in worker_groups(spec).items()}


def gpus(spec: Obj) -> int:
    def size(group: Obj) -> int:
        return int(max(group.get("replicas", 1), group.get("minReplicas", 0)) * group.get("numOfHosts", 1))

    return sum(size(g) * pods.gpus(g["template"]["spec"]) for g in groups(spec).values() if not g.get("suspend"))


def uses_redis(cluster: Obj) -> bool:
    options = dig(cluster, "spec", "gcsFaultToleranceOptions", "redisAddress")
    return bool(options) or annotation(cluster, "ray.io/ft-enabled").lower() == "true"


def kuberay_at_least(cluster: Obj, least: tuple[int, ...]) -> bool:
    """A version that is not a number, such as "nightly", counts as new."""
    found = re.match(r"v?(\d+)\.(\d+)\.(\d+)", annotation(cluster, VERSION))
    return not found or tuple(map(int, found.groups())) >= least


def require_kuberay(cluster: Obj, least: tuple[int, int], feature: str) -> None:
    if not kuberay_at_least(cluster, least):
        version = annotation(cluster, VERSION)
        raise Refused(f"{feature} needs KubeRay {least[0]}.{least[1]} or later, and this is {version}")


def refuse_notice_under_redis(cluster: Obj | None) -> None:
    if cluster and uses_redis(cluster):
        raise Refused(
            "with Redis fault tolerance KubeRay deletes the pods at once, so the work can be given no time; "
            "use --no-checkpoint, with a preStop hook if it must save"
        )


class RayKind(Kind):
    api_version = "ray.io/v1"
    operator, managed_by = "KubeRay", "ray.io/kuberay-operator"
    runs_ray = True
    pod_label = CLUSTER


class ClusterOwner(RayKind):
    """A kind that makes RayClusters, and forgets their names once they are deleted."""

    can_be_guarded = True
    erases_false_suspend = True

    @abstractmethod
    def clusters(self, s: Snapshot) -> list[str]: ...

    def selectors(self, s: Snapshot) -> list[str]:
        if self._forgotten(s):
            return [f"{CLUSTER},ray.io/node-type in (head,worker)"]
        return self.pinned_selectors(s)

    def claims(self, s: Snapshot, pod: Obj) -> bool:
        if not self._forgotten(s):
            return True
        pattern = rf"{re.escape(name(s.target))}(-raycluster)?-[a-z0-9]{{5}}"
        return deleting(pod) and bool(re.fullmatch(pattern, label(pod, CLUSTER)))

    def pinned_selectors(self, s: Snapshot) -> list[str]:
        """Selectors that will never match a later run's pods."""
        named = {*self.clusters(s), *(label(pod, CLUSTER) for pod in s.pods)} - {""}
        return ([selector(named)] if named else []) + [pod_selector(job) for job in s.all("Job")]

    def _forgotten(self, s: Snapshot) -> bool:
        """After someone else's suspend, pods go on terminating under a name that the status has lost."""
        return not s.parts and self.state(s) == "suspended" and not self.suspended_by_us(s.target)
