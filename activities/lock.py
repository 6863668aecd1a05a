"""Taking an object's lock, which is the first step of every operation, and releasing it, which is the last."""

import asyncio
import logging
from contextlib import suppress

from changeover import metrics
from changeover.api.errors import Refused
from changeover.api.requests import AnyRequest, Resume
from changeover.api.results import Data, Result, Rolled, Stopped
from changeover.execution.activity import NotYet, activity
from changeover.execution.context import Context
from changeover.kinds import Snapshot, pods
from changeover.kube import secrets
from changeover.kube.client import ApiError
from changeover.kube.snapshot import find
from changeover.lock import lease, queue, suspension
from changeover.lock.cleanups import StandDown
from changeover.lock.facts import Checkpointed
from changeover.lock.held import LockLost
from changeover.lock.record import Entry, Holder, LockRecord, Phase, Requester
from changeover.objects import Obj, uid
from changeover.planner.planning import make_plan
from changeover.planner.rehearsal import rehearse
from changeover.records import Plan

log = logging.getLogger(__name__)

REMEMBERED = 20
"""How many past operations a lock keeps."""
STALE_SECONDS = 0.1
"""After a longer wait than this, the object is read again for the plan."""


class TakeLock(Data):
    request: AnyRequest
    lateness: float = 0
    """How long to leave for earlier requests, which also waited for a worker, to join the queue."""
    again: bool = False
    """An earlier run of this workflow was undone, and this one starts over."""


class Planned(Data):
    plan: Plan
    result: Result
    """What the plan already shows of it."""


@activity("Wait for the object's lock, and plan", needs_lock=False)
async def take_lock(ctx: Context, order: TakeLock) -> Planned:
    request = order.request
    ctx.kube.admit(request.namespace, request.cluster)
    target = await find(ctx.kube, request.target, request.namespace, ctx.op.uid or request.uid)
    ctx.op.uid = uid(target)
    seen = await _join_queue(ctx, target, again=order.again)
    if order.lateness:
        await asyncio.sleep(order.lateness)
    if order.lateness > STALE_SECONDS:
        target = await find(ctx.kube, request.target, request.namespace, ctx.op.uid)
    _require_first(ctx, seen)
    plan, s = await make_plan(ctx.kube, target, request, ctx.op.claim.started)
    if isinstance(request, Resume) and request.timer:
        standing = suspension.standing(s, lease.record_on(seen))
        plan = plan if standing and standing.timer == request.timer else Plan(idle="its timer has been replaced")
    if request.action != "guard":
        await rehearse(ctx.kube, s, plan)
    holder = ctx.lock.holder
    holder.requester = Requester.of(request, ctx.op.claim)
    holder.cleanups = [StandDown(stop=plan.stop)] if plan.stop and plan.stop.notice == "jobs" else []
    _describe_plan(ctx, holder.result, plan, s)
    await _take(ctx, holder, seen)
    return Planned(plan=plan, result=holder.result)


def _describe_plan(ctx: Context, result: Result, plan: Plan, s: Snapshot) -> None:
    result.note(*plan.notes)
    if plan.stop:
        grace = None if ctx.kind.runs_ray else min(map(pods.grace, s.pods), default=None)
        result.stopped = Stopped(pods=len(s.pods), gpus=pods.gpus_held(s.pods), grace=grace)
        Checkpointed(saved=plan.unseen).add_to(result)
    if plan.move:
        result.stopped = Stopped(pods=len(plan.move.pods), gpus=plan.move.gpus)
    if plan.start:
        result.old_image = plan.start.old_image
    if plan.roll:
        result.rolled = Rolled(effect=plan.roll.effect, old_cluster=plan.roll.old.name)


class TakeLockAgain(Data):
    result: Result
    requester: Requester


@activity("Wait for the object's lock again", needs_lock=False)
async def take_lock_again(ctx: Context, order: TakeLockAgain) -> None:
    """For a resume that gave it up while it waited for quota."""
    seen = await _join_queue(ctx, await ctx.target())
    _require_first(ctx, seen)
    await _take(ctx, ctx.lock.holder.model_copy(update=dict(order) | {"phase": Phase.COMMITTED}), seen)


async def _join_queue(ctx: Context, target: Obj, *, again: bool = False) -> Obj:
    """Returns the Lease."""
    claim = ctx.op.claim

    def join(record: LockRecord) -> None:
        held_by_earlier_run = record.holder and record.holder.claim.id == claim.id and not record.is_held_by(claim)
        if held_by_earlier_run or (not again and any(entry.id == claim.id for entry in record.past)):
            raise LockLost
        queue.join(record, claim, ctx.kube.now())

    return await lease.update_or_create(ctx.kube, target, join)


def _require_first(ctx: Context, seen: Obj) -> None:
    if ahead := queue.ahead_of(lease.record_on(seen), ctx.op.claim, ctx.kube.now()):
        raise NotYet(f"waiting for {ahead} to end")


async def _take(ctx: Context, holder: Holder, seen: Obj) -> None:
    claim, now = ctx.op.claim, ctx.kube.now()

    def take(record: LockRecord) -> None:
        if queue.ahead_of(record, claim, now):
            raise NotYet("an earlier request has joined the queue")
        if record.holder and record.holder.step > ctx.op.step:
            raise LockLost
        joined = next((queued.joined for queued in record.queue if queued.id == claim.id), now)
        holder.claim = claim.model_copy(update={"joined": joined, "renewed": now, "idle_seconds": 0})
        holder.step = ctx.op.step
        record.holder = holder
        record.drop_from_queue([claim.run_id])
        record.forget(claim.id)

    if not await lease.update(ctx.kube, lease.where(ctx.op.namespace, ctx.op.uid), take, seen):
        raise ApiError(409, "its Lease was deleted")


def _leave(record: LockRecord, ctx: Context) -> None:
    record.drop_from_queue([ctx.op.claim.run_id])
    if record.is_held_by(ctx.op.claim):
        record.holder = None


@activity("Release the lock while waiting for quota", needs_lock=False)
async def give_up_lock(ctx: Context, _: Data) -> None:
    await lease.update(ctx.kube, lease.where(ctx.op.namespace, ctx.op.uid), lambda record: _leave(record, ctx))


class Outcome(Data):
    result: Result
    requester: Requester
    uid: str | None = None
    """The UID that the request named, if any."""
    recovered: bool = False


@activity("Record the outcome, and release the lock", needs_lock=False)
async def release_lock(ctx: Context, order: Outcome) -> list[str] | None:
    """Returns the timers that no longer stand, if there are any."""
    op, result, stale_timers = ctx.op, order.result, set[str]()
    fields = result.model_dump(include=set(Entry.model_fields))
    entry = Entry(by=order.requester.by, workflow_id=op.claim.workflow_id, id=op.claim.id, **fields)

    def record_outcome(record: LockRecord) -> None:
        if record.is_held_by(op.claim):
            candidates = (record.suspension, order.requester.suspension)
            record.suspension = suspension.after(record.suspension, order.requester, result)
            stale_timers.update(each.timer for each in candidates if each and each.timer)
            stale_timers.discard(record.suspension and record.suspension.timer)
        # A workflow that is reset after it has ended must not change what happened.
        if record.is_held_by(op.claim) or all(past.id != entry.id for past in record.past):
            record.forget(entry.id)
            record.past.append(entry)
            record.recovered |= {entry.id: result} if order.recovered else {}
        for oldest in record.past[:-REMEMBERED]:
            record.forget(oldest.id)
        _leave(record, ctx)

    with suppress(Refused):  # there is no object to record it on
        op.uid = op.uid or uid(await find(ctx.kube, op.target, op.namespace, order.uid))
        await secrets.discard(ctx.kube, op.namespace, order.requester.staged)
        warning = result.outcome in ("failed", "refused", "forced")
        await asyncio.gather(
            lease.update(ctx.kube, lease.where(op.namespace, op.uid), record_outcome),
            ctx.announce(f"{op.action.title()}{result.outcome.title()}", result.summary, warning=warning),
        )
    metrics.count_outcome(result)
    log.info("%s %s: %s: %s", op.action, result.target, result.outcome, result.summary)
    return sorted(stale_timers) or None
