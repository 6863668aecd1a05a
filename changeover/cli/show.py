"""Live progress and results, for a terminal or a log."""

import asyncio
import sys
import textwrap
import time
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING

import click

from changeover.api.errors import Unsuccessful
from changeover.api.results import CanaryStep, FleetResult, Result, Sample
from changeover.cli.options import Invocation
from changeover.words import span

if TYPE_CHECKING:
    from changeover.api.client import Handle

FORCED = 3
"""The exit status of an operation that ended, but lost work or cut requests."""


def tell(text: str, **style: object) -> None:
    """For the person. Standard output is kept for the answer."""
    click.secho(text, sys.stderr, **style)  # type: ignore[arg-type]


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """Plain columns, as kubectl prints. Rich takes five seconds to lay out a fleet of 10,000."""
    cells = [list(map(str, row)) for row in (header, *rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths, strict=True)).rstrip() for row in cells)


def notes(listed: Iterable[str]) -> None:
    for note in listed:
        tell(f"note: {note}", fg="yellow")


def canary_table(step: CanaryStep) -> str:
    def row(version: str, sample: Sample) -> tuple[object, ...]:
        p95 = "-" if sample.p95 is None else f"{sample.p95 * 1000:.0f} ms"
        return version, sample.pods, f"{sample.share:.0%}", sample.requests, sample.errors, p95

    header = ("VERSION", "PODS", "SHARE", "REQUESTS", "ERRORS", "P95")
    return textwrap.indent(table(header, [row("new", step.new), row("old", step.old)]), "  ")


class Ticker:
    """One line per step. On a terminal the current one is redrawn; in a log, what it waits for is added."""

    def __init__(self, handle: Handle[Result]) -> None:
        self.handle, self.step, self.detail = handle, "Waiting for a worker", ""
        self.live, self.since, self.logged = sys.stderr.isatty(), time.monotonic(), 0.0
        self.table = ""

    async def steps(self) -> None:
        async for progress in self.handle.progress():
            self.step, self.detail, self.table, self.since = progress.step, "", "", time.monotonic()
            if progress.done:
                mark = click.style("✓", fg="green") if progress.ok else click.style("✗", fg="red")
                tell(f"{mark} {progress.step} {click.style(f'({span(progress.seconds)})', dim=True)}")
                self.step = ""

    async def details(self) -> None:
        while True:
            await asyncio.sleep(1)
            status = await self.handle.status_if_known() if self.step.startswith(("Judge", "Bake")) else None
            self.table = canary_table(status.canary) if status and status.canary else ""
            self.detail = await self.handle.waiting_for() or self.detail
            quiet = time.monotonic() - max(self.logged, self.since)
            if not self.live and self.step and quiet > (3 if self.logged < self.since else 15):
                tell(f"… {self._current()}")
                self.logged = time.monotonic()

    def _current(self) -> str:
        return f"{self.step}{': ' * bool(self.detail)}{self.detail}\n{self.table}".rstrip()

    async def draw(self) -> None:
        """Lines that are printed meanwhile appear above the spinner."""
        if not self.live:
            return
        from rich.console import Console
        from rich.status import Status
        from rich.text import Text

        with Status("", console=Console(stderr=True)) as spinner:
            while True:
                spinner.update(Text(self._current(), no_wrap=True, overflow="ellipsis"))
                await asyncio.sleep(0.1)


async def watch(handle: Handle[Result]) -> Result:
    ticker = Ticker(handle)
    tasks = [asyncio.create_task(part()) for part in (ticker.steps, ticker.details, ticker.draw)]
    try:
        await asyncio.wait(tasks[:1])
        return await handle.result()
    except asyncio.CancelledError:
        tell("\nIt carries on in the background. `changeover status` shows it, and `changeover abort` cancels it.")
        raise
    except Unsuccessful as error:
        notes(error.result.notes if error.result else [])
        raise
    finally:
        for task in tasks:
            task.cancel()
        with suppress(asyncio.CancelledError):
            await asyncio.gather(*tasks, return_exceptions=True)


def started(call: Invocation, handle: Handle[Result] | Handle[FleetResult], no_wait: bool) -> None:
    if no_wait:
        call.answer({"workflow_id": handle.id, "link": handle.link}, handle.id)
    if handle.link or not no_wait:
        tell(handle.link or f"workflow {handle.id}", dim=True)


async def follow(call: Invocation, handle: Handle[Result], no_wait: bool = False) -> int:
    started(call, handle, no_wait)
    if no_wait:
        return 0
    result = await watch(handle)
    notes(result.notes)
    call.answer(result, headline(result))
    return {"waiting": 1, "forced": FORCED}.get(result.outcome, 0)


def headline(result: Result) -> str:
    took = ((result.finished_at or result.started_at) - result.started_at).total_seconds()
    outcome = click.style(
        result.outcome, bold=True, fg="green" if result.outcome in ("done", "unchanged") else "yellow"
    )
    return f"{result.operation} {result.target} {outcome} in {span(took)}: {result.summary}"
