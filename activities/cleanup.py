"""Runs the cleanups that a lock lists. This is all that an undo, recovery and `changeover release` do."""

import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any

from changeover.activities import canary, move, prepare, resume, retire, rollout, suspend  # noqa: F401 (they define the cleanups)
from changeover.activities.lock import Outcome
from changeover.api.errors import Failed, Refused
from changeover.api.results import Data, Result
from changeover.execution.activity import ACTIVITIES, Activity, NotYet, activity, perform
from changeover.execution.context import Context
from changeover.kube.snapshot import find
from changeover.lock import lease
from changeover.lock.cleanups import AnyCleanup
from changeover.lock.held import LockLost
from changeover.lock.record import Claim, LockRecord, Orphan, Phase
from changeover.objects import uid


async def run_cleanups(ctx: Context) -> None:
    """Each one's activity may replace those that follow it."""
    while ctx.lock.holder.cleanups:
        cleanup = ctx.lock.holder.cleanups[0]
        doer = next(each for each in ACTIVITIES if each.input_type is type(cleanup))
        await perform(doer, _as_own_step(ctx, doer), cleanup)
        ctx.lock.holder.cleanups = [owed for owed in ctx.lock.holder.cleanups if owed.kind != cleanup.kind]
        await ctx.lock.save()


def _as_own_step(ctx: Context, doer: Activity[Any, Any]) -> Context:
    ctx.say(doer.summary)
    return replace(ctx, say=lambda text: ctx.say(f"{doer.summary}: {text}"), began=time.monotonic())


class Undo(Data):
    result: Result
    """With the outcome, and the reason for undoing."""
    cleanups: list[AnyCleanup] = []
    """What to do if someone has deleted the Lease."""


@activity("Undo what was begun", needs_lock=False)
async def undo(ctx: Context, order: Undo) -> Result:
    ctx.lock.holder.cleanups = order.cleanups
    await ctx.lock.load("undo")
    return await _undo(ctx, order.result)


async def _undo(ctx: Context, result: Result) -> Result:
    if ctx.lock.holder.phase is Phase.COMMITTED:
        return result
    if ctx.lock.holder.cleanups:
        ctx.lock.holder.phase = Phase.UNDOING
        await ctx.lock.save()
    try:
        await run_cleanups(ctx)
    except (Refused, Failed) as error:
        result.summary += f"; going back failed too ({error}): run `changeover release {result.target}`"
    outcome, result.stopped = result.outcome, None
    _add_facts(ctx, result)
    result.outcome = outcome
    return result


def _add_facts(ctx: Context, result: Result) -> Result:
    result.note(*ctx.lock.holder.result.notes, *ctx.lock.notes)
    for fact in ctx.lock.holder.facts:
        fact.add_to(result)
    return result


@activity("Finish or undo an operation that has no workflow", needs_lock=False)
async def recover(ctx: Context, orphan: Orphan) -> Outcome:
    await _take_over(ctx, lambda claim: claim.run_id in (orphan.run_id, ctx.op.claim.run_id))
    result = await _finish_or_undo(ctx)
    result.note("its workflow had ended, and it was recovered from its Lease")
    if result.started and not result.summary:
        result.summary = "resumed; nobody waited for it to run"
    result.finish(ctx.kube.now())
    return Outcome(result=result, requester=ctx.lock.holder.requester, recovered=True)


async def _take_over(ctx: Context, from_whom: Callable[[Claim], bool]) -> None:
    def take(record: LockRecord) -> None:
        if not record.holder or not from_whom(record.holder.claim):
            raise LockLost
        times = {"joined": record.holder.claim.joined, "renewed": ctx.kube.now(), "idle_seconds": 0}
        record.holder.claim, record.holder.step = ctx.op.claim.model_copy(update=times), ctx.op.step

    if not await lease.update(ctx.kube, lease.where(ctx.op.namespace, ctx.op.uid), take):
        raise LockLost
    await ctx.lock.load("recover")


async def _finish_or_undo(ctx: Context) -> Result:
    result = ctx.lock.holder.result.model_copy(deep=True)
    if ctx.lock.holder.phase is not Phase.COMMITTED:
        result.outcome, result.summary = "cancelled", "its workflow ended before the commit point, so it was undone"
        return await _undo(ctx, result)
    try:
        await run_cleanups(ctx)
    except (Refused, Failed) as error:
        _add_facts(ctx, result)
        result.outcome, result.summary = "refused" if isinstance(error, Refused) else "failed", str(error)
        return await _undo(ctx, result)
    return _add_facts(ctx, result)


class EarlierRun(Data):
    """What became of this operation in an earlier run of its workflow, from before a reset or an upgrade."""

    result: Result | None = None
    """None if no earlier run took the lock."""
    has_ended: bool = False
    """If so, its outcome has been recorded. Otherwise this run now has the lock."""


@activity("Take over from an earlier run", needs_lock=False)
async def finish_earlier_run(ctx: Context, _: Data) -> EarlierRun:
    op = ctx.op
    with suppress(Refused):  # if the object has gone, what was owed on it is left to recovery
        op.uid = op.uid or uid(await find(ctx.kube, op.target, op.namespace))
    if not (record := await lease.read(ctx.kube, op.namespace, op.uid) if op.uid else None):
        return EarlierRun()
    if record.holder and record.holder.claim.id == op.claim.id:
        if record.holder.claim.workflow_id != op.claim.workflow_id:
            raise NotYet("recovery is finishing it")
        try:
            await _take_over(ctx, lambda claim: (claim.id, claim.workflow_id) == (op.claim.id, op.claim.workflow_id))
            return EarlierRun(result=await _finish_or_undo(ctx))
        except LockLost:
            raise NotYet("recovery is finishing it") from None
    for entry in (entry for entry in record.past if entry.id == op.claim.id):
        outline = Result.model_validate(dict(entry) | {"target": op.target, "namespace": op.namespace})
        return EarlierRun(result=record.recovered.get(entry.id, outline), has_ended=True)
    return EarlierRun()
