"""evacuate."""

from typing import Any

import click

from changeover.api.requests import Evacuate
from changeover.cli import fleet, show
from changeover.cli.options import DRY_RUN, NO_WAIT, Invocation, command, flags, given
from changeover.words import count, some


@command(
    click.Argument(["nodes"], nargs=-1, metavar="NODE... | -l SELECTOR"),
    *flags(Evacuate, without=["nodes"]),
    DRY_RUN,
    NO_WAIT,
    click.Option(["-y", "--yes"], is_flag=True, help="Do not ask."),
)
async def evacuate(
    call: Invocation, nodes: tuple[str, ...], dry_run: bool, no_wait: bool, yes: bool, **values: Any
) -> int:
    """Cordon the nodes, and move each job and service off them. They stay cordoned, unless this is cancelled."""
    named = [node.lower().removeprefix("node/") for node in nodes]
    request = Evacuate.parse(given(values) | {"nodes": named, "namespace": call.namespace})
    if dry_run or not yes:
        from changeover.planner.evacuation import plan_evacuation

        async with call.kube() as kube:
            plan = (await plan_evacuation(kube, request)).result()
        text = f"cordon {some(plan.nodes, most=20)}\n{fleet.table(plan)}"
        if dry_run:
            call.answer(plan, text)
            return 0
        show.tell(text)
        fleet.confirm(f"Cordon {count(len(plan.nodes), 'node')}, and move {count(plan.count('pending'), 'workload')}?")
        request.nodes, request.selector, request.only = plan.nodes, "", [member.uid for member in plan.members]
    return await fleet.follow(call, await (await call.client()).start(request), no_wait)
