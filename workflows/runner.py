"""Runs an operation's steps, with or without Temporal, and decides when a cancel can still be honoured."""

from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Literal

from changeover.activities import lock as locking
from changeover.api.errors import Failed, Refused
from changeover.api.results import Result
from changeover.execution.activity import Step
from changeover.lock.lease import Overtaken
from changeover.records import Operation


class Cancelled(Exception):
    """A cancel arrived at a point where it can still be honoured."""


Sequence = Callable[["Runner"], Awaitable[None]]
_OUTCOMES: dict[type, Literal["refused", "cancelled"]] = {Refused: "refused", Cancelled: "cancelled"}


class Runner(ABC):
    def __init__(self, op: Operation) -> None:
        self.op = op
        self.cancelled = False

    @abstractmethod
    async def do(self, step: Step, until: Callable[[], bool] | None = None) -> None:
        """Runs a step on `self.op`. A step that waits ends early once `until` holds."""

    def commit(self) -> None:
        """The last moment for a cancel. From here on one is put off, and no fault makes a step give up."""
        self.raise_if_cancelled()
        self.op.must_finish = True

    def relax(self) -> None:
        """What had to be finished is finished."""
        self.op.must_finish = False

    def raise_if_cancelled(self) -> None:
        if self.cancelled and not self.op.must_finish:
            raise Cancelled("it was cancelled")

    async def waiting_for_quota(self) -> None:  # noqa: B027 (only a fleet cares)
        """Nothing will happen for a while."""

    async def run(self, body: Sequence, undo: Sequence) -> Result:
        """Runs an operation to a clean end, whatever that end is."""
        last = locking.end
        try:
            try:
                await body(self)
            except (Refused, Failed, Cancelled) as error:
                await self._give_up(error, undo)
        except Overtaken:
            last = locking.hear_outcome
        self.op.must_finish = self.op.phase != "queued"
        self.cancelled = False
        with suppress(Refused, Failed):  # a request that never got the lock has nothing that must be recorded
            await self.do(last)
        return self.op.result

    async def _give_up(self, error: Exception, undo: Sequence) -> None:
        self.op.must_finish, summary = True, str(error)
        try:
            await undo(self)
        except (Refused, Failed) as second:
            summary += f"; going back failed too ({second}): run `changeover release {self.op.result.target}`"
        else:
            if self.op.plan.roll and self.op.roll.reverted_at:
                summary += f"; it is back on its old spec and on {self.op.roll.old.name}"
            elif isinstance(error, Cancelled) and self.op.result.started:
                summary += "; it has been started, and nobody waits for it to run"
            elif isinstance(error, Cancelled) and self.op.action == "resume":
                summary += "; it is suspended"
        self.op.result.outcome, self.op.result.summary = _OUTCOMES.get(type(error), "failed"), summary
