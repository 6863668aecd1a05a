"""The end of a rollout, forwards or backwards: one cluster, the right spec, and none of our fields left."""

import time
from contextlib import suppress
from datetime import datetime

from changeover import names
from changeover.activities.drain import remove_gate, services, start_agent, why_not_moved
from changeover.api.errors import Failed, Refused
from changeover.execution.activity import Context, step
from changeover.kinds import Snapshot, is_suspended, pods, ray, rayservice
from changeover.kube.client import ApiError
from changeover.kube.snapshot import Gone, target_query
from changeover.kube.view import View
from changeover.lock.sweep import remove_our_marks, ungate
from changeover.objects import Obj, dig, label, name, now
from changeover.plans import serve
from changeover.plans.guard import guarded
from changeover.records import ObjectRef, Stop
from changeover.redaction import redact
from changeover.serving.specs import Specs, Superseded, has_spec
from changeover.stopping import teardown
from changeover.words import some

KUBERAY_SECONDS = 10.0
"""How long we wait for KubeRay to react before taking it to be down."""
UNTOUCHED_SECONDS = 60.0
"""How long going back waits for the applications of an old cluster that the rollout never changed."""


@step("Commit: check once more that no traffic can reach the cluster", stored_as="condemn")
async def choose_clusters_to_delete(ctx: Context) -> None:
    op, roll = ctx.op, ctx.op.roll
    if op.plan.stop:
        return
    doomed: list[ObjectRef] = []
    try:
        s = await ctx.look()
    except Gone:
        if not roll.back:
            raise
    else:
        why = await why_not_moved(ctx, ctx.kube, s, roll.leaving, 1) if roll.leaving else None
        if why and not roll.back and not is_suspended(s.target):
            raise Failed(f"{roll.old.name} cannot be deleted: {why}")
        doomed = await _unused(ctx, s)
        lost = [pod for pod in s.pods if label(pod, ray.CLUSTER) in {pin.name for pin in doomed}]
        op.stopped.pods += len(lost)
        op.stopped.gpus += pods.gpus_held(lost)
        if roll.reverted_at and not await _runs_again(ctx, s.target, UNTOUCHED_SECONDS, send=roll.unforeseen):
            roll.reverted_at = None
    for pin in (pin for pin in (roll.old, roll.new) if pin and pin not in doomed):
        await remove_our_marks(ctx.kube, op.query(pin), pin.uid)
    selectors = [ray.selector(pin.name for pin in doomed)] if doomed else []
    op.plan.stop, op.phase, op.stopped.committed_at = Stop(holds=doomed, pods=selectors), "committed", now()
    await ctx.save()


async def _unused(ctx: Context, s: Snapshot) -> list[ObjectRef]:
    """The clusters that are neither active, pending nor selected, of those that this rollout has to answer for."""
    roll = ctx.op.roll
    selected = (dig(service, "spec", "selector", ray.CLUSTER) for service in await services(ctx, ctx.kube))
    used = {rayservice.active(s.target), rayservice.pending(s.target), *selected}

    def ours(cluster: Obj) -> bool:
        if ObjectRef.of(cluster) == roll.leaving or (ObjectRef.of(cluster) == roll.new and not roll.opened):
            return True
        # Reverting a spec makes KubeRay start a third cluster, which never gets as far as serving.
        made = datetime.fromisoformat(cluster["metadata"]["creationTimestamp"])
        return bool(roll.reverted_at and made >= roll.reverted_at.replace(microsecond=0))

    return [ObjectRef.of(cluster) for cluster in s.parts if name(cluster) not in used and ours(cluster)]


@step("Go back")
async def turn_back(ctx: Context) -> None:
    op, roll = ctx.op, ctx.op.roll
    if roll.back:
        return
    try:
        if roll.saved and not roll.final:
            await _revert(ctx)
    except Superseded:
        await _step_aside(ctx)
    except Gone:
        roll.leaving = None
    if roll.saved and roll.leaving != roll.old:
        await ctx.stop_agent(roll.old, "Drain")
    roll.back, roll.enough, roll.left_at, roll.deadline = True, 1, None, None
    op.result.stopped = None
    await ctx.save()


async def _revert(ctx: Context) -> None:
    roll = ctx.op.roll
    if not roll.ours:
        raise Superseded
    specs = await Specs.load(ctx)
    if roll.effect == "in place":
        service = await specs.apply(ctx, specs.before)
        await observed(ctx)  # or a pass of KubeRay's that is under way could still send the new configuration
        if await _runs_again(ctx, service, ctx.left(min(600, roll.ready_timeout + 60)), send=True):
            roll.reverted_at = now()
        return
    service = await ctx.target()
    specs.check(service)
    if not roll.reverted_at:
        if has_spec(service, specs.before) and (roll.new or rayservice.pending(service)):
            raise Superseded  # someone else put it back, and KubeRay is acting on that
        if has_spec(service, specs.after) and not _switched(ctx, service):
            # KubeRay may be about to switch. Once it has seen the gate again, it either has or will not.
            await specs.shut_gate(ctx, replacing=specs.after)
        if not has_spec(service, specs.withheld):  # with which KubeRay cannot switch, and may write no status
            service = await observed(ctx)
        roll.reverted_at, roll.leaving = now(), roll.new if _switched(ctx, service) else None
        await ctx.save()
    await (_reinstate(ctx, specs) if roll.leaving else _withdraw(ctx, specs))


def _switched(ctx: Context, service: Obj) -> bool:
    return bool(ctx.op.roll.new and rayservice.active(service) == ctx.op.roll.new.name)


async def observed(ctx: Context) -> Obj:
    """The RayService, once KubeRay has seen its spec or is plainly not running."""
    service: Obj = {}

    async def seen(view: View) -> str | None:
        service.update(await ctx.target(view))
        return None if rayservice.observed(service) else "waiting for KubeRay"

    await ctx.until(seen, KUBERAY_SECONDS)
    return service


async def _withdraw(ctx: Context, specs: Specs) -> None:
    """Before the switch. KubeRay promotes any pending cluster that turns ready, so its pods go first."""
    op, roll = ctx.op, ctx.op.roll
    s = await ctx.look()
    if cluster := next((c for c in s.parts if name(c) == rayservice.pending(s.target)), None):
        roll.new = ObjectRef.of(cluster)
        await ctx.save()
        await teardown.delete_with_pods(ctx, [roll.new], [ray.pod_selector(cluster)])
    if has_spec(s.target, specs.frozen) or not has_spec(s.target, specs.before):
        await specs.apply(ctx, specs.frozen)
        await _name_pending(ctx, None)
    if roll.new:
        await remove_our_marks(ctx.kube, op.query(roll.new), roll.new.uid)
    await specs.apply(ctx, specs.before)


async def _reinstate(ctx: Context, specs: Specs) -> None:
    """After the switch. Named as pending, the old cluster is promoted again in KubeRay's usual way."""
    op, roll = ctx.op, ctx.op.roll
    assert roll.new
    await teardown.detach(ctx, roll.new)
    await specs.apply(ctx, specs.before)  # first, or the old cluster would be sent the new Serve config
    await _name_pending(ctx, roll.old.name)
    # A change to the status alone does not wake KubeRay. One to a cluster that it owns does.
    nudge = {"metadata": {"annotations": {names.HOLD: "going back"}}}
    await ctx.kube.edit(op.query(roll.new), roll.new.uid, lambda _: nudge)
    await start_agent(ctx, roll.new)


async def _name_pending(ctx: Context, cluster: str | None) -> None:
    def change(service: Obj) -> Obj | None:
        if cluster == rayservice.active(service) or (cluster or "") == rayservice.pending(service):
            return None
        return {"status": {"pendingServiceStatus": {"rayClusterName": cluster} if cluster else None}}

    await ctx.kube.edit(target_query(ctx.op.result.target, ctx.op.namespace), ctx.op.uid, change)


async def _runs_again(ctx: Context, service: Obj, timeout: float, *, send: bool) -> bool:
    """Waits for the old cluster to run the old applications and no other, and leaves a note if it does not."""
    not_failed_at = time.monotonic()

    async def running(view: View) -> str | None:
        nonlocal send, not_failed_at
        config = serve.config(service["spec"])
        try:
            if not (cluster := await ctx.reach(ctx.op.roll.old, view)):
                return "it has no head"
            if send:
                await cluster.deploy(config)
                send = False
            status = await cluster.serve()
        except ApiError as error:
            return str(error)
        if not (failed := serve.in_status(status, "DEPLOY_FAILED")):
            not_failed_at = time.monotonic()
        elif time.monotonic() - not_failed_at > KUBERAY_SECONDS:  # too long to be left over from the new configuration
            raise Failed(redact(some(failed), service))
        return redact(some(serve.not_running(config, status)), service) or None

    try:
        waiting = await ctx.until(running, timeout, poll=0.25)
    except (Failed, Refused) as error:
        waiting = str(error)
    if waiting:
        ctx.op.note(f"the old spec has been put back, but not all of its applications run: {waiting}")
    return not waiting


async def _step_aside(ctx: Context) -> None:
    """The spec is someone else's. Takes our gate out of it, and finds the cluster that has lost its traffic."""
    op, roll = ctx.op, ctx.op.roll
    op.note("its spec is someone else's now, and was left as they wrote it")

    roll.leaving = None
    with suppress(Gone):
        await ungate(ctx.kube, await ctx.target())
        service = await observed(ctx)
        pending = rayservice.pending(service)
        newest = roll.new and not roll.ours and roll.new.name == (pending or rayservice.active(service))
        # A rejected cluster that is still pending stays shut out for as long as the service asks to be guarded.
        if newest and not (pending and roll.rejected and guarded(service)):
            with suppress(ApiError):
                await remove_gate(ctx, service)
        if roll.old.name != rayservice.active(service):
            roll.leaving = roll.old
