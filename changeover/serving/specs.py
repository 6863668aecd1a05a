"""A rollout's specs, before and after, and how to tell our own writes from someone else's."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

from changeover import names
from changeover.api.errors import Superseded
from changeover.execution.context import Context
from changeover.kinds import rayservice
from changeover.kube import secrets
from changeover.kube.snapshot import Gone, target_query
from changeover.kube.view import View
from changeover.objects import Obj, managers, merge_patch
from changeover.plans import serve, spelling

KUBERAY_SECONDS = 10.0
"""How long we wait for KubeRay to react before taking it to be down."""


def has_spec(service: Obj, *specs: Obj) -> bool:
    """Whether its spec is one of these, however KubeRay or anyone else has spelled it since."""
    return service["spec"] in specs or spelling.canonical(service["spec"]) in map(spelling.canonical, specs)


async def await_observed(ctx: Context) -> Obj:
    """The RayService, once KubeRay has seen its spec or is plainly not running."""
    service: Obj = {}

    async def seen(view: View) -> str | None:
        service.update(await ctx.target(view))
        return None if rayservice.observed(service) else "waiting for KubeRay"

    await ctx.until(seen, KUBERAY_SECONDS)
    return service


@dataclass
class Specs:
    before: Obj
    after: Obj
    in_steps: bool = False
    """If so, the new cluster starts with no workers."""

    @classmethod
    async def load(cls, ctx: Context) -> Self:
        stored = await secrets.load(ctx.kube, ctx.op.namespace, ctx.op.uid, "specs")
        if not stored:
            await ctx.target()
            raise Superseded("the Secret that holds its specs was deleted")
        return cls(json.loads(stored["before"]), json.loads(stored["after"]), stored.get("steps") == "true")

    async def save(self, ctx: Context, service: Obj) -> None:
        values = {
            "before": json.dumps(self.before),
            "after": json.dumps(self.after),
            "steps": json.dumps(self.in_steps),
        }
        await secrets.save(ctx.kube, service, "specs", values)

    async def remember(self, ctx: Context) -> None:
        """Keeps the old spec for `changeover undo`."""
        await secrets.save(ctx.kube, await ctx.target(), "specs", {"previous": json.dumps(self.before)})

    def __post_init__(self) -> None:
        # The new cluster's spec, with no Serve config that KubeRay could send to the serving cluster by mistake.
        self.withheld = serve.withheld(self.before, self.after, without_workers=self.in_steps)
        self.gated = serve.with_gate(self.after)
        # The old spec, but with KubeRay told to make no cluster for it.
        self.frozen = self.before | {"upgradeStrategy": {"type": "None"}}

    def include(self, service: Obj) -> bool:
        return has_spec(service, self.before, self.withheld, self.gated, self.after, self.frozen)

    def check(self, service: Obj) -> None:
        if not self.include(service):
            who = next((m for m in managers(service, "spec") if m != names.MANAGER), "someone")
            raise Superseded(f"{who} changed its spec meanwhile")

    async def shut_gate(self, ctx: Context, replacing: Obj) -> None:
        """KubeRay sends the Serve config to the pending cluster, or else to the serving one. So there must be one."""
        await self.apply(ctx, self.gated, lambda now: has_spec(now, replacing) and bool(rayservice.pending(now)))

    async def apply(self, ctx: Context, spec: Obj, only_if: Callable[[Obj], bool] = bool) -> Obj:
        """`only_if` judges the very version of the RayService that is patched."""

        def change(service: Obj) -> Obj | None:
            self.check(service)
            if has_spec(service, spec) or not only_if(service):
                return None
            return {"spec": merge_patch(service["spec"], spec)}

        service = await ctx.kube.edit(target_query(ctx.op.target, ctx.op.namespace), ctx.op.uid, change)
        if not service:
            raise Gone
        return service
