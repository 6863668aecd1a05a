"""Turns request models into flags, and flags back into requests."""

import asyncio
import functools
import json
import re
import sys
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from datetime import date, datetime, time, timedelta
from pathlib import Path
from typing import TYPE_CHECKING, Any, get_args, get_origin

import click
from pydantic import BaseModel

from changeover.api.errors import Failed, Refused, Unsuccessful
from changeover.api.requests import ObjectRequest, Request
from changeover.cli import KUBE_OPTIONS
from changeover.cli.docstrings import describe
from changeover.kube import kubeconfig
from changeover.words import span

if TYPE_CHECKING:
    from changeover.api.client import Changeover
    from changeover.kube.client import Kube

_NOT_FLAGS = {
    "target",
    "namespace",
    "cluster",
    "by",
    "uid",
    "staged",
    "manifest",
    "undo",
    "operation",
    "kinds",
    "only",
    "unattended",
    "revive",
    "timer",
    "in_fleet",
}
_SHORT = {"selector": "-l", "all_namespaces": "-A"}
_RENAMED = {"resume_after": "--for", "nodes": "--node"}

OBJECT = click.Argument(["words"], nargs=-1, required=True, metavar="KIND/NAME")
NO_WAIT = click.Option(["--no-wait"], is_flag=True, help="Return once it has been started.")
DRY_RUN = click.Option(["--dry-run"], is_flag=True, help="Print the plan or the refusal. Needs no Temporal.")
OUTPUT = click.Option(["-o", "--output"], type=click.Choice(["text", "json"], False), help="Print text, or JSON.")


class _FieldFlag(click.Option):
    """Its help is the field's docstring, which is read only when help or a completion is asked for."""

    def __init__(self, names: list[str], model: type[BaseModel], shown_default: str, **settings: Any) -> None:
        super().__init__(names, **settings)
        self._model, self._field, self._shown_default = model, names[-1], shown_default
        del self.help  # click's own, which would hide the property

    @functools.cached_property
    def help(self) -> str:  # type: ignore[override]
        return describe(self._model, self._field) + self._shown_default


def flags(*models: type[BaseModel], without: Iterable[str] = ()) -> list[click.Parameter]:
    owners = {name: model for model in models for name in model.model_fields}
    made: list[click.Parameter] = []
    for name in (name for name in owners if name not in {*_NOT_FLAGS, *without}):
        field, flag = owners[name].model_fields[name], _RENAMED.get(name, f"--{name.replace('_', '-')}")
        default, shown_default = field.default, ""
        settings: dict[str, Any] = {"default": None}
        if field.annotation is bool:
            settings["is_flag"], flag = True, f"{flag}/--no-{flag[2:]}" if default else flag
        elif name == "selector":  # each -l narrows the fleet
            settings = {"multiple": True, "callback": lambda _ctx, _option, given: ",".join(given) if given else None}
        elif name == "until":
            settings |= {"metavar": "TIME", "callback": lambda _ctx, _option, given: given and _moment(given)}
        elif get_origin(field.annotation) is list:
            settings = {"multiple": True}
        elif name.endswith(("timeout", "bake", "loss", "time", "wait", "after", "deadline")):
            settings["metavar"], default = "DURATION", default and span(default).replace(" min", "m")
        elif field.annotation is int or any(int in get_args(part) for part in get_args(field.annotation)):
            settings["type"] = int
        if default and not isinstance(default, bool) and not field.is_required():
            shown_default = f"  [default: {default}]"
        made.append(
            _FieldFlag([*filter(None, [_SHORT.get(name)]), flag, name], owners[name], shown_default, **settings)
        )
    return made


def _moment(text: str) -> datetime:
    """In this machine's time zone unless it names one. A time of day is the next such."""
    with suppress(ValueError):
        if re.fullmatch(r"\d?\d:\d\d(:\d\d)?", text.strip()):
            today = datetime.combine(date.today(), time.fromisoformat(re.sub(r"^(?=\d:)", "0", text.strip())))
            return (today if today > datetime.now() else today + timedelta(days=1)).astimezone()
        return datetime.fromisoformat(text.strip().upper()).astimezone()
    raise Refused(f"--until: {text[:40]!r} is not a time, such as 18:00 or 2027-03-01T08:00")


def given(values: dict[str, Any]) -> dict[str, Any]:
    """Only the flags that were typed, so that the model's defaults apply."""
    return {k: list(v) if isinstance(v, tuple) else v for k, v in values.items() if v is not None and v != ()}


def target(words: tuple[str, ...]) -> str:
    """`rayjob/train` and `rayjob train` are the same."""
    if len(words) > 2 or (len(words) == 2 and "/" in words[0]):
        raise Refused("name one object; for several, use -l SELECTOR")
    return ObjectRequest.parse({"target": "/".join(words)}).target


def _import_lazily() -> None:
    """A command uses little of these libraries. Protobuf's modules stay eager, since they register by importing."""
    if sys.version_info >= (3, 15):
        sys.set_lazy_imports_filter(
            lambda module, *_: module.startswith(("temporalio", "filelock")) and not module.endswith("_pb2")
        )
        sys.set_lazy_imports("all")


@dataclass
class Invocation:
    """What every command is told: where to act, and how to answer."""

    given_namespace: str | None
    context: str | None
    file: str | None
    as_json: bool

    @functools.cached_property
    def cluster(self) -> kubeconfig.Cluster | None:
        return kubeconfig.find(self.context, [Path(self.file)] if self.file else None)

    @property
    def namespace(self) -> str:
        chosen = self.given_namespace or (self.cluster.namespace if self.cluster else "default")
        return Request.parse({"namespace": chosen}).namespace

    async def client(self) -> Changeover:
        _import_lazily()
        from changeover.api.client import Changeover

        return await Changeover.connect_to(self.cluster)

    @asynccontextmanager
    async def kube(self, about: str = "") -> AsyncIterator[Kube]:
        from changeover.kube.client import ApiError, Kube

        try:
            async with Kube(kubeconfig.required(self.cluster)) as kube:
                yield kube
        except (ApiError, Refused) as error:
            kind = Failed if isinstance(error, ApiError) and error.transient else Refused
            raise kind(f"{about}: {error}".removeprefix(": ")) from None

    def answer(self, value: Any, text: str | Callable[[], None]) -> None:
        if self.as_json:
            click.echo(json.dumps(value, indent=2, default=_plain))
        elif callable(text):
            text()
        else:
            click.echo(text)


def _plain(value: Any) -> Any:
    return value.model_dump(mode="json", exclude_none=True) if isinstance(value, BaseModel) else str(value)


def command(
    *params: click.Parameter, name: str | None = None
) -> Callable[[Callable[..., Awaitable[int | None]]], click.Command]:
    """An async command that takes an Invocation first, and may return an exit status."""

    def wrap(run: Callable[..., Awaitable[int | None]]) -> click.Command:
        def callback(output: str | None, **values: Any) -> None:
            ctx = click.get_current_context()
            where = [values.pop(k) or ctx.find_root().params.get(k) for k in ("namespace", "context", "kubeconfig")]
            call = Invocation(where[0], where[1], where[2], output == "json")

            async def main() -> int:
                try:
                    return await run(call, **values) or 0
                except Exception as error:
                    from temporalio.service import RPCError  # not at the top, since many commands need no Temporal

                    if isinstance(error, RPCError):
                        raise Failed(f"a call to Temporal failed: {error.message}") from None
                    raise

            try:
                ctx.exit(asyncio.run(main()))
            except Unsuccessful as error:
                outcome = "refused" if isinstance(error, Refused) else "failed"
                call.answer(error.result or {"outcome": outcome, "summary": str(error)}, lambda: None)
                raise
            except KeyboardInterrupt:
                ctx.exit(130)

        return click.Command(
            name or run.__name__,
            callback=callback,
            params=[*params, *KUBE_OPTIONS, OUTPUT],
            help=run.__doc__,
        )

    return wrap
