"""A canary's steps: moving a share of the traffic, and judging the requests. Neither half knows the other."""

import asyncio
import time
from contextlib import suppress

from changeover.activities.rollout import Release
from changeover.api.results import CanaryStep, Data
from changeover.execution.activity import activity
from changeover.execution.context import Context
from changeover.kinds import pods, ray
from changeover.kube import traffic_split
from changeover.kube.client import ApiError
from changeover.kube.view import View
from changeover.lock.cleanups import GoBack, StopAgent
from changeover.lock.facts import Judged
from changeover.objects import Obj, deleting, label, name, uid
from changeover.plans import analysis, serve
from changeover.plans.shares import pods_for_share
from changeover.redaction import redact
from changeover.serving import meter
from changeover.serving.candidate import Candidate
from changeover.serving.meter import CannotCount, Comparison, Look, Window
from changeover.serving.probes import Prober
from changeover.words import some

LOOK_SECONDS = 0.2
IDLE_SECONDS = 3.0
"""A service that has had no request since the rollout began is idle if it gets none in this much longer."""
BASELINE_SECONDS, BASELINE_REQUESTS = 8.0, 200


@activity("Start to count each version's requests")
async def start_counting(ctx: Context, release: Release) -> None:
    comparison = Comparison(ctx, release.roll, release.cluster)
    if not release.cluster:
        ctx.lock.owe(StopAgent(cluster=release.roll.old))
        await ctx.lock.save()

    async def counting(_: View) -> str | None:
        try:
            await comparison.read()
        except ApiError as error:
            return str(error)
        return None

    await ctx.until(counting, poll=LOOK_SECONDS)


@activity("Measure its errors before the change")
async def measure_baseline(ctx: Context, release: Release) -> Window:
    cluster = meter.Meter(ctx, release.roll.old)
    while True:
        before = await cluster.read()
        if (
            analysis.total(before).requests >= BASELINE_REQUESTS
            or ctx.left(BASELINE_SECONDS if before else IDLE_SECONDS) < 0
        ):
            return Window(name="after the change", baseline=before)
        await asyncio.sleep(LOOK_SECONDS)


class CountFromNow(Data):
    release: Release
    window: Window


@activity("Count from now on")
async def count_from_now(ctx: Context, order: CountFromNow) -> Window:
    new, _ = await Comparison(ctx, order.release.roll, order.release.cluster).read()
    serving = len(_endpoints(await ctx.cluster_pods(order.release.roll.old)))
    return order.window.model_copy(update={"new_at_start": new, "new_pods": serving})


class ShiftTraffic(Data):
    release: Release
    percent: int
    """0 is as little as the pods allow."""


@activity("Send a share of the traffic to the new version")
async def shift_traffic(ctx: Context, order: ShiftTraffic) -> Window | None:
    """None if one of the clusters has no pod that can take traffic."""
    roll, new_cluster, s = order.release.roll, order.release.cluster, await ctx.look()
    assert new_cluster
    old, new = ([pod for pod in s.pods if label(pod, ray.CLUSTER) == each.name] for each in (roll.old, new_cluster))
    if not (_endpoints(old) and _endpoints(new)):
        return None
    joining, staying = pods_for_share(order.percent, len(_endpoints(new)), len(_endpoints(old)))
    comparison = Comparison(ctx, roll, new_cluster)
    new_at_start, old_at_start = await comparison.read()
    ctx.lock.owe(GoBack(roll=roll, new=new_cluster)).traffic_split = True
    await ctx.lock.save()
    left_out = {uid(pod) for pod in (*_endpoints(old)[staying:], *new)} - set(map(uid, _endpoints(new)[:joining]))
    chosen = [pod for pod in (*new, *old) if uid(pod) not in left_out]
    old_cluster = next(cluster for cluster in s.parts if uid(cluster) == roll.old.uid)
    await traffic_split.split(ctx.kube, s.target, old_cluster, chosen, [pod for pod in s.pods if uid(pod) in left_out])
    await comparison.rebalance()
    step = f"at {100 * joining / (joining + staying):.0f}%"
    return Window(name=step, new_pods=joining, old_pods=staying, new_at_start=new_at_start, old_at_start=old_at_start)


def _endpoints(listed: list[Obj]) -> list[Obj]:
    """The pods that the serve Service would list as ready, workers first."""
    serving = (pod for pod in listed if pods.ready(pod) and label(pod, ray.SERVE) == "true" and not deleting(pod))
    return sorted(serving, key=lambda pod: (label(pod, "ray.io/node-type") == "head", name(pod)))


@activity("Take the new version out of traffic")
async def take_out_of_traffic(ctx: Context, _: Data) -> None:
    await traffic_split.select_active_cluster(ctx.kube, await ctx.target())


class Watch(Data):
    release: Release
    window: Window
    seconds: float = 0
    ends_when_passed: bool = False
    is_last_look: bool = False


@activity("Compare the two versions' requests")
async def watch_traffic(ctx: Context, order: Watch) -> Look:
    """Returns after its time, or at once with a failure. Time in which the requests cannot be read does not count."""
    release, window, watched = order.release, order.window, 0.0
    comparison = Comparison(ctx, release.roll, release.cluster)
    candidate = await Candidate.load(ctx, release.roll, release.cluster)
    async with View(ctx.kube) as view:
        while True:
            began = time.monotonic()
            await (candidate.look(view) if release.roll.ours else candidate.behind_gate(view))
            try:
                look = await comparison.look(window, last=order.is_last_look)
            except ApiError as error:
                ctx.say(f"cannot read the requests: {error}")
                await asyncio.sleep(1)
                continue
            passed = order.ends_when_passed and look.step.verdict == "passed"
            if passed or look.step.verdict == "failed" or watched >= order.seconds:
                return look.model_copy(update={"watched": watched})
            ctx.say(look.step.reason)
            await view.changed(LOOK_SECONDS)
            window, watched = look.window, watched + min(1, time.monotonic() - began)


@activity("Record the verdict")
async def record_verdict(ctx: Context, step: CanaryStep) -> Judged:
    return await meter.record(ctx, step)


class Bake(Data):
    release: Release
    window: Window | None
    """None if its requests are not to be judged."""


@activity("Bake: keep the old cluster warm, and keep judging the new one")
async def check_health(ctx: Context, order: Bake) -> Look | None:
    """Returns at once if all is well. It looks again while anything is amiss or unknown, and fails if trouble lasts."""
    roll, cluster = order.release.roll, order.release.cluster
    candidate, prober = await Candidate.load(ctx, roll, cluster), await Prober.load(ctx, roll)
    comparison, look = Comparison(ctx, roll, cluster), None

    async def healthy(view: View) -> str | None:
        nonlocal look
        s = await candidate.look(view)
        try:
            with suppress(CannotCount):
                look = await comparison.look(order.window) if order.window else None
            if look and look.step.verdict == "failed":
                return None
            status = await candidate.status(s, cluster or roll.old)
        except ApiError as error:
            await asyncio.sleep(0.5)
            return f"its health is not known: {error}"
        candidate.unready(s, cluster or roll.old, status)
        trouble = redact(some(serve.in_status(status, "UNHEALTHY")), s.target)
        return await prober.check(candidate.serving, trouble or ("" if candidate.serving else "no pod of it is ready"))

    await ctx.until(healthy, poll=0)
    return look


@activity("Stop counting requests")
async def stop_agent(ctx: Context, order: StopAgent) -> None:
    await ctx.stop_agent(order.cluster, "Drain")
