"""Starts `Recover` for each operation that has a lock and no workflow."""

import asyncio
from contextlib import suppress

from temporalio.client import WorkflowExecutionStatus
from temporalio.service import RPCError, RPCStatusCode

from changeover import metrics
from changeover.api.errors import Refused
from changeover.kube.view import View
from changeover.lock import lease
from changeover.objects import Obj, Query, now, query
from changeover.records import Claim, LockRecord
from changeover.worker.loop import ROUND_SECONDS, Loop


class RecoveryLoop(Loop):
    async def round(self, view: View) -> None:
        oldest = 0.0
        for scope in self.scopes():
            for obj in await self.kube.list(Query("Lease", scope, labels=lease.BUSY)):
                with suppress(Refused):  # a newer release's record is for a newer worker
                    oldest = max(oldest, await self._recover_if_orphaned(obj, LockRecord.on(obj)))
        metrics.OLDEST_HOLD.set(oldest)
        await asyncio.sleep(ROUND_SECONDS)

    async def _recover_if_orphaned(self, obj: Obj, record: LockRecord) -> float:
        """Returns the age of the hold."""
        if dead := [ticket.run_id for ticket in record.queue if await self._dead(ticket)]:
            await lease.update(self.kube, query(obj), lambda fresh: lease.drop(fresh, dead))
        if not (op := record.holder):
            return 0
        if await self._dead(op.ticket):
            # The list may be a moment old, and a workflow that ended well has left by now.
            fresh = await lease.read(self.kube, op.namespace, op.uid)
            if fresh and lease.holds(fresh, op):
                name = f"{op.namespace}/{op.result.target}/recover-{op.ticket.run_id}"
                await self.start_workflow(
                    "Recover", name, op.model_dump(mode="json"), f"recover {op.action} {op.result.target}"
                )
        return (now() - op.result.started_at).total_seconds()

    async def _dead(self, ticket: Claim) -> bool:
        """A workflow on another Temporal server is known only by whether it renews its ticket."""
        try:
            found = await self.client.get_workflow_handle(ticket.workflow_id, run_id=ticket.run_id).describe()
        except RPCError as error:
            return error.status == RPCStatusCode.NOT_FOUND and ticket.expired
        return found.status != WorkflowExecutionStatus.RUNNING
