"""Cordons, and the signs that a node is about to be drained."""

from collections.abc import Iterator
from contextlib import contextmanager
from datetime import datetime
from typing import NamedTuple

from changeover import names
from changeover.api.errors import Refused
from changeover.kube.client import ApiError, Kube
from changeover.objects import Obj, Query, annotation, dig, label, managers

CORDONED_BY_US = Query("Node", labels=names.CORDONED)
_SPOT = "aws-node-termination-handler/spot-itn"
_REMOVAL_TAINTS = (
    "cloud.google.com/impending-node-termination",
    "aws-node-termination-handler/",
    "karpenter.sh/disrupted",
    "ToBeDeletedByClusterAutoscaler",
)


class Notice(NamedTuple):
    since: datetime | None
    """At the latest. None if the node does not say."""
    is_spot: bool


def notice(node: Obj) -> Notice | None:
    """A refused eviction leaves no trace, so a cordon counts as notice of a drain."""
    taints = dig(node, "spec", "taints", default=[])
    removal = [taint["key"] for taint in taints if taint["key"].startswith(_REMOVAL_TAINTS)]
    if not (removal or dig(node, "spec", "unschedulable")):
        return None
    field = "f:unschedulable" if dig(node, "spec", "unschedulable") else "f:taints"
    entries = dig(node, "metadata", "managedFields", default=[])
    writes = [entry["time"] for entry in entries if dig(entry, "fieldsV1", "f:spec", field) is not None]
    return Notice(datetime.fromisoformat(max(writes)) if writes else None, _SPOT in removal)


@contextmanager
def explaining_denials() -> Iterator[None]:
    try:
        yield
    except ApiError as error:
        if error.transient:
            raise
        hint = "; the chart gives workers rights on nodes only with nodes=true" if error.status == 403 else ""
        raise Refused(f"{error}{hint}") from None


async def cordon(kube: Kube, node: str, evacuation: str) -> None:
    """Someone else's cordon stays theirs."""

    def change(obj: Obj) -> Obj | None:
        is_theirs = dig(obj, "spec", "unschedulable") and not label(obj, names.CORDONED)
        if is_theirs or annotation(obj, names.CORDONED) == evacuation:
            return None
        marks = {"labels": {names.CORDONED: "true"}, "annotations": {names.CORDONED: evacuation}}
        return {"metadata": marks, "spec": {"unschedulable": True}}

    await kube.edit(Query("Node", name=node), None, change)


async def end_cordon(kube: Kube, node: str, evacuation: str, *, uncordon: bool) -> None:
    """Takes our marks off. Without `uncordon`, the cordon is then the user's, as after `kubectl drain`."""

    def change(obj: Obj) -> Obj | None:
        if annotation(obj, names.CORDONED) != evacuation:
            return None
        is_ours = uncordon and set(managers(obj, "spec", "unschedulable")) <= {names.MANAGER}
        marks = {"labels": {names.CORDONED: None}, "annotations": {names.CORDONED: None}}
        return {"metadata": marks} | ({"spec": {"unschedulable": None}} if is_ours else {})

    await kube.edit(Query("Node", name=node), None, change)
