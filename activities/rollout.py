"""A rollout up to the switch: the change, the checks behind the gate, and the opening."""

import math
import time

from changeover.api.errors import Failed, Refused
from changeover.api.requests import AnyRequest
from changeover.api.results import Data
from changeover.execution.activity import activity
from changeover.execution.context import Context
from changeover.kinds import rayservice
from changeover.kube import secrets
from changeover.kube.client import ApiError
from changeover.kube.view import View
from changeover.lock import rejection
from changeover.lock.cleanups import ChangeSpec, GoBack, KeepOldSpec
from changeover.lock.facts import GateOpened
from changeover.objects import Obj, Query
from changeover.planner import stepping
from changeover.planner.planning import wanted_spec
from changeover.plans import serve
from changeover.records import Limits, ObjectRef, Roll
from changeover.serving import drain
from changeover.serving.candidate import Candidate, remove_gate
from changeover.serving.probes import Prober
from changeover.serving.specs import Specs, await_observed, has_spec
from changeover.stopping import teardown

ROOM_SECONDS = 3.0
"""After --capacity-wait, how often to see whether steps would help."""


class SaveSpecs(Data):
    roll: Roll
    request: AnyRequest


@activity("Keep the old spec and the new one in a Secret")
async def save_specs(ctx: Context, order: SaveSpecs) -> None:
    service = await ctx.target()
    if service["metadata"]["generation"] != order.roll.generation:
        raise Refused("someone changed its spec while the plan was made; ask again")
    request = await secrets.unstage(ctx.kube, order.request)
    after = await wanted_spec(ctx.kube, service, request, ctx.op.claim.started)
    await Specs(service["spec"], after, in_steps=bool(order.roll.limits)).save(ctx, service)


@activity("Keep KubeRay from deleting the old cluster, and change the spec")
async def change_spec(ctx: Context, order: ChangeSpec) -> None:
    roll = order.roll
    if (back := ctx.lock.holder.owed(GoBack)) and back.unforeseen:
        await _fail_on_unforeseen_cluster(ctx, roll)
    if roll.final:
        ctx.lock.commit([order, KeepOldSpec()])
    else:
        ctx.lock.owe(GoBack(roll=roll, new=roll.pending))
    await ctx.lock.save()
    if roll.effect == "new cluster":
        await teardown.detach(ctx, roll.old)
    if roll.ours:
        specs = await Specs.load(ctx)
        first = specs.withheld if roll.effect == "new cluster" else specs.after
        await specs.apply(ctx, first, only_if=lambda service: has_spec(service, specs.before))
    if roll.effect == "new cluster":
        await drain.start_agent_early(ctx, roll.old)
    else:
        await _expect_no_new_cluster(ctx, roll, await await_observed(ctx))


async def _expect_no_new_cluster(ctx: Context, roll: Roll, service: Obj) -> None:
    if rayservice.pending(service):
        (await Specs.load(ctx)).check(service)
        await _fail_on_unforeseen_cluster(ctx, roll)
    if rayservice.active(service) not in ("", roll.old.name):
        ctx.lock.commit([])  # the old cluster was not detached, so there is nothing to go back to
        await ctx.lock.save()
        raise Failed(f"KubeRay made {rayservice.active(service)} unforeseen, and has switched to it unchecked")


async def _fail_on_unforeseen_cluster(ctx: Context, roll: Roll) -> None:
    """A cluster that the plan did not foresee has no gate. It is taken back like any other, before it is ready."""
    as_it_is = roll.model_copy(update={"effect": "new cluster", "final": False})
    ctx.lock.uncommit([GoBack(roll=as_it_is, unforeseen=True)])
    await ctx.lock.save()
    await teardown.detach(ctx, roll.old)
    raise Failed(
        f"KubeRay began a new cluster for a change that should need none, so {roll.old.name} was not made from "
        "the present rayClusterConfig; change that in the same rollout"
    )


class Release(Data):
    """The version that is being rolled out."""

    roll: Roll
    cluster: ObjectRef | None = None
    """Its cluster, once that is known. For a change in place there is none."""
    endpoints: int = 1
    """How many ready endpoints it must have."""
    has_traffic: bool = False
    """KubeRay switched to it before the guard's gate was shut."""
    limits: Limits | None = None
    """Set if it is to go in steps. Its cluster then exists, and is not ready."""


@activity("Wait until the new cluster is ready, warm and probed")
async def await_ready(ctx: Context, release: Release) -> Release:
    """Or until it is plain that there is room only for a rollout in steps."""
    roll, limits = release.roll, release.roll.limits
    candidate, prober = await Candidate.load(ctx, roll, release.cluster), await Prober.load(ctx, roll)
    no_steps, asked_at = "", -math.inf

    async def passed(view: View) -> str | None:
        nonlocal limits, no_steps, asked_at
        if roll.limits:
            return await candidate.behind_gate(view, warm=False)
        waiting = await candidate.behind_gate(view) or await prober.check(candidate.serving)
        is_late = roll.capacity_wait is not None and ctx.left(roll.capacity_wait) <= 0
        if waiting and is_late and time.monotonic() - asked_at > ROOM_SECONDS:
            limits, no_steps, asked_at = *await _room_for_steps(candidate, view), time.monotonic()
        return "; ".join(filter(None, [no_steps, waiting])) if waiting and not limits else None

    await ctx.until(passed, poll=0.25)  # the guard's gate is a race with KubeRay's next pass, 2 s after its first
    assert candidate.cluster
    switched = rayservice.active(await ctx.target()) == candidate.cluster.name
    return Release(
        roll=roll, cluster=candidate.cluster, endpoints=candidate.endpoints, has_traffic=switched, limits=limits
    )


async def _room_for_steps(candidate: Candidate, view: View) -> tuple[Limits | None, str]:
    """The limits, or why steps cannot help. Neither if the new cluster lacks no node."""
    s, specs = await candidate.look(view), candidate.specs
    if not (candidate.cluster and specs and has_spec(s.target, specs.gated)):
        return None, ""
    try:
        return await stepping.with_room_found(candidate.ctx.kube, s, specs.after, candidate.cluster.name), ""
    except (Refused, ApiError) as why:
        return None, str(why)


@activity("Wait for `changeover promote`")
async def check_gate(ctx: Context, release: Release) -> None:
    """Fails if the rollout is no longer the one that we began, and otherwise keeps the new cluster warm."""
    async with View(ctx.kube) as view:
        await (await Candidate.load(ctx, release.roll, release.cluster)).behind_gate(view, warm=not release.limits)


class Rejection(Data):
    roll: Roll
    why: str


@activity("Reject the change")
async def reject(ctx: Context, order: Rejection) -> None:
    """For the guard. Going back then removes the new cluster's pods, and keeps them away."""
    back = ctx.lock.owe(GoBack(roll=order.roll))
    service = await ctx.target()
    back.rejected_version = back.rejected_version or rejection.fingerprint(service)
    if not back.new and (pending := rayservice.pending(service)):
        cluster = await ctx.kube.get(Query("RayCluster", ctx.op.namespace, pending))
        back.new = ObjectRef.of(cluster) if cluster else None
    await ctx.lock.save()
    advice = f"{order.why}. Its pods are removed, and {order.roll.old.name} serves on: revert or mend the change"
    await ctx.announce("GuardRejected", advice, warning=True)


@activity("Open the gate")
async def open_gate(ctx: Context, release: Release) -> GateOpened:
    roll, new, service = release.roll, release.cluster, await ctx.target()
    assert new
    if not (opened := ctx.lock.holder.fact(GateOpened)):
        opened = GateOpened(new_cluster=new.name, gate_held=rayservice.active(service) != new.name)
        ctx.lock.owe(GoBack(roll=roll, new=new)).gate_opened = True
        await ctx.lock.save(opened)
    if not opened.gate_held:
        ctx.note("KubeRay switched before the gate was shut, so the new cluster got traffic unchecked")
    await teardown.detach(ctx, roll.old)  # again: an in-place update by KubeRay puts labels back
    if roll.ours:
        specs = await Specs.load(ctx)
        await specs.apply(ctx, specs.after)
    else:
        await remove_gate(ctx, new, service)
    return opened


@activity("Wait until the applications run the new configuration")
async def await_deployed(ctx: Context, roll: Roll) -> None:
    candidate, prober, sent = await Candidate.load(ctx, roll), await Prober.load(ctx, roll), False

    async def running(view: View) -> str | None:
        nonlocal sent
        s = await candidate.look(view)
        await _expect_no_new_cluster(ctx, roll, s.target)
        try:
            status = await candidate.status(s, roll.old)
            if not sent:  # KubeRay sends it too, but only our own call tells us when, and whether Ray took it
                await candidate.deploy(serve.config(s.target["spec"]))
                sent = True
                return "deploying"
            cold = await candidate.warm_up(serve.config(s.target["spec"]), status, in_use={})
        except ApiError as error:
            return f"cannot ask Ray: {error}"
        return candidate.unready(s, roll.old, status) or cold or await prober.check(candidate.serving)

    await ctx.until(running, poll=0.25)
    await candidate.deploy(serve.config((await ctx.target())["spec"]))  # without the override that made each start
