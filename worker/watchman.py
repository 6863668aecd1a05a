"""The worker's background duties: recovering orphaned operations, and starting the guard.

Any number of workers may do this at once. A workflow's id is derived from its cause, so Temporal starts it once.
"""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress

from temporalio.client import Client, WorkflowExecutionStatus
from temporalio.common import WorkflowIDReusePolicy
from temporalio.exceptions import WorkflowAlreadyStartedError
from temporalio.service import RPCError, RPCStatusCode

from changeover import metrics, names
from changeover.api.errors import Refused
from changeover.api.requests import Guard
from changeover.kinds import KINDS, Snapshot, kind_of, ray
from changeover.kube.client import Kube
from changeover.kube.view import View
from changeover.lock import lease, sweep
from changeover.objects import Obj, Query, controller, deleting, finalizers, namespace, now, query, ref, uid
from changeover.plans.guard import GUARDED
from changeover.records import Claim, LockRecord

log = logging.getLogger(__name__)

ROUND_SECONDS = 2.0
RETRY_SECONDS = 60.0


class Watchman:
    def __init__(self, kube: Kube, client: Client, task_queue: str, scopes: Callable[[], list[str]]) -> None:
        self.kube, self.client, self.task_queue, self.scopes = kube, client, task_queue, scopes
        self._first_seen: dict[str, float] = {}
        self._not_before: dict[str, float] = {}

    async def forever(self, duty: Callable[[View], Awaitable[None]]) -> None:
        async with View(self.kube) as view:
            while True:
                try:
                    await duty(view)
                except Exception as error:
                    log.warning("cannot watch (is the worker limited to namespaces that it was not told?): %s", error)
                    await asyncio.sleep(ROUND_SECONDS)

    async def _list(self, view: View, kind: str, labels: str = "") -> list[Obj]:
        return [obj for scope in self.scopes() for obj in await view.list(Query(kind, scope, labels=labels))]

    async def recover(self, _: View) -> None:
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
                await self._start(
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

    async def guard(self, view: View, cap: float) -> None:
        targets = [
            obj for kind in KINDS.values() if kind.can_be_guarded for obj in await self._list(view, kind.name, GUARDED)
        ]
        kinds, owners = {target["kind"] for target in targets}, {uid(target) for target in targets}
        labels = "ray.io/originated-from-crd=RayJob" if "RayJob" in kinds else names.GUARDED
        clusters = await self._list(view, "RayCluster", labels)
        for cluster in clusters:
            wanted = controller(cluster).get("uid") in owners and not deleting(cluster)
            if names.GUARD not in finalizers(cluster):
                await sweep.set_guard(self.kube, cluster, wanted and not ray.uses_redis(cluster))
            elif not wanted and await sweep.guard_is_done(self.kube, cluster, cap):
                await sweep.set_guard(self.kube, cluster, False)
        parts: dict[str, list[Obj]] = {}
        for part in clusters + (await self._list(view, "JobSet") if "TrainJob" in kinds else []):
            parts.setdefault(controller(part).get("uid", ""), []).append(part)
        causes = [(t, kind_of(t["kind"]).unattended(Snapshot(t, parts.get(uid(t), [])))) for t in targets]
        self._first_seen = {c: self._first_seen.get(c, time.monotonic()) for _, c in causes if c}
        self._not_before = {cause: when for cause, when in self._not_before.items() if cause in self._first_seen}
        for target, cause in causes:
            if cause:
                await self._start_guard(target, cause, cap)
        await view.changed(1)

    async def _start_guard(self, target: Obj, cause: str, cap: float) -> None:
        due = self._not_before.get(cause, self._first_seen[cause] + 4 * kind_of(target["kind"]).patience)
        if time.monotonic() < due:
            return
        record = await lease.read(self.kube, namespace(target), uid(target))
        if record and record.holder:  # the change is an operation's of ours, or is already being guarded
            self._not_before[cause] = time.monotonic() + 1
            return
        request = Guard(target=ref(target), namespace=namespace(target), uid=uid(target), by="guard", cap=cap)
        name = f"{request.namespace}/{request.target}/guard-{cause}"
        await self._start("Guard", name, request.json_value(), f"guard {request.target} in {request.namespace}")
        self._not_before[cause] = time.monotonic() + RETRY_SECONDS

    async def _start(self, workflow: str, name: str, argument: object, summary: str) -> None:
        with suppress(WorkflowAlreadyStartedError):
            await self.client.start_workflow(
                workflow,
                argument,
                id=name,
                task_queue=self.task_queue,
                static_summary=summary,
                id_reuse_policy=WorkflowIDReusePolicy.ALLOW_DUPLICATE_FAILED_ONLY,
            )
            log.info("started %s", name)
