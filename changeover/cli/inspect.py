"""status, history and logs. They read Kubernetes, and need no Temporal."""

from datetime import datetime

from changeover.api.errors import Refused
from changeover.cli import show
from changeover.cli.options import OBJECT, Invocation, command, target
from changeover.kinds import Snapshot, is_suspended, kind_of, kueue, pods, runtime
from changeover.kube import secrets
from changeover.kube.snapshot import find, snapshot
from changeover.lock import lease
from changeover.lock.findings import findings, waits
from changeover.lock.record import LockRecord
from changeover.objects import Obj, ref, uid
from changeover.plans.suspend import paused
from changeover.words import count, some, span


@command(OBJECT)
async def status(call: Invocation, words: tuple[str, ...]) -> None:
    async with call.kube(target(words)) as kube:
        obj = await find(kube, target(words), call.namespace)
        s, record = (
            await snapshot(kube, obj, references=True),
            await lease.read(kube, call.namespace, uid(obj)),
        )
    report = _report(s, record, kube.now())
    lines = [f"{ref(obj)} is {report['state']}, with {count(report['pods'], 'pod')} and {count(report['gpus'], 'GPU')}"]
    lines += [f"{key}: {report[key]}" for key in ("waiting", "operation", "last") if report[key]]
    lines += [f"waiting: {wait}" for wait in report["waits"]]
    lines += [f"{key}: {item}" for key in ("queued", "drift") for item in report[key]]
    lines += [f"problem: {finding.problem}\n  mend: {finding.mend}" for finding in report["findings"]]
    call.answer(report, "\n".join(lines))


def state_in_words(s: Snapshot) -> str:
    """It tells apart the ways in which an object can have no pods."""
    if (state := kind_of(s.target["kind"]).state(s)) != "suspended":
        return state
    if s.pods:
        return "suspending"
    if s.workload and not paused(s):
        return "admitted but stuck" if kueue.admitted(s) else "waiting for quota"
    return state if is_suspended(s.target) else "stuck"


def _report(s: Snapshot, record: LockRecord | None, now: datetime) -> Obj:
    state = state_in_words(s)
    late = (pod for pod in s.pods if pods.has_no_room(pod) or (state == "starting" and not pods.ready(pod)))
    waiting = kueue.why_waiting(s) if state == "waiting for quota" else some(map(pods.why_not_ready, late))
    holder, last = record and record.holder, record.past[-1] if record and record.past else None
    began = span(max(0, (now - holder.claim.joined).total_seconds())) if holder and holder.claim.joined else ""
    return {
        "state": state,
        "pods": len(s.pods),
        "gpus": pods.gpus_held(s.pods),
        "waiting": waiting,
        "operation": holder
        and f"{holder.result.operation}, {holder.phase}, begun {began} ago ({holder.claim.workflow_id})",
        "waits": waits(record, now),
        "queued": [claim.workflow_id for claim in record.queue] if record else [],
        "last": last and f"{last.operation} {last.outcome}: {last.summary}",
        "drift": runtime.drift(s, runtime.live_runtime(s)),
        "findings": findings(s, record, now),
    }


@command(OBJECT)
async def history(call: Invocation, words: tuple[str, ...]) -> None:
    async with call.kube(target(words)) as kube:
        record = await lease.read(kube, call.namespace, uid(await find(kube, target(words), call.namespace)))
    past = record.past if record else []
    rows = [
        (f"{e.started_at.astimezone():%Y-%m-%d %H:%M:%S}", e.by or "-", e.operation, e.outcome, e.summary) for e in past
    ]
    call.answer(past, show.table(("WHEN", "WHO", "OPERATION", "OUTCOME", "SUMMARY"), rows))


@command(OBJECT)
async def logs(call: Invocation, words: tuple[str, ...]) -> None:
    async with call.kube(target(words)) as kube:
        obj = await find(kube, target(words), call.namespace)
        if not (kept := await secrets.load(kube, call.namespace, uid(obj), "logs")):
            raise Refused("no log has been kept; Changeover keeps one when it suspends a running job")
    call.answer(kept, kept["log"].rstrip("\n"))
