"""Replaces some of a RayService's workers within the cluster that serves, to get them off a node."""

import json
from collections import Counter
from contextlib import suppress

from changeover.api.errors import Failed
from changeover.api.results import Data, Drained
from changeover.execution.activity import activity
from changeover.execution.context import Context
from changeover.kinds import pods, ray, rayservice
from changeover.kube import secrets
from changeover.kube.client import ApiError, in_batches
from changeover.kube.snapshot import Gone
from changeover.kube.view import View
from changeover.lock.cleanups import RemoveSurplus
from changeover.lock.facts import DrainEnded
from changeover.lock.record import Phase
from changeover.objects import Obj, label, uid
from changeover.plans import serve
from changeover.records import Move, ObjectRef, Removal, Size
from changeover.redaction import redact
from changeover.serving import drain, endpoints, removal
from changeover.serving.side import Side, set_counts
from changeover.serving.specs import KUBERAY_SECONDS
from changeover.words import some


async def _look(ctx: Context, move: Move) -> Side:
    """If someone has begun a rollout meanwhile, the Serve config in the spec is no longer this cluster's."""
    s = await ctx.look()
    spec = s.target["spec"]
    if rayservice.pending(s.target) or rayservice.active(s.target) != move.roll.old.name:
        spec = json.loads((await secrets.load(ctx.kube, ctx.op.namespace, ctx.op.uid, "specs")).get("moving", "{}"))
    await (side := Side(ctx, move.roll.old, Size(workers={}), serve.config(spec))).look(s)
    return side


def _among(listed: list[Obj], chosen: list[ObjectRef]) -> list[Obj]:
    return [pod for pod in listed if ObjectRef.of(pod) in chosen]


@activity("Add workers in place of those that must move")
async def add_replacements(ctx: Context, move: Move) -> None:
    """Returns when the other pods alone have all the replicas that were serving."""
    if not (owed := ctx.lock.holder.owed(RemoveSurplus)):
        service = await ctx.target()
        await secrets.save(ctx.kube, service, "specs", {"moving": json.dumps(service["spec"])})
    side = await _look(ctx, move)
    if side.why_unknown:
        raise ApiError(503, side.why_unknown)
    if not owed:
        counts, workers = ray.counts(side.placement.raycluster["spec"]), [*map(uid, side.placement.workers)]
        owed = ctx.lock.owe(RemoveSurplus(move=move, size=side.placement.size(), counts=counts, workers=workers))
        await ctx.lock.save()
    size, groups = owed.size, Counter(label(pod, ray.GROUP) for pod in _among(side.placement.workers, move.pods))
    await side.set_workers({group: n + groups[group] for group, n in size.workers.items()})
    await drain.start_agent_early(ctx, side.ref)

    async def replaced(view: View) -> str | None:
        await side.look(s := await ctx.look(view))
        placement, leaving = side.placement, _among(side.placement.workers, move.pods)
        if failed := serve.in_status(placement.status, "DEPLOY_FAILED"):
            raise Failed(redact(some(failed), s.target))
        # Ray may put a new replica on a pod that is leaving, and that one needs a replacement too.
        wanted = {key: min(n + placement.placed(leaving)[key], 3 * n) for key, n in size.replicas.items()}
        if side.may_deploy and any(placement.asked_replicas.get(key, 0) < n for key, n in wanted.items()):
            await side.resize(wanted, move.roll.checks.drain_seconds)
        staying = sum((placement.serving_on(pod) for pod in placement.pods if pod not in leaving), Counter[str]())
        if not (short := Counter(size.replicas) - staying):
            return None
        late = some(pods.why_not_ready(pod) for pod in placement.workers if not pods.ready(pod))
        return side.why_unknown or late or f"starting replicas of {some(short)}"

    await ctx.until(replaced, poll=0.5)


@activity("Commit: drain the old workers, and remove them")
async def commit_move(ctx: Context, _: Data) -> DrainEnded | None:
    if not (owed := ctx.lock.holder.owed(RemoveSurplus)):
        raise Failed("its Lease was deleted meanwhile")
    ctx.lock.commit([owed])
    await ctx.lock.save()
    return await remove_surplus.function(ctx, owed)


@activity("Drain the surplus workers, and remove them")
async def remove_surplus(ctx: Context, order: RemoveSurplus) -> DrainEnded | None:
    owed, cluster = ctx.lock.owe(order), order.move.roll.old
    with suppress(Gone, Failed):  # if the cluster has gone, so have its pods
        if not owed.removal:
            owed.removal = await _choose(ctx, owed)
            await ctx.lock.save()
        if not owed.removal.drained:
            await _drain(ctx, owed.move, owed.removal)
    if owed.removal:
        await removal.delete_workers(ctx, owed.removal)
    await set_counts(ctx, cluster, owed.counts)
    await ctx.stop_agent(cluster, "Drain")
    with suppress(Gone, Failed):
        if not (side := await _look(ctx, owed.move)).why_unknown:
            await side.deploy(side.config)
    return ctx.lock.holder.fact(DrainEnded)


async def _choose(ctx: Context, owed: RemoveSurplus) -> Removal:
    """Past the commit point, the old workers. Before it, the new ones, once KubeRay has made them all."""
    side = await _look(ctx, owed.move)

    async def made(view: View) -> str | None:
        await side.look(await ctx.look(view))
        return "waiting for KubeRay" if len(side.placement.workers) < sum(side.placement.asked.values()) else None

    await ctx.until(made, KUBERAY_SECONDS)
    listed = side.placement.workers
    if ctx.lock.holder.phase is Phase.COMMITTED:
        leaving = _among(listed, owed.move.pods)
    else:
        added = sorted((pod for pod in listed if uid(pod) not in owed.workers), key=pods.ready)
        surplus = Counter(side.placement.asked) - Counter(owed.size.workers)
        leaving = [pod for g, n in surplus.items() for pod in [p for p in added if label(p, ray.GROUP) == g][:n]]
    nodes = side.placement.nodes(leaving)
    return Removal(cluster=side.ref, pods=[*map(ObjectRef.of, leaving)], nodes=nodes, leaves=owed.size)


async def _drain(ctx: Context, move: Move, leaving: Removal) -> None:
    """The serve Service selects a label that KubeRay sets on a worker once, and never looks at again."""
    side, began = await _look(ctx, move), ctx.kube.now()
    if not leaving.left_at:
        unlabel = {"metadata": {"labels": {ray.SERVE: "false"}}}
        await in_batches(ctx.kube.send_patch(pod, unlabel) for pod in _among(side.placement.workers, leaving.pods))
        service = await ctx.target()
        await ctx.until(lambda view: endpoints.why_not_unlisted(view, service, leaving.pods))
        leaving.left_at = ctx.kube.now()
        await ctx.lock.save()
    cut, leaving.drained = await removal.let_requests_finish(ctx, side, leaving, move.roll), True
    drained = Drained(seconds=(ctx.kube.now() - began).total_seconds(), forced=bool(cut), cut=cut)
    await ctx.lock.save(DrainEnded(drained=drained, cutting_accepted=move.roll.checks.drain_timeout is not None))
