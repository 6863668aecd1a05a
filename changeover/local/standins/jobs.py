"""A Ray job that behaves as `workloads/train.py` does, and what our agent would report of it."""

import json
import time
from dataclasses import dataclass, field

from changeover.local.standins.node import variable
from changeover.objects import Obj

_SAVED: dict[tuple[str, str], int] = {}
"""The step that each sample has saved, by namespace and name. It outlives clusters, as a volume would."""
_STEPS_A_SECOND = 5


@dataclass
class Job:
    entrypoint: str
    head: Obj
    key: tuple[str, str]
    began: float = field(default_factory=time.monotonic)
    signalled: float | None = None
    stopped: bool = False

    def __post_init__(self) -> None:
        self.first_step = _SAVED.get(self.key, 0)
        self.on_signal, self.period = (
            variable(self.head, "ON_SIGNAL", "save"),
            int(variable(self.head, "SAVE_EVERY", "0")),
        )
        self.takes = 0 if self.on_signal == "nothing" else float(variable(self.head, "SAVE_SECONDS", "1"))

    @property
    def has_ended(self) -> bool:
        return self.signalled is not None and time.monotonic() >= self.signalled + self.takes

    def regular_saves(self, until: float) -> list[float]:
        saves = int((min(until, self.signalled or until) - self.began) / self.period) if self.period else 0
        return [self.began + self.period * (number + 1) for number in range(saves)]

    def log(self) -> str:
        saves = self.regular_saves(time.monotonic())
        if self.signalled and self.has_ended and self.on_signal == "save":
            saves.append(self.signalled + 1 / _STEPS_A_SECOND)
        steps = [self.first_step + int((at - self.began) * _STEPS_A_SECOND) for at in saves]
        _SAVED[self.key] = max([_SAVED.get(self.key, 0), *steps])
        crash = "OSError: no space left under /state\n" if self.has_ended and self.on_signal == "raise" else ""
        return f"starting at step {self.first_step}\n" + "".join(f"saved step {step}\n" for step in steps) + crash


def report(settings: Obj, jobs: dict[str, Job], began: float, go: tuple[float, bytes] | None) -> Obj:
    """`began` is when the agent started, and `go` is when it was told to go, and what."""
    if not go:
        return {"work": {name: _work(settings, jobs[name], began, time.monotonic()) for name in settings["jobs"]}}
    return {"stopping": {name: _stopping(settings, jobs[name], began, *go) for name in settings["jobs"]}}


def _work(settings: Obj, job: Job, began: float, at: float) -> Obj:
    seen = job.regular_saves(at) if settings["log_text"] and settings["log_text"] in "saved step" else []
    loss, accepted = at - max([job.began, *seen]), settings["max_loss"]
    return {
        "signal": settings["signal_name"],
        "periodic": bool(settings["log_text"]),
        "age": loss if seen else None,
        "times": seen,
        "loss": loss,
        "ready": not settings["log_text"] or accepted is None or loss <= accepted or max([0, *seen]) > began,
    }


def _stopping(settings: Obj, job: Job, began: float, told: float, order: bytes) -> Obj:
    """The signal goes when the agent is told to, or if that is too long after a save, at the next."""
    work, go = _work(settings, job, began, told), json.loads(order)
    accepted = settings["max_loss"]
    slack = 0 if work["age"] is None else settings["late"]
    late = go["waits"] and work["periodic"] and accepted is not None and work["loss"] > accepted + slack
    due = told + min(go["seconds"] / 2, job.period - work["loss"] if job.period else go["seconds"]) if late else told
    if time.monotonic() >= due:
        job.signalled = job.signalled or due + 0.001
    state = _work(settings, job, began, job.signalled or time.monotonic())
    if not job.has_ended:
        return state
    status = {"save": 0, "raise": 1, "nothing": 15}[job.on_signal]
    return state | {"ended": True, "seconds": job.takes, "statuses": [status], "output": job.log().splitlines()[-1]}
