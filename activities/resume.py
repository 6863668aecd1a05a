"""Starting a new run."""

import time

from changeover.activities.revive import remove
from changeover.api.errors import Failed, Refused
from changeover.api.requests import Suspend
from changeover.api.results import Started
from changeover.execution.activity import Context, step
from changeover.kinds import Snapshot, indexes, is_suspended, jobset, kueue, pods, runtime
from changeover.kube import events
from changeover.kube.client import ApiError
from changeover.kube.view import View
from changeover.lock.lease import where
from changeover.objects import Patch, deleting, dig, is_true, label, now, uid
from changeover.plans.resume import start_patch
from changeover.plans.suspend import paused, plan_suspend
from changeover.records import LockRecord, ObjectRef, SuspendRecord
from changeover.stopping import teardown
from changeover.words import some, span

QUOTA_SECONDS = 3.0
"""How long Kueue gets to admit a job before it counts as waiting for quota."""
OPERATOR_SECONDS = 10.0
"""How long the operator gets to say Suspended, once the pods are gone."""
SETTLE_SECONDS = 10.0
"""How long the Job controller gets to record a suspend."""


def _timeout(ctx: Context) -> float:
    return float(getattr(ctx.op.request, "ready_timeout", 3600))


@step("Wait for the last run's pods to go", waits=True)
async def await_rest(ctx: Context) -> None:
    async def rested(view: View) -> str | None:
        s = await ctx.look(view)
        state = ctx.kind.state(s)
        if state not in ("suspending", "suspended"):
            return None
        # With nothing left of the last run, an operator that is down or rejects the spec need not say so.
        unsaid = state == "suspending" and (s.parts or ctx.left(min(OPERATOR_SECONDS, _timeout(ctx))) > 0)
        return teardown.left_over(s.pods) or (f"waiting for {ctx.kind.operator}" if unsaid else None)

    if waiting := await ctx.until(rested, ctx.left(_timeout(ctx)), poll=1):
        raise Failed(f"still {waiting} after {span(_timeout(ctx))}")


@step("Replace the JobSet with one made from the runtime")
async def adopt(ctx: Context) -> None:
    op = ctx.op
    if op.phase == "starting":
        return
    if op.plan.replaced is None:
        s = await ctx.look(references=True)
        # The snapshot goes first, or Trainer would make the new JobSet from it.
        op.plan.replaced = [ObjectRef.of(obj) for obj in (*s.all("ConfigMap"), *s.all("JobSet"))]
        await ctx.save()
    for pin in op.plan.replaced:

        async def renewed(view: View, pin: ObjectRef = pin) -> str | None:
            fresh = [obj for obj in await view.list(op.query(pin)) if uid(obj) != pin.uid]
            return None if fresh else f"waiting for Trainer to make a new {pin.kind}"

        policy = "Foreground" if pin.kind == "JobSet" else "Background"
        await ctx.kube.delete(op.query(pin), pin.uid, propagationPolicy=policy)
        await ctx.until(renewed)
    s = await ctx.look()
    if changes := runtime.image_changes(op.plan.adopt or {}, ctx.kind.images(s)):
        moved = some(f"{key} is {new}, not {old}" for key, old, new in changes)
        raise Failed(f"the runtime changed again meanwhile ({moved}), so the job stays suspended")


@step("Resume")
async def start(ctx: Context) -> None:
    op = ctx.op
    async with View(ctx.kube) as view:
        if op.phase != "starting":
            s = await ctx.look(view, references=True)
            if jobset.settling(s):
                await ctx.until(lambda fresh: _settled(ctx, fresh), SETTLE_SECONDS)
                view.forget()
                s = await ctx.look(view, references=True)
            _choose_reruns(ctx, s)
            mark = None if op.plan.adopt is not None else SuspendRecord.on(s.target)
            op.note(*ctx.kind.check_start(s, mark))
            drift = runtime.drift(s, runtime.live_runtime(s))
            op.result.started = Started(images=ctx.kind.images(s), drift=drift)
            op.phase, op.plan.digests = "starting", mark.digests if mark else {}
            if op.action != "guard" and (start_patch(s) or _activate(s)):
                op.plan.suspended_at = _version(s)
            await ctx.save()
        if op.plan.rerun:
            await view.until(lambda view: _replaced(ctx, view), ctx.say, float("inf"), poll=5)
        patient_until = time.monotonic() + ctx.kind.patience

        async def unsuspend(view: View) -> str | None:
            s = await ctx.look(view)
            patch = None if op.action == "guard" else start_patch(s) or _activate(s)
            if not patch and not (kueue.admitted(s) and ctx.kind.push_start(s)):
                return None
            if patch:
                await _send_unsuspension(ctx, view, s, patch)
            elif time.monotonic() >= patient_until and await _push(ctx, view, s):
                return None
            return f"waiting for {ctx.kind.operator} to follow"

        await view.until(unsuspend, ctx.say, float("inf"), poll=ctx.kind.patience or 5)


def _version(s: Snapshot) -> tuple[str, int]:
    """Of the object whose spec says whether it is suspended."""
    switch = s.workload or s.target
    return uid(switch), switch["metadata"]["generation"]


async def _send_unsuspension(ctx: Context, view: View, s: Snapshot, patch: Patch) -> None:
    (switch, generation), before = _version(s), ctx.op.plan.suspended_at
    # Our own write and then someone else's make two generations.
    if paused(s) and before and switch == before[0] and generation >= before[1] + 2:
        raise Failed("someone suspended it again meanwhile, so it stays suspended")
    try:
        await view.patch(patch)
    except ApiError as error:
        if error.transient or not paused(s):
            raise
        plan = ctx.op.plan
        untouched = not (plan.stop or plan.revive or plan.rerun or plan.replaced)
        raise (Refused if untouched else Failed)(f"it stays suspended, as Kubernetes refuses: {error}") from None


async def _settled(ctx: Context, view: View) -> str | None:
    return "waiting for the Job controller" if jobset.settling(await ctx.look(view)) else None


def _choose_reruns(ctx: Context, s: Snapshot) -> None:
    """Decided again now that no pod runs, since an index can finish up to the last moment."""
    op = ctx.op
    if op.action == "guard" or op.plan.revive or not is_suspended(s.target):
        return
    # A restart's plan refused any that were in doubt, so these ended while it stopped their peers.
    finished = indexes.decided(indexes.finished(s), "rerun" if op.plan.stop else None)
    op.note(*indexes.notes(finished))
    op.plan.rerun = [ObjectRef.of(job) for job, choice in finished if choice == "rerun"]


async def _replaced(ctx: Context, view: View) -> str | None:
    s = await ctx.look(view)
    if waiting := await remove(ctx, s, ctx.op.plan.rerun):
        return waiting
    complete = {label(job, indexes.REPLICATED_JOB) for job in s.all("Job") if is_true(job, "Complete")}
    # Kueue cannot ask for the quota of the finished Jobs again once it has admitted the Workload.
    short = kueue.reclaimed(s) - complete and paused(s)
    return "waiting for Kueue to count the replaced Jobs" if short else None


def _activate(s: Snapshot) -> Patch | None:
    return Patch(s.workload, {"spec": {"active": True}}) if s.workload and not kueue.active(s.workload) else None


async def _push(ctx: Context, view: View, s: Snapshot) -> bool:
    """Makes the write that the operator has not, once it is sure that the images are the ones we saw."""
    assert ctx.op.result.started
    _check_images(ctx, s)
    patch = ctx.kind.push_start(s)
    # Our view may lag, and a job that Kueue has just evicted must not be started.
    fresh = await ctx.look() if s.workload else s
    return bool(patch and kueue.admitted(fresh) and not is_suspended(fresh.target) and await view.patch(patch))


def _check_images(ctx: Context, s: Snapshot) -> None:
    assert ctx.op.result.started
    now_running = ctx.kind.images(s)
    if now_running and (changes := runtime.image_changes(ctx.op.result.started.images, now_running)):
        moved = some(f"{key} is {new}, not {old}" for key, old, new in changes)
        raise Failed(f"someone replaced its JobSet meanwhile ({moved}); suspend it if that is not wanted")


@step("Wait until it runs", waits=True)
async def await_running(ctx: Context) -> None:
    op, began = ctx.op, time.monotonic()
    op.result.outcome, op.result.summary = "forced" if op.result.lost_work else "done", ""
    behind_since: float | None = None

    async def running(view: View) -> str | None:
        nonlocal behind_since
        s = await ctx.look(view)
        state = ctx.kind.state(s)
        _check_images(ctx, s)
        if state in ("failed", "invalid"):
            raise Failed(
                f"it was resumed, and is now {state}: {dig(s.target, 'status', 'reason', default='see its status')}"
            )
        if state == "finished" or (state == "running" and kueue.admitted(s)):
            _record(ctx, s, state)
            return None
        if paused(s) and not kueue.between(s):
            raise Failed("someone suspended it again before it ran")
        if not kueue.admitted(s):
            patient = time.monotonic() - began < QUOTA_SECONDS
            return kueue.why_waiting(s) if patient else _give_way(ctx, kueue.why_waiting(s), for_quota=True)
        if ctx.kind.push_start(s):
            behind_since = behind_since or time.monotonic()
            if time.monotonic() - behind_since >= ctx.kind.patience:
                await _push(ctx, view, s)
        why = some(pods.why_not_ready(p) for p in s.pods if not pods.ready(p)) or f"it is {state}"
        stuck = any(map(pods.stuck, s.pods))
        if stuck and any(LockRecord.on(lease).queue for lease in await view.list(where(op.namespace, op.uid))):
            return _give_way(ctx, f"resumed, but {why}; the next operation has taken over", for_quota=False)
        return f"{'admitted by Kueue, but ' if s.workload else ''}{why}"

    if waiting := await ctx.until(running, ctx.left(_timeout(ctx)), poll=ctx.kind.patience or 1):
        if rejection := await events.rejection(ctx.kube, await ctx.target()):
            waiting += f"; {ctx.kind.operator} has rejected its spec: {rejection}"
        raise Failed(f"it was resumed, and does not run after {span(_timeout(ctx))}: {waiting}")


def _give_way(ctx: Context, why: str, *, for_quota: bool) -> str | None:
    ctx.op.result.outcome, ctx.op.result.summary, ctx.op.plan.needs_quota = "waiting", why, for_quota
    return None


def _record(ctx: Context, s: Snapshot, state: str) -> None:
    op = ctx.op
    assert op.result.started
    op.result.started.pods, op.result.started.running_at = sum(not deleting(pod) for pod in s.pods), now()
    if state == "finished":
        op.note("it has already finished")
    for image, digest in pods.digests(s.pods).items():
        if op.plan.digests.get(image, digest) != digest:
            op.note(f"{image} now pulls other bytes: {digest}, where it was {op.plan.digests[image]}")


@step("Wait for quota", waits=True, fenced=False)
async def await_quota(ctx: Context) -> None:
    op = ctx.op

    async def admitted(view: View) -> str | None:
        s = await ctx.look(view)
        op.plan.needs_quota = not kueue.admitted(s)
        if s.workload and paused(s):
            op.result.summary = "it was suspended again while it waited for quota"
            return None
        return kueue.why_waiting(s) if op.plan.needs_quota else None

    if waiting := await ctx.until(admitted, ctx.left(_timeout(ctx))):
        op.result.summary = f"still {waiting}"


@step("Plan to suspend it again")
async def plan_suspending_again(ctx: Context) -> None:
    """For a resume that was cancelled before the job ran. There is no work to save yet."""
    op = ctx.op
    if not op.plan.start:
        return
    s = await ctx.look()
    try:
        op.plan = plan_suspend(s, Suspend(target=op.result.target, checkpoint=False))
    except Refused as error:
        op.note(f"it could not be suspended again: {error}")
        return
    op.result.started, op.phase = None, "committing"
    op.stopped.pods, op.stopped.gpus = len(s.pods), pods.gpus_held(s.pods)
    await ctx.save()
