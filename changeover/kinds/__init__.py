"""One pure adapter per kind: objects in, states and patches out. See docs/adding-a-kind.md."""

from changeover.kinds.base import Kind, Snapshot, State
from changeover.kinds.jobset import JobSet
from changeover.kinds.raycluster import RayCluster
from changeover.kinds.rayjob import RayJob
from changeover.kinds.rayservice import RayService
from changeover.kinds.trainjob import TrainJob

__all__ = ["KINDS", "Kind", "Snapshot", "State", "kind_of"]

KINDS: dict[str, Kind] = {k.name.lower(): k for k in (RayJob(), RayCluster(), RayService(), TrainJob(), JobSet())}


def kind_of(target: str) -> Kind:
    """The adapter for "rayjob/train", or for "RayJob"."""
    return KINDS[target.partition("/")[0].lower()]
