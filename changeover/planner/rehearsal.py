"""Tries a plan's writes as dry runs. Past the commit point, one that is denied could only be retried for ever."""

import asyncio
from collections.abc import Awaitable, Iterator

from changeover.api.errors import Refused
from changeover.kinds import Snapshot, kind_of, runtime
from changeover.kube import traffic_split
from changeover.kube.client import ApiError, Kube
from changeover.objects import query, uid
from changeover.plans.resume import image_patch, start_spec
from changeover.records import Plan


class Denied(Refused):
    def __init__(self, error: ApiError) -> None:
        super().__init__(f"Kubernetes refuses a change that this needs: {error}")
        self.lacks_a_right = error.status == 403 and "cannot " in str(error)


async def rehearse(kube: Kube, s: Snapshot, plan: Plan) -> None:
    """Raises Denied. A suspend's first write needs no rehearsal, since it can still be refused then."""
    dry_runs = [*_dry_runs(kube, s, plan)]
    splits = plan.roll and plan.roll.effect == "new cluster" and plan.roll.checks.canary
    if splits and (service := await traffic_split.serve_service(kube, s.target)):
        dry_runs.append(kube.send_patch(service, {}, dry_run=True))
    for outcome in await asyncio.gather(*dry_runs, return_exceptions=True):
        if isinstance(outcome, ApiError) and not outcome.transient:
            raise Denied(outcome) from None
        if isinstance(outcome, BaseException):
            raise outcome


def _dry_runs(kube: Kube, s: Snapshot, plan: Plan) -> Iterator[Awaitable[object]]:
    kind, stop = kind_of(s.target["kind"]), plan.stop
    if stop and stop.flag_last:  # the work is ended before this write
        spec = {"active": False} if s.workload else stop.spec
        yield kube.send_patch(s.workload or s.target, {"spec": spec}, dry_run=True)
    if stop and not stop.spec and (patch := kind.push_stop(s, stop)):
        yield kube.send_patch(patch.obj, patch.body, status=patch.status, dry_run=True)
    if stop and kind.runs_ray:
        for obj in (*[part for part in s.parts if stop.holds][:1], *s.pods[:1]):
            yield kube.delete(query(obj), uid(obj), dryRun=["All"])
    if plan.start and plan.start.revive:
        yield kube.send_patch(s.target, {"spec": plan.start.revive.spec}, dry_run=True)
        yield kube.send_patch(s.one("JobSet") or s.target, {}, status=True, dry_run=True)
    elif plan.start and not (stop and not stop.spec):
        spec = {"active": True} if s.workload else start_spec(s)
        yield kube.send_patch(s.workload or s.target, {"spec": spec}, dry_run=True)
    if plan.start and plan.start.image:
        yield kube.send_patch(s.target, image_patch(s.target, plan.start.image), dry_run=True)
    if (stop or plan.start) and runtime.blocked(s) and (jobset := s.one("JobSet")):  # Trainer cannot write to it
        yield kube.send_patch(jobset, {}, dry_run=True)
    if plan.start and kind.state(s) == "invalid" and (patch := kind.push_start(s)):
        yield kube.send_patch(patch.obj, patch.body, status=patch.status, dry_run=True)
    if plan.roll and plan.roll.ours and plan.roll.effect == "new cluster":  # going back needs it
        yield kube.send_patch(s.target, {}, status=True, dry_run=True)
