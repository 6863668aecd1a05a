"""What is stuck, or about to be, and the command that mends it. `status` and `doctor` print these."""

from datetime import datetime, timedelta

from changeover import names
from changeover.api.results import Data
from changeover.kinds import Snapshot, is_suspended, kind_of, kueue, pods, rayservice, runtime
from changeover.lock import queue
from changeover.lock.facts import Unsuspended
from changeover.lock.record import Claim, LockRecord
from changeover.objects import Obj, age, deleting, dig, label, name, namespace, ref
from changeover.words import some, span

_STUCK_AFTER = {"wait": timedelta(minutes=10), "fault": timedelta(seconds=30), "denial": timedelta(0)}
"""A wait counts from when its reason last changed, so one that counts down is never stuck."""


class Finding(Data):
    object: str
    namespace: str = ""
    problem: str
    mend: str


def _finding(obj: Obj, problem: str, verb: str) -> Finding:
    mend = f"changeover {verb} {ref(obj)} -n {namespace(obj)}"
    return Finding(object=ref(obj), namespace=namespace(obj), problem=problem, mend=mend)


def waits(record: LockRecord | None, now: datetime) -> list[str]:
    """What each operation on an object waits for, whether or not that is a worry."""
    if not record:
        return []
    return list(filter(None, [_holder_waits(record, now), *(_queued(record, claim, now) for claim in record.queue)]))


def _holder_waits(record: LockRecord, now: datetime) -> str | None:
    if not (record.holder and record.waiting) or record.holder.claim.expired(now):
        return None
    lasted = (record.waiting.seen - record.waiting.since).total_seconds()
    duration = f", for {span(round(lasted))}" if lasted else ""
    return f"our {record.holder.result.operation}{duration}: {record.waiting.reason}"


def _queued(record: LockRecord, claim: Claim, now: datetime) -> str | None:
    first = record.holder.claim if record.holder else queue.next_in_line(record, now)
    if not (first and claim.joined) or claim.expired(now):
        return None
    waited = span(max(0, round((now - claim.joined).total_seconds())))
    if first is claim:
        return f"{claim.workflow_id} is next for the lock, and is planning"
    return f"{claim.workflow_id} has waited {waited} for the lock, behind {first.workflow_id}"


def _has_lasted(record: LockRecord) -> bool:
    """A workflow that sleeps on a timer, for a pause or a bake, waits because it was asked to."""
    wait, asleep = record.waiting, record.holder and record.holder.claim.idle_seconds
    return bool(wait and wait.seen - wait.since >= _STUCK_AFTER[wait.cause] and not (asleep and wait.cause == "wait"))


def lock_findings(where: str, record: LockRecord, now: datetime) -> list[Finding]:
    """What the lock alone shows to be stuck."""
    holder, found = record.holder, []
    named = f"{record.target} -n {where}"

    def add(problem: str, mend: str) -> None:
        found.append(Finding(object=record.target, namespace=where, problem=problem, mend=mend))

    if holder and holder.claim.expired(now):
        add(
            f"our {holder.result.operation} has its lock, and no workflow is working on it",
            f"changeover release {named}",
        )
    elif _has_lasted(record) and (problem := _holder_waits(record, now)):
        add(problem, f"kubectl describe {named}  # mend the cause, and the operation goes on")
    for claim in record.queue:
        long = claim.joined and now - claim.joined > _STUCK_AFTER["wait"]
        if long and (problem := _queued(record, claim, now)):
            add(problem, f"changeover status {named}  # let the operation ahead of it end, or abort that")
    return found


def _stuck_pods(s: Snapshot, now: datetime, *, starting: bool) -> list[Finding]:
    found = []
    for pod in s.pods:
        if deleting(pod) and age(pod["metadata"]["deletionTimestamp"], now) > 10:
            problem = pods.why_not_gone(pod, now)
        elif (
            starting
            and pods.stuck(pod)
            and age(pod["metadata"]["creationTimestamp"], now) > _STUCK_AFTER["wait"].seconds
        ):
            problem = pods.why_not_ready(pod)
        else:
            continue
        mend = f"kubectl describe {ref(pod)} -n {namespace(pod)}"
        found.append(Finding(object=ref(s.target), namespace=namespace(pod), problem=problem, mend=mend))
    return found


def findings(s: Snapshot, record: LockRecord | None, now: datetime) -> list[Finding]:
    target, kind, jobset = s.target, kind_of(s.target["kind"]), s.one("JobSet")
    found = lock_findings(namespace(target), record, now) if record else []
    if record and record.holder:
        return found + _stuck_pods(s, now, starting=bool(record.holder.fact(Unsuspended)))
    if kind.state(s) in ("finished", "failed"):
        return found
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
        found.append(_two_clusters(target, clusters, now))
    return found + _stuck_pods(s, now, starting=False)


def _two_clusters(service: Obj, clusters: list[Obj], now: datetime) -> Finding:
    extra = next(cluster for cluster in clusters if name(cluster) != rayservice.active(service))
    waited = span(age(extra["metadata"]["creationTimestamp"], now))
    if label(extra, names.REJECTED):
        problem = f"the guard has rejected its change, and keeps {name(extra)} suspended"
        mend = f"changeover history {ref(service)} -n {namespace(service)}  # then mend or revert the change"
    elif name(extra) == rayservice.pending(service):
        problem = f"two clusters: {name(extra)} has been pending for {waited}, with no deadline"
        mend = f"kubectl edit {ref(service)} -n {namespace(service)}  # mend or revert the spec"
    else:
        problem = f"two clusters: {name(extra)} no longer serves"
        mend = f"kubectl delete {ref(extra)} -n {namespace(service)}"
    return Finding(object=ref(service), namespace=namespace(service), problem=problem, mend=mend)
