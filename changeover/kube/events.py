"""Kubernetes Events: what an operator has said about an object, and what we say."""

from contextlib import suppress

from changeover import names
from changeover.kinds import RESOURCES
from changeover.kube.client import ApiError, Call, Kube
from changeover.objects import Obj, Query, namespace, uid
from changeover.records import ObjectRef
from changeover.redaction import redact


async def rejection(kube: Kube, obj: Obj) -> str | None:
    """Why the operator last called the object invalid. KubeRay says that of a RayCluster only in an Event."""
    params = {"fieldSelector": f"involvedObject.uid={uid(obj)},type=Warning"}
    try:
        reply = await kube.read(Call("GET", await kube.path(Query("Event", namespace(obj))), params=params))
    except ApiError:
        return None  # this only adds to a message
    invalid = [event for event in reply.json()["items"] if event.get("reason", "").startswith("Invalid")]
    latest = max(invalid, key=lambda event: event["metadata"]["creationTimestamp"], default=None)
    return redact(latest["message"], obj) if latest else None


async def announce(
    kube: Kube, where: str, subject: ObjectRef, operation_id: str, reason: str, message: str, *, warning: bool
) -> None:
    """The Event's name makes a repeat harmless, and none is worth failing for."""
    stamp = kube.now().isoformat(timespec="seconds")
    event = {
        "kind": "Event",
        "metadata": {"name": f"changeover.{operation_id}.{reason.lower()}", "namespace": where},
        "involvedObject": {"apiVersion": RESOURCES[subject.kind][0], "namespace": where, **subject.model_dump()},
        "source": {"component": names.MANAGER},
        "type": "Warning" if warning else "Normal",
        "reason": reason,
        "message": message,
        "firstTimestamp": stamp,
        "lastTimestamp": stamp,
        "count": 1,
    }
    with suppress(ApiError):
        await kube.create(event)
