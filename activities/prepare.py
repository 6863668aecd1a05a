"""Before a suspend's commit point: everything that can still refuse it, and the wait for the next checkpoint."""

from contextlib import suppress

from changeover.api.errors import Failed
from changeover.api.requests import AnyRequest
from changeover.api.results import Data
from changeover.execution.activity import NotYet, activity
from changeover.execution.context import Context
from changeover.kube import secrets
from changeover.kube.client import ApiError
from changeover.kube.snapshot import find
from changeover.lock.cleanups import StandDown
from changeover.lock.sweep import remove_our_marks
from changeover.objects import dig
from changeover.plans import suspend
from changeover.plans import work as plans
from changeover.ray import agent
from changeover.ray.dashboard import ENDED
from changeover.ray.survey import POLL_SECONDS
from changeover.records import ObjectRef, Saving, Stop
from changeover.stopping import checkpoint_command, next_checkpoint
from changeover.words import some


class Prepare(Data):
    stop: Stop
    request: AnyRequest


@activity("Get ready to give the job notice")
async def prepare_notice(ctx: Context, order: Prepare) -> Saving:
    """Starts the agent, checks that the work can be saved, and runs the user's own command."""
    stop = order.stop
    if command := suspend.command(await ctx.target(), await secrets.unstage(ctx.kube, order.request)):
        stop.saving.max_loss = "any"  # the command saves the work, or else the suspend fails
    survey, run_pods = await next_checkpoint.start_survey(ctx, stop)
    if stop.job and (status := dig(survey.jobs, 0, "status")) in ENDED:
        ctx.note(f"its Ray job had already ended as {status}; a resume runs it again")
    found = await survey.work(ctx.left(stop.timeout), ctx.say)
    if command:
        if why := await checkpoint_command.run(ctx, stop, survey.agent.ray, command, ctx.left(stop.timeout)):
            raise Failed(f"{why}, so the job keeps running; see `changeover logs {ctx.op.target}`")
        return stop.saving
    for job, work in found.items():
        plans.check(job, work, stop, run_pods)
        ctx.note(*(f"job {job}: {warning}" for warning in plans.warnings(work, stop.saving)))
    if not all(work.ready for work in found.values()):
        stop.saving.wait = max(stop.timeout, POLL_SECONDS)
    return stop.saving


@activity("Wait for the job's next checkpoint")
async def await_checkpoint(ctx: Context, stop: Stop) -> Saving:
    """It keeps its own deadline, since it gives up early if the job's rhythm shows that no checkpoint can come."""
    wait = next_checkpoint.of_pods if stop.notice == "pods" else next_checkpoint.of_ray_jobs
    late = await wait(ctx, stop)
    if late and not stop.saving.unattended:
        raise plans.refusal(*late, stop.saving.wait)
    stop.saving.waited_in_vain = bool(late)
    return stop.saving


@activity("Wait until the cluster has no running job", needs_lock=False)
async def check_idle(ctx: Context, _: Data) -> None:
    target = await find(ctx.kube, ctx.op.target, ctx.op.namespace, ctx.op.uid or None)
    cluster = await ctx.reach(ObjectRef.of(target)) if target["kind"] == "RayCluster" else None
    jobs = await agent.user_jobs(cluster, None) if cluster else []
    if running := [job["submission_id"] or job["job_id"] for job in jobs if job["status"] not in ENDED]:
        raise NotYet(f"it runs {some(running)}")


@activity("Take back what was prepared")
async def stand_down(ctx: Context, order: StandDown) -> None:
    stop = order.stop
    for owner in stop.holds:
        await remove_our_marks(ctx.kube, ctx.op.query(owner), owner.uid)
    if stop.cluster and stop.notice == "jobs":
        await ctx.stop_agent(stop.cluster, "Checkpoint")
        with suppress(ApiError):
            if cluster := await ctx.reach(stop.cluster):
                await cluster.stop(checkpoint_command.job_id(ctx))
