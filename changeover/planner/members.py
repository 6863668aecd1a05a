"""Finding a fleet's objects."""

from changeover.api.errors import Refused
from changeover.api.requests import LARGEST_FLEET, Fleet
from changeover.api.results import Member
from changeover.kinds import DEFAULT_KINDS, Snapshot, is_suspended, kind_of, kueue
from changeover.kube.client import ApiError, Kube
from changeover.lock import lease
from changeover.objects import Obj, deleting, namespace, ref, uid
from changeover.planner import overview


async def targets(kube: Kube, kinds: list[str], namespaces: list[str], selector: str = "") -> list[Obj]:
    """The objects that can be acted on, which leaves out those that are part of another."""
    wanted = dict.fromkeys(kinds or DEFAULT_KINDS)
    return [obj for scope in namespaces for obj in await overview.targets(kube, scope, selector, wanted)]


async def select(kube: Kube, request: Fleet) -> list[Member]:
    kube.admit(
        kube.namespaces[0] if request.all_namespaces and kube.namespaces else request.namespace,
        request.cluster,
    )
    namespaces = list(kube.namespaces or [""]) if request.all_namespaces else [request.namespace]
    found, closed = [], []
    for scope in namespaces:
        try:
            found += await targets(kube, request.kinds, [scope], request.selector)
        except ApiError as error:
            if error.transient:
                raise
            # A namespace that has been deleted must not stop a schedule in the others.
            closed.append(Member(target="*", namespace=scope, uid=scope, outcome="skipped", summary=str(error)))
            if error.status != 403 or len(closed) == len(namespaces):
                raise Refused(f"cannot select {request.selector[:100]!r}: {error}") from None
    approved = None if request.only is None else set(request.only)
    found = [obj for obj in found if approved is None or uid(obj) in approved]
    if len(found) > LARGEST_FLEET:
        raise Refused(f"{len(found)} objects match, and a fleet may have {LARGEST_FLEET}")
    members = [Member(target=ref(obj), namespace=namespace(obj), uid=uid(obj)) for obj in found]
    timed = await _with_timers(kube, request, [obj for obj in found if is_suspended(obj)])
    for member, obj in zip(members, found, strict=True):
        if uid(obj) not in timed and (why := _skip(obj, request.operation)):
            member.outcome, member.summary = "skipped", why
    return members + closed


async def _with_timers(kube: Kube, request: Fleet, suspended: list[Obj]) -> set[str]:
    """The UIDs of those whose timers a suspend by hand replaces."""
    if request.operation != "suspend" or request.unattended:
        return set()
    leases = [each for scope in set(map(namespace, suspended)) for each in await kube.list(lease.all_in(scope))]
    return {target for target, record in lease.records(leases).items() if record.suspension and record.suspension.timer}


def _skip(obj: Obj, operation: str) -> str | None:
    """Why the object needs no workflow, where the object alone shows that."""
    s, kind = Snapshot(obj), kind_of(obj["kind"])
    state = kind.state(s)
    if deleting(obj) or state in ("finished", "failed"):
        return "being deleted" if deleting(obj) else f"it has {state}"
    if operation == "resume":
        return None if kind.suspended_by_us(obj) else "not suspended by Changeover"
    if operation == "restart":
        return "suspended" if is_suspended(obj) else None
    # Only a Ray kind's own status can say that its suspend is complete.
    done = kind.runs_ray and state == "suspended" and kind.suspended_by_us(obj) and not kueue.manages(s)
    return "already suspended" if done else None
