"""Judges the cluster that is to take the traffic, by its pods and by what Ray Serve says."""

import time
from contextlib import suppress
from typing import Self

from changeover import names
from changeover.api.errors import Failed, Superseded
from changeover.execution.context import Context
from changeover.kinds import Snapshot, pods, ray, rayservice
from changeover.kube.client import ApiError
from changeover.kube.view import View
from changeover.lock.cleanups import GoBack
from changeover.objects import Obj, condition, dig, label, name
from changeover.plans import serve
from changeover.plans.guard import guarded
from changeover.plans.serve import Key
from changeover.ray.dashboard import Ray, RayError
from changeover.records import ObjectRef, Roll
from changeover.redaction import redact
from changeover.serving.specs import Specs, has_spec
from changeover.words import some

NAMING_SECONDS = 60.0
"""How long KubeRay has to name a new cluster."""
RESEND_SECONDS = 2.0
UNDEPLOYED_SECONDS = 30.0
"""KubeRay only logs a configuration that Ray rejects. After this long we send it ourselves, to learn that."""


async def remove_gate(ctx: Context, cluster: ObjectRef, service: Obj) -> None:
    """Takes it out of Ray. For a gate that is not in the spec."""
    if found := await ctx.reach(cluster):
        await found.open_gate(service["spec"])


class Candidate:
    """The cluster that is to take the traffic, and what it still lacks."""

    def __init__(self, ctx: Context, roll: Roll, cluster: ObjectRef | None, specs: Specs | None) -> None:
        self.ctx, self.roll, self.cluster, self.specs = ctx, roll, cluster, specs
        self.serving: list[Obj] = []
        self.endpoints = 1
        self._naming_seconds = min(NAMING_SECONDS, self.roll.ready_timeout / 2)
        self._ray: Ray | None = None
        self._reached = self._deployed = self._old_checked = float("-inf")

    @classmethod
    async def load(cls, ctx: Context, roll: Roll, cluster: ObjectRef | None = None) -> Self:
        back = ctx.lock.holder.owed(GoBack)
        return cls(ctx, roll, cluster or (back.new if back else None), await Specs.load(ctx) if roll.ours else None)

    async def look(self, view: View) -> Snapshot:
        """Raises Superseded if the rollout is no longer the one that we began."""
        s = await self.ctx.look(view)
        if self.specs:
            self.specs.check(s.target)
            if has_spec(s.target, self.specs.before):
                raise Superseded("someone put the old spec back")
        elif not guarded(s.target):
            raise Superseded(f"its {names.GUARD} label was removed")
        in_use = (rayservice.pending(s.target), rayservice.active(s.target))
        if self.cluster and self.cluster.name not in in_use:
            raise Superseded(f"KubeRay has given {self.cluster.name} up")
        if condition(s.target, "Ready").get("reason") == "ValidationFailed":
            raise Failed(f"KubeRay rejects the spec: {redact(condition(s.target, 'Ready')['message'], s.target)}")
        if self.specs and self.cluster and self.cluster.name == rayservice.pending(s.target):
            await self._keep_old_cluster_serving(s, self.specs, self.cluster)
        return s

    async def _keep_old_cluster_serving(self, s: Snapshot, specs: Specs, new: ObjectRef) -> None:
        """A head that is replaced has no applications, and KubeRay sends them only to the pending cluster."""
        head, began = ray.head(s.pods, self.roll.old.name), next((c for c in s.parts if name(c) == new.name), None)
        if not (head and began and pods.ready(head)) or time.monotonic() - self._old_checked < RESEND_SECONDS:
            return
        is_new = head["metadata"]["creationTimestamp"] >= began["metadata"]["creationTimestamp"]
        if is_new or any(status["restartCount"] for status in pods.statuses(head)):
            self._old_checked = time.monotonic()
            with suppress(ApiError):
                if not (await (old := await Ray.connect(self.ctx.kube, head)).serve())["applications"]:
                    await old.deploy(serve.config(specs.before))

    async def behind_gate(self, view: View, *, warm: bool = True) -> str | None:
        """Without `warm`, it waits only until the new cluster exists and the gate is shut."""
        s = await self.look(view)
        if not self.cluster and (waiting := await self._find_cluster(s)):
            return waiting
        assert self.cluster
        if self.specs and has_spec(s.target, self.specs.withheld):
            await self.specs.shut_gate(self.ctx, replacing=self.specs.withheld)
            return "giving the new cluster its applications, and the gate"
        if not warm:
            return None
        if self.specs and not has_spec(s.target, self.specs.gated):
            return "the gate has been opened"  # so this attempt has been abandoned, and must not shut it
        if rayservice.active(s.target) == self.cluster.name:
            return None  # the guard came too late, and KubeRay has switched
        try:
            return await self._warm(s, self.cluster)
        except ApiError as error:
            return f"cannot ask Ray yet: {error}"

    async def _find_cluster(self, s: Snapshot) -> str | None:
        pending, active = rayservice.pending(s.target), rayservice.active(s.target)
        if not (self.roll.ours or pending) and active != self.roll.old.name:
            pending = active  # KubeRay made it and switched while no worker ran
        # With its Serve config withheld, KubeRay writes no status unless it names a new cluster.
        if not pending and (rayservice.observed(s.target) or self.ctx.left(self._naming_seconds) <= 0):
            raise Failed(
                "KubeRay made no new cluster: it sees no change that needs one, it is not running or has just been "
                "upgraded, or zero-downtime upgrades are off"
            )
        if not (cluster := next((c for c in s.parts if name(c) == pending), None)):
            return "waiting for KubeRay to make the new cluster"
        self.cluster = self.ctx.lock.owe(GoBack(roll=self.roll)).new = ObjectRef.of(cluster)
        await self.ctx.lock.save()
        return None

    async def _warm(self, s: Snapshot, cluster: ObjectRef) -> str | None:
        if waiting := await self._connect(s, cluster):
            return waiting
        assert self._ray
        status, config = (
            await self._ray.serve(),
            serve.gated(serve.config(serve.without_gate(s.target["spec"]))),
        )
        if not status["applications"]:
            if time.monotonic() - self._reached > UNDEPLOYED_SECONDS:
                await self.deploy(config)
            return "waiting for KubeRay to deploy the applications"
        old = await self.ctx.reach(self.roll.old) if serve.autoscaled(status) else None
        in_use = serve.replicas_in_use(await old.serve()) if old else {}
        cold = await self.warm_up(config, status, in_use, send=names.GATE not in status["applications"])
        return self.unready(s, cluster, status) or cold

    async def warm_up(self, config: Obj, status: Obj, in_use: dict[Key, int], *, send: bool = False) -> str | None:
        """Gives each autoscaled deployment the replicas that are in use, and at least one, to prove that it starts."""
        targets = serve.warm_targets(in_use, status)
        low = any(serve.least(status, key) < wanted for key, wanted in targets.items())
        if send or (low and time.monotonic() - self._deployed > RESEND_SECONDS):
            await self.deploy(serve.warmed(config, status, targets))
            return "shutting the gate, and warming up" if send else "warming up"
        return some(serve.short_of_replicas(status, targets)) or None

    async def _connect(self, s: Snapshot, cluster: ObjectRef) -> str | None:
        head = ray.head(s.pods, cluster.name)
        if not head or not pods.ready(head):
            return pods.why_not_ready(head) if head else f"{cluster.name} has no head pod yet"
        if not self._ray or name(self._ray.head) != name(head):
            self._ray, self._reached = await Ray.connect(self.ctx.kube, head), time.monotonic()
        return None

    async def status(self, s: Snapshot, cluster: ObjectRef) -> Obj:
        if waiting := await self._connect(s, cluster):
            raise ApiError(503, waiting)
        assert self._ray
        return await self._ray.serve()

    async def deploy(self, config: Obj) -> None:
        assert self._ray
        self._deployed = time.monotonic()
        try:
            await self._ray.deploy(config)
        except RayError as error:
            if error.status == 400:
                raise Failed("Ray rejects serveConfigV2; check it with `serve build` or `serve deploy`") from None
            raise

    def unready(self, s: Snapshot, cluster: ObjectRef, status: Obj) -> str | None:
        """Every pod that hosts a replica must be ready. A worker with none never is, so it does not count."""
        if failed := serve.in_status(status, "DEPLOY_FAILED"):
            raise Failed(redact(some(failed), s.target))
        own = [pod for pod in s.pods if label(pod, ray.CLUSTER) == cluster.name]
        excluded = ray.head(own, cluster.name) if s.target["spec"].get("excludeHeadPodFromServeSvc") else None
        self.serving = [pod for pod in own if pods.ready(pod) and pod is not excluded]
        if starting := serve.in_status(status, "NOT_STARTED", "DEPLOYING", "UNHEALTHY", "DELETING"):
            pending = [pods.why_not_ready(p) for p in own if pods.unscheduled(p) or pods.waiting_reason(p)]
            return redact(some([*pending, *starting]), s.target)
        hosting = [pod for pod in own if dig(pod, "status", "podIP") in serve.hosts(status)]
        if status.get("proxy_location") == "HeadOnly":  # a worker with no proxy never turns ready
            hosting = [pod for pod in own if pod is ray.head(own, cluster.name)]
        if waiting := some(pods.why_not_ready(pod) for pod in hosting if not pods.ready(pod)):
            return waiting
        self.endpoints = max(1, sum(pod is not excluded for pod in hosting))
        return None if self.serving else "no new pod can take traffic yet"
