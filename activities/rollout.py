"""A rollout up to the switch: the change, the wait behind the gate, and the opening."""

import asyncio
from contextlib import suppress

from changeover.activities.drain import remove_gate, start_agent
from changeover.activities.lock import announce
from changeover.activities.retire import observed
from changeover.api.errors import Failed, Refused
from changeover.execution.activity import Context, step
from changeover.kinds import rayservice
from changeover.kube import secrets
from changeover.kube.client import ApiError
from changeover.kube.snapshot import Gone
from changeover.kube.view import View
from changeover.lock import lease
from changeover.objects import Obj
from changeover.planner.planning import wanted_spec
from changeover.plans import serve
from changeover.records import LockRecord
from changeover.redaction import redact
from changeover.serving.candidate import Candidate
from changeover.serving.probes import Prober
from changeover.serving.specs import Specs, Superseded, has_spec
from changeover.stopping import teardown
from changeover.words import some, span


@step("Keep KubeRay from deleting the old cluster, and change the spec")
async def change(ctx: Context) -> None:
    op, roll = ctx.op, ctx.op.roll
    if not roll.saved:
        service = await ctx.target()
        if roll.ours and service["metadata"]["generation"] != roll.generation:
            raise Refused("someone changed its spec while the plan was made; ask again")
        if roll.ours:
            request = await secrets.unstage(ctx.kube, op.request)
            after = await wanted_spec(ctx.kube, service, request, op.result.started_at)
            await Specs(service["spec"], after).save(ctx, service)
        roll.saved = True
        await ctx.save()
    if roll.effect == "new cluster":
        await teardown.detach(ctx, roll.old)
    if roll.ours and not roll.unforeseen:
        specs = await Specs.load(ctx)
        first = specs.withheld if roll.effect == "new cluster" else specs.after
        await specs.apply(ctx, first, only_if=lambda service: has_spec(service, specs.before))
    if roll.effect == "new cluster" and not roll.unforeseen:
        await start_agent(ctx, roll.old)
    else:
        await _expect_no_new_cluster(ctx, await observed(ctx))


async def _expect_no_new_cluster(ctx: Context, service: Obj) -> None:
    """A cluster that the plan did not foresee has no gate. It is taken back like any other, before it is ready."""
    roll = ctx.op.roll
    if rayservice.pending(service) and not roll.unforeseen:
        (await Specs.load(ctx)).check(service)
        roll.effect, roll.final, roll.unforeseen = "new cluster", False, True
        await ctx.save()
    if roll.unforeseen:
        await teardown.detach(ctx, roll.old)
        raise Failed(
            f"KubeRay began a new cluster for a change that should need none, so {roll.old.name} was not made from "
            "the present rayClusterConfig; change that in the same rollout"
        )
    if rayservice.active(service) not in ("", roll.old.name):
        roll.final = True  # the old cluster was not detached, so there is nothing to go back to
        await ctx.save()
        raise Failed(f"KubeRay made {rayservice.active(service)} unforeseen, and has switched to it unchecked")


@step("Wait until the new cluster is ready, warm and probed", waits=True)
async def await_ready(ctx: Context) -> None:
    roll, candidate, prober = ctx.op.roll, await Candidate.load(ctx), await Prober.load(ctx)

    async def passed(view: View) -> str | None:
        return await candidate.behind_gate(view) or await prober.check(candidate.serving)

    try:
        # The guard's gate is a race with KubeRay's next pass, 2 s after its first.
        if not roll.rejected and (waiting := await ctx.until(passed, ctx.left(roll.ready_timeout), poll=0.25)):
            raise Failed(f"the new cluster was not ready in {span(roll.ready_timeout)}: {waiting}")
    except Failed as error:
        if roll.ours or isinstance(error, Superseded):
            raise
        roll.rejected, roll.generation = True, (await ctx.target())["metadata"]["generation"]
        ctx.op.result.summary = str(error)
    await ctx.save()
    if roll.rejected:
        await _keep_shut(ctx, candidate, ctx.op.result.summary)


async def _keep_shut(ctx: Context, candidate: Candidate, why: str) -> None:
    """The guard may not edit the spec, so a rejected cluster waits behind the gate until someone does."""
    advice = f"{why}. The gate stays shut, and {ctx.op.roll.old.name} serves on: revert the change to its spec"
    await announce(ctx, "GuardRejected", advice, "Warning")

    async def reverted(view: View) -> str | None:
        with suppress(Failed):
            await candidate.behind_gate(view)
        s = await candidate.look(view)
        if ctx.op.roll.new and rayservice.active(s.target) == ctx.op.roll.new.name:
            raise Superseded("KubeRay switched to it nevertheless")
        if s.target["metadata"]["generation"] != ctx.op.roll.generation:
            raise Superseded("its spec has been changed again")
        for found in await view.list(lease.where(ctx.op.namespace, ctx.op.uid)):
            if LockRecord.on(found).queue:  # the gate stays shut, and the guard comes back after that operation
                raise Superseded("another operation asked for the lock")
        return advice

    try:
        await ctx.until(reverted, poll=0.5)  # a restarted KubeRay takes the gate off, and would switch 2 s later
    except Superseded as then:
        raise Failed(f"{why}; the gate was kept shut until {then}") from None


@step("Wait for `changeover promote`", waits=True)
async def pause(ctx: Context) -> None:
    """Keeps the lock and the warm-up going. The workflow ends this step when the signal comes."""
    candidate, timeout = await Candidate.load(ctx), getattr(ctx.op.request, "pause_timeout", 0)

    async def never(view: View) -> str:
        await candidate.behind_gate(view)
        return f"paused: `changeover promote` or `abort` within {span(round(ctx.left(timeout)))}"

    await ctx.until(never, ctx.left(timeout), poll=2)
    raise Failed(f"nobody promoted it within {span(timeout)}")


@step("Open the gate")
async def switch(ctx: Context) -> None:
    op, roll = ctx.op, ctx.op.roll
    assert roll.new and op.result.rolled
    service = await ctx.target()
    if not roll.opened:
        op.result.rolled.new_cluster = roll.new.name
        op.result.rolled.gate_held = rayservice.active(service) != roll.new.name
        if not op.result.rolled.gate_held:
            op.note("KubeRay switched before the gate was shut, so the new cluster got traffic unchecked")
        roll.opened, roll.leaving = True, roll.old
        await ctx.save()
    await teardown.detach(ctx, roll.old)  # again: an in-place update by KubeRay puts labels back
    if roll.ours:
        specs = await Specs.load(ctx)
        await specs.apply(ctx, specs.after)
    else:
        await remove_gate(ctx, service)


@step("Wait until the applications run the new configuration", waits=True)
async def await_deployed(ctx: Context) -> None:
    roll, candidate, prober = ctx.op.roll, await Candidate.load(ctx), await Prober.load(ctx)
    sent = False

    async def running(view: View) -> str | None:
        nonlocal sent
        s = await candidate.look(view)
        await _expect_no_new_cluster(ctx, s.target)
        try:
            status = await candidate.status(s, roll.old)
            if not sent:  # KubeRay sends it too, but only our own call tells us when, and whether Ray took it
                await candidate.deploy(serve.config(s.target["spec"]))
                sent = True
                return "deploying"
        except ApiError as error:
            return f"cannot ask Ray: {error}"
        return candidate.unready(s, roll.old, status) or await prober.check(candidate.serving)

    if waiting := await ctx.until(running, ctx.left(roll.ready_timeout), poll=0.25):
        raise Failed(f"the applications did not run in {span(roll.ready_timeout)}: {waiting}")


@step("Bake: keep the old cluster warm, and keep probing", waits=True)
async def bake(ctx: Context) -> None:
    roll, candidate, prober = ctx.op.roll, await Candidate.load(ctx), await Prober.load(ctx)
    seconds, cluster = getattr(ctx.op.request, "bake", 0), roll.new or roll.old

    async def healthy(view: View) -> str:
        s = await candidate.look(view)
        try:
            status = await candidate.status(s, cluster)
            candidate.unready(s, cluster, status)
            trouble = redact(some(serve.in_status(status, "UNHEALTHY")), s.target)
        except ApiError as error:
            trouble = str(error)
        failing = await prober.check(candidate.serving, trouble)
        await asyncio.sleep(max(0, min(1, ctx.left(seconds))))
        return failing or f"baking: {span(round(ctx.left(seconds)))} left"

    await ctx.until(healthy, ctx.left(seconds), poll=0)


@step("Keep the old spec for `changeover undo`")
async def remember(ctx: Context) -> None:
    if ctx.op.roll.ours:
        with suppress(Gone, Superseded):
            await (await Specs.load(ctx)).remember(ctx)
