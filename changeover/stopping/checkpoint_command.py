"""The user's own command that saves the work. It runs as a Ray job, in the runtime environment of theirs."""

from changeover.execution.context import Context
from changeover.kube.view import View
from changeover.objects import Obj, dig
from changeover.ray import agent
from changeover.ray.dashboard import ENDED, Ray
from changeover.records import Stop
from changeover.stopping import logs
from changeover.words import span


def job_id(ctx: Context) -> str:
    return f"{agent.PREFIX}command-{ctx.agent_id}"


async def run(ctx: Context, stop: Stop, cluster: Ray, command: str, timeout: float) -> str | None:
    """Returns why it failed, if it did."""
    name = job_id(ctx)
    job: Obj = {}
    await cluster.submit(name, command, dig(await cluster.job(stop.job), "runtime_env") if stop.job else None)

    async def ended(_: View) -> str | None:
        job.update(await cluster.job(name) or {"status": "FAILED"})
        return None if job["status"] in ENDED else "running the checkpoint command"

    late = await ctx.until(ended, timeout, poll=0.1)
    if job["status"] == "SUCCEEDED":
        ctx.note("the checkpoint command succeeded")
        return None
    await cluster.stop(name)
    await logs.keep(ctx, {name: await cluster.tail(name, logs.LINES)})
    how = f"did not end in {span(stop.timeout)}" if late else f"exited with {job.get('driver_exit_code')}"
    return f"the checkpoint command {how}"
