"""Follows a Ray Train V2 run through its workers, and pauses it at its next checkpoint.

Its controller registers a checkpoint up to 2 s after the workers report it. Paused, they lose nothing meanwhile.
"""

from __future__ import annotations

import json
import os
import sys
import threading
import time
from typing import Any

import psutil
import ray

from .actors import Facts, handle_to, run_in, run_in_each
from .storage import describe_storage

PAUSE_LAPSES = 5.0
"""A worker carries on by itself when the agent has not renewed its pause for this long."""
LONGEST_PAUSE = 300.0
"""Before the commit point. Other ranks may be waiting in a collective, which NCCL ends after ten minutes."""
LISTEN_SECONDS, LISTEN_SECONDS_IF_LIKELY = 2.0, 30.0
"""How long a run gets to ask for a preemption notice, before we take it that it never does."""


class Hooks:
    """Lives in a worker, around `ray.train.report` and `ray.train.get_preemption_info`."""

    def __init__(self, context: Any) -> None:
        self.context, self.began = context, psutil.Process().create_time()
        self.asked = self.in_report = False
        self.pause_until = 0.0
        self.paused_thread: int | None = None
        self._wrap_report()
        if hasattr(context, "preemption_context"):
            self._wrap_preemption_info()

    def _wrap_report(self) -> None:
        queue = self.context.get_result_queue()
        report, put = self.context.report, queue.put

        def report_then_pause(metrics: Any, checkpoint: Any = None, *more: Any, **options: Any) -> None:
            self.in_report = True
            try:
                report(metrics, checkpoint, *more, **options)
            finally:
                self.in_report = False
            if checkpoint:
                self._pause()

        def put_then_pause(result: Any) -> None:
            """For a report that had begun before the hooks were in place."""
            put(result)
            if result.checkpoint and not (self.in_report or threading.current_thread().name.startswith("ThreadPool")):
                self._pause()

        self.context.report, queue.put = report_then_pause, put_then_pause

    def _wrap_preemption_info(self) -> None:
        from ray.train.v2._internal.execution.train_fn_utils import get_train_fn_utils

        functions = get_train_fn_utils()
        get_preemption_info = functions.get_preemption_info

        def note_then_get() -> Any:
            self.asked = True
            return get_preemption_info()

        functions.get_preemption_info = note_then_get

    def _pause(self) -> None:
        while time.monotonic() < self.pause_until:
            self.paused_thread = threading.get_ident()
            time.sleep(0.02)
        self.paused_thread = None

    def _uploading(self) -> bool:
        """Whether any thread is inside Ray's code for reporting a checkpoint."""
        source = type(self.context).report.__code__.co_filename
        frame: Any
        for thread, frame in sys._current_frames().items():
            while frame and thread != self.paused_thread:
                if frame.f_code.co_filename == source and frame.f_locals.get("checkpoint"):
                    return True
                frame = frame.f_back
        pool = getattr(self.context, "checkpoint_upload_threadpool", None)
        return bool(pool and pool._work_queue.qsize())

    def state(self, pause_for: float) -> Facts:
        self.pause_until, context = time.monotonic() + pause_for, self.context
        return {
            "paused": self.paused_thread is not None,
            "uploading": self._uploading(),
            "checkpoint": context.checkpoint and os.path.basename(context.checkpoint.path.rstrip("/")),
            "asked": self.asked,
            "can_ask": hasattr(context, "preemption_context"),
            # Asking is a collective call, as reporting is.
            "likely_to_ask": getattr(context, "collective_seq", 0) > getattr(context, "report_call_index", 0),
        }


def install_hooks(worker: Any) -> Facts | None:
    """Says which run the worker belongs to. None if it has not joined one yet."""
    from ray.train.v2._internal.execution.context import get_train_context

    try:
        context = get_train_context()
    except RuntimeError:
        return None
    if not hasattr(worker, "changeover") or worker.changeover.context is not context:
        worker.changeover = Hooks(context)
    storage = describe_storage(context.storage_context)
    return {"storage": storage, "rank": context.get_world_rank(), "began": worker.changeover.began}


def worker_state(worker: Any, pause_for: float) -> Facts:
    return dict(worker.changeover.state(pause_for))


def registered_checkpoints(worker: Any) -> dict[str, float]:
    """The last few checkpoints that a restore can find, by name, each with the time of its last file."""
    from pyarrow.fs import FileSelector

    storage = worker.changeover.context.storage_context
    try:
        with storage.storage_filesystem.open_input_stream(storage.checkpoint_manager_snapshot_path) as file:
            snapshot = json.loads(file.read())
    except (FileNotFoundError, ValueError):  # there is none yet, or the controller is writing it
        return {}
    times = {}
    for result in filter(None, [*snapshot["checkpoint_results"][-5:], snapshot["latest_checkpoint_result"]]):
        name = result["checkpoint_dir_name"]
        folder = FileSelector(f"{storage.experiment_fs_path}/{name}", allow_not_found=True, recursive=True)
        files = storage.storage_filesystem.get_file_info(folder)
        times[name] = max((file.mtime.timestamp() for file in files if file.mtime), default=0)
    return times


def give_preemption_notice(worker: Any, deadline_ms: int) -> None:
    """What draining the worker's node would cause, up to 5 s later."""
    from ray.train import PreemptionInfo

    ranks = {ray.get_runtime_context().get_node_id(): [worker.changeover.context.get_world_rank()]}
    worker.mark_preempt(PreemptionInfo(deadline_ms=deadline_ms, preempted_node_to_ranks=ranks))


def is_starting(controller_row: Any) -> bool:
    """For a controller that has no workers. It outlives its run, and the script may have gone on to other work."""
    ended = handle_to(controller_row).__ray_call__.remote(fn=lambda controller: controller.get_state().is_terminal())
    try:
        return not ray.get(ended, timeout=1)
    except ray.exceptions.GetTimeoutError:  # an older Ray's answers nothing while it runs
        return True


class Run:
    """Lives in the agent. `workers` are in the order of their ranks."""

    def __init__(self, workers: list[Any], storage: Facts, began: float) -> None:
        self.workers, self.storage, self.began = workers, storage, began
        self.watched_since = time.time()
        self.paused_since: float | None = None
        self.registered: dict[str, float] = {}
        self.can_ask = False

    def look(self, pause: bool, committed: bool) -> Facts:
        if not committed and self.paused_since and time.time() - self.paused_since > LONGEST_PAUSE:
            pause = False
        states = run_in_each(self.workers, worker_state, pause_for=PAUSE_LAPSES if pause else 0)
        paused = [state for state in states if state["paused"]]
        if paused and not self.paused_since:
            self.paused_since = time.time()
        reported = next((state["checkpoint"] for state in paused or states if state["checkpoint"]), None)
        if reported and reported not in self.registered:
            self.registered = run_in(self.workers[0], registered_checkpoints) or self.registered
        saving = any(state["uploading"] for state in states) or reported not in (None, *self.registered)
        latest = max(self.registered, key=self.registered.__getitem__, default=None)
        times = sorted(self.registered.values())
        self.can_ask, listens = states[0]["can_ask"], any(state["asked"] for state in states)
        listen_for = LISTEN_SECONDS_IF_LIKELY if states[0]["likely_to_ask"] else LISTEN_SECONDS
        return {
            "checkpoint": latest and f"{self.storage['path']}/{latest}",
            "age": max(0, time.time() - times[-1]) if times else None,
            "times": [at for at in times if at > self.began],
            "loss": 0 if paused and not saving else max(0.1, time.time() - max([self.began, *times[-1:]])),
            "saving": saving,
            "listens": listens,
            "undecided": self.can_ask and not listens and time.time() - self.watched_since < listen_for,
        }

    def give_notice(self, seconds: float) -> None:
        if self.can_ask:
            # Past our own deadline, or the controller would restart the workers while they save.
            run_in_each(self.workers, give_preemption_notice, deadline_ms=int((time.time() + seconds + 600) * 1000))

    def pause_for(self, seconds: float) -> None:
        run_in_each(self.workers, worker_state, pause_for=seconds)
