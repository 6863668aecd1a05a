"""What a step is, and how one is run: fenced by the Lease, and retried on passing faults.

Temporal's worker and `changeover release` both run steps through `perform`.
"""

import asyncio
import logging
import math
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Literal

from changeover.api.errors import Failed, Refused
from changeover.kinds import Kind, Snapshot, kind_of, pods, ray
from changeover.kube.client import ApiError, Kube
from changeover.kube.snapshot import Gone, snapshot, target_query
from changeover.kube.view import Check, Reader, View
from changeover.lock import lease
from changeover.objects import Obj, Query, now, uid
from changeover.ray.agent import Agent, Task
from changeover.ray.dashboard import Ray
from changeover.records import RENEW, ObjectRef, Operation, Wait
from changeover.redaction import redact

log = logging.getLogger(__name__)

PATIENCE = 60.0
"""Before the commit point, how long a fault may last before the operation gives up. After it, for ever."""


@dataclass
class Context:
    kube: Kube
    op: Operation
    say: Callable[[str], None] = lambda _: None
    """Tells whoever is watching what the step waits for."""
    lease: Obj | None = None
    began: float = field(default_factory=time.monotonic)
    """When the step was first scheduled, on the monotonic clock, so that a retry does not restart its clock."""

    @property
    def kind(self) -> Kind:
        return kind_of(self.op.result.target)

    async def target(self, reader: Reader | None = None) -> Obj:
        found = await (reader or self.kube).list(target_query(self.op.result.target, self.op.namespace))
        if not found or uid(found[0]) != self.op.uid:
            raise Gone
        return found[0]

    async def look(self, reader: Reader | None = None, *, references: bool = False) -> Snapshot:
        return await snapshot(reader or self.kube, await self.target(reader), references=references)

    async def pods(self, selectors: list[str], reader: Reader | None = None) -> list[Obj]:
        queries = (Query("Pod", self.op.namespace, labels=labels) for labels in selectors)
        return [pod for where in queries for pod in await (reader or self.kube).list(where)]

    async def cluster_pods(self, cluster: ObjectRef, reader: Reader | None = None) -> list[Obj]:
        return await self.pods([ray.selector([cluster.name])], reader)

    async def reach(self, cluster: ObjectRef, reader: Reader | None = None) -> Ray | None:
        """The cluster's dashboard. None if it has no running head."""
        head = ray.head(await self.cluster_pods(cluster, reader), cluster.name)
        running = head and not pods.ended(head) and head["status"].get("podIP")
        return await Ray.connect(self.kube, head) if head and running else None

    async def stop_agent(self, cluster: ObjectRef, task: Task) -> None:
        """If Ray can be reached. An agent that is left behind does no harm, and ends with its cluster."""
        with suppress(ApiError):
            if found := await self.reach(cluster):
                await Agent(found, self.op.id, task).stop()

    async def until(self, check: Check, timeout: float = math.inf, poll: float = 5) -> str | None:
        async with View(self.kube) as view:
            return await view.until(check, self.say, timeout, poll)

    async def save(self) -> None:
        self.lease = await lease.save(self.kube, self.op, self.lease)

    def left(self, seconds: float) -> float:
        """What remains of a time that counts from the start of this step."""
        return seconds - (time.monotonic() - self.began)


@dataclass(frozen=True)
class Step:
    run: Callable[[Context], Awaitable[None]]
    summary: str
    waits: bool
    """A cancel abandons a step that waits. Any other runs to its end first."""
    fenced: bool
    """Whether it may run only while the lock is still its operation's."""
    stored_as: str
    """Its name in histories and metrics, which stays when its function is renamed."""

    @property
    def name(self) -> str:
        return f"changeover.{self.stored_as}"


STEPS: list[Step] = []


def step(
    summary: str, *, waits: bool = False, fenced: bool = True, stored_as: str = ""
) -> Callable[[Callable[[Context], Awaitable[None]]], Step]:
    def register(run: Callable[[Context], Awaitable[None]]) -> Step:
        STEPS.append(Step(run, summary, waits, fenced, stored_as or run.__name__))
        return STEPS[-1]

    return register


async def perform(step: Step, kube: Kube, op: Operation, say: Callable[[str], None], began: float) -> Operation:
    """Raises only Refused, Failed and Overtaken."""
    kube.admit(op.namespace)
    delay, failing_since, last_failure = 0.0, 0.0, -math.inf
    while True:
        ctx = Context(kube, op.model_copy(deep=True), say, began=began)
        try:
            await _attempt(step, ctx)
        except ApiError as error:
            if time.monotonic() - last_failure > 30:
                delay, failing_since = 0.02, time.monotonic()
            last_failure = time.monotonic()
            if not op.must_finish and (not error.transient or last_failure - failing_since > PATIENCE):
                raise (Refused if op.phase == "queued" else Failed)(str(error)) from None
            log.log(logging.DEBUG if error.status == 409 else logging.WARNING, "%s: %s", step.name, error)
            say(f"trying again: {error}")
            await asyncio.sleep(max(delay, error.retry_after))
            delay = min(delay * 2, 3)
        except Gone:
            raise Failed("it was deleted meanwhile") from None
        except (Refused, Failed) as error:
            if ctx.op.phase not in ("committing", "committed"):
                raise
            say(f"trying again: {error}")  # our finalizer keeps pods alive, so it may not give up
            await asyncio.sleep(3)
        else:
            return ctx.op


async def _attempt(step: Step, ctx: Context) -> None:
    """Runs the step once. Meanwhile it renews the lock, and leaves there what the step waits for."""
    tell, said = ctx.say, ""

    def say(text: str) -> None:
        nonlocal said
        said = text
        tell(text)

    async def keep(text: str, cause: Literal["wait", "fault", "denial"] = "wait") -> None:
        reason = redact(f"{step.summary}: {text}" if text else step.summary)
        wait = Wait(step=step.name, reason=reason, cause=cause, since=now(), seen=now())
        await lease.keep(ctx.kube, ctx.op, step.name, wait)

    ctx.say = say
    if step.fenced:
        ctx.op, ctx.lease = await lease.keep(ctx.kube, ctx.op, step.name)
    work = asyncio.ensure_future(step.run(ctx)) if step.fenced else None
    try:
        while work and not (await asyncio.wait([work], timeout=RENEW.total_seconds() / 3))[0]:
            with suppress(ApiError):
                await keep(said)
        await (work or step.run(ctx))
    except (ApiError, Refused, Failed) as error:
        passing = isinstance(error, ApiError) and error.transient
        retried = ctx.op.must_finish if isinstance(error, ApiError) else ctx.op.phase in ("committing", "committed")
        if ctx.op.uid and (ctx.left(RENEW.total_seconds()) <= 0 if passing else retried):
            with suppress(ApiError, Refused, lease.Overtaken, TimeoutError):
                async with asyncio.timeout(3):  # an API server that is down must not delay the next attempt
                    await keep(f"trying again: {error}", "fault" if passing else "denial")
        raise
    finally:
        if work:
            work.cancel()
