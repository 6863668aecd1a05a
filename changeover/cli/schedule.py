"""schedule create, list, pause, unpause and delete."""

from typing import Any

import click

from changeover.api import schedules
from changeover.api.client import NEEDS_TEMPORAL, Changeover, connect_configured, task_queue
from changeover.api.errors import Refused
from changeover.api.requests import Fleet, Request, RestartOptions, StepOptions, SuspendOptions
from changeover.api.schedules import Schedule
from changeover.cli import show
from changeover.cli.options import Invocation, command, flags, given

schedule = click.Group("schedule")
_NAME = click.Argument(["name"])


async def _client(call: Invocation) -> Changeover:
    if temporal := await connect_configured():
        return Changeover(temporal, task_queue=task_queue(), cluster=call.cluster)
    raise Refused(f"a schedule {NEEDS_TEMPORAL}")


@command(
    _NAME,
    click.Argument(["kinds"], required=False, metavar="[KIND,...]"),
    *flags(
        Schedule,
        Fleet,
        without=["name", *StepOptions.model_fields, *SuspendOptions.model_fields, *RestartOptions.model_fields],
    ),
)
async def create(call: Invocation, kinds: str | None, **values: Any) -> None:
    """Create a schedule for the objects that a selector matches when it fires."""
    fields, client = given(values), await _client(call)
    made = Schedule.parse({field: fields.pop(field) for field in Schedule.model_fields if field in fields})
    fields |= client.complete(Request(namespace=call.namespace, by=f"schedule {made.name}")).json_value()
    await schedules.create(
        client.temporal, client.task_queue, made, fields | {"kinds": kinds.split(",") if kinds else []}
    )
    call.answer(made, f"schedule {made.name} created")


@command(name="list")
async def list_(call: Invocation) -> None:
    """List the schedules, and when each fires next."""
    found = await schedules.listed((await _client(call)).temporal)
    rows = [
        (
            e.name,
            e.operation,
            e.cron,
            e.objects,
            "paused" if e.paused else f"{e.next.astimezone():%a %Y-%m-%d %H:%M %Z}" if e.next else "never",
        )
        for e in found
    ]
    call.answer(found, show.table(("NAME", "OPERATION", "CRON", "OBJECTS", "NEXT"), rows))


def _verb(verb: str, summary: str) -> click.Command:
    @command(_NAME, name=verb)
    async def run(call: Invocation, name: str) -> None:
        await schedules.change((await _client(call)).temporal, name, verb)
        call.answer({"name": name, "outcome": f"{verb}d"}, f"schedule {name} {verb}d")

    run.help = summary
    return run


for _command in (
    create,
    list_,
    _verb("pause", "Stop a schedule from firing. Its objects stay as they are."),
    _verb("unpause", "Let a paused schedule fire again."),
    _verb("delete", "Delete a schedule. Its objects stay as they are."),
):
    schedule.add_command(_command)
