"""Kubernetes objects as plain dictionaries, and the few ways in which we address and read them."""

from collections.abc import Iterator
from datetime import UTC, datetime
from typing import Any, NamedTuple

Obj = dict[str, Any]

# The kinds that have no adapter, each with its API group and plural.
# A group without a version is looked up by discovery.
OTHER_RESOURCES = {
    "ConfigMap": ("v1", "configmaps"),
    "Event": ("v1", "events"),
    "Namespace": ("v1", "namespaces"),
    "Node": ("v1", "nodes"),
    "Pod": ("v1", "pods"),
    "Secret": ("v1", "secrets"),
    "Service": ("v1", "services"),
    "Deployment": ("apps/v1", "deployments"),
    "PodDisruptionBudget": ("policy/v1", "poddisruptionbudgets"),
    "Lease": ("coordination.k8s.io/v1", "leases"),
    "EndpointSlice": ("discovery.k8s.io/v1", "endpointslices"),
    "Ingress": ("networking.k8s.io/v1", "ingresses"),
    "CustomResourceDefinition": ("apiextensions.k8s.io/v1", "customresourcedefinitions"),
    "SelfSubjectAccessReview": ("authorization.k8s.io/v1", "selfsubjectaccessreviews"),
    "TrainingRuntime": ("trainer.kubeflow.org/v1alpha1", "trainingruntimes"),
    "ClusterTrainingRuntime": ("trainer.kubeflow.org/v1alpha1", "clustertrainingruntimes"),
    "Workload": ("kueue.x-k8s.io", "workloads"),
    "LocalQueue": ("kueue.x-k8s.io", "localqueues"),
    "ClusterQueue": ("kueue.x-k8s.io", "clusterqueues"),
    "ResourceFlavor": ("kueue.x-k8s.io", "resourceflavors"),
    "HTTPRoute": ("gateway.networking.k8s.io", "httproutes"),
    "GRPCRoute": ("gateway.networking.k8s.io", "grpcroutes"),
    "ReferenceGrant": ("gateway.networking.k8s.io", "referencegrants"),
}


class Query(NamedTuple):
    """Objects of one kind, by name or by label. An empty namespace means all, or none."""

    kind: str
    namespace: str = ""
    name: str = ""
    labels: str = ""
    fields: str = ""


class Patch(NamedTuple):
    """A merge patch that applies only if `obj` is still exactly as it was read."""

    obj: Obj
    body: Obj
    status: bool = False


def dig(value: Any, *path: str | int, default: Any = None) -> Any:
    for key in path:
        try:
            value = value[key]
        except KeyError, IndexError, TypeError:
            return default
    return default if value is None else value


def name(obj: Obj) -> str:
    return str(obj["metadata"]["name"])


def namespace(obj: Obj) -> str:
    return str(obj["metadata"].get("namespace", ""))


def uid(obj: Obj) -> str:
    return str(obj["metadata"]["uid"])


def label(obj: Obj, key: str) -> str:
    return str(dig(obj, "metadata", "labels", key, default=""))


def annotation(obj: Obj, key: str) -> str:
    return str(dig(obj, "metadata", "annotations", key, default=""))


def finalizers(obj: Obj) -> list[str]:
    return list(dig(obj, "metadata", "finalizers", default=[]))


def deleting(obj: Obj) -> bool:
    return "deletionTimestamp" in obj["metadata"]


def ref(obj: Obj) -> str:
    """The object as a user would type it."""
    return f"{obj['kind'].lower()}/{name(obj)}"


def query(obj: Obj) -> Query:
    return Query(obj["kind"], namespace(obj), name(obj))


def controller(obj: Obj) -> Obj:
    """The reference to the object's controlling owner, or {}."""
    return next((o for o in dig(obj, "metadata", "ownerReferences", default=[]) if o.get("controller")), {})


def owner_reference(obj: Obj) -> Obj:
    return {"apiVersion": obj["apiVersion"], "kind": obj["kind"], "name": name(obj), "uid": uid(obj)}


def condition(obj: Obj, kind: str) -> Obj:
    return next((c for c in dig(obj, "status", "conditions", default=[]) if c["type"] == kind), {})


def is_true(obj: Obj, kind: str) -> bool:
    return condition(obj, kind).get("status") == "True"


def managers(obj: Obj, *path: str) -> list[str]:
    """Who owns a field, the most recent writer first."""
    entries = sorted(dig(obj, "metadata", "managedFields", default=[]), key=lambda e: e.get("time", ""))
    fields = [f"f:{key}" for key in path]
    return [e["manager"] for e in reversed(entries) if dig(e, "fieldsV1", *fields) is not None]


def merge_patch(before: Obj, after: Obj) -> Obj:
    """The JSON merge patch that turns one value into the other."""
    patch: Obj = dict.fromkeys(before.keys() - after.keys())
    for key, value in after.items():
        old = before.get(key)
        if old != value:
            both = isinstance(old, dict) and isinstance(value, dict)
            patch[key] = merge_patch(before[key], value) if both else value
    return patch


def walk(value: Any) -> Iterator[Any]:
    """The value and everything nested in it."""
    yield value
    if isinstance(value, dict | list):
        for child in value.values() if isinstance(value, dict) else value:
            yield from walk(child)


def now() -> datetime:
    return datetime.now(UTC)


def age(timestamp: str, at: datetime) -> float:
    """`at` must be by the clock that wrote the timestamp."""
    return max(0, (at - datetime.fromisoformat(timestamp)).total_seconds())
