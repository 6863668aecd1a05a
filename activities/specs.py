"""A rollout's specs, before and after, and how to tell our own writes from someone else's."""

import json
from dataclasses import dataclass
from typing import Self

from changeover import names
from changeover.activities import secrets
from changeover.activities.snapshot import Gone, target_query
from changeover.activities.step import Context
from changeover.errors import Failed
from changeover.objects import Obj, managers, merge_patch
from changeover.plans import serve


class Superseded(Failed):
    """Someone else has changed the spec. We do not fight."""


@dataclass
class Specs:
    before: Obj
    after: Obj

    @classmethod
    async def load(cls, ctx: Context) -> Self:
        stored = await secrets.load(ctx.kube, ctx.op.namespace, ctx.op.uid, "specs")
        if not stored:
            await ctx.target()
            raise Superseded("the Secret that holds its specs was deleted")
        return cls(json.loads(stored["before"]), json.loads(stored["after"]))

    async def save(self, ctx: Context, service: Obj) -> None:
        values = {"before": json.dumps(self.before), "after": json.dumps(self.after)}
        await secrets.save(ctx.kube, service, "specs", values)

    async def remember(self, ctx: Context) -> None:
        """Keeps the old spec for `changeover undo`."""
        await secrets.save(ctx.kube, await ctx.target(), "specs", {"previous": json.dumps(self.before)})

    def __post_init__(self) -> None:
        self.gated = serve.with_gate(self.after)
        # The old spec, but with KubeRay told to make no cluster for it.
        self.frozen = self.before | {"upgradeStrategy": {"type": "None"}}

    def check(self, service: Obj) -> None:
        if service["spec"] not in (self.before, self.after, self.gated, self.frozen):
            who = next((m for m in managers(service, "spec") if m != names.MANAGER), "someone")
            raise Superseded(f"{who} changed its spec meanwhile")

    async def apply(self, ctx: Context, spec: Obj) -> Obj:
        def change(service: Obj) -> Obj | None:
            self.check(service)
            return None if service["spec"] == spec else {"spec": merge_patch(service["spec"], spec)}

        service = await ctx.kube.edit(target_query(ctx.op.result.target, ctx.op.namespace), ctx.op.uid, change)
        if not service:
            raise Gone
        return service
