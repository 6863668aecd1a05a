"""Waits for the next checkpoint of a job that saves only now and then."""

import asyncio

from changeover.api.errors import Refused
from changeover.execution.context import Context
from changeover.kinds import pods
from changeover.kube import pod_logs
from changeover.objects import Obj
from changeover.plans import work as plans
from changeover.plans.work import Work
from changeover.ray.survey import POLL_SECONDS, Survey
from changeover.records import Saving, Stop
from changeover.words import span

Late = tuple[str, Work]
"""A job whose checkpoint did not come, and what is known of it."""


async def start_survey(ctx: Context, stop: Stop) -> tuple[Survey, list[Obj]]:
    """The agent, and the run's pods."""
    assert stop.cluster
    cluster, run_pods = await asyncio.gather(ctx.reach(stop.cluster), ctx.pods(stop.pods))
    if not cluster:
        raise Refused("its head went away meanwhile; ask again")
    return await Survey.start(ctx.kube, cluster, ctx.agent_id, stop, run_pods), run_pods


def _gives_up(ctx: Context, saving: Saving, work: Work) -> bool:
    """Nobody hears a schedule refuse, so it waits to the end even if the job's rhythm gives no hope."""
    left = ctx.left(saving.wait)
    ctx.say(f"{plans.last_checkpoint(work)}; {span(round(max(0, left)))} left")
    return (left <= 0 and not work.undecided) or (plans.cannot_come_in(work, left) and not saving.unattended)


async def of_ray_jobs(ctx: Context, stop: Stop) -> Late | None:
    survey, _ = await start_survey(ctx, stop)
    while waiting := {job: work for job, work in (await survey.work(0, ctx.say)).items() if not work.ready}:
        for job, work in waiting.items():
            if _gives_up(ctx, stop.saving, work):
                return f"job {job}", work
        await asyncio.sleep(POLL_SECONDS)
    return None


async def of_pods(ctx: Context, stop: Stop) -> Late | None:
    """Sets `stop.saving.logged_at` when a save is seen."""
    saving = stop.saving
    assert saving.log and saving.max_loss != "any"
    while running := [pod for pod in await ctx.pods(stop.pods) if pods.running(pod)]:
        work = await pod_logs.history(ctx.kube, running, saving)
        if work.ready and work.age is None:  # it has not run for as long as may be lost
            break
        if _gives_up(ctx, saving, work) and not work.ready:
            return "it", work
        seconds = min(60, ctx.left(saving.wait))
        if saved_at := await pod_logs.next_save(ctx.kube, running, saving.log, saving.max_loss, seconds):
            saving.logged_at = saved_at
            break
        if ctx.left(saving.wait) <= 0:
            return "it", await pod_logs.history(ctx.kube, running, saving)
    return None
