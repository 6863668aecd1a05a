"""Removes the finalizers, labels and gates that no operation answers for: the guard's, and any that lost its Lease."""

from contextlib import suppress

from changeover import names
from changeover.kinds import Snapshot, kind_of, ray, rayservice
from changeover.kube import traffic_split
from changeover.kube.client import ApiError, Kube
from changeover.kube.snapshot import snapshot
from changeover.lock import budget, lease, rejection
from changeover.lock.problems import Report, isolated
from changeover.objects import (
    Obj,
    Query,
    age,
    controller,
    deleting,
    finalizers,
    label,
    merge_patch,
    namespace,
    query,
    ref,
    uid,
)
from changeover.plans import serve
from changeover.plans.guard import guarded
from changeover.ray.dashboard import Ray


async def remove_our_marks(kube: Kube, where: Query, pinned: str, seen: Obj | None = None) -> Obj | None:
    """Takes our finalizer and label off, and returns what is left. A live cluster keeps the guard's finalizer."""

    def change(obj: Obj) -> Obj | None:
        ours = (names.HOLD, names.GUARD) if deleting(obj) else (names.HOLD,)
        rest = [finalizer for finalizer in finalizers(obj) if finalizer not in ours]
        if rest == finalizers(obj) and not label(obj, names.HOLD):
            return None
        origin = {ray.ORIGIN: controller(obj)["name"]} if controller(obj).get("kind") == "RayService" else {}
        return {"metadata": {"finalizers": rest, "labels": {names.HOLD: None, **origin}}}

    return await kube.edit(where, pinned, change, seen)


async def set_guard(kube: Kube, cluster: Obj, wanted: bool) -> None:
    """Puts the guard's finalizer on a RayCluster, or takes it off."""

    def change(obj: Obj) -> Obj | None:
        if (names.GUARD in finalizers(obj)) == wanted or (wanted and deleting(obj)):
            return None
        others = [finalizer for finalizer in finalizers(obj) if finalizer != names.GUARD]
        labels = {names.GUARDED: "true" if wanted else None}
        return {"metadata": {"finalizers": others + [names.GUARD] * wanted, "labels": labels}}

    await kube.edit(query(cluster), uid(cluster), change, cluster)


async def _working(kube: Kube, namespace: str, target: str) -> bool:
    record = await lease.read(kube, namespace, target)
    return bool(record and record.holder)


async def guard_is_done(kube: Kube, cluster: Obj, cap: float) -> bool:
    """Whether the guard has no more use for a cluster. Read live: a cached job may not show Suspending yet."""
    owner = controller(cluster)
    job = await kube.get(Query("RayJob", namespace(cluster), owner["name"]), owner["uid"]) if owner else None
    if not job or deleting(job) or not guarded(job):
        return True
    if not deleting(cluster):
        return False
    if not kind_of("rayjob").unattended(Snapshot(job, [cluster])):
        return True
    late = age(cluster["metadata"]["deletionTimestamp"], kube.now()) > cap
    return late and not await _working(kube, namespace(cluster), uid(job))


async def sweep(
    kube: Kube,
    scope: str,
    cap: float,
    report: Report,
    *,
    everything: bool = False,
    locked_too: bool = False,
    only: str | None = None,
) -> list[str]:
    """Removes what is no longer needed, and says what that was. `only` is one target's UID.

    `everything` also removes gates, and guard's finalizers that are still of use; `locked_too`, even those of a job
    that an operation is working on.
    """
    sweeper = _Sweeper(kube, scope, report, only)
    await sweeper.finalizers()
    await sweeper.guards(cap, everything=everything, locked_too=locked_too)
    await sweeper.rejections(regardless=everything or bool(only))
    await sweeper.canaries()
    if everything or only:
        await sweeper.gates()
    return sweeper.released


async def sweep_budgets(kube: Kube, scope: str, cap: float, report: Report, *, everything: bool) -> list[str]:
    """Lifts those that have blocked a drain for too long, or with `everything` deletes them all."""
    released = []
    for each in await kube.list(Query(budget.KIND, scope, labels=names.BUDGET)):
        with isolated(report, namespace(each), ref(each)):
            if everything:
                await kube.delete(query(each), uid(each))
            if everything or await budget.lift_if_overdue(kube, each, cap):
                released.append(f"{ref(each)} in {namespace(each)}")
    return released


class _Sweeper:
    def __init__(self, kube: Kube, scope: str, report: Report, only: str | None) -> None:
        self.kube, self.scope, self.report, self.only = kube, scope, report, only
        self.released: list[str] = []

    async def _list(self, kind: str, labels: str = "") -> list[Obj]:
        return await self.kube.list(Query(kind, self.scope, labels=labels))

    async def _is_unattended(self, obj: Obj, target: str) -> bool:
        return self.only in (None, target) and not await _working(self.kube, namespace(obj), target)

    async def finalizers(self) -> None:
        for obj in [obj for kind in ("RayCluster", "Job", "Pod") for obj in await self._list(kind, names.HOLD)]:
            with isolated(self.report, namespace(obj), ref(obj)):
                if await self._is_unattended(obj, label(obj, names.HOLD)):
                    await remove_our_marks(self.kube, query(obj), uid(obj))
                    self.released.append(f"{ref(obj)} in {namespace(obj)}")

    async def guards(self, cap: float, *, everything: bool, locked_too: bool) -> None:
        for cluster in await self._list("RayCluster", names.GUARDED):
            if self.only not in (None, job := controller(cluster).get("uid", "")):
                continue
            with isolated(self.report, namespace(cluster), ref(cluster)):
                forced = everything and (locked_too or await self._is_unattended(cluster, job))
                if forced or await guard_is_done(self.kube, cluster, cap):
                    await set_guard(self.kube, cluster, False)
                    self.released.append(f"{ref(cluster)} in {namespace(cluster)}")

    async def rejections(self, *, regardless: bool) -> None:
        for cluster in await self._list("RayCluster", names.REJECTED):
            with isolated(self.report, namespace(cluster), ref(cluster)):
                wanted = self.only in (None, controller(cluster).get("uid"))
                if wanted and await rejection.end_if_due(self.kube, cluster, regardless=regardless):
                    self.released.append(f"the rejection of {ref(cluster)} in {namespace(cluster)}")

    async def canaries(self) -> None:
        split = {label(pod, names.TRAFFIC) for pod in await self._list("Pod", names.TRAFFIC)}
        for service in await self._list("RayService") if split else []:
            with isolated(self.report, namespace(service), ref(service)):
                if uid(service) in split and await self._is_unattended(service, uid(service)):
                    await traffic_split.end(self.kube, service)
                    self.released.append(f"the canary of {ref(service)} in {namespace(service)}")

    async def gates(self) -> None:
        for service in await self._list("RayService"):
            with isolated(self.report, namespace(service), ref(service)):
                if await self._is_unattended(service, uid(service)) and await _open_gate(self.kube, service):
                    self.released.append(f"the gate on {ref(service)} in {namespace(service)}")


async def ungate(kube: Kube, service: Obj) -> None:
    def change(obj: Obj) -> Obj | None:
        patch = merge_patch(obj["spec"], serve.without_gate(obj["spec"]))
        return {"spec": patch} if patch else None

    await kube.edit(query(service), uid(service), change)


async def _open_gate(kube: Kube, service: Obj) -> bool:
    if names.GATE in service["spec"].get("serveConfigV2", ""):
        await ungate(kube, service)
        return True
    if head := ray.head((await snapshot(kube, service)).pods, rayservice.pending(service)):
        with suppress(ApiError):
            return await (await Ray.connect(kube, head)).open_gate(service["spec"])
    return False
