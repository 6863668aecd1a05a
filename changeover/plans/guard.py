"""Plans the care for a change that someone else made. It never edits a target's spec."""

from changeover import names
from changeover.api.errors import Refused
from changeover.api.requests import Checks, Guard, StopOptions
from changeover.kinds import Snapshot, is_suspended, kind_of, kueue, rayservice
from changeover.objects import Obj, dig, label, name
from changeover.plans.rollout import new_cluster_plan, serving_cluster
from changeover.plans.suspend import give_notice, leave_to_kubelet, timeout, with_annotations
from changeover.records import ObjectRef, Plan, Roll, Start, Stop, SuspendRecord

GUARDED = f"{names.GUARD}=true"


def guarded(target: Obj) -> bool:
    return label(target, names.GUARD) == "true"


def plan_guard(s: Snapshot, request: Guard, exposure: str | None) -> Plan:
    kind = kind_of(request.target)
    if not guarded(s.target) or not kind.unattended(s):
        return Plan(idle="nothing needs guarding")
    if rayservice.pending(s.target):
        if any(label(cluster, names.REJECTED) for cluster in s.parts):
            return Plan(idle="its change has been rejected")
        roll = Roll(effect="new cluster", old=ObjectRef.of(serving_cluster(s)), ours=False, checks=Checks())
        try:
            roll.checks = checks(s.target).model_copy(update={"probe_body": None, "probe_header": []})
        except Refused as error:  # a typo must not let a release through unchecked
            roll.held_back = str(error)
        roll.pending = next((ObjectRef.of(c) for c in s.parts if name(c) == rayservice.pending(s.target)), None)
        return new_cluster_plan(s, roll, s.target["spec"], exposure)
    if s.one("RayCluster"):
        return _finish_suspend(s, request)
    if is_suspended(s.target):
        stop = Stop(pods=kind.selectors(s))
        plan = Plan(stop=stop, steps=["make the JobSet follow, and see its pods gone"])
        leave_to_kubelet(s, plan, stop, _options(s.target, request, plan))
        return plan
    if not kueue.admitted(s):
        return Plan(idle="Kueue has not admitted it")
    return Plan(
        start=Start(ours=False), steps=["make the JobSet follow"], notes=kind.check_start(s, SuspendRecord.on(s.target))
    )


def _finish_suspend(s: Snapshot, request: Guard) -> Plan:
    stop = kind_of(request.target).stop(s, restart=False, notice=True)
    stop.spec, stop.mark, stop.flag_last = {}, None, False
    plan = Plan(stop=stop, steps=["give notice", "see the pods gone"])
    give_notice(s, plan, stop, _options(s.target, request, plan))
    return plan


def _options(target: Obj, request: Guard, plan: Plan) -> StopOptions:
    """A mistyped annotation must not cost the job its notice, and nobody is there to hear a refusal."""
    try:
        options = with_annotations(target, StopOptions(unattended=True))
    except Refused as error:
        options = StopOptions(unattended=True)
        plan.notes.append(f"{error}; the defaults were used")
    options.checkpoint_timeout = min(request.cap, timeout(options))
    return options


def checks(service: Obj) -> Checks:
    """Each field of Checks has an annotation: probe_method is changeover.io/probe-method."""
    keys = {field: f"changeover.io/{field.replace('_', '-')}" for field in Checks.model_fields}
    given = {f: value for f, key in keys.items() if (value := dig(service, "metadata", "annotations", key))}
    if "probe_header" in given:
        given["probe_header"] = given["probe_header"].strip().splitlines()
    if given.get("probe_status", "").isdigit():
        given["probe_status"] = int(given["probe_status"])
    for field in given.keys() & {"probe", "idle_check"}:
        given[field] = "/" + given[field].strip().removeprefix("/")
    if "canary" in given:
        given["canary"] = {"true": True, "false": False}.get(given["canary"].strip().lower(), given["canary"])
    try:
        (parsed := Checks.parse(given)).check_consistent()
        return parsed
    except Refused as error:
        raise Refused(f"in its changeover.io annotations, {error}") from None
