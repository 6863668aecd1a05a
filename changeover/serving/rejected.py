"""What becomes of a new cluster that is not to be switched to."""

from contextlib import suppress
from datetime import timedelta

from changeover.execution.context import Context
from changeover.kinds import ray, rayservice
from changeover.kube import traffic_split
from changeover.kube.client import ApiError
from changeover.kube.view import View
from changeover.lock import rejection
from changeover.lock.cleanups import GoBack
from changeover.objects import dig, name
from changeover.plans import serve
from changeover.records import ObjectRef
from changeover.serving.drain import Drain
from changeover.stopping import logs, teardown


async def leave_traffic(ctx: Context, back: GoBack) -> None:
    """Ends a canary. The requests that the new version has taken get the time that the old one's would."""
    await traffic_split.end(ctx.kube, await ctx.target())
    if not (new := back.new):
        return
    drain = Drain(ctx, new, kept_until=ctx.kube.now() + timedelta(seconds=back.roll.linger))

    async def drained(view: View) -> str | None:
        return None if rayservice.active(await ctx.target(view)) == new.name else await drain.why_not_quiet(view)

    if cut := await ctx.until(drained, max(back.roll.checks.drain_seconds, back.roll.linger + 1), poll=0.1):
        ctx.note(f"the new version's drain reached its deadline, and cut {cut}")
    await ctx.stop_agent(new, "Drain")
    back.traffic_split = False
    await ctx.lock.save()


async def keep_logs(ctx: Context, cluster: ObjectRef) -> None:
    """Its replicas' last lines, for `changeover logs`. Ray writes them to files, not to the pods' logs."""
    with suppress(ApiError):
        if found := await ctx.reach(cluster):
            replicas = [
                replica
                for deployment in serve.deployments(await found.serve()).values()
                for replica in (*deployment["replicas"], *dig(deployment, "recent_dead_replicas", default=[]))
                if replica.get("log_file_path")
            ]
            tails = {}
            for replica in replicas[: logs.MOST_LOGS]:
                path = replica["log_file_path"].removeprefix("/")
                tails[path.removeprefix("serve/")] = await found.tail_file(replica["node_id"], path, logs.LINES)
            await logs.keep(ctx, tails)


async def shut_out(ctx: Context, cluster: ObjectRef, rejected_version: str) -> None:
    """For the guard, which may not take the change out of the spec. Returns when the cluster's pods are gone."""
    await keep_logs(ctx, cluster)
    if not (obj := await ctx.kube.get(ctx.op.query(cluster), cluster.uid)):
        return
    await rejection.shut_out(ctx.kube, obj, rejected_version)

    async def gone(view: View) -> str | None:
        if rayservice.pending(await ctx.target(view)) != name(obj):
            await rejection.end_if_due(ctx.kube, obj)
            return None
        listed = await ctx.pods([ray.pod_selector(obj)], view)
        await teardown.delete_pods(ctx.kube, [obj], listed)
        return teardown.left_over(ctx, listed)

    await ctx.until(gone)
