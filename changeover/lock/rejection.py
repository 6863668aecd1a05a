"""A release that the guard has rejected. Its cluster stays pending and suspended, so KubeRay can never switch to it."""

import hashlib
import json

from changeover import names
from changeover.kinds import rayservice
from changeover.kube.client import Kube
from changeover.objects import Obj, Query, annotation, controller, dig, name, namespace, query, uid
from changeover.plans.guard import guarded


def fingerprint(service: Obj) -> str:
    """Changes with its spec, and with the annotations that tell the guard how to judge it."""
    annotations = dig(service, "metadata", "annotations", default={})
    ours = sorted(item for item in annotations.items() if item[0].startswith("changeover.io/"))
    return hashlib.sha256(json.dumps([service["metadata"]["generation"], ours]).encode()).hexdigest()[:16]


def stands(cluster: Obj, service: Obj) -> bool:
    is_pending = controller(cluster).get("uid") == uid(service) and rayservice.pending(service) == name(cluster)
    return is_pending and guarded(service) and fingerprint(service) == annotation(cluster, names.REJECTED)


async def shut_out(kube: Kube, cluster: Obj, rejected_version: str) -> None:
    marks = {"labels": {names.REJECTED: "true"}, "annotations": {names.REJECTED: rejected_version}}
    await kube.edit(query(cluster), uid(cluster), lambda _: {"metadata": marks, "spec": {"suspend": True}})


async def end_if_due(kube: Kube, cluster: Obj, *, regardless: bool = False) -> bool:
    """Ends it once the service has changed, or is no longer guarded. KubeRay then decides afresh what to run."""
    owner = controller(cluster)
    where = Query("RayService", namespace(cluster), owner.get("name", ""))
    if not (service := await kube.get(where, owner["uid"]) if owner else None):
        return False  # the cluster goes with it
    if rayservice.active(service) == name(cluster):  # KubeRay switched just as it was rejected, so it must serve
        marks = {"labels": {names.REJECTED: None}, "annotations": {names.REJECTED: None}}
        await kube.edit(query(cluster), uid(cluster), lambda _: {"metadata": marks, "spec": {"suspend": False}})
        return True
    if stands(cluster, service) and not regardless:
        return False
    await forget_pending(kube, service, name(cluster))
    await kube.delete(query(cluster), uid(cluster))
    return True


async def forget_pending(kube: Kube, service: Obj, cluster: str) -> None:
    """KubeRay gets no further than a pending cluster with no head, and would make a deleted one again."""

    def forget(fresh: Obj) -> Obj | None:
        return {"status": {"pendingServiceStatus": None}} if rayservice.pending(fresh) == cluster else None

    await kube.edit(query(service), uid(service), forget)
