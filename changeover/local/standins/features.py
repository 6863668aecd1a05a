"""The features that a KubeRay with its default feature gates will not let a cluster use."""

from changeover.objects import Obj, dig

_GATED = {
    "historyServerOptions": "RayClusterHistoryServer",
    "networkPolicy": "RayClusterNetworkPolicy",
    "tlsOptions": "RayClusterMTLS",
}


def why_invalid(cluster_spec: Obj) -> str | None:
    """The API server accepts such a spec. Only the operator objects."""
    gates = [gate for field, gate in _GATED.items() if field in cluster_spec]
    if dig(cluster_spec, "gcsFaultToleranceOptions", "backend") == "rocksdb":
        gates.append("GCSFaultToleranceEmbeddedStorage")
    if gates:
        return f"the feature gate {gates[0]} is off"
    idle = [group["groupName"] for group in cluster_spec.get("workerGroupSpecs", []) if group.get("suspend")]
    if idle and cluster_spec.get("enableInTreeAutoscaling"):
        return f"worker group {idle[0]} cannot be suspended while the autoscaler is on"
    return None
