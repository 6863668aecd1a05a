"""The first and last steps of every operation: taking the object's lock, and releasing it."""

import asyncio
import logging
from contextlib import suppress

from changeover import metrics, names
from changeover.api.errors import Refused
from changeover.api.results import Rolled
from changeover.execution.activity import Context, step
from changeover.kinds import RESOURCES, pods
from changeover.kube import secrets
from changeover.kube.client import ApiError
from changeover.kube.snapshot import find
from changeover.kube.view import View
from changeover.lock import lease
from changeover.objects import Obj, now, uid
from changeover.planner.planning import make_plan
from changeover.planner.rehearsal import rehearse
from changeover.records import Entry, LockRecord, Operation

log = logging.getLogger(__name__)

REMEMBERED = 20


@step("Wait for the object's lock, and plan", waits=True, fenced=False)
async def begin(ctx: Context) -> None:
    op, request = ctx.op, ctx.op.request
    ctx.kube.admit(op.namespace, request.cluster)
    target = await find(ctx.kube, request.target, op.namespace, op.uid or request.uid)
    op.uid = uid(target)
    ctx.lease = await lease.join(ctx.kube, op, target)
    await asyncio.sleep(op.settle)
    if op.settle or _ahead(LockRecord.on(ctx.lease), op):
        await ctx.until(lambda view: _first_in_line(ctx, view, target))
        target = await find(ctx.kube, request.target, op.namespace, op.uid)
    if (ledger := LockRecord.on(ctx.lease)).holder and lease.holds(ledger, op):
        ctx.op = ledger.holder  # an earlier attempt got this far
        return
    await _plan(ctx, target)

    def take(ledger: LockRecord) -> None:
        if _ahead(ledger, op):
            raise ApiError(409, "an earlier request has joined the queue")
        lease.drop(ledger, [op.ticket.run_id])
        ledger.holder = op

    op.phase, op.ticket.renewed = "planned", now()
    if not await lease.update(ctx.kube, lease.where(op.namespace, op.uid), take, ctx.lease):
        raise ApiError(409, "its Lease was deleted")


def _ahead(ledger: LockRecord, op: Operation) -> str | None:
    """What must end before this operation gets the lock."""
    if ledger.holder:
        return None if lease.holds(ledger, op) else f"{ledger.holder.action} ({ledger.holder.ticket.workflow_id})"
    first = next((t for t in ledger.queue if t.run_id == op.ticket.run_id or not t.expired), None)
    return None if first and first.run_id == op.ticket.run_id else first.workflow_id if first else "the queue"


async def _first_in_line(ctx: Context, view: View, target: Obj) -> str | None:
    await view.list(lease.where(ctx.op.namespace, ctx.op.uid))
    ctx.lease = await lease.join(ctx.kube, ctx.op, target)
    ahead = _ahead(LockRecord.on(ctx.lease), ctx.op)
    return ahead and f"waiting for {ahead} to end"


async def _plan(ctx: Context, target: Obj) -> None:
    op = ctx.op
    if op.result.outcome == "waiting":  # it has taken the lock again, now that it has quota
        return
    op.plan, s = await make_plan(ctx.kube, target, op.request, op.result.started_at)
    if op.action != "guard":
        await rehearse(ctx.kube, s, op.plan)
    op.note(*op.plan.notes)
    if op.plan.stop:
        op.record_saved(op.plan.unseen)
        op.stopped.pods, op.stopped.gpus = len(s.pods), pods.gpus_held(s.pods)
        op.stopped.grace = None if ctx.kind.runs_ray else min(map(pods.grace, s.pods), default=None)
    if roll := op.plan.roll:
        op.result.rolled = Rolled(effect=roll.effect, old_cluster=roll.old.name)


@step("Take over an orphaned operation", fenced=False)
async def take_over(ctx: Context) -> None:
    """The record in the Lease is what counts, not the one that was passed in."""
    mine = ctx.op

    def take(ledger: LockRecord) -> None:
        if not ledger.holder or ledger.holder.ticket.run_id not in (mine.taken_from, mine.ticket.run_id):
            raise lease.Overtaken
        ledger.holder.ticket = mine.ticket.model_copy(update={"renewed": now()})
        ledger.holder.taken_from = mine.taken_from
        ctx.op = ledger.holder

    if not await lease.update(ctx.kube, lease.where(mine.namespace, mine.uid), take):
        raise lease.Overtaken


@step("Learn how the operation was recovered", fenced=False)
async def hear_outcome(ctx: Context) -> None:
    op = ctx.op
    op.result.outcome, op.result.summary = "failed", "its lock expired, and it was released"

    async def recorded(view: View) -> str | None:
        ledger = next(map(LockRecord.on, await view.list(lease.where(op.namespace, op.uid))), None)
        for entry in (entry for entry in (ledger.past if ledger else []) if entry.id == op.id):
            op.result = op.result.model_validate(dict(op.result) | entry.model_dump(include={"outcome", "summary"}))
            op.result.finished_at = entry.finished_at
        return "someone else is finishing it" if ledger and ledger.holder and ledger.holder.id == op.id else None

    await ctx.until(recorded)


@step("Release the lock while waiting for quota", fenced=False)
async def step_aside(ctx: Context) -> None:
    await lease.update(ctx.kube, lease.where(ctx.op.namespace, ctx.op.uid), lambda ledger: _leave(ledger, ctx.op))
    ctx.op.phase = "queued"


def _leave(ledger: LockRecord, op: Operation) -> None:
    lease.drop(ledger, [op.ticket.run_id])
    ledger.holder = None if lease.holds(ledger, op) else ledger.holder


@step("Record the outcome, and release the lock", fenced=False)
async def end(ctx: Context) -> None:
    op, result = ctx.op, ctx.op.result
    story = result.story() if result.lost_work or not result.summary else ""
    result.finished_at, result.summary = now(), "; ".join(filter(None, [story, result.summary]))
    entry = Entry(
        by=op.request.by,
        workflow_id=op.ticket.workflow_id,
        id=op.id,
        **result.model_dump(include=set(Entry.model_fields)),
    )

    def record(ledger: LockRecord) -> None:
        _leave(ledger, op)
        ledger.past = [*(past for past in ledger.past if past.id != op.id), entry][-REMEMBERED:]

    try:
        op.uid = op.uid or uid(await find(ctx.kube, result.target, op.namespace, op.request.uid))
        await secrets.discard(ctx.kube, op.request)
        level = "Warning" if result.outcome in ("failed", "refused", "forced") else "Normal"
        await asyncio.gather(
            lease.update(ctx.kube, lease.where(op.namespace, op.uid), record),
            announce(ctx, f"{op.action.title()}{result.outcome.title()}", result.summary, level),
        )
    except Refused:
        pass  # there is no object to record it on
    metrics.count_outcome(result)
    log.info("%s %s: %s: %s", op.action, result.target, result.outcome, result.summary)


async def announce(ctx: Context, reason: str, message: str, level: str = "Normal") -> None:
    """Leaves a Kubernetes Event on the target. Its name makes a repeat harmless, and none is worth failing for."""
    op, stamp = ctx.op, now().isoformat(timespec="seconds")
    name = op.result.target.partition("/")[2]
    version = RESOURCES[ctx.kind.name][0]
    subject = {
        "apiVersion": version,
        "kind": ctx.kind.name,
        "name": name,
        "namespace": op.namespace,
        "uid": op.uid,
    }
    event = {
        "kind": "Event",
        "metadata": {"name": f"changeover.{op.id}.{reason.lower()}", "namespace": op.namespace},
        "involvedObject": subject,
        "source": {"component": names.MANAGER},
        "type": level,
        "reason": reason,
        "message": f"{message[:800]} (workflow {op.ticket.workflow_id[:200]})",
        "firstTimestamp": stamp,
        "lastTimestamp": stamp,
        "count": 1,
    }
    with suppress(ApiError):
        await ctx.kube.create(event)
