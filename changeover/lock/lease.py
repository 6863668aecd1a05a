"""Reads and writes an object's Lease. Every write is a compare-and-swap, so the lock holds across Temporal servers."""

import json
from collections.abc import Callable
from contextlib import suppress

from changeover import names
from changeover.api.errors import Refused
from changeover.kube.client import Kube
from changeover.kube.view import Reader
from changeover.lock import format_1
from changeover.lock.record import EXPIRY, Holder, LockRecord, Orphan
from changeover.objects import Obj, Query, annotation, name, namespace, owner_reference, ref, uid

BUSY = f"{names.LOCK_STATE}=busy"


def where(namespace: str, uid: str) -> Query:
    return Query("Lease", namespace, f"changeover-{uid}")


def all_in(namespace: str) -> Query:
    return Query("Lease", namespace, labels=names.LOCK_STATE)


def target_uid(lease: Obj) -> str:
    return name(lease).removeprefix("changeover-")


def has_format_1(lease: Obj) -> bool:
    return annotation(lease, names.LOCK_RECORD).startswith('{"version":1,')


def record_on(lease: Obj) -> LockRecord:
    if has_format_1(lease):
        try:
            return format_1.migrate(json.loads(annotation(lease, names.LOCK_RECORD)))
        except ValueError, KeyError:
            raise Refused(f"the {names.LOCK_RECORD} annotation on {name(lease)} is damaged") from None
    if not (record := LockRecord.read(lease, names.LOCK_RECORD)):
        raise Refused(f"lease/{name(lease)} has lost its {names.LOCK_RECORD} annotation; delete it")
    return record


def records(leases: list[Obj]) -> dict[str, LockRecord]:
    """By their objects' UIDs, less any that is damaged."""
    found = {}
    for lease in leases:
        with suppress(Refused):
            found[target_uid(lease)] = record_on(lease)
    return found


async def read(kube: Kube, namespace: str, uid: str) -> LockRecord | None:
    lease = await kube.get(where(namespace, uid))
    return record_on(lease) if lease else None


async def is_wanted(reader: Reader, namespace: str, uid: str) -> bool:
    """Whether another operation waits for the lock."""
    return any(record_on(lease).queue for lease in await reader.list(where(namespace, uid)))


def orphan(lease: Obj, holder: Holder) -> Orphan:
    claim, result = holder.claim, holder.result
    of = {"action": result.operation, "target": result.target, "namespace": namespace(lease), "uid": target_uid(lease)}
    return Orphan(id=claim.id, run_id=claim.run_id, **of)


def _body(record: LockRecord, text: str) -> Obj:
    busy = bool(record.holder or record.queue)
    claim = record.holder.claim if record.holder else None
    metadata: Obj = {
        "labels": {names.LOCK_STATE: "busy" if busy else "free"},
        "annotations": {names.LOCK_RECORD: text},
    }
    # While it is busy it must outlive its object, since it records what we must clean up. Otherwise it goes with it.
    metadata["ownerReferences"] = None if busy else [record.owner]
    spec = {
        "holderIdentity": claim.workflow_id if claim else None,
        "renewTime": claim.renewed.strftime("%Y-%m-%dT%H:%M:%S.%fZ") if claim and claim.renewed else None,
        "leaseDurationSeconds": EXPIRY.seconds + round(claim.idle_seconds if claim else 0),
    }
    return {"metadata": metadata, "spec": spec}


async def update(kube: Kube, lease: Query, change: Callable[[LockRecord], None], seen: Obj | None = None) -> Obj | None:
    """Returns the Lease, or None if there is none. It writes only if the record has changed."""

    def body(obj: Obj) -> Obj | None:
        record = record_on(obj)
        before, holder = record.text(), record.holder and record.holder.claim.run_id
        change(record)
        if holder != (record.holder and record.holder.claim.run_id):
            record.waiting = None
        return None if (text := record.text()) == before else _body(record, text)

    return await kube.edit(lease, None, body, seen)


async def update_or_create(kube: Kube, target: Obj, change: Callable[[LockRecord], None]) -> Obj:
    lease = where(namespace(target), uid(target))
    if existing := await update(kube, lease, change):
        return existing
    record = LockRecord(version=2, target=ref(target), owner=owner_reference(target))
    change(record)
    body = _body(record, record.text())
    body["metadata"] |= {"name": lease.name, "namespace": lease.namespace}
    return await kube.create({"kind": "Lease", **body})
