"""Starting a new run."""

import math
import time

from changeover.api.errors import Failed
from changeover.api.results import Started
from changeover.execution.activity import activity
from changeover.execution.context import Context
from changeover.kinds import Snapshot, is_suspended, jobset, runtime
from changeover.kinds.base import Revivable
from changeover.kube.snapshot import target_query
from changeover.kube.view import View
from changeover.lock import cleanups
from changeover.lock.cleanups import AdoptRuntime, AnyCleanup, AwaitLastRun, ClearFailure, SetImage, Unsuspend
from changeover.lock.facts import Unsuspended
from changeover.lock.record import Phase
from changeover.objects import uid
from changeover.plans.resume import image_patch
from changeover.records import ObjectRef, Start, SuspendRecord
from changeover.starting import finished_jobs, unsuspension
from changeover.stopping import teardown
from changeover.words import some, span

SUSPENDED_SECONDS = 10.0
"""How long the operator gets to say Suspended, once the pods are gone."""
SETTLE_SECONDS = 10.0
"""How long the Job controller gets to record a suspend."""
REVIVE_SECONDS = 3.0
"""How long an operator gets to copy a cleared failure from a part to the target before we do."""


def _commit[C: AnyCleanup](ctx: Context, start: Start, order: C) -> C:
    """The first of these activities to write is the commit point, unless a restart's stop was. Returns what is owed."""
    if ctx.lock.holder.phase is Phase.PREPARING:
        ctx.lock.commit(cleanups.to_start(start))
        ctx.lock.skip_to(order)
    return ctx.lock.owe(order)


@activity("Clear the failure")
async def clear_failure(ctx: Context, order: ClearFailure) -> None:
    kind, revival = ctx.kind, order.start.revive
    assert revival and isinstance(kind, Revivable)
    _commit(ctx, order.start, order)
    await ctx.lock.save()

    async def cleared(view: View) -> str | None:
        s = await ctx.look(view)
        if kind.failure(s) != revival.failure:  # a later run's failure is not ours to clear
            return None
        patch = revival.spec_patch(s.target)
        if not patch and (waiting := await finished_jobs.delete(ctx, s, revival.remove) or kind.why_not_revive(s)):
            return waiting
        await view.patch(patch or kind.clear_failure(s))
        return "clearing its failure"

    await ctx.until(cleared)
    patient_until = time.monotonic() + REVIVE_SECONDS

    async def followed(view: View) -> str | None:
        if waiting := await cleared(view):  # Trainer writes its status from a cache, and so can put the failure back
            return waiting
        s = await ctx.look(view)
        if waiting := kind.why_not_revived(s, revival):
            if time.monotonic() >= patient_until and (patch := kind.push_revive(s)):
                await view.patch(patch)
            return waiting
        # Until it has a Workload, a job with no queue label would look free to run.
        return "waiting for Kueue to queue it again" if revival.queued and not s.workloads else None

    await ctx.until(followed, poll=1)


@activity("Wait for the last run's pods to go")
async def await_last_run(ctx: Context, order: AwaitLastRun) -> None:
    timeout = order.start.timeout

    async def at_rest(view: View) -> str | None:
        s = await ctx.look(view)
        state = ctx.kind.state(s)
        if state not in ("suspending", "suspended"):
            return None
        # With nothing left of the last run, an operator that is down or rejects the spec need not say so.
        unsaid = state == "suspending" and (s.parts or ctx.left(min(SUSPENDED_SECONDS, timeout)) > 0)
        return teardown.left_over(ctx, s.pods) or (f"waiting for {ctx.kind.operator}" if unsaid else None)

    if not ctx.lock.holder.fact(Unsuspended) and (waiting := await ctx.until(at_rest, ctx.left(timeout), poll=1)):
        raise Failed(f"still {waiting} after {span(timeout)}")


@activity("Replace the JobSet with one made from the runtime")
async def adopt_runtime(ctx: Context, order: AdoptRuntime) -> None:
    owed = _commit(ctx, order.start, order)
    if owed.replaced is None:
        s = await ctx.look(references=True)
        # The snapshot goes first, or Trainer would make the new JobSet from it.
        owed.replaced = [ObjectRef.of(obj) for obj in (*s.all("ConfigMap"), *s.all("JobSet"))]
        await ctx.lock.save()
    for old in owed.replaced:

        async def renewed(view: View, old: ObjectRef = old) -> str | None:
            fresh = [obj for obj in await view.list(ctx.op.query(old)) if uid(obj) != old.uid]
            return None if fresh else f"waiting for Trainer to make a new {old.kind}"

        policy = "Foreground" if old.kind == "JobSet" else "Background"
        await ctx.kube.delete(ctx.op.query(old), old.uid, propagationPolicy=policy)
        await ctx.until(renewed)
    if changes := runtime.image_changes(order.start.adopt or {}, ctx.kind.images(await ctx.look())):
        moved = some(f"{key} is {new}, not {old}" for key, old, new in changes)
        raise Failed(f"the runtime changed again meanwhile ({moved}), so the job stays suspended")


@activity("Set the new image")
async def set_image(ctx: Context, order: SetImage) -> None:
    _commit(ctx, order.start, order)
    await ctx.lock.save()
    where = target_query(ctx.op.target, ctx.op.namespace)
    await ctx.kube.edit(where, ctx.op.uid, lambda cluster: image_patch(cluster, order.start.image or ""))


@activity("Resume")
async def unsuspend(ctx: Context, order: Unsuspend) -> Unsuspended:
    """Notes the images first, and refuses a TrainJob whose JobSet has been replaced since its suspend."""
    async with View(ctx.kube) as view:
        if not (before := ctx.lock.holder.fact(Unsuspended)):
            before = _describe(ctx, order.start, await _settled(ctx, view))
            _commit(ctx, order.start, order)
            await ctx.lock.save(before)
        if before.rerun:
            await view.until(lambda view: finished_jobs.replace(ctx, view, before.rerun), ctx.say, math.inf, poll=5)
        await unsuspension.request(ctx, view, order.start, before)
    return before


async def _settled(ctx: Context, view: View) -> Snapshot:
    async def recorded(fresh: View) -> str | None:
        return "waiting for the Job controller" if jobset.settling(await ctx.look(fresh)) else None

    if jobset.settling(await ctx.look(view, references=True)):
        await ctx.until(recorded, SETTLE_SECONDS)
        view.forget()
    return await ctx.look(view, references=True)


def _describe(ctx: Context, start: Start, s: Snapshot) -> Unsuspended:
    record = None if start.adopt is not None else SuspendRecord.on(s.target)
    rerun = finished_jobs.to_rerun(ctx, start, s) if start.ours and not start.revive and is_suspended(s.target) else []
    ctx.note(*ctx.kind.check_start(s, record))
    return Unsuspended(
        started=Started(images=ctx.kind.images(s), drift=runtime.drift(s, runtime.live_runtime(s))),
        digests=record.digests if record else {},
        rerun=rerun,
        suspended_at=unsuspension.version(s) if start.ours and unsuspension.next_patch(s) else None,
    )
