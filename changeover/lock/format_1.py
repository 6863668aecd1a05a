"""Reads the lock records of release 0.1.0. They held an operation's whole state, from which its cleanups follow."""

from changeover.api.results import Result
from changeover.lock import cleanups, facts
from changeover.lock.cleanups import AnyCleanup
from changeover.lock.record import Claim, Holder, LockRecord, Phase, Requester
from changeover.objects import Obj, dig
from changeover.records import Roll, Start, Stop


def migrate(old: Obj) -> LockRecord:
    queue = [_claim(ticket, ticket["run_id"]) for ticket in old.get("queue", [])]
    holder = _holder(old["holder"]) if "holder" in old else None
    return LockRecord.model_validate(old | {"version": 2, "queue": queue, "holder": holder})


def _claim(ticket: Obj, operation_id: str) -> Claim:
    return Claim.model_validate(ticket | {"id": operation_id, "joined": ticket["started"]})


def _holder(op: Obj) -> Holder:
    holder = Holder(
        claim=_claim(op["ticket"], op["id"]),
        result=Result.model_validate(op["result"]),
        requester=Requester.model_validate(op["input"]),
        agent_id=op["id"],
    )
    plan = op.get("plan", {})
    if "roll" in plan:
        _migrate_rollout(holder, plan)
    elif "idle" not in plan:
        _migrate_stop_and_start(holder, op, plan)
    return holder


def _migrate_stop_and_start(holder: Holder, op: Obj, plan: Obj) -> None:
    phase, guard = op["phase"], op["action"] == "guard"
    stop = Stop.model_validate(plan["stop"]) if "stop" in plan else None
    start = Start(adopt=plan.get("adopt"), after_stop=bool(stop), ours=not guard) if plan.get("start") else None
    if phase == "planned" and not guard and "replaced" not in plan:
        holder.cleanups = [cleanups.StandDown(stop=stop)] if stop else []
        return
    holder.phase = Phase.COMMITTED
    if start and phase == "starting":
        assert holder.result.started
        holder.cleanups = [cleanups.Unsuspend(start=start)]
        holder.facts = [facts.Unsuspended(started=holder.result.started, digests=plan.get("digests", {}))]
    elif start and "replaced" in plan:
        holder.cleanups = [
            cleanups.AdoptRuntime(start=start, replaced=plan["replaced"]),
            cleanups.Unsuspend(start=start),
        ]
    elif stop:
        holder.cleanups = cleanups.to_stop(stop, start)
        _migrate_progress_of_stop(holder, stop)
    elif start:
        holder.cleanups = cleanups.to_start(start)


def _migrate_progress_of_stop(holder: Holder, stop: Stop) -> None:
    """Format 1 kept its progress in the result."""
    if not (stopped := holder.result.stopped):
        return
    done: tuple[type[AnyCleanup], ...] = ()
    if stopped.committed_at:
        holder.facts.append(facts.Committed(stop=stop, at=stopped.committed_at))
    if stopped.saved:
        holder.facts.append(facts.Checkpointed(saved=stopped.saved))
    if stopped.freed_at:
        holder.facts.append(facts.PodsGone(at=stopped.freed_at))
        done = (cleanups.RequestSuspension, cleanups.SaveWork, cleanups.DrainRequests)
    holder.cleanups = [cleanup for cleanup in holder.cleanups if not isinstance(cleanup, done)]


def _migrate_rollout(holder: Holder, plan: Obj) -> None:
    old = plan["roll"]
    roll, going_back = Roll.model_validate(old), old.get("back")
    if "stop" in plan:  # it has chosen the clusters to delete
        stop = Stop.model_validate(plan["stop"])
        holder.phase = Phase.UNDOING if going_back else Phase.COMMITTED
        holder.cleanups = [
            cleanups.DeletePods(stop=stop, target_runs_on=True),
            *([] if going_back or not roll.ours else [cleanups.KeepOldSpec()]),
        ]
        _migrate_progress_of_stop(holder, stop)
    elif old.get("saved") and roll.final:
        holder.phase, holder.cleanups = Phase.COMMITTED, [cleanups.ChangeSpec(roll=roll), cleanups.KeepOldSpec()]
    elif old.get("saved"):
        back = cleanups.GoBack.model_validate(old | {"roll": roll, "gate_opened": dig(old, "opened", default=False)})
        back.rejected_version = "unknown" if old.get("rejected") else None  # so the guard judges it once more
        if going_back:
            holder.phase, back.stage = Phase.UNDOING, "drain" if back.left_at else "move traffic"
        elif not back.reverted_at:  # both are of the way forward
            back.leaving = back.left_at = None
        holder.cleanups = [back]
