"""The order of the steps. Workflows, recovery and `changeover release` all run these."""

from collections.abc import Callable

from changeover.activities import checkpoint, drain, locking, prepare, resume, retire, revive, rollout, suspend
from changeover.api.requests import Rollout
from changeover.workflows.runner import Runner


async def stop(runner: Runner) -> None:
    if runner.op.stop.notice == "jobs":
        await runner.do(prepare.prepare)
    if runner.op.stop.saving.wait:
        await runner.do(prepare.await_checkpoint)
    await finish_stop(runner)


async def stop_for_guard(runner: Runner) -> None:
    """Someone else has passed the commit point already, so nothing can refuse."""
    if runner.op.stop.saving.wait:
        runner.commit()
        await runner.do(prepare.await_checkpoint)
    await finish_stop(runner)


async def finish_stop(runner: Runner) -> None:
    runner.commit()
    if runner.op.stop.notice == "pods":
        await runner.do(suspend.commit_and_watch_pods)
    else:
        await runner.do(suspend.commit)
    if runner.op.stop.notice == "jobs":
        await runner.do(checkpoint.checkpoint)
    if runner.op.stop.notice == "requests":
        await runner.do(drain.drain_for_suspend)
    await runner.do(suspend.tear_down)


async def unsuspend(runner: Runner) -> None:
    if runner.op.plan.revive and runner.op.phase != "starting":
        runner.commit()
        await runner.do(revive.revive)
    if runner.op.phase != "starting":
        await runner.do(resume.await_rest)
    runner.commit()
    if runner.op.plan.adopt is not None:
        await runner.do(resume.adopt)
    await runner.do(resume.start)
    runner.relax()


async def start(runner: Runner) -> None:
    await unsuspend(runner)
    await runner.do(resume.await_running)
    while runner.op.plan.needs_quota:
        await runner.do(locking.step_aside)
        await runner.waiting_for_quota()
        await runner.do(resume.await_quota)
        if runner.op.plan.needs_quota:
            return
        await runner.do(locking.begin)
        await runner.do(resume.await_running)


async def roll(runner: Runner, promoted: Callable[[], bool] = bool) -> None:
    request = runner.op.request if isinstance(runner.op.request, Rollout) else None
    if runner.op.roll.final:
        runner.commit()
    await runner.do(rollout.change)
    if runner.op.roll.effect == "new cluster":
        await runner.do(rollout.await_ready)
        if request and request.pause and not promoted():
            await runner.do(rollout.pause, until=promoted)
            await runner.do(rollout.await_ready)
        await runner.do(rollout.switch)
        await runner.do(drain.await_endpoints)
    elif not runner.op.roll.final:
        await runner.do(rollout.await_deployed)
    if request and request.bake and not runner.op.roll.final:
        await runner.do(rollout.bake)
    if runner.op.roll.leaving:
        await runner.do(drain.drain)
    await finish_roll(runner)


async def finish_roll(runner: Runner) -> None:
    runner.commit()
    if runner.op.roll.effect == "new cluster":
        await runner.do(retire.condemn)
        await runner.do(suspend.tear_down)
    if not runner.op.roll.back:
        await runner.do(rollout.remember)


async def go_back(runner: Runner) -> None:
    await runner.do(retire.turn_back)
    if runner.op.roll.leaving and not runner.op.plan.stop:
        await runner.do(drain.await_endpoints)
    if runner.op.roll.leaving and not runner.op.plan.stop:
        await runner.do(drain.drain)
    await finish_roll(runner)


async def undo(runner: Runner) -> None:
    """Takes back whatever was done before the commit point."""
    if runner.op.plan.roll:
        await go_back(runner)
    elif runner.op.plan.stop and runner.op.phase == "planned":
        await runner.do(prepare.stand_down)
    elif runner.cancelled and runner.op.action == "resume" and runner.op.plan.suspended_at:
        await suspend_again(runner)


async def suspend_again(runner: Runner) -> None:
    if runner.op.phase == "queued":  # it released the lock while it waited for quota
        await runner.do(locking.begin)
    await runner.do(resume.plan_suspending_again)
    if runner.op.plan.stop:
        await finish_stop(runner)
