"""The questions that every kind answers."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from changeover import names
from changeover.objects import Obj, Patch, Query, annotation, dig, label, managers
from changeover.records import Plan, Revival, Stop, SuspendRecord

State = Literal["starting", "running", "suspending", "suspended", "finished", "failed", "invalid"]


@dataclass
class Snapshot:
    """A target and what belongs to it, as read at one moment."""

    target: Obj
    parts: list[Obj] = field(default_factory=list)
    pods: list[Obj] = field(default_factory=list)
    workload: Obj | None = None
    workloads: list[Obj] = field(default_factory=list)
    """Also those that have finished, or are being deleted."""

    def all(self, kind: str) -> list[Obj]:
        return [obj for obj in (self.target, *self.parts) if obj["kind"] == kind]

    def one(self, kind: str) -> Obj | None:
        return next(iter(self.all(kind)), None)


class Right(NamedTuple):
    """One rule of a Role."""

    group: str
    resource: str
    verbs: tuple[str, ...]
    why: str
    cluster_wide: bool = False


WATCH = ("get", "list", "watch")


def spec_suspend(obj: Obj) -> bool:
    """For adapters alone. Everything else asks `Kind.is_suspended`."""
    return bool(dig(obj, "spec", "suspend"))


class Kind(ABC):
    name: str
    api_version: str
    plural: str
    operator: str
    managed_by: str
    """What spec.managedBy says, if it is set, when the stock operator is in charge."""
    rights: tuple[Right, ...]
    """What a worker needs for this kind, beyond what all operations share."""
    pod_label: str
    """A label whose values tell one object's pods from another's."""
    only_when_named = False
    """If True, fleets, schedules and `doctor` leave it out unless the kind is named."""
    obeys_any_controller = False
    """If True, one that has a controller is refused, even if that is of no kind that we know."""
    can_be_guarded = False
    runs_ray = False
    """Ray's work is ended through Ray, and its pods then get a grace of 1 s. Others save in their own grace period."""
    erases_false_suspend = False
    """If True, its operator drops `suspend: false` from the spec as it adds its finalizer."""
    patience = 0.0
    """How long the operator gets to carry a change to the target's parts before we do."""

    def is_suspended(self, obj: Obj) -> bool:
        """Whether its spec asks for suspension, which says nothing of the pods."""
        return spec_suspend(obj)

    def suspended_by_us(self, target: Obj) -> bool:
        """Our annotation alone proves nothing: someone may have resumed the object since, and suspended it again."""
        writers = {names.MANAGER, "kueue"}  # Kueue sets spec.suspend when we deactivate its Workload
        ours = writers & set(managers(target, "spec", "suspend")) or label(target, "kueue.x-k8s.io/queue-name")
        return self.is_suspended(target) and bool(ours and annotation(target, names.SUSPENDED))

    @abstractmethod
    def parts(self, target: Obj) -> list[Query]:
        """Where the objects between the target and its pods are."""

    def references(self, target: Obj) -> list[Query]:
        """Objects that the target uses and does not own. Only plans read them."""
        return []

    @abstractmethod
    def selectors(self, s: Snapshot) -> list[str]:
        """Label selectors for the pods. `s.pods` is not filled in yet."""

    def claims(self, s: Snapshot, pod: Obj) -> bool:
        """Whether a selected pod counts."""
        return True

    @abstractmethod
    def state(self, s: Snapshot) -> State: ...

    @abstractmethod
    def stop(self, s: Snapshot, *, restart: bool, notice: bool) -> Stop:
        """How to end the current run. Raises Refused if it cannot be ended."""

    def check_stop(self, s: Snapshot) -> list[str]:
        """What the user should know before a suspend."""
        return []

    @abstractmethod
    def stopping(self, s: Snapshot, stop: Stop) -> bool:
        """True once taking the suspension back can no longer save this run. This is the commit point."""

    def push_stop(self, s: Snapshot, stop: Stop) -> Patch | None:
        """Once suspension is asked for, the next write towards `stopping` that the operator has not made."""
        return None

    def check_start(self, s: Snapshot, mark: SuspendRecord | None) -> list[str]:
        """What the user should know before a resume. Raises Refused if it would do harm."""
        return []

    def unsuspend_spec(self, s: Snapshot) -> Obj:
        """The fields that take its suspension back, if it has one."""
        return {"suspend": False} if self.is_suspended(s.target) else {}

    def start_spec(self, s: Snapshot) -> Obj:
        """Any other fields that must change for a new run."""
        return {}

    def push_start(self, s: Snapshot) -> Patch | None:
        """Once it is unsuspended, the next write towards running that the operator has not made."""
        return None

    def images(self, s: Snapshot) -> dict[str, str]:
        """The images that a resume must keep."""
        return {}

    def unattended(self, s: Snapshot) -> str | None:
        """A name for someone else's change that needs the guard's care now. It may not read `s.pods`."""
        return None


class Revivable(Kind):
    """A kind that can fail, and can then be run again."""

    @abstractmethod
    def failure(self, s: Snapshot) -> str | None:
        """What tells its present failure from any other."""

    @abstractmethod
    def revive(self, s: Snapshot, *, queued: bool, adopt: bool) -> Plan:
        """A plan with `start.revive`, and `stop` if pods are left to tear down. Raises Refused if it is not safe."""

    def why_not_revive(self, s: Snapshot) -> str | None:
        """With the old run removed, what the operator must still notice before the failure is cleared."""
        return None

    @abstractmethod
    def clear_failure(self, s: Snapshot) -> Patch: ...

    def why_not_revived(self, s: Snapshot, revival: Revival) -> str | None:
        """With the failure cleared, what the operator must still do before a start."""
        return None

    def push_revive(self, s: Snapshot) -> Patch | None:
        """With the failure cleared, the next write that the operator has not made."""
        return None
