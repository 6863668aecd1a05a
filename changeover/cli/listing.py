"""list: the overview. It reads Kubernetes, and needs no Temporal."""

import asyncio
from datetime import datetime

import click

from changeover.api.requests import Fleet
from changeover.api.results import Listed
from changeover.cli import show
from changeover.cli.inspect import state_in_words
from changeover.cli.options import Invocation, command, flags
from changeover.kinds import DEFAULT_KINDS, pods
from changeover.kube.view import View
from changeover.lock import suspension
from changeover.objects import namespace, ref
from changeover.planner import overview

REDRAW_SECONDS = 1.0


@command(
    click.Argument(["kinds"], required=False, metavar="[KIND,...]"),
    *flags(Fleet, without=Fleet.model_fields.keys() - {"selector", "all_namespaces"}),
    click.Option(["-w", "--watch"], is_flag=True, help="Show it again whenever it changes."),
    name="list",
)
async def list_(call: Invocation, kinds: str | None, selector: str | None, all_namespaces: bool, watch: bool) -> None:
    wanted = Fleet.parse({"operation": "resume", "all": True, "kinds": kinds.split(",") if kinds else []}).kinds
    scope, shown = "" if all_namespaces else call.namespace, None
    async with call.kube() as kube, View(kube) as view:
        while True:
            found = await overview.targets(view, scope, selector or "", dict.fromkeys(wanted or DEFAULT_KINDS))
            rows = sorted(
                map(_row, await overview.workloads(view, scope, found)), key=lambda r: (r.namespace, r.target)
            )
            if rows != shown:
                if watch and not call.as_json:
                    click.clear()
                call.answer(shown := rows, _table(rows, with_namespaces=all_namespaces))
            if not watch:
                return
            await asyncio.gather(view.changed(60), asyncio.sleep(REDRAW_SECONDS))


def _row(workload: overview.Workload) -> Listed:
    s, lock = workload
    row = Listed(
        namespace=namespace(s.target), target=ref(s.target), state=state_in_words(s), gpus=pods.gpus_held(s.pods)
    )
    if lock and lock.holder:
        row.operation, row.waiting_for = lock.holder.result.operation, lock.waiting.reason if lock.waiting else None
    if standing := suspension.standing(s, lock):
        row.suspended_by, row.suspended_at, row.reason, row.until = (
            standing.by,
            standing.at,
            standing.reason,
            standing.until,
        )
    return row


def _table(rows: list[Listed], *, with_namespaces: bool) -> str:
    def when(moment: datetime | None) -> str | None:
        return moment.astimezone().strftime("%Y-%m-%d %H:%M") if moment else None

    def cells(row: Listed) -> list[str]:
        operation = ": ".join(filter(None, [row.operation, row.waiting_for]))
        optional = [row.suspended_by, when(row.suspended_at), when(row.until), row.reason, operation]
        return [row.namespace, row.target, row.state, str(row.gpus), *(text or "-" for text in optional)]

    header = ["NAMESPACE", "OBJECT", "STATE", "GPUS", "SUSPENDED BY", "AT", "UNTIL", "REASON", "OPERATION"]
    first = 0 if with_namespaces else 1
    return show.table(header[first:], (cells(row)[first:] for row in rows)) if rows else "No workload was found."
