"""The next move of a rollout in steps: which workers to add, which replicas to ask for, and which workers can go.

Capacity moves from a source cluster to a target. Going back is the same with the two swapped.
"""

import math
from collections import Counter
from collections.abc import Container, Iterable
from dataclasses import dataclass, field

from changeover.records import Limits, Size

WORKERS = ""
"""Beside the deployments, the key under which the workers themselves are counted."""
_ROUNDING = 1e-9

Shares = dict[str, float]
"""By deployment, a part of its full size."""


@dataclass
class Worker:
    name: str
    group: str
    replicas: Counter[str]
    """Those that serve."""
    is_running: bool = True


@dataclass
class Cluster:
    full: Size
    asked: dict[str, int]
    """The workers that each group is to have for now."""
    workers: list[Worker] = field(default_factory=list)
    on_head: Counter[str] = field(default_factory=Counter)
    is_divisible: bool = True
    """False if a replica spans pods, so that one worker cannot leave without harming another."""

    def holdings(self, without: Iterable[Worker] = ()) -> Counter[str]:
        total, leaving = Counter(self.on_head), {worker.name for worker in without}
        for worker in (worker for worker in self.workers if worker.name not in leaving):
            total.update(_held_by(worker))
        return total

    def can_serve(self, holdings: Counter[str]) -> bool:
        """Any proxy takes any route, so one deployment with no replica is enough to rule a cluster out."""
        return all(holdings[deployment] > 0 for deployment in self.full.replicas)

    def shares(self, holdings: Counter[str], keys: Iterable[str]) -> Shares:
        """A deployment that this version lacks counts as much as the weakest one that it has."""
        if not self.can_serve(holdings):
            return dict.fromkeys(keys, 0)
        own = {deployment: holdings[deployment] / size for deployment, size in self.full.replicas.items()}
        workers = holdings[WORKERS] / max(1, sum(self.full.workers.values()))
        weakest = min(own.values(), default=workers)
        return {key: workers if key == WORKERS else own.get(key, weakest) for key in keys}

    def lacking(self) -> Counter[str]:
        """By group, the workers that do not run yet."""
        return Counter(self.full.workers) - Counter(worker.group for worker in self.workers if worker.is_running)


def _held_by(worker: Worker) -> Counter[str]:
    return worker.replicas + Counter({WORKERS: int(worker.is_running)})


def densest(cluster: Cluster) -> dict[str, int]:
    """For each deployment, the most replicas that one worker has."""
    return {key: max((worker.replicas[key] for worker in cluster.workers), default=0) for key in cluster.full.replicas}


def floors(old: Size, most_on_a_worker: dict[str, int], unavailable: int) -> Shares:
    """The least that both clusters together must keep: all that was serving, less what these workers could hold."""
    least = {key: 1 - unavailable * most_on_a_worker.get(key, 0) / size for key, size in old.replicas.items()}
    workers = 1 - unavailable / max(1, sum(old.workers.values()))
    return dict.fromkeys([*least, WORKERS], 0) if workers <= 0 else least | {WORKERS: workers}


def capacity(source: Cluster, target: Cluster, keys: Iterable[str]) -> Shares:
    ours, theirs = (cluster.shares(cluster.holdings(), keys) for cluster in (source, target))
    return {key: ours[key] + theirs[key] for key in keys}


def workers_to_ask(source: Cluster, target: Cluster, limits: Limits, *, across_groups: bool = False) -> dict[str, int]:
    """The target's groups grow in proportion. Room that one group has left goes to another only if `across_groups`."""
    asked, full = dict(target.asked), target.full.workers

    def has_room(group: str) -> bool:
        return across_groups or source.asked.get(group, 0) + asked[group] < limits.most.get(group, full[group])

    for _ in range(limits.most_in_all - sum(source.asked.values()) - sum(asked.values())):
        if short := [group for group in full if asked[group] < full[group] and has_room(group)]:
            asked[min(short, key=lambda group: asked[group] / full[group])] += 1
    return asked


def replicas_to_ask(target: Cluster, placed: Counter[str], asked: dict[str, int]) -> dict[str, int]:
    """Asked for all at once, Ray would fill the first workers with one deployment. So they grow in proportion.

    None is ever lowered, since Ray might then stop a replica that is loading its model.
    """
    full = target.full.replicas
    if len(full) == 1 or target.asked == target.full.workers:
        return full
    wanted = dict.fromkeys(full, 1)
    if target.can_serve(placed):
        part = min((target.asked[group] / size for group, size in target.full.workers.items() if size), default=1)
        least = min((placed[key] / size for key, size in full.items()), default=1)
        wanted = {
            key: max(math.floor(size * part), placed[key] + (placed[key] / size == least)) for key, size in full.items()
        }
    return {key: min(size, max(wanted[key], asked.get(key, 0))) for key, size in full.items()}


def workers_to_remove(
    source: Cluster, target: Cluster, least: Shares, without_traffic: Container[str] = ()
) -> list[Worker]:
    """As many as the target lacks, so long as `least` is kept. All of them, if the rest could not serve.

    The workers that `without_traffic` names have started since traffic was last routed, and go first.
    """
    lacking, theirs = target.lacking(), target.shares(target.holdings(), least)

    def is_enough(holdings: Counter[str]) -> bool:
        ours = source.shares(holdings, least)
        return all(ours[key] + theirs[key] + _ROUNDING >= floor for key, floor in least.items())

    chosen: list[Worker] = []
    holdings = source.holdings()
    in_order = sorted(
        source.workers,
        key=lambda w: (w.name not in without_traffic, not lacking[w.group], w.is_running, w.replicas.total(), w.name),
    )
    for worker in in_order if source.is_divisible else []:
        if len(chosen) < lacking.total() and source.can_serve(rest := holdings - _held_by(worker)) and is_enough(rest):
            chosen.append(worker)
            holdings = rest
    return in_order if len(chosen) < lacking.total() and is_enough(source.on_head) else chosen
