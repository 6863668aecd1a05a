"""The agent's task in a suspend. It says what each job would lose; told to go, it stops each where it loses least."""

from __future__ import annotations

import json
import math
import time
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from ray.exceptions import GetTimeoutError, RayActorError

from .actors import ActorTable, Facts, find_supervisor, handle_to, run_in, run_in_each, skip_actor_imports
from .driver import call, install
from .train import Run, install_hooks, is_starting

JUST_AFTER = 1.0
"""A checkpoint that is no older than this is a moment to stop at."""
TRAIN_V1_WORKERS = "ray.train._internal.worker_group"
TRAIN_V2_CONTROLLER = "ray.train.v2._internal.execution.controller.controller"
TRAIN_V2_WORKERS = "ray.train.v2._internal.execution.worker_group.worker"


class Job:
    def __init__(self, supervisor: Any, job_id: str | None, table: ActorTable, task: Checkpoint) -> None:
        self.supervisor, self.job_id, self.table, self.task = supervisor, job_id, table, task
        self.is_train_v1 = self.is_train_v2 = False
        self.runs: list[Run] = []
        self.worker_ids: set[bytes] = set()
        self.listed_at = 0.0
        self.ready: set[object] = set()
        """The runs, or the job itself, that have reached a moment at which they could be stopped."""
        self.at_notice: dict[Run, Facts] = {}
        self.ended: dict[Run, Facts] = {}

    def driver(self, method: str, **arguments: Any) -> Any:
        return run_in(self.supervisor, call, method=method, **arguments)

    def _find_runs(self) -> None:
        if not self.job_id or time.time() - self.listed_at < 1:
            return
        self.listed_at = time.time()
        self.is_train_v1 = bool(self.table.alive(self.job_id, TRAIN_V1_WORKERS))
        rows = [row for row in self.table.alive(self.job_id, TRAIN_V2_WORKERS) if row.class_name == "RayTrainWorker"]
        self.is_train_v2 = bool(rows) or any(map(is_starting, self.table.alive(self.job_id, TRAIN_V2_CONTROLLER)))
        if {row.actor_id for row in rows} == self.worker_ids:
            return
        workers = list(map(handle_to, rows))
        joined = [(i, place) for i, place in enumerate(run_in_each(workers, install_hooks)) if place]
        self.worker_ids = {rows[i].actor_id for i, _ in joined}
        runs: dict[str, Run] = {}
        for i, place in sorted(joined, key=lambda pair: pair[1]["rank"]):
            run = runs.setdefault(place["storage"]["path"], Run([], place["storage"], place["began"]))
            run.workers.append(workers[i])
        self.runs = list(runs.values())

    def survey(self) -> Facts:
        self._find_runs()
        facts: Facts = self.driver("look", is_train=self.is_train_v1)
        if facts["kind"] == "tune" and not facts["storage"]:  # its driver was just writing the file that says
            return {}
        if self.is_train_v2:
            return self._survey_runs(facts)
        if not facts["periodic"] or facts["loss"] <= self.task.max_loss + JUST_AFTER * (facts["age"] is not None):
            self.ready.add(self)
        return facts | {"ready": self in self.ready} | ({"kind": "train"} if self.is_train_v1 else {})

    def _survey_runs(self, driver: Facts) -> Facts:
        """Describes the run that is furthest from a moment to stop at."""
        looks = {run: run.look(pause=self.task.pauses, committed=False) for run in self.runs}
        logged = driver["kind"] == "script" and driver["age"] is not None and driver["age"] <= JUST_AFTER
        self.ready |= {
            r for r, look in looks.items() if logged or look["listens"] or look["loss"] <= self.task.max_loss
        }
        waiting = [look for run, look in looks.items() if run not in self.ready]
        worst = max(waiting or looks.values(), key=lambda look: look["loss"], default={"loss": 0})
        storage = [run.storage for run in self.runs] + driver.get("storage", [])
        signal = driver["signal"] if driver["kind"] == "tune" else None
        return worst | {"kind": "train", "signal": signal, "storage": storage, "periodic": True, "ready": not waiting}

    def stop(self) -> Facts:
        """Takes the next step towards the job's end. The answer has "ended" once there is nothing more to wait for."""
        facts: Facts = self.driver("look", is_train=self.is_train_v1)
        if not self.is_train_v2:
            return facts | self._signal(facts, due=not facts["periodic"] or self.task.may_stop(facts, share=0.5))
        runs = self._stop_runs(facts) | {"storage": [run.storage for run in self.runs]}
        if "ended" not in runs or facts["kind"] != "tune":
            return runs
        sweep = self._signal(facts, due=True)
        return runs if sweep.get("outcome") == "stored" else facts | sweep

    def _signal(self, facts: Facts, due: bool) -> Facts:
        if not facts["signalled"]:
            # A file that is always open, or a sweep that is always saving, must not use up the time to save.
            overdue = self.task.used > 0.6 or (facts["kind"] == "tune" and self.task.elapsed > 5)
            if due and (overdue or not facts["saving"]):
                self.driver("send_signal", even_while_saving=overdue)
            return {}
        ending = self.driver("ending", is_train=self.is_train_v1)
        return ending | {"ended": True} if ending else {}

    def _stop_runs(self, driver: Facts) -> Facts:
        """Gives each run its notice, and leaves it paused at a checkpoint. Describes the one that lost most."""
        if not self.at_notice:
            self.driver("freeze_wrappers")
        logged = driver["kind"] == "script" and driver["periodic"] and self.task.may_stop(driver, share=0.95)
        waiting = []
        for run in (run for run in self.runs if run not in self.ended):
            look = run.look(pause=True, committed=True)
            if run not in self.at_notice:
                self.at_notice[run] = look
                run.give_notice(self.task.seconds)
            expects_notice = look["listens"] or (look["undecided"] and self.task.max_loss > 0)
            if look["loss"] and (look["saving"] or expects_notice or not (logged or self.task.may_stop(look, 0.95))):
                waiting.append(look)
                continue
            run.pause_for(math.inf)
            answered = look["listens"] and look["checkpoint"] != self.at_notice[run]["checkpoint"]
            by_log = {key: driver[key] for key in ("age", "loss")} if logged and driver["loss"] < look["loss"] else {}
            self.ended[run] = look | by_log | {"outcome": "stored" if answered else "no answer", "ended": True}
        nothing_runs = {"outcome": "no answer", "loss": 0, "ended": True}
        return max(waiting or self.ended.values(), key=lambda look: look["loss"], default=nothing_runs)


class Checkpoint:
    """`jobs` maps each submission to its job id. `max_loss` is None if any loss is accepted."""

    def __init__(self, jobs: Facts, max_loss: float | None, late: float, lifetime: float, pauses: bool, **driver: Any):
        self.max_loss = math.inf if max_loss is None else max_loss
        self.late, self.pauses, self.expires = late, pauses, time.time() + lifetime
        self.told_at, self.seconds, self.waits = 0.0, 0.0, False
        self.jobs: dict[str, Job] = {}
        self.states: dict[str, Facts] = {name: {"outcome": "exited", "ended": True, "ready": True} for name in jobs}
        skip_actor_imports()
        table = ActorTable()
        for name, job_id in jobs.items():
            if supervisor := find_supervisor(name):
                with suppress(RayActorError):  # the job has just ended
                    run_in(supervisor, install, **driver)
                    self.jobs[name], self.states[name] = Job(supervisor, job_id, table, self), {}

    @property
    def elapsed(self) -> float:
        return time.time() - self.told_at

    @property
    def used(self) -> float:
        """The share of the time to save that has gone."""
        return self.elapsed / self.seconds if self.seconds else 1

    def may_stop(self, facts: Facts, share: float) -> bool:
        """True if little enough would be lost, or once this share of the time has gone in waiting for that."""
        within = facts["loss"] <= self.max_loss + self.late * (facts["age"] is not None)
        return within or not self.waits or self.used > share

    def survey(self) -> Facts:
        if time.time() > self.expires:
            raise SystemExit("nobody told the agent to go")  # a worker that still needs it starts it again
        for name, job in list(self.jobs.items()):
            try:
                self.states[name] = {k: round(v, 1) if type(v) is float else v for k, v in job.survey().items()}
            except GetTimeoutError:
                pass
            except RayActorError:
                job.listed_at = 0
                if not find_supervisor(name):
                    del self.jobs[name]
                    self.states[name] = {"outcome": "exited", "ended": True, "ready": True}
        time.sleep(0.03)
        return {"work": dict(self.states)} if all(self.states.values()) else {}

    def act(self, go: bytes) -> Iterator[Facts]:
        if not all(self.states.values()):  # an agent that was started again finds the order waiting
            self.survey()
        order = json.loads(go)
        self.told_at, self.seconds, self.waits = time.time(), order["seconds"], order["waits"]
        reported_at = 0.0
        while self.jobs:
            for name, job in list(self.jobs.items()):
                self.states[name] = state = self._stop(name, job)
                if state.get("ended"):
                    state["seconds"], reported_at = self.elapsed, 0
                    del self.jobs[name]
            if self.jobs and time.time() - reported_at > 1:
                reported_at = time.time()
                yield {"stopping": self.states}
            time.sleep(0.02 if self.jobs else 0)
        yield {"stopping": self.states}

    def _stop(self, name: str, job: Job) -> Facts:
        try:
            return job.stop()
        except GetTimeoutError:  # busy, which is not done
            return self.states[name]
        except RayActorError:
            finished_first = not (self.states[name].get("signalled") or find_supervisor(name))
            return self.states[name] | {"outcome": "exited" if finished_first else "unknown", "ended": True}

    def undo(self) -> None:
        """Before the order to go, lets paused runs carry on. A signal cannot be taken back."""
        for run in (run for job in self.jobs.values() for run in job.runs if not self.told_at):
            with suppress(RayActorError, GetTimeoutError):
                run.pause_for(0)
