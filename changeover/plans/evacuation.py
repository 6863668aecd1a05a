"""Plans how work leaves some nodes. It counts free GPUs, and leaves the choice of a node to the scheduler."""

from collections import Counter, defaultdict
from typing import NamedTuple

from changeover.api.errors import Refused
from changeover.api.requests import AnyRequest, Evacuate, Restart, StopOptions, StopRequest, Suspend
from changeover.api.results import Data, Member
from changeover.kinds import Snapshot, kind_of, pods, ray
from changeover.objects import Obj, deleting, dig, label, name, namespace, ref, uid
from changeover.plans import suspend
from changeover.words import count

TEARDOWN_SECONDS = 10.0
"""Of a deadline, what is kept for the pods to go."""


class Room:
    """The free GPUs of the nodes that are to stay."""

    def __init__(self, staying: list[Obj], all_pods: list[Obj]) -> None:
        self._nodes = [node for node in staying if not dig(node, "spec", "unschedulable")]
        self._used: dict[str, Counter[str]] = defaultdict(Counter)
        for pod in (pod for pod in all_pods if not pods.ended(pod)):
            self._used[pods.node(pod)] += pods.accelerators(pod["spec"])

    def take(self, wanted: list[Obj], freed: list[Obj]) -> bool:
        """Sets room aside for pods like these, once the `freed` ones have gone. It takes nothing if any has none."""
        used = defaultdict(Counter, {node: Counter(held) for node, held in self._used.items()})
        for pod in freed:
            used[pods.node(pod)] -= pods.accelerators(pod["spec"])
        for pod in sorted(wanted, key=lambda pod: -pods.gpus(pod["spec"])):
            needs = pods.accelerators(pod["spec"])
            if not (node := next((n for n in self._nodes if _fits(n, used[name(n)], needs) and _admits(n, pod)), None)):
                return False
            used[name(node)] += needs
        self._used = used
        return True


def _fits(node: Obj, used: Counter[str], needs: Counter[str]) -> bool:
    return all(used[key] + n <= int(dig(node, "status", "allocatable", key, default=0)) for key, n in needs.items())


def _admits(node: Obj, pod: Obj) -> bool:
    matches = all(label(node, key) == value for key, value in pod["spec"].get("nodeSelector", {}).items())
    taints = (taint for taint in dig(node, "spec", "taints", default=[]) if taint["effect"] != "PreferNoSchedule")
    return matches and all(_tolerates(pod, taint) for taint in taints)


def _tolerates(pod: Obj, taint: Obj) -> bool:
    return any(
        each.get("key", "") in ("", taint["key"])
        and each.get("effect", "") in ("", taint["effect"])
        and (each.get("operator") == "Exists" or each.get("value", "") == taint.get("value", ""))
        for each in pod["spec"].get("tolerations", [])
    )


class Departure(Data):
    """How one workload leaves."""

    member: Member
    request: AnyRequest | None = None
    """None if it stays."""
    longest_wait: float | None = None
    """For its checkpoint or its requests. None where only the pods' own grace counts."""

    def within(self, seconds: float) -> StopRequest:
        """The request, with its waits shortened to end in this time. There can be two, one after the other."""
        assert isinstance(self.request, StopRequest)
        half = max(1.0, (seconds - TEARDOWN_SECONDS) / 2)
        shortened: Obj = {"unattended": True}
        if self.longest_wait is not None and self.request.checkpoint:
            shortened["checkpoint_timeout"] = min(self.longest_wait, half)
        if self.request.target.startswith("rayservice/") and isinstance(self.request, Restart):
            ready = max(half, seconds - TEARDOWN_SECONDS - shortened.get("checkpoint_timeout", 0))
            shortened |= {"ready_timeout": ready, "capacity_wait": min(self.request.capacity_wait, half / 2)}
        return self.request.model_copy(update=shortened)


def pods_on(s: Snapshot, nodes: set[str]) -> list[Obj]:
    return [pod for pod in s.pods if pods.node(pod) in nodes and not pods.ended(pod) and not deleting(pod)]


class _Move(NamedTuple):
    summary: str
    options: Obj = {}


def _move_job(live: list[Obj], room: Room) -> _Move | None:
    return _Move(f"save, and restart {count(len(live), 'pod')} elsewhere") if room.take(live, freed=live) else None


def _move_service(live: list[Obj], there: list[Obj], room: Room) -> _Move | None:
    """Its new pods need room while the old ones still serve."""
    if not any(map(ray.is_head, there)):
        summary = f"replace {count(len(there), 'worker')}, and leave the rest alone"
        return _Move(summary) if room.take(there, freed=[]) else None
    if room.take(live, freed=[]):
        return _Move("roll out to a new cluster, since its head must move")
    spare = next((pod for pod in live if not ray.is_head(pod) and pod not in there), None)
    if spare and room.take([*there, spare], freed=[]):
        return _Move("roll out in steps on one spare worker, since its head must move", {"max_surge": 1})
    return None


def plan_departure(s: Snapshot, nodes: set[str], room: Room, options: Evacuate) -> Departure:
    there = pods_on(s, nodes)
    member = Member(target=ref(s.target), namespace=namespace(s.target), uid=uid(s.target))
    fields = member.model_dump(include={"target", "namespace", "uid"})
    fields |= options.model_dump(include={*StopOptions.model_fields, "by"}, exclude_defaults=True)
    departure = Departure(member=member, longest_wait=_longest_wait(s, options))
    live = [pod for pod in s.pods if not pods.ended(pod)]
    if move := _move_service(live, there, room) if s.target["kind"] == "RayService" else _move_job(live, room):
        leaving = {"nodes": sorted(set(map(pods.node, there))), "revive": False}
        departure.request, member.summary = Restart.parse(fields | leaving | move.options), move.summary
        return departure
    no_room = f"no other node has room for {count(len(there), 'pod')} with {count(pods.gpus_held(there), 'GPU')}"
    if options.suspend_if_no_room:
        departure.request = Suspend.parse(fields | {"reason": "its node was evacuated"})
        member.summary = f"{no_room}; suspend it"
    else:
        member.outcome, member.summary = "no room", f"{no_room}; it is left running"
    return departure


def _longest_wait(s: Snapshot, given: StopOptions) -> float | None:
    try:
        options = suspend.with_annotations(s.target, given)
    except Refused:  # which the move itself will report
        return None
    return suspend.timeout(options) if kind_of(s.target["kind"]).runs_ray or options.checkpoint_log else None
