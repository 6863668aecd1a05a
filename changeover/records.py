"""What we write down, on Kubernetes objects and in workflow histories.

Records outlive releases. Add only fields that have defaults, and raise `version` for anything else.
"""

from datetime import datetime, timedelta
from functools import cached_property
from typing import Any, Literal, Self

from pydantic import ConfigDict, ValidationError

from changeover import names
from changeover.api import requests
from changeover.api.errors import Refused
from changeover.api.results import Data, Result, Saved, Stopped
from changeover.objects import Obj, Patch, Query, annotation, name, now, uid

EXPIRY = timedelta(seconds=60)
RENEW = timedelta(seconds=15)


class Stored(Data):
    """A record that is kept in an annotation."""

    model_config = ConfigDict(hide_input_in_errors=True)

    version: Literal[1]

    @classmethod
    def read(cls, obj: Obj, key: str) -> Self | None:
        text = annotation(obj, key)
        try:
            return cls.model_validate_json(text) if text else None
        except ValidationError:
            raise Refused(f"the {key} annotation on {name(obj)} is damaged, or from a newer release") from None

    def text(self) -> str:
        return self.model_dump_json(exclude_defaults=True)


class ObjectRef(Data):
    """One particular object. Names are reused; UIDs are not."""

    kind: str
    name: str
    uid: str

    @classmethod
    def of(cls, obj: Obj) -> Self:
        return cls(kind=obj["kind"], name=name(obj), uid=uid(obj))


class SuspendRecord(Stored):
    """Left on a target by suspend, for resume."""

    restore: dict[str, bool | None] = {}
    """Fields of the spec that suspend changed, with their values before."""
    jobset: str | None = None
    images: dict[str, str] = {}
    digests: dict[str, str] = {}

    @classmethod
    def on(cls, target: Obj) -> Self | None:
        return cls.read(target, names.SUSPENDED)


class Saving(Data):
    """How a run's work is to be saved: the request's options, laid over the object's annotations."""

    signal: str = "SIGTERM"
    log: str | None = None
    max_loss: float | Literal["any"] = 0
    unattended: bool = False
    wait: float = 0
    """How long to wait for the next checkpoint before the commit point. 0 if there is none to wait for."""
    waited_in_vain: bool = False
    logged_at: datetime | None = None
    """When a pod last logged a save, by its node's clock."""
    earlier_saves: list[float] | None = None
    """When a Ray job logged its last saves before the suspend, in seconds since the epoch."""
    pods: int = 0
    """How many pods were running when the kubelet was about to signal them."""


class Stop(Data):
    """How one run is to be ended."""

    run: str = ""
    """What tells this run from the next."""
    holds: list[ObjectRef] = []
    """Owners of pods, which we keep with a finalizer until their pods are gone."""
    pods: list[str] = []
    """Label selectors for the run's pods."""
    spec: dict[str, Any] = {}
    """The fields to set on the target. Empty if it is not ours to suspend."""
    mark: SuspendRecord | None = None
    flag_last: bool = False
    """Asking for suspension would at once delete the pods or free their quota, so the work is ended first."""
    workload: str | None = None
    """The UID of the Workload that we deactivated."""
    cluster: ObjectRef | None = None
    notice: Literal["jobs", "requests", "pods"] | None = None
    """Who is given time: Ray jobs, Serve's running requests, or pods, within their own grace period."""
    saving: Saving = Saving()
    job: str | None = None
    """The Ray job to notify. Without one, all that run."""
    logs: bool = False
    """Whether there are drivers' logs to keep."""
    timeout: float = 0
    deadline: datetime | None = None


class Roll(Data):
    """A change to a RayService. The specs themselves are in a Secret."""

    effect: Literal["new cluster", "in place", "nothing"]
    old: ObjectRef
    ours: bool = True
    """Whether we make the change, or only guard someone else's."""
    generation: int = 0
    """The RayService's, when the plan was made, or when the guard rejected its new cluster."""
    final: bool = False
    """Nothing can fail after the change, and taking it back would need a new cluster."""
    checks: requests.Checks
    ready_timeout: float = 3600
    linger: float = 0
    """The least time for which a cluster is kept after losing its traffic."""
    saved: bool = False
    new: ObjectRef | None = None
    enough: int = 1
    """How many ready endpoints the new cluster must have."""
    opened: bool = False
    rejected: bool = False
    unforeseen: bool = False
    """KubeRay began a new cluster where the plan expected none."""
    reverted_at: datetime | None = None
    """When the old spec was put back. It is unset in the end if the old applications do not run."""
    back: bool = False
    leaving: ObjectRef | None = None
    """The cluster that is losing its traffic: the old one, or the new one on the way back."""
    left_at: datetime | None = None
    deadline: datetime | None = None


class Revival(Data):
    """How a job's failure is to be taken back."""

    failure: str
    """What tells this failure from a later one."""
    spec: dict[str, Any] = {}
    """The fields to set on the target first."""
    mark: SuspendRecord | None = None
    remove: list[ObjectRef] = []
    """The old run's Jobs and Workloads."""
    queued: bool = False
    """Whether Kueue must admit it again."""

    def spec_patch(self, target: Obj) -> Patch | None:
        spec = {field: value for field, value in self.spec.items() if target["spec"].get(field) != value}
        body: Obj = {"spec": spec} if spec else {}
        if self.mark and SuspendRecord.on(target) != self.mark:
            body["metadata"] = {"annotations": {names.SUSPENDED: self.mark.text()}}
        return Patch(target, body) if body else None


class Plan(Data):
    idle: str | None = None
    """Why there is nothing to do."""
    steps: list[str] = []
    notes: list[str] = []
    stop: Stop | None = None
    unseen: list[Saved] = []
    """Work that will get no notice, and so may be lost."""
    start: bool = False
    adopt: dict[str, str] | None = None
    """The runtime's images, if a TrainJob is to adopt them."""
    replaced: list[ObjectRef] | None = None
    """What adopting deletes."""
    digests: dict[str, str] = {}
    """The bytes that each image pulled before the suspend."""
    needs_quota: bool = False
    suspended_at: tuple[str, int] | None = None
    """The UID and generation of the target, or of its Workload, as we were about to unsuspend it."""
    revive: Revival | None = None
    rerun: list[ObjectRef] = []
    """The Jobs to replace, so that their finished indexes run again."""
    roll: Roll | None = None


class Claim(Data):
    """A workflow's claim to an object's lock."""

    workflow_id: str
    run_id: str
    started: datetime
    renewed: datetime | None = None

    @property
    def expired(self) -> bool:
        return not self.renewed or now() - self.renewed > EXPIRY


class Operation(Data):
    """The whole state of one operation. Each step takes it, and returns it further along."""

    id: str
    action: str
    input: dict[str, Any]
    ticket: Claim
    result: Result
    uid: str = ""
    plan: Plan = Plan()
    phase: Literal["queued", "planned", "committing", "committed", "freed", "starting"] = "queued"
    revision: int = 0
    """How often it has been saved. A retried step prefers the Lease's copy if that is newer."""
    settle: float = 0
    """How long to leave for earlier requests to join the queue."""
    must_finish: bool = False
    taken_from: str | None = None
    """The run whose lock this one took over, to finish or undo its work."""

    @cached_property
    def request(self) -> requests.ObjectRequest:
        return requests.REQUESTS[self.action].parse(self.input)

    @property
    def namespace(self) -> str:
        return self.result.namespace

    @property
    def committed(self) -> bool:
        """Whether recovery must finish it, rather than undo it."""
        if self.plan.roll:
            irreversible = self.plan.stop or (self.plan.roll.final and self.plan.roll.saved)
            return bool(irreversible) and not self.plan.roll.back
        # The guard acts on what someone else has already committed to.
        begun = self.phase != "planned" or self.action == "guard" or self.plan.replaced is not None
        return begun and not self.plan.idle

    @property
    def stop(self) -> Stop:
        assert self.plan.stop
        return self.plan.stop

    @property
    def roll(self) -> Roll:
        assert self.plan.roll
        return self.plan.roll

    @property
    def stopped(self) -> Stopped:
        self.result.stopped = self.result.stopped or Stopped()
        return self.result.stopped

    def record_saved(self, saved: list[Saved]) -> None:
        self.stopped.saved = saved
        if self.result.lost_work:
            self.result.outcome = "forced"

    def query(self, pin: ObjectRef) -> Query:
        return Query(pin.kind, self.namespace, pin.name)

    def note(self, *notes: str) -> None:
        self.result.notes = list(dict.fromkeys([*self.result.notes, *notes]))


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
    """What the step of a lock's holder waits for."""

    step: str
    reason: str
    cause: Literal["wait", "fault", "denial"]
    """A fault may pass by itself. A denial will not."""
    since: datetime
    """When it was first written with this reason or, if it is failing, with any."""
    seen: datetime


class LockRecord(Stored):
    """The contents of an object's Lease."""

    target: str
    owner: dict[str, str]
    queue: list[Claim] = []
    holder: Operation | None = None
    waiting: Wait | None = None
    past: list[Entry] = []

    @classmethod
    def on(cls, lease: Obj) -> Self:
        record = cls.read(lease, names.LOCK_RECORD)
        if not record:
            raise Refused(f"lease/{name(lease)} has lost its {names.LOCK_RECORD} annotation; delete it")
        return record
