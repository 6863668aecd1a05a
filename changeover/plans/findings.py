"""What is stuck, or about to be, and the command that mends it. `status` and `doctor` print these."""

from changeover import names
from changeover.api.results import Data
from changeover.kinds import Snapshot, is_suspended, kind_of, kueue, pods, rayservice, runtime
from changeover.objects import Obj, age, deleting, dig, label, name, namespace, ref
from changeover.records import LockRecord
from changeover.words import some, span


class Finding(Data):
    object: str
    namespace: str = ""
    problem: str
    mend: str


def _finding(obj: Obj, problem: str, verb: str) -> Finding:
    mend = f"changeover {verb} {ref(obj)} -n {namespace(obj)}"
    return Finding(object=ref(obj), namespace=namespace(obj), problem=problem, mend=mend)


def findings(s: Snapshot, record: LockRecord | None) -> list[Finding]:
    target, kind, jobset = s.target, kind_of(s.target["kind"]), s.one("JobSet")
    holder = record.holder if record else None
    if holder and holder.ticket.expired:
        return [_finding(target, f"our {holder.action} has its lock, and no workflow is working on it", "release")]
    if holder or kind.state(s) in ("finished", "failed"):
        return []
    found = []
    if kind.state(s) == "invalid":
        found.append(_finding(target, f"ValidationFailed: {dig(target, 'status', 'message')}", "resume"))
    if jobset and is_suspended(jobset) and not is_suspended(target):
        who = "Kueue has admitted it, but it is stuck: " if s.workload and kueue.admitted(s) else ""
        found.append(_finding(target, f"{who}it says resumed, and its JobSet is still suspended", "resume"))
    elif jobset and is_suspended(target) and not is_suspended(jobset):
        found.append(_finding(target, "it says suspended, and its JobSet still runs", "suspend"))
    elif drift := runtime.blocked(s):
        problem = f"it has drifted, so Trainer can neither suspend nor resume it ({some(drift)})"
        found.append(_finding(target, problem, "resume" if is_suspended(target) else "restart --adopt-runtime"))
    if any(label(part, names.HOLD) for part in s.parts) or names.GATE in target["spec"].get("serveConfigV2", ""):
        found.append(_finding(target, "our finalizer, label or gate is on it, and no workflow is running", "release"))
    elif rayservice.active(target) and len(clusters := s.all("RayCluster")) > 1:
        found.append(_two_clusters(target, clusters))
    for pod in (p for p in s.pods if deleting(p) and age(p["metadata"]["deletionTimestamp"]) > 10):
        mend = f"kubectl describe {ref(pod)} -n {namespace(pod)}"
        found.append(Finding(object=ref(target), namespace=namespace(pod), problem=pods.why_not_gone(pod), mend=mend))
    return found


def _two_clusters(service: Obj, clusters: list[Obj]) -> Finding:
    extra = next(cluster for cluster in clusters if name(cluster) != rayservice.active(service))
    waited = span(age(extra["metadata"]["creationTimestamp"]))
    if name(extra) == rayservice.pending(service):
        problem = f"two clusters: {name(extra)} has been pending for {waited}, with no deadline"
        mend = f"kubectl edit {ref(service)} -n {namespace(service)}  # mend or revert the spec"
    else:
        problem = f"two clusters: {name(extra)} no longer serves"
        mend = f"kubectl delete {ref(extra)} -n {namespace(service)}"
    return Finding(object=ref(service), namespace=namespace(service), problem=problem, mend=mend)
