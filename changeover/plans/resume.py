"""Plans the start of a new run."""

from changeover import names
from changeover.api.errors import Refused
from changeover.api.requests import Restart, Resume
from changeover.kinds import Snapshot, indexes, is_suspended, jobset, kind_of, kueue, ray, runtime
from changeover.kinds.base import Revivable
from changeover.objects import Obj, Patch, dig, merge_patch, name, ref
from changeover.plans.checks import check_git, check_target, check_unfinished
from changeover.plans.revive import plan_revive
from changeover.plans.rollout import with_image
from changeover.plans.suspend import paused, plan_suspend
from changeover.records import Plan, Start, SuspendRecord
from changeover.words import some


def plan_resume(s: Snapshot, request: Resume | Restart, *, after_stop: bool = False) -> Plan:
    kind, mark = kind_of(request.target), SuspendRecord.on(s.target)
    state = kind.state(s)
    check_unfinished(s)
    check_target(s)
    kueue.check_start(s)
    if kueue.between(s) and not after_stop:
        raise Refused("Kueue has stopped it, and its pods have not followed; use `changeover restart`")
    adopt = _adopt(s, suspended=after_stop or paused(s)) if request.adopt_runtime else None
    plan = Plan(
        start=Start(adopt=adopt, timeout=request.ready_timeout), notes=runtime.drift(s, runtime.live_runtime(s))
    )
    if adopt is not None:
        _add_adoption(s, plan)
    elif state == "running" and not (after_stop or mark or is_suspended(s.target)) and kueue.admitted(s):
        return Plan(idle="already running", notes=plan.notes)
    else:
        plan.notes += kind.check_start(s, mark)
        finished = indexes.decided(indexes.finished(s)) if after_stop or is_suspended(s.target) else []
        plan.notes += indexes.notes(finished)
        if rerun := [ref(job) for job, choice in finished if choice == "rerun"]:
            plan.steps.append(f"replace {some(rerun)}")
    if s.workload:
        plan.steps.append(f"activate workload/{name(s.workload)}, and wait for quota")
    elif not after_stop:
        check_git(s.target, start_spec(s))
        plan.steps += [f"set spec.{field}" for field in start_spec(s)]
    plan.steps.append("see it run")
    return plan


def start_spec(s: Snapshot) -> Obj:
    """The fields to change on the target: what starts it, and what suspend had to change."""
    kind, mark = kind_of(s.target["kind"]), SuspendRecord.on(s.target)
    unsuspend = {} if kueue.manages(s) else kind.unsuspend_spec(s)
    return unsuspend | kind.start_spec(s) | (mark.restore if mark else {})


def start_patch(s: Snapshot) -> Patch | None:
    """The one write that starts the target, puts back what suspend changed, and removes our annotation."""
    spec, marked = start_spec(s), SuspendRecord.on(s.target)
    body: Obj = {"metadata": {"annotations": {names.SUSPENDED: None}}} if marked else {}
    return Patch(s.target, body | {"spec": spec}) if spec or marked else None


def plan_restart(s: Snapshot, request: Restart) -> Plan:
    kind = kind_of(request.target)
    patch = image_patch(s.target, request.image) if request.image else None
    if request.image and not patch:
        return Plan(idle="it already has this image")
    if request.revive and isinstance(kind, Revivable) and kind.state(s) == "failed":
        return _restart_failed(s, request)
    stop, start = plan_suspend(s, request), plan_resume(s, request, after_stop=True)
    # What becomes of finished indexes is for the start to say.
    notes = [note for note in stop.notes if note not in indexes.notes(indexes.finished(s))]
    start.stop, start.steps, start.notes = stop.stop, stop.steps + start.steps, notes + start.notes
    start.unseen = stop.unseen
    assert start.start
    start.start.after_stop = bool(stop.stop)
    if request.image and patch:
        check_git(s.target, patch["spec"])
        _add_image(s, start, request.image)
    return start


def image_patch(cluster: Obj, image: str) -> Obj | None:
    """For a RayCluster. None if it has that image."""
    spec = merge_patch(cluster["spec"], with_image({"rayClusterConfig": cluster["spec"]}, image)["rayClusterConfig"])
    return {"spec": spec} if spec else None


def _add_image(s: Snapshot, plan: Plan, image: str) -> None:
    assert plan.start
    plan.start.image = image
    plan.start.old_image = ray.container(s.target["spec"]["headGroupSpec"]["template"])["image"]
    plan.steps.insert(-1, f"change its image from {plan.start.old_image} to {image}, and resume it")


def _restart_failed(s: Snapshot, request: Restart) -> Plan:
    check_target(s)
    adopt = _adopt(s, suspended=True) if request.adopt_runtime else None
    plan = plan_revive(s, request)
    assert plan.start
    plan.start.adopt, plan.start.after_stop, plan.start.timeout = adopt, bool(plan.stop), request.ready_timeout
    plan.notes += runtime.drift(s, runtime.live_runtime(s))
    if adopt is None:
        plan.notes += kind_of(request.target).check_start(s, SuspendRecord.on(s.target))
    else:
        _add_adoption(s, plan)
    plan.steps.append("see it run")
    return plan


def _add_adoption(s: Snapshot, plan: Plan) -> None:
    plan.steps.append("replace the JobSet with one made from the runtime as it is now")
    plan.notes += indexes.notes([indexes.Finished(job, "rerun") for job, _ in indexes.finished(s)])


def _adopt(s: Snapshot, *, suspended: bool) -> dict[str, str] | None:
    """The images to adopt, or None if the job already runs what its runtime says."""
    if s.target["kind"] != "TrainJob":
        raise Refused("--adopt-runtime is for TrainJobs")
    current, live = runtime.live_runtime(s), s.one("JobSet")
    if not current:
        raise Refused(f"its runtime {s.target['spec']['runtimeRef']['name']} does not exist")
    if not suspended:
        if live and not runtime.drift(s, current):
            return None
        raise Refused("adopting replaces its pods; suspend it first, or use `restart --adopt-runtime`")
    for policy in dig(live, "spec", "volumeClaimPolicies", default=[]):
        if dig(policy, "retentionPolicy", "whenDeleted") != "Retain":
            claims = ", ".join(dig(t, "metadata", "name", default="?") for t in policy.get("templates", []))
            raise Refused(f"adopting deletes the JobSet, and with it the volumes made from {claims}")
    return jobset.images(runtime.expected(s.target, current))
