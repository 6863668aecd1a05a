"""The scheduler and the kubelet. A Ray pod uses its whole grace, and only its first delete sets that."""

import itertools
import time
from collections import deque

from changeover.activities.kube import Call
from changeover.kinds import pods
from changeover.local.standins.world import World, conditions, stamp
from changeover.objects import Obj, age, deleting, dig, label, name, query, uid

_DOCUMENTATION_NETWORKS = ("192.0.2", "198.51.100", "203.0.113")


async def register(world: World) -> None:
    await world.kube.write(Call("POST", "/api/v1/nodes", {"metadata": {"name": "node"}}))


def variable(pod: Obj, key: str, default: str = "") -> str:
    env = pod["spec"]["containers"][0].get("env", [])
    return next((e.get("value", "") for e in env if e["name"] == key), default)


class Kubelet:
    def __init__(self) -> None:
        self._free = deque(f"{net}.{host}" for net, host in itertools.product(_DOCUMENTATION_NETWORKS, range(1, 255)))
        self._exits: dict[str, float] = {}

    async def reconcile(self, world: World, pod: Obj) -> float | None:
        if pods.unscheduled(pod):
            if not deleting(pod) and not pod["spec"].get("schedulingGates"):
                binding = {"metadata": {"name": name(pod)}, "target": {"name": "node"}}
                await world.kube.write(Call("POST", await world.kube.path(query(pod)) + "/binding", binding))
            return None
        if deleting(pod):
            return await self._stop(world, pod)
        if pod["status"]["phase"] == "Pending":
            await self._start(world, pod)
        elif (limit := pod["spec"].get("activeDeadlineSeconds")) and not pods.ended(pod):
            if (left := limit - age(pod["status"]["startTime"])) > 0:
                return float(left)
            await self._end(world, pod)
        return None

    async def _start(self, world: World, pod: Obj) -> None:
        def status(container: Obj, state: Obj) -> Obj:
            image = {"image": container["image"], "imageID": f"sha256:{container['image']}"}
            return {"name": container["name"], "ready": True, "restartCount": 0, "state": state, **image}

        self._free.rotate(-1)
        await world.put(
            pod,
            "status",
            phase="Running",
            podIP=self._free[0],
            podIPs=[{"ip": self._free[0]}],
            startTime=stamp(),
            conditions=conditions(PodScheduled=True, Ready=True),
            containerStatuses=[status(c, {"running": {}}) for c in pod["spec"]["containers"]],
        )

    async def _stop(self, world: World, pod: Obj) -> float | None:
        grace = dig(pod, "metadata", "deletionGracePeriodSeconds", default=0)
        takes = grace if label(pod, "ray.io/node-type") else min(grace, float(variable(pod, "SAVE_SECONDS", "0")))
        left = self._exits.setdefault(uid(pod), time.monotonic() + takes) - time.monotonic()
        if left > 0 and not pods.ended(pod):
            return left
        if grace:
            await self._end(world, pod)
            await world.kube.delete(query(pod), uid(pod), gracePeriodSeconds=0)
        return None

    async def _end(self, world: World, pod: Obj) -> None:
        await world.put(pod, "status", phase="Failed", conditions=conditions(PodScheduled=True, Ready=False))
