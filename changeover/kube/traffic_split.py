"""Sends a RayService's traffic to chosen pods of two clusters, by a label of ours in its serve Service's selector.

KubeRay leaves the Service alone while the gate is shut, and rewrites the selector when it switches.
"""

import copy

from changeover import names
from changeover.kinds import ray, rayservice
from changeover.kube.client import Kube, in_batches
from changeover.kube.view import Reader
from changeover.objects import Obj, Query, controller, dig, label, merge_patch, name, namespace, query, uid

_IDENTIFIER = "ray.io/identifier"


async def services(reader: Reader, target: Obj) -> list[Obj]:
    """The RayService's own head and serve Services."""
    listed = await reader.list(Query("Service", namespace(target), labels=f"{ray.ORIGIN}={name(target)}"))
    return [service for service in listed if controller(service).get("uid") == uid(target)]


async def serve_service(reader: Reader, target: Obj) -> Obj | None:
    return next((each for each in await services(reader, target) if dig(each, "spec", "selector", ray.SERVE)), None)


def takes_traffic(service: Obj, pod: Obj) -> bool:
    """Whether the serve Service selects it, by our label or by its cluster."""
    key = names.TRAFFIC if dig(service, "spec", "selector", names.TRAFFIC) else ray.CLUSTER
    return bool(label(pod, key) == dig(service, "spec", "selector", key))


async def split(
    kube: Kube, target: Obj, active: Obj, chosen: list[Obj], others: list[Obj], *, replacements: bool = True
) -> None:
    """Does nothing to the Service if KubeRay has switched away from the `active` cluster already.

    With `replacements`, a pod that KubeRay makes for that cluster gets traffic with no help.
    """
    await _label_templates(kube, active, uid(target) if replacements else None)
    await _label_pods(kube, chosen, uid(target))
    await _label_pods(kube, others, None)

    def select_label(service: Obj) -> Obj | None:
        if dig(service, "spec", "selector", ray.CLUSTER) != name(active):
            return None
        return {"spec": {"selector": {ray.CLUSTER: None, names.TRAFFIC: uid(target)}}}

    if service := await serve_service(kube, target):
        await kube.edit(query(service), uid(service), select_label, service)


async def select_head(kube: Kube, target: Obj, cluster: str) -> None:
    """The head Service cannot be split. Its clients must not be left with a cluster that cannot serve."""
    for service in await services(kube, target):
        if not dig(service, "spec", "selector", ray.SERVE):
            await _select_cluster(kube, service, cluster)


async def select_active_cluster(kube: Kube, target: Obj) -> None:
    """Puts the selectors back as KubeRay had them. One write takes every other pod out of traffic."""
    listed = await services(kube, target) if rayservice.active(target) else []
    if any(dig(service, "spec", "selector", names.TRAFFIC) for service in listed):
        # The head Service is first, since only the other one's selector shows that either was changed.
        for service in sorted(listed, key=lambda each: ray.SERVE in each["spec"]["selector"]):
            await _select_cluster(kube, service, rayservice.active(target))


async def _select_cluster(kube: Kube, service: Obj, cluster: str) -> None:
    def change(obj: Obj) -> Obj | None:
        if dig(obj, "spec", "selector", ray.CLUSTER) == cluster:
            return None
        selector = {ray.CLUSTER: cluster, names.TRAFFIC: None}
        if _IDENTIFIER in obj["spec"]["selector"]:
            selector[_IDENTIFIER] = f"{cluster}-head"
        return {"spec": {"selector": selector}}

    await kube.edit(query(service), uid(service), change, service)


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
