"""JobSet. Its pods save within their own grace period, and only the Job controller may delete them."""

from changeover.kinds import indexes, pods
from changeover.kinds.base import WATCH, Revivable, Right, Snapshot, State, spec_suspend
from changeover.kinds.job import size
from changeover.objects import Obj, Patch, Query, condition, deleting, dig, is_true, name, namespace, uid
from changeover.records import ObjectRef, Plan, Revival, Start, Stop, SuspendRecord

_GROUP = "jobset.x-k8s.io"
NAME = "jobset.sigs.k8s.io/jobset-name"


def templates(jobset_spec: Obj) -> dict[str, Obj]:
    """Each replicated job's pod template."""
    jobs = jobset_spec.get("replicatedJobs", [])
    return {job["name"]: dig(job, "template", "spec", "template", default={}) for job in jobs}


def images(jobset_spec: Obj) -> dict[str, str]:
    return {
        f"{job}/{container['name']}": container.get("image", "")
        for job, template in templates(jobset_spec).items()
        for container in pods.containers(template.get("spec", {}))
    }


def _unfinished(s: Snapshot) -> list[Obj]:
    return [job for job in s.all("Job") if not (is_true(job, "Complete") or is_true(job, "Failed"))]


def settling(s: Snapshot) -> bool:
    """Whether the Job controller has yet to record a suspend, and with it the last indexes that finished."""
    return any(spec_suspend(job) and not is_true(job, "Suspended") for job in _unfinished(s))


def without_failure(obj: Obj) -> list[Obj]:
    return [c for c in dig(obj, "status", "conditions", default=[]) if c["type"] != "Failed"]


class JobSet(Revivable):
    name, api_version, plural = "JobSet", f"{_GROUP}/v1alpha2", "jobsets"
    operator, managed_by = "JobSet", "jobset.sigs.k8s.io/jobset-controller"
    rights: tuple[Right, ...] = (
        Right(_GROUP, "jobsets", ("list", "watch", "patch"), "Set a JobSet's spec.suspend."),
        Right(_GROUP, "jobsets/status", ("patch",), "Clear the failure of a JobSet that is restarted."),
        Right("batch", "jobs", (*WATCH, "patch", "delete"), "Make a JobSet's Jobs follow it, or run one again."),
    )
    pod_label = NAME
    patience = 2.0

    def parts(self, target: Obj) -> list[Query]:
        return [Query("Job", namespace(target), labels=f"{NAME}={name(target)}")]

    def selectors(self, s: Snapshot) -> list[str]:
        return [f"{NAME}={name(s.target)}"]

    def claims(self, s: Snapshot, pod: Obj) -> bool:
        # A finished pod, such as an initializer's, holds nothing and is kept for its log.
        return deleting(pod) or not pods.ended(pod)

    def state(self, s: Snapshot) -> State:
        jobset = s.one("JobSet")
        if is_true(s.target, "Failed") or (jobset and is_true(jobset, "Failed")):
            return "failed"
        if is_true(s.target, "Complete") or (jobset and is_true(jobset, "Completed")):
            return "finished"
        if not jobset or spec_suspend(jobset):
            return "suspending" if s.pods else "suspended"
        jobs = _unfinished(s)
        wanted = sum(size(job) for job in jobs)
        running = sum(dig(pod, "status", "phase") == "Running" and not deleting(pod) for pod in s.pods)
        return "running" if jobs and not any(map(spec_suspend, jobs)) and running >= wanted else "starting"

    def stop(self, s: Snapshot, *, restart: bool, notice: bool) -> Stop:
        jobset, earlier = s.one("JobSet"), SuspendRecord.on(s.target)
        mark = SuspendRecord(version=1, digests=pods.digests(s.pods))
        if jobset:
            mark.jobset, mark.images = uid(jobset), self.images(s)
        keep = earlier if earlier and not s.pods and spec_suspend(s.target) else mark
        return Stop(run=mark.jobset or "", pods=self.selectors(s), spec={"suspend": True}, mark=keep)

    def check_stop(self, s: Snapshot) -> list[str]:
        return indexes.notes(indexes.finished(s))

    def stopping(self, s: Snapshot, stop: Stop) -> bool:
        asked = spec_suspend(s.target) and all(map(spec_suspend, [*s.all("JobSet"), *_unfinished(s)]))
        return self.state(s) in ("finished", "failed") or (asked and all(map(deleting, s.pods)))

    def push_stop(self, s: Snapshot, stop: Stop) -> Patch | None:
        lagging = [obj for obj in (*s.all("JobSet"), *_unfinished(s)) if not spec_suspend(obj)]
        return Patch(lagging[0], {"spec": {"suspend": True}}) if lagging and spec_suspend(s.target) else None

    def images(self, s: Snapshot) -> dict[str, str]:
        return images(dig(s.one("JobSet"), "spec", default={}))

    def failure(self, s: Snapshot) -> str | None:
        failed = s.one("JobSet") or s.target
        since = condition(failed, "Failed").get("lastTransitionTime")
        return f"{uid(failed)} at {since}" if is_true(failed, "Failed") else None

    def revive(self, s: Snapshot, *, queued: bool, adopt: bool) -> Plan:
        jobset, failure = s.one("JobSet"), self.failure(s)
        assert failure
        finished = [] if adopt else indexes.after_failure(s)
        rerun = {uid(job) for job, choice in finished if choice == "rerun"}
        replaced = [job for job in s.all("Job") if uid(job) in rerun or not is_true(job, "Complete")]
        mark = SuspendRecord(version=1, jobset=uid(jobset), images=self.images(s)) if jobset and not adopt else None
        revival = Revival(failure=failure, spec={"suspend": True}, mark=mark, remove=list(map(ObjectRef.of, replaced)))
        # JobSet deletes the Jobs that still run when it fails, and with them the record of their indexes.
        lost = "any Job that had not completed starts again from its first index"
        return Plan(start=Start(revive=revival), notes=[*indexes.notes(finished), lost])

    def why_not_revive(self, s: Snapshot) -> str | None:
        """A controller whose cache still held the failed Job would fail the JobSet again."""
        counts = dig(s.one("JobSet"), "status", "replicatedJobsStatus", default=[])
        ended = sum(each.get("failed", 0) + each.get("succeeded", 0) for each in counts)
        behind = ended > sum(is_true(job, "Complete") for job in s.all("Job"))
        return "waiting for JobSet to see its Jobs gone" if behind else None

    def clear_failure(self, s: Snapshot) -> Patch:
        jobset = s.one("JobSet")
        assert jobset
        if not spec_suspend(jobset):
            return Patch(jobset, {"spec": {"suspend": True}})
        # `restarts` stays, since the completed Jobs that we keep are labelled with it.
        status = {"conditions": without_failure(jobset), "terminalState": None, "restartsCountTowardsMax": 0}
        return Patch(jobset, {"status": status}, status=True)
