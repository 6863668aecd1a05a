"""Keeps in the lock who suspended an object, and which timer may resume it."""

from changeover.api.results import Result
from changeover.kinds import Snapshot, kind_of
from changeover.lock.record import LockRecord, Requester, Suspension
from changeover.plans.suspend import paused


def after(earlier: Suspension | None, requester: Requester, result: Result) -> Suspension | None:
    """What stands once an operation has ended."""
    if not requester.suspension:
        return None if result.started else earlier
    if result.outcome in ("done", "forced"):
        return requester.suspension
    replaces = requester.replaces == "any" or (requester.replaces == "timer" and earlier and earlier.timer)
    if result.outcome == "unchanged" and replaces:
        return requester.suspension.model_copy(update={"was_found_suspended": True})
    return earlier


def standing(s: Snapshot, record: LockRecord | None) -> Suspension | None:
    """None if someone has resumed the object since, with or without us."""
    if not (record and record.suspension and paused(s)):
        return None
    is_ours = record.suspension.was_found_suspended or kind_of(s.target["kind"]).suspended_by_us(s.target)
    return record.suspension if is_ours else None
