"""Defines an activity, and runs one. Temporal's worker and `changeover release` both run them through `perform`."""

import asyncio
import logging
import math
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, Literal, Self, get_type_hints

from pydantic import BaseModel

from changeover.api.errors import Failed, Refused, Superseded
from changeover.api.results import Data
from changeover.execution import conversion  # noqa: F401 (it lets Temporal carry these types)
from changeover.execution.context import Context
from changeover.kube.client import ApiError
from changeover.kube.snapshot import Gone
from changeover.lock.cleanups import AnyCleanup, Cleanup, DeletePods
from changeover.lock.facts import PodsGone
from changeover.lock.held import LockLost
from changeover.lock.record import RENEW, Phase, Wait
from changeover.redaction import redact

log = logging.getLogger(__name__)

PATIENCE = 60.0
"""Before the commit point, how long a fault may last before the operation gives up. After it, for ever."""


class NotYet(Exception):
    """Raised by a short check, with what it waits for. Its workflow sleeps on a timer, and then asks again."""


ERRORS = {error.__name__: error for error in (Refused, Failed, Superseded, LockLost)}
"""Those that a workflow can tell apart, by their type in Temporal."""


class Reply[Out](Data):
    """What Temporal stores of an activity that did not fail."""

    value: Out | None = None
    waiting_for: str | None = None
    """Set instead of `value` if the activity raised NotYet, or was interrupted."""
    uid: str = ""
    """The target's, which the first activity finds."""
    notes: list[str] = []
    to_undo: list[AnyCleanup] | None = None
    """A copy of the lock's cleanups before the commit point, in case someone deletes the Lease."""


@dataclass(frozen=True)
class Activity[In: BaseModel, Out]:
    function: Callable[[Context, In], Awaitable[Out]]
    summary: str
    """What the CLI and the history UI show."""
    needs_lock: bool
    input_type: type[In]
    reply_type: type[Reply[Out]]

    @property
    def name(self) -> str:
        return f"changeover.{self.function.__name__}"

    def titled(self, summary: str) -> Self:
        return replace(self, summary=summary)


ACTIVITIES: list[Activity[Any, Any]] = []


def activity[In: BaseModel, Out](
    summary: str, *, needs_lock: bool = True
) -> Callable[[Callable[[Context, In], Awaitable[Out]]], Activity[In, Out]]:
    def register(function: Callable[[Context, In], Awaitable[Out]]) -> Activity[In, Out]:
        _, input_type, output_type = get_type_hints(function).values()
        ACTIVITIES.append(Activity(function, summary, needs_lock, input_type, Reply[output_type]))  # type: ignore[valid-type]
        return ACTIVITIES[-1]

    return register


async def perform[In: BaseModel, Out](activity: Activity[In, Out], ctx: Context, order: In) -> Out:
    """Runs an activity, again after each fault that may pass. Raises only Refused, Failed, NotYet and LockLost."""
    ctx.kube.admit(ctx.op.namespace)
    delay, failing_since, last_failure = 0.0, 0.0, -math.inf
    while True:
        try:
            return await _attempt(activity, ctx, order.model_copy(deep=True))
        except ApiError as error:
            if time.monotonic() - last_failure > 30:
                delay, failing_since = 0.02, time.monotonic()
            last_failure = time.monotonic()
            if not ctx.op.phase.must_finish and (not error.transient or last_failure - failing_since > PATIENCE):
                raise (Refused if ctx.op.phase is Phase.QUEUED else Failed)(str(error)) from None
            log.log(logging.DEBUG if error.status == 409 else logging.WARNING, "%s: %s", activity.name, error)
            ctx.say(f"trying again: {error}")
            await asyncio.sleep(max(delay, error.retry_after))
            delay = min(delay * 2, 3)
        except Gone:
            raise Failed("it was deleted meanwhile") from None
        except (Refused, Failed) as error:
            if not _keeps_pods_alive(ctx):
                raise
            ctx.say(f"trying again: {error}")
            await asyncio.sleep(3)


async def despite_passing_faults[Out](ctx: Context, work: Callable[[], Awaitable[Out]]) -> Out:
    """Repeats a part of an activity, for one that would lose what it has seen if it began again."""
    delay = 0.0
    while True:
        try:
            if delay:
                await ctx.lock.load("retry")
            return await work()
        except ApiError as error:
            if not error.transient:
                raise
            ctx.say(f"trying again: {error}")
            await asyncio.sleep(delay := max(min(2 * delay, 3), 0.02, error.retry_after))


def _keeps_pods_alive(ctx: Context) -> bool:
    """If so, giving up would leave GPUs behind our finalizer."""
    return bool(ctx.lock.holder.owed(DeletePods)) and not ctx.lock.holder.fact(PodsGone)


async def _attempt[In: BaseModel, Out](activity: Activity[In, Out], ctx: Context, order: In) -> Out:
    """Runs it once. Meanwhile this renews the lock, and leaves there what the activity waits for."""
    if not activity.needs_lock:
        return await activity.function(ctx, order)
    said = ""

    def say(text: str) -> None:
        nonlocal said
        said = text
        ctx.say(text)

    def wait(text: str, cause: Literal["wait", "fault", "denial"] = "wait") -> Wait:
        reason, now = redact(f"{activity.summary}: {text}" if text else activity.summary), ctx.kube.now()
        return Wait(step=activity.name, reason=reason, cause=cause, since=now, seen=now)

    await ctx.lock.load(activity.name, wait("") if ctx.op.claim.idle_seconds else None)
    if isinstance(order, Cleanup):
        ctx.lock.skip_to(order)
    work = asyncio.ensure_future(activity.function(replace(ctx, say=say), order))
    try:
        while not (await asyncio.wait([work], timeout=RENEW.total_seconds() / 3))[0]:
            with suppress(ApiError):
                await ctx.lock.keep(wait(said))
        return work.result()
    except (ApiError, Refused, Failed) as error:
        passing = isinstance(error, ApiError) and error.transient
        retried = ctx.op.phase.must_finish if isinstance(error, ApiError) else _keeps_pods_alive(ctx)
        if ctx.left(RENEW.total_seconds()) <= 0 if passing else retried:
            with suppress(ApiError, Refused, LockLost, TimeoutError):
                async with asyncio.timeout(3):  # an API server that is down must not delay the next attempt
                    await ctx.lock.keep(wait(f"trying again: {error}", "fault" if passing else "denial"))
        raise
    finally:
        work.cancel()
        await asyncio.gather(work, return_exceptions=True)  # so that it cannot write once its cleanup has begun
