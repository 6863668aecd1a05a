"""Finding a fleet's objects."""

from changeover.api.errors import Refused
from changeover.api.requests import LARGEST_FLEET, Fleet
from changeover.api.results import Member
from changeover.kinds import KINDS, Snapshot, is_suspended, kind_of, kueue, owner
from changeover.kube.client import ApiError, Kube
from changeover.objects import Obj, Query, deleting, namespace, ref, uid


async def targets(kube: Kube, kinds: list[str], namespaces: list[str], selector: str = "") -> list[Obj]:
    """The objects that can be acted on, which leaves out those that are part of another."""
    default = [key for key, kind in KINDS.items() if not kind.only_when_named]
    wanted = [kind_of(kind).name for kind in dict.fromkeys(kinds or default)]
    found = [o for kind in wanted for ns in namespaces for o in await kube.list(Query(kind, ns, labels=selector))]
    return [obj for obj in found if not owner(obj)]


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
    for member, obj in zip(members, found, strict=True):
        if why := _skip(obj, request.operation):
            member.outcome, member.summary = "skipped", why
    return members + closed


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
