"""Reads each version's requests from its agent, and has them judged."""

import asyncio

from changeover.api.errors import Failed
from changeover.api.results import CanaryStep, Data, Sample
from changeover.execution.context import Context
from changeover.kube.client import ApiError
from changeover.lock.facts import Judged
from changeover.plans import analysis
from changeover.plans.analysis import Counts, Traffic
from changeover.ray.agent import Agent
from changeover.records import ObjectRef, Roll
from changeover.serving import drain

MOST_STEPS = 20


class CannotCount(Failed):
    """Our agent does not work on this Ray."""


class Meter:
    """One cluster's requests, since its agent first started."""

    def __init__(self, ctx: Context, cluster: ObjectRef) -> None:
        self._ctx, self._cluster = ctx, cluster
        self._agent: Agent | None = None

    async def agent(self) -> Agent:
        if not self._agent:
            if not (found := await self._ctx.reach(self._cluster)):
                raise ApiError(503, f"{self._cluster.name} has no running head")
            self._agent = await drain.start_agent(self._ctx, found)
        return self._agent

    async def read(self) -> Traffic:
        """Raises ApiError while it is not known."""
        try:
            report = await (await self.agent()).report()
        except ApiError:
            self._agent = None
            raise
        if "error" in report:
            raise CannotCount(f"our agent cannot count requests in {self._cluster.name} ({report['error']})")
        if report.get("traffic") is None:
            raise ApiError(503, f"our agent in {self._cluster.name} is not counting yet")
        return {app: Counts.model_validate(counts) for app, counts in report["traffic"].items()}


class Window(Data):
    """The stretch of traffic that one step is judged by."""

    name: str
    new_pods: int = 0
    old_pods: int = 0
    new_at_start: Traffic = {}
    old_at_start: Traffic | None = None
    """None if the old version no longer gets traffic."""
    baseline: Traffic | None = None
    """For a change in place, the requests from just before it."""
    new_at_last_pass: Traffic | None = None
    """Requests that have passed are not judged again, so that they cannot hide a fault that comes later."""


class Look(Data):
    step: CanaryStep
    window: Window
    is_idle: bool
    """Neither version has had a request since the rollout began."""
    watched: float = 0
    """For how many seconds the requests could be read."""


class Comparison:
    def __init__(self, ctx: Context, roll: Roll, new: ObjectRef | None) -> None:
        self._ctx, self._roll = ctx, roll
        self.old = Meter(ctx, roll.old)
        self.new = Meter(ctx, new) if new else self.old

    async def read(self) -> tuple[Traffic, Traffic]:
        """The new version's requests, and the old one's. An old cluster that has lost its head has none."""
        if self.new is self.old:
            return await self.new.read(), {}
        new, old = await asyncio.gather(self.new.read(), self.old.read(), return_exceptions=True)
        if isinstance(old, ApiError) and not await self._ctx.reach(self._roll.old):
            old = {}
        if isinstance(new, BaseException):
            raise new
        if isinstance(old, BaseException):
            raise old
        return new, old

    async def rebalance(self) -> None:
        """Makes keep-alive clients choose a pod again every second."""
        for version in (self.old, self.new):
            await (await version.agent()).tell("rebalance")

    async def look(self, window: Window, *, last: bool = False) -> Look:
        new, old = await self.read()
        old = old if window.baseline is None else window.baseline
        meanwhile = {} if window.old_at_start is None else analysis.since(old, window.old_at_start)
        unjudged = analysis.since(new, window.new_at_last_pass or window.new_at_start)
        verdict, reason = analysis.judge(unjudged, old, meanwhile, self._roll.checks, last_look=last)
        if verdict == "passed":
            window = window.model_copy(update={"new_at_last_pass": new})
        ours, theirs = (
            analysis.total(analysis.since(new, window.new_at_start)),
            analysis.total(meanwhile if window.old_pods else old),
        )
        if verdict != "failed":
            verdict = "passed" if window.new_at_last_pass else verdict
            reason = f"new: {ours.errors} of {ours.requests} failed; old: {theirs.errors} of {theirs.requests}"
        pods = max(1, window.new_pods + window.old_pods)
        samples = _sample(ours, window.new_pods, pods), _sample(theirs, window.old_pods, pods)
        step = CanaryStep(name=window.name, verdict=verdict, reason=reason, new=samples[0], old=samples[1])
        return Look(step=step, window=window, is_idle=not (new or old))


def _sample(counts: Counts, pods: int, all_pods: int) -> Sample:
    return Sample(pods=pods, share=pods / all_pods, requests=counts.requests, errors=counts.errors, p95=counts.p95)


async def record(ctx: Context, step: CanaryStep) -> Judged:
    earlier = ctx.lock.holder.fact(Judged) or Judged(steps=[])
    steps = [*(each for each in earlier.steps if each.name != step.name), step]
    if len(steps) > MOST_STEPS:  # the worst verdict is the rollout's, so each kind keeps a step
        steps.remove(next(each for each in steps if sum(other.verdict == each.verdict for other in steps) > 1))
    await ctx.lock.save(judged := Judged(steps=steps))
    return judged
