"""The kubelet. A Ray pod uses its whole grace, and only its first delete sets that."""

import asyncio
import itertools
import time
from collections import deque
from datetime import datetime, timedelta

from aiohttp import web

from changeover.kube.client import Kube
from changeover.local.standins.fields import NODE_TYPE, pod_ended
from changeover.local.standins.world import World, conditions, stamp
from changeover.objects import Obj, Query, age, deleting, dig, label, now, query, uid

KUBELET_PORT = 10250
_DOCUMENTATION_NETWORKS = ("192.0.2", "198.51.100", "203.0.113")


async def register(kube: Kube, node: str) -> None:
    status = {
        "addresses": [{"type": "InternalIP", "address": "192.0.2.1"}],
        "daemonEndpoints": {"kubeletEndpoint": {"Port": KUBELET_PORT}},
    }
    metadata = {"name": node, "labels": {"kubernetes.io/hostname": node, "kubernetes.io/os": "linux"}}
    made = await kube.create({"kind": "Node", "metadata": metadata, "status": status})
    await kube.send_patch(made, {"spec": {"taints": None}})  # a new node is tainted as not ready


def variable(pod: Obj, key: str, default: str = "") -> str:
    env = pod["spec"]["containers"][0].get("env", [])
    return next((e.get("value", "") for e in env if e["name"] == key), default)


class Kubelet:
    def __init__(self) -> None:
        self._addresses = deque(
            f"{net}.{host}" for net, host in itertools.product(_DOCUMENTATION_NETWORKS, range(1, 255))
        )
        self._holders: dict[str, Query] = {}
        """The pod that was last given each address."""
        self._exits: dict[str, float] = {}
        self._starts: dict[str, datetime] = {}
        self._ends: dict[str, tuple[datetime, bool]] = {}
        """When each pod ended, and whether it was by itself."""

    async def reconcile(self, world: World, pod: Obj) -> float | None:
        if not pod["spec"].get("nodeName"):
            return None
        if deleting(pod):
            return await self._stop(world, pod)
        if pod["status"]["phase"] == "Pending":
            await self._start(world, pod)
        elif (limit := pod["spec"].get("activeDeadlineSeconds")) and not pod_ended(pod):
            if (left := limit - age(pod["status"]["startTime"], now())) > 0:
                return float(left)
            await self._end(world, pod)
        return None

    def _take_address(self, world: World, pod: Obj) -> str:
        """The next that no pod has. Pods share one only if there are more of them than addresses."""
        for _ in range(len(self._addresses)):
            self._addresses.rotate(-1)
            if self._holders.get(self._addresses[0]) not in world.objects:
                break
        self._holders[self._addresses[0]] = query(pod)
        return self._addresses[0]

    async def _start(self, world: World, pod: Obj) -> None:
        def status(container: Obj, state: Obj) -> Obj:
            image = {"image": container["image"], "imageID": f"sha256:{container['image']}"}
            return {"name": container["name"], "ready": True, "restartCount": 0, "state": state, **image}

        address = self._take_address(world, pod)
        self._starts[uid(pod)] = now()
        await world.put(
            pod,
            "status",
            phase="Running",
            podIP=address,
            podIPs=[{"ip": address}],
            startTime=stamp(),
            conditions=conditions(PodScheduled=True, Ready=True),
            containerStatuses=[status(c, {"running": {}}) for c in pod["spec"]["containers"]],
        )

    async def _stop(self, world: World, pod: Obj) -> float | None:
        grace = dig(pod, "metadata", "deletionGracePeriodSeconds", default=0)
        takes = grace if label(pod, NODE_TYPE) else min(grace, float(variable(pod, "SAVE_SECONDS", "0")))
        left = self._exits.setdefault(uid(pod), time.monotonic() + takes) - time.monotonic()
        if left > 0 and not pod_ended(pod):
            return left
        if grace:
            await self._end(world, pod, by_itself=takes < grace)
            await world.kube.delete(query(pod), uid(pod), gracePeriodSeconds=0)
        return None

    async def _end(self, world: World, pod: Obj, by_itself: bool = False) -> None:
        ended, by_itself = self._ends.setdefault(uid(pod), (now(), by_itself))
        code = int(variable(pod, "EXIT_STATUS", "0")) if by_itself else 137
        state = {"terminated": {"exitCode": code, "finishedAt": ended.strftime("%Y-%m-%dT%H:%M:%SZ")}}
        statuses = [s | {"ready": False, "state": state} for s in dig(pod, "status", "containerStatuses", default=[])]
        state_of_pod = conditions(PodScheduled=True, Ready=False)
        await world.put(pod, "status", phase="Failed", conditions=state_of_pod, containerStatuses=statuses)

    def _lines(self, pod: Obj) -> list[tuple[datetime, str]]:
        """What the samples' command has logged so far."""
        began, period = self._starts.get(uid(pod), now()), timedelta(seconds=int(variable(pod, "SAVE_EVERY", "0")))
        ended, by_itself = self._ends.get(uid(pod), (now(), False))
        saves = [
            (began + period * (n + 1), "checkpoint saved") for n in range((ended - began) // period if period else 0)
        ]
        return [(began, "training"), *saves, *[(ended, variable(pod, "LAST_WORDS", "stopping"))] * by_itself]

    async def logs(self, world: World, request: web.BaseRequest) -> web.StreamResponse:
        if not (pod := world.objects.get(Query("Pod", *request.path.split("/")[2:4]))):
            return web.Response(status=404)
        since = now() - timedelta(seconds=int(request.query.get("sinceSeconds", 10**6)))
        response, sent = (
            web.StreamResponse(),
            max(0, len(self._lines(pod)) - int(request.query.get("tailLines", 10**6))),
        )
        await response.prepare(request)
        while True:
            last = uid(pod) in self._ends or "follow" not in request.query or not request.transport
            lines = self._lines(pod)
            await response.write(
                "".join(f"{at.isoformat()} {text}\n" for at, text in lines[sent:] if at >= since).encode()
            )
            if last:
                return response
            sent = len(lines)
            await asyncio.sleep(0.1)
