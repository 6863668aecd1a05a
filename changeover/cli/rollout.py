"""rollout, promote, abort and undo."""

import json
from typing import Any, BinaryIO

import click

from changeover.api.errors import Failed
from changeover.api.requests import Rollout
from changeover.cli import show
from changeover.cli.operate import submit
from changeover.cli.options import DRY_RUN, NO_WAIT, OBJECT, Invocation, command, flags, given, target

_FILE = click.Option(["-f", "--filename"], type=click.File("rb"), help="A file that holds the RayService, or -.")


@command(OBJECT, _FILE, *flags(Rollout), DRY_RUN, NO_WAIT)
async def rollout(
    call: Invocation,
    words: tuple[str, ...],
    filename: BinaryIO | None,
    dry_run: bool,
    no_wait: bool,
    **values: Any,
) -> int:
    fields = given(values) | {"target": target(words), "namespace": call.namespace}
    if filename:
        from changeover import manifests

        text = filename.read(manifests.LARGEST_FILE + 1)
        service = manifests.rayservice(text, fields["target"].partition("/")[2], call.namespace)
        fields["manifest"] = json.dumps(service, ensure_ascii=False)
    return await submit(call, Rollout.parse(fields), dry_run=dry_run, no_wait=no_wait)


@command(OBJECT, *flags(Rollout, without=("image", "patch")), DRY_RUN, NO_WAIT)
async def undo(call: Invocation, words: tuple[str, ...], dry_run: bool, no_wait: bool, **values: Any) -> int:
    fields = given(values) | {"target": target(words), "namespace": call.namespace, "undo": True}
    return await submit(call, Rollout.parse(fields), dry_run=dry_run, no_wait=no_wait)


@command(OBJECT, NO_WAIT)
async def promote(call: Invocation, words: tuple[str, ...], no_wait: bool) -> int:
    return await show.follow(call, await (await call.client()).promote(target(words), call.namespace), no_wait)


@command(OBJECT, NO_WAIT)
async def abort(call: Invocation, words: tuple[str, ...], no_wait: bool) -> int:
    handle = await (await call.client()).abort(target(words), call.namespace)
    try:
        await show.follow(call, handle, no_wait)
    except Failed as error:
        if not error.result or error.result.outcome != "cancelled":
            raise
        call.answer(error.result, show.headline(error.result))
        return 0
    if not no_wait:
        show.tell("It had passed its commit point, so it ran to its end.", fg="yellow")
    return int(not no_wait)
