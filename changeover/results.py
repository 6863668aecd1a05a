"""What operations return. A result says only what was seen."""

from datetime import datetime
from typing import Literal

from pydantic import BaseModel, ConfigDict

from changeover.words import count, span


class Data(BaseModel):
    model_config = ConfigDict(defer_build=True)


class Saved(Data):
    """How one Ray job answered its notice."""

    job: str
    outcome: Literal["exited", "stored", "no answer", "cut", "unknown"]
    seconds: float
    """From the notice to this outcome."""
    checkpoint: str | None = None
    """Where Ray Train's latest checkpoint is."""
    checkpoint_age: float | None = None

    def __str__(self) -> str:
        took, age = span(self.seconds), self.checkpoint_age
        last = "" if age is None else f"; its last checkpoint is {span(age)} old"
        return {
            "exited": f"exited by itself, {took} after the notice",
            "stored": f"checkpoint stored at {self.checkpoint}, {took} after the notice",
            "no answer": "no answer to the notice" + (last or "; no checkpoint was found"),
            "cut": f"cut at the deadline, after {took}{last}",
            "unknown": "lost from sight while it saved",
        }[self.outcome]


class Drained(Data):
    seconds: float
    forced: bool = False
    cut: str | None = None
    """What was still open, or unknown, when a forced drain ended."""


class Stopped(Data):
    """The pods that were ended: a suspended run's, or a replaced cluster's."""

    pods: int = 0
    gpus: int = 0
    grace: float | None = None
    """The time that the pods' own spec gave them to save."""
    saved: list[Saved] = []
    drained: Drained | None = None
    committed_at: datetime | None = None
    freed_at: datetime | None = None


class Started(Data):
    pods: int = 0
    images: dict[str, str] = {}
    drift: list[str] = []
    """How a TrainJob differs from what its runtime now says."""
    running_at: datetime | None = None


class Rolled(Data):
    effect: Literal["new cluster", "in place", "nothing"]
    old_cluster: str
    new_cluster: str | None = None
    switched_at: datetime | None = None
    gate_held: bool | None = None
    """Whether the new cluster got no traffic until it had passed its checks."""


class Result(Data):
    operation: str
    target: str
    namespace: str
    outcome: Literal["done", "unchanged", "waiting", "forced", "failed", "refused", "cancelled"] = "done"
    summary: str = ""
    notes: list[str] = []
    started_at: datetime
    finished_at: datetime | None = None
    stopped: Stopped | None = None
    started: Started | None = None
    rolled: Rolled | None = None

    def story(self) -> str:
        """One sentence on what happened."""
        parts = []
        if rolled := self.rolled:
            parts.append(
                {
                    "new cluster": f"traffic moved from {rolled.old_cluster} to {rolled.new_cluster}",
                    "in place": f"{rolled.old_cluster} was changed in place",
                    "nothing": "the spec was changed, and no pod was",
                }[rolled.effect]
            )
        if stopped := self.stopped:
            parts += [f"job {saved.job}: {saved}" for saved in stopped.saved[:3]]
            if drained := stopped.drained:
                parts.append(f"drain forced, cutting {drained.cut}" if drained.forced else "requests finished")
            parts.append(f"{count(stopped.pods, 'pod')} gone, {count(stopped.gpus, 'GPU')} freed")
        if self.started and self.started.running_at:
            parts.append(f"running on {count(self.started.pods, 'pod')}")
        return "; ".join(parts)


class Member(Data):
    """One object of a fleet."""

    target: str
    namespace: str
    uid: str
    outcome: str = "pending"
    """A result's outcome, or pending, running, skipped or not started."""
    summary: str = ""


class FleetResult(Data):
    operation: str
    members: list[Member] = []
    halted: str | None = None
    """Why some objects were not started."""

    @property
    def failures(self) -> int:
        return sum(member.outcome in ("failed", "refused", "cancelled") for member in self.members)
