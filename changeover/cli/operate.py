"""suspend, resume and restart, for one object or for a fleet."""

from typing import Any

import click

from changeover.api.errors import Refused
from changeover.api.requests import (
    MEMBER_OPTIONS,
    Fleet,
    ObjectRequest,
    Restart,
    Resume,
    Suspend,
)
from changeover.cli import show
from changeover.cli.options import DRY_RUN, NO_WAIT, Invocation, command, flags, given, target
from changeover.objects import now

_FLEET_ONLY = [f for f in Fleet.model_fields if f not in MEMBER_OPTIONS]


async def submit(call: Invocation, request: ObjectRequest, *, dry_run: bool, no_wait: bool) -> int:
    if dry_run or getattr(request, "adopt_runtime", False):
        await print_plan(call, request, answer=dry_run)
    return 0 if dry_run else await show.follow(call, await (await call.client()).start(request), no_wait)


async def print_plan(call: Invocation, request: ObjectRequest, *, answer: bool) -> None:
    from changeover.kube.snapshot import find
    from changeover.lock import lease
    from changeover.planner import planning
    from changeover.planner.preview import preview
    from changeover.plans.rollout import difference

    async with call.kube(request.target) as kube:
        obj, when = await find(kube, request.target, request.namespace), now()
        plan, work = await preview(kube, obj, request, when)
        changes = difference(obj["spec"], await planning.wanted_spec(kube, obj, request, when)) if plan.roll else ""
        record = await lease.read(kube, request.namespace, obj["metadata"]["uid"])
    if record and record.holder:
        plan.notes.append(f"it would first wait for {record.holder.claim.workflow_id}, and then plan again")
    effect = plan.roll.effect if plan.roll else None
    lines = [changes] * bool(changes) + [f"{request.action} {request.target}: {plan.idle or effect or 'the plan'}"]
    lines += [f"  {line}" for line in work]
    lines += [f"  {number}. {step}" for number, step in enumerate(plan.steps, 1)]
    text = "\n".join([*lines, *(f"note: {note}" for note in plan.notes)])
    if answer:
        call.answer(
            {
                "idle": plan.idle,
                "effect": effect,
                "work": work,
                "steps": plan.steps,
                "notes": plan.notes,
                "difference": changes,
            },
            text,
        )
    else:
        show.tell(text)


def _operation(model: type[ObjectRequest]) -> click.Command:
    @command(
        click.Argument(["words"], nargs=-1, metavar="KIND/NAME | [KIND,...] -l SELECTOR"),
        *flags(model),
        DRY_RUN,
        NO_WAIT,
        *flags(Fleet, without={*Restart.model_fields, *MEMBER_OPTIONS}),
        click.Option(["-y", "--yes"], is_flag=True, help="Do not ask before acting on a fleet."),
        name=model.action,
    )
    async def run(
        call: Invocation, words: tuple[str, ...], dry_run: bool, no_wait: bool, yes: bool, **values: Any
    ) -> int:
        fields = given(values) | {"namespace": call.namespace}
        fleet = [field for field in _FLEET_ONLY if field in fields and field != "namespace"]
        if words and (len(words) > 1 or "/" in words[0]):
            if fleet:
                raise Refused(f"--{fleet[0].replace('_', '-')} is for fleets, and cannot go with a name")
            return await submit(call, model.parse(fields | {"target": target(words)}), dry_run=dry_run, no_wait=no_wait)
        if not fleet:
            raise Refused("name an object as KIND/NAME, or a fleet with -l SELECTOR or --all")
        if "checkpoint_command" in fields:
            raise Refused("for a fleet, give each job the annotation changeover.io/checkpoint-command")
        if "nodes" in fields:
            raise Refused("to move everything off a node, use `changeover evacuate`")
        from changeover.cli.fleet import submit_fleet

        request = Fleet.parse(fields | {"operation": model.action, "kinds": words[0].split(",") if words else []})
        return await submit_fleet(call, request, dry_run=dry_run, no_wait=no_wait, yes=yes)

    return run


suspend, resume, restart = _operation(Suspend), _operation(Resume), _operation(Restart)
