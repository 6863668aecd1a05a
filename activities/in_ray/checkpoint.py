"""Gives Ray jobs their notice, and reports what they do with it."""

import gc
import logging
import os
import sys
import time
import types
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import ray
from ray.dashboard.modules.job.common import JOB_ACTOR_NAME_TEMPLATE, SUPERVISOR_ACTOR_RAY_NAMESPACE

Facts = dict[str, Any]

# Getting a handle imports the actor's code, which takes half a second or more. Kept from that, Ray makes a handle that
# works as well, except that it takes only keyword arguments.
UNWANTED = ("ray.dashboard.modules.job.job_supervisor", "ray.train")


def ask(actor: Any, function: Any, **arguments: Any) -> Any:
    """Runs a function inside an actor's process."""
    return ray.get(actor.__ray_call__.remote(fn=function, **arguments), timeout=30)


def find_supervisor(job: str) -> Any:
    """None if it has gone, with its job. If Ray has changed, this fails while the suspend can still be refused."""
    try:
        supervisor = ray.get_actor(JOB_ACTOR_NAME_TEMPLATE.format(job_id=job), SUPERVISOR_ACTOR_RAY_NAMESPACE)
    except ValueError:
        return None
    with suppress(ray.exceptions.RayActorError):
        ask(supervisor, lambda actor: actor._stop_event.is_set())
        return supervisor
    return None


def stop_slowly(supervisor: Any, seconds: int) -> None:
    import psutil

    # Ray kills a stopped job after 3 s, unless this is set when the stop arrives.
    os.environ["RAY_JOB_STOP_WAIT_TIME_S"] = str(seconds)
    supervisor.noticed = []
    for child in psutil.Process().children():
        if child.status() != psutil.STATUS_ZOMBIE and "while kill -s 0" not in " ".join(child.cmdline()):
            supervisor.noticed += [child, *child.children(recursive=True)]
    supervisor._stop_event.set()


def has_exited(supervisor: Any) -> bool:
    import psutil

    # In a pod nothing reaps orphans, so Ray itself takes a dead driver for a live one.
    for process in supervisor.noticed:
        try:
            if process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                return False
        except psutil.NoSuchProcess:
            pass
    return True


def asks_for_notice(_worker: Any) -> bool:
    """Whether any code in this worker, other than Ray's own, mentions get_preemption_info."""
    wanted = "get_preemption_info"

    def mentions(code: types.CodeType, scope: Facts) -> bool:
        aliases = (scope.get(name) for name in code.co_names)
        return (
            wanted in code.co_names
            or any(type(f) is types.FunctionType and f.__name__ == wanted for f in aliases)
            or any(mentions(c, scope) for c in code.co_consts if isinstance(c, types.CodeType))
        )

    functions = (f for f in gc.get_objects() if type(f) is types.FunctionType)
    own = (f for f in functions if not (f.__module__ or "").startswith("ray."))
    return gc.get_freeze_count() > 0 or any(mentions(f.__code__, f.__globals__) for f in own)


def reports_begun(_worker: Any) -> int:
    from ray.train.v2._internal.execution.context import get_train_context

    return int(get_train_context().report_call_index)


def describe_run(controller: Any) -> Facts:
    storage, mount = controller._storage_context, None
    if storage.storage_filesystem.type_name == "local":
        path = os.path.realpath(storage.experiment_fs_path)
        with open("/proc/self/mounts") as mounts:
            points = [line.split()[1] for line in mounts]
        mount = max((point for point in points if os.path.commonpath([point, path]) == point), key=len)
    return {"name": storage.experiment_dir_name, "storage": storage.experiment_fs_path, "mount": mount}


def run_actors(controller: Any) -> Any:
    """The run's workers, and the actor that tells them of a preemption."""
    group = controller.get_worker_group()
    watchers = [c._watcher for c in controller._worker_group_callbacks_to_propagate if hasattr(c, "_watcher")]
    return [worker.actor for worker in group.get_workers()] if group else [], next(iter(watchers), None)


def preempt(watcher: Any, deadline_ms: int) -> None:
    # What draining the nodes would cause at the watcher's next poll, up to 5 s later.
    watcher._on_drain_change(dict.fromkeys(watcher._node_to_ranks, deadline_ms))


def progress(controller: Any) -> Facts:
    """A checkpoint is registered only once every rank's upload has finished."""
    manager = controller._checkpoint_manager
    facts = {"reports": manager._current_report_index, "index": -1, "checkpoint": None}
    if latest := manager.latest_checkpoint_result:
        index = manager._checkpoint_to_report_index.get(latest.checkpoint, -1)
        facts.update(index=index, checkpoint=latest.checkpoint.path)
    return facts


def checkpoint_age(controller: Any) -> Any:
    from pyarrow.fs import FileSelector

    if not (latest := controller._checkpoint_manager.latest_checkpoint_result):
        return None
    files = latest.checkpoint.filesystem.get_file_info(FileSelector(latest.checkpoint.path, recursive=True))
    return min((time.time() - file.mtime.timestamp() for file in files if file.mtime), default=None)


def controllers(job_id: str) -> list[Any]:
    """Handles to a job's Ray Train controllers. They have no names, so each is made from its row in the GCS."""
    from ray.core.generated import core_worker_pb2, gcs_pb2

    worker, found = ray._private.worker.global_worker, []
    gcs = ray._raylet.GlobalStateAccessor(ray._private.state.state.gcs_options)
    gcs.connect()
    for data in gcs.get_actor_table(ray.JobID.from_hex(job_id), "ALIVE"):
        row = gcs_pb2.ActorTableData.FromString(data)
        if row.class_name == "TrainController":
            handle = core_worker_pb2.ActorHandle(
                actor_id=row.actor_id,
                owner_id=row.parent_id,
                owner_address=row.owner_address,
                creation_job_id=row.job_id,
                actor_creation_task_function_descriptor=row.function_descriptor,
                actor_cursor=ray.ObjectRef.nil().binary(),
                max_pending_calls=-1,
            )
            found.append(
                worker.core_worker.deserialize_and_register_actor_handle(handle.SerializeToString(), None, True)
            )
    return found


class Run:
    """A Ray Train run. It ignores the driver's signal, and keeps training after it has saved."""

    def __init__(self, controller: Any) -> None:
        self.controller = controller
        self.facts = ask(controller, describe_run)
        self.listens, self.begun = False, 0
        self.last: Facts = {}

    def notify(self, seconds: int) -> None:
        workers, watcher = ask(self.controller, run_actors)
        self.begun = ask(workers[0], reports_begun) if workers else 0
        if watcher:
            # Past our own deadline, or the controller would restart the workers while they save.
            ask(watcher, preempt, deadline_ms=int((time.time() + seconds) * 1000))
            self.listens = ask(workers[0], asks_for_notice)
        self.last = self.latest()

    def latest(self) -> Facts:
        age = ask(self.controller, checkpoint_age)
        return {"checkpoint": ask(self.controller, progress)["checkpoint"], "checkpoint_age": age}

    def state(self) -> Facts:
        try:
            now = ask(self.controller, progress)
        except ray.exceptions.RayActorError:  # this run has ended, and the job's others may still be saving
            return {"outcome": "exited"}
        if self.listens and now["index"] >= self.begun:
            return {"outcome": "stored", "checkpoint": now["checkpoint"]}
        if not self.listens and now["reports"] >= self.begun:  # any upload that was under way has finished
            return {"outcome": "no answer", **self.latest()}
        return dict(self.last)


class Job:
    def __init__(self, name: str, job_id: Any, supervisor: Any) -> None:
        self.name, self.supervisor = name, supervisor
        self.runs = [Run(controller) for controller in controllers(job_id)] if job_id else []

    def notify(self, seconds: int) -> None:
        for run in self.runs:
            run.notify(seconds)
        if not self.runs:
            ask(self.supervisor, stop_slowly, seconds=seconds)

    def state(self) -> Facts:
        """Has an "outcome" once there is nothing more to wait for."""
        try:
            if not self.runs:
                return {"outcome": "exited"} if ask(self.supervisor, has_exited) else {}
            order = [None, "no answer", "exited", "stored"]
            return min((run.state() for run in self.runs), key=lambda state: order.index(state.get("outcome")))
        except ray.exceptions.GetTimeoutError:  # busy, which is not done
            return {}
        except ray.exceptions.RayActorError:  # a supervisor ends with its job, and a controller with its run
            return {"outcome": "exited"}


class Checkpoint:
    def __init__(self, jobs: Facts, seconds: int) -> None:
        self.seconds, self.jobs = seconds, []
        self.states: dict[str, Facts] = {}
        sys.modules.update(dict.fromkeys(UNWANTED))  # type: ignore[arg-type]
        logging.getLogger("ray._private.function_manager").disabled = True  # it would complain of each such handle
        for name, job_id in jobs.items():
            if supervisor := find_supervisor(name):
                self.jobs.append(Job(name, job_id, supervisor))
            else:
                self.states[name] = {"outcome": "exited", "seconds": 0}

    def survey(self) -> Facts:
        return {"runs": [run.facts for job in self.jobs for run in job.runs]}

    def act(self) -> Iterator[Facts]:
        began, waiting, reported = time.monotonic(), list(self.jobs), None
        for job in self.jobs:
            with suppress(ray.exceptions.RayActorError):  # it has just ended, as its next state will say
                job.notify(self.seconds)
        while True:
            for job in list(waiting):
                state = self.states[job.name] = job.state()
                if "outcome" in state:
                    state["seconds"] = time.monotonic() - began
                    waiting.remove(job)
            if reported != self.states:
                reported = dict(self.states)
                yield {"jobs": self.states}
            if not waiting:
                return
            time.sleep(0.02)

    def undo(self) -> None:
        """A notice cannot be taken back."""
