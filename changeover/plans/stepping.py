"""Plans a rollout in steps: its limits, what rules it out, and a forecast of the steps."""

import copy
import math
from collections import Counter
from itertools import cycle, islice
from typing import NamedTuple

from changeover.api.errors import Refused
from changeover.api.requests import StepOptions
from changeover.kinds import pods, ray
from changeover.objects import Obj
from changeover.plans import moves, serve
from changeover.plans.moves import Cluster, Worker
from changeover.records import Limits, Size
from changeover.words import count, some

MOST_STEPS = 500
"""Each costs about 40 of the 51,200 events that Temporal allows a history."""
GOING_BACK = "going back will need a model load, and with every GPU in use it may run one worker short"


def new_workers(after: Obj, old: Size) -> dict[str, int]:
    """By group. Under Ray's autoscaler the spec gives only a start, so a group gets what the old one is using."""
    config = after["rayClusterConfig"]
    in_use = old.workers if config.get("enableInTreeAutoscaling") else {}
    return {
        name: ray.group_size(group | {"replicas": max(group.get("replicas", 0), in_use.get(name, 0))})
        for name, group in ray.worker_groups(config).items()
    }


def limits_asked_for(options: StepOptions, old: dict[str, int], new: dict[str, int]) -> Limits:
    """As for a Deployment, a percentage of surge is rounded up, and one of unavailability down."""
    surge = math.ceil(_number(options.max_surge, sum(new.values())))
    unavailable = math.floor(_number(options.max_unavailable, sum(old.values())))
    most = Counter(old) | Counter(new)
    most.update(islice(cycle(sorted(+Counter(new), key=lambda group: -new[group])), surge))
    most_in_all = max(sum(old.values()), sum(new.values())) + surge
    return Limits(most=most, most_in_all=most_in_all, unavailable=unavailable if surge else max(1, unavailable))


def _number(text: str | None, whole: int) -> float:
    return whole * int(text[:-1]) / 100 if text and text.endswith("%") else int(text or 0)


def limits_of_room(old: dict[str, int], new: dict[str, int], scheduled: Counter[str]) -> Limits:
    """For going on with the new workers that have found a node."""
    most = Counter(old) + scheduled
    return Limits(most=most, most_in_all=max(most.total(), sum(new.values())))


def why_not(old: Obj, after: Obj, status: Obj) -> str | None:
    """What rules steps out. `old` is the serving RayCluster, and `status` is its Serve's."""
    config, serve_config = after["rayClusterConfig"], serve.config(after)
    for spec in (old["spec"], config):
        if name := next((n for n, group in ray.worker_groups(spec).items() if group.get("numOfHosts", 1) > 1), None):
            return f"group {name} sets numOfHosts, so its pods work only together"
    if not any(map(ray.group_size, ray.worker_groups(old["spec"]).values())):
        return "it has no workers, and a head cannot be replaced in parts"
    if {status.get("proxy_location"), serve_config.get("proxy_location")} & {"HeadOnly", "Disabled"}:
        return "its workers have no proxy, so the traffic could not follow them"
    if {status.get("target_capacity"), serve_config.get("target_capacity")} - {None, 100}:
        return "it sets target_capacity, which would scale the size of each step"
    return None


def head_gpus(config: Obj) -> int:
    return pods.gpus(config["headGroupSpec"]["template"]["spec"])


def gpus(config: Obj, workers: dict[str, int]) -> int:
    """For a cluster with these workers."""
    groups = ray.worker_groups(config)
    return head_gpus(config) + sum(n * pods.gpus(groups[name]["template"]["spec"]) for name, n in workers.items())


class Forecast(NamedTuple):
    steps: list[str]
    most_gpus: int
    least_capacity: float


def forecast(old: Cluster, new: dict[str, int], limits: Limits, configs: tuple[Obj, Obj]) -> Forecast:
    """Supposes that the new workers will host what the old ones do. Raises Refused if it could not finish.

    `configs` are the old cluster's spec and the new one's.
    """
    source, unborn = copy.deepcopy(old), _mirror(old, new)
    replicas = sum((worker.replicas for worker in unborn), old.on_head)
    target = Cluster(Size(workers=new, replicas=replicas), dict.fromkeys(new, 0), on_head=old.on_head)
    least = moves.floors(old.full, moves.densest(old), limits.unavailable)
    steps: list[str] = []
    most_gpus, least_capacity = 0, 1.0
    while len(steps) <= 2 * MOST_STEPS:
        asked = moves.workers_to_ask(source, target, limits)
        leaving = moves.workers_to_remove(source, target, least) if asked == target.asked else []
        if leaving:
            source.workers = [worker for worker in source.workers if worker not in leaving]
            source.asked = dict(Counter(source.asked) - Counter(worker.group for worker in leaving))
            move = f"drain and remove {count(len(leaving), 'old worker')}"
        else:
            asked = asked if asked != target.asked else moves.workers_to_ask(source, target, limits, across_groups=True)
            if not (added := _add_workers(target, asked, unborn)):
                raise Refused(_why_stuck(source, target))
            move = f"add {count(added, 'new worker')}, and judge the new version"
        in_use = gpus(configs[0], source.asked) + gpus(configs[1], target.asked)
        capacity = min(1, *moves.capacity(source, target, old.full.replicas or least).values())
        most_gpus, least_capacity = max(most_gpus, in_use), min(least_capacity, capacity)
        steps.append(f"{move} ({count(in_use, 'GPU')} in use, {capacity:.0%} of the capacity)")
        if target.asked == new:
            return Forecast(steps, max(most_gpus, gpus(configs[0], old.asked)), least_capacity)
    raise Refused(f"it would take more than {MOST_STEPS} steps; give a larger --max-surge or --max-unavailable")


def _mirror(old: Cluster, new: dict[str, int]) -> list[Worker]:
    like = {group: [worker for worker in old.workers if worker.group == group] or old.workers for group in new}
    return [
        Worker(f"{group}-{index}", group, worker.replicas)
        for group, size in new.items()
        for index, worker in enumerate(islice(cycle(like[group]), size))
    ]


def _add_workers(target: Cluster, asked: dict[str, int], unborn: list[Worker]) -> int:
    """Each takes the replicas that the target is shortest of."""
    added, holdings = Counter(asked) - Counter(target.asked), target.holdings()

    def shares_with(worker: Worker) -> list[float]:
        return sorted((holdings[key] + worker.replicas[key]) / size for key, size in target.full.replicas.items())

    for group in added.elements():
        unborn.remove(worker := max((each for each in unborn if each.group == group), key=shares_with))
        target.workers.append(worker)
        holdings.update(worker.replicas)
    target.asked = asked
    return added.total()


def _why_stuck(source: Cluster, target: Cluster) -> str:
    holdings = source.holdings()
    last = sorted({key for worker in source.workers for key, n in worker.replicas.items() if n == holdings[key]})
    if not source.is_divisible:
        why = "its replicas span pods, so the old workers can only leave all at once"
    elif not target.can_serve(target.holdings()):
        why = f"the new cluster could not run every deployment on {count(len(target.workers), 'worker')}"
    elif last:
        why = f"the old cluster could give up no more workers, which hold the last replicas of {some(last)}"
    else:
        why = "no old worker could leave without taking more capacity than the new ones bring"
    return f"{why}; give a larger --max-surge or --max-unavailable, or --max-unavailable 100% with downtime"


def notes(expected: Forecast) -> list[str]:
    found = [
        f"at most {count(expected.most_gpus, 'GPU')} in use, and at least {expected.least_capacity:.0%} of the capacity"
    ]
    if not expected.least_capacity:
        found.append("there will be downtime, from the old workers' drain until the new ones have loaded the model")
    return [*found, GOING_BACK]
