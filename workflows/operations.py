"""The workflow types that act on one object. Their steps are in `sequences`."""

from typing import Any

from temporalio import workflow

from changeover.api import requests
from changeover.workflows import sequences
from changeover.workflows.runner import Runner
from changeover.workflows.temporal import operate


@workflow.defn(name="Suspend", sandboxed=False)
class Suspend:
    @workflow.run
    async def run(self, *request: Any) -> dict[str, Any]:
        return await operate(requests.Suspend, request, sequences.stop)


@workflow.defn(name="Resume", sandboxed=False)
class Resume:
    @workflow.run
    async def run(self, *request: Any) -> dict[str, Any]:
        return await operate(requests.Resume, request, sequences.start)


@workflow.defn(name="Restart", sandboxed=False)
class Restart:
    @workflow.run
    async def run(self, *request: Any) -> dict[str, Any]:
        return await operate(requests.Restart, request, self.restart)

    async def restart(self, runner: Runner) -> None:
        if runner.op.plan.roll:
            await sequences.roll(runner)
        if runner.op.plan.stop and not runner.op.plan.roll:
            await sequences.stop(runner)
        if runner.op.plan.start:
            await sequences.start(runner)


@workflow.defn(name="Rollout", sandboxed=False)
class Rollout:
    promoted = False

    @workflow.run
    async def run(self, *request: Any) -> dict[str, Any]:
        return await operate(requests.Rollout, request, lambda runner: sequences.roll(runner, lambda: self.promoted))

    @workflow.signal
    def promote(self, *_: Any) -> None:
        self.promoted = True


@workflow.defn(name="Guard", sandboxed=False)
class Guard:
    @workflow.run
    async def run(self, *request: Any) -> dict[str, Any]:
        return await operate(requests.Guard, request, self.guard)

    async def guard(self, runner: Runner) -> None:
        if runner.op.plan.roll:
            await sequences.roll(runner)
        elif runner.op.plan.stop:
            await sequences.stop_for_guard(runner)
        else:
            await sequences.unsuspend(runner)
            runner.op.result.summary = "its JobSet was made to follow it"
