"""Before a suspend's commit point: everything that can still refuse it, and the wait for the next checkpoint."""

import asyncio
from contextlib import suppress

from changeover.api.errors import Failed, Refused
from changeover.execution.activity import Context, step
from changeover.kinds import pods
from changeover.kube import pod_logs, secrets
from changeover.kube.client import ApiError
from changeover.kube.view import View
from changeover.lock.sweep import remove_our_marks
from changeover.objects import Obj, dig
from changeover.plans import suspend
from changeover.plans import work as plans
from changeover.plans.work import Work
from changeover.ray import agent
from changeover.ray.dashboard import ENDED, Ray
from changeover.ray.survey import POLL_SECONDS, Survey
from changeover.stopping import logs
from changeover.words import span


async def _survey(ctx: Context) -> tuple[Survey, list[Obj]]:
    """The agent, and the run's pods."""
    op, stop = ctx.op, ctx.op.stop
    assert stop.cluster
    cluster, run_pods = await asyncio.gather(ctx.reach(stop.cluster), ctx.pods(stop.pods))
    if not cluster:
        raise Refused("its head went away meanwhile; ask again")
    return await Survey.start(ctx.kube, cluster, op.id, stop, run_pods), run_pods


@step("Get ready to give the job notice", waits=True)
async def prepare(ctx: Context) -> None:
    """Starts the agent, checks that the work can be saved, and runs the user's own command."""
    op, stop = ctx.op, ctx.op.stop
    if command := suspend.command(await ctx.target(), await secrets.unstage(ctx.kube, op.request)):
        stop.saving.max_loss = "any"  # the command saves the work, or else the suspend fails
    survey, run_pods = await _survey(ctx)
    if stop.job and (status := dig(survey.jobs, 0, "status")) in ENDED:
        op.note(f"its Ray job had already ended as {status}; a resume runs it again")
    found = await survey.work(ctx.left(stop.timeout), ctx.say)
    if not command:
        for job, work in found.items():
            plans.check(job, work, stop, run_pods)
            op.note(*(f"job {job}: {warning}" for warning in plans.warnings(work, stop.saving)))
        if not all(work.ready for work in found.values()):
            stop.saving.wait = max(stop.timeout, POLL_SECONDS)
    elif why := await run_command(ctx, survey.agent.ray, command, ctx.left(stop.timeout)):
        raise Failed(f"{why}, so the job keeps running; see `changeover logs {op.result.target}`")


@step("Wait for the job's next checkpoint", waits=True)
async def await_checkpoint(ctx: Context) -> None:
    saving = ctx.op.stop.saving
    late = await (_await_pods(ctx) if ctx.op.stop.notice == "pods" else _await_ray_jobs(ctx))
    if late and not saving.unattended:
        raise plans.refusal(*late, saving.wait)
    saving.waited_in_vain = bool(late)


def _gives_up(ctx: Context, work: Work) -> bool:
    """Nobody hears a schedule refuse, so it waits to the end even if the job's rhythm gives no hope."""
    saving = ctx.op.stop.saving
    left = ctx.left(saving.wait)
    ctx.say(f"{plans.last_checkpoint(work)}; {span(round(max(0, left)))} left")
    return (left <= 0 and not work.undecided) or (plans.cannot_come_in(work, left) and not saving.unattended)


async def _await_ray_jobs(ctx: Context) -> tuple[str, Work] | None:
    """Returns a job whose checkpoint did not come, if there is one."""
    survey, _ = await _survey(ctx)
    while True:
        waiting = {job: work for job, work in (await survey.work(0, ctx.say)).items() if not work.ready}
        if not waiting:
            return None
        for job, work in waiting.items():
            if _gives_up(ctx, work):
                return f"job {job}", work
        await asyncio.sleep(POLL_SECONDS)


async def _await_pods(ctx: Context) -> tuple[str, Work] | None:
    stop, saving = ctx.op.stop, ctx.op.stop.saving
    assert saving.log and saving.max_loss != "any"
    while running := [pod for pod in await ctx.pods(stop.pods) if pods.running(pod)]:
        work = await pod_logs.history(ctx.kube, running, saving)
        if work.ready and work.age is None:  # it has not run for as long as may be lost
            break
        if _gives_up(ctx, work) and not work.ready:
            return "it", work
        seconds = min(60, ctx.left(saving.wait))
        if saved_at := await pod_logs.next_save(ctx.kube, running, saving.log, saving.max_loss, seconds):
            saving.logged_at = saved_at
            break
        if ctx.left(saving.wait) <= 0:
            return "it", await pod_logs.history(ctx.kube, running, saving)
    return None


async def run_command(ctx: Context, cluster: Ray, command: str, timeout: float) -> str | None:
    """Returns why it failed, if it did."""
    name, job, own = _command_job(ctx), {}, ctx.op.stop.job
    await cluster.submit(name, command, dig(await cluster.job(own), "runtime_env") if own else None)

    async def ended(_: View) -> str | None:
        job.update(await cluster.job(name) or {"status": "FAILED"})
        return None if job["status"] in ENDED else "running the checkpoint command"

    late = await ctx.until(ended, timeout, poll=0.1)
    if job["status"] == "SUCCEEDED":
        ctx.op.note("the checkpoint command succeeded")
        return None
    await cluster.stop(name)
    await logs.keep(ctx, {name: await cluster.tail(name, logs.LINES)})
    how = f"did not end in {span(ctx.op.stop.timeout)}" if late else f"exited with {job.get('driver_exit_code')}"
    return f"the checkpoint command {how}"


def _command_job(ctx: Context) -> str:
    return f"{agent.PREFIX}command-{ctx.op.id}"


@step("Take back what was prepared")
async def stand_down(ctx: Context) -> None:
    op, stop = ctx.op, ctx.op.stop
    op.stopped.saved = []
    for pin in stop.holds:
        await remove_our_marks(ctx.kube, op.query(pin), pin.uid)
    if stop.cluster and stop.notice == "jobs":
        await ctx.stop_agent(stop.cluster, "Checkpoint")
        with suppress(ApiError):
            if cluster := await ctx.reach(stop.cluster):
                await cluster.stop(_command_job(ctx))
