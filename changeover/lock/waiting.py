"""Leaves in the Lease what its holder waits for, so that `status` and `doctor` can say it with no Temporal.

A wait rides on the renewal, so a short step writes nothing for it.
"""

from changeover.lock.record import RENEW, LockRecord, Wait


def _supersedes(wait: Wait, old: Wait | None, *, renewing: bool) -> bool:
    if not old or old.step != wait.step:
        return renewing or wait.cause != "wait"
    if wait.cause != "wait":
        return old.cause == "wait" or wait.seen - old.seen > RENEW
    # An attempt may wait for a while before it fails again, and the failure is what matters.
    return renewing and (old.cause == "wait" or wait.seen - old.seen > 2 * RENEW)


def note(record: LockRecord, wait: Wait, *, renewing: bool) -> bool:
    """Puts the wait in the record if that is due, and says whether it did."""
    old = record.waiting
    if not _supersedes(wait, old, renewing=renewing):
        return False
    if old and (old.step, old.cause) == (wait.step, wait.cause) and (wait.cause != "wait" or old.reason == wait.reason):
        wait = wait.model_copy(update={"since": old.since})
    record.waiting = wait
    return True
