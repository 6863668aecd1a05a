"""Finishes or undoes an operation whose workflow has closed, by the cleanups in its lock."""

from temporalio import workflow

from changeover.workflows.operation import OperationWorkflow, own_claim

with workflow.unsafe.imports_passed_through():
    from changeover.activities import cleanup, lock
    from changeover.api.results import Result
    from changeover.lock.held import LockLost
    from changeover.lock.record import Orphan


@workflow.defn(name="Recover")
class Recover(OperationWorkflow):
    @workflow.run
    async def run(self, orphan: Orphan) -> Result:
        self.begin(orphan.operation(own_claim()))
        try:
            outcome = await self.do(cleanup.recover, orphan)
        except LockLost:
            self.result.outcome, self.result.summary = "unchanged", "someone else has recovered it"
            return self.result
        await self.do(lock.release_lock, outcome)
        return outcome.result
