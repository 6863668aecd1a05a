"""A rollout in steps, for a cluster with no room for two: workers are added to the new one as they leave the old."""

import asyncio
from collections import Counter

from changeover.activities.rollout import Release
from changeover.api.errors import Failed
from changeover.api.results import Data
from changeover.execution.activity import activity
from changeover.execution.context import Context
from changeover.kinds import pods, ray, rayservice
from changeover.kube.client import ApiError
from changeover.kube.view import View
from changeover.lock.cleanups import GoBack
from changeover.lock.facts import WorkersRemoved
from changeover.objects import label, name
from changeover.plans import moves, serve
from changeover.plans.stepping import GOING_BACK, new_workers
from changeover.records import ObjectRef, Removal, Size, Stepping
from changeover.redaction import redact
from changeover.serving import removal
from changeover.serving.candidate import Candidate
from changeover.serving.hand_back import new_counts
from changeover.serving.meter import Comparison, Meter, Window
from changeover.serving.probes import Prober
from changeover.serving.side import Side, set_counts
from changeover.serving.specs import Specs
from changeover.serving.transfer import Transfer
from changeover.stopping import teardown
from changeover.words import count, some

STUCK_SECONDS = 1.5
"""The wait for a node may be long, and each look asks both clusters for their status."""


@activity("Begin the steps: hold the old cluster at its size")
async def begin_steps(ctx: Context, release: Release) -> None:
    assert release.cluster
    back = ctx.lock.owe(GoBack(roll=release.roll, new=release.cluster))
    if not back.stepping:
        back.stepping = await _measure(ctx, release)
        await ctx.lock.save()
    await teardown.detach(ctx, release.cluster)  # or KubeRay would delete it, serving, if someone changed the spec
    if back.stepping.removal:
        await removal.end_removal(ctx, back.stepping)
        await ctx.lock.save()
    transfer = await Transfer.load(ctx)
    await transfer.old.look(await ctx.look())
    await transfer.old.set_workers(transfer.old.full.workers)
    await transfer.old.resize(transfer.old.full.replicas, release.roll.checks.drain_seconds)
    if not release.roll.limits:
        why = f"there is no room for the whole new cluster, so it goes on in steps; {GOING_BACK}"
        ctx.note(why)
        await ctx.announce("RolloutInSteps", why)


async def _measure(ctx: Context, release: Release) -> Stepping:
    """Its first removal withdraws the new pods that have no node."""
    assert release.cluster and release.limits
    s, specs = await ctx.look(), await Specs.load(ctx)
    old, new = (Side(ctx, ref, Size(workers={}), {}) for ref in (release.roll.old, release.cluster))
    for side in (old, new):
        await side.look(s)
    if old.why_unknown:
        raise ApiError(503, old.why_unknown)
    size = old.placement.size()
    pending = [pod for pod in new.placement.workers if pods.unscheduled(pod)]
    kept = Counter(label(pod, ray.GROUP) for pod in new.placement.workers if not pods.unscheduled(pod))
    leaves = Size(workers={group: kept[group] for group in new.placement.asked})
    return Stepping(
        limits=release.limits,
        new=release.cluster,
        old_size=size,
        new_size=Size(workers=new_workers(specs.after, size)),
        densest=moves.densest(old.placement.cluster(size)),
        old_counts=ray.counts(old.placement.raycluster["spec"]),
        removal=Removal(cluster=new.ref, pods=[*map(ObjectRef.of, pending)], leaves=leaves, drained=True),
    )


@activity("Check that our agent can choose which replicas stop")
async def check_agent(ctx: Context, release: Release) -> None:
    agent = await Meter(ctx, release.roll.old).agent()
    await agent.tell("nodes", leaving=[], gone=[])

    async def obeys(_: View) -> str | None:
        report = await agent.report()
        if "error" in report:
            raise Failed(f"our agent does not work on this Ray ({report['error']}), so it cannot go in steps")
        return None if report.get("leaving") == [] else "it has not answered"

    await ctx.until(obeys, poll=0.2)


class Growth(Data):
    joining: list[str] = []
    """The new pods that serve and have been probed, and get no traffic yet."""
    is_complete: bool = False
    endpoints: int = 0


@activity("Add new workers, and wait until they serve")
async def add_workers(ctx: Context, release: Release) -> Growth:
    """Returns when there are new pods to judge, or old workers can go, or the new cluster is whole."""
    candidate, prober = await Candidate.load(ctx, release.roll, release.cluster), await Prober.load(ctx, release.roll)
    transfer = await Transfer.load(ctx)

    async def grown(view: View) -> str | None:
        await candidate.look(view)
        await transfer.look(view)
        if failed := serve.in_status(transfer.new.placement.status, "DEPLOY_FAILED"):
            raise Failed(redact(some(failed), transfer.s.target))
        if await transfer.add_workers():
            view.forget()
            return "asking for workers"
        if waiting := transfer.new.why_unknown or await _learn_sizes(transfer):
            return waiting
        if await transfer.add_replicas():
            return "asking for replicas"
        if waiting := transfer.why_still_growing():
            return waiting
        if transfer.joining() or transfer.is_complete:
            return await prober.check(transfer.joining()) if transfer.serving() else "no new pod can take traffic yet"
        if await transfer.workers_to_remove(transfer.stepping.limits.unavailable):
            return None
        if not await transfer.add_workers(across_groups=True):
            await asyncio.sleep(STUCK_SECONDS)
        return transfer.why_stuck()

    await ctx.until(grown, poll=0.5)
    joining = [name(pod) for pod in transfer.joining()]
    return Growth(joining=joining, is_complete=transfer.is_complete, endpoints=len(transfer.serving()))


async def _learn_sizes(transfer: Transfer) -> str | None:
    """The new version's code may set them, so they are known only once its head has imported it."""
    new, status = transfer.new, transfer.new.placement.status
    if new.full.replicas:
        return None
    apps = serve.applications(status)
    if len(apps) < len(new.config["applications"]) - 1 or not all(app["deployments"] for app in apps.values()):
        return "waiting for the new head to import the applications"
    in_use = {key: transfer.old.full.replicas.get(serve.title(key), 0) for key in serve.deployments(status)}
    warm = {serve.title(key): max(n, serve.least(status, key)) for key, n in serve.warm_targets(in_use, status).items()}
    new.full.replicas = new.placement.asked_replicas | warm
    await transfer.ctx.lock.save()
    if len(new.full.replicas) > 1:  # from here they grow in proportion
        placed = new.placement.placed()
        await new.resize(placed if new.cluster().can_serve(placed) else dict.fromkeys(new.full.replicas, 1))
    return "sizing the new deployments"


class SendTraffic(Data):
    joining: list[str]


@activity("Send traffic to the new workers")
async def send_traffic(ctx: Context, order: SendTraffic) -> Window:
    transfer = await Transfer.load(ctx)
    comparison = Comparison(ctx, transfer.roll, transfer.new.ref)
    new_at_start, old_at_start = await comparison.read()
    await _note_traffic_split(ctx, transfer)
    async with View(ctx.kube) as view:
        await transfer.look(view)
    chosen = await transfer.route([pod for pod in transfer.new.placement.pods if name(pod) in order.joining])
    await comparison.rebalance()
    ready = Counter(label(pod, ray.CLUSTER) for pod in {name(pod): pod for pod in chosen if pods.ready(pod)}.values())
    running = sum(map(pods.running, transfer.new.placement.workers))
    return Window(
        name=f"with {running} of {count(sum(transfer.new.full.workers.values()), 'worker')}",
        new_pods=ready[transfer.new.ref.name],
        old_pods=ready[transfer.old.ref.name],
        new_at_start=new_at_start,
        old_at_start=old_at_start,
    )


async def _note_traffic_split(ctx: Context, transfer: Transfer) -> None:
    if not (back := ctx.lock.owe(GoBack(roll=transfer.roll))).traffic_split:
        back.traffic_split = True
        await ctx.lock.save()


class RemoveWorkers(Data):
    removed: int
    """How many have gone in earlier steps."""


@activity("Drain old workers, and remove them")
async def remove_workers(ctx: Context, order: RemoveWorkers) -> WorkersRemoved:
    """As many as the limits allow, which is none if the new cluster has lost capacity since it was judged."""
    transfer = await Transfer.load(ctx)
    stepping, checks = transfer.stepping, transfer.roll.checks
    done = ctx.lock.holder.fact(WorkersRemoved) or WorkersRemoved(cutting_accepted=checks.drain_timeout is not None)
    if not stepping.removal and done.workers == order.removed:
        async with View(ctx.kube) as view:
            await transfer.look(view)
        is_gated = rayservice.pending(transfer.s.target) == transfer.new.ref.name
        if is_gated and (workers := await transfer.workers_to_remove(stepping.limits.unavailable)):
            await _note_traffic_split(ctx, transfer)
            await transfer.begin_removal(workers)
    if stepping.removal and not stepping.removal.drained:
        done.cut = await removal.drain(transfer, stepping.removal) or done.cut
        stepping.removal.drained = True
        await ctx.lock.save(done)
    if stepping.removal:
        done.workers += len(stepping.removal.pods)
        await removal.end_removal(ctx, stepping)
        await ctx.lock.save(done)
    return done


@activity("Give the new cluster your own worker counts")
async def end_steps(ctx: Context, _: Data) -> None:
    transfer = await Transfer.load(ctx)
    await set_counts(ctx, transfer.new.ref, new_counts(transfer))
