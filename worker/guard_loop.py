"""Keeps the guard's finalizers in place, and starts `Guard` when someone else changes a guarded object."""

import time
from collections.abc import Callable

from temporalio.client import Client

from changeover import names
from changeover.api.requests import Guard
from changeover.kinds import KINDS, Snapshot, kind_of, ray
from changeover.kube.client import Kube
from changeover.kube.view import View
from changeover.lock import lease, sweep
from changeover.objects import Obj, Query, controller, deleting, finalizers, namespace, ref, uid
from changeover.plans.guard import GUARDED
from changeover.worker.loop import Loop

RETRY_SECONDS = 60.0


class GuardLoop(Loop):
    def __init__(
        self, kube: Kube, client: Client, task_queue: str, scopes: Callable[[], list[str]], cap: float
    ) -> None:
        super().__init__(kube, client, task_queue, scopes)
        self.cap = cap
        self._first_seen: dict[str, float] = {}
        self._not_before: dict[str, float] = {}

    async def _list(self, view: View, kind: str, labels: str = "") -> list[Obj]:
        return [obj for scope in self.scopes() for obj in await view.list(Query(kind, scope, labels=labels))]

    async def round(self, view: View) -> None:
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
            elif not wanted and await sweep.guard_is_done(self.kube, cluster, self.cap):
                await sweep.set_guard(self.kube, cluster, False)
        parts: dict[str, list[Obj]] = {}
        for part in clusters + (await self._list(view, "JobSet") if "TrainJob" in kinds else []):
            parts.setdefault(controller(part).get("uid", ""), []).append(part)
        causes = [(t, kind_of(t["kind"]).unattended(Snapshot(t, parts.get(uid(t), [])))) for t in targets]
        self._first_seen = {c: self._first_seen.get(c, time.monotonic()) for _, c in causes if c}
        self._not_before = {cause: when for cause, when in self._not_before.items() if cause in self._first_seen}
        for target, cause in causes:
            if cause:
                await self._start_guard(target, cause)
        await view.changed(1)

    async def _start_guard(self, target: Obj, cause: str) -> None:
        due = self._not_before.get(cause, self._first_seen[cause] + 4 * kind_of(target["kind"]).patience)
        if time.monotonic() < due:
            return
        record = await lease.read(self.kube, namespace(target), uid(target))
        if record and record.holder:  # the change is an operation's of ours, or is already being guarded
            self._not_before[cause] = time.monotonic() + 1
            return
        request = Guard(target=ref(target), namespace=namespace(target), uid=uid(target), by="guard", cap=self.cap)
        name = f"{request.namespace}/{request.target}/guard-{cause}"
        await self.start_workflow("Guard", name, request.json_value(), f"guard {request.target} in {request.namespace}")
        self._not_before[cause] = time.monotonic() + RETRY_SECONDS
