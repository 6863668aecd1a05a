"""Takes an object's suspension back, and makes whichever of its operator's writes that takes."""

import math
import time

from changeover.api.errors import Failed, Refused
from changeover.execution.context import Context
from changeover.kinds import Snapshot, is_suspended, kueue, runtime
from changeover.kube.client import ApiError
from changeover.kube.view import View
from changeover.lock.facts import Unsuspended
from changeover.objects import Patch, uid
from changeover.plans.resume import start_patch
from changeover.plans.suspend import paused
from changeover.records import Start
from changeover.words import some


def version(s: Snapshot) -> tuple[str, int]:
    """The UID and generation of the object whose spec says whether it is suspended."""
    switch = s.workload or s.target
    return uid(switch), switch["metadata"]["generation"]


def next_patch(s: Snapshot) -> Patch | None:
    inactive = s.workload and not kueue.active(s.workload)
    return start_patch(s) or (Patch(s.workload, {"spec": {"active": True}}) if s.workload and inactive else None)


async def request(ctx: Context, view: View, start: Start, before: Unsuspended) -> None:
    patient_until = time.monotonic() + ctx.kind.patience

    async def unsuspended(view: View) -> str | None:
        s = await ctx.look(view)
        if start.ours and (patch := next_patch(s)):
            await _send(view, s, patch, start, before)
        elif not (kueue.admitted(s) and ctx.kind.push_start(s)) or (
            time.monotonic() >= patient_until and await push(ctx, view, s, before)
        ):
            return None
        return f"waiting for {ctx.kind.operator} to follow"

    await view.until(unsuspended, ctx.say, math.inf, poll=ctx.kind.patience or 5)


async def _send(view: View, s: Snapshot, patch: Patch, start: Start, before: Unsuspended) -> None:
    switch, generation = version(s)
    # Our own write and then someone else's make two generations.
    if (
        paused(s)
        and before.suspended_at
        and switch == before.suspended_at[0]
        and generation >= before.suspended_at[1] + 2
    ):
        raise Failed("someone suspended it again meanwhile, so it stays suspended")
    try:
        await view.patch(patch)
    except ApiError as error:
        if error.transient or not paused(s):
            raise
        changed = start.after_stop or start.revive or start.adopt is not None or before.rerun
        raise (Failed if changed else Refused)(f"it stays suspended, as Kubernetes refuses: {error}") from None


async def push(ctx: Context, view: View, s: Snapshot, before: Unsuspended) -> bool:
    """Makes the write that the operator has not, once it is sure that the images are the ones we saw."""
    check_images(ctx, s, before)
    patch = ctx.kind.push_start(s)
    # Our view may lag, and a job that Kueue has just evicted must not be started.
    fresh = await ctx.look() if s.workload else s
    return bool(patch and kueue.admitted(fresh) and not is_suspended(fresh.target) and await view.patch(patch))


def check_images(ctx: Context, s: Snapshot, before: Unsuspended) -> None:
    now_running = ctx.kind.images(s)
    if now_running and (changes := runtime.image_changes(before.started.images, now_running)):
        moved = some(f"{key} is {new}, not {old}" for key, old, new in changes)
        raise Failed(f"someone replaced its JobSet meanwhile ({moved}); suspend it if that is not wanted")
