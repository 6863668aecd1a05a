"""TrainJob. Once its runtime has been edited, Trainer can no longer write to the JobSet, so we do."""

import copy

from changeover.api.errors import Failed, Refused
from changeover.kinds import jobset, runtime
from changeover.kinds.base import Right, Snapshot, spec_suspend
from changeover.objects import Obj, Patch, Query, deleting, is_true, name, namespace, uid
from changeover.records import Plan, Revival, SuspendRecord

_GROUP = "trainer.kubeflow.org"


class TrainJob(jobset.JobSet):
    name, api_version, plural = "TrainJob", f"{_GROUP}/v1alpha1", "trainjobs"
    operator, managed_by = "Kubeflow Trainer", f"{_GROUP}/trainjob-controller"
    can_be_guarded = True
    rights = (
        Right(_GROUP, "trainjobs", ("list", "watch", "patch"), "Set a TrainJob's spec.suspend."),
        Right(_GROUP, "trainjobs/status", ("patch",), "Clear the failure of a TrainJob that is restarted."),
        Right(_GROUP, "trainingruntimes", ("list", "watch"), "Compare a TrainJob with its runtime."),
        Right(_GROUP, "clustertrainingruntimes", ("list", "watch"), "Most runtimes are in no namespace.", True),
        Right("jobset.x-k8s.io", "jobsets", ("delete",), "Only --adopt-runtime deletes one."),
        Right(
            "", "configmaps", ("list", "watch", "delete"), "Read Trainer's snapshot of a runtime, or adopt a new one."
        ),
    )
    patience = 0.25

    def parts(self, target: Obj) -> list[Query]:
        return [Query("JobSet", namespace(target), name(target)), *super().parts(target)]

    def references(self, target: Obj) -> list[Query]:
        reference = target["spec"]["runtimeRef"]
        kind = reference.get("kind", "ClusterTrainingRuntime")
        scope = "" if kind.startswith("Cluster") else namespace(target)
        snapshot = Query("ConfigMap", namespace(target), f"{name(target)}-runtime-snapshot")
        return [Query(kind, scope, reference["name"]), snapshot]

    def check_start(self, s: Snapshot, mark: SuspendRecord | None) -> list[str]:
        live = s.one("JobSet")
        adopt = "resume with --adopt-runtime to run what the runtime says now"
        if not live or deleting(live):
            raise Refused(f"its JobSet is missing, so its images are no longer known; {adopt}")
        if mark and mark.jobset not in (None, uid(live)) and mark.images != self.images(s):
            changes = runtime.image_changes(mark.images, self.images(s))
            was = "; ".join(f"{key} was {old} and is {new}" for key, old, new in changes)
            raise Refused(f"its JobSet was replaced since the suspend: {was}; {adopt}")
        notes = runtime.placement_notes(s)
        if runtime.blocked(s):
            notes.append("Trainer cannot update this JobSet, so a suspend or resume by anyone else will stick")
        return notes

    def push_start(self, s: Snapshot) -> Patch | None:
        live = s.one("JobSet")
        if not live or not spec_suspend(live) or spec_suspend(s.target):
            return None
        spec = copy.deepcopy(live["spec"])
        runtime.place(s.target, spec)
        return Patch(live, {"spec": {"suspend": False, "replicatedJobs": spec["replicatedJobs"]}})

    def revive(self, s: Snapshot, *, queued: bool, adopt: bool) -> Plan:
        live = s.one("JobSet")
        if live and deleting(live):
            raise Refused("its JobSet is being deleted; ask again once it has gone")
        if not live and not adopt:
            way_out = "create it again" if queued else "restart with --adopt-runtime"
            raise Refused(
                f"its JobSet is gone, so its images are no longer known; {way_out} to run what the runtime says now"
            )
        # Kueue goes by the TrainJob, and would start one that does not say Failed.
        if live and not (is_true(live, "Failed") and is_true(s.target, "Failed")):
            raise Refused("only one of it and its JobSet says Failed; ask again once Trainer has caught up")
        return super().revive(s, queued=queued, adopt=adopt)

    def clear_failure(self, s: Snapshot) -> Patch:
        return super().clear_failure(s) if s.one("JobSet") else _clear_own_failure(s.target)

    def why_not_revived(self, s: Snapshot, revival: Revival) -> str | None:
        live = s.one("JobSet")
        if revival.mark and not live:
            raise Failed("its JobSet was deleted meanwhile, so its images are no longer known; it stays suspended")
        # activeDeadlineSeconds starts again only if Trainer has seen the job suspended.
        unseen = spec_suspend(s.target) and s.target["spec"].get("activeDeadlineSeconds")
        behind = not live or self.push_revive(s) or (unseen and not is_true(s.target, "Suspended"))
        return f"waiting for {self.operator} to follow" if behind else None

    def push_revive(self, s: Snapshot) -> Patch | None:
        live = s.one("JobSet")
        stale = live and not is_true(live, "Failed") and is_true(s.target, "Failed")
        return _clear_own_failure(s.target) if stale else None

    def unattended(self, s: Snapshot) -> str | None:
        live = s.one("JobSet")
        behind = live and spec_suspend(live) != spec_suspend(s.target) and self.state(s) not in ("finished", "failed")
        return f"{uid(s.target)}-{s.target['metadata']['generation']}" if behind else None


def _clear_own_failure(trainjob: Obj) -> Patch:
    return Patch(trainjob, {"status": {"conditions": jobset.without_failure(trainjob) or None}}, status=True)
