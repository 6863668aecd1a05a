"""The batch Job. Its pods save within their own grace period, and only the Job controller may delete them."""

from changeover import names
from changeover.api.errors import Refused
from changeover.kinds import pods
from changeover.kinds.base import WATCH, Kind, Right, Snapshot, State
from changeover.objects import Obj, Query, annotation, deleting, dig, is_true, uid
from changeover.records import Stop, SuspendRecord


def size(job: Obj) -> int:
    """How many pods it has while it runs."""
    parallelism = int(job["spec"].get("parallelism", 1))
    left = job["spec"].get("completions", parallelism) - dig(job, "status", "succeeded", default=0)
    return min(parallelism, int(left))


class Job(Kind):
    name, api_version, plural = "Job", "batch/v1", "jobs"
    operator, managed_by = "the Job controller", "kubernetes.io/job-controller"
    pod_label = "batch.kubernetes.io/controller-uid"
    only_when_named = True  # most Jobs are backups and migrations, which no fleet means to stop
    obeys_any_controller = True  # a CronJob, for one, has its own idea of when the Job runs
    rights = (Right("batch", "jobs", (*WATCH, "patch"), "Set a Job's spec.suspend."),)

    def parts(self, target: Obj) -> list[Query]:
        return []

    def selectors(self, s: Snapshot) -> list[str]:
        return [f"{self.pod_label}={uid(s.target)}"]

    def claims(self, s: Snapshot, pod: Obj) -> bool:
        return deleting(pod) or not pods.ended(pod)

    def state(self, s: Snapshot) -> State:
        if is_true(s.target, "Failed") or is_true(s.target, "Complete"):
            return "failed" if is_true(s.target, "Failed") else "finished"
        if self.is_suspended(s.target):
            return "suspending" if s.pods else "suspended"
        return "running" if sum(pods.running(p) and not deleting(p) for p in s.pods) >= size(s.target) else "starting"

    def stop(self, s: Snapshot, *, restart: bool, notice: bool) -> Stop:
        if dig(s.target, "spec", "manualSelector"):
            raise Refused("it has a manualSelector, so its pods cannot be told from another Job's")
        record = SuspendRecord(version=1, digests=pods.digests(s.pods))
        return Stop(run=uid(s.target), pods=self.selectors(s), spec={"suspend": True}, mark=record)

    def stopping(self, s: Snapshot, stop: Stop) -> bool:
        asked = self.is_suspended(s.target) and all(map(deleting, s.pods))
        return asked or self.state(s) in ("finished", "failed")

    def check_start(self, s: Snapshot, mark: SuspendRecord | None) -> list[str]:
        spec, done = s.target["spec"], dig(s.target, "status", "completedIndexes", default="")[:60]
        if (
            done
            and spec["parallelism"] >= spec["completions"]
            and annotation(s.target, names.FINISHED_INDEXES) != "keep"
        ):
            raise Refused(
                f"index {done} has finished and cannot run again, so any rank that needs it would wait for ever; "
                f"if its indexes are independent shards, annotate it {names.FINISHED_INDEXES}=keep"
            )
        return [f"index {done} finished, and will not run again"] if done else []
