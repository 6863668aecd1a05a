"""What operations return. A result says only what was seen."""

from collections import Counter
from datetime import UTC, datetime
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict

from changeover.words import count, some, span

Verdict = Literal["passed", "not enough traffic to tell", "failed"]


class Data(BaseModel):
    model_config = ConfigDict(defer_build=True)

    def json_value(self) -> dict[str, Any]:
        return self.model_dump(mode="json", exclude_defaults=True)


class Saved(Data):
    """How one job answered its notice. For a TrainJob or JobSet, `job` is the pod that fared worst in its group."""

    job: str
    outcome: Literal["exited", "stored", "no answer", "crashed", "unhandled", "cut", "unknown"]
    seconds: float
    """From the notice to this outcome."""
    checkpoint: str | None = None
    """Where Ray Train's latest checkpoint is, or Tune's experiment."""
    checkpoint_age: float | None = None
    """When the job was stopped, the age of the last checkpoint that we saw."""
    loss: float | None = None
    """The seconds of work that no checkpoint that we saw holds."""
    detail: str | None = None
    """A crash's last error line, or why the outcome is unknown."""
    forced: bool = False
    """Whether work may have been lost beyond what was accepted. This makes the operation's outcome `forced`."""

    def __str__(self) -> str:
        took, age = span(self.seconds), self.checkpoint_age
        last = "" if age is None else f"; its last checkpoint is {span(age)} old"
        at = f" at {self.checkpoint}" if self.checkpoint else ""
        lost = f", losing {span(self.loss)} of work" if self.loss else ""
        if self.outcome == "no answer" and self.loss == 0:
            return f"stopped just after its checkpoint{at}" if self.checkpoint else "stopped before it had trained"
        if self.outcome in ("unhandled", "unknown") and age is not None and not self.forced:
            return f"stopped {span(age)} after its last checkpoint"
        return {
            "exited": f"exited by itself, {took} after the notice",
            "stored": f"checkpoint stored{at}, {took} after the notice{lost}",
            "no answer": f"no answer to the notice{lost}" + (last or "; no checkpoint was found"),
            "crashed": f"crashed {took} after the notice ({self.detail}){last}",
            "unhandled": f"did not handle the signal{last}",
            "cut": f"cut at the deadline: killed after {took}{last}",
            "unknown": f"not known to have saved: {self.detail or 'lost from sight while it saved'}{last}",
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


class Sample(Data):
    """One version's requests in one step."""

    pods: int = 0
    share: float = 0
    """Of new connections, from 0 to 1."""
    requests: int = 0
    errors: int = 0
    p95: float | None = None
    """In seconds, to the first byte of an answer."""


class CanaryStep(Data):
    name: str
    """Such as "at 25%", or "after the switch"."""
    verdict: Verdict
    reason: str
    new: Sample
    old: Sample

    def failure(self) -> str:
        return f"the new version is worse {self.name} ({self.reason})"


class Rolled(Data):
    effect: Literal["new cluster", "in place", "nothing"]
    old_cluster: str
    new_cluster: str | None = None
    switched_at: datetime | None = None
    gate_held: bool | None = None
    """Whether the new cluster got no traffic until it had passed its checks."""
    verdict: Verdict | None = None
    """What the new version's requests showed: the worst of its steps' verdicts."""
    steps: list[CanaryStep] = []
    """The last twenty."""
    removed_workers: int | None = None
    """For a rollout in steps, how many old workers were removed before the switch, to make room."""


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
    old_image: str | None = None
    """What a RayCluster ran before `restart --image`."""
    resumes_at: datetime | None = None
    """When a timer will resume it."""

    def json_value(self) -> dict[str, Any]:
        return self.model_dump(mode="json", exclude_none=True)

    def note(self, *notes: str) -> None:
        self.notes = list(dict.fromkeys([*self.notes, *notes]))

    def finish(self, at: datetime) -> None:
        """Completes the summary. Lost work is in it whatever else has happened."""
        self.resumes_at = self.resumes_at if self.outcome in ("done", "forced", "unchanged") else None
        story = self.story() if self.lost_work or self.resumes_at or not self.summary else ""
        self.finished_at, self.summary = at, "; ".join(filter(None, [story, self.summary]))

    @property
    def lost_work(self) -> bool:
        return bool(self.stopped and any(saved.forced for saved in self.stopped.saved))

    def story(self) -> str:
        """One sentence on what happened."""
        parts = []
        if rolled := self.rolled:
            in_steps = " in steps" if rolled.removed_workers else ""
            parts.append(
                {
                    "new cluster": f"traffic moved from {rolled.old_cluster} to {rolled.new_cluster}{in_steps}",
                    "in place": f"{rolled.old_cluster} was changed in place",
                    "nothing": "the spec was changed, and no pod was",
                }[rolled.effect]
            )
        if rolled and rolled.verdict:
            worst = [step for step in rolled.steps if step.verdict == rolled.verdict][-1]
            parts.append(f"{rolled.verdict} ({worst.reason.replace(';', ',')})")
        if stopped := self.stopped:
            losses_first = sorted(stopped.saved, key=lambda saved: (not saved.forced, saved.outcome == "exited"))
            parts += filter(None, [some(f"job {saved.job}: {saved}" for saved in losses_first)])
            if drained := stopped.drained:
                parts.append(f"drain forced, cutting {drained.cut}" if drained.forced else "requests finished")
            parts.append(f"{count(stopped.pods, 'pod')} gone, {count(stopped.gpus, 'GPU')} freed")
        if self.started and self.started.running_at:
            parts.append(f"running on {count(self.started.pods, 'pod')}")
        if self.old_image:
            parts.append(f"its old image was {self.old_image}")
        if self.resumes_at:
            parts.append(f"it resumes at {self.resumes_at.astimezone(UTC):%Y-%m-%d %H:%M:%S} UTC")
        return "; ".join(parts)


class Status(Data):
    """The answer to an operation's `status` query."""

    operation: str
    target: str
    phase: str
    step: str
    waiting_for: str
    """Why it sleeps on a timer, if it does. A long activity says what it waits for in its heartbeats instead."""
    can_be_undone: bool
    canary: CanaryStep | None = None
    """For a rollout, the two versions' requests so far."""


class Listed(Data):
    """One line of `changeover list`."""

    namespace: str
    target: str
    state: str
    gpus: int
    """Those that its pods hold."""
    operation: str | None = None
    """The one that has its lock."""
    waiting_for: str | None = None
    suspended_by: str | None = None
    """The Kubernetes user who asked."""
    suspended_at: datetime | None = None
    reason: str | None = None
    until: datetime | None = None


class Member(Data):
    """One object of a fleet."""

    target: str
    namespace: str
    uid: str
    outcome: str = "pending"
    """A result's outcome, or pending, running, skipped, not started or no room."""
    summary: str = ""


class FleetResult(Data):
    operation: str
    members: list[Member] = []
    unlisted: dict[str, int] = {}
    """How many more have each outcome. A fleet of over 3,000 lists only the first 500 that need attention."""
    halted: str | None = None
    """Why some objects were not started."""
    nodes: list[str] = []
    """For an evacuation."""
    other_pods: list[str] = []
    """Those on an evacuation's nodes that are not ours to move, as NAMESPACE/NAME. The first thousand."""

    @property
    def failures(self) -> int:
        """The members that count against a canary or a failure budget."""
        return self.count("failed", "refused", "cancelled", "forced")

    def count(self, *outcomes: str) -> int:
        tally = self.tally()
        return sum(tally[outcome] for outcome in outcomes)

    def tally(self) -> Counter[str]:
        """How many objects have each outcome, listed or not."""
        return Counter(member.outcome for member in self.members) + Counter(self.unlisted)
