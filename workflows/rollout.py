"""Rollout. The old cluster is deleted only after traffic has left it and its requests have finished."""

from collections.abc import Callable
from functools import partial
from typing import Any

from temporalio import workflow

from changeover.activities import drain, retire, rollout, suspend
from changeover.api import requests
from changeover.workflows.operation import OperationWorkflow
from changeover.workflows.runner import Runner


@workflow.defn(name="Rollout", sandboxed=False)
class Rollout(OperationWorkflow):
    promoted = False

    @workflow.run
    async def run(self, *request: Any) -> dict[str, Any]:
        return await self.operate(requests.Rollout, request, partial(roll, promoted=lambda: self.promoted), go_back)

    @workflow.signal
    def promote(self, *_: Any) -> None:
        self.promoted = True


async def roll(runner: Runner, promoted: Callable[[], bool] = lambda: False) -> None:
    """Until `finish_roll`, a failure or a cancel goes back."""
    request = runner.op.request if isinstance(runner.op.request, requests.Rollout) else None
    if runner.op.roll.final:
        runner.commit()
    await runner.do(rollout.change)
    if runner.op.roll.effect == "new cluster":
        await runner.do(rollout.await_ready)
        if request and request.pause and not promoted():
            await runner.do(rollout.pause, until=promoted)
            await runner.do(rollout.await_ready)
        await runner.do(rollout.switch)
        await runner.do(drain.await_endpoints)  # traffic has left the old cluster
    elif not runner.op.roll.final:
        await runner.do(rollout.await_deployed)
    if request and request.bake and not runner.op.roll.final:
        await runner.do(rollout.bake)
    if runner.op.roll.leaving:
        await runner.do(drain.drain)  # its requests have finished
    await finish_roll(runner)


async def finish_roll(runner: Runner) -> None:
    """From the commit point on: deletes whichever cluster has lost its traffic."""
    runner.commit()
    if runner.op.roll.effect == "new cluster":
        await runner.do(retire.choose_clusters_to_delete)
        await runner.do(suspend.tear_down)
    if not runner.op.roll.back:
        await runner.do(rollout.remember)


async def go_back(runner: Runner) -> None:
    """If the new cluster has had traffic, it gets the care that the old one would have."""
    if not runner.op.plan.roll:
        return
    await runner.do(retire.turn_back)
    if runner.op.roll.leaving and not runner.op.plan.stop:
        await runner.do(drain.await_endpoints)
    if runner.op.roll.leaving and not runner.op.plan.stop:
        await runner.do(drain.drain)
    await finish_roll(runner)
