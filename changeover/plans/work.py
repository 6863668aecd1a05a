"""What will happen to a job's work, given what the agent or the job's log shows of it."""

import itertools
import re
import statistics
from pathlib import PurePosixPath
from typing import Literal

from changeover.api.errors import Refused
from changeover.api.results import Data
from changeover.kinds import ray
from changeover.objects import Obj, name
from changeover.records import Saving, Stop
from changeover.words import count, span

_DATED = re.compile(r"_\d{4}-\d\d-\d\d_\d\d-\d\d-\d\d$")


class Storage(Data):
    """Where a Ray Train run or a Tune experiment keeps its checkpoints."""

    name: str
    path: str
    mount: str | None
    """The mount point that holds `path`. None for remote storage."""
    host: str


class Work(Data):
    """One job, as it was last seen. Times are in seconds."""

    kind: Literal["script", "tune", "train"] = "script"
    signal: str | None = None
    launcher: str | None = None
    trainers: int = 1
    handled: bool = True
    blocked: bool = False
    storage: list[Storage] = []
    periodic: bool = False
    """Whether we can see its checkpoints, and so can wait for one."""
    listens: bool = False
    """Whether it has asked Ray Train for a preemption notice."""
    undecided: bool = False
    """Whether it may yet ask."""
    age: float | None = None
    """Of its last checkpoint."""
    times: list[float] = []
    """Of its last few checkpoints, since the epoch."""
    loss: float | None = None
    """The work that stopping it now would lose, unless it saves on its notice."""
    saving: bool = False
    ready: bool = False
    """Whether it can be stopped within the loss that is accepted."""

    @property
    def period(self) -> float | None:
        """The usual time between checkpoints. Those within a second are one checkpoint, told by several ranks."""
        gaps = [later - earlier for earlier, later in itertools.pairwise(sorted(self.times)) if later - earlier > 1]
        return statistics.median(gaps[-5:]) if gaps else None


def last_checkpoint(work: Work) -> str:
    if work.age is None:
        return "no checkpoint has been seen" if work.periodic else "its checkpoints cannot be seen"
    rhythm = f", and one comes every {span(work.period)}" if work.period else ""
    return f"its last checkpoint is {span(work.age)} old{rhythm}"


def describe(work: Work, seconds: float) -> str:
    """What was found, the notice that it will get, how long it has, and its last checkpoint's age."""
    what = {"script": "a script", "tune": "a Ray Tune experiment", "train": "a Ray Train run"}[work.kind]
    what += f" under {work.launcher}" if work.launcher else ""
    to = f" in {count(work.trainers, 'trainer')}" if work.trainers > 1 else ""
    if work.listens:
        notice = f"gets Ray Train's preemption notice, and has {span(seconds)} to save"
    elif work.signal:
        notice = f"gets {work.signal}{to}, and has {span(seconds)} to save"
    else:
        notice = "does not ask for a preemption notice, and gets no signal"
    return f"{what}; {notice}; {last_checkpoint(work)}"


def warnings(work: Work, saving: Saving) -> list[str]:
    """What would lose its work, each with the setting that mends it."""
    found = []
    if work.signal and work.blocked:
        mend = "set RAY_JOB_STOP_SIGNAL=SIGINT in its runtime environment" if work.signal == "SIGINT" else "unblock it"
        found.append(f"it blocks {work.signal}, so the notice would never arrive; {mend}")
    elif work.signal and not work.handled and not saving.log:
        found.append(
            f"it has no handler for {work.signal}, so it will lose the work since its last save; add one, or name the "
            "signal that it saves on (--checkpoint-signal) or the log line that follows a save (--checkpoint-log)"
        )
    if work.kind != "script" and saving.signal not in ("SIGTERM", work.signal):
        found.append(f"Ray Train and Tune have notices of their own, so it does not get {saving.signal}")
    if work.kind == "tune" and work.loss and not work.periodic:
        found.append("its running trials have reported no checkpoint, so they will start again; report one in each")
    for storage in (storage for storage in work.storage if _DATED.search(storage.name)):
        found.append(f"{storage.name} is named by the time, so the next run may not find it; set RunConfig(name=...)")
    return found


def why_unresumable(work: Work, cluster_pods: list[Obj]) -> str | None:
    """Why the next run would start from nothing."""
    for storage in work.storage:
        if storage.name.startswith("ray_train_run-"):
            return "it has no RunConfig(name=...), so the next run would not find its checkpoint"
        hosts = [pod for pod in cluster_pods if name(pod).startswith(storage.host)] or cluster_pods
        if storage.mount and any(PurePosixPath(storage.mount) in _goes_with(pod) for pod in hosts):
            return (
                f"it stores under {storage.path}, which goes with the pod; "
                "set RunConfig(storage_path=...) to a volume or a bucket"
            )
    return None


def _goes_with(pod: Obj) -> set[PurePosixPath]:
    scratch = {v["name"] for v in pod["spec"].get("volumes", []) if "emptyDir" in v or "ephemeral" in v}
    mounts = [m["mountPath"] for m in ray.container(pod).get("volumeMounts", []) if m["name"] in scratch]
    return set(map(PurePosixPath, ["/", "/dev/shm", *mounts]))


def cannot_come_in(work: Work, seconds: float) -> bool:
    """Whether its rhythm shows that no checkpoint will come in this time."""
    if work.ready or work.undecided or work.saving or work.age is None or work.period is None:
        return False
    return work.period - work.age > seconds


def refusal(job: str, work: Work, allowed: float) -> Refused:
    """For a job whose next checkpoint has not come, or cannot, in the time that is allowed."""
    lost = f"{span(work.loss)} of work" if work.loss is not None else "the work since its last save"
    return Refused(
        f"{job} keeps running: no checkpoint comes within {span(allowed)} ({last_checkpoint(work)}), and stopping "
        f"it now would lose {lost}. Wait longer with --checkpoint-timeout, or accept a loss with --max-loss"
    )


def check(job: str, work: Work, stop: Stop, cluster_pods: list[Obj]) -> None:
    """Refuses what can be seen at once to lose a Ray job's work."""
    if why := why_unresumable(work, cluster_pods):
        raise Refused(f"job {job} could not resume: {why}. To suspend it anyway, use --no-checkpoint")
    if cannot_come_in(work, stop.timeout) and not stop.saving.unattended:
        raise refusal(f"job {job}", work, stop.timeout)
