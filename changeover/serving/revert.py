"""Puts a RayService's old spec back, and makes its old cluster the one that serves."""

import time
from contextlib import suppress
from datetime import datetime, timedelta

from changeover import names
from changeover.api.errors import Failed, Refused, Superseded
from changeover.execution.context import Context
from changeover.kinds import ray, rayservice
from changeover.kube.client import ApiError
from changeover.kube.snapshot import Gone, target_query
from changeover.kube.view import View
from changeover.lock.cleanups import GoBack
from changeover.lock.sweep import remove_our_marks, ungate
from changeover.objects import Obj, name
from changeover.plans import serve
from changeover.plans.guard import guarded
from changeover.records import ObjectRef, Roll, Stepping
from changeover.redaction import redact
from changeover.serving import drain, hand_back, rejected
from changeover.serving.candidate import remove_gate
from changeover.serving.specs import KUBERAY_SECONDS, Specs, await_observed, has_spec
from changeover.stopping import teardown
from changeover.words import some

CLOCK_RESOLUTION = timedelta(seconds=2)
"""A creation time is rounded down to the second, and our reading of the API server's clock may be a second fast."""


async def revert(ctx: Context, back: GoBack) -> None:
    """Sets `back.leaving` to the cluster that has had traffic and is now to lose it, if there is one."""
    try:
        if back.stepping and not back.stepping.handed_back:
            await hand_back.hand_back(ctx, back, back.stepping)
        if back.traffic_split and not back.gate_opened:
            await rejected.leave_traffic(ctx, back)
        if not back.roll.ours:
            raise Superseded
        await (_revert_in_place if back.roll.effect == "in place" else _revert_new_cluster)(ctx, back)
    except Superseded:
        await _leave_spec_to_others(ctx, back)
    except Gone:
        back.leaving = None
    if back.leaving != back.roll.old:
        await ctx.stop_agent(back.roll.old, "Drain")


def is_ours_to_delete(back: GoBack, cluster: Obj) -> bool:
    """For a cluster that is not in use: whether this rollout has to answer for it."""
    if ObjectRef.of(cluster) == back.leaving or (ObjectRef.of(cluster) == back.new and not back.gate_opened):
        return True
    if back.stepping and ObjectRef.of(cluster) == back.stepping.new:
        return True
    # Reverting a spec makes KubeRay start a third cluster, which never gets as far as serving.
    made = datetime.fromisoformat(cluster["metadata"]["creationTimestamp"])
    return bool(back.reverted_at and made >= back.reverted_at - CLOCK_RESOLUTION)


async def _revert_in_place(ctx: Context, back: GoBack) -> None:
    specs = await Specs.load(ctx)
    service = await specs.apply(ctx, specs.before)
    await await_observed(ctx)  # or a pass of KubeRay's that is under way could still send the new configuration
    if await runs_again(ctx, back.roll, service, ctx.left(min(600, back.roll.ready_timeout + 60)), send=True):
        back.reverted_at = ctx.kube.now()


async def _revert_new_cluster(ctx: Context, back: GoBack) -> None:
    specs, service = await Specs.load(ctx), await ctx.target()
    specs.check(service)
    if not back.reverted_at:
        if has_spec(service, specs.before) and (back.new or rayservice.pending(service)) and not back.stepping:
            raise Superseded  # someone else put it back, and KubeRay is acting on that
        if has_spec(service, specs.after) and not _switched(back, service):
            # KubeRay may be about to switch. Once it has seen the gate again, it either has or will not.
            await specs.shut_gate(ctx, replacing=specs.after)
        if not has_spec(service, specs.withheld):  # with which KubeRay cannot switch, and may write no status
            service = await await_observed(ctx)
        back.reverted_at, back.leaving = ctx.kube.now(), back.new if _switched(back, service) else None
        await ctx.lock.save()
    await (_reinstate if back.leaving else _withdraw)(ctx, back, specs)


def _switched(back: GoBack, service: Obj) -> bool:
    return bool(back.new and rayservice.active(service) == back.new.name)


async def _withdraw(ctx: Context, back: GoBack, specs: Specs) -> None:
    """Before the switch. KubeRay promotes any pending cluster that turns ready, so its pods go first."""
    if back.traffic_split:
        await rejected.leave_traffic(ctx, back)
    s = await ctx.look()
    if cluster := next((c for c in s.parts if name(c) == rayservice.pending(s.target)), None):
        back.new = ObjectRef.of(cluster)
        await ctx.lock.save()
        await rejected.keep_logs(ctx, back.new)
        await teardown.delete_with_pods(ctx, [back.new], [ray.pod_selector(cluster)])
    if rayservice.pending(s.target) or not has_spec(s.target, specs.before):
        await specs.apply(ctx, specs.frozen)
        await _name_pending(ctx, None)
    if back.new:
        await remove_our_marks(ctx.kube, ctx.op.query(back.new), back.new.uid)
    await specs.apply(ctx, specs.before)


async def _reinstate(ctx: Context, back: GoBack, specs: Specs) -> None:
    """After the switch. Named as pending, the old cluster is promoted again in KubeRay's usual way."""
    assert back.new
    await teardown.detach(ctx, back.new)
    if back.stepping:  # KubeRay cannot read the Serve config now, and so begins no third cluster, which needs room
        await _name_pending(ctx, back.roll.old.name)
    await specs.apply(ctx, specs.before)  # first, or the old cluster would be sent the new Serve config
    await _name_pending(ctx, back.roll.old.name)
    # A change to the status alone does not wake KubeRay. One to a cluster that it owns does.
    nudge = {"metadata": {"annotations": {names.HOLD: "going back"}}}
    await ctx.kube.edit(ctx.op.query(back.new), back.new.uid, lambda _: nudge)
    await drain.start_agent_early(ctx, back.new)


async def _name_pending(ctx: Context, cluster: str | None) -> None:
    def change(service: Obj) -> Obj | None:
        if cluster == rayservice.active(service) or (cluster or "") == rayservice.pending(service):
            return None
        return {"status": {"pendingServiceStatus": {"rayClusterName": cluster} if cluster else None}}

    await ctx.kube.edit(target_query(ctx.op.target, ctx.op.namespace), ctx.op.uid, change)


async def runs_again(ctx: Context, roll: Roll, service: Obj, timeout: float, *, send: bool) -> bool:
    """Waits for the old cluster to run the old applications and no other, and leaves a note if it does not."""
    not_failed_at = time.monotonic()

    async def running(view: View) -> str | None:
        nonlocal send, not_failed_at
        config = serve.config(service["spec"])
        try:
            if not (cluster := await ctx.reach(roll.old, view)):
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
        ctx.note(f"the old spec has been put back, but not all of its applications run: {waiting}")
    return not waiting


async def _leave_spec_to_others(ctx: Context, back: GoBack) -> None:
    """Takes our gate out of it, and finds the cluster that has lost its traffic."""
    roll, new, back.leaving = back.roll, back.new, None
    with suppress(Gone):
        service = await ctx.target()
        if new and back.rejected_version and new.name == rayservice.pending(service) and guarded(service):
            await rejected.shut_out(ctx, new, back.rejected_version)
            service = await ctx.target()
        else:
            ctx.note("its spec is someone else's now, and was left as they wrote it")
            await ungate(ctx.kube, service)
            if back.stepping:
                await _abandon_steps(ctx, back, back.stepping)
            service = await await_observed(ctx)
            if new and not roll.ours and new.name == (rayservice.pending(service) or rayservice.active(service)):
                with suppress(ApiError):
                    await remove_gate(ctx, new, service)
        if roll.old.name != rayservice.active(service):
            back.leaving = roll.old


async def _abandon_steps(ctx: Context, back: GoBack, stepping: Stepping) -> None:
    if back.traffic_split and rayservice.active(await ctx.target()) == back.roll.old.name:
        await rejected.leave_traffic(ctx, back)
    await hand_back.let_kuberay_begin_afresh(ctx, stepping, back.roll.old.name)
