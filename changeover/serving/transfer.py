"""Moves capacity and traffic from one of a RayService's clusters to the other. It knows nothing of verdicts.

It keeps little in the lock, and decides each move from what the two clusters hold, so it can go on from any state.
"""

import time
from collections import Counter
from typing import Self

from changeover.execution.context import Context
from changeover.kinds import Snapshot, pods, ray, rayservice
from changeover.kube import traffic_split
from changeover.kube.view import View
from changeover.lock.cleanups import GoBack
from changeover.objects import Obj, age, dig, label, name
from changeover.plans import moves, serve
from changeover.plans.moves import Worker
from changeover.records import ObjectRef, Removal, Roll, Size, Stepping
from changeover.redaction import redact
from changeover.serving.side import Side
from changeover.serving.specs import Specs
from changeover.words import count, some

IDLE_SECONDS = 60.0
"""A worker that has run this long with no replica is no longer waited for. Nor is a pod that KubeRay has not made."""


class Transfer:
    s: Snapshot
    """As of the last `look`."""

    def __init__(self, ctx: Context, roll: Roll, stepping: Stepping, specs: Specs) -> None:
        self.ctx, self.roll, self.stepping, self.specs = ctx, roll, stepping, specs
        self.old = Side(ctx, roll.old, stepping.old_size, serve.config(specs.before))
        self.new = Side(ctx, stepping.new, stepping.new_size, serve.config(specs.gated))
        self.source, self.target = self.old, self.new
        self._service: Obj | None = None
        self._grown_at = time.monotonic()

    @classmethod
    async def load(cls, ctx: Context) -> Self:
        back = ctx.lock.holder.owed(GoBack)
        assert back and back.stepping
        return cls(ctx, back.roll, back.stepping, await Specs.load(ctx))

    async def look(self, view: View) -> None:
        self.s = await self.ctx.look(view)
        self._service = await traffic_split.serve_service(view, self.s.target)
        for side in (self.source, self.target):
            await side.look(self.s)

    async def resend_lost_configs(self, *sides: Side) -> None:
        """A head that is replaced has no applications, and KubeRay sends them to one cluster at most."""
        for side in sides:
            if side.may_deploy and not side.placement.status["applications"]:
                await side.deploy(side.config)

    # Growing the target

    async def add_workers(self, *, across_groups: bool = False) -> bool:
        """True if the limits allowed any."""
        source, target = self.source.cluster(), self.target.cluster()
        asked = moves.workers_to_ask(source, target, self.stepping.limits, across_groups=across_groups)
        if asked != target.asked:
            await self.target.set_workers(asked)
            self._grown_at = time.monotonic()
        return asked != target.asked

    async def add_replicas(self) -> bool:
        """True until Ray shows that it has been asked for enough."""
        placement = self.target.placement
        wanted = moves.replicas_to_ask(self.target.cluster(), placement.placed(), placement.asked_replicas)
        is_behind = any(placement.asked_replicas.get(key, 0) < size for key, size in wanted.items())
        if is_behind and self.target.may_deploy and wanted.keys() <= placement.deployments.keys():
            await self.target.resize(wanted)
        return is_behind

    def why_still_growing(self) -> str | None:
        """What the target is about to gain. A pod that no node has room for is not waited for."""
        placement, now = self.target.placement, self.ctx.kube.now()
        placed, serving = placement.placed(), self.target.cluster().holdings()
        if loading := placed - serving:
            return f"starting {some(f'{count(n, "replica")} of {key}' for key, n in loading.items())}"
        if not Counter(self.target.full.replicas) - placed:
            return None
        for pod in (pod for pod in placement.workers if not placement.replicas_on(pod) and not pods.has_no_room(pod)):
            started = dig(pod, "status", "containerStatuses", 0, "state", "running", "startedAt")
            if not started or age(started, now) < IDLE_SECONDS:
                return f"pod {name(pod)} has no replica yet" if pods.running(pod) else pods.why_not_ready(pod)
        is_recent = time.monotonic() - self._grown_at < IDLE_SECONDS
        if is_recent and len(placement.workers) < sum(placement.asked.values()):
            return f"waiting for KubeRay to make the workers of {self.target.ref.name}"
        return None

    def why_stuck(self) -> str:
        """For when nothing is growing, and no worker can go."""
        pending = [pods.why_not_ready(pod) for pod in self.target.placement.workers if pods.unscheduled(pod)]
        starting = serve.in_status(self.target.placement.status, "DEPLOYING", "UNHEALTHY", "DEPLOY_FAILED")
        short = f"no worker of {self.source.ref.name} can go without leaving the service short"
        return self.source.why_unknown or redact(some([*pending, *starting]), self.s.target) or short

    @property
    def is_complete(self) -> bool:
        target = self.target.cluster()
        return target.asked == target.full.workers and not Counter(target.full.replicas) - target.holdings()

    # Traffic

    def takes_traffic(self, pod: Obj) -> bool:
        return bool(self._service and traffic_split.takes_traffic(self._service, pod))

    def serving(self) -> list[Obj]:
        """The target's pods that should get traffic. Each gets an equal share, so one with no replica is left out."""
        placement, target = self.target.placement, self.target.cluster()
        hosting = (pod for pod in placement.pods if placement.serving_on(pod) and label(pod, ray.SERVE) == "true")
        return list(hosting) if target.can_serve(target.holdings()) else []

    def joining(self) -> list[Obj]:
        return [pod for pod in self.serving() if not self.takes_traffic(pod)]

    async def route(self, joining: list[Obj]) -> list[Obj]:
        """Returns the pods that get traffic. The source's head keeps a share only if it is needed, or has replicas."""
        source, removal = self.source.placement, self.stepping.removal
        staying = [pod for pod in source.pods if not (removal and ObjectRef.of(pod) in removal.pods)]
        if self.stepping.out_of_traffic == self.source.ref.name:
            staying = []
        staying = [pod for pod in staying if self.takes_traffic(pod)]
        workers = [pod for pod in staying if pod is not source.head]
        if source.head and not source.replicas_on(source.head) and any(map(source.serving_on, workers)):
            staying = workers
        chosen = [*staying, *filter(self.takes_traffic, self.target.placement.pods), *joining]
        names_chosen = set(map(name, chosen))
        others = [pod for pod in self.s.pods if name(pod) not in names_chosen]
        is_promoted = self.target is self.old and rayservice.active(self.s.target) == self.new.ref.name
        active = self.new if is_promoted else self.old
        replacements = self._may_new_pods_take_traffic(active)
        await traffic_split.split(
            self.ctx.kube, self.s.target, active.placement.raycluster, chosen, others, replacements=replacements
        )
        return chosen

    def _may_new_pods_take_traffic(self, active: Side) -> bool:
        """On the way back, the old cluster may have no replica yet. Its next pods must wait until it has."""
        if self.stepping.out_of_traffic == active.ref.name:
            return False
        cluster = active.cluster()
        return active is self.source or cluster.can_serve(cluster.holdings())

    # Shrinking the source

    async def settle_missing_workers(self) -> str | None:
        """The source's workers that have no pod yet count against the limits, but cannot be removed by name.

        They are waited for, and withdrawn only if they never come: on a plain scale-down, KubeRay deletes any pod.
        """
        source = self.source.cluster()
        made = Counter(worker.group for worker in source.workers)
        if not Counter(source.asked) - made:
            return None
        if time.monotonic() - self._grown_at >= IDLE_SECONDS:
            await self.source.set_workers({group: min(size, made[group]) for group, size in source.asked.items()})
        return f"waiting for KubeRay to make the workers of {self.source.ref.name}"

    async def workers_to_remove(self, unavailable: int) -> list[Worker]:
        least = moves.floors(self.stepping.old_size, self.stepping.densest, unavailable)
        if not (target := self.target.cluster()).lacking():
            return []
        without_traffic = {name(pod) for pod in self.source.placement.workers if not self.takes_traffic(pod)}
        return moves.workers_to_remove(await self.source.as_source(), target, least, without_traffic)

    async def begin_removal(self, workers: list[Worker], *, ends_traffic: bool = False) -> None:
        """Writes in the lock which workers leave. `removal.finish` does the rest."""
        placement, source = self.source.placement, self.source.cluster()
        leaving = [pod for pod in placement.workers if name(pod) in {worker.name for worker in workers}]
        ends_traffic = ends_traffic or not source.can_serve(source.holdings(without=workers))
        by_group = Counter(worker.group for worker in workers)
        self.stepping.removal = Removal(
            cluster=self.source.ref,
            pods=[*map(ObjectRef.of, leaving)],
            nodes=placement.nodes(placement.pods if ends_traffic else leaving),
            leaves=Size(
                workers={group: max(0, size - by_group[group]) for group, size in source.asked.items()},
                replicas=placement.placed() - placement.placed(leaving),
            ),
            ends_traffic=ends_traffic,
        )
        if ends_traffic:
            self.stepping.out_of_traffic = self.source.ref.name
        await self.ctx.lock.save()
