"""Keeps the guard's finalizers in place, and starts `Guard` when someone else changes a guarded object."""

import time
from functools import partial

from temporalio.worker import Worker

from changeover import names
from changeover.api.requests import Guard
from changeover.kinds import KINDS, Snapshot, kind_of, ray
from changeover.kube.client import Kube
from changeover.kube.view import View
from changeover.lock import lease, rejection, sweep
from changeover.objects import Obj, Query, controller, deleting, finalizers, namespace, ref, uid
from changeover.plans.guard import GUARDED
from changeover.worker.loop import Loop

RETRY_SECONDS = 60.0


class GuardLoop(Loop):
    name = "guard"

    def __init__(self, kube: Kube, worker: Worker, scope: str, cap: float) -> None:
        super().__init__(kube, worker, scope)
        self.cap = cap
        self._not_before: dict[str, float] = {}

    async def _list(self, view: View, kind: str, labels: str = "") -> list[Obj]:
        return await view.list(Query(kind, self.scope, labels=labels))

    async def round(self, view: View) -> None:
        targets = [
            obj for kind in KINDS.values() if kind.can_be_guarded for obj in await self._list(view, kind.name, GUARDED)
        ]
        kinds, owners = {target["kind"] for target in targets}, {uid(target) for target in targets}
        labels = "ray.io/originated-from-crd=RayJob" if "RayJob" in kinds else names.GUARDED
        clusters = await self._list(view, "RayCluster", labels)
        parts: dict[str, list[Obj]] = {}
        for part in clusters + (await self._list(view, "JobSet") if "TrainJob" in kinds else []):
            parts.setdefault(controller(part).get("uid", ""), []).append(part)
        causes: set[str] = set()
        rejected = await self._list(view, "RayCluster", names.REJECTED)
        for cluster in rejected:
            await self.attempt(cluster, partial(self._end_rejection, cluster, targets))
        held_back = {controller(cluster).get("uid") for cluster in rejected}

        async def check(target: Obj) -> None:
            if cause := kind_of(target["kind"]).unattended(Snapshot(target, parts.get(uid(target), []))):
                causes.add(cause)
                await self._start_guard(target, cause)

        for target in (target for target in targets if uid(target) not in held_back):
            await self.attempt(target, partial(check, target))
        self._not_before = {cause: when for cause, when in self._not_before.items() if cause in causes}
        for cluster in clusters:
            await self.attempt(cluster, partial(self._set_finalizer, cluster, owners))

    async def pause(self, view: View) -> None:
        await view.changed(1)

    async def _end_rejection(self, cluster: Obj, guarded: list[Obj]) -> None:
        if not any(rejection.stands(cluster, service) for service in guarded):  # which saves a read in each round
            await rejection.end_if_due(self.kube, cluster)

    async def _set_finalizer(self, cluster: Obj, owners: set[str]) -> None:
        wanted = controller(cluster).get("uid") in owners and not deleting(cluster)
        if names.GUARD not in finalizers(cluster):
            await sweep.set_guard(self.kube, cluster, wanted and not ray.uses_redis(cluster))
        elif not wanted and await sweep.guard_is_done(self.kube, cluster, self.cap):
            await sweep.set_guard(self.kube, cluster, False)

    async def _start_guard(self, target: Obj, cause: str) -> None:
        patience = 4 * kind_of(target["kind"]).patience
        if cause not in self._not_before and (namespace(target), ref(target)) in self.problems:
            patience = 0  # it was waited for before the attempt that failed
        due = self._not_before.setdefault(cause, time.monotonic() + patience)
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
