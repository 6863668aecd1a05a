"""A rollout from the switch on, forwards or backwards. It ends with one cluster, and none of our fields left."""

import math
from contextlib import suppress
from datetime import datetime, timedelta

from changeover.activities.rollout import Release
from changeover.api.errors import Failed, Superseded
from changeover.api.results import Data
from changeover.execution.activity import activity
from changeover.execution.context import Context
from changeover.kinds import Snapshot, pods, ray, rayservice
from changeover.kube import traffic_split
from changeover.kube.client import ApiError
from changeover.kube.snapshot import Gone
from changeover.kube.view import View
from changeover.lock.cleanups import AnyCleanup, DeletePods, GoBack, KeepOldSpec, StopAgent
from changeover.lock.facts import AnyFact, Committed, DrainEnded, Judged, TrafficMoved, WentBack
from changeover.lock.record import Phase
from changeover.lock.sweep import remove_our_marks
from changeover.objects import label
from changeover.plans.rollout import KUBE_PROXY
from changeover.records import ObjectRef, Roll, Stop
from changeover.serving import endpoints, meter, revert
from changeover.serving.candidate import remove_gate
from changeover.serving.drain import Drain
from changeover.serving.meter import CannotCount, Comparison, Meter, Window
from changeover.serving.specs import Specs

UNTOUCHED_SECONDS = 60.0
"""How long going back waits for the applications of an old cluster that the rollout never changed."""


@activity("Wait for the EndpointSlices to hold only the right pods")
async def await_endpoints(ctx: Context, release: Release) -> TrafficMoved:
    async def moved(view: View) -> str | None:
        s = await ctx.look(view)
        if release.cluster and rayservice.pending(s.target) and ctx.left(KUBE_PROXY) < 0:
            with suppress(ApiError):  # an attempt that Temporal gave up on may have shut the gate again
                await remove_gate(ctx, release.cluster, await ctx.target())
        return await endpoints.why_not_moved(ctx, view, s, release.roll.old, release.endpoints)

    await ctx.until(moved)
    traffic_moved = TrafficMoved(at=ctx.kube.now())
    if release.cluster and release.roll.checks.canary:
        await traffic_split.end(ctx.kube, await ctx.target())
        with suppress(ApiError):
            await (await Meter(ctx, release.cluster).agent()).tell("settle")
    return traffic_moved


class DrainOldCluster(Data):
    release: Release
    window: Window | None
    """None if the new version is not to be judged."""
    traffic_left_at: datetime


@activity("Move clients off the old pods, and let their requests finish")
async def drain_old_cluster(ctx: Context, order: DrainOldCluster) -> Judged | None:
    """Going back is still cheap, so the new version is judged meanwhile."""
    roll, look = order.release.roll, None
    drain, comparison = _drain(ctx, roll, roll.old, order.traffic_left_at), Comparison(ctx, roll, order.release.cluster)

    async def drained(view: View) -> str | None:
        nonlocal look
        with suppress(ApiError, CannotCount):
            look = await comparison.look(look.window if look else order.window) if order.window else None
        if look and look.step.verdict == "failed":
            await meter.record(ctx, look.step)
            raise Failed(look.step.failure())
        return await drain.why_not_quiet(view)

    await ctx.until(drained, poll=0.1)
    return await meter.record(ctx, look.step) if look and not ctx.lock.holder.fact(Judged) else None


def _drain(ctx: Context, roll: Roll, cluster: ObjectRef, traffic_left_at: datetime) -> Drain:
    return Drain(ctx, cluster, traffic_left_at + timedelta(seconds=roll.linger), roll.checks.idle_check)


class CommitRollout(Data):
    release: Release
    moved: TrafficMoved
    drained: DrainEnded


@activity("Commit: check once more that no traffic can reach the old cluster")
async def commit_rollout(ctx: Context, order: CommitRollout) -> Committed:
    if committed := ctx.lock.holder.fact(Committed):
        return committed
    roll, new, s = order.release.roll, order.release.cluster, await ctx.look()
    assert new
    if why := await endpoints.why_not_moved(ctx, ctx.kube, s, roll.old, 1):
        raise Failed(f"{roll.old.name} cannot be deleted: {why}")
    unused = [cluster for cluster in await endpoints.unused_clusters(ctx, s) if ObjectRef.of(cluster) == roll.old]
    committed = await _choose_to_delete(ctx, s, [*map(ObjectRef.of, unused)], keep=[roll.old, new])
    owed: list[AnyCleanup] = [DeletePods(stop=committed.stop, target_runs_on=True), StopAgent(cluster=new)]
    ctx.lock.commit([*owed, KeepOldSpec()] if roll.ours else owed)
    await ctx.lock.save(order.moved, order.drained, committed)
    return committed


async def _choose_to_delete(
    ctx: Context, s: Snapshot, unused: list[ObjectRef], keep: list[ObjectRef | None]
) -> Committed:
    """Gives back to KubeRay those of `keep` that are in use."""
    for cluster in (cluster for cluster in keep if cluster and cluster not in unused):
        await remove_our_marks(ctx.kube, ctx.op.query(cluster), cluster.uid)
    names = {cluster.name for cluster in unused}
    listed = [pod for pod in s.pods if label(pod, ray.CLUSTER) in names]
    stop = Stop(holds=unused, pods=[ray.selector(names)] if names else [])
    return Committed(stop=stop, at=ctx.kube.now(), pods=len(listed), gpus=pods.gpus_held(listed))


@activity("Keep the old spec for `changeover undo`")
async def keep_old_spec(ctx: Context, order: KeepOldSpec) -> None:
    """For a change in place, this is the commit point."""
    if ctx.lock.holder.phase is Phase.PREPARING:
        ctx.lock.commit([order])
        await ctx.lock.save()
    with suppress(Gone, Superseded):
        await (await Specs.load(ctx)).remember(ctx)


@activity("Go back")
async def go_back(ctx: Context, _: GoBack) -> None:
    """If the new cluster has had traffic, it gets the care that the old one would have."""
    if not (back := ctx.lock.holder.owed(GoBack)):
        return  # an earlier attempt ended it, and lost only the reply to its last save
    if back.stage == "revert":
        await revert.revert(ctx, back)
        back.stage = "move traffic"
        await ctx.lock.save()
    if back.leaving and back.stage == "move traffic":
        await _await_traffic_back(ctx, back, back.leaving)
        back.stage, back.left_at = "drain", ctx.kube.now()
        await ctx.lock.save()
    learned: list[AnyFact] = []
    if back.leaving and back.left_at:
        deadline = back.left_at + timedelta(seconds=back.roll.checks.drain_seconds)
        learned.append(DrainEnded(drained=await _drain(ctx, back.roll, back.leaving, back.left_at).until(deadline)))
    if back.roll.effect == "new cluster":
        learned += await _delete_unused_clusters(ctx, back)
    elif back.reverted_at:
        learned.append(WentBack(cluster=back.roll.old.name))
    await ctx.lock.save(*learned)


async def _await_traffic_back(ctx: Context, back: GoBack, leaving: ObjectRef) -> None:
    async def moved(view: View) -> str | None:
        return await endpoints.why_not_moved(ctx, view, await ctx.look(view), leaving, 1)

    with suppress(Gone):
        # On our own way back there is nowhere else to go, so there is no deadline.
        if waiting := await ctx.until(moved, math.inf if back.reverted_at else back.roll.checks.drain_seconds):
            ctx.note(f"{back.roll.old.name} was left to KubeRay's own timer: {waiting}")
            back.leaving = None


async def _delete_unused_clusters(ctx: Context, back: GoBack) -> list[AnyFact]:
    """Leaves the deletion as the next cleanup."""
    try:
        s = await ctx.look()
    except Gone:
        for cluster in filter(None, [back.roll.old, back.new]):
            await remove_our_marks(ctx.kube, ctx.op.query(cluster), cluster.uid)
        return []
    await traffic_split.end(ctx.kube, s.target)
    for cluster in filter(None, [back.roll.old, back.new]):
        await ctx.stop_agent(cluster, "Drain")
    unused = [ObjectRef.of(c) for c in await endpoints.unused_clusters(ctx, s) if revert.is_ours_to_delete(back, c)]
    runs = back.reverted_at and await revert.runs_again(
        ctx, back.roll, s.target, UNTOUCHED_SECONDS, send=back.unforeseen
    )
    committed = await _choose_to_delete(ctx, s, unused, keep=[back.roll.old, back.new])
    ctx.lock.holder.cleanups = [DeletePods(stop=committed.stop, target_runs_on=True)]
    return [committed, WentBack(cluster=back.roll.old.name)] if runs else [committed]
