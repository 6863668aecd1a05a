"""Ending a run, from the commit point on. Each of these is also a cleanup, so recovery can run it."""

import asyncio
from contextlib import suppress
from datetime import timedelta

from changeover.execution.activity import activity, despite_passing_faults
from changeover.execution.context import Context
from changeover.kube.snapshot import Gone
from changeover.kube.view import View
from changeover.lock import cleanups
from changeover.lock.cleanups import DeletePods, DrainRequests, RequestSuspension, SaveWork, StandDown
from changeover.lock.facts import Checkpointed, Committed, DrainEnded, PodsGone
from changeover.lock.sweep import remove_our_marks
from changeover.objects import deleting, finalizers, uid
from changeover.plans.rollout import KUBE_PROXY
from changeover.plans.suspend import refreshed
from changeover.ray.survey import POLL_SECONDS
from changeover.serving.drain import Drain
from changeover.stopping import logs, suspension, teardown
from changeover.stopping.notice import Notice, set_pod_deadlines
from changeover.stopping.pod_watch import PodWatch


@activity("Commit: from here on, the suspend runs to its end")
async def commit_suspend(ctx: Context, order: RequestSuspension) -> Committed:
    """If the kubelet is to signal the pods, this also sees how they answer: a pod's exit status goes with it."""
    committed = ctx.lock.holder.fact(Committed)
    if order.stop.notice != "pods":
        return committed or await _commit(ctx, order)
    if committed and committed.checkpointed:
        return committed
    earlier_attempt = ctx.lock.holder.owed(RequestSuspension)
    async with PodWatch(ctx, (earlier_attempt or order).stop) as watch:
        order.stop.saving.pods = len(watch.watched)

        async def commit_and_see_endings() -> Committed:
            committed = ctx.lock.holder.fact(Committed) or await _commit(ctx, order)
            committed.checkpointed = Checkpointed(saved=await watch.endings())
            await ctx.lock.save(committed)
            return committed

        return await despite_passing_faults(ctx, commit_and_see_endings)


async def _commit(ctx: Context, order: RequestSuspension) -> Committed:
    order = ctx.lock.holder.owed(RequestSuspension) or order
    stop, may_have_changed = order.stop, ctx.op.action != "guard" and not (order.then and order.then.revive)
    async with View(ctx.kube) as view:
        if not ctx.lock.holder.owed(RequestSuspension):
            with suppress(Gone):
                stop = refreshed(await ctx.look(view), stop, restart=bool(order.then)) if may_have_changed else stop
            ctx.lock.commit(cleanups.to_stop(stop, order.then))
            await ctx.lock.save()
        try:
            with suppress(Gone):
                await suspension.begin(ctx, view, stop)
        except suspension.FirstWriteDenied:
            ctx.lock.uncommit([StandDown(stop=stop)])
            await ctx.lock.save()
            raise
    ctx.lock.holder.cleanups = cleanups.to_stop(stop, order.then)  # `stop` now names the Workload
    await ctx.lock.save(committed := Committed(stop=stop, at=ctx.kube.now()))
    return committed


@activity("Give the job notice, and time to save")
async def save_work(ctx: Context, order: SaveWork) -> Checkpointed:
    stop = ctx.lock.owe(order).stop
    notice = Notice(ctx, stop)
    if not (checkpointed := ctx.lock.holder.fact(Checkpointed)):
        if not stop.deadline:
            stop.deadline = ctx.kube.now() + timedelta(seconds=stop.timeout)
            await ctx.lock.save()
        answered = ctx.until(notice.answered, notice.left, POLL_SECONDS)
        late, _ = await asyncio.gather(answered, set_pod_deadlines(ctx, stop))
        await ctx.lock.save(checkpointed := Checkpointed(saved=await notice.outcomes(bool(late))))
    await logs.save_driver_logs(ctx, stop, checkpointed.saved, notice.survey.agent.ray if notice.survey else None)
    return checkpointed


@activity("Let running requests finish")
async def drain_requests(ctx: Context, order: DrainRequests) -> DrainEnded:
    stop, committed = order.stop, ctx.lock.holder.fact(Committed)
    assert stop.cluster
    if ended := ctx.lock.holder.fact(DrainEnded):
        return ended
    services_gone_at = committed.at if committed else ctx.kube.now()
    stop.deadline = services_gone_at + timedelta(seconds=stop.timeout)
    drain = Drain(ctx, stop.cluster, kept_until=min(stop.deadline, services_gone_at + timedelta(seconds=KUBE_PROXY)))
    drained, _ = await asyncio.gather(drain.until(stop.deadline), set_pod_deadlines(ctx, stop))
    await ctx.lock.save(ended := DrainEnded(drained=drained))
    return ended


@activity("Delete the pods, and see them gone")
async def delete_pods(ctx: Context, order: DeletePods) -> PodsGone:
    """It has no deadline: it returns only when no pod is left."""
    stop, seen = order.stop, {}
    if not (gone := ctx.lock.holder.fact(PodsGone)):
        if stop.cluster and not stop.notice:
            await logs.save_driver_logs(ctx, stop, [])
        if stop.holds:
            seen = {
                uid(obj): obj for obj in await teardown.delete_with_pods(ctx, stop.holds, stop.pods) if deleting(obj)
            }
        if stop.flag_last:
            await suspension.request_after_work_has_ended(ctx, stop)
        if not stop.holds:
            await suspension.await_pods_gone(ctx, stop)
        ctx.lock.learn(gone := PodsGone(at=ctx.kube.now()))
        # Owners are known by UID, so a repeat cannot touch a later run. A restart's next steps rely on the record.
        if stop.flag_last or not stop.holds or len(ctx.lock.holder.cleanups) > 1:
            await ctx.lock.save()
    left = await asyncio.gather(
        *(remove_our_marks(ctx.kube, ctx.op.query(each), each.uid, seen.get(each.uid)) for each in stop.holds)
    )
    await teardown.await_owners_gone(ctx, [owner for owner in left if owner and finalizers(owner)])
    if not order.target_runs_on:
        await suspension.await_operator(ctx, stop)
    return gone
