"""Plans the start of a new run."""

from changeover import names
from changeover.errors import Refused
from changeover.kinds import Snapshot, jobset, kind_of, kueue, runtime
from changeover.objects import Obj, Patch, dig, flagged, name
from changeover.plans.checks import check_git, check_target
from changeover.plans.suspend import paused, plan_suspend
from changeover.records import Mark, Plan
from changeover.requests import Restart, Resume


def plan_resume(s: Snapshot, request: Resume | Restart, *, after_stop: bool = False) -> Plan:
    kind, mark = kind_of(request.target), Mark.on(s.target)
    state = kind.state(s)
    if state in ("finished", "failed"):
        raise Refused(f"it has {state}, and nothing revives a finished job")
    check_target(s)
    kueue.check_start(s)
    if kueue.between(s) and not after_stop:
        raise Refused("Kueue has stopped it, and its pods have not followed; use `changeover restart`")
    plan = Plan(start=True, notes=runtime.drift(s, runtime.live_runtime(s)))
    if request.adopt_runtime:
        plan.adopt = _adopt(s, suspended=after_stop or paused(s))
    if plan.adopt is not None:
        plan.steps.append("replace the JobSet with one made from the runtime as it is now")
    elif state == "running" and not (after_stop or mark or flagged(s.target)) and kueue.admitted(s):
        return Plan(idle="already running", notes=plan.notes)
    else:
        plan.notes += kind.check_start(s, mark)
    if s.workload:
        plan.steps.append(f"activate workload/{name(s.workload)}, and wait for quota")
    elif not after_stop:
        check_git(s.target, start_spec(s))
        plan.steps += [f"set spec.{field}" for field in start_spec(s)]
    plan.steps.append("see it run")
    return plan


def start_spec(s: Snapshot) -> Obj:
    """The fields to change on the target: what starts it, and what suspend had to change."""
    kind, mark = kind_of(s.target["kind"]), Mark.on(s.target)
    spec = kind.start_spec(s) | (mark.restore if mark else {})
    # A RayCluster whose flag was merely removed stays suspended.
    if kueue.manages(s) or not s.target["spec"].get("suspend", kind.state(s) == "suspended"):
        del spec["suspend"]
    return spec


def start_patch(s: Snapshot) -> Patch | None:
    """The one write that starts the target, puts back what suspend changed, and takes our mark off."""
    spec, marked = start_spec(s), Mark.on(s.target)
    body: Obj = {"metadata": {"annotations": {names.SUSPENDED: None}}} if marked else {}
    return Patch(s.target, body | {"spec": spec}) if spec or marked else None


def plan_restart(s: Snapshot, request: Restart) -> Plan:
    stop, start = plan_suspend(s, request), plan_resume(s, request, after_stop=True)
    start.stop, start.steps, start.notes = stop.stop, stop.steps + start.steps, stop.notes + start.notes
    start.unseen = stop.unseen
    return start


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
