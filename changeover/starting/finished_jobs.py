"""Deletes the Jobs of a JobSet that have ended, so that its controller makes them again for the new run."""

from changeover.execution.context import Context
from changeover.kinds import Snapshot, indexes, kueue
from changeover.kube.client import in_batches
from changeover.kube.view import View
from changeover.objects import deleting, is_true, label, query, ref, uid
from changeover.plans.suspend import paused
from changeover.records import ObjectRef, Start
from changeover.words import some


def to_rerun(ctx: Context, start: Start, s: Snapshot) -> list[ObjectRef]:
    """Decided again now that no pod runs, since an index can finish up to the last moment."""
    # A restart's plan refused any that were in doubt, so these ended while it stopped their peers.
    finished = indexes.decided(indexes.finished(s), "rerun" if start.after_stop else None)
    ctx.note(*indexes.notes(finished))
    return [ObjectRef.of(job) for job, choice in finished if choice == "rerun"]


async def delete(ctx: Context, s: Snapshot, unwanted: list[ObjectRef]) -> str | None:
    """Deletes these Jobs and Workloads, and says which are still there. A Job goes only after its pods."""
    uids = {each.uid for each in unwanted}
    left = [obj for obj in (*s.parts, *s.workloads) if uid(obj) in uids]
    await in_batches(
        ctx.kube.delete(query(obj), uid(obj), propagationPolicy="Foreground" if obj["kind"] == "Job" else "Background")
        for obj in left
        if not deleting(obj)
    )
    return f"waiting for {some(map(ref, left))} to go" if left else None


async def replace(ctx: Context, view: View, jobs: list[ObjectRef]) -> str | None:
    s = await ctx.look(view)
    if waiting := await delete(ctx, s, jobs):
        return waiting
    complete = {label(job, indexes.REPLICATED_JOB) for job in s.all("Job") if is_true(job, "Complete")}
    # Kueue cannot ask for the quota of the finished Jobs again once it has admitted the Workload.
    short = kueue.reclaimed(s) - complete and paused(s)
    return "waiting for Kueue to count the replaced Jobs" if short else None
