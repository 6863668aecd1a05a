"""One of the two clusters of a rollout in steps: what it holds, and the writes that change its size."""

import math
import time
from collections import Counter

from changeover.api.errors import Failed
from changeover.execution.context import Context
from changeover.kinds import Snapshot, pods, ray
from changeover.kube.client import ApiError
from changeover.objects import Obj, name, uid
from changeover.planner.stepping import is_divisible
from changeover.plans import serve
from changeover.plans.moves import Cluster
from changeover.plans.placement import NO_STATUS, Placement
from changeover.ray.dashboard import Ray
from changeover.records import ObjectRef, Size

RESEND_SECONDS = 2.0


async def set_counts(ctx: Context, cluster: ObjectRef, counts: dict[str, Obj]) -> None:
    """KubeRay compares a stored hash, which leaves these out, so it does not put them back."""

    def change(obj: Obj) -> Obj | None:
        groups = ray.with_counts(obj["spec"], counts)["workerGroupSpecs"]
        return None if groups == obj["spec"].get("workerGroupSpecs", []) else {"spec": {"workerGroupSpecs": groups}}

    await ctx.kube.edit(ctx.op.query(cluster), cluster.uid, change)


def exactly(workers: dict[str, int]) -> dict[str, Obj]:
    """Counts that leave Ray's autoscaler no choice."""
    return {group: {"replicas": n, "minReplicas": n, "maxReplicas": n} for group, n in workers.items()}


class Side:
    placement: Placement
    """As of the last `look`."""

    def __init__(self, ctx: Context, ref: ObjectRef, full: Size, config: Obj) -> None:
        self.ctx, self.ref, self.full, self.config = ctx, ref, full, config
        self.why_unknown: str | None = None
        """Set if Serve's status could not be read."""
        self._ray: Ray | None = None
        self._is_divisible: bool | None = None
        self._deployed_at = -math.inf

    async def look(self, s: Snapshot) -> None:
        if not (raycluster := next((part for part in s.parts if uid(part) == self.ref.uid), None)):
            raise Failed(f"{self.ref.name} has been deleted")
        status, self.why_unknown = NO_STATUS, None
        try:
            status = await (await self._connect(s)).serve()
        except ApiError as error:
            self.why_unknown = str(error)
        self.placement = Placement(raycluster, s.pods, status)

    async def _connect(self, s: Snapshot) -> Ray:
        head = ray.head(s.pods, self.ref.name)
        if not head or not pods.running(head):
            raise ApiError(503, pods.why_not_ready(head) if head else f"{self.ref.name} has no head pod")
        if not self._ray or name(self._ray.head) != name(head):
            self._ray = await Ray.connect(self.ctx.kube, head)
        return self._ray

    def cluster(self) -> Cluster:
        return self.placement.cluster(self.full)

    async def as_source(self) -> Cluster:
        if self._is_divisible is None and self._ray and not self.why_unknown:
            self._is_divisible = await is_divisible(self._ray, self.placement)
        cluster = self.cluster()
        cluster.is_divisible = self._is_divisible is not False
        return cluster

    async def set_workers(self, workers: dict[str, int]) -> None:
        await set_counts(self.ctx, self.ref, exactly(workers))

    async def resize(self, replicas: dict[str, int], drain_seconds: float | None = None) -> None:
        await self.deploy(serve.resized(self.config, self.placement.status, replicas, drain_seconds))

    async def hold(self, drain_seconds: float) -> None:
        """Keeps each deployment at its present size, and gives its replicas this long to stop."""
        await self.resize(self.placement.placed(), drain_seconds)

    def is_held(self, drain_seconds: float) -> bool:
        """A replica that is stopped before it has the new timeout is killed after the old one, which is 20 s."""
        deployments = [self.placement.deployments[key] for key in self.placement.placed()]
        states = Counter(replica["state"] for deployment in deployments for replica in deployment["replicas"])
        return not states["UPDATING"] and all(serve.shutdown_seconds(each) >= drain_seconds for each in deployments)

    @property
    def may_deploy(self) -> bool:
        """Ray's status takes a moment to show the last one."""
        return not self.why_unknown and time.monotonic() - self._deployed_at > RESEND_SECONDS

    async def deploy(self, config: Obj) -> None:
        if not self._ray:
            raise ApiError(503, self.why_unknown or "Ray cannot be reached")
        await self._ray.deploy(config)
        self._deployed_at = time.monotonic()
