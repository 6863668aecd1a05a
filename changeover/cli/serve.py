"""worker, release and ui."""

import asyncio
import sys
from contextlib import AsyncExitStack

import click

from changeover.api.errors import Refused
from changeover.api.requests import GuardOptions, Request
from changeover.api.results import Result
from changeover.cli import show
from changeover.cli.options import Invocation, command, target
from changeover.kube import kubeconfig
from changeover.objects import uid

_NAMESPACES = click.Option(
    ["--namespaces"],
    envvar="CHANGEOVER_NAMESPACES",
    default="",
    help="Serve only these, with commas between.",
)
_CAP = click.Option(
    ["--guard-cap"],
    envvar="CHANGEOVER_GUARD_CAP",
    default="60s",
    show_default=True,
    metavar="DURATION",
    help="The most time that a guarded job gets to save when someone else suspends it.",
)


_DRAIN_CAP = click.Option(
    ["--drain-cap"],
    envvar="CHANGEOVER_DRAIN_CAP",
    default="30m",
    show_default=True,
    metavar="DURATION",
    help="The most time for which the guard's disruption budget blocks a drain.",
)


def _namespaces(call: Invocation, listed: str) -> list[str]:
    names = [name.strip() for name in listed.split(",") if name.strip()] or list(filter(None, [call.given_namespace]))
    return [Request.parse({"namespace": name}).namespace for name in names]


def _cap(text: str) -> float:
    return GuardOptions.parse({"cap": text}).cap


@command(
    _NAMESPACES,
    _CAP,
    _DRAIN_CAP,
    click.Option(["--listen"], metavar="[HOST]:PORT", help="Serve /healthz, /readyz and /metrics here."),
    click.Option(["--cluster-alias"], multiple=True, help="Another fingerprint by which users know this cluster."),
)
async def worker(
    call: Invocation,
    namespaces: str,
    guard_cap: str,
    drain_cap: str,
    listen: str | None,
    cluster_alias: tuple[str, ...],
) -> None:
    from changeover.api.client import connect_configured, task_queue
    from changeover.worker import process
    from changeover.worker.plugin import ChangeoverPlugin

    if listen and not listen.rpartition(":")[2].isdigit():
        raise Refused("--listen takes [HOST]:PORT, such as :8080")
    process.log_as_json()
    cluster = kubeconfig.required(call.cluster)
    plugin = ChangeoverPlugin(
        namespaces=_namespaces(call, namespaces),
        guard_cap=_cap(guard_cap),
        drain_cap=_cap(drain_cap),
        cluster=cluster,
        aliases=cluster_alias,
    )
    if not (client := await connect_configured()):
        raise Refused("no Temporal is configured: set TEMPORAL_ADDRESS, or a profile")
    running = process.make_worker(client, task_queue(), plugin)
    async with AsyncExitStack() as stack:
        if listen:
            await stack.enter_async_context(process.serve_health(running, plugin.loops, listen))
        await process.run(running, process.on_signal())


@command(
    click.Argument(["words"], nargs=-1, metavar="KIND/NAME | --expired | --all"),
    click.Option(["--force"], is_flag=True, help="Take the object's lock even if it has not expired."),
    click.Option(
        ["--expired"], is_flag=True, help="Whatever no workflow is working on: operations, finalizers, gates."
    ),
    click.Option(
        ["--all", "everything"], is_flag=True, help="Every operation, finalizer, gate and budget, the guard's included."
    ),
    click.Option(["-A", "--all-namespaces"], is_flag=True, help="Look in every namespace."),
    _NAMESPACES,
    _CAP,
    _DRAIN_CAP,
)
async def release(
    call: Invocation,
    words: tuple[str, ...],
    force: bool,
    expired: bool,
    everything: bool,
    all_namespaces: bool,
    namespaces: str,
    guard_cap: str,
    drain_cap: str,
) -> int:
    from changeover.kube.snapshot import find
    from changeover.lock.problems import Problem, isolated
    from changeover.lock.sweep import sweep, sweep_budgets
    from changeover.worker.release import release as recover

    if bool(words) + expired + everything != 1 or (force and not words):
        raise Refused("give one of KIND/NAME (with --force if need be), --expired and --all")
    named, cap = target(words) if words else None, _cap(guard_cap)
    scopes = [""] if all_namespaces else _namespaces(call, namespaces) or [call.namespace]
    results: list[Result] = []
    freed: list[str] = []
    problems: list[Problem] = []

    def report(problem: Problem) -> None:
        if problem not in problems:
            problems.append(problem)
            show.tell(f"cannot release {problem}", fg="red")

    async with call.kube(named or "") as kube:

        async def release_in(scope: str) -> None:
            with isolated(report, scope):
                freed.extend(await sweep_budgets(kube, scope, _cap(drain_cap), report, everything=everything))
            # Budgets and stray finalizers go first: a recovery can take as long as a job takes to save, or be stuck.
            with isolated(report, scope):
                freed.extend(await sweep(kube, scope, cap, report, everything=everything))
            with isolated(report, scope):
                results.extend(await recover(kube, scope, show.tell, report, force=everything))
            if everything:
                with isolated(report, scope):
                    freed.extend(await sweep(kube, scope, cap, report, everything=True, locked_too=True))

        if not named:
            await asyncio.gather(*map(release_in, scopes))
        elif not (results := await recover(kube, call.namespace, show.tell, report, target=named, force=force)):
            freed = await sweep(kube, call.namespace, cap, report, only=uid(await find(kube, named, call.namespace)))
    lines = [*map(show.headline, results), *(f"released {what}" for what in dict.fromkeys(freed))]
    nothing = "Nothing was released." if problems else "Nothing needed releasing."
    answer = {"operations": results, "holds": list(dict.fromkeys(freed)), "problems": problems}
    call.answer(answer, "\n".join(lines) or nothing)
    return int(bool(problems))


@command()
async def ui(call: Invocation) -> None:
    if not (link := (await call.client()).link()):
        raise Refused("set CHANGEOVER_UI_URL to the address of your Temporal's UI")
    call.answer({"link": link}, link)
    if sys.stdout.isatty():
        click.launch(link)
