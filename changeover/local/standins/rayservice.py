"""KubeRay's RayService controller: it promotes on the applications' status alone, and deletes on a timer."""

import hashlib
import json
import time

from changeover.kinds import ray
from changeover.kinds.rayservice import active, pending
from changeover.local.standins.kuberay import make_cluster, new_name, origin
from changeover.local.standins.ray import Network
from changeover.local.standins.world import World, conditions
from changeover.objects import Obj, deleting, dig, flagged, is_true, label, name, namespace, uid
from changeover.plans import serve
from changeover.plans.guard import guarded

_HASH = "ray.io/hash-without-replicas-and-workers-to-delete"


def _hash(service: Obj) -> str:
    groups = ray.groups(service["spec"]["rayClusterConfig"]).values()
    return hashlib.sha1(json.dumps([group["template"] for group in groups], sort_keys=True).encode()).hexdigest()


class RayServices:
    def __init__(self, network: Network) -> None:
        self.network = network

    async def reconcile(self, world: World, service: Obj) -> float | None:
        if deleting(service):
            return None
        labelled = [cluster for cluster in world.owned(service, "RayCluster") if label(cluster, ray.ORIGIN)]
        for cluster in (c for c in labelled if name(c) not in (active(service), pending(service))):
            delay = service["spec"].get("rayClusterDeletionDelaySeconds", 60)
            # The deadline is set when a cluster is first seen to dangle, and stays if it is put back to use.
            if time.monotonic() >= world.memory[namespace(service)].setdefault(uid(cluster), time.monotonic() + delay):
                await world.delete(cluster)
        if flagged(service) or is_true(service, "Suspending"):
            left = [*labelled, *world.owned(service, "Service")]
            state = conditions(Suspending=bool(left), Suspended=not left)
            await world.put(service, "status", conditions=state, activeServiceStatus=None, pendingServiceStatus=None)
            await world.delete(*left)
            return None
        await self._upgrade(world, service)
        return 0.5

    async def _upgrade(self, world: World, service: Obj) -> None:
        serving, next_up = active(service), pending(service)
        if next_up:
            await make_cluster(world, service, next_up, service["spec"]["rayClusterConfig"], **{_HASH: _hash(service)})
        target = world.get("RayCluster", service, next_up or serving)
        if target and self._ready(service, target, world.memory[namespace(service)]):
            await self._select(world, service, name(target))
            serving, next_up = name(target), ""
        outdated = dig(target, "metadata", "annotations", _HASH) != _hash(service)
        promoted = serving != active(service)
        if not (target or next_up) or (
            outdated and not promoted and dig(service, "spec", "upgradeStrategy", "type") != "None"
        ):
            next_up = new_name(service)
        await world.put(
            service,
            "status",
            observedGeneration=service["metadata"]["generation"],
            activeServiceStatus={"rayClusterName": serving} if serving else None,
            pendingServiceStatus={"rayClusterName": next_up} if next_up else None,
            conditions=conditions(Ready=bool(serving), UpgradeInProgress=bool(serving and next_up)),
        )

    def _ready(self, service: Obj, cluster: Obj, sent: Obj) -> bool:
        if not (running := self.network.cluster(cluster)):
            return False
        states = {app["status"] for app in running.serve()["applications"].values()}  # read before this pass's PUT
        if sent.get(uid(running.head)) != service["spec"]["serveConfigV2"]:
            sent[uid(running.head)] = service["spec"]["serveConfigV2"]
            running.deploy(serve.config(service["spec"]))
            running.was_gated = False
        # The guard's gate is a race. However busy the machine is, a model here takes long enough to lose it.
        racing = guarded(service) and active(service) and pending(service) and not running.was_gated
        return states == {"RUNNING"} and not (racing and time.monotonic() < running.loaded_at + 60)

    async def _select(self, world: World, service: Obj, cluster: str) -> None:
        for role, selector in (("head", {"ray.io/node-type": "head"}), ("serve", {"ray.io/serve": "true"})):
            spec = {"selector": {ray.CLUSTER: cluster, **selector}, "ports": [{"name": "serve", "port": 8000}]}
            if existing := world.get("Service", service, f"{name(service)}-{role}-svc"):
                await world.put(existing, "spec", selector=spec["selector"])
            else:
                body = {"metadata": {"labels": origin(service)}, "spec": spec}
                await world.create(service, "Service", f"{name(service)}-{role}-svc", body)
