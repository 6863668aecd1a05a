"""Tells how a job answered its signal, from its exit status and its last words, and whether that lost work."""

import re
from typing import Literal, NamedTuple

from changeover.api.requests import SIGNALS
from changeover.api.results import Saved
from changeover.objects import Obj
from changeover.records import Saving

LATE = 5.0
"""A stop this long after a checkpoint still counts as just after it. It leaves room for a slow commit."""

Outcome = Literal["exited", "stored", "no answer", "crashed", "unhandled", "cut", "unknown"]
_WORST_FIRST = ("crashed", "cut", "unhandled", "unknown", "no answer", "stored", "exited")
_ERROR = re.compile(r"^(?:\[\w+\]: ?)?((?![\w.]*SignalException)[\w.]*(?:Error|Exception)\b.*)", re.MULTILINE)
_TORCHRUN_SIGNALS = re.compile(r"(?:Sending process \d+ closing signal|Closing process \d+ via signal).*\n")
_TORCHRUN_KILLS = "forcefully exiting via"
_TORCHRUN_LINE = re.compile(r"\[?[IWE]\d{4} [\d:.]+ ")
_LIGHTNING_STOPS, _LIGHTNING_SAVED = "] Received SIGTERM: ", "saved checkpoint to"
_RAY_HANDLES, _SIGABRT = "*** SIGTERM received at time=", 6
_KILLED, _TERMINATED = 128 + 9, 128 + 15


class Ending(NamedTuple):
    outcome: Outcome
    detail: str | None = None


SILENT = Ending("unknown", "its launcher hides how the trainer ended, and the trainer logged nothing after the signal")
UNSEEN = Ending("unknown")


def badness(outcome: str) -> int:
    return -_WORST_FIRST.index(outcome)


def of_ray_job(job: str, state: Obj, saving: Saving) -> Saved:
    """From the agent's last report on the job, which has either an outcome or its trainers' exit statuses."""
    if "outcome" in state:
        outcome, detail = state["outcome"], state.get("detail")
    else:
        signal = SIGNALS[state["signal"].removeprefix("SIG")]
        outcome, detail = of_trainers(state["statuses"], signal, state["output"], state.get("saw_save", False))
    saved = Saved(job=job, outcome=outcome, seconds=state.get("seconds", 0), detail=detail)
    if outcome != "exited":
        saved.checkpoint, saved.checkpoint_age, saved.loss = map(state.get, ("checkpoint", "age", "loss"))
    return judge(saved, saving)


def unseen(job: str, why: str, saving: Saving) -> Saved:
    return judge(Saved(job=job, outcome="unknown", seconds=0, detail=why), saving)


def of_trainers(statuses: list[int | None], signal: int, output: str, saw_save: bool) -> Ending:
    """For a Ray job. A status is as subprocess gives it, and `output` is what was logged after the signal."""

    def of_one(status: int | None) -> Ending:
        if status is None:
            return Ending("unknown", "its exit status could not be read")
        if status == -signal and saw_save:  # the handler saved, and then let the signal take its course
            return Ending("exited")
        if status in (-signal, signal):  # the second is the handler that ray.init() sets, which only exits
            return Ending("unhandled")
        if status == -_SIGABRT and _RAY_HANDLES in output:  # that handler aborts a process that is slow to exit
            return Ending("unhandled")
        if status in (0, 128 + signal):
            return _clean_exit(output, saw_save)
        return _crash(output, f"exit status {status}" if status > 0 else f"killed by signal {-status}")

    return max(map(of_one, statuses), key=lambda ending: badness(ending.outcome), default=UNSEEN)


def of_container(status: int, reason: str, output: str) -> Ending:
    """For a container whose first process is the trainer."""
    if reason == "OOMKilled":
        return Ending("crashed", "it ran out of memory")
    if status == 0:
        return _clean_exit(output, saw_save=False)
    return {_KILLED: Ending("cut"), _TERMINATED: Ending("unhandled")}.get(status) or _crash(
        output, f"exit status {status}"
    )


def ran_under_launcher(launcher: str | None, status: int, output: str) -> bool:
    """The command may not show it, as when a script starts torchrun."""
    return bool((launcher and status) or _TORCHRUN_SIGNALS.search(output))


def of_launcher(status: int, output: str, out_of_time: bool) -> Ending:
    """For a container under torchrun, which exits with 1 however its ranks end. Only the log can tell."""
    if out_of_time or status == _KILLED or _TORCHRUN_KILLS in output:
        return Ending("cut")
    *before, after = _TORCHRUN_SIGNALS.split(output)
    if not before:
        return SILENT
    if errors := _ERROR.findall(after):
        return Ending("crashed", errors[-1])
    ranks_said = after.partition("Traceback (most recent call last)")[0].splitlines()
    spoke = any(line.strip() and not _TORCHRUN_LINE.match(line) for line in ranks_said)
    return _clean_exit(after, saw_save=False) if spoke else SILENT


def _clean_exit(output: str, saw_save: bool) -> Ending:
    if _LIGHTNING_STOPS in output and not (saw_save or _LIGHTNING_SAVED in output):
        return Ending("unknown", "Lightning stopped, and saves then only with ModelCheckpoint(save_on_exception=True)")
    return Ending("exited")


def _crash(output: str, how: str) -> Ending:
    errors = _ERROR.findall(output)
    return Ending("crashed", errors[-1] if errors else how)


def judge(saved: Saved, saving: Saving) -> Saved:
    """Sets `forced`, unless the job saved, or what it can have lost was accepted."""
    if saved.outcome == "exited" or (saved.outcome == "stored" and not saved.loss) or saving.max_loss == "any":
        return saved
    accepted = saving.max_loss + (0 if saved.checkpoint_age is None else LATE)
    return saved.model_copy(update={"forced": saved.loss is None or saved.loss > accepted})
