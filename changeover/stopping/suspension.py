"""Asks for an object's suspension, and makes whichever of its operator's writes that takes."""

import asyncio
import math
import time
from contextlib import suppress

from changeover import names
from changeover.api.errors import Refused
from changeover.execution.context import Context
from changeover.kinds import Snapshot, is_suspended, kueue
from changeover.kube import events
from changeover.kube.client import ApiError
from changeover.kube.snapshot import Gone
from changeover.kube.view import View
from changeover.objects import Obj, Patch, deleting, uid
from changeover.plans.resume import start_patch
from changeover.records import Stop, SuspendRecord
from changeover.stopping import teardown

OPERATOR_SECONDS = 3.0
KUEUE_SECONDS = 10.0


class FirstWriteDenied(Refused):
    """Nothing has been set in motion, so the suspend can still be undone."""


async def begin(ctx: Context, view: View, stop: Stop) -> None:
    """Returns once taking the suspension back can no longer save this run. Sets `stop.workload`."""
    seen = {uid(part): part for part in (await ctx.look(view)).parts}
    await asyncio.gather(*(teardown.add_finalizer(ctx, owner, seen.get(owner.uid)) for owner in stop.holds))
    if stop.holds or not stop.flag_last:
        await _request(ctx, view, stop, change_spec=not stop.flag_last, may_refuse=True)


async def request_after_work_has_ended(ctx: Context, stop: Stop) -> None:
    """For a kind whose operator deletes the pods, or hands their quota on, as soon as it is asked to suspend."""
    with suppress(Gone):
        async with View(ctx.kube) as view:
            s = await ctx.look(view)
            await teardown.delete_pods(ctx.kube, [s.target], s.pods)
            await _request(ctx, view, stop)


async def _request(ctx: Context, view: View, stop: Stop, *, change_spec: bool = True, may_refuse: bool = False) -> None:
    kind, began = ctx.kind, time.monotonic()

    async def irreversible(view: View) -> str | None:
        s, waited = await ctx.look(view), time.monotonic() - began
        wanted = change_spec and stop.spec and kind.state(s) not in ("finished", "failed")
        if wanted and (patch := _next_patch(s, stop)):
            asked = is_suspended(s.target) or (s.workload and not kueue.active(s.workload))
            await _send(view, patch, is_first=may_refuse and not asked)
        elif wanted and not is_suspended(s.target):
            return "waiting for Kueue to suspend it"
        elif kind.stopping(s, stop) or not (stop.spec or stop.run or is_suspended(s.target)):
            stop.workload = uid(s.workload) if s.workload else None
            replacing = wanted and kueue.between(s) and waited < KUEUE_SECONDS
            return "waiting for Kueue's new Workload" if replacing else None
        elif waited >= kind.patience and (patch := kind.push_stop(s, stop)):
            await _send(view, patch, is_first=may_refuse and not stop.spec and kind.runs_ray)
        return f"waiting for {kind.operator} to follow"

    await view.until(irreversible, ctx.say, math.inf, poll=kind.patience or 5)


def _next_patch(s: Snapshot, stop: Stop) -> Patch | None:
    """The next write that asks for suspension."""
    spec = {field: value for field, value in stop.spec.items() if s.target["spec"].get(field) != value}
    body: Obj = {} if s.workload or not spec else {"spec": spec}
    if stop.mark and SuspendRecord.on(s.target) != stop.mark:
        body["metadata"] = {"annotations": {names.SUSPENDED: stop.mark.text()}}
    if s.workload and kueue.active(s.workload):
        return Patch(s.workload, {"spec": {"active": False}})
    return Patch(s.target, body) if body and not kueue.between(s) else None


async def _send(view: View, patch: Patch, *, is_first: bool) -> None:
    try:
        await view.patch(patch)
    except ApiError as error:
        if error.transient or not is_first:
            raise
        raise FirstWriteDenied(f"Kubernetes refuses the change: {error}") from None


async def await_pods_gone(ctx: Context, stop: Stop) -> None:
    async def gone(view: View) -> str | None:
        listed = await ctx.pods(stop.pods, view)
        try:
            s = await ctx.look(view)
        except Gone:
            return teardown.left_over(ctx, [pod for pod in listed if deleting(pod)])
        # If someone has resumed it already, the pods that are not terminating are the next run's.
        ours = [pod for pod in listed if ctx.kind.claims(s, pod) and (is_suspended(s.target) or deleting(pod))]
        if stop.flag_last:
            await teardown.delete_pods(ctx.kube, [s.target], ours)
        return teardown.left_over(ctx, ours)

    await ctx.until(gone)


async def await_operator(ctx: Context, stop: Stop) -> None:
    """The GPUs are free. This gives the operator a moment to say so, and leaves a note if it does not."""

    async def at_rest(view: View) -> str | None:
        s = Snapshot(await ctx.target(view))  # proving again that there are no pods would be the dearest read of all
        s.workload = kueue.current(await view.list(kueue.query(s.target))) if stop.workload else None
        if stop.spec and s.workload and kueue.active(s.workload) and uid(s.workload) != stop.workload:
            # Kueue has replaced the Workload that we deactivated, and the new one is active.
            await _request(ctx, view, stop)
            await await_pods_gone(ctx, stop)
            return "waiting for Kueue"
        if stop.spec and not is_suspended(s.target):
            ctx.note("someone resumed it meanwhile: the old run has ended, and a new one is starting")
            if (patch := start_patch(s)) and not await view.patch(patch):
                return "putting back what the suspend changed"
            return None
        behind = ctx.kind.state(s) == "suspending" or (stop.workload and not s.workload)
        return f"waiting for {ctx.kind.operator} to say so" if is_suspended(s.target) and behind else None

    with suppress(Gone):
        if await ctx.until(at_rest, OPERATOR_SECONDS):
            rejection = await events.rejection(ctx.kube, await ctx.target())
            why = f"it rejects the spec: {rejection}" if rejection else "is it running?"
            ctx.note(f"the pods are gone, but {ctx.kind.operator} has not updated the status yet; {why}")
