"""The `changeover` command. Each subcommand is imported only when it is run, so that `--help` is instant."""

import atexit
import gc
import os
from importlib import import_module
from typing import Any

import click

from changeover.api.errors import Refused, Unsuccessful

# Command: its module, and its line in --help.
_COMMANDS = {
    "suspend": ("operate", "Let a workload save, then free its GPUs"),
    "resume": ("operate", "Start a suspended workload again"),
    "restart": ("operate", "Suspend and resume; for a RayService, roll out the same spec"),
    "rollout": ("rollout", "Change a RayService without losing a request"),
    "promote": ("rollout", "Let a paused rollout go on"),
    "abort": ("rollout", "Cancel an object's operation, and go back"),
    "undo": ("rollout", "Return a RayService to the spec before its last rollout"),
    "evacuate": ("evacuate", "Move the work off some nodes"),
    "schedule": ("schedule", "Suspend and resume a fleet by the clock"),
    "list": ("listing", "Show every workload: its state, its GPUs, and who suspended it"),
    "status": ("inspect", "Show an object's state, and what is working on it"),
    "history": ("inspect", "List an object's past operations"),
    "logs": ("inspect", "Print a job's last log lines from before the suspend"),
    "doctor": ("doctor", "Find what is stuck or about to be, and how to mend it"),
    "ui": ("serve", "Open Temporal's history UI"),
    "worker": ("serve", "Run the workflows"),
    "release": ("serve", "Finish or undo an orphaned operation, with no Temporal"),
    "demo": ("local", "See it work, with no cluster"),
    "local": ("local", "Run a throwaway cluster to play with"),
    "completion": ("local", "Print a shell's completion script"),
}

_PYTHON_NAMES = {"list": "list_"}

EXIT_STATUSES = {
    0: "Done, or already done",
    1: "Failed, or still waiting; for a fleet or an evacuation, a halt, or a member that failed, was refused or has no "
    "room; for doctor, any finding",
    2: "Refused, with nothing changed",
    3: "Forced: it ended, but work may be lost, or requests were cut at a deadline that you did not set",
    130: "Ctrl-C ended the command. An operation that it had started carries on.",
}


def _shorten_start_up() -> None:
    # Searching for garbage among what is imported, and again at exit, would be a fifth of a short command.
    gc.set_threshold(500_000)
    atexit.register(gc.freeze)
    # To find its plugins, pydantic would read the metadata of every installed package.
    os.environ.setdefault("PYDANTIC_DISABLE_PLUGINS", "__all__")


class _Lazy(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _COMMANDS:
            return None
        module, summary = _COMMANDS[cmd_name]
        command: click.Command = getattr(
            import_module(f"changeover.cli.{module}"), _PYTHON_NAMES.get(cmd_name, cmd_name)
        )
        command.short_help = summary
        command.help = command.help or f"{summary}."
        return command

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        with formatter.section("Commands"):
            formatter.write_dl([(name, summary) for name, (_, summary) in _COMMANDS.items()])

    def invoke(self, ctx: click.Context) -> Any:
        _shorten_start_up()
        try:
            return super().invoke(ctx)
        except Unsuccessful as error:
            refused = isinstance(error, Refused)
            click.echo(f"{click.style('refused' if refused else 'failed', fg='red', bold=True)}: {error}", err=True)
            ctx.exit(2 if refused else 1)


KUBE_OPTIONS = [
    click.Option(["-n", "--namespace"], help="The namespace.  [default: the context's]"),
    click.Option(["--context"], help="The kubeconfig context."),
    click.Option(["--kubeconfig"], help="The kubeconfig file.  [default: $KUBECONFIG]"),
]


@click.group(
    cls=_Lazy,
    params=[*KUBE_OPTIONS],
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
)
@click.version_option(package_name="changeover")
def main(**_: str | None) -> None:
    """Suspend, resume, restart and roll out Ray and Kubeflow workloads without losing work.

    Exits with 0 when done, 1 when failed, 2 when refused with nothing changed, and 3 when it ended but lost work or
    cut requests.
    """
