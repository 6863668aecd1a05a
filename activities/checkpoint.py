"""Giving Ray jobs notice and time to save."""

import asyncio
import itertools
import math
from contextlib import suppress
from datetime import timedelta

from changeover.activities import helper, holds, secrets
from changeover.activities.helper import Helper
from changeover.activities.kube import ApiError
from changeover.activities.ray import ENDED, Ray
from changeover.activities.snapshot import Gone
from changeover.activities.step import Context, step
from changeover.activities.view import View
from changeover.errors import Failed, Refused
from changeover.kinds import pods, ray
from changeover.objects import Obj, age, dig, now, uid
from changeover.plans import suspend
from changeover.results import Saved
from changeover.words import span

HELPER_SECONDS = 60.0
BACKSTOP_MARGIN = 10
LOG_LINES = 200
LOG_CHARACTERS = 40_000


@step("Get ready to give the job notice", waits=True)
async def prepare(ctx: Context) -> None:
    """Everything that can still refuse: the helper, Ray Train's storage, and the user's own command."""
    op, stop = ctx.op, ctx.op.stop
    assert stop.cluster
    if not (cluster := await helper.reach(ctx, stop.cluster)):
        raise Refused("its head went away meanwhile; ask again")
    command = suspend.command(await ctx.target(), await secrets.unstage(ctx.kube, op.request))
    report = await _arm(ctx, cluster, HELPER_SECONDS)
    if "error" in report:
        raise Refused(f"our helper cannot work in this cluster ({report['error']}); use --no-checkpoint")
    for run in report.get("runs", []):
        if (why := suspend.why_unresumable(run, cluster.head)) and not command:
            raise Refused(f"the Ray Train run {run['name']} {why}; to suspend it anyway, use --no-checkpoint")
    if command and (why := await _run_command(ctx, cluster, command, ctx.left(stop.timeout))):
        raise Failed(f"{why}, so the job keeps running; see `changeover logs {op.result.target}`")


async def _jobs(ctx: Context, cluster: Ray) -> list[Obj]:
    """The user's jobs: the RayJob's own, or all that were submitted to the cluster."""
    job = ctx.op.stop.job
    listed = [found for found in [await cluster.job(job)] if found] if job else await cluster.jobs()
    return [j for j in listed if j["submission_id"] and not j["submission_id"].startswith(helper.PREFIX)]


async def _arm(ctx: Context, cluster: Ray, timeout: float) -> Obj:
    """Starts the helper if there is a job to notify, and returns its first report."""
    mine, jobs = Helper(cluster, ctx.op.id, "Checkpoint"), await _jobs(ctx, cluster)
    running = {job["submission_id"]: job["job_id"] for job in jobs if job["status"] == "RUNNING"}
    if ctx.op.stop.job and jobs and jobs[0]["status"] in ENDED and not await mine.exists():
        ctx.op.note(f"its Ray job had already ended as {jobs[0]['status']}; a resume runs it again")
    if not running and not await mine.exists():
        return {}
    await mine.start(jobs=running, seconds=math.ceil(ctx.op.stop.timeout) + 600)
    report: Obj = {}
    polls = itertools.count()

    async def reported(_: View) -> str | None:
        died = next(polls) % 20 == 19 and await mine.died()
        report.update(await mine.report() or ({"error": "it ended with no report"} if died else {}))
        return None if report else "starting our helper in the cluster"

    return {"error": "it did not start in time"} if await ctx.until(reported, timeout, poll=0.05) else report


async def _run_command(ctx: Context, cluster: Ray, command: str, timeout: float) -> str | None:
    """Returns why it failed, if it did."""
    name, job = _command_job(ctx), {}
    await cluster.submit(name, command, dig(await _jobs(ctx, cluster), 0, "runtime_env") if ctx.op.stop.job else None)

    async def ended(_: View) -> str | None:
        job.update(await cluster.job(name) or {"status": "FAILED"})
        return None if job["status"] in ENDED else "running the checkpoint command"

    late = await ctx.until(ended, timeout, poll=0.1)
    if job["status"] == "SUCCEEDED":
        ctx.op.note("the checkpoint command succeeded")
        return None
    await cluster.stop(name)
    await _keep_logs(ctx, cluster, [name])
    how = f"did not end in {span(ctx.op.stop.timeout)}" if late else f"exited with {job.get('driver_exit_code')}"
    return f"the checkpoint command {how}"


def _command_job(ctx: Context) -> str:
    return f"{helper.PREFIX}command-{ctx.op.id}"


@step("Take back what was prepared")
async def stand_down(ctx: Context) -> None:
    op, stop = ctx.op, ctx.op.stop
    for pin in stop.holds:
        await holds.let_go(ctx.kube, op.query(pin), pin.uid)
    if stop.cluster and stop.notice == "jobs":
        await helper.dismiss(ctx, stop.cluster, "Checkpoint")
        with suppress(ApiError):
            if cluster := await helper.reach(ctx, stop.cluster):
                await cluster.stop(_command_job(ctx))


@step("Give the job notice, and time to save")
async def checkpoint(ctx: Context) -> None:
    if ctx.op.phase == "committed":
        await save_logs(ctx, None if ctx.op.stopped.saved else await _let_it_save(ctx))


async def _let_it_save(ctx: Context) -> Ray | None:
    """Returns the cluster, if it was reached."""
    op, stop = ctx.op, ctx.op.stop
    if not stop.deadline:
        stop.deadline = now() + timedelta(seconds=stop.timeout)
        await ctx.write_down()
    watch = _Watch(ctx)
    late, _ = await asyncio.gather(ctx.until(watch.saved, watch.left, poll=0.05), set_backstop(ctx))
    unfinished = {
        "outcome": "cut" if late and watch.in_sight else "unknown",
        "seconds": stop.timeout - watch.left,
    }
    states = watch.states or ({stop.job: {}} if stop.job and (late or not watch.in_sight) else {})
    op.stopped.saved = [Saved.model_validate({"job": job, **unfinished, **state}) for job, state in states.items()]
    if op.stopped.saved:
        await ctx.write_down()
    return watch.cluster


class _Watch:
    """Follows the helper's reports. Whatever goes wrong, the jobs keep their time unless their head is gone."""

    def __init__(self, ctx: Context) -> None:
        self.ctx, self.stop = ctx, ctx.op.stop
        self.cluster: Ray | None = None
        self.states: dict[str, Obj] = {}
        self.told = self.in_sight = False

    @property
    def left(self) -> float:
        assert self.stop.deadline
        return max(0, (self.stop.deadline - now()).total_seconds())

    async def saved(self, view: View) -> str | None:
        assert self.stop.cluster
        self.in_sight = False
        head = ray.head(await helper.cluster_pods(self.ctx, self.stop.cluster, view), self.stop.cluster.name)
        if not head or pods.ended(head):
            return None
        try:
            self.cluster = self.cluster or await Ray.connect(self.ctx.kube, head)
            waiting = await self._follow(self.cluster)
        except ApiError as error:
            await asyncio.sleep(max(0.5, error.retry_after))
            return f"cannot see the job ({error}); {span(self.left)} left"
        if waiting:  # ask less often the longer it takes
            await asyncio.sleep(min(self.left, 1, (self.stop.timeout - self.left) / 200))
        return waiting

    async def _follow(self, cluster: Ray) -> str | None:
        mine = Helper(cluster, self.ctx.op.id, "Checkpoint")
        if not self.told:
            if self.ctx.op.action == "guard":
                await self._guard_prepares(cluster)
            await mine.go()
            self.told = True
            if not await mine.exists():
                self.in_sight = True
                return None
        report = await mine.report()
        self.states, self.in_sight = report.get("jobs", self.states), "error" not in report
        if not self.in_sight:
            self.ctx.op.note(f"our helper failed ({report['error']})")
            running = any(job["status"] not in ENDED for job in await _jobs(self.ctx, cluster))
            return f"our helper failed; {span(self.left)} left" if running else None
        done = self.states and all("outcome" in state for state in self.states.values())
        return None if done else f"the job is saving; {span(round(self.left))} left"

    async def _guard_prepares(self, cluster: Ray) -> None:
        """The guard arrives after the commit point, when nothing can refuse any more."""
        await _arm(self.ctx, cluster, self.left)
        with suppress(Gone):
            if command := suspend.command(await self.ctx.target(), None):
                self.ctx.op.note(*filter(None, [await _run_command(self.ctx, cluster, command, self.left)]))


async def set_backstop(ctx: Context) -> None:
    """If every worker dies now, the kubelet ends the pods at the deadline. This cannot be undone."""
    stop = ctx.op.stop
    assert stop.deadline
    if not stop.holds:  # its operator is still in charge, and would replace them
        return
    left = (stop.deadline - now()).total_seconds() + BACKSTOP_MARGIN

    async def limit(pod: Obj) -> None:
        seconds = max(1, math.ceil(age(pod["status"]["startTime"]) + left))
        if seconds < pod["spec"].get("activeDeadlineSeconds", math.inf) - 2:
            body = {"metadata": {"uid": uid(pod)}, "spec": {"activeDeadlineSeconds": seconds}}
            await ctx.kube.send_patch(pod, body)

    while True:
        try:
            listed = await ctx.pods(stop.pods)
            await holds.in_batches(limit(p) for p in listed if dig(p, "status", "startTime") and not pods.ended(p))
            return
        except ApiError as error:
            if not error.transient or now() > stop.deadline:
                ctx.op.note(f"its pods could not be given a deadline of their own: {error}")
                return
            await asyncio.sleep(max(0.2, error.retry_after))


async def save_logs(ctx: Context, cluster: Ray | None = None) -> None:
    """Keeps the drivers' last lines. They are worth a moment, and never worth holding GPUs for."""
    assert ctx.op.stop.cluster
    if not ctx.op.stop.logs:
        return
    try:
        async with asyncio.timeout(3):
            if cluster := cluster or await helper.reach(ctx, ctx.op.stop.cluster):
                job = ctx.op.stop.job
                names = [job] if job else [j["submission_id"] for j in await _jobs(ctx, cluster)][-5:]
                await _keep_logs(ctx, cluster, names)
    except (ApiError, TimeoutError, Gone) as error:
        ctx.op.note(f"the driver's log could not be kept: {error or 'Ray did not answer in time'}")


async def _keep_logs(ctx: Context, cluster: Ray, jobs: list[str]) -> None:
    tails = [f"==> {job} <==\n{(await cluster.tail(job, LOG_LINES))[-LOG_CHARACTERS:]}" for job in jobs]
    if tails:
        await secrets.save(ctx.kube, await ctx.target(), "logs", {"log": "\n".join(tails)})
