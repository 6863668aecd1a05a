"""After the switch: evidence that traffic has left a cluster, and that its requests have finished."""

import asyncio
import math
from contextlib import suppress
from datetime import datetime, timedelta

from changeover.activities.checkpoint import set_backstop
from changeover.api.errors import Failed
from changeover.api.requests import Suspend
from changeover.api.results import Drained
from changeover.execution.activity import Context, step
from changeover.kinds import Snapshot, is_suspended, pods, ray, rayservice
from changeover.kube.client import ApiError, Call
from changeover.kube.snapshot import Gone
from changeover.kube.view import Reader, View
from changeover.objects import Obj, Query, controller, dig, label, name, now, uid
from changeover.plans.rollout import KUBE_PROXY
from changeover.ray.agent import Agent
from changeover.ray.dashboard import Ray, ask_serve
from changeover.records import ObjectRef, Operation
from changeover.words import count, some, span

QUIET_SECONDS = 0.5


async def services(ctx: Context, reader: Reader) -> list[Obj]:
    """The RayService's own head and serve Services."""
    labels = f"{ray.ORIGIN}={ctx.op.result.target.partition('/')[2]}"
    listed = await reader.list(Query("Service", ctx.op.namespace, labels=labels))
    return [service for service in listed if controller(service).get("uid") == ctx.op.uid]


async def why_not_moved(ctx: Context, reader: Reader, s: Snapshot, leaving: ObjectRef, enough: int) -> str | None:
    """Judges by the EndpointSlices, which are what kube-proxy acts on."""
    if leaving.name in (rayservice.active(s.target), rayservice.pending(s.target)):
        return f"waiting for KubeRay to switch away from {leaving.name}"
    arrived = {uid(pod) for pod in s.pods if label(pod, ray.CLUSTER) == rayservice.active(s.target)}
    if not (found := await services(ctx, reader)):
        return "it has no Services"
    for service in found:
        labels = f"kubernetes.io/service-name={name(service)}"
        slices = await reader.list(Query("EndpointSlice", ctx.op.namespace, labels=labels))
        endpoints = [endpoint for part in slices for endpoint in part.get("endpoints") or []]
        if stale := [e for e in endpoints if dig(e, "targetRef", "uid") not in arrived]:
            return f"service/{name(service)} still lists {some(str(dig(e, 'targetRef', 'name')) for e in stale)}"
        ready = {e["targetRef"]["uid"] for e in endpoints if dig(e, "conditions", "ready", default=True)}
        wanted = enough if dig(service, "spec", "selector", "ray.io/serve") else 1
        if len(ready) < wanted:
            return f"service/{name(service)} has {len(ready)} of {count(wanted, 'ready endpoint')}"
    return None


async def remove_gate(ctx: Context, service: Obj) -> None:
    if ctx.op.roll.new and (cluster := await ctx.reach(ctx.op.roll.new)):
        await cluster.open_gate(service["spec"])


@step("Wait for the EndpointSlices to hold only the right pods", waits=True)
async def await_endpoints(ctx: Context) -> None:
    op, roll = ctx.op, ctx.op.roll
    if roll.left_at:
        return

    async def moved(view: View) -> str | None:
        assert roll.leaving
        s = await ctx.look(view)
        if not roll.back and rayservice.pending(s.target) and ctx.left(KUBE_PROXY) < 0:
            with suppress(ApiError):  # an abandoned attempt at an earlier step may have shut the gate again
                await remove_gate(ctx, await ctx.target())
        return None if is_suspended(s.target) else await why_not_moved(ctx, view, s, roll.leaving, roll.enough)

    if not roll.back:
        if waiting := await ctx.until(moved, ctx.left(roll.ready_timeout)):
            raise Failed(f"traffic did not move in {span(roll.ready_timeout)}: {waiting}")
    else:
        with suppress(Gone):
            # On our own way back there is nowhere else to go, so there is no deadline.
            if waiting := await ctx.until(moved, math.inf if roll.reverted_at else ctx.left(roll.checks.drain_seconds)):
                op.note(f"{roll.old.name} was left to KubeRay's own timer: {waiting}")
                roll.leaving = None
    roll.left_at = now()
    if op.result.rolled and not roll.back:
        op.result.rolled.switched_at = roll.left_at
    await ctx.save()


async def start_agent(ctx: Context, cluster: ObjectRef) -> None:
    """It takes seconds to start, which may as well pass before the switch. The drain makes up for a failure."""
    with suppress(ApiError):
        if found := await ctx.reach(cluster):
            await _start(ctx, found)


async def _start(ctx: Context, cluster: Ray) -> Agent:
    status = await cluster.serve()
    ports = [dig(status, options, "port") for options in ("http_options", "grpc_options")]
    mine = Agent(cluster, ctx.op.id, "Drain", ports=[port for port in ports if port] or [8000])
    await mine.start()
    return mine


@step("Move clients off the old pods, and let their requests finish", waits=True)
async def drain(ctx: Context) -> None:
    roll = ctx.op.roll
    assert roll.leaving and roll.left_at
    kept_until = roll.left_at + timedelta(seconds=roll.linger)
    if not roll.deadline:
        roll.deadline = max(kept_until, now() + timedelta(seconds=roll.checks.drain_seconds))
        await ctx.save()
    await _Drain(ctx, roll.leaving, kept_until, roll.checks.idle_check).run(roll.deadline)


@step("Let running requests finish")
async def drain_for_suspend(ctx: Context) -> None:
    op, stop = ctx.op, ctx.op.stop
    assert stop.cluster and op.stopped.committed_at
    if op.phase == "committed":
        stop.deadline = op.stopped.committed_at + timedelta(seconds=stop.timeout)
        kept_until = min(stop.deadline, op.stopped.committed_at + timedelta(seconds=KUBE_PROXY))
        await asyncio.gather(_Drain(ctx, stop.cluster, kept_until, None).run(stop.deadline), set_backstop(ctx))


def _accepts_cutting(op: Operation) -> bool:
    """True if the user set a drain timeout, or asked for no drain."""
    if isinstance(op.request, Suspend):
        return not op.request.checkpoint
    return op.roll.checks.drain_timeout is not None


class _Drain:
    def __init__(self, ctx: Context, cluster: ObjectRef, kept_until: datetime, idle_check: str | None) -> None:
        self.ctx, self.cluster, self.kept_until, self.idle_check = ctx, cluster, kept_until, idle_check
        self.agent: Agent | None = None
        self.stale: object = None
        """The agent's clock in the last report from before the cluster could be called quiet."""

    async def run(self, deadline: datetime) -> None:
        # A deadline that falls with `kept_until` still leaves time for one fresh report.
        end = max(deadline, self.kept_until + timedelta(seconds=2 * QUIET_SECONDS), now() + timedelta(seconds=1))
        cut = await self.ctx.until(self.quiet, (end - now()).total_seconds(), poll=0.1)
        self.ctx.op.stopped.drained = Drained(seconds=-self.ctx.left(0), forced=bool(cut), cut=cut)
        if cut and not _accepts_cutting(self.ctx.op):
            self.ctx.op.result.outcome = "forced"

    async def quiet(self, view: View) -> str | None:
        listed = [pod for pod in await self.ctx.cluster_pods(self.cluster, view) if not pods.ended(pod)]
        if not listed:
            return None
        try:
            report = await self._report(listed)
        except ApiError as error:
            self.agent = None
            await asyncio.sleep(max(0.5, error.retry_after))
            return f"an unknown number of requests ({error})"
        if report.get("open") is None:
            return f"an unknown number of requests (our agent {'failed' if 'error' in report else 'is not counting'})"
        early = now() < self.kept_until
        if early or self.stale is None:
            self.stale = report["at"]
        if report["open"] or report["quiet"] < QUIET_SECONDS:
            return f"{count(report['open'], 'open connection')}" if report["open"] else "connections that just closed"
        if early or report["at"] == self.stale:
            return f"nothing; kept for {span(max(0, round((self.kept_until - now()).total_seconds())))} more"
        return await self._busy(listed)

    async def _report(self, listed: list[Obj]) -> Obj:
        if not self.agent:
            if not (head := ray.head(listed, self.cluster.name)):
                raise ApiError(503, "the head is gone")
            self.agent = await _start(self.ctx, await Ray.connect(self.ctx.kube, head))
            await self.agent.go()
        return await self.agent.report()

    async def _busy(self, listed: list[Obj]) -> str | None:
        """The user's own idle check, for work that no connection shows."""
        for pod in filter(pods.ready, listed if self.idle_check else []):
            assert self.idle_check
            with suppress(ApiError):
                if await ask_serve(self.ctx.kube, pod, Call("GET", self.idle_check)) == 200:
                    continue
            self.stale = None
            await asyncio.sleep(0.5)
            return f"work on pod {name(pod)}, whose idle check does not pass"
        return None
