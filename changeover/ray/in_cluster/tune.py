"""Follows a Ray Tune experiment, from the files that its driver keeps. Ray Train V1 is an experiment of one trial.

Its actors cannot be asked: each is inside one call until its next result.
"""

from __future__ import annotations

import json
import os
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

import ray
from psutil import Process

from .actors import Facts
from .processes import open_files
from .storage import describe_storage

STATE_FILES = "experiment_state-*.json"
REGISTER_SECONDS = 0.4
"""The driver logs a result first, and registers its checkpoint a moment later."""


def _trials(folder: Path) -> list[tuple[Facts, Facts]]:
    """Each trial's settings and progress, as the driver last wrote them. ValueError while it is writing."""
    state = json.loads(max(folder.glob(STATE_FILES)).read_text())
    return [(json.loads(trial), json.loads(progress)) for trial, progress in state["trial_data"]]


def _unpickle(field: Facts) -> Any:
    return ray.cloudpickle.loads(bytes.fromhex(field["value"]))


def _result_files(driver: Process) -> list[Path]:
    """The driver keeps one open for each running trial."""
    paths = map(Path, open_files(driver).values())
    return [path for path in paths if path.name == "result.json" and "driver_artifacts" in path.parts]


def find_experiment(driver: Process) -> Path | None:
    """The folder of the experiment that this process is running."""
    for path in _result_files(driver):
        return next(parent for parent in path.parents if parent.name == "driver_artifacts")
    # No trial is running yet.
    session = Path(ray._private.worker._global_node.get_session_dir_path())
    for state in sorted(session.glob(f"artifacts/*/*/driver_artifacts/{STATE_FILES}"), reverse=True):
        with suppress(ValueError):
            recent = state.stat().st_mtime > driver.create_time()
            if recent and any(trial["status"] not in ("TERMINATED", "ERROR") for trial, _ in _trials(state.parent)):
                return state.parent
    return None


class Trial:
    """A running trial, followed through its result.json."""

    def __init__(self, path: Path, began: float) -> None:
        self.path, self.began = path, began
        self.offset = max(0, os.path.getsize(path) - (8 << 20))
        self.checkpoints: list[float] = []
        self.last_result: Facts = {}
        self.reported_since = False
        """Whether it has reported an iteration that its last checkpoint does not hold."""
        self.read(live=False)

    def read(self, live: bool = True) -> None:
        with self.path.open("rb") as file:
            file.seek(self.offset)
            for line in (line for line in file if line.endswith(b"\n")):
                self.offset += len(line)
                with suppress(ValueError):  # the first line may have been cut
                    self.last_result = json.loads(line)
                    self.reported_since = not self.last_result.get("checkpoint_dir_name")
                    if not self.reported_since:
                        self.checkpoints.append(time.time() if live else self.last_result["timestamp"])

    @property
    def age(self) -> float:
        """Of its last checkpoint, or else of this run."""
        return time.time() - max([self.began, *self.checkpoints[-1:]])


class Experiment:
    def __init__(self, driver: Process, folder: Path) -> None:
        self.driver, self.folder, self.began = driver, folder, driver.create_time()
        self.trials: dict[Path, Trial] = {}
        self.storage: list[Facts] = []

    def look(self, is_train: bool) -> Facts:
        """A sweep loses the iterations that were reported and not saved. A Train run loses every second."""
        self.trials = {path: self.trials.get(path) or Trial(path, self.began) for path in _result_files(self.driver)}
        trials = list(self.trials.values())
        for trial in trials:
            trial.read()
        with suppress(ValueError, IndexError):
            self.storage = self.storage or [describe_storage(_unpickle(_trials(self.folder)[0][0]["storage"]))]
        saved = [trial for trial in trials if trial.checkpoints]
        oldest = max(saved, key=lambda trial: trial.age, default=None)
        return {
            "storage": self.storage,
            "periodic": is_train or bool(saved),
            "age": oldest and time.time() - oldest.checkpoints[-1],
            "times": [at for at in oldest.checkpoints[-20:] if at > self.began] if oldest else [],
            "loss": max((trial.age for trial in trials if is_train or trial.reported_since), default=0),
            "saving": any(trial.age < REGISTER_SECONDS for trial in saved),
        }

    def restorable(self, is_train: bool, stopped_at: float) -> Facts:
        """What a restore will find, from the state that the driver wrote as it stopped."""
        ages, losses, path = [], [0.0], None
        # A result that arrives as the driver stops is of an iteration that was still under way at the signal.
        before_signal = {trial.last_result.get("trial_id"): trial.last_result for trial in self.trials.values()}
        for trial, progress in _trials(self.folder):
            if trial["status"] != "RUNNING":
                continue
            latest = _unpickle(progress["checkpoint_manager"]).latest_checkpoint_result
            saved = latest.metrics if latest else {}
            if latest:
                path = latest.checkpoint.path
                ages.append(max(0, stopped_at - saved["timestamp"]))
            reported = before_signal.get(trial["trial_id"]) or progress["last_result"]
            if is_train or saved.get("training_iteration", 0) < reported.get("training_iteration", 0):
                losses.append(max(0, stopped_at - max(self.began, saved.get("timestamp", 0))))
        where = path if is_train or not self.storage else self.storage[0]["path"]
        return {"checkpoint": where, "age": max(ages, default=None), "loss": max(losses)}
