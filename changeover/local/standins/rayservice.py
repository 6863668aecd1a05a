"""KubeRay's RayService controller: it promotes on the applications' status alone, and deletes on a timer."""

import copy
import hashlib
import json
import re
import time
from contextlib import suppress
from decimal import Decimal

import yaml

from changeover.local.standins.features import why_invalid
from changeover.local.standins.fields import CLUSTER, NODE_TYPE, ORIGIN, managed_elsewhere, ray_groups, suspended
from changeover.local.standins.kuberay import OPERATOR, make_cluster, new_name, origin
from changeover.local.standins.ray import Network
from changeover.local.standins.world import Memory, World, conditions
from changeover.objects import Obj, annotation, deleting, dig, is_true, label, name, namespace, uid

_PASS_SECONDS = 2
_HASH = "ray.io/hash-without-replicas-and-workers-to-delete"
_GROUPS = "ray.io/num-worker-groups"


def _active(service: Obj) -> str:
    return str(dig(service, "status", "activeServiceStatus", "rayClusterName", default=""))


def _pending(service: Obj) -> str:
    return str(dig(service, "status", "pendingServiceStatus", "rayClusterName", default=""))


def _quantity(written: object) -> str:
    """The spellings that people use: cores as a number, and bytes with a binary suffix."""
    if found := re.fullmatch(r"([\d.]+)([KMGT])i", str(written)):
        size = int(Decimal(found[1]) * 1024 ** " KMGT".index(found[2]))
        power = max(power for power in range(5) if size % 1024**power == 0)
        return f"{size // 1024**power}{('', 'Ki', 'Mi', 'Gi', 'Ti')[power]}"
    if found := re.fullmatch(r"([\d.]+)(m?)", str(written)):
        millis = int(Decimal(found[1]) * (1 if found[2] else 1000))
        return f"{millis}m" if millis % 1000 else str(millis // 1000)
    return str(written)


def _omit_empty(part: Obj, *fields: str) -> None:
    for field in fields:
        if not part.get(field):
            part.pop(field, None)


def _through_go(spec: Obj) -> Obj:
    """The spec as it comes out of KubeRay's Go types: every struct is there, and no empty list, string or flag."""
    spec = copy.deepcopy(spec)
    _omit_empty(spec, "excludeHeadPodFromServeSvc", "suspend")
    _omit_empty(spec["rayClusterConfig"], "workerGroupSpecs")
    for group in ray_groups(spec["rayClusterConfig"]):
        if "groupName" in group:
            group.setdefault("scaleStrategy", {})
        _omit_empty(group["template"].setdefault("metadata", {}), "labels", "annotations")
        _omit_empty(group["template"]["spec"], "hostNetwork", "nodeSelector", "tolerations", "volumes")
        pod = group["template"]["spec"]
        for container in pod.get("initContainers", []) + pod["containers"]:
            _omit_empty(container, "args", "env", "ports", "volumeMounts")
            for variable in container.get("env", []):
                _omit_empty(variable, "value")
            _omit_empty(resources := container.setdefault("resources", {}), "limits", "requests")
            for bound in resources.keys() & {"limits", "requests"}:
                resources[bound] = {resource: _quantity(amount) for resource, amount in resources[bound].items()}
    return spec


def _hash(service: Obj, worker_groups: int | None = None) -> str:
    """Of the cluster's spec, or of it with only its first worker groups."""
    config = _through_go(service["spec"])["rayClusterConfig"]
    config["workerGroupSpecs"] = config.get("workerGroupSpecs", [])[:worker_groups]
    for group in ray_groups(config):
        group.update(replicas=None, minReplicas=None, maxReplicas=None, scaleStrategy=None)
        group["template"]["spec"].update(tolerations=None, schedulingGates=None)
    config.update(suspend=None, upgradeStrategy=None)
    return hashlib.sha1(json.dumps(config, sort_keys=True).encode()).hexdigest()


def _annotations(service: Obj) -> dict[str, str]:
    workers = dig(service, "spec", "rayClusterConfig", "workerGroupSpecs", default=[])
    return {_HASH: _hash(service), _GROUPS: str(len(workers))}


def _fits(service: Obj, cluster: Obj) -> bool:
    """Whether the spec is this cluster's, but for worker groups that were added at the end."""
    return annotation(cluster, _HASH) == _hash(service, int(annotation(cluster, _GROUPS)))


class _UnreadableConfig(Exception):
    """serveConfigV2 is not a mapping. KubeRay ends its pass there, with nothing sent and no status written."""


class RayServices:
    def __init__(self, network: Network) -> None:
        self.network = network

    async def reconcile(self, world: World, service: Obj) -> float | None:
        if deleting(service) or managed_elsewhere(service, OPERATOR):
            return None
        if "status" not in service:  # KubeRay adds its finalizer with an update of the whole object
            service = await world.put(service, "spec", **dict.fromkeys(service["spec"]) | _through_go(service["spec"]))
        labelled = [cluster for cluster in world.owned(service, "RayCluster") if label(cluster, ORIGIN)]
        for cluster in (c for c in labelled if name(c) not in (_active(service), _pending(service))):
            delay = service["spec"].get("rayClusterDeletionDelaySeconds", 60)
            # The deadline is set when a cluster is first seen to dangle, and stays if it is put back to use.
            deadlines = world.memory[namespace(service)].deletion_deadlines
            if time.monotonic() >= deadlines.setdefault(uid(cluster), time.monotonic() + delay):
                await world.delete(cluster)
        if why := why_invalid(service["spec"]["rayClusterConfig"]):
            await world.warn(service, "InvalidRayServiceSpec", why)
            others = [c for c in dig(service, "status", "conditions", default=[]) if c["type"] != "Ready"]
            invalid = {"type": "Ready", "status": "False", "reason": "ValidationFailed", "message": why}
            await world.put(service, "status", conditions=[invalid, *others])
            return None
        if suspended(service) or is_true(service, "Suspending"):
            left = [*labelled, *world.owned(service, "Service")]
            state = conditions(Suspending=bool(left), Suspended=not left)
            await world.put(service, "status", conditions=state, activeServiceStatus=None, pendingServiceStatus=None)
            await world.delete(*left)
            return None
        with suppress(_UnreadableConfig):
            await self._upgrade(world, service)
        return _PASS_SECONDS

    async def _upgrade(self, world: World, service: Obj) -> None:
        serving, next_up = _active(service), _pending(service)
        config = _through_go(service["spec"])["rayClusterConfig"]
        if next_up:
            await make_cluster(world, service, next_up, config, **_annotations(service))
        target = world.get("RayCluster", service, next_up or serving)
        if next_up and target and suspended(target):  # KubeRay's pass ends in an error when it finds no head
            return
        if target and _fits(service, target) and annotation(target, _HASH) != _hash(service):
            target = await world.put(target, "spec", workerGroupSpecs=config["workerGroupSpecs"])
            annotations = target["metadata"]["annotations"] | _annotations(service)
            target = await world.put(target, "metadata", annotations=annotations)
        replace = target and not _fits(service, target) and dig(service, "spec", "upgradeStrategy", "type") != "None"
        # The Serve config goes to the pending cluster, or else to the active one unless that is to be replaced.
        if target and (next_up or not replace) and self._ready(service, target, world.memory[namespace(service)]):
            await self._select(world, service, name(target))
            serving, next_up = name(target), ""
        if not (target or next_up) or (replace and serving == _active(service)):
            next_up = new_name(service)
        await world.put(
            service,
            "status",
            observedGeneration=service["metadata"]["generation"],
            activeServiceStatus={"rayClusterName": serving} if serving else None,
            pendingServiceStatus={"rayClusterName": next_up} if next_up else None,
            conditions=conditions(Ready=bool(serving), UpgradeInProgress=bool(serving and next_up)),
        )

    def _ready(self, service: Obj, cluster: Obj, memory: Memory) -> bool:
        if not (running := self.network.cluster(cluster)):
            return False
        states = {app["status"] for app in running.serve()["applications"].values()}  # read before this pass's PUT
        if memory.sent_configs.get(uid(running.head)) != service["spec"]["serveConfigV2"]:
            if not isinstance(config := yaml.safe_load(service["spec"]["serveConfigV2"]), dict):
                raise _UnreadableConfig
            memory.sent_configs[uid(running.head)] = service["spec"]["serveConfigV2"]
            running.deploy(config)
        return states == {"RUNNING"}

    async def _select(self, world: World, service: Obj, cluster: str) -> None:
        for role, selector in (("head", {NODE_TYPE: "head"}), ("serve", {"ray.io/serve": "true"})):
            spec = {"selector": {CLUSTER: cluster, **selector}, "ports": [{"name": "serve", "port": 8000}]}
            if existing := world.get("Service", service, f"{name(service)}-{role}-svc"):
                if existing["spec"]["selector"].get(CLUSTER) != cluster:
                    await world.put(existing, "spec", selector=spec["selector"])
            else:
                body = {"metadata": {"labels": origin(service)}, "spec": spec}
                await world.create(service, "Service", f"{name(service)}-{role}-svc", body)
