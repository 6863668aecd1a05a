"""The order of the steps. Workflows, recovery and `changeover release` all run these."""

from collections.abc import Callable

from changeover.activities import checkpoint, drain, prepare, resume, retire, revive, rollout, suspend
from changeover.activities import locking as turns
from changeover.api.requests import Rollout
from changeover.workflows.runner import Turn


async def stop(turn: Turn) -> None:
    if turn.op.stop.notice == "jobs":
        await turn.do(prepare.prepare)
    if turn.op.stop.saving.wait:
        await turn.do(prepare.await_checkpoint)
    await finish_stop(turn)


async def stop_for_guard(turn: Turn) -> None:
    """Someone else has passed the commit point already, so nothing can refuse."""
    if turn.op.stop.saving.wait:
        turn.commit()
        await turn.do(prepare.await_checkpoint)
    await finish_stop(turn)


async def finish_stop(turn: Turn) -> None:
    turn.commit()
    if turn.op.stop.notice == "pods":
        await turn.do(suspend.commit_and_watch_pods)
    else:
        await turn.do(suspend.commit)
    if turn.op.stop.notice == "jobs":
        await turn.do(checkpoint.checkpoint)
    if turn.op.stop.notice == "requests":
        await turn.do(drain.drain_for_suspend)
    await turn.do(suspend.tear_down)


async def set_going(turn: Turn) -> None:
    if turn.op.plan.revive and turn.op.phase != "starting":
        turn.commit()
        await turn.do(revive.revive)
    if turn.op.phase != "starting":
        await turn.do(resume.await_rest)
    turn.commit()
    if turn.op.plan.adopt is not None:
        await turn.do(resume.adopt)
    await turn.do(resume.start)
    turn.relax()


async def start(turn: Turn) -> None:
    await set_going(turn)
    await turn.do(resume.await_running)
    while turn.op.plan.needs_quota:
        await turn.do(turns.step_aside)
        await turn.waiting_for_quota()
        await turn.do(resume.await_quota)
        if turn.op.plan.needs_quota:
            return
        await turn.do(turns.begin)
        await turn.do(resume.await_running)


async def roll(turn: Turn, promoted: Callable[[], bool] = bool) -> None:
    request = turn.op.request if isinstance(turn.op.request, Rollout) else None
    if turn.op.roll.final:
        turn.commit()
    await turn.do(rollout.change)
    if turn.op.roll.effect == "new cluster":
        await turn.do(rollout.await_ready)
        if request and request.pause and not promoted():
            await turn.do(rollout.pause, until=promoted)
            await turn.do(rollout.await_ready)
        await turn.do(rollout.switch)
        await turn.do(drain.await_endpoints)
    elif not turn.op.roll.final:
        await turn.do(rollout.await_deployed)
    if request and request.bake and not turn.op.roll.final:
        await turn.do(rollout.bake)
    if turn.op.roll.leaving:
        await turn.do(drain.drain)
    await finish_roll(turn)


async def finish_roll(turn: Turn) -> None:
    turn.commit()
    if turn.op.roll.effect == "new cluster":
        await turn.do(retire.condemn)
        await turn.do(suspend.tear_down)
    if not turn.op.roll.back:
        await turn.do(rollout.remember)


async def go_back(turn: Turn) -> None:
    await turn.do(retire.turn_back)
    if turn.op.roll.leaving and not turn.op.plan.stop:
        await turn.do(drain.await_endpoints)
    if turn.op.roll.leaving and not turn.op.plan.stop:
        await turn.do(drain.drain)
    await finish_roll(turn)


async def undo(turn: Turn) -> None:
    """Takes back whatever was done before the commit point."""
    if turn.op.plan.roll:
        await go_back(turn)
    elif turn.op.plan.stop and turn.op.phase == "planned":
        await turn.do(prepare.stand_down)
