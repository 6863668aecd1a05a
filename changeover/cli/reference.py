"""`python -m changeover.cli.reference` prints docs/reference.md, from the commands and the models themselves."""

import inspect
from collections.abc import Iterable, Iterator
from datetime import datetime
from types import NoneType, UnionType
from typing import Any, Literal, Union, get_args, get_origin

import click
from pydantic import BaseModel

from changeover import names
from changeover.api.requests import ANNOTATED, Checks, StopOptions
from changeover.api.results import FleetResult, Listed, Result
from changeover.cli import EXIT_STATUSES, KUBE_OPTIONS, main
from changeover.cli.docstrings import describe, docstrings
from changeover.cli.options import OUTPUT

_COMMON = [*KUBE_OPTIONS, OUTPUT]
_JSON_TYPES = {str: "text", int: "integer", float: "number", bool: "boolean", datetime: "time"}


def _table(heading: tuple[str, ...], rows: Iterable[tuple[str, ...]]) -> str:
    def line(cells: Iterable[str]) -> str:
        return "| " + " | ".join(" ".join(cell.split()).replace("|", r"\|") for cell in cells) + " |"

    return "\n".join([line(heading), "|---" * len(heading) + "|", *map(line, rows)])


def _flags(parameters: Iterable[click.Parameter], ctx: click.Context) -> list[tuple[str, str]]:
    records = (parameter.get_help_record(ctx) for parameter in parameters if isinstance(parameter, click.Option))
    return [(f"`{flag}`", text) for flag, text in filter(None, records)]


def _commands(group: click.Group, parent: click.Context) -> Iterator[str]:
    for name in group.list_commands(parent):
        command = group.get_command(parent, name)
        assert command
        ctx = click.Context(command, parent, name)
        if isinstance(command, click.Group):
            yield from _commands(command, ctx)
            continue
        yield f"### {ctx.command_path.removeprefix('changeover ')}"
        yield inspect.cleandoc(command.help or "")
        yield f"`{' '.join([ctx.command_path, *command.collect_usage_pieces(ctx)])}`"
        if rows := _flags((parameter for parameter in command.params if parameter not in _COMMON), ctx):
            yield _table(("Flag", ""), rows)


def _annotations() -> Iterator[tuple[str, str]]:
    yield from ((f"`{getattr(names, constant)}`", text) for constant, text in docstrings(names).items())
    for fields, use in ((ANNOTATED, "The object's default for"), (Checks.model_fields, "On a guarded RayService, as")):
        for field in fields:
            flag = field.replace("_", "-")
            text = describe(StopOptions if field in ANNOTATED else Checks, field)
            yield f"`changeover.io/{flag}`", f"{use} `--{flag}`. {text.partition('  [default')[0]}"


def _type(hint: Any, models: list[type[BaseModel]]) -> str:
    """Also adds to `models` those that it links to."""
    origin, parts = get_origin(hint), [part for part in get_args(hint) if part is not NoneType]
    if origin is Literal:
        return ", ".join(f"`{value}`" for value in parts)
    if origin in (Union, UnionType):
        return " or ".join(_type(part, models) for part in parts)
    if origin in (list, dict):
        return f"{'list' if origin is list else 'map'} of {_type(parts[-1], models)}"
    if hint in _JSON_TYPES:
        return _JSON_TYPES[hint]
    if hint not in models:
        models.append(hint)
    return f"[{hint.__name__}](#{hint.__name__.lower()})"


def _results() -> Iterator[str]:
    models: list[type[BaseModel]] = [Result, FleetResult, Listed]
    for model in models:  # which grows
        yield f"### {model.__name__}"
        yield inspect.cleandoc(model.__doc__ or "")
        fields = model.model_fields.items()
        rows = [(f"`{name}`", _type(field.annotation, models), describe(model, name)) for name, field in fields]
        yield _table(("Field", "Type", ""), rows)


def page() -> str:
    root = click.Context(main, info_name="changeover")
    parts = [
        "# Reference",
        "`make reference` writes this page from the code.",
        "## Exit statuses",
        _table(("Status", ""), ((str(status), text) for status, text in EXIT_STATUSES.items())),
        "## Commands",
        "Every command but `demo`, `local` and `completion` takes these flags.",
        _table(("Flag", ""), _flags(_COMMON, root)),
        *_commands(main, root),
        "## Labels and annotations",
        "You set these on your own objects. All but the first are annotations.",
        _table(("Key", ""), _annotations()),
        "## Results",
        "`-o json`, the Python client and the workflows give a Result for one object, and a FleetResult for several.\n"
        "Durations are in seconds. A field with no value may be left out.",
        *_results(),
    ]
    return "\n\n".join(filter(None, parts)) + "\n"


if __name__ == "__main__":
    print(page(), end="")
