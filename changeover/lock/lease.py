"""Each object's Lease: who has the lock, who waits, and what the holder has done so far.

Every change is a compare-and-swap, so the order holds across workers and across Temporal servers.
"""

from collections.abc import Callable

from changeover import names
from changeover.kube.client import ApiError, Kube
from changeover.lock import waiting
from changeover.objects import Obj, Query, now, owner_reference
from changeover.records import EXPIRY, RENEW, LockRecord, Operation, Wait

BUSY = f"{names.LOCK_STATE}=busy"


class Overtaken(Exception):
    """Our lock expired, and someone else is finishing or undoing our work."""


def where(namespace: str, uid: str) -> Query:
    return Query("Lease", namespace, f"changeover-{uid}")


async def read(kube: Kube, namespace: str, uid: str) -> LockRecord | None:
    lease = await kube.get(where(namespace, uid))
    return LockRecord.on(lease) if lease else None


def _body(ledger: LockRecord) -> Obj:
    busy = bool(ledger.holder or ledger.queue)
    ticket = ledger.holder.ticket if ledger.holder else None
    metadata: Obj = {
        "labels": {names.LOCK_STATE: "busy" if busy else "free"},
        "annotations": {names.LOCK_RECORD: ledger.text()},
    }
    # While it is busy it must outlive its object, since it records what we must clean up. Otherwise it goes with it.
    metadata["ownerReferences"] = None if busy else [ledger.owner]
    renewed = ticket.renewed.strftime("%Y-%m-%dT%H:%M:%S.%fZ") if ticket and ticket.renewed else None
    spec = {
        "holderIdentity": ticket.workflow_id if ticket else None,
        "renewTime": renewed,
        "leaseDurationSeconds": int(EXPIRY.total_seconds()),
    }
    return {"metadata": metadata, "spec": spec}


async def update(kube: Kube, lease: Query, change: Callable[[LockRecord], None], seen: Obj | None = None) -> Obj | None:
    """Returns the Lease, or None if there is none."""

    def body(obj: Obj) -> Obj | None:
        ledger = LockRecord.on(obj)
        before, holder = ledger.text(), ledger.holder and ledger.holder.ticket.run_id
        change(ledger)
        if holder != (ledger.holder and ledger.holder.ticket.run_id):
            ledger.waiting = None
        return None if ledger.text() == before else _body(ledger)

    return await kube.edit(lease, None, body, seen)


async def join(kube: Kube, op: Operation, target: Obj) -> Obj:
    """Takes a place in the queue, or renews it."""

    def enter(ledger: LockRecord) -> None:
        mine = next((t for t in ledger.queue if t.run_id == op.ticket.run_id), None)
        if holds(ledger, op) or (mine and mine.renewed and now() - mine.renewed < RENEW):
            return
        others = [ticket for ticket in ledger.queue if ticket is not mine]
        op.ticket.renewed = now()
        ledger.queue = sorted([*others, op.ticket], key=lambda ticket: ticket.started)

    lease = where(op.namespace, op.uid)
    if existing := await update(kube, lease, enter):
        return existing
    ledger = LockRecord(version=1, target=op.result.target, owner=owner_reference(target))
    enter(ledger)
    body = _body(ledger)
    body["metadata"] |= {"name": lease.name, "namespace": lease.namespace}
    return await kube.create({"kind": "Lease", **body})


def holds(ledger: LockRecord, op: Operation) -> bool:
    return bool(ledger.holder and ledger.holder.ticket.run_id == op.ticket.run_id)


def drop(ledger: LockRecord, runs: list[str]) -> None:
    ledger.queue = [ticket for ticket in ledger.queue if ticket.run_id not in runs]


async def keep(kube: Kube, op: Operation, step: str, wait: Wait | None = None) -> tuple[Operation, Obj | None]:
    """Checks that the lock is still ours, renews it if that is due, and returns the newest record."""
    newest = op

    def renew(ledger: LockRecord) -> None:
        nonlocal newest
        if not ledger.holder or not holds(ledger, op):
            raise Overtaken
        if ledger.holder.revision > op.revision:
            newest = ledger.holder.model_copy(update={"must_finish": op.must_finish}, deep=True)
        due = now() - (ledger.holder.ticket.renewed or op.ticket.started) > RENEW
        if over := bool(ledger.waiting and ledger.waiting.step != step):
            ledger.waiting = None
        if (wait and waiting.note(ledger, wait, renewing=due)) or due or over:
            ledger.holder.ticket.renewed = now()

    # With no Lease, as when its namespace is being deleted, nobody else can finish this work.
    lease = await update(kube, where(op.namespace, op.uid), renew)
    return newest, lease


async def save(kube: Kube, op: Operation, seen: Obj | None) -> Obj | None:
    def record(ledger: LockRecord) -> None:
        if not ledger.holder or not holds(ledger, op):
            raise Overtaken
        if ledger.holder.revision >= op.revision:
            raise ApiError(409, "another attempt at this step has gone further")
        ledger.holder = op

    op.revision += 1
    op.ticket.renewed = now()
    return await update(kube, where(op.namespace, op.uid), record, seen)
