"""The registry of kinds: one pure adapter for each, with objects in, and states and patches out.

Requests, fleets, the guard, API paths, permissions and the chart's rules all derive from it. See docs/adding-a-kind.md.
"""

from changeover.kinds.base import Kind, Snapshot, State
from changeover.kinds.job import Job
from changeover.kinds.jobset import JobSet
from changeover.kinds.raycluster import RayCluster
from changeover.kinds.rayjob import RayJob
from changeover.kinds.rayservice import RayService
from changeover.kinds.trainjob import TrainJob
from changeover.objects import OTHER_RESOURCES, Obj, controller

__all__ = ["DEFAULT_KINDS", "KINDS", "RESOURCES", "Kind", "Snapshot", "State", "is_suspended", "kind_of", "owner"]

KINDS: dict[str, Kind] = {
    kind.name.lower(): kind for kind in (RayJob(), RayCluster(), RayService(), TrainJob(), JobSet(), Job())
}
DEFAULT_KINDS = [key for key, kind in KINDS.items() if not kind.only_when_named]
RESOURCES = OTHER_RESOURCES | {kind.name: (kind.api_version, kind.plural) for kind in KINDS.values()}
"""For every kind that we read or write, its API version and its plural."""


def kind_of(target: str) -> Kind:
    """The adapter for "rayjob/train", or for "RayJob"."""
    return KINDS[target.partition("/")[0].lower()]


def is_suspended(obj: Obj) -> bool:
    return kind_of(obj["kind"]).is_suspended(obj)


def owner(target: Obj) -> str | None:
    """The object to act on instead, if the target is only a part of it."""
    found = controller(target)
    is_part = found.get("kind", "").lower() in KINDS or (found and kind_of(target["kind"]).obeys_any_controller)
    return f"{found['kind'].lower()}/{found['name']}" if is_part else None
