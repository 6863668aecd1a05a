"""The plan as `--dry-run` shows it: with what will happen to the work, which takes a look inside the job."""

import asyncio
import uuid
from contextlib import suppress
from datetime import datetime

from changeover.api.errors import Refused
from changeover.api.requests import ObjectRequest, StepOptions
from changeover.kinds import Snapshot, pods, ray
from changeover.kube import pod_logs, secrets
from changeover.kube.client import ApiError, Kube
from changeover.objects import Obj
from changeover.planner import stepping
from changeover.planner.planning import make_plan, wanted_spec
from changeover.planner.rehearsal import Denied, rehearse
from changeover.plans import containers, suspend
from changeover.plans import work as plans
from changeover.plans.work import Work
from changeover.ray.dashboard import Ray
from changeover.ray.survey import POLL_SECONDS, Survey
from changeover.records import Plan, Stop
from changeover.words import count, span

LISTEN_SECONDS = 3.0


async def preview(kube: Kube, target: Obj, request: ObjectRequest, when: datetime) -> tuple[Plan, list[str]]:
    """The plan, and a line on each job. Raises what the operation itself would refuse at once."""
    plan, s = await make_plan(kube, target, request, when)
    try:
        await rehearse(kube, s, plan)
    except Denied as denied:
        if not (denied.lacks_a_right and _has_own_worker()):
            raise
        plan.notes.append(f"the worker acts with its own rights, which were not tried. With yours, {denied}")
    if plan.roll and plan.roll.capacity_wait is not None:
        after = await wanted_spec(kube, target, request, when)
        plan.notes.append(await _on_a_full_cluster(kube, s, after, plan.roll.capacity_wait))
    if not plan.stop or plan.stop.notice not in ("jobs", "pods"):
        return plan, []
    if plan.stop.notice == "pods":
        return plan, await _pods(kube, s, plan.stop)
    has_command = bool(suspend.command(target, await secrets.unstage(kube, request)))
    try:
        found = await _survey(kube, s, plan.stop)
    except ApiError as error:
        plan.notes.append(f"its jobs could not be looked at: {error}")
        return plan, []
    for job, work in found.items():
        plan.notes += (f"job {job}: {warning}" for warning in plans.warnings(work, plan.stop.saving))
        if not has_command:
            plans.check(job, work, plan.stop, s.pods)
    if not has_command and not all(work.ready for work in found.values()):
        plan.steps.insert(0, suspend.wait_step(plan.stop.timeout))
    return plan, [f"job {job}: {plans.describe(work, plan.stop.timeout)}" for job, work in found.items()]


async def _on_a_full_cluster(kube: Kube, s: Snapshot, after: Obj, wait: float) -> str:
    try:
        _, expected = await stepping.as_asked(kube, s, after, StepOptions(max_surge="1"))
    except (Refused, ApiError) as error:
        return f"it needs room for more than one extra worker; with only one, {error}"
    return (
        f"if part of the new cluster has no node after {span(wait)}, it goes on in steps: with one spare worker, on "
        f"{count(expected.most_gpus, 'GPU')} at most; --max-surge 1 --dry-run lists them"
    )


def _has_own_worker() -> bool:
    """Whether a Temporal is configured. The embedded worker has the caller's rights."""
    from temporalio.envconfig import ClientConfig  # slow to import, and seldom needed

    return bool(ClientConfig.load_client_connect_config().get("target_host"))


async def _survey(kube: Kube, s: Snapshot, stop: Stop) -> dict[str, Work]:
    assert stop.cluster
    head = ray.head(s.pods, stop.cluster.name)
    assert head
    survey = await Survey.start(kube, await Ray.connect(kube, head), uuid.uuid4().hex, stop, s.pods, pauses=False)
    try:
        found = await survey.work(stop.timeout, lambda _: None)
        with suppress(TimeoutError):
            async with asyncio.timeout(LISTEN_SECONDS):
                while any(work.undecided for work in found.values()):
                    await asyncio.sleep(POLL_SECONDS)
                    found = await survey.work(stop.timeout, lambda _: None)
        return found
    finally:
        await survey.agent.stop()


async def _pods(kube: Kube, s: Snapshot, stop: Stop) -> list[str]:
    running, work = [pod for pod in s.pods if pods.running(pod)], Work()
    if stop.saving.log:
        work = await pod_logs.history(kube, running, stop.saving)
    if stop.saving.wait and plans.cannot_come_in(work, stop.saving.wait):
        raise plans.refusal("it", work, stop.saving.wait)
    return [f"{line}; {plans.last_checkpoint(work)}" for line in dict.fromkeys(map(containers.describe, running))]
