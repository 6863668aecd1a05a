"""RayCluster. KubeRay deletes its pods the moment that it sees spec.suspend, so that is set last."""

from changeover.kinds import pods, ray
from changeover.kinds.base import Kind, Snapshot, State
from changeover.objects import Obj, Query, dig, flagged, is_true, name, uid
from changeover.records import ObjectRef, Stop, SuspendRecord


class RayCluster(Kind):
    name = "RayCluster"
    operator = "KubeRay"
    runs_ray = True

    def parts(self, target: Obj) -> list[Query]:
        return []

    def selectors(self, s: Snapshot) -> list[str]:
        return [ray.pod_selector(s.target)]

    def state(self, s: Snapshot) -> State:
        if flagged(s.target) or is_true(s.target, "RayClusterSuspending"):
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

    def stopping(self, s: Snapshot, stop: Stop) -> bool:
        return flagged(s.target)
