"""What an object's Lease holds: who has the lock, who waits for it, the cleanups that are owed, and past outcomes.

Its times are by the API server's clock, unless they say otherwise.
"""

from datetime import datetime, timedelta
from enum import StrEnum
from typing import Any, Literal, Self

from changeover.api.errors import Refused
from changeover.api.requests import Model, ObjectRequest, Restart, Suspend
from changeover.api.results import Data, Result
from changeover.lock.cleanups import AnyCleanup
from changeover.lock.facts import AnyFact, Fact
from changeover.objects import Query
from changeover.records import ObjectRef, Stored

EXPIRY = timedelta(seconds=60)
RENEW = timedelta(seconds=15)


class Phase(StrEnum):
    QUEUED = "queued"
    """It waits for the lock, and has changed nothing."""
    PREPARING = "preparing"
    """It has the lock, and can still be undone."""
    COMMITTED = "committed"
    """It is past its commit point, and can only be finished."""
    STARTING = "starting"
    """It has unsuspended a job, and only waits for that to run."""
    UNDOING = "undoing"

    @property
    def must_finish(self) -> bool:
        """If so, a cancel is put off, and no fault makes an activity give up."""
        return self in (Phase.COMMITTED, Phase.UNDOING)


class Claim(Data):
    """A workflow's claim to an object's lock."""

    id: str
    """The operation's. It stays when the workflow is reset or continued, and when recovery takes over."""
    workflow_id: str
    run_id: str
    started: datetime
    """By the clock of the Temporal that runs it."""
    temporal: str = ""
    """Tells that Temporal from any other."""
    joined: datetime | None = None
    renewed: datetime | None = None
    idle_seconds: float = 0
    """How long its workflow will sleep on a timer before it looks at the lock again."""

    def expired(self, now: datetime) -> bool:
        return not self.renewed or now - self.renewed > EXPIRY + timedelta(seconds=self.idle_seconds)


class Operation(Data):
    """Says to an activity whom it works for, and on what."""

    claim: Claim
    action: str
    target: str
    namespace: str
    uid: str = ""
    phase: Phase = Phase.QUEUED
    step: int = 0
    """Counts the workflow's activities, so that one that Temporal has given up on cannot write after a later one."""
    waited: float = 0
    """The seconds since this step first began."""

    def blank_result(self) -> Result:
        return Result(
            operation=self.action, target=self.target, namespace=self.namespace, started_at=self.claim.started
        )

    def query(self, obj: ObjectRef) -> Query:
        return Query(obj.kind, self.namespace, obj.name)


class Orphan(Model):
    """An operation that has a lock, and no workflow."""

    id: str
    run_id: str
    action: str
    target: str
    namespace: str
    uid: str

    @classmethod
    def parse(cls, value: Any) -> Self:
        try:
            return super().parse(value)
        except Refused:
            raise Refused("only workers start this; use `changeover release`") from None

    def operation(self, recoverer: Claim) -> Operation:
        claim = recoverer.model_copy(update={"id": self.id})
        return Operation(claim=claim, phase=Phase.COMMITTED, **self.model_dump(exclude={"id", "run_id"}))


class Suspension(Data):
    """Who suspended an object, and why."""

    by: str | None = None
    at: datetime
    """With `until`, by Temporal's clock."""
    reason: str | None = None
    until: datetime | None = None
    timer: str | None = None
    """The id of the workflow that will resume it then."""
    was_found_suspended: bool = False


class Requester(Data):
    by: str | None = None
    staged: str | None = None
    """The Secret that holds the request's private fields."""
    suspension: Suspension | None = None
    """What a suspend will record."""
    replaces: Literal["any", "timer", "none"] = "any"
    """Which earlier suspension it takes the place of, if it finds the object suspended."""
    nodes: list[str] = []
    """Those that a restart is to leave."""

    @classmethod
    def of(cls, request: ObjectRequest, claim: Claim) -> Self:
        made = cls(by=request.by, staged=request.staged, nodes=request.nodes if isinstance(request, Restart) else [])
        if isinstance(request, Suspend):
            until = request.ends(claim.started)
            timer = until and f"{request.namespace}/{request.target}/timer-{claim.id}"
            made.suspension = Suspension(
                by=request.by, at=claim.started, reason=request.reason, until=until, timer=timer
            )
            made.replaces = "none" if request.unattended else "timer" if request.in_fleet else "any"
        return made


class Holder(Data):
    """The operation that has the lock."""

    claim: Claim
    result: Result
    """As it was planned. `facts` has what was learned since."""
    requester: Requester = Requester()
    agent_id: str
    """Names the Ray jobs that it submits."""
    phase: Phase = Phase.PREPARING
    cleanups: list[AnyCleanup] = []
    facts: list[AnyFact] = []
    step: int = 0
    revision: int = 0
    """How often it has been saved."""

    def owed[C: AnyCleanup](self, kind: type[C]) -> C | None:
        return next((cleanup for cleanup in self.cleanups if isinstance(cleanup, kind)), None)

    def fact[F: Fact](self, kind: type[F]) -> F | None:
        return next((fact for fact in self.facts if isinstance(fact, kind)), None)


class Entry(Data):
    """A past operation, for `changeover history`."""

    operation: str
    by: str | None = None
    started_at: datetime
    finished_at: datetime
    outcome: str
    summary: str
    workflow_id: str
    id: str


class Wait(Data):
    """What the activity of a lock's holder waits for."""

    step: str
    reason: str
    cause: Literal["wait", "fault", "denial"]
    """A fault may pass by itself. A denial will not."""
    since: datetime
    """When it was first written with this reason or, if it is failing, with any."""
    seen: datetime


class LockRecord(Stored):
    version: Literal[2]
    target: str
    owner: dict[str, str]
    queue: list[Claim] = []
    holder: Holder | None = None
    waiting: Wait | None = None
    suspension: Suspension | None = None
    past: list[Entry] = []
    recovered: dict[str, Result] = {}
    """The whole result of each past operation that recovery ended, by its id, in case its workflow comes back."""

    def is_held_by(self, claim: Claim) -> bool:
        return bool(self.holder and self.holder.claim.run_id == claim.run_id)

    def forget(self, operation_id: str) -> None:
        self.past = [entry for entry in self.past if entry.id != operation_id]
        self.recovered.pop(operation_id, None)

    def drop_from_queue(self, run_ids: list[str]) -> None:
        self.queue = [claim for claim in self.queue if claim.run_id not in run_ids]
