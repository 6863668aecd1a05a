"""The queue for an object's lock. Operations on one object run one at a time, in the order in which they were asked."""

from datetime import datetime

from changeover.lock.record import RENEW, Claim, LockRecord


def join(record: LockRecord, claim: Claim, now: datetime) -> None:
    """Takes a place in the queue, or renews it. A workflow that was reset or continued keeps its place."""
    if record.is_held_by(claim):
        return
    if mine := next((queued for queued in record.queue if queued.id == claim.id), None):
        fresh = mine.renewed and now - mine.renewed < RENEW and claim.idle_seconds < mine.idle_seconds + RENEW.seconds
        if mine.run_id != claim.run_id or not fresh:
            mine.run_id, mine.renewed, mine.idle_seconds = claim.run_id, now, claim.idle_seconds
        return
    # Start times can be compared only if the same Temporal wrote them.
    later = (
        i for i, each in enumerate(record.queue) if each.temporal == claim.temporal and each.started > claim.started
    )
    record.queue.insert(next(later, len(record.queue)), claim.model_copy(update={"joined": now, "renewed": now}))


def next_in_line(record: LockRecord, now: datetime) -> Claim | None:
    return next((claim for claim in record.queue if not claim.expired(now)), None)


def ahead_of(record: LockRecord, claim: Claim, now: datetime) -> str | None:
    """What must end before this claim gets the lock."""
    if holder := record.holder:
        return None if record.is_held_by(claim) else f"{holder.result.operation} ({holder.claim.workflow_id})"
    first = next((each for each in record.queue if each.id == claim.id or not each.expired(now)), None)
    if not first:
        return "the queue"
    return None if first.id == claim.id else first.workflow_id
