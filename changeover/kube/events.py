"""What an operator has said about an object."""

from changeover.kube.client import ApiError, Call, Kube
from changeover.objects import Obj, Query, namespace, uid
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
