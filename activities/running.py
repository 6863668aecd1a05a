"""After a job is unsuspended: seeing it run, or wait for quota."""

import time
from datetime import datetime
from typing import Literal

from changeover.api.errors import Failed
from changeover.api.requests import Suspend
from changeover.api.results import Data, Result
from changeover.execution.activity import NotYet, activity
from changeover.execution.context import Context
from changeover.kinds import Snapshot, kueue, pods
from changeover.kube import events
from changeover.kube.view import View
from changeover.lock import lease
from changeover.lock.facts import Unsuspended
from changeover.lock.record import Phase
from changeover.objects import deleting, dig
from changeover.plans.suspend import paused, plan_suspend
from changeover.records import Stop
from changeover.starting import unsuspension
from changeover.words import some

QUOTA_SECONDS = 3.0
"""How long Kueue gets to admit a job before it counts as waiting for quota."""


class Run(Data):
    state: Literal["running", "needs quota", "gave way"]
    """It gives way if a pod cannot start, and another operation wants the lock."""
    why: str = ""
    pods: int = 0
    at: datetime | None = None

    def add_to(self, result: Result) -> None:
        assert result.started
        result.started.pods, result.started.running_at, result.summary = self.pods, self.at, self.why
        result.outcome = "waiting" if self.why else "forced" if result.lost_work else "done"


@activity("Wait until it runs")
async def await_running(ctx: Context, before: Unsuspended) -> Run:
    """Fails if its images are no longer those that it had before."""
    began, behind_since = time.monotonic(), None
    async with View(ctx.kube) as view:
        while True:
            s = await ctx.look(view)
            if run := await _settled(ctx, view, s, before, quota_is_late=time.monotonic() - began >= QUOTA_SECONDS):
                return run
            if kueue.admitted(s) and ctx.kind.push_start(s):
                behind_since = behind_since or time.monotonic()
                if time.monotonic() - behind_since >= ctx.kind.patience:
                    await unsuspension.push(ctx, view, s, before)
            admitted = "admitted by Kueue, but " if s.workload else ""
            ctx.say(admitted + _why_not_running(ctx, s) if kueue.admitted(s) else kueue.why_waiting(s))
            await view.changed(ctx.kind.patience or 1)


async def _settled(ctx: Context, view: View, s: Snapshot, before: Unsuspended, *, quota_is_late: bool) -> Run | None:
    state = _checked_state(ctx, s, before)
    if state == "finished" or (state == "running" and kueue.admitted(s)):
        return _running(ctx, await ctx.look(), before)  # afresh, since the watch of its pods may lag behind its own
    if paused(s) and not kueue.between(s):
        raise Failed("someone suspended it again before it ran")
    if not kueue.admitted(s):
        return Run(state="needs quota", why=kueue.why_waiting(s)) if quota_is_late else None
    if any(map(pods.stuck, s.pods)) and await lease.is_wanted(view, ctx.op.namespace, ctx.op.uid):
        return Run(state="gave way", why=f"resumed, but {_why_not_running(ctx, s)}; the next operation has taken over")
    return None


def _why_not_running(ctx: Context, s: Snapshot) -> str:
    return some(pods.why_not_ready(pod) for pod in s.pods if not pods.ready(pod)) or f"it is {ctx.kind.state(s)}"


def _checked_state(ctx: Context, s: Snapshot, before: Unsuspended) -> str:
    unsuspension.check_images(ctx, s, before)
    if (state := ctx.kind.state(s)) in ("failed", "invalid"):
        reason = dig(s.target, "status", "reason", default="see its status")
        raise Failed(f"it was resumed, and is now {state}: {reason}")
    return state


def _running(ctx: Context, s: Snapshot, before: Unsuspended) -> Run:
    if ctx.kind.state(s) == "finished":
        ctx.note("it has already finished")
    for image, digest in pods.digests(s.pods).items():
        if before.digests.get(image, digest) != digest:
            ctx.note(f"{image} now pulls other bytes: {digest}, where it was {before.digests[image]}")
    return Run(state="running", pods=sum(not deleting(pod) for pod in s.pods), at=ctx.kube.now())


@activity("Ask whether its operator has rejected it")
async def find_rejection(ctx: Context, _: Data) -> str | None:
    rejection = await events.rejection(ctx.kube, await ctx.target())
    return rejection and f"{ctx.kind.operator} has rejected its spec: {rejection}"


@activity("Wait for quota", needs_lock=False)
async def check_quota(ctx: Context, _: Data) -> bool:
    """True if Kueue has admitted it, and False if someone has suspended it again."""
    s = await ctx.look()
    if s.workload and paused(s):
        return False
    if not kueue.admitted(s):
        raise NotYet(kueue.why_waiting(s))
    return True


class SuspendAgain(Data):
    stop: Stop
    pods: int
    gpus: int


@activity("Plan to suspend it again")
async def plan_suspending_again(ctx: Context, _: Data) -> SuspendAgain | None:
    """For a resume that was cancelled before the job ran, so there is no work to save. None if it is suspended."""
    s = await ctx.look()
    plan = plan_suspend(s, Suspend(target=ctx.op.target, checkpoint=False))
    ctx.lock.holder.phase, ctx.lock.holder.cleanups = Phase.UNDOING, []
    await ctx.lock.save()
    return SuspendAgain(stop=plan.stop, pods=len(s.pods), gpus=pods.gpus_held(s.pods)) if plan.stop else None
