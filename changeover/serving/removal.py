"""Removes some of a serving cluster's workers: traffic leaves them, their requests finish, and only then do they go."""

from contextlib import suppress
from datetime import timedelta

from changeover.execution.context import Context
from changeover.kinds import ray
from changeover.kube import traffic_split
from changeover.kube.client import ApiError, in_batches
from changeover.kube.view import View
from changeover.lock.sweep import remove_our_marks
from changeover.objects import Obj, dig, name, query, uid
from changeover.records import ObjectRef, Removal, Roll, Stepping
from changeover.serving import endpoints
from changeover.serving.drain import Drain
from changeover.serving.meter import Meter
from changeover.serving.side import Side, exactly, set_counts
from changeover.serving.specs import KUBERAY_SECONDS
from changeover.serving.transfer import Transfer
from changeover.stopping import teardown
from changeover.words import some


async def drain(transfer: Transfer, removal: Removal) -> str | None:
    """Returns what was still open at the deadline."""
    ctx = transfer.ctx
    if not removal.left_at:
        await _take_out_of_traffic(transfer, removal)
        removal.left_at = ctx.kube.now()
        await ctx.lock.save()
    return await let_requests_finish(ctx, transfer.source, removal, transfer.roll)


async def let_requests_finish(ctx: Context, side: Side, removal: Removal, roll: Roll) -> str | None:
    """For pods that have lost their traffic: first their proxies' requests, and then their replicas'."""
    assert removal.left_at
    kept_until, deadline = (removal.left_at + timedelta(seconds=s) for s in (roll.linger, roll.checks.drain_seconds))
    cut = None
    if removal.nodes:
        cut = (await Drain(ctx, removal.cluster, kept_until, roll.checks.idle_check, removal).until(deadline)).cut
    if not removal.ends_traffic:
        left = (deadline - ctx.kube.now()).total_seconds()
        cut = await _stop_replicas(ctx, side, removal, roll.checks.drain_seconds, left) or cut
    return cut


async def _take_out_of_traffic(transfer: Transfer, removal: Removal) -> None:
    ctx, source, leaving = transfer.ctx, transfer.source, list(removal.pods)
    async with View(ctx.kube) as view:
        await transfer.look(view)
    await transfer.route([])
    if removal.ends_traffic:
        await traffic_split.select_head(ctx.kube, transfer.s.target, transfer.target.ref.name)
        leaving += [ObjectRef.of(source.placement.head)] if source.placement.head else []
    await ctx.until(lambda view: endpoints.why_not_unlisted(view, transfer.s.target, leaving))


async def _stop_replicas(
    ctx: Context, side: Side, removal: Removal, drain_seconds: float, timeout: float
) -> str | None:
    """Other pods' proxies send requests to them too, and Serve lets those finish. Our agent has it choose these."""

    async def stopped(view: View) -> str | None:
        await side.look(await ctx.look(view))
        placement = side.placement
        leaving = [pod for pod in placement.pods if ObjectRef.of(pod) in removal.pods]
        if not (left := [key for pod in leaving for key, _ in placement.replicas_on(pod)]):
            return side.why_unknown if leaving else None
        if placement.placed(leaving) and side.may_deploy:
            if side.is_held(drain_seconds):
                await side.resize(removal.leaves.replicas, drain_seconds)
            else:
                await side.hold(drain_seconds)
        return f"the requests of {some(dict.fromkeys(left))}"

    return await ctx.until(stopped, max(timeout, KUBERAY_SECONDS), poll=0.25)


async def end_removal(ctx: Context, stepping: Stepping) -> None:
    """For the one that the lock holds, whose pods have no more work."""
    assert stepping.removal
    await delete_workers(ctx, stepping.removal)
    stepping.removal = None


async def delete_workers(ctx: Context, removal: Removal) -> None:
    """KubeRay must know which pods are meant before they go. Otherwise it replaces them, and then deletes any pod.

    Only a pod's first delete sets its grace, so ours comes first, and a finalizer keeps the pod until KubeRay knows.
    """

    async def leaving(view: View | None = None) -> list[Obj]:
        return [pod for pod in await ctx.cluster_pods(removal.cluster, view) if ObjectRef.of(pod) in removal.pods]

    async def gone(view: View) -> str | None:
        return teardown.left_over(ctx, await leaving(view))

    if removal.nodes:
        with suppress(ApiError):
            await (await Meter(ctx, removal.cluster).agent()).tell("nodes", leaving=[], gone=removal.nodes)
    listed, cluster = await leaving(), await ctx.kube.get(ctx.op.query(removal.cluster), removal.cluster.uid)
    await in_batches(teardown.add_finalizer(ctx, ObjectRef.of(pod), pod) for pod in listed)
    await teardown.delete_pods(ctx.kube, [cluster] if cluster else [], listed)
    await set_counts(ctx, removal.cluster, _naming(listed, removal.leaves.workers))
    await ctx.until(lambda view: _why_not_seen(ctx, view, removal.cluster), KUBERAY_SECONDS)
    await in_batches(remove_our_marks(ctx.kube, query(pod), uid(pod)) for pod in listed)
    await ctx.until(gone)
    await set_counts(ctx, removal.cluster, _naming([], removal.leaves.workers))


def _naming(listed: list[Obj], workers: dict[str, int]) -> dict[str, Obj]:
    counts = exactly(workers)
    for group, fields in counts.items():
        named = [name(pod) for pod in listed if dig(pod, "metadata", "labels", ray.GROUP) == group]
        fields["scaleStrategy"] = {"workersToDelete": named} if named else {}
    return counts


async def _why_not_seen(ctx: Context, view: View, cluster: ObjectRef) -> str | None:
    for obj in await view.list(ctx.op.query(cluster)):
        wanted = sum(map(ray.group_size, ray.worker_groups(obj["spec"]).values()))
        if dig(obj, "status", "desiredWorkerReplicas", default=0) != wanted:
            return "waiting for KubeRay"
    return None
