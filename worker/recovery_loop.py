"""Starts `Recover` for each operation that has a lock and no workflow, and wakes the next in line for a free lock."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial

from temporalio.client import WorkflowExecutionStatus
from temporalio.service import RPCError, RPCStatusCode
from temporalio.worker import Worker

from changeover.kube.client import Kube
from changeover.kube.view import View
from changeover.lock import lease, queue
from changeover.lock.record import Claim
from changeover.objects import Obj, Query, namespace, query, uid
from changeover.worker.loop import Loop


def _version(obj: Obj) -> tuple[str, str]:
    return uid(obj), obj["metadata"]["resourceVersion"]


class RecoveryLoop(Loop):
    name = "recovery"
    oldest = 0.0
    """The age of the oldest operation that has a lock."""

    def __init__(self, kube: Kube, worker: Worker, scope: str, on_old_format: Callable[[], None]) -> None:
        super().__init__(kube, worker, scope)
        self._on_old_format = on_old_format
        self._versions: set[tuple[str, str]] = set()
        """Of the busy Leases in the last round. One that has been written since plainly has a workflow."""

    async def round(self, view: View) -> None:
        self._ages: list[float] = []
        try:
            busy = await view.list(Query("Lease", self.scope, labels=lease.BUSY))
            for obj in busy:
                await self.attempt(obj, partial(self._look_after, obj))
            self._versions = set(map(_version, busy))
        finally:
            self.oldest = max(self._ages, default=0)

    async def _look_after(self, obj: Obj) -> None:
        record, now = lease.record_on(obj), self.kube.now()
        if lease.has_format_1(obj):
            self._on_old_format()
        if dead := [claim.run_id for claim in record.queue if await self._is_dead(claim)]:
            await lease.update(self.kube, query(obj), lambda fresh: fresh.drop_from_queue(dead))
        elif not record.holder and (first := queue.next_in_line(record, now)) and first.idle_seconds > 1:
            with suppress(RPCError):  # it may be on another Temporal, whose own workers wake it
                await self.worker.client.get_workflow_handle(first.workflow_id, run_id=first.run_id).signal("wake")
        if not (holder := record.holder):
            return
        self._ages.append((now - (holder.claim.joined or now)).total_seconds())
        if _version(obj) in self._versions and await self._is_dead(holder.claim):
            # The list may be a moment old, and a workflow that ended well has left by now.
            fresh = await lease.read(self.kube, namespace(obj), lease.target_uid(obj))
            if fresh and fresh.is_held_by(holder.claim):
                orphan = lease.orphan(obj, holder)
                name = f"{orphan.namespace}/{orphan.target}/recover-{orphan.run_id}"
                await self.start_workflow("Recover", name, orphan, f"recover {orphan.action} {orphan.target}")

    async def _is_dead(self, claim: Claim) -> bool:
        """A workflow on another Temporal server is known only by whether it renews its claim."""
        client = self.worker.client
        try:
            run = await client.get_workflow_handle(claim.workflow_id, run_id=claim.run_id).describe()
            if run.status == WorkflowExecutionStatus.RUNNING:
                return False
            # After a reset or an upgrade a later run goes on with it, and cleans up after this one.
            latest = await client.get_workflow_handle(claim.workflow_id).describe()
        except RPCError as error:
            return error.status == RPCStatusCode.NOT_FOUND and claim.expired(self.kube.now())
        return not (latest.status == WorkflowExecutionStatus.RUNNING and latest.raw_info.first_run_id == claim.id)
