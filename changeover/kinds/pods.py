"""What pods say about themselves."""

import re
from collections import Counter
from datetime import datetime

from changeover.objects import Obj, age, condition, deleting, dig, finalizers, is_true, name

SUBMITTER = "ray-job-submitter"
# KubeRay adds these itself, and neither has anything to save.
_KUBERAY_SIDECARS = ("autoscaler", SUBMITTER)
DEFAULT_GRACE = 30
# Devices and their partitions. Vendors also advertise memory and shares of time, which are not counted.
_ACCELERATOR = re.compile(
    r"""
    .+/gpu(\.shared)?
    | .+/mig-.+
    | amd\.com/[a-z]px_nps\d
    | google\.com/tpu
    | aws\.amazon\.com/neuron(core|device)?
    | habana\.ai/gaudi
    | gpu\.intel\.com/(?!millicores|memory|tiles|.*monitoring).+
    | huawei\.com/Ascend(?!.*-(memory|core)).*
    """,
    re.VERBOSE,
)


def ready(pod: Obj) -> bool:
    return is_true(pod, "Ready") and not deleting(pod)


def ended(pod: Obj) -> bool:
    return dig(pod, "status", "phase") in ("Succeeded", "Failed")


def running(pod: Obj) -> bool:
    return bool(dig(pod, "status", "phase") == "Running")


def node(pod: Obj) -> str:
    return str(dig(pod, "spec", "nodeName", default=""))


def unscheduled(pod: Obj) -> bool:
    return not node(pod)


def has_no_room(pod: Obj) -> bool:
    """Whether the scheduler has tried to find it a node, and found none."""
    return unscheduled(pod) and condition(pod, "PodScheduled").get("status") == "False"


def stuck(pod: Obj) -> bool:
    """Whether it waits for something that may never come: a node, or an image."""
    return has_no_room(pod) or "BackOff" in waiting_reason(pod)


def containers(spec: Obj) -> list[Obj]:
    return [*spec.get("initContainers", []), *spec.get("containers", [])]


def _accelerators(container: Obj) -> Counter[str]:
    asked = dig(container, "resources", "requests", default={}) | dig(container, "resources", "limits", default={})
    return Counter({key: int(n) for key, n in asked.items() if _ACCELERATOR.fullmatch(key) and str(n).isdigit()})


def gpus(spec: Obj) -> int:
    return accelerators(spec).total()


def accelerators(spec: Obj) -> Counter[str]:
    """Those that the scheduler sets aside: of each resource, the most that the pod needs at one time."""
    running: Counter[str] = Counter()
    peak: Counter[str] = Counter()
    for container in spec.get("initContainers", []):
        if container.get("restartPolicy") == "Always":
            running += _accelerators(container)
        else:
            peak |= running + _accelerators(container)
    for container in spec.get("containers", []):
        running += _accelerators(container)
    return peak | running


def gpus_held(pods: list[Obj]) -> int:
    """A pod holds its accelerators from when it is given a node until it has ended."""
    return sum(gpus(pod["spec"]) for pod in pods if not unscheduled(pod) and not ended(pod))


def grace(pod: Obj) -> int:
    return int(dig(pod, "spec", "terminationGracePeriodSeconds", default=DEFAULT_GRACE))


def needs_its_grace(pod: Obj) -> bool:
    spec = pod["spec"]
    own = [c for c in spec["containers"] if c["name"] not in _KUBERAY_SIDECARS]
    own += [c for c in spec.get("initContainers", []) if c.get("restartPolicy") == "Always"]
    return len(own) > 1 or grace(pod) != DEFAULT_GRACE or any(dig(c, "lifecycle", "preStop") for c in own)


def statuses(pod: Obj) -> list[Obj]:
    status = pod.get("status", {})
    return [*status.get("initContainerStatuses", []), *status.get("containerStatuses", [])]


def digests(pods: list[Obj]) -> dict[str, str]:
    """The bytes that each image name pulled."""
    found: dict[str, str] = {}
    for pod in pods:
        images = {c["name"]: c["image"] for c in containers(pod["spec"])}
        found |= {images[s["name"]]: s["imageID"].rpartition("@")[2] for s in statuses(pod) if s.get("imageID")}
    return found


def waiting_reason(pod: Obj) -> str:
    return next(filter(None, (dig(s, "state", "waiting", "reason") for s in statuses(pod))), "")


def why_not_ready(pod: Obj) -> str:
    if unscheduled(pod):
        return f"pod {name(pod)} is pending: {condition(pod, 'PodScheduled').get('message', 'not scheduled')}"
    return f"pod {name(pod)} is not ready: {waiting_reason(pod) or dig(pod, 'status', 'phase')}"


def why_not_gone(pod: Obj, now: datetime) -> str:
    text = f"pod {name(pod)} on node {dig(pod, 'spec', 'nodeName', default='(none)')}"
    if finalizers(pod):
        text += f", with finalizer {', '.join(finalizers(pod))}"
    if deleting(pod) and age(pod["metadata"]["deletionTimestamp"], now) > 10:
        text += ", is past its grace; check the node or the finalizer's owner, since we never force a delete"
    return text
