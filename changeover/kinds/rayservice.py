"""RayService. Suspending it deletes its Services, after which its requests can be drained."""

from changeover import names
from changeover.api.errors import Refused
from changeover.kinds import kueue, ray
from changeover.kinds.base import WATCH, Right, Snapshot, State, spec_suspend
from changeover.objects import Obj, Query, dig, is_true, name, namespace, uid
from changeover.records import ObjectRef, Stop, SuspendRecord

_ADDRESSES = "KubeRay deletes the Services on suspend, so their addresses may change on resume"


def active(service: Obj) -> str:
    return str(dig(service, "status", "activeServiceStatus", "rayClusterName", default=""))


def pending(service: Obj) -> str:
    return str(dig(service, "status", "pendingServiceStatus", "rayClusterName", default=""))


def observed(service: Obj) -> bool:
    """Whether KubeRay has seen the current spec."""
    return bool(dig(service, "status", "observedGeneration") == service["metadata"]["generation"])


def refuse_kueue(s: Snapshot) -> None:
    if kueue.manages(s):
        raise Refused("Kueue manages this RayService, and would suspend the serving cluster on any change")


class RayService(ray.ClusterOwner):
    name, plural = "RayService", "rayservices"
    rights = (
        Right("ray.io", "rayservices", (*WATCH, "patch"), "Suspend a RayService, or change its spec."),
        Right("ray.io", "rayservices/status", ("patch",), "Name the cluster to go back to."),
    )

    def parts(self, target: Obj) -> list[Query]:
        # A rollout takes the origin label off the cluster that it detaches.
        selectors = (f"{ray.ORIGIN}={name(target)}", f"{names.HOLD}={uid(target)},!{ray.ORIGIN}")
        return [Query("RayCluster", namespace(target), labels=labels) for labels in selectors]

    def clusters(self, s: Snapshot) -> list[str]:
        return [name(cluster) for cluster in s.parts]

    def state(self, s: Snapshot) -> State:
        if is_true(s.target, "Suspending"):
            return "suspending"
        if is_true(s.target, "Suspended"):
            return "suspended"
        return "running" if is_true(s.target, "Ready") and active(s.target) else "starting"

    def stop(self, s: Snapshot, *, restart: bool, notice: bool) -> Stop:
        refuse_kueue(s)
        serving = next((c for c in s.parts if name(c) == active(s.target)), None)
        for cluster in s.parts:
            ray.require_kuberay(cluster, (1, 7), "suspending a RayService")
        if notice:
            ray.refuse_notice_under_redis(serving)
        return Stop(
            run=",".join(sorted(map(uid, s.parts))),
            holds=[ObjectRef.of(cluster) for cluster in s.parts],
            pods=self.pinned_selectors(s),
            spec={"suspend": True},
            mark=SuspendRecord(version=1),
            cluster=ObjectRef.of(serving) if serving else None,
            notice="requests" if notice and serving else None,
        )

    def stopping(self, s: Snapshot, stop: Stop) -> bool:
        return self.state(s) in ("suspending", "suspended")

    def check_stop(self, s: Snapshot) -> list[str]:
        return [_ADDRESSES]

    def check_start(self, s: Snapshot, mark: SuspendRecord | None) -> list[str]:
        refuse_kueue(s)
        return [_ADDRESSES] if spec_suspend(s.target) else []

    def unattended(self, s: Snapshot) -> str | None:
        return pending(s.target) if active(s.target) and pending(s.target) and not spec_suspend(s.target) else None
