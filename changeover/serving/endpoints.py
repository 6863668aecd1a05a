"""Evidence that traffic has left a cluster."""

from changeover.execution.context import Context
from changeover.kinds import Snapshot, is_suspended, ray, rayservice
from changeover.kube.traffic_split import services
from changeover.kube.view import Reader
from changeover.objects import Obj, Query, dig, label, name, namespace, uid
from changeover.records import ObjectRef
from changeover.words import count, some


async def why_not_moved(ctx: Context, reader: Reader, s: Snapshot, leaving: ObjectRef, enough: int) -> str | None:
    """Judges by the EndpointSlices, which are what kube-proxy acts on."""
    if is_suspended(s.target):  # its Services go, and all traffic with them
        return None
    if leaving.name in (rayservice.active(s.target), rayservice.pending(s.target)):
        return f"waiting for KubeRay to switch away from {leaving.name}"
    arrived = {uid(pod) for pod in s.pods if label(pod, ray.CLUSTER) == rayservice.active(s.target)}
    if not (found := await services(reader, s.target)):
        return "it has no Services"
    for service in found:
        endpoints = await _endpoints(reader, service)
        if stale := [e for e in endpoints if dig(e, "targetRef", "uid") not in arrived]:
            return f"service/{name(service)} still lists {some(str(dig(e, 'targetRef', 'name')) for e in stale)}"
        ready = {e["targetRef"]["uid"] for e in endpoints if dig(e, "conditions", "ready", default=True)}
        wanted = enough if dig(service, "spec", "selector", ray.SERVE) else 1
        if len(ready) < wanted:
            return f"service/{name(service)} has {len(ready)} of {count(wanted, 'ready endpoint')}"
    return None


async def why_not_unlisted(reader: Reader, target: Obj, leaving: list[ObjectRef]) -> str | None:
    """For some of a cluster's pods."""
    for service in await services(reader, target):
        listed = {dig(endpoint, "targetRef", "uid") for endpoint in await _endpoints(reader, service)}
        if stale := [pod.name for pod in leaving if pod.uid in listed]:
            return f"service/{name(service)} still lists {some(stale)}"
    return None


async def _endpoints(reader: Reader, service: Obj) -> list[Obj]:
    labels = f"kubernetes.io/service-name={name(service)}"
    slices = await reader.list(Query("EndpointSlice", namespace(service), labels=labels))
    return [endpoint for part in slices for endpoint in part.get("endpoints") or []]


async def unused_clusters(ctx: Context, s: Snapshot) -> list[Obj]:
    """Those that are neither active, pending, nor selected by a Service."""
    selected = (dig(service, "spec", "selector", ray.CLUSTER) for service in await services(ctx.kube, s.target))
    used = {rayservice.active(s.target), rayservice.pending(s.target), *selected}
    return [cluster for cluster in s.parts if name(cluster) not in used]
