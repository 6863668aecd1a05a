"""Starts `Recover` for each operation that has a lock and no workflow."""

from functools import partial

from temporalio.client import WorkflowExecutionStatus
from temporalio.service import RPCError, RPCStatusCode

from changeover.kube.view import View
from changeover.lock import lease
from changeover.objects import Obj, Query, now, query
from changeover.records import Claim, LockRecord
from changeover.worker.loop import Loop


class RecoveryLoop(Loop):
    name = "recovery"
    oldest = 0.0
    """The age of the oldest operation that has a lock."""

    async def round(self, view: View) -> None:
        self._ages: list[float] = []
        try:
            for obj in await self.kube.list(Query("Lease", self.scope, labels=lease.BUSY)):
                await self.attempt(obj, partial(self._recover_if_orphaned, obj))
        finally:
            self.oldest = max(self._ages, default=0)

    async def _recover_if_orphaned(self, obj: Obj) -> None:
        record = LockRecord.on(obj)
        if op := record.holder:
            self._ages.append((now() - op.result.started_at).total_seconds())
        if dead := [ticket.run_id for ticket in record.queue if await self._dead(ticket)]:
            await lease.update(self.kube, query(obj), lambda fresh: lease.drop(fresh, dead))
        if op and await self._dead(op.ticket):
            # The list may be a moment old, and a workflow that ended well has left by now.
            fresh = await lease.read(self.kube, op.namespace, op.uid)
            if fresh and lease.holds(fresh, op):
                name = f"{op.namespace}/{op.result.target}/recover-{op.ticket.run_id}"
                await self.start_workflow(
                    "Recover", name, op.model_dump(mode="json"), f"recover {op.action} {op.result.target}"
                )

    async def _dead(self, ticket: Claim) -> bool:
        """A workflow on another Temporal server is known only by whether it renews its ticket."""
        try:
            found = await self.worker.client.get_workflow_handle(ticket.workflow_id, run_id=ticket.run_id).describe()
        except RPCError as error:
            return error.status == RPCStatusCode.NOT_FOUND and ticket.expired
        return found.status != WorkflowExecutionStatus.RUNNING
