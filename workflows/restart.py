"""Restart: a suspend and a resume under one lock, or for a RayService, a rollout of the same spec."""

from typing import Any

from temporalio import workflow

from changeover.api import requests
from changeover.workflows.operation import OperationWorkflow
from changeover.workflows.resume import start
from changeover.workflows.rollout import go_back, roll
from changeover.workflows.runner import Runner
from changeover.workflows.suspend import stop, undo_stop


@workflow.defn(name="Restart", sandboxed=False)
class Restart(OperationWorkflow):
    @workflow.run
    async def run(self, *request: Any) -> dict[str, Any]:
        return await self.operate(requests.Restart, request, restart, undo=undo_roll_or_stop)


async def restart(runner: Runner) -> None:
    if runner.op.plan.roll:
        await roll(runner)
        return
    if runner.op.plan.stop:
        await stop(runner)
    await start(runner)


async def undo_roll_or_stop(runner: Runner) -> None:
    await (go_back if runner.op.plan.roll else undo_stop)(runner)
