"""demo, local and completion."""

import asyncio
import json
import os
import shlex
import signal
from pathlib import Path

import click
import platformdirs
from click.shell_completion import get_completion_class
from filelock import FileLock

from changeover.embedded import programs


@click.command()
def demo() -> None:
    from changeover.local.demo import demo

    asyncio.run(demo())


local = click.Group("local")


def _state() -> Path:
    return platformdirs.user_state_path("changeover", ensure_exists=True) / "local.json"


@local.command()
def up() -> None:
    """Start it in the background, with a worker and sample objects, and print the settings to export."""
    from changeover.local.stack import WHAT_IS_REAL

    async def start() -> None:
        for program in ("etcd", "kube-apiserver"):  # here, where the progress bar can be seen
            await programs.install(program)
        await programs.find("temporal")
        await programs.detach("changeover.local", [str(state)], state, state.with_suffix(".log"))

    state = _state()
    if not programs.is_held(state.with_suffix(".lock")):
        asyncio.run(start())
    for key, value in json.loads(state.read_text())["env"].items():
        click.echo(f"export {key}={shlex.quote(value)}")
    click.echo(f"{WHAT_IS_REAL}\nExport the settings above, and try: changeover suspend rayjob/train", err=True)
    click.echo("`changeover list` shows the other samples. To end it: changeover local down", err=True)


@local.command()
def down() -> None:
    """Stop it, and delete everything in it."""
    state = _state()
    if programs.is_held(state.with_suffix(".lock")) and state.exists():
        os.kill(json.loads(state.read_text())["pid"], signal.SIGTERM)
    with FileLock(state.with_suffix(".lock"), timeout=60):
        state.unlink(missing_ok=True)


@click.command()
@click.argument("shell", type=click.Choice(["bash", "zsh", "fish"], case_sensitive=False))
@click.pass_context
def completion(ctx: click.Context, shell: str) -> None:
    completer = get_completion_class(shell)
    assert completer
    click.echo(completer(ctx.find_root().command, {}, "changeover", "_CHANGEOVER_COMPLETE").source())
