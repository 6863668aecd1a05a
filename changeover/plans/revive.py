"""Plans a new run of a job that has failed."""

from changeover.api.errors import Refused
from changeover.api.requests import Restart
from changeover.kinds import Snapshot, kind_of, kueue
from changeover.kinds.base import Revivable
from changeover.objects import ref
from changeover.plans.checks import check_git
from changeover.records import ObjectRef, Plan
from changeover.words import some


def plan_revive(s: Snapshot, request: Restart) -> Plan:
    """The part before the start: it leaves a job that has not failed, and that is suspended if it needs quota."""
    kind, queued = kind_of(request.target), kueue.must_requeue(s)
    assert isinstance(kind, Revivable)
    if queued and request.adopt_runtime:
        raise Refused("Kueue could start it before its JobSet is replaced; restart it first, and then adopt")
    plan = kind.revive(s, queued=queued, adopt=request.adopt_runtime)
    revival = plan.start and plan.start.revive
    assert revival
    # Kueue never looks at a job again while it has a finished Workload.
    revival.queued, revival.remove = queued, [*revival.remove, *map(ObjectRef.of, s.workloads)]
    if not queued:
        check_git(s.target, revival.spec)
    if request.checkpoint_command:
        plan.notes.append("nothing runs, so the checkpoint command is left out")
    if plan.stop:
        plan.steps.append(f"delete what its last run left: {some(map(ref, s.parts))}")
    plan.steps += [f"set spec.{field}" for field in revival.spec]
    if revival.remove:
        plan.steps.append(f"delete {some(f'{pin.kind.lower()}/{pin.name}' for pin in revival.remove)}")
    plan.steps.append("clear the failure from its status")
    if queued:
        plan.steps.append("wait for a new Workload, and for quota")
        plan.notes.append("it keeps any node selector that Kueue gave its last run, and so queues for that flavor")
    return plan
