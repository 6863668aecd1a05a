"""What a worker must be allowed to do. `doctor` checks it, and a test holds the Helm chart to it."""

_WATCH = ("get", "list", "watch")

# (API group, resource): verbs
NAMESPACED: dict[tuple[str, str], tuple[str, ...]] = {
    ("ray.io", "rayjobs"): (*_WATCH, "patch"),
    ("ray.io", "rayservices"): (*_WATCH, "patch"),
    ("ray.io", "rayjobs/status"): ("patch",),
    ("ray.io", "rayservices/status"): ("patch",),
    ("ray.io", "rayclusters"): (*_WATCH, "patch", "delete"),
    ("trainer.kubeflow.org", "trainjobs"): ("list", "watch", "patch"),
    ("trainer.kubeflow.org", "trainingruntimes"): ("list", "watch"),
    ("jobset.x-k8s.io", "jobsets"): ("list", "watch", "patch", "delete"),
    ("trainer.kubeflow.org", "trainjobs/status"): ("patch",),
    ("jobset.x-k8s.io", "jobsets/status"): ("patch",),
    ("kueue.x-k8s.io", "workloads"): ("list", "watch", "patch", "delete"),
    ("batch", "jobs"): (*_WATCH, "patch", "delete"),
    ("", "pods"): ("list", "watch", "patch", "delete"),
    ("", "pods/log"): ("get",),
    ("", "pods/proxy"): ("get", "create", "update"),
    ("", "services"): ("list", "watch"),
    ("", "secrets"): ("get", "create", "patch", "delete"),
    ("", "configmaps"): ("list", "watch", "delete"),
    ("", "events"): ("create",),
    ("discovery.k8s.io", "endpointslices"): ("list", "watch"),
    ("coordination.k8s.io", "leases"): (*_WATCH, "create", "patch"),
    ("networking.k8s.io", "ingresses"): ("list",),
    ("gateway.networking.k8s.io", "httproutes"): ("list",),
    ("gateway.networking.k8s.io", "grpcroutes"): ("list",),
    ("gateway.networking.k8s.io", "referencegrants"): ("list",),
}
CLUSTER_WIDE: dict[tuple[str, str], tuple[str, ...]] = {
    ("trainer.kubeflow.org", "clustertrainingruntimes"): ("list", "watch"),
}
