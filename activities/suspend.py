"""Ending a run: the commit point, and the teardown that follows it whatever happens."""

import asyncio
import time
from contextlib import suppress

from changeover import names
from changeover.api.errors import Refused
from changeover.execution.activity import Context, step
from changeover.kinds import Snapshot, is_suspended, kueue
from changeover.kube import events
from changeover.kube.client import ApiError
from changeover.kube.snapshot import Gone
from changeover.kube.view import View
from changeover.lock.sweep import remove_our_marks
from changeover.objects import Obj, Patch, deleting, finalizers, now, query, ref, uid
from changeover.plans.resume import start_patch
from changeover.records import Stop, SuspendRecord
from changeover.stopping import teardown
from changeover.stopping.logs import save_driver_logs
from changeover.stopping.pod_watch import PodWatch

OPERATOR_SECONDS = 3.0
KUEUE_SECONDS = 10.0


@step("Commit: from here on, the suspend runs to its end")
async def commit(ctx: Context) -> None:
    await _commit(ctx)


@step("Commit, and see how the pods answer the kubelet's signal")
async def commit_and_watch_pods(ctx: Context) -> None:
    """One step, since a pod's log and exit status go with it: they must be watched from before the commit point."""
    if ctx.op.phase == "freed" or ctx.op.stopped.saved:
        return
    async with PodWatch(ctx) as watch:
        await _commit(ctx)
        await watch.record_endings()


async def _commit(ctx: Context) -> None:
    op = ctx.op
    if op.phase not in ("planned", "committing"):
        return
    with suppress(Gone):
        async with View(ctx.kube) as view:
            s = await ctx.look(view)
            if op.phase == "planned":
                _check_same_run(ctx, s)
                op.phase = "committing"
                await ctx.save()
            seen = {uid(part): part for part in s.parts}
            await asyncio.gather(*(teardown.add_finalizer(ctx, pin, seen.get(pin.uid)) for pin in op.stop.holds))
            if op.stop.holds or not op.stop.flag_last:
                await _request_suspension(ctx, view, change_spec=not op.stop.flag_last)
    op.phase, op.stopped.committed_at = "committed", now()
    await ctx.save()


def _check_same_run(ctx: Context, s: Snapshot) -> None:
    """A checkpoint command can take minutes, in which a job can end or be retried."""
    op = ctx.op
    if op.action == "guard" or op.plan.revive:
        return
    if (state := ctx.kind.state(s)) in ("finished", "failed"):
        raise Refused(f"it has {state}")
    fresh = ctx.kind.stop(s, restart=op.plan.start, notice=False)
    if fresh.run != op.stop.run and op.stop.notice:
        raise Refused("it began a new run meanwhile; ask again")
    op.plan.stop = fresh.model_copy(
        update={"notice": op.stop.notice, "timeout": op.stop.timeout, "saving": op.stop.saving}
    )


async def _request_suspension(ctx: Context, view: View, *, change_spec: bool = True) -> None:
    """Asks for suspension, and makes whichever of the operator's writes it takes for that to be irreversible."""
    stop, kind = ctx.op.stop, ctx.kind
    began = time.monotonic()

    async def irreversible(view: View) -> str | None:
        s, waited = await ctx.look(view), time.monotonic() - began
        wanted = change_spec and stop.spec and kind.state(s) not in ("finished", "failed")
        if wanted and (patch := _next_suspension_patch(s, stop)):
            asked = is_suspended(s.target) or (s.workload and not kueue.active(s.workload))
            await _send_suspension(ctx, view, patch, first=ctx.op.phase == "committing" and not asked)
        elif wanted and not is_suspended(s.target):
            return "waiting for Kueue to suspend it"
        elif kind.stopping(s, stop) or not (stop.spec or stop.run or is_suspended(s.target)):
            stop.workload = uid(s.workload) if s.workload else None
            return (
                "waiting for Kueue's new Workload" if wanted and kueue.between(s) and waited < KUEUE_SECONDS else None
            )
        elif waited >= kind.patience and (patch := kind.push_stop(s, stop)):
            await _send_suspension(
                ctx, view, patch, first=ctx.op.phase == "committing" and not stop.spec and kind.runs_ray
            )
        return f"waiting for {kind.operator} to follow"

    await view.until(irreversible, ctx.say, float("inf"), poll=kind.patience or 5)


def _next_suspension_patch(s: Snapshot, stop: Stop) -> Patch | None:
    """The next write that asks for suspension."""
    spec = {field: value for field, value in stop.spec.items() if s.target["spec"].get(field) != value}
    body: Obj = {} if s.workload or not spec else {"spec": spec}
    if stop.mark and SuspendRecord.on(s.target) != stop.mark:
        body["metadata"] = {"annotations": {names.SUSPENDED: stop.mark.text()}}
    if s.workload and kueue.active(s.workload):
        return Patch(s.workload, {"spec": {"active": False}})
    return Patch(s.target, body) if body and not kueue.between(s) else None


async def _send_suspension(ctx: Context, view: View, patch: Patch, *, first: bool) -> None:
    try:
        await view.patch(patch)
    except ApiError as error:
        if error.transient or not first:
            raise
        ctx.op.phase = "planned"  # nothing has been set in motion, so this can still be undone
        await ctx.save()
        raise Refused(f"Kubernetes refuses the change: {error}") from None


@step("Delete the pods, and see them gone")
async def tear_down(ctx: Context) -> None:
    op, stop = ctx.op, ctx.op.stop
    if op.phase == "committed":
        if stop.cluster and not stop.notice:
            await save_driver_logs(ctx)
        if stop.holds:
            await teardown.delete_with_pods(ctx, stop.holds, stop.pods)
        if stop.flag_last:
            await _suspend_last(ctx)
        if not stop.holds:
            await _await_pods_gone(ctx)
        op.phase, op.stopped.freed_at = "freed", now()
        await ctx.save()
    left = await asyncio.gather(*(remove_our_marks(ctx.kube, op.query(pin), pin.uid) for pin in stop.holds))
    if op.phase == "freed":
        await _settle(ctx, [obj for obj in left if obj and finalizers(obj)])


async def _suspend_last(ctx: Context) -> None:
    with suppress(Gone):
        async with View(ctx.kube) as view:
            s = await ctx.look(view)
            await teardown.delete_pods(ctx.kube, [s.target], s.pods)
            await _request_suspension(ctx, view)


async def _await_pods_gone(ctx: Context) -> None:
    stop = ctx.op.stop

    async def gone(view: View) -> str | None:
        listed = await ctx.pods(stop.pods, view)
        with suppress(Gone):
            s = await ctx.look(view)
            # If someone has resumed it already, the pods that are not terminating are the next run's.
            ours = (pod for pod in listed if ctx.kind.claims(s, pod) and (is_suspended(s.target) or deleting(pod)))
            listed = list(ours)
            if stop.flag_last:
                await teardown.delete_pods(ctx.kube, [s.target], listed)
            return teardown.left_over(listed)
        return teardown.left_over([pod for pod in listed if deleting(pod)])

    await ctx.until(gone)


async def _settle(ctx: Context, held_by_others: list[Obj]) -> None:
    """The GPUs are free. Sees their owners gone too, and gives the operator a moment to say so."""
    op = ctx.op

    async def owners_gone(view: View) -> str | None:
        for held in held_by_others:
            for obj in (obj for obj in await view.list(query(held)) if uid(obj) == uid(held)):
                return f"the pods are gone; {ref(obj)} waits for the finalizer {', '.join(finalizers(obj))}"
        return None

    async def at_rest(view: View) -> str | None:
        s = Snapshot(await ctx.target(view))  # proving again that there are no pods would be the dearest read of all
        s.workload = kueue.current(await view.list(kueue.query(s.target))) if op.stop.workload else None
        if op.stop.spec and s.workload and kueue.active(s.workload) and uid(s.workload) != op.stop.workload:
            # Kueue has replaced the Workload that we deactivated, and the new one is active.
            await _request_suspension(ctx, view)
            await _await_pods_gone(ctx)
            return "waiting for Kueue"
        if op.stop.spec and not is_suspended(s.target):
            op.note("someone resumed it meanwhile: the old run has ended, and a new one is starting")
            if (patch := start_patch(s)) and not await view.patch(patch):
                return "putting back what the suspend changed"
            return None
        done = not is_suspended(s.target) or not (
            ctx.kind.state(s) == "suspending" or (op.stop.workload and not s.workload)
        )
        return None if done else f"waiting for {ctx.kind.operator} to say so"

    await ctx.until(owners_gone)
    with suppress(Gone):
        if not op.plan.roll and await ctx.until(at_rest, OPERATOR_SECONDS):
            rejection = await events.rejection(ctx.kube, await ctx.target())
            why = f"it rejects the spec: {rejection}" if rejection else "is it running?"
            op.note(f"the pods are gone, but {ctx.kind.operator} has not updated the status yet; {why}")
