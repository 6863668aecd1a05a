"""Taking back a job's failure, after which it is started like any other."""

import time

from changeover.execution.activity import Context, step
from changeover.kinds.base import Revivable, Snapshot
from changeover.kube.client import in_batches
from changeover.kube.view import View
from changeover.objects import deleting, query, ref, uid
from changeover.records import ObjectRef
from changeover.words import some

OPERATOR_SECONDS = 3.0
"""How long an operator gets to copy the change from a part to the target before we do."""


async def remove(ctx: Context, s: Snapshot, pins: list[ObjectRef]) -> str | None:
    """Deletes these objects, and says which are still there. A Job goes only after its pods."""
    pinned = {pin.uid for pin in pins}
    left = [obj for obj in (*s.parts, *s.workloads) if uid(obj) in pinned]
    await in_batches(
        ctx.kube.delete(query(obj), uid(obj), propagationPolicy="Foreground" if obj["kind"] == "Job" else "Background")
        for obj in left
        if not deleting(obj)
    )
    return f"waiting for {some(map(ref, left))} to go" if left else None


@step("Clear the failure")
async def revive(ctx: Context) -> None:
    op, kind, revival = ctx.op, ctx.kind, ctx.op.plan.revive
    assert revival and isinstance(kind, Revivable)
    if op.phase == "planned":
        op.phase = "freed"
        await ctx.save()

    async def cleared(view: View) -> str | None:
        s = await ctx.look(view)
        if kind.failure(s) != revival.failure:  # a later run's failure is not ours to clear
            return None
        patch = revival.spec_patch(s.target)
        if not patch and (waiting := await remove(ctx, s, revival.remove) or kind.why_not_revive(s)):
            return waiting
        await view.patch(patch or kind.clear_failure(s))
        return "clearing its failure"

    await ctx.until(cleared)
    patient_until = time.monotonic() + OPERATOR_SECONDS

    async def followed(view: View) -> str | None:
        s = await ctx.look(view)
        if waiting := kind.why_not_revived(s, revival):
            if time.monotonic() >= patient_until and (patch := kind.push_revive(s)):
                await view.patch(patch)
            return waiting
        # Until it has a Workload, a job with no queue label would look free to run.
        return "waiting for Kueue to queue it again" if revival.queued and not s.workloads else None

    await ctx.until(followed, poll=1)
