"""Every workload with its pods and its lock, in a number of requests that does not grow with them."""

import asyncio
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from changeover.kinds import KINDS, Snapshot, kind_of, kueue, owner
from changeover.kube.view import Reader
from changeover.lock import lease
from changeover.lock.record import LockRecord
from changeover.objects import Obj, Query, controller, label, uid

SCHEDULED = "spec.nodeName!="
_PARTS = ("RayCluster", "JobSet", "Job")


class Workload(NamedTuple):
    s: Snapshot
    """With only those pods that have a node."""
    lock: LockRecord | None


async def targets(reader: Reader, scope: str, selector: str = "", kinds: Iterable[str] = KINDS) -> list[Obj]:
    """Those that can be acted on, which leaves out any that is part of another."""
    lists = await asyncio.gather(*(reader.list(Query(kind_of(kind).name, scope, labels=selector)) for kind in kinds))
    return [obj for listed in lists for obj in listed if not owner(obj)]


async def workloads(reader: Reader, scope: str, found: list[Obj]) -> list[Workload]:
    if not found:
        return []
    queries = [Query("Pod", scope, fields=SCHEDULED), *(Query(kind, scope) for kind in _PARTS)]
    leases, queued, *lists = await asyncio.gather(
        reader.list(lease.all_in(scope)), reader.list(Query("Workload", scope)), *map(reader.list, queries)
    )
    records, children, by_job = lease.records(leases), defaultdict(list), defaultdict(list)
    for obj in (obj for listed in lists for obj in listed):
        children[controller(obj).get("uid")].append(obj)
    for workload in queued:
        by_job[label(workload, kueue.JOB_UID) or controller(workload).get("uid")].append(workload)

    def descendants(obj: Obj) -> Iterator[Obj]:
        for child in children.get(uid(obj), []):
            yield child
            yield from descendants(child)

    def snapshot(target: Obj) -> Snapshot:
        owned, own = list(descendants(target)), by_job[uid(target)]
        s = Snapshot(target, [obj for obj in owned if obj["kind"] != "Pod"], [], kueue.current(own), own)
        s.pods = [obj for obj in owned if obj["kind"] == "Pod" and kind_of(target["kind"]).claims(s, obj)]
        return s

    return [Workload(snapshot(target), records.get(uid(target))) for target in found]
