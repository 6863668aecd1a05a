"""Deletes a cluster's pods quickly, behind our finalizer; and detaches a cluster from KubeRay's deletion timer."""

import asyncio

from changeover import names
from changeover.execution.context import Context
from changeover.kinds import pods, ray
from changeover.kube.client import Kube, in_batches
from changeover.kube.view import View
from changeover.objects import Obj, controller, deleting, finalizers, label, query, ref, uid
from changeover.records import ObjectRef
from changeover.words import count, some

SHORT_GRACE = 1  # never 0, which would hide pods that still run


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


async def delete_pods(kube: Kube, owners: list[Obj], listed: list[Obj]) -> None:
    """Deletes these owners' pods. Only a pod's first delete sets its grace, so we must be first."""
    groups = {uid(o): ray.groups(o["spec"]) if o["kind"] == "RayCluster" else {} for o in owners}

    async def delete(pod: Obj) -> None:
        group = groups[controller(pod)["uid"]].get(label(pod, ray.GROUP))
        own = pods.needs_its_grace(pod) or (group and "terminationGracePeriodSeconds" in group["template"]["spec"])
        await kube.delete(query(pod), uid(pod), gracePeriodSeconds=pods.grace(pod) if own else SHORT_GRACE)

    await in_batches(delete(pod) for pod in listed if controller(pod).get("uid") in groups and not deleting(pod))


def left_over(ctx: Context, listed: list[Obj]) -> str | None:
    why = some(pods.why_not_gone(pod, ctx.kube.now()) for pod in listed)
    return f"waiting for {count(len(listed), 'pod')} to go: {why}" if listed else None


async def delete_with_pods(ctx: Context, held: list[ObjectRef], selectors: list[str]) -> list[Obj]:
    """Deletes these owners and then their pods. When no pod is left it returns the owners, with our finalizer on."""
    owners = [obj for obj in await asyncio.gather(*(add_finalizer(ctx, owner) for owner in held)) if obj]
    await in_batches(ctx.kube.delete(query(obj), uid(obj)) for obj in owners if not deleting(obj))
    deleted: set[str] = set()

    async def gone(view: View) -> str | None:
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
