"""What activities learn that belongs in the result. The lock keeps these too, so that recovery reports the same."""

from datetime import datetime
from typing import Annotated, Literal, get_args

from pydantic import Field

from changeover.api.results import CanaryStep, Drained, Result, Saved, Started, Stopped, Verdict
from changeover.records import ObjectRef, Stop, Tagged


class Fact(Tagged):
    def add_to(self, result: Result) -> None:
        """Adding a fact twice is the same as adding it once."""
        raise NotImplementedError


def _stopped(result: Result) -> Stopped:
    result.stopped = result.stopped or Stopped()
    return result.stopped


class Checkpointed(Fact):
    """How each job answered its notice."""

    kind: Literal["checkpointed"] = "checkpointed"
    saved: list[Saved]

    def add_to(self, result: Result) -> None:
        _stopped(result).saved = self.saved
        if result.lost_work:
            result.outcome = "forced"


class Committed(Fact):
    """The pods of `stop` will go, whatever happens now."""

    kind: Literal["committed"] = "committed"
    stop: Stop
    at: datetime
    pods: int | None = None
    """With `gpus`, what is to be freed, if the plan could not count it."""
    gpus: int = 0
    checkpointed: Checkpointed | None = None
    """For pods that the kubelet signals, which it does at the commit point."""

    def add_to(self, result: Result) -> None:
        stopped = _stopped(result)
        stopped.committed_at, result.started = self.at, None
        if self.pods is not None:
            stopped.pods, stopped.gpus = self.pods, self.gpus
        if self.checkpointed:
            self.checkpointed.add_to(result)


class DrainEnded(Fact):
    kind: Literal["drain ended"] = "drain ended"
    drained: Drained
    cutting_accepted: bool = False
    """Whether the user set the deadline, and so accepts that requests are cut there."""

    def add_to(self, result: Result) -> None:
        _stopped(result).drained = self.drained
        if self.drained.forced and not self.cutting_accepted:
            result.outcome = "forced"


class PodsGone(Fact):
    kind: Literal["pods gone"] = "pods gone"
    at: datetime

    def add_to(self, result: Result) -> None:
        _stopped(result).freed_at = self.at


class Unsuspended(Fact):
    """What a job was like as it was about to be unsuspended."""

    kind: Literal["unsuspended"] = "unsuspended"
    started: Started
    digests: dict[str, str] = {}
    """The bytes that each image pulled before the suspend."""
    rerun: list[ObjectRef] = []
    """The Jobs to replace, so that their finished indexes run again."""
    suspended_at: tuple[str, int] | None = None
    """The UID and generation of the target, or of its Workload. None if it was not suspended."""

    def add_to(self, result: Result) -> None:
        result.started = self.started.model_copy()


class GateOpened(Fact):
    kind: Literal["gate opened"] = "gate opened"
    new_cluster: str
    gate_held: bool

    def add_to(self, result: Result) -> None:
        assert result.rolled
        result.rolled.new_cluster, result.rolled.gate_held = self.new_cluster, self.gate_held


class Judged(Fact):
    kind: Literal["judged"] = "judged"
    steps: list[CanaryStep]

    def add_to(self, result: Result) -> None:
        assert result.rolled
        result.rolled.steps = self.steps
        result.rolled.verdict = max((step.verdict for step in self.steps), key=get_args(Verdict).index)


class WorkersRemoved(Fact):
    """So far, in a rollout in steps."""

    kind: Literal["workers removed"] = "workers removed"
    workers: int = 0
    cut: str | None = None
    """What was still open when a drain last reached its deadline."""
    cutting_accepted: bool = False

    def add_to(self, result: Result) -> None:
        assert result.rolled
        result.rolled.removed_workers = self.workers
        if self.cut:
            result.note(f"a worker's drain reached its deadline, and cut {self.cut}")
            result.outcome = result.outcome if self.cutting_accepted else "forced"


class TrafficMoved(Fact):
    kind: Literal["traffic moved"] = "traffic moved"
    at: datetime

    def add_to(self, result: Result) -> None:
        assert result.rolled
        result.rolled.switched_at = self.at


class WentBack(Fact):
    """The old spec is back, and the old cluster runs its applications."""

    kind: Literal["went back"] = "went back"
    cluster: str

    def add_to(self, result: Result) -> None:
        if (words := f"; it is back on its old spec and on {self.cluster}") not in result.summary:
            result.summary += words


AnyFact = Annotated[
    Checkpointed
    | Committed
    | DrainEnded
    | PodsGone
    | Unsuspended
    | Judged
    | GateOpened
    | WorkersRemoved
    | TrafficMoved
    | WentBack,
    Field(discriminator="kind"),
]
