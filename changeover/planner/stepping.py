"""Reads the serving cluster, to forecast a rollout in steps."""

from collections import Counter

from changeover.api.errors import Refused
from changeover.api.requests import StepOptions
from changeover.kinds import Snapshot, pods, ray, rayservice
from changeover.kube.client import Kube
from changeover.objects import Obj, label, name
from changeover.plans import stepping
from changeover.plans.moves import Cluster
from changeover.plans.placement import Placement
from changeover.plans.stepping import Forecast
from changeover.ray.dashboard import Ray
from changeover.records import Limits
from changeover.words import count


async def is_divisible(cluster: Ray, placement: Placement) -> bool:
    actors, groups = await cluster.listed("actors", "ALIVE"), await cluster.listed("placement_groups", "CREATED")
    return placement.is_divisible(actors, groups)


async def _read(kube: Kube, s: Snapshot, after: Obj) -> tuple[Cluster, tuple[Obj, Obj]]:
    """The serving cluster, and its spec with the new one's. Raises Refused if it cannot be moved in steps."""
    old = next(cluster for cluster in s.parts if name(cluster) == rayservice.active(s.target))
    if not (head := ray.head(s.pods, name(old))) or not pods.ready(head):
        raise Refused("its head is not ready")
    dashboard = await Ray.connect(kube, head)
    placement = Placement(old, s.pods, await dashboard.serve())
    if why := stepping.why_not(old, after, placement.status):
        raise Refused(why)
    cluster = placement.cluster(placement.size())
    cluster.is_divisible = await is_divisible(dashboard, placement)
    return cluster, (old["spec"], after["rayClusterConfig"])


async def can_lose_a_worker(kube: Kube, s: Snapshot) -> bool:
    try:
        return (await _read(kube, s, s.target["spec"]))[0].is_divisible
    except Refused:
        return False


async def as_asked(kube: Kube, s: Snapshot, after: Obj, options: StepOptions) -> tuple[Limits, Forecast]:
    """Raises Refused."""
    try:
        old, configs = await _read(kube, s, after)
        new = stepping.new_workers(after, old.full)
        limits = stepping.limits_asked_for(options, old.asked, new)
        if (gpus := stepping.head_gpus(configs[1])) and options.max_surge in (None, "0", "0%"):
            raise Refused(f"the new head needs {count(gpus, 'GPU')} while the old one runs, and no surge is allowed")
        return limits, stepping.forecast(old, new, limits, configs)
    except Refused as error:
        raise Refused(f"steps cannot help: {error}") from None


async def with_room_found(kube: Kube, s: Snapshot, after: Obj, new_cluster: str) -> Limits | None:
    """For going on with the new workers that have a node. None if all have one. Raises Refused if steps cannot help."""
    cluster = next(part for part in s.parts if name(part) == new_cluster)
    scheduled = Placement(cluster, [pod for pod in s.pods if not pods.unscheduled(pod)], {})
    room = Counter(label(pod, ray.GROUP) for pod in scheduled.workers)
    if not scheduled.head:
        raise Refused("steps cannot help: the new head has no node")
    if not Counter(scheduled.asked) - room:
        return None
    try:
        old, configs = await _read(kube, s, after)
    except Refused as error:
        raise Refused(f"steps cannot help: {error}") from None
    new = stepping.new_workers(after, old.full)
    if not room:
        raise Refused("no worker is spare, so only --max-surge 0 could roll it out, running one worker short")
    there_is = stepping.gpus(configs[0], old.asked) + stepping.gpus(configs[1], room)
    if (needed := stepping.gpus(configs[1], new)) > there_is:
        raise Refused(f"steps cannot help: the new cluster needs {count(needed, 'GPU')}, and there are {there_is}")
    limits = stepping.limits_of_room(old.asked, new, room)
    try:
        stepping.forecast(old, new, limits, configs)
    except Refused as error:
        raise Refused(f"steps cannot help with {count(room.total(), 'spare worker')}: {error}") from None
    return limits
