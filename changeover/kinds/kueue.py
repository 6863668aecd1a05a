"""Kueue undoes any flip of `spec.suspend` on what it manages. The switch is its Workload's `spec.active`."""

from changeover.api.errors import Refused
from changeover.kinds.base import Snapshot, spec_suspend
from changeover.objects import Obj, Query, condition, deleting, dig, is_true, label, managers, name, namespace, uid

QUEUE = "kueue.x-k8s.io/queue-name"
JOB_UID = "kueue.x-k8s.io/job-uid"
_PREBUILT = "kueue.x-k8s.io/prebuilt-workload-name"


class NoWorkloadYet(Refused):
    """Kueue may be about to make one: for a new job, or in place of that of a job which has drifted."""


def query(target: Obj) -> Query:
    if prebuilt := label(target, _PREBUILT) or dig(target, "metadata", "annotations", _PREBUILT):
        return Query("Workload", namespace(target), prebuilt)
    return Query("Workload", namespace(target), labels=f"{JOB_UID}={uid(target)}")


def _live(workloads: list[Obj]) -> list[Obj]:
    return [w for w in workloads if not deleting(w) and not is_true(w, "Finished")]


def current(workloads: list[Obj]) -> Obj | None:
    """Kueue replaces Workloads, so the answer holds only for the moment."""
    return max(_live(workloads), key=lambda w: w["metadata"]["creationTimestamp"], default=None)


def manages(s: Snapshot) -> bool:
    return bool(s.workload or label(s.target, QUEUE))


def between(s: Snapshot) -> bool:
    """Kueue deletes the Workload of a job that has drifted, and makes another only once the job has stopped."""
    return manages(s) and not s.workload


def active(workload: Obj) -> bool:
    return bool(dig(workload, "spec", "active", default=True))


def admitted(s: Snapshot) -> bool:
    """Whether the target may run: Kueue has admitted it, or has no say."""
    if not s.workload:
        return not manages(s)
    return active(s.workload) and is_true(s.workload, "Admitted") and not is_true(s.workload, "Evicted")


def why_waiting(s: Snapshot) -> str:
    reason = condition(s.workload, "QuotaReserved").get("message", "") if s.workload else ""
    return f"waiting for quota in queue {label(s.target, QUEUE)}" + (f": {reason}" if reason else "")


def check(s: Snapshot, *, failed: bool = False) -> None:
    remote = dig(s.target, "spec", "managedBy") == "kueue.x-k8s.io/multikueue"
    if remote or label(s.target, "kueue.x-k8s.io/multikueue-origin"):
        raise Refused("MultiKueue runs it across clusters, where its pods and images cannot be vouched for")
    if len(live := _live(s.workloads)) > 1:
        raise Refused(
            f"it is an elastic job that is being resized, with the Workloads {', '.join(sorted(map(name, live)))}; "
            "ask again once Kueue has admitted the new size, or scale it back"
        )
    if between(s) and not failed and not (spec_suspend(s.target) and s.pods):
        raise NoWorkloadYet(f"it is labelled for Kueue and has no Workload yet; try again, or remove {QUEUE}")


def check_start(s: Snapshot) -> None:
    reason = condition(s.workload, "Evicted").get("reason", "") if s.workload else ""
    if s.workload and not active(s.workload) and reason.startswith("Deactivated") and reason != "Deactivated":
        raise Refused(
            f"Kueue deactivated it itself ({reason}); to overrule that, set spec.active on workload/{name(s.workload)}"
        )


def must_requeue(s: Snapshot) -> bool:
    """Whether a job that has failed needs quota to run again. Refuses if Kueue would not queue it."""
    if query(s.target).name:
        raise Refused("it has a prebuilt Workload, which Kueue will neither admit again nor replace")
    if s.workloads or label(s.target, QUEUE):
        return True
    if "kueue" in managers(s.target, "spec"):
        raise Refused(f"Kueue admitted its last run, and nothing says in which queue; label it {QUEUE}")
    return False


def reclaimed(s: Snapshot) -> set[str]:
    """The pod sets for which Kueue would reserve less than all their pods, since some have finished."""
    listed = dig(s.workload, "status", "reclaimablePods", default=[])
    return {pod_set["name"] for pod_set in listed if pod_set["count"]}
