"""Reads a target and what belongs to it."""

from changeover.api.errors import Refused
from changeover.kinds import Snapshot, kind_of, kueue
from changeover.kube.view import Reader
from changeover.objects import Obj, Query, controller, uid


class Gone(Exception):
    """The target was deleted, or another object has its name."""


def target_query(target: str, namespace: str) -> Query:
    return Query(kind_of(target).name, namespace, target.partition("/")[2])


async def find(reader: Reader, target: str, namespace: str, pinned: str | None = None) -> Obj:
    found = await reader.list(target_query(target, namespace))
    if not found:
        raise Refused(f"there is no such object in namespace {namespace}")
    if pinned not in (None, uid(found[0])):
        raise Refused("it has been deleted, and another object has its name")
    return found[0]


async def snapshot(reader: Reader, target: Obj, *, references: bool = False) -> Snapshot:
    kind, s = kind_of(target["kind"]), Snapshot(target)
    owners = {uid(target)}
    for where in kind.parts(target):
        owned = [o for o in await reader.list(where) if controller(o).get("uid") in owners and uid(o) not in owners]
        owners.update(map(uid, owned))
        s.parts += owned
    for where in kind.references(target) if references else []:
        s.parts += await reader.list(where)
    for labels in kind.selectors(s):
        listed = await reader.list(Query("Pod", target["metadata"]["namespace"], labels=labels))
        s.pods += [pod for pod in listed if kind.claims(s, pod)]
    s.workloads = await reader.list(kueue.query(target))
    s.workload = kueue.current(s.workloads)
    return s
