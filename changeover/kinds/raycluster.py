"""RayCluster. KubeRay deletes its pods the moment that it sees spec.suspend, so that is set last."""

from changeover.kinds import pods, ray
from changeover.kinds.base import WATCH, Right, Snapshot, State, spec_suspend
from changeover.objects import Obj, Query, dig, is_true, name, uid
from changeover.records import ObjectRef, Stop, SuspendRecord


class RayCluster(ray.RayKind):
    name, plural = "RayCluster", "rayclusters"
    rights = (
        Right(
            "ray.io", "rayclusters", (*WATCH, "patch", "delete"), "Suspend a cluster, or delete it behind a finalizer."
        ),
        Right(
            "",
            "serviceaccounts/token",
            ("create",),
            "Sign in to a RayCluster with enableK8sTokenAuth, as its head pod's own account.",
        ),
    )

    def parts(self, target: Obj) -> list[Query]:
        return []

    def selectors(self, s: Snapshot) -> list[str]:
        return [ray.pod_selector(s.target)]

    def state(self, s: Snapshot) -> State:
        if spec_suspend(s.target) or is_true(s.target, "RayClusterSuspending"):
            return "suspended" if is_true(s.target, "RayClusterSuspended") else "suspending"
        if is_true(s.target, "RayClusterSuspended"):
            return "suspended"
        wanted = 1 + dig(s.target, "status", "desiredWorkerReplicas", default=0)
        return "running" if sum(map(pods.ready, s.pods)) >= wanted else "starting"

    def stop(self, s: Snapshot, *, restart: bool, notice: bool) -> Stop:
        return Stop(
            run=uid(s.target),
            pods=self.selectors(s),
            spec={"suspend": True},
            mark=SuspendRecord(version=1),
            flag_last=True,
            logs=True,
            cluster=ObjectRef.of(s.target),
            notice="jobs" if notice and ray.head(s.pods, name(s.target)) else None,
        )

    def check_stop(self, s: Snapshot) -> list[str]:
        return ["resume brings back the cluster, and will not start its Ray jobs again"]

    def unsuspend_spec(self, s: Snapshot) -> Obj:
        """One whose spec.suspend was merely removed stays suspended."""
        return {"suspend": False} if s.target["spec"].get("suspend", self.state(s) == "suspended") else {}

    def stopping(self, s: Snapshot, stop: Stop) -> bool:
        return spec_suspend(s.target)
