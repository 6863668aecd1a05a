"""Cleanups: what an operation has changed and must put back, or has begun and must finish.

Each is written in the lock before the change that it describes, and is the input of the activity that does it. At the
commit point, those that would undo the operation are replaced by those that finish it.
"""

from datetime import datetime
from typing import Annotated, Literal

from pydantic import Field

from changeover.objects import Obj
from changeover.records import Move, ObjectRef, Removal, Roll, Size, Start, Stepping, Stop, Tagged


class Cleanup(Tagged):
    pass


# Before the commit point


class StandDown(Cleanup):
    """Stop our agent and the checkpoint command, and take our finalizers off."""

    kind: Literal["stand down"] = "stand down"
    stop: Stop


class GoBack(Cleanup):
    """Put a RayService's old spec back, and delete whichever cluster then has no traffic."""

    kind: Literal["go back"] = "go back"
    roll: Roll
    new: ObjectRef | None = None
    gate_opened: bool = False
    traffic_split: bool = False
    """The new cluster has, or may have, a share of the traffic."""
    stepping: Stepping | None = None
    """For a rollout in steps, whose old cluster must first get its workers back."""
    rejected_version: str | None = None
    """If the guard has rejected the new cluster, the fingerprint that the service then had."""
    unforeseen: bool = False
    """KubeRay began a new cluster where the plan expected none."""
    reverted_at: datetime | None = None
    """When we began to put the old spec back. None if the spec is someone else's."""
    leaving: ObjectRef | None = None
    """The cluster that has had traffic, and is losing it."""
    stage: Literal["revert", "move traffic", "drain"] = "revert"
    left_at: datetime | None = None
    """When `leaving` lost its traffic."""


class RemoveSurplus(Cleanup):
    """Bring a serving cluster back to its size: without the workers that were added or, once committed, the old."""

    kind: Literal["remove surplus"] = "remove surplus"
    move: Move
    size: Size
    counts: dict[str, Obj]
    """The fields that set the size of each worker group, as they were."""
    workers: list[str]
    """The UIDs of those that it had."""
    removal: Removal | None = None


# After it


class RequestSuspension(Cleanup):
    kind: Literal["request suspension"] = "request suspension"
    stop: Stop
    then: Start | None = None
    """For a restart, the start that is owed once the pods are gone."""


class SaveWork(Cleanup):
    kind: Literal["save work"] = "save work"
    stop: Stop


class DrainRequests(Cleanup):
    kind: Literal["drain requests"] = "drain requests"
    stop: Stop


class DeletePods(Cleanup):
    kind: Literal["delete pods"] = "delete pods"
    stop: Stop
    target_runs_on: bool = False
    """True for a rollout, which deletes a cluster and suspends nothing."""


class ClearFailure(Cleanup):
    kind: Literal["clear failure"] = "clear failure"
    start: Start


class AwaitLastRun(Cleanup):
    kind: Literal["await last run"] = "await last run"
    start: Start


class AdoptRuntime(Cleanup):
    kind: Literal["adopt runtime"] = "adopt runtime"
    start: Start
    replaced: list[ObjectRef] | None = None
    """What adopting deletes."""


class SetImage(Cleanup):
    kind: Literal["set image"] = "set image"
    start: Start


class Unsuspend(Cleanup):
    kind: Literal["unsuspend"] = "unsuspend"
    start: Start


class ChangeSpec(Cleanup):
    """It is owed only for a change that cannot be taken back."""

    kind: Literal["change spec"] = "change spec"
    roll: Roll


class StopAgent(Cleanup):
    """For the one that counts requests in the cluster that serves on."""

    kind: Literal["stop agent"] = "stop agent"
    cluster: ObjectRef


class KeepOldSpec(Cleanup):
    kind: Literal["keep old spec"] = "keep old spec"


AnyCleanup = Annotated[
    StandDown
    | GoBack
    | RequestSuspension
    | SaveWork
    | DrainRequests
    | DeletePods
    | ClearFailure
    | AwaitLastRun
    | AdoptRuntime
    | SetImage
    | RemoveSurplus
    | Unsuspend
    | ChangeSpec
    | StopAgent
    | KeepOldSpec,
    Field(discriminator="kind"),
]


def to_stop(stop: Stop, then: Start | None) -> list[AnyCleanup]:
    """What is owed from a suspend's commit point."""
    owed: list[AnyCleanup] = [RequestSuspension(stop=stop, then=then)]
    if stop.notice == "jobs":
        owed.append(SaveWork(stop=stop))
    if stop.notice == "requests":
        owed.append(DrainRequests(stop=stop))
    return [*owed, DeletePods(stop=stop), *(to_start(then) if then else [])]


def to_start(start: Start) -> list[AnyCleanup]:
    """What is owed from a resume's commit point."""
    owed: list[AnyCleanup] = [ClearFailure(start=start)] if start.revive else []
    owed.append(AwaitLastRun(start=start))
    if start.image:
        owed.append(SetImage(start=start))
    if start.adopt is not None:
        owed.append(AdoptRuntime(start=start))
    return [*owed, Unsuspend(start=start)]
