"""Going back from a rollout in steps: the same transfer, with the two clusters swapped."""

from contextlib import suppress

from changeover.api.errors import Failed
from changeover.execution.context import Context
from changeover.kinds import is_suspended, ray, rayservice
from changeover.kube.client import ApiError
from changeover.kube.view import View
from changeover.lock import rejection
from changeover.lock.cleanups import GoBack
from changeover.lock.facts import Judged
from changeover.objects import Obj, deleting, name, query, uid
from changeover.plans import serve
from changeover.records import Stepping
from changeover.serving import rejected, removal
from changeover.serving.meter import Meter
from changeover.serving.side import set_counts
from changeover.serving.specs import has_spec
from changeover.serving.transfer import Transfer
from changeover.stopping import teardown


async def hand_back(ctx: Context, back: GoBack, stepping: Stepping) -> None:
    """Returns when one cluster has its whole size again, or has been asked for it and the other has no workers left.

    That is the old one, unless KubeRay has switched and the spec is no longer ours to put back.
    """
    if stepping.removal and stepping.removal.drained:
        await removal.end_removal(ctx, stepping)
        await ctx.lock.save()
    transfer, service = await Transfer.load(ctx), await ctx.target()
    if not (is_suspended(service) or deleting(service)):
        await _keep_kuberay_from_switching(ctx, transfer, service)
        await rejected.keep_logs(ctx, stepping.new)
        await _transfer_back(ctx, back, transfer)
    stepping.handed_back = True
    await ctx.lock.save()


async def _keep_kuberay_from_switching(ctx: Context, transfer: Transfer, service: Obj) -> None:
    """With a Serve config that it cannot read, it leaves both clusters and the Services alone."""
    if has_spec(service, transfer.specs.after):
        await transfer.specs.apply(ctx, transfer.specs.withheld)


async def _transfer_back(ctx: Context, back: GoBack, transfer: Transfer) -> None:
    stepping, service = transfer.stepping, await ctx.target()
    counts = stepping.old_counts
    if rayservice.active(service) == stepping.new.name and not transfer.specs.include(service):
        counts = new_counts(transfer)
        transfer.new.config = serve.config(serve.without_gate(service["spec"]))
    else:
        transfer.source, transfer.target = transfer.new, transfer.old
    await _call_off_removal(ctx, transfer)
    if back.traffic_split:  # otherwise neither cluster has lost a worker
        try:
            while await _next_removal(transfer):
                await _remove(transfer)
        except Failed as error:
            ctx.note(f"the capacity could not be handed back in steps: {error}")
    await set_counts(ctx, transfer.target.ref, counts)
    with suppress(Failed):
        await transfer.target.look(s := await ctx.look())
        back.gate_opened = back.gate_opened or rayservice.active(s.target) == stepping.new.name
        if not transfer.target.why_unknown:  # a head that comes later gets it from KubeRay
            await transfer.target.deploy(transfer.target.config)


def new_counts(transfer: Transfer) -> dict[str, Obj]:
    """The user's own, but for those that Ray's autoscaler would have raised by now."""
    config = transfer.specs.after["rayClusterConfig"]
    counts = ray.counts(config)
    for group, size in transfer.stepping.new_size.workers.items():
        counts[group]["scaleStrategy"] = counts[group]["scaleStrategy"] or {}  # as KubeRay writes it
        if size != ray.group_size(ray.worker_groups(config)[group]):
            counts[group]["replicas"] = size
    return counts


async def _call_off_removal(ctx: Context, transfer: Transfer) -> None:
    """If its workers are those that are now to stay."""
    stepping, keeps = transfer.stepping, transfer.target.ref
    if stepping.out_of_traffic == keeps.name:
        stepping.out_of_traffic = None
    if stepping.removal and stepping.removal.cluster == keeps:
        with suppress(ApiError):
            await (await Meter(ctx, keeps).agent()).tell("nodes", leaving=[], gone=[])
        stepping.removal = None


async def _remove(transfer: Transfer) -> None:
    ctx, stepping = transfer.ctx, transfer.stepping
    assert stepping.removal
    if cut := await removal.drain(transfer, stepping.removal):
        ctx.note(f"on the way back, a worker's drain reached its deadline, and cut {cut}")
    stepping.removal.drained = True
    await ctx.lock.save()
    await removal.end_removal(ctx, stepping)
    await ctx.lock.save()


async def _next_removal(transfer: Transfer) -> bool:
    """Grows the target until workers of the source must go, and begins their removal. False if none need to."""
    ctx, stepping = transfer.ctx, transfer.stepping

    async def decided(view: View) -> str | None:
        await transfer.look(view)
        if stepping.removal or is_suspended(transfer.s.target):
            return None
        await _suspend_third_cluster(ctx, transfer)
        await transfer.resend_lost_configs(transfer.source, transfer.target)
        if await transfer.add_workers():
            view.forget()
            return f"adding workers to {transfer.target.ref.name}"
        if joining := transfer.joining():
            await transfer.route(joining)
            view.forget()
            return f"sending traffic to {transfer.target.ref.name}"
        return await _decide(transfer)

    await ctx.until(decided, poll=0.5)
    return bool(stepping.removal) and not is_suspended(transfer.s.target)


async def _decide(transfer: Transfer) -> str | None:
    """None once a removal has begun, or when no more are needed."""
    source, placement = transfer.source.cluster(), transfer.target.placement
    is_out = transfer.stepping.out_of_traffic == transfer.source.ref.name
    if not is_out and _must_leave_at_once(transfer):
        await transfer.begin_removal(source.workers, ends_traffic=True)
        return None
    if transfer.target.why_unknown:
        return transfer.target.why_unknown
    if await transfer.add_replicas():
        return f"asking {transfer.target.ref.name} for replicas"
    if transfer.is_complete:
        return None
    if waiting := transfer.why_still_growing() or await transfer.settle_missing_workers():
        return waiting
    # One worker short only if there is no other way, and more only if no pod is even waiting for room.
    allowed = transfer.stepping.limits.unavailable
    is_full = all(map(placement.serving_on, placement.workers))
    for unavailable in (allowed, max(1, allowed)):
        if workers := await transfer.workers_to_remove(unavailable):
            await transfer.begin_removal(workers)
            return None
    if await transfer.add_workers(across_groups=True):
        return f"adding workers to {transfer.target.ref.name}"
    if is_full and source.workers:
        await transfer.begin_removal(source.workers)
        return None
    return transfer.why_stuck() if source.workers else None


def _must_leave_at_once(transfer: Transfer) -> bool:
    """A version that was judged worse leaves traffic whatever the capacity. One that has none has nothing to lose."""
    judged = transfer.ctx.lock.holder.fact(Judged)
    was_rejected = bool(judged and any(step.verdict == "failed" for step in judged.steps))
    has_traffic = any(map(transfer.takes_traffic, transfer.source.placement.pods))
    return transfer.source is transfer.new and (was_rejected or not has_traffic)


def _third_cluster(service: Obj, parts: list[Obj], stepping: Stepping, old: str) -> Obj | None:
    pending = rayservice.pending(service)
    return next((part for part in parts if name(part) == pending and pending not in (old, stepping.new.name)), None)


async def _suspend_third_cluster(ctx: Context, transfer: Transfer) -> None:
    """KubeRay begins one for someone else's spec. Its pods would take each GPU that a step frees."""
    if third := _third_cluster(transfer.s.target, transfer.s.parts, transfer.stepping, transfer.old.ref.name):
        await teardown.delete_pods(ctx.kube, [third], transfer.s.pods)
        await ctx.kube.edit(query(third), uid(third), lambda obj: None if is_suspended(obj) else _SUSPEND, third)


_SUSPEND = {"spec": {"suspend": True}}


async def let_kuberay_begin_afresh(ctx: Context, stepping: Stepping, old: str) -> None:
    """For someone else's spec. KubeRay then makes a whole new cluster for it, as if we had never begun."""
    s = await ctx.look()
    await rejection.forget_pending(ctx.kube, s.target, stepping.new.name)
    if (third := _third_cluster(s.target, s.parts, stepping, old)) and is_suspended(third):
        await rejection.forget_pending(ctx.kube, s.target, name(third))
        await ctx.kube.delete(query(third), uid(third))
