"""Rollout. The old cluster is deleted only after traffic has left it and its requests have finished.

Until the commit point, a failure or a cancel goes back: `change_spec` leaves that cleanup in the lock.
"""

from temporalio import workflow

from changeover.workflows.canary import RollingWorkflow, conclude, judge, run_canary, start_counting
from changeover.workflows.stepped import move_in_steps
from changeover.workflows.steps import TimedOut, seconds_since

with workflow.unsafe.imports_passed_through():
    from changeover.activities import canary, retire, rollout, suspend
    from changeover.activities.rollout import Release
    from changeover.api import requests
    from changeover.api.results import Drained, Result
    from changeover.lock.cleanups import ChangeSpec, DeletePods, KeepOldSpec, StopAgent
    from changeover.lock.facts import DrainEnded, TrafficMoved
    from changeover.records import Roll
    from changeover.serving.meter import Window
    from changeover.words import span

MOST_BAKE_CHECKS = 600


@workflow.defn(name="Rollout")
class Rollout(RollingWorkflow):
    @workflow.run
    async def run(self, request: requests.Rollout) -> Result:
        async with self.locked(request) as plan:
            if plan.roll and plan.roll.effect == "new cluster":
                release = await change_spec(self, plan.roll, request)
                release = await bring_up(self, release, request.pause_timeout if request.pause else None)
                await replace_cluster(self, release, bake_seconds=request.bake)
            elif plan.roll:
                await change_in_place(self, plan.roll, request)
        return self.result


async def change_spec(op: RollingWorkflow, roll: Roll, request: requests.ObjectRequest) -> Release:
    await op.do(rollout.save_specs, rollout.SaveSpecs(roll=roll, request=request))
    if roll.final:
        op.commit()
    await op.do(rollout.change_spec, ChangeSpec(roll=roll))
    return Release(roll=roll)


async def bring_up(op: RollingWorkflow, release: Release, pause_timeout: float | None = None) -> Release:
    """Starts the new version and has it judged: as a whole second cluster if there is room, and otherwise in steps."""
    release = await wait_until_ready(op, release)
    if pause_timeout is not None and not release.limits:
        await op.wait_for_promotion(release, pause_timeout)
        release, pause_timeout = await wait_until_ready(op, release), None
    if release.limits:
        return await move_in_steps(op, release, pause_timeout)
    await run_canary(op, release)
    return release


async def wait_until_ready(op: RollingWorkflow, release: Release) -> Release:
    """The new cluster is behind the gate, so it gets no traffic."""
    return await op.require(
        rollout.await_ready, release, release.roll.ready_timeout, "the new cluster was not ready in"
    )


async def replace_cluster(op: RollingWorkflow, release: Release, bake_seconds: float = 0) -> None:
    await op.do(rollout.open_gate, release)
    # Traffic has left the old cluster when the Services' endpoints hold only new pods.
    moved = await op.require(retire.await_endpoints, release, release.roll.ready_timeout, "traffic did not move in")
    # The guard cannot go back from here, so it no longer judges.
    window = Window(name="after the switch", new_pods=release.endpoints) if release.roll.ours else None
    window = await bake(op, release, window, bake_seconds)
    drained = await drain(op, release, window, moved, kept_for=bake_seconds)  # its requests have finished
    op.commit()
    committed = await op.do(retire.commit_rollout, retire.CommitRollout(release=release, moved=moved, drained=drained))
    await op.do(suspend.delete_pods, DeletePods(stop=committed.stop, target_runs_on=True))
    if release.cluster:
        await op.do(canary.stop_agent, StopAgent(cluster=release.cluster))
    if release.roll.ours:
        await op.do(retire.keep_old_spec, KeepOldSpec())


async def bake(op: RollingWorkflow, release: Release, window: Window | None, seconds: float) -> Window | None:
    """Time in which nobody checked, as while the workers were down or a laptop slept, does not count."""
    interval, baked, timeout = max(1, seconds / MOST_BAKE_CHECKS), 0.0, release.roll.ready_timeout
    while seconds:
        began = workflow.now()
        order = canary.Bake(release=release, window=window)
        look = await op.require(canary.check_health, order, timeout, "the bake could not go on for", interval)
        if look:
            window, op.canary = look.window, look.step
        if look and look.step.verdict == "failed":
            await conclude(op, look.step)
        if baked >= seconds:
            break
        await op.sleep(min(interval, seconds - baked), f"baking: {span(round(seconds - baked))} left")
        baked += min(seconds_since(began), 2 * interval)
    return window


async def drain(
    op: RollingWorkflow, release: Release, window: Window | None, moved: TrafficMoved, kept_for: float
) -> DrainEnded:
    """At the deadline, whatever is still open is cut, and the result says so."""
    roll, began, cut = release.roll, workflow.now(), None
    timeout = max(roll.checks.drain_seconds, roll.linger - kept_for + 1)
    order = retire.DrainOldCluster(release=release, window=window, traffic_left_at=moved.at)
    try:
        await op.wait(retire.drain_old_cluster, order, timeout)
    except TimedOut as still_open:
        cut = str(still_open)
    drained = Drained(seconds=seconds_since(began), forced=cut is not None, cut=cut)
    ended = DrainEnded(drained=drained, cutting_accepted=roll.checks.drain_timeout is not None)
    ended.add_to(op.result)
    return ended


async def change_in_place(op: RollingWorkflow, roll: Roll, request: requests.Rollout) -> None:
    """For a change that needs no new cluster. It is judged against the requests from just before it."""
    release, window = Release(roll=roll), None
    if not roll.final and roll.checks.canary:
        await start_counting(op, release)
        window = await op.wait(canary.measure_baseline, release)
    await change_spec(op, roll, request)
    if not roll.final:
        await op.require(rollout.await_deployed, roll, roll.ready_timeout, "the applications did not run in")
    if window:
        window = await op.wait(canary.count_from_now, canary.CountFromNow(release=release, window=window))
        await conclude(op, await judge(op, release, window))
    if not roll.final:
        await bake(op, release, window, request.bake)
    if window:
        await op.do(canary.stop_agent, StopAgent(cluster=roll.old))
    op.commit()
    await op.do(retire.keep_old_spec, KeepOldSpec())
