"""A job's own processes: what they are, the signal, and how they end.

A `Driver` lives in the job's supervisor, which is their parent and is on their node. So it also outlives the agent,
and an agent that is started again never sends a second signal.
"""

from __future__ import annotations

import gc
import os
import re
import signal
import subprocess
import time
from typing import Any

from psutil import Process

from .actors import Facts
from .processes import (
    LAUNCHER,
    blocks,
    catches,
    exit_status,
    find_trainers,
    find_wrappers,
    freeze,
    has_ended,
    is_exiting,
    job_processes,
    program,
    send,
    send_to_main_threads,
    serves_a_port,
    where,
    writes_a_checkpoint,
)
from .tune import Experiment, find_experiment

BETWEEN_FILES = 0.3
"""A checkpoint can be many files, so a save counts as over only when none has been open for this long."""
LAUNCHER_POLL = 0.1
TUNE_WROTE_ITS_STATE = "Wrote the latest version of all result files and experiment state"
TUNE_FAILED = re.compile(r"Experiment state snapshotting failed|Saving experiment state to storage at .* failed")


class Log:
    """The job's log, and the times at which a given text appeared in it."""

    def __init__(self, path: str, text: str | None, earlier: list[float]) -> None:
        self.path, self.text, self.times = path, (text or "").encode(), list(earlier)
        self.offset = os.path.getsize(path)
        last_line = self.since(self.offset - 4000).rstrip().rpartition("\n")[2]
        if text and text in last_line and not last_line.startswith("Running entrypoint"):
            self.times.append(os.path.getmtime(path))

    def since(self, offset: int, most: int = 8000) -> str:
        with open(self.path, "rb") as file:
            file.seek(max(0, offset, os.path.getsize(self.path) - most))
            return file.read().decode(errors="replace")

    def follow(self) -> None:
        if not self.text:
            return
        with open(self.path, "rb") as file:
            file.seek(max(0, self.offset - len(self.text) + 1))  # the text may have been half written last time
            if self.text in file.read():
                self.times.append(time.time())
            self.offset = file.tell()


class Driver:
    def __init__(self, supervisor: Any, signal_name: str, log_text: str | None, logged_at: list[float]) -> None:
        self.supervisor, self.signal = supervisor, signal.Signals[signal_name]
        self.popen = next(
            o for o in gc.get_objects() if type(o) is subprocess.Popen and o.args == supervisor._entrypoint
        )
        self.began = Process().create_time()
        self.log = Log(supervisor._log_client.get_log_file_path(supervisor._job_id), log_text, logged_at)
        self.trainers: list[Process] = []
        self.wrappers: list[Process] = []
        self.experiment: Experiment | None = None
        self.facts: Facts = {}
        self.found_at = self.launcher_ran_at = 0.0
        self.writing_at = time.time()
        self.signalled_at: float | None = None
        self.offset_at_signal = 0
        self.saw_save = False
        self.statuses: dict[int, int | None] = {}
        self.end: Facts | None = None

    def look(self, is_train: bool) -> Facts:
        if self.signalled_at is None:
            if time.time() - self.found_at > 1:
                self._find_processes()
            self.facts |= self._progress(is_train)
        return self.facts | {"signalled": self.signalled_at is not None}

    def _find_processes(self) -> None:
        tree = job_processes(self.popen.pid)
        self.experiment = self._find_experiment(tree)
        number = signal.SIGUSR1 if self.experiment else self.signal
        self.trainers = [self.experiment.driver] if self.experiment else find_trainers(tree, number)
        self.wrappers, self.found_at = find_wrappers(tree, self.trainers), time.time()
        self.facts |= {
            "kind": "tune" if self.experiment else "script",
            "signal": number.name,
            "trainers": len(self.trainers),
            "launcher": next(map(program, where(lambda p: LAUNCHER.fullmatch(program(p)), self.wrappers)), None),
            "handled": bool(where(lambda process: catches(process, number), self.trainers)),
            "blocked": bool(where(lambda process: blocks(process, number), self.trainers)),
        }

    def _find_experiment(self, tree: list[Process]) -> Experiment | None:
        for process in where(lambda p: catches(p, signal.SIGUSR1), find_trainers(tree, signal.SIGUSR1)):
            if folder := find_experiment(process):
                known = self.experiment and self.experiment.folder == folder
                return self.experiment if known else Experiment(process, folder)
        return None

    def _progress(self, is_train: bool) -> Facts:
        self.log.follow()
        times = self.log.times
        logged = {
            "periodic": bool(self.log.text),
            "age": time.time() - times[-1] if times else None,
            "times": times[-20:],
            "loss": time.time() - max([self.began, *times[-1:]]),
            "saving": self._is_saving(),
        }
        return self.experiment.look(is_train) if self.experiment else logged

    def _is_saving(self) -> bool:
        if where(writes_a_checkpoint, self.trainers):
            self.writing_at = time.time()
        logged_since = bool(self.log.times) and self.log.times[-1] >= self.writing_at
        return time.time() - self.writing_at < BETWEEN_FILES and not logged_since

    def freeze_wrappers(self) -> None:
        """Keeps a wrapper's next command from running, and leaves each trainer's exit status for us to read."""
        self.popen.poll = lambda: None  # type: ignore[method-assign]
        freeze(self.wrappers)

    def send_signal(self, even_while_saving: bool) -> None:
        """Does nothing if a save has just begun. The trainers stand still meanwhile, so none can begin unseen."""
        self._find_processes()
        self.freeze_wrappers()
        freeze(self.trainers)
        if even_while_saving or not where(writes_a_checkpoint, self.trainers):
            self.signalled_at, self.offset_at_signal = time.time(), os.path.getsize(self.log.path)
            if not self.supervisor._stop_event.is_set():  # or else Ray has signalled them
                send_to_main_threads(signal.Signals[self.facts["signal"]], self.trainers)
        send(signal.SIGCONT, self.trainers)

    def ending(self, is_train: bool) -> Facts | None:
        """How the job ended after its signal, once it has."""
        self.end = self.end or (self._tune_ending(is_train) if self.experiment else None) or self._script_ending()
        return self.end

    def _tune_ending(self, is_train: bool) -> Facts | None:
        assert self.experiment and self.signalled_at
        output = self.log.since(self.offset_at_signal, most=1 << 20)
        if failure := TUNE_FAILED.search(output):
            return {"statuses": [1], "output": output[failure.start() :][:8000]}
        exited = has_ended(self.experiment.driver) and exit_status(self.experiment.driver) == 0
        if TUNE_WROTE_ITS_STATE not in output and not exited:
            return None
        send(signal.SIGKILL, self.trainers)  # or the script would carry on from `fit()`, as if the sweep were done
        return {"outcome": "stored", **self.experiment.restorable(is_train, self.signalled_at)}

    def _script_ending(self) -> Facts | None:
        assert self.signalled_at
        self.log.follow()
        writing = bool(where(writes_a_checkpoint, self.trainers))
        self.saw_save |= writing
        for trainer in self.trainers:
            if trainer.pid not in self.statuses and has_ended(trainer):
                self.statuses[trainer.pid] = exit_status(trainer)
        logged = bool(self.log.times) and self.log.times[-1] > self.signalled_at
        if logged and not writing:  # some handlers save, and then carry on
            freeze(self.trainers)
            if not where(writes_a_checkpoint, self.trainers):
                return {"outcome": "stored", "age": 0, "loss": 0}
            send(signal.SIGCONT, self.trainers)
        if len(self.statuses) < len(self.trainers):
            self._let_launchers_serve()
            return None
        output = self.log.since(self.offset_at_signal)
        return {"statuses": list(self.statuses.values()), "output": output, "saw_save": self.saw_save}

    def _let_launchers_serve(self) -> None:
        """torchrun hosts the store through which ranks find each other, and a save may need it. So it runs in bursts.

        It looks at its ranks as it wakes, and not again within the burst. It must not find one that failed, or it
        would kill those that still save; nor one whose status we have yet to read.
        """
        if time.time() - self.launcher_ran_at < LAUNCHER_POLL or any(self.statuses.values()):
            return
        launchers = where(serves_a_port, self.wrappers)
        if not where(is_exiting, (trainer for trainer in self.trainers if trainer.pid not in self.statuses)):
            send(signal.SIGCONT, launchers)
            time.sleep(LAUNCHER_POLL / 4 if launchers else 0)
            freeze(launchers)
        self.launcher_ran_at = time.time()


def install(supervisor: Any, operation: str, **settings: Any) -> None:
    if getattr(supervisor, "changeover_operation", None) != operation:
        supervisor.changeover, supervisor.changeover_operation = Driver(supervisor, **settings), operation


def call(supervisor: Any, method: str, **arguments: Any) -> Any:
    return getattr(supervisor.changeover, method)(**arguments)
