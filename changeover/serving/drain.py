"""Moves clients off a cluster that has lost its traffic, and sees its requests finish."""

import asyncio
from contextlib import suppress
from datetime import datetime, timedelta

from changeover.api.results import Drained
from changeover.execution.context import Context
from changeover.kinds import pods, ray
from changeover.kube.client import ApiError, Call
from changeover.kube.view import View
from changeover.objects import Obj, dig, name
from changeover.ray.agent import Agent
from changeover.ray.dashboard import Ray, ask_serve
from changeover.records import ObjectRef, Removal
from changeover.words import count, span

QUIET_SECONDS = 0.5


async def start_agent_early(ctx: Context, cluster: ObjectRef) -> None:
    """It takes seconds to start, which may as well pass before the switch. The drain makes up for a failure."""
    with suppress(ApiError):
        if found := await ctx.reach(cluster):
            await start_agent(ctx, found)


async def start_agent(ctx: Context, cluster: Ray) -> Agent:
    status = await cluster.serve()
    mine = Agent(cluster, ctx.agent_id, "Drain", ports=[dig(status, "http_options", "port", default=8000)])
    await mine.start()
    return mine


class Drain:
    """`kept_until` is when routers can be trusted to send nothing more. Until then no quiet counts.

    With `only`, the rest of the cluster serves on.
    """

    def __init__(
        self,
        ctx: Context,
        cluster: ObjectRef,
        kept_until: datetime,
        idle_check: str | None = None,
        only: Removal | None = None,
    ) -> None:
        self.ctx, self.cluster, self.kept_until, self.idle_check = ctx, cluster, kept_until, idle_check
        self.only = only
        self.agent: Agent | None = None
        self.stale: object = None
        """The agent's clock in the last report from before the cluster could be called quiet."""

    async def until(self, deadline: datetime) -> Drained:
        """For a cleanup, which has no workflow to keep its deadline."""
        began, last_look = self.ctx.kube.now(), timedelta(seconds=2 * QUIET_SECONDS)
        end = max(deadline, self.kept_until + last_look, began + last_look)
        cut = await self.ctx.until(self.why_not_quiet, (end - began).total_seconds(), poll=0.1)
        return Drained(seconds=(self.ctx.kube.now() - began).total_seconds(), forced=bool(cut), cut=cut)

    async def why_not_quiet(self, view: View) -> str | None:
        listed = [pod for pod in await self.ctx.cluster_pods(self.cluster, view) if not pods.ended(pod)]
        if not listed:
            return None
        try:
            report = await self._report(listed)
        except ApiError as error:
            self.agent = None
            await asyncio.sleep(max(0.5, error.retry_after))
            return f"an unknown number of requests ({error})"
        if report.get("open") is None or report.get("leaving") != (self.only.nodes if self.only else None):
            return f"an unknown number of requests (our agent {'failed' if 'error' in report else 'is not counting'})"
        early = self.ctx.kube.now() < self.kept_until
        if early or self.stale is None:
            self.stale = report["at"]
        if report["open"] or report["quiet"] < QUIET_SECONDS:
            return f"{count(report['open'], 'open connection')}" if report["open"] else "connections that just closed"
        if early or report["at"] == self.stale:
            left = (self.kept_until - self.ctx.kube.now()).total_seconds()
            return f"no request is open; the pods stay {span(max(0, round(left)))} more, in case one still comes"
        return await self._busy([pod for pod in listed if not self.only or ObjectRef.of(pod) in self.only.pods])

    async def _report(self, listed: list[Obj]) -> Obj:
        if not self.agent:
            if not (head := ray.head(listed, self.cluster.name)):
                raise ApiError(503, "the head is gone")
            self.agent = await start_agent(self.ctx, await Ray.connect(self.ctx.kube, head))
            await (self.agent.tell("nodes", leaving=self.only.nodes, gone=[]) if self.only else self.agent.go())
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
