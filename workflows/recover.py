"""Finishes or undoes an operation whose workflow has closed, from the record in its Lease."""

from typing import Any

from pydantic import ValidationError
from temporalio import workflow
from temporalio.exceptions import ApplicationError

from changeover.activities import rollout
from changeover.activities.lock import take_over
from changeover.records import Operation
from changeover.workflows.operation import InTemporal, ticket
from changeover.workflows.restart import undo_roll_or_stop
from changeover.workflows.resume import unsuspend
from changeover.workflows.rollout import finish_roll
from changeover.workflows.runner import Cancelled, Runner
from changeover.workflows.suspend import finish_stop


async def recover(runner: Runner) -> None:
    runner.commit()
    await runner.do(take_over)
    op = runner.op
    runner.op.note("its workflow had ended, and it was recovered from its Lease")
    if not op.committed:
        raise Cancelled("its workflow ended before the commit point, so it was undone")
    if op.plan.roll:
        if op.roll.final and not op.plan.stop:
            await runner.do(rollout.change)
        await finish_roll(runner)
    elif op.plan.stop and op.phase != "starting":
        await finish_stop(runner)
    if op.plan.start:
        await unsuspend(runner)
        runner.op.result.summary = "resumed; nobody waited for it to run"


@workflow.defn(name="Recover", sandboxed=False)
class Recover:
    @workflow.run
    async def run(self, *orphan: Any) -> dict[str, Any]:
        try:
            op = Operation.model_validate(*orphan)
        except (ValidationError, TypeError):
            raise ApplicationError("only workers start this; use `changeover release`", type="Refused") from None
        op.taken_from, op.ticket = op.ticket.run_id, ticket()
        return (await InTemporal(op).run(recover, undo_roll_or_stop)).model_dump(mode="json", exclude_none=True)
