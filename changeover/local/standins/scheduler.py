"""The scheduler. It counts only those extended resources that some node lists, and knows selectors and taints."""

from collections import Counter

from changeover.kube.client import Call
from changeover.local.standins.fields import pod_ended
from changeover.local.standins.world import World
from changeover.objects import Obj, deleting, dig, label, name, query, uid

DEFAULT_NODE = "node"
_RETRY_SECONDS = 0.2


def extended_resources(pod: Obj) -> Counter[str]:
    limits = (dig(container, "resources", "limits", default={}) for container in pod["spec"]["containers"])
    return sum((Counter({key: int(n) for key, n in each.items() if "/" in key}) for each in limits), Counter())


class Scheduler:
    def __init__(self) -> None:
        self._bound: dict[str, str] = {}
        """Each pod's node by its UID, since the cache is a moment late."""

    async def reconcile(self, world: World, pod: Obj) -> float | None:
        if pod["spec"].get("nodeName") or deleting(pod) or pod["spec"].get("schedulingGates"):
            return None
        if not (node := self._bound.get(uid(pod)) or self._choose(world, pod)):
            message = "0 nodes are available: Insufficient gpu."
            pending = {"type": "PodScheduled", "status": "False", "reason": "Unschedulable", "message": message}
            if not dig(pod, "status", "conditions"):
                await world.put(pod, "status", conditions=[pending])
            return _RETRY_SECONDS
        self._bound[uid(pod)] = node
        binding = {"metadata": {"name": name(pod)}, "target": {"name": node}}
        await world.kube.write(Call("POST", await world.kube.path(query(pod)) + "/binding", binding))
        return None

    def _choose(self, world: World, pod: Obj) -> str | None:
        nodes = sorted(world.nodes.values(), key=lambda node: (name(node) != DEFAULT_NODE, name(node)))
        listed = {resource for node in nodes for resource in dig(node, "status", "allocatable", default={})}
        needs = Counter({key: n for key, n in extended_resources(pod).items() if key in listed})
        return next((name(node) for node in nodes if _admits(node, pod) and self._has_room(world, node, needs)), None)

    def _has_room(self, world: World, node: Obj, needs: Counter[str]) -> bool:
        if not needs:
            return True
        here = (obj for obj in world.objects.values() if self._bound.get(uid(obj)) == name(node))
        used = sum((extended_resources(pod) for pod in here if not pod_ended(pod)), Counter[str]())
        return all(used[key] + n <= int(dig(node, "status", "allocatable", key, default=0)) for key, n in needs.items())


def _admits(node: Obj, pod: Obj) -> bool:
    tolerated = {toleration.get("key") for toleration in pod["spec"].get("tolerations", [])}
    taints = {taint["key"] for taint in dig(node, "spec", "taints", default=[])}
    matches = all(label(node, key) == value for key, value in pod["spec"].get("nodeSelector", {}).items())
    return matches and taints <= tolerated and not dig(node, "spec", "unschedulable")
