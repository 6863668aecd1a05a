"""RayJob. Its status is a state machine, and `Suspending` in it cannot be taken back."""

from changeover import names
from changeover.api.errors import Refused
from changeover.kinds import ray
from changeover.kinds.base import WATCH, Revivable, Right, Snapshot, State, spec_suspend
from changeover.objects import Obj, Patch, Query, deleting, dig, finalizers, name, namespace, uid, walk
from changeover.records import ObjectRef, Plan, Revival, Start, Stop, SuspendRecord

_STATES: dict[str, State] = {
    "Waiting": "running",
    "Suspending": "suspending",
    "Retrying": "suspending",
    "Suspended": "suspended",
    "Complete": "finished",
    "Failed": "failed",
    "ValidationFailed": "invalid",
}
_ENDS = {"SUCCEEDED": "Complete", "STOPPED": "Complete", "FAILED": "Failed"}


def _status(job: Obj, field: str = "jobDeploymentStatus") -> str:
    return str(dig(job, "status", field, default=""))


def _interactive(job: Obj) -> bool:
    return bool(job["spec"].get("submissionMode") == "InteractiveMode")


def _write_status(job: Obj, status: str) -> Patch:
    return Patch(job, {"status": {"jobDeploymentStatus": status, "reason": None, "message": None}}, status=True)


class RayJob(ray.ClusterOwner, Revivable):
    name, plural = "RayJob", "rayjobs"
    rights = (
        Right("ray.io", "rayjobs", (*WATCH, "patch"), "Set spec.suspend, and leave the annotation that resume reads."),
        Right("ray.io", "rayjobs/status", ("patch",), "Store the commit point without waiting for KubeRay."),
        Right("batch", "jobs", (*WATCH, "patch", "delete"), "Delete a RayJob's submitter behind a finalizer."),
    )

    def parts(self, target: Obj) -> list[Query]:
        cluster = _status(target, "rayClusterName")
        if not cluster:
            return []
        submits = target["spec"].get("submissionMode", "K8sJobMode") == "K8sJobMode"
        submitter = [Query("Job", namespace(target), name(target))] if submits else []
        return [Query("RayCluster", namespace(target), cluster), *submitter]

    def clusters(self, s: Snapshot) -> list[str]:
        return [] if s.target["spec"].get("clusterSelector") else [_status(s.target, "rayClusterName")]

    def state(self, s: Snapshot) -> State:
        if _status(s.target) == "Running" and _status(s.target, "jobStatus") not in ("", "PENDING"):
            return "running"
        return _STATES.get(_status(s.target), "starting")

    def _teardown(self, s: Snapshot) -> Stop:
        cluster = s.one("RayCluster")
        if s.target["spec"].get("clusterSelector"):
            raise Refused("it runs on a shared cluster (clusterSelector), which KubeRay cannot suspend")
        stop = Stop(
            run=_status(s.target, "rayClusterName"),
            holds=[ObjectRef.of(part) for part in s.parts],
            pods=self.pinned_selectors(s),
            cluster=ObjectRef.of(cluster) if cluster else None,
        )
        stop.job = None if _interactive(s.target) else _status(s.target, "jobId")
        stop.logs = bool(cluster) and _status(s.target) != "Initializing"
        return stop

    def stop(self, s: Snapshot, *, restart: bool, notice: bool) -> Stop:
        spec, cluster, stop = s.target["spec"], s.one("RayCluster"), self._teardown(s)
        if notice and stop.logs:
            ray.refuse_notice_under_redis(cluster)
            stop.notice = "jobs"
        # `Retrying` starts a new run with no change to the spec.
        if restart and stop.run and not (spec_suspend(s.target) or _interactive(s.target)):
            return stop
        stop.spec = {"suspend": True}
        # Kueue hands a Workload's quota on the moment that it is deactivated.
        stop.flag_last = bool(s.workload and cluster)
        stop.mark = SuspendRecord.on(s.target) or SuspendRecord(version=1)
        # Without this, KubeRay would put the job in ValidationFailed and leave its cluster running.
        if not spec.get("shutdownAfterJobFinishes"):
            strategy = spec.get("deletionStrategy") or {}
            if strategy.get("deletionRules") or "DeleteNone" in walk(strategy):
                raise Refused("KubeRay cannot suspend a job that has deletionRules or a DeleteNone policy")
            stop.spec["shutdownAfterJobFinishes"] = True
            stop.mark.restore["shutdownAfterJobFinishes"] = spec.get("shutdownAfterJobFinishes")
        return stop

    def stopping(self, s: Snapshot, stop: Stop) -> bool:
        run = _status(s.target, "rayClusterName")
        return not run or run != stop.run or self.state(s) not in ("starting", "running")

    def push_stop(self, s: Snapshot, stop: Stop) -> Patch | None:
        if not stop.spec:
            return _write_status(s.target, "Retrying")
        return _write_status(s.target, "Suspending") if spec_suspend(s.target) or stop.flag_last else None

    def check_start(self, s: Snapshot, mark: SuspendRecord | None) -> list[str]:
        if self.state(s) == "invalid":
            return ["it is in ValidationFailed, which KubeRay never leaves; its status will be put back"]
        if _interactive(s.target):
            return ["in InteractiveMode, submit the job again and set spec.jobId once the cluster is up"]
        return []

    def start_spec(self, s: Snapshot) -> Obj:
        # A stale jobId would send an interactive job straight to polling for a job that is gone.
        stale = _interactive(s.target) and not s.parts and s.target["spec"].get("jobId")
        return {"jobId": None} if stale else {}

    def push_start(self, s: Snapshot) -> Patch | None:
        if self.state(s) != "invalid":
            return None
        cluster = s.one("RayCluster")
        if _status(s.target, "endTime") and (end := _ENDS.get(_status(s.target, "jobStatus"))):
            return _write_status(s.target, end)
        if not cluster or deleting(cluster):
            return _write_status(s.target, "Retrying")
        return _write_status(s.target, "Running" if _status(s.target, "jobStatus") else "Initializing")

    def failure(self, s: Snapshot) -> str | None:
        return _status(s.target, "rayClusterName") if self.state(s) == "failed" else None

    def revive(self, s: Snapshot, *, queued: bool, adopt: bool) -> Plan:
        """KubeRay builds nothing for a job that says Failed, so the old cluster goes first."""
        stop, revival = self._teardown(s), Revival(failure=_status(s.target, "rayClusterName"))
        if queued and not s.target["spec"].get("shutdownAfterJobFinishes"):
            raise Refused("it must be suspended to wait for quota, which needs shutdownAfterJobFinishes")
        if queued:
            revival.spec["suspend"] = True
        if _interactive(s.target) and s.target["spec"].get("jobId"):
            revival.spec["jobId"] = None
        return Plan(start=Start(revive=revival), stop=stop if s.parts or s.pods else None)

    def clear_failure(self, s: Snapshot) -> Patch:
        patch = _write_status(s.target, "Suspending" if spec_suspend(s.target) else "Retrying")
        # KubeRay resets neither. `failed` is what counts against backoffLimit.
        patch.body["status"] |= {"endTime": None, "failed": 0}
        return patch

    def unattended(self, s: Snapshot) -> str | None:
        cluster = s.one("RayCluster")
        held = cluster and deleting(cluster) and names.GUARD in finalizers(cluster)
        return uid(cluster) if cluster and held and _status(s.target) == "Suspending" else None
