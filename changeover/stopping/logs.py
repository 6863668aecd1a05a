"""Keeps a job's last log lines for `changeover logs`, and keeps secrets out of the one line that a result quotes."""

import asyncio
from contextlib import suppress

from changeover.api.results import Saved
from changeover.execution.context import Context
from changeover.kube import secrets
from changeover.kube.client import ApiError
from changeover.kube.snapshot import Gone
from changeover.objects import Obj
from changeover.ray import agent
from changeover.ray.dashboard import Ray
from changeover.records import Stop
from changeover.redaction import redact

LINES = 200
CHARACTERS = 40_000
MOST_LOGS = 5


async def keep(ctx: Context, logs: dict[str, str]) -> None:
    """`logs` is by job or pod, the one that matters most first."""
    tails = [f"==> {name} <==\n{text[-CHARACTERS:]}" for name, text in list(logs.items())[:MOST_LOGS]]
    if tails:
        await secrets.save(ctx.kube, await ctx.target(), "logs", {"log": "\n".join(tails)})


async def save_driver_logs(ctx: Context, stop: Stop, saved: list[Saved], cluster: Ray | None = None) -> None:
    """The drivers' last lines are worth a moment, and never worth holding GPUs for."""
    assert stop.cluster
    if not stop.logs:
        return
    try:
        async with asyncio.timeout(3):
            if cluster := cluster or await ctx.reach(stop.cluster):
                jobs = [stop.job] if stop.job else [j["submission_id"] for j in await agent.user_jobs(cluster, None)]
                lost = {each.job for each in saved if each.forced}
                wanted = sorted(filter(None, reversed(jobs)), key=lambda job: job not in lost)[:MOST_LOGS]
                await keep(ctx, {job: await cluster.tail(job, LINES) for job in wanted})
    except (ApiError, TimeoutError, Gone) as error:
        ctx.note(f"the driver's log could not be kept: {str(error) or 'Ray did not answer in time'}")


async def without_secrets(ctx: Context, line: str, pod: Obj, *sources: Obj) -> str:
    """A line that a job logged, less the values of its variables and arguments, those from Secrets included."""
    try:
        with suppress(Gone):
            sources += (await ctx.target(),)
        from_secrets = [{"value": value} for value in await secrets.used_by(ctx.kube, pod)]
    except ApiError:
        return line.partition(":")[0][:100]  # the error's type alone
    return redact(line, pod, from_secrets, *sources)
