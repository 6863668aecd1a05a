"""A fleet on the command line: the plan, the question, and the live table."""

import asyncio
import sys
from contextlib import suppress
from datetime import timedelta

import click
from rich.console import Console
from rich.live import Live
from rich.text import Text
from temporalio.service import RPCError

from changeover.api.client import Handle
from changeover.api.errors import Refused
from changeover.api.requests import Fleet
from changeover.api.results import FleetResult, Member
from changeover.cli import show
from changeover.cli.options import Invocation
from changeover.objects import now
from changeover.words import count

_FIRST = ("failed", "refused", "forced", "running")


async def submit_fleet(call: Invocation, request: Fleet, *, dry_run: bool, no_wait: bool, yes: bool) -> int:
    if dry_run or not yes:
        plan = FleetResult(operation=request.operation, members=await _plan(call, request))
        if dry_run:
            call.answer(plan, table(plan))
            return 0
        show.tell(table(plan))
        if todo := plan.count("pending"):
            confirm(f"{request.operation.title()} {count(todo, 'object')}?")
        request.only = [member.uid for member in plan.members if todo or member.outcome != "refused"]
    return await follow(call, await (await call.client()).start(request), no_wait)


def confirm(question: str) -> None:
    if not sys.stdin.isatty():
        raise Refused("there is no terminal to ask on; pass --yes")
    if not click.confirm(question, err=True):
        raise Refused("not confirmed")


async def follow(call: Invocation, handle: Handle[FleetResult], no_wait: bool) -> int:
    show.started(call, handle, no_wait)
    if no_wait:
        return 0
    result = await _watch(handle)
    call.answer(result, f"{table(result)}\n{_tally(result)}")
    if result.halted or result.failures > result.count("forced") or result.count("no room", "not started"):
        return 1
    return show.FORCED if result.failures else 0


async def _plan(call: Invocation, request: Fleet) -> list[Member]:
    from changeover.kube.client import in_batches
    from changeover.kube.snapshot import find
    from changeover.planner.members import select
    from changeover.planner.preview import preview

    async with call.kube() as kube:

        async def plan(member: Member) -> None:
            try:
                obj = await find(kube, member.target, member.namespace, member.uid)
                made, work = await preview(
                    kube, obj, request.member(member.target, member.namespace, member.uid), now()
                )
                member.summary = made.idle or "; ".join([*work, *made.steps])
            except Refused as error:
                member.outcome, member.summary = "refused", str(error)

        members = await select(kube, request)
        await in_batches(plan(member) for member in members if member.outcome == "pending")
    return members


async def _watch(handle: Handle[FleetResult]) -> FleetResult:
    console, result = Console(stderr=True), asyncio.create_task(handle.result())
    shown: tuple[str, int] | None = None
    try:
        with Live(console=console, transient=True, auto_refresh=False) as live:
            while not (await asyncio.wait([result], timeout=1 if console.is_terminal else 10))[0]:
                with suppress(RPCError):
                    run = await handle.workflow.describe()
                    if shown == (run.run_id, run.history_length):  # Temporal Cloud charges for a query
                        continue
                    state = FleetResult.model_validate(
                        await handle.workflow.query("progress", rpc_timeout=timedelta(seconds=2))
                    )
                    shown = run.run_id, run.history_length
                    rows = sorted(state.members, key=lambda member: member.outcome not in _FIRST)
                    live.update(
                        Text(f"{_table(rows[: max(1, console.height - 4)])}\n{_tally(state)}", no_wrap=True),
                        refresh=True,
                    )
                    if not console.is_terminal:
                        show.tell(_tally(state))
    except asyncio.CancelledError:
        show.tell(f"It carries on. To cancel it: temporal workflow cancel -w {handle.id}")
        raise
    return result.result()


def table(result: FleetResult) -> str:
    others = [f"pod {pod} is not ours to move, and is left alone" for pod in result.other_pods]
    unlisted = [f"and {sum(result.unlisted.values())} more, which are only counted"] * bool(result.unlisted)
    return "\n".join([_table(result.members), *unlisted, *others])


def _table(members: list[Member]) -> str:
    rows = [(member.namespace, member.target, member.outcome, member.summary) for member in members]
    return show.table(("NAMESPACE", "OBJECT", "OUTCOME", "DETAIL"), rows)


def _tally(result: FleetResult) -> str:
    counts = ", ".join(f"{n} {outcome}" for outcome, n in result.tally().items())
    return (counts or "no object matches") + (f"; halted because {result.halted}" if result.halted else "")
