"""What a worker must be allowed to do: each kind's rights, and those that all operations share.

`doctor` checks them. `python -m changeover.permissions` prints them as the Helm chart's files/rules.yaml.
"""

import json
from collections.abc import Iterable

from changeover.kinds import KINDS
from changeover.kinds.base import WATCH, Right

_ROUTES = "Learn whether something that lags behind the EndpointSlices points at a Service."
_SHARED = (
    Right(
        "kueue.x-k8s.io",
        "workloads",
        ("list", "watch", "patch", "delete"),
        "Set spec.active on what Kueue manages. Delete a failed job's Workload, so that the job queues again.",
    ),
    Right(
        "",
        "pods",
        (*WATCH, "patch", "delete", "deletecollection"),
        "Give pods a deadline in case every worker dies, delete them with a short grace, and label a canary's.",
    ),
    Right("", "pods/log", ("get",), "See a job log its checkpoint, tell how a pod ended, and keep its last lines."),
    Right(
        "",
        "pods/proxy",
        ("get", "create", "update"),
        "Reach Ray's dashboard and Serve. Ray runs any job that it is sent, so this amounts to exec in Ray pods.",
    ),
    Right(
        "",
        "secrets",
        ("get", "create", "patch", "delete"),
        "Read Ray's token. Keep specs, headers and logs out of Temporal. There is no list: Secrets are read by name.",
    ),
    Right("", "services", ("list", "watch"), "See traffic move."),
    Right("", "services", ("get", "patch"), "Give a canary its share of the traffic."),
    Right("discovery.k8s.io", "endpointslices", ("list", "watch"), "See traffic move."),
    Right("networking.k8s.io", "ingresses", ("list",), _ROUTES),
    *(
        Right("gateway.networking.k8s.io", r, ("list",), _ROUTES)
        for r in ("httproutes", "grpcroutes", "referencegrants")
    ),
    Right("coordination.k8s.io", "leases", (*WATCH, "create", "patch"), "Lock an object, and record what is done."),
    Right(
        "coordination.k8s.io",
        "leases",
        ("delete",),
        "Make a Lease go with its object. OpenShift lets only those who may delete something give it an owner.",
    ),
    Right("policy", "poddisruptionbudgets", (*WATCH, "create", "patch", "delete"), "Hold a drain while we move work."),
    Right("", "events", ("create", "list"), "Say what happened, and learn why an operator rejects a spec."),
)
_ON_NODES = (
    Right("", "nodes", (*WATCH, "patch"), "Cordon a node, or see that someone has."),
    Right("", "pods", ("list",), "Count the free GPUs of the other nodes, and name the pods that are not ours."),
)
RIGHTS = [*(right for kind in KINDS.values() for right in kind.rights), *_SHARED]


def _verbs(rights: Iterable[Right]) -> dict[tuple[str, str], tuple[str, ...]]:
    """By API group and resource."""
    table: dict[tuple[str, str], tuple[str, ...]] = {}
    for right in rights:
        key = right.group, right.resource
        table[key] = tuple(dict.fromkeys([*table.get(key, ()), *right.verbs]))
    return table


_SECTIONS = {
    "namespaced": [right for right in RIGHTS if not right.cluster_wide],
    "clusterWide": [right for right in RIGHTS if right.cluster_wide],
    "nodes": list(_ON_NODES),
}
"""The last is optional, and is also for the whole cluster."""
NAMESPACED, CLUSTER_WIDE, ON_NODES = map(_verbs, _SECTIONS.values())


def chart_rules() -> str:
    lines = [
        "# Everything that a worker may do, and why. `make rules` writes this file from changeover/permissions.py."
    ]
    for heading, rights in _SECTIONS.items():
        lines.append(f"{heading}:")
        for (group, resource), verbs in _verbs(rights).items():
            lines += [f"  # {right.why}" for right in rights if (right.group, right.resource) == (group, resource)]
            lines.append(
                f"  - {{apiGroups: [{json.dumps(group)}], resources: [{resource}], verbs: [{', '.join(verbs)}]}}"
            )
    return "\n".join(lines)


if __name__ == "__main__":
    print(chart_rules())
