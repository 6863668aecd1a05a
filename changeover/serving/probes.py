"""The user's own check of the new pods."""

import asyncio
from typing import Self

from changeover.api.errors import Failed
from changeover.api.requests import Checks
from changeover.execution.context import Context
from changeover.kube import secrets
from changeover.kube.client import ApiError, Call, Kube
from changeover.objects import Obj, name
from changeover.plans import guard
from changeover.ray.dashboard import ask_serve
from changeover.records import Roll
from changeover.words import some

STRIKES = 3
"""Failures in a row, a second apart, that fail a rollout."""


class Prober:
    def __init__(self, kube: Kube, checks: Checks) -> None:
        self._kube, self._checks, self._strikes = kube, checks, 0

    @classmethod
    async def load(cls, ctx: Context, roll: Roll) -> Self:
        """With the probe's body and headers, which a plan leaves out since they may hold secrets."""
        if not roll.ours:
            return cls(ctx.kube, guard.checks(await ctx.target()))
        staged = await secrets.staged_fields(ctx.kube, ctx.op.namespace, roll.staged)
        private = {field: value for field, value in staged.items() if field in Checks.model_fields}
        return cls(ctx.kube, Checks.parse(roll.checks.json_value() | private))

    async def check(self, serving: list[Obj], trouble: str = "") -> str | None:
        """None if all is well. Raises Failed at the last strike."""
        if not trouble and self._checks.probe:
            trouble = some(filter(None, await asyncio.gather(*map(self._probe, serving))))
        self._strikes = self._strikes + 1 if trouble else 0
        if self._strikes >= STRIKES:
            raise Failed(trouble)
        if trouble:
            await asyncio.sleep(1)
        return trouble or None

    async def _probe(self, pod: Obj) -> str | None:
        checks = self._checks
        assert checks.probe
        headers = {key: value.strip() for key, _, value in (h.partition(":") for h in checks.probe_header)}
        body = checks.probe_body.encode() if checks.probe_body else None
        what = f"probe {checks.probe_method} {checks.probe.partition('?')[0]} on pod {name(pod)}"
        try:
            call = Call(checks.probe_method, checks.probe, body, headers=headers, timeout=30)
            status = await ask_serve(self._kube, pod, call)
        except ApiError as error:
            if error.status in (0, 429):  # the API server's own trouble says nothing of the pod
                raise
            return f"{what} got no answer (HTTP {error.status} from the API server)"
        return None if status == checks.probe_status else f"{what} returned {status}, not {checks.probe_status}"
