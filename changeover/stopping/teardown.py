"""Deletes a cluster's pods quickly, behind our finalizer; and detaches a cluster from KubeRay's deletion timer."""

import asyncio

from changeover import names
from changeover.execution.context import Context
from changeover.kinds import pods, ray
from changeover.kube.client import ApiError, Kube, in_batches
from changeover.kube.view import View
from changeover.objects import Obj, Query, controller, deleting, finalizers, label, namespace, query, ref, uid
from changeover.records import ObjectRef
from changeover.words import count, some

SHORT_GRACE = 1  # never 0, which would hide pods that still run
ONE_CALL = range(3, 50)
"""For so many pods, one call is cheaper. The API server deletes them one after another, so for more it is slower."""


async def add_finalizer(ctx: Context, owner: ObjectRef, seen: Obj | None = None) -> Obj | None:
    """With our finalizer on it, a deleted owner is ignored by its operator and its pods are left to us."""

    def change(obj: Obj) -> Obj | None:
        if names.HOLD in finalizers(obj) or deleting(obj):
            return None
        return {"metadata": {"finalizers": [*finalizers(obj), names.HOLD], "labels": {names.HOLD: ctx.op.uid}}}

    return await ctx.kube.edit(ctx.op.query(owner), owner.uid, change, seen)


async def detach(ctx: Context, cluster: ObjectRef) -> None:
    """Without its origin label, a RayService's cluster is never seen by KubeRay's deletion timer."""
    labels = {"metadata": {"labels": {ray.ORIGIN: None, names.HOLD: ctx.op.uid}}}
    await ctx.kube.edit(ctx.op.query(cluster), cluster.uid, lambda obj: labels if label(obj, ray.ORIGIN) else None)


def _grace(owners: dict[str, Obj], pod: Obj) -> int | None:
    """None if the pod is not for us to delete."""
    if deleting(pod) or not (owner := owners.get(controller(pod).get("uid", ""))):
        return None
    group = ray.groups(owner["spec"]).get(label(pod, ray.GROUP)) if owner["kind"] == "RayCluster" else None
    own = pods.needs_its_grace(pod) or (group and "terminationGracePeriodSeconds" in group["template"]["spec"])
    return pods.grace(pod) if own else SHORT_GRACE


async def delete_pods(kube: Kube, owners: list[Obj], listed: list[Obj]) -> None:
    """Deletes these owners' pods. Only a pod's first delete sets its grace, so we must be first."""
    by_uid = {uid(owner): owner for owner in owners}
    graces = ((pod, _grace(by_uid, pod)) for pod in listed)
    await in_batches(
        kube.delete(query(p), uid(p), gracePeriodSeconds=grace) for p, grace in graces if grace is not None
    )


async def _delete_in_one_call(kube: Kube, owners: list[Obj], listed: list[Obj], selector: str) -> set[str]:
    """If all that the selector lists are to go at once. The owners must be kept by our finalizer, with their names."""
    by_uid = {uid(owner): owner for owner in owners if names.HOLD in finalizers(owner)}
    if len(listed) not in ONE_CALL or any(_grace(by_uid, pod) != SHORT_GRACE for pod in listed):
        return set()
    try:
        return await kube.delete_all(
            Query("Pod", namespace(listed[0]), labels=selector), gracePeriodSeconds=SHORT_GRACE
        )
    except ApiError as error:
        if error.transient:
            raise
        return set()  # a person's own role may lack that verb


def left_over(ctx: Context, listed: list[Obj]) -> str | None:
    why = some(pods.why_not_gone(pod, ctx.kube.now()) for pod in listed)
    return f"waiting for {count(len(listed), 'pod')} to go: {why}" if listed else None


async def _delete_owner(kube: Kube, owner: Obj) -> Obj:
    return owner if deleting(owner) else await kube.delete(query(owner), uid(owner)) or owner


async def delete_with_pods(ctx: Context, held: list[ObjectRef], selectors: list[str]) -> list[Obj]:
    """Deletes these owners and then their pods. When no pod is left it returns the owners, with our finalizer on."""
    owners = [obj for obj in await asyncio.gather(*(add_finalizer(ctx, owner) for owner in held)) if obj]
    owners = await asyncio.gather(*(_delete_owner(ctx.kube, owner) for owner in owners))
    deleted: set[str] = set()

    async def gone(view: View) -> str | None:
        for selector in selectors if not deleted else []:
            deleted.update(await _delete_in_one_call(ctx.kube, owners, await ctx.pods([selector], view), selector))
        listed = await ctx.pods(selectors, view)
        await delete_pods(ctx.kube, owners, [pod for pod in listed if uid(pod) not in deleted])
        deleted.update(map(uid, listed))
        return left_over(ctx, listed)

    await ctx.until(gone)
    return owners


async def await_owners_gone(ctx: Context, owners: list[Obj]) -> None:
    """For those that someone else's finalizer still keeps."""

    async def gone(view: View) -> str | None:
        for owner in owners:
            for obj in (obj for obj in await view.list(query(owner)) if uid(obj) == uid(owner)):
                return f"the pods are gone; {ref(obj)} waits for the finalizer {', '.join(finalizers(obj))}"
        return None

    await ctx.until(gone)
