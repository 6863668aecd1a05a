"""Sends a RayService's traffic to chosen pods of two clusters, by a label of ours in its serve Service's selector.

KubeRay leaves the Service alone while the gate is shut, and rewrites the selector when it switches.
"""

import copy

from changeover import names
from changeover.kinds import ray, rayservice
from changeover.kube.client import Kube, in_batches
from changeover.kube.view import Reader
from changeover.objects import Obj, Query, controller, dig, label, merge_patch, name, namespace, query, uid


async def services(reader: Reader, target: Obj) -> list[Obj]:
    """The RayService's own head and serve Services."""
    listed = await reader.list(Query("Service", namespace(target), labels=f"{ray.ORIGIN}={name(target)}"))
    return [service for service in listed if controller(service).get("uid") == uid(target)]


async def serve_service(reader: Reader, target: Obj) -> Obj | None:
    return next((each for each in await services(reader, target) if dig(each, "spec", "selector", ray.SERVE)), None)


async def split(kube: Kube, target: Obj, old: Obj, chosen: list[Obj], others: list[Obj]) -> None:
    """Does nothing to the Service if KubeRay has switched already."""
    await _label_templates(kube, old, uid(target))  # so that a pod which is replaced gets traffic with no help
    await _label_pods(kube, chosen, uid(target))

    def select_label(service: Obj) -> Obj | None:
        if dig(service, "spec", "selector", ray.CLUSTER) != name(old):
            return None
        return {"spec": {"selector": {ray.CLUSTER: None, names.TRAFFIC: uid(target)}}}

    if service := await serve_service(kube, target):
        await kube.edit(query(service), uid(service), select_label, service)
    await _label_pods(kube, others, None)


async def select_active_cluster(kube: Kube, target: Obj) -> None:
    """Puts the selector back as KubeRay had it. This one write takes every other pod out of traffic."""

    def select_cluster(service: Obj) -> Obj | None:
        if not dig(service, "spec", "selector", names.TRAFFIC):
            return None
        return {"spec": {"selector": {ray.CLUSTER: rayservice.active(target), names.TRAFFIC: None}}}

    if rayservice.active(target) and (service := await serve_service(kube, target)):
        await kube.edit(query(service), uid(service), select_cluster, service)


async def end(kube: Kube, target: Obj) -> None:
    """Leaves no label or selector of ours. The selector goes first, or it would select nothing."""
    await select_active_cluster(kube, target)
    for cluster in await kube.list(Query("RayCluster", namespace(target), labels=f"{names.TRAFFIC}={uid(target)}")):
        await _label_templates(kube, cluster, None)
    labelled, _ = await kube.listing(Query("Pod", namespace(target), labels=f"{names.TRAFFIC}={uid(target)}"), False)
    await _label_pods(kube, labelled, None)


async def _label_pods(kube: Kube, pods: list[Obj], value: str | None) -> None:
    await in_batches(
        kube.send_patch(pod, {"metadata": {"uid": uid(pod), "labels": {names.TRAFFIC: value}}})
        for pod in pods
        if label(pod, names.TRAFFIC) != (value or "")
    )


async def _label_templates(kube: Kube, cluster: Obj, value: str | None) -> None:
    def change(obj: Obj) -> Obj | None:
        # With that strategy, KubeRay would replace every pod for a change to a template.
        if label(obj, names.TRAFFIC) == (value or "") or dig(obj, "spec", "upgradeStrategy", "type") == "Recreate":
            return None
        spec = copy.deepcopy(obj["spec"])
        for group in ray.groups(spec).values():
            metadata = group["template"].setdefault("metadata", {})
            labels = {key: text for key, text in metadata.pop("labels", {}).items() if key != names.TRAFFIC}
            if labels := labels | ({names.TRAFFIC: value} if value else {}):
                metadata["labels"] = labels
        return {"metadata": {"labels": {names.TRAFFIC: value}}, "spec": merge_patch(obj["spec"], spec)}

    await kube.edit(query(cluster), uid(cluster), change, cluster)
