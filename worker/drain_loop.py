"""Gives each guarded workload that asks for it a disruption budget, and moves it before its node is drained."""

import asyncio
import hashlib
import time
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from functools import partial

from temporalio.service import RPCError
from temporalio.worker import Worker

from changeover import names
from changeover.api.errors import Refused
from changeover.api.requests import Evacuate, ObjectRequest, Restart, Rollout
from changeover.kinds import Snapshot, kind_of, pods, rayservice
from changeover.kube import events, nodes
from changeover.kube.client import Kube
from changeover.kube.view import View
from changeover.lock import budget
from changeover.lock.record import Holder, Phase
from changeover.objects import Obj, Query, label, name, namespace, query, ref, uid
from changeover.planner import overview
from changeover.planner.evacuation import room_outside
from changeover.plans import rollout
from changeover.plans.evacuation import TEARDOWN_SECONDS, Room, plan_departure, pods_on
from changeover.plans.guard import GUARDED
from changeover.plans.resume import plan_restart
from changeover.records import ObjectRef
from changeover.worker.loop import Loop

RETRY_SECONDS = 15.0
SPOT_SECONDS = 90.0
"""AWS gives two minutes' notice, and some of it has passed when the taint is seen."""


@dataclass
class _Attempts:
    """At one move."""

    next_at: float = 0
    were_started: bool = False
    lacked_room: bool = False


class DrainLoop(Loop):
    name = "drain"

    def __init__(self, kube: Kube, worker: Worker, scope: str, cap: float) -> None:
        super().__init__(kube, worker, scope)
        self.cap = cap
        self._said: set[str] = set()
        self._attempts: dict[str, _Attempts] = {}
        self._is_moving_any = False
        self._nodes: list[Obj] = []
        self._notices: dict[str, nodes.Notice] = {}
        self._room: Room | None = None
        self._why_blind: str | None = None
        """Why the nodes cannot be read."""

    async def pause(self, view: View) -> None:
        await asyncio.gather(view.changed(RETRY_SECONDS / 3), asyncio.sleep(0.5))

    async def round(self, view: View) -> None:
        wanting = list(filter(budget.is_wanted, await overview.targets(view, self.scope, GUARDED)))
        budgets = await view.list(Query(budget.KIND, self.scope, labels="" if wanting else names.BUDGET))
        ours = {budget.owner_uid(each): each for each in budgets if budget.owner_uid(each)}
        theirs = [each for each in budgets if not budget.owner_uid(each)]
        if wanting:
            await self._read_nodes(view)
        workloads = await overview.workloads(view, self.scope, wanting)
        self._is_moving_any = any(lock and lock.holder and lock.holder.requester.nodes for _, lock in workloads)
        for workload in workloads:
            look_after = partial(self._look_after, workload, ours.pop(uid(workload.s.target), None), theirs)
            await self.attempt(workload.s.target, look_after)
        for unwanted in ours.values():
            await self.attempt(unwanted, partial(self.kube.delete, query(unwanted), uid(unwanted)))
        self._attempts = {
            move: made for move, made in self._attempts.items() if time.monotonic() < made.next_at + self.cap
        }

    async def _read_nodes(self, view: View) -> None:
        self._room, self._why_blind = None, None
        try:
            with nodes.explaining_denials():
                self._nodes = await view.list(Query("Node"))
        except Refused as error:
            self._nodes, self._why_blind = [], str(error)
        self._notices = {name(node): notice for node in self._nodes if (notice := nodes.notice(node))}

    async def _look_after(self, workload: overview.Workload, ours: Obj | None, theirs: list[Obj]) -> None:
        s, holder = workload.s, workload.lock.holder if workload.lock else None
        leaving = sorted(set(map(pods.node, pods_on(s, set(self._notices)))))
        since = budget.blocking_since(ours, [self._notices[node] for node in leaving], self.kube.now())
        is_settled = not holder and kind_of(s.target["kind"]).state(s) == "running" and not rayservice.pending(s.target)
        cannot_move = self._why_blind or (_why_not_restart(s) if is_settled else None)
        rival = budget.covering(s, theirs)
        if cannot_move:
            await self._say(s, "NoDisruptionBudget", f"it will not be moved off a drained node: {cannot_move}")
        elif rival:  # Kubernetes refuses to evict a pod that two budgets select
            await self._say(s, "NoDisruptionBudget", f"your {ref(rival)} selects its pods, so a drain goes by that")
        if ours and (cannot_move or rival or not s.pods):
            await self.kube.delete(query(ours), uid(ours))
        elif s.pods and not (cannot_move or rival) and (ours or is_settled):
            await budget.keep(self.kube, s, ours, since, self.cap)
        if holder:
            await self._cancel_if_uncordoned(holder)
        elif since and not cannot_move:
            await self._move(s, leaving, since)

    async def _cancel_if_uncordoned(self, holder: Holder) -> None:
        is_our_move = holder.requester.by == "guard" and holder.requester.nodes and holder.phase is Phase.PREPARING
        if is_our_move and not self._why_blind and not self._notices.keys() & holder.requester.nodes:
            with suppress(RPCError):
                await self.worker.client.get_workflow_handle(
                    holder.claim.workflow_id, run_id=holder.claim.run_id
                ).cancel()

    async def _move(self, s: Snapshot, leaving: list[str], since: datetime) -> None:
        """Once for each notice, and again if it is refused or fails. An evacuation moves what is on its nodes."""
        cause = hashlib.sha256(repr([(node, self._notices[node].since) for node in leaving]).encode()).hexdigest()[:12]
        move = f"{namespace(s.target)}/{ref(s.target)}/move-{cause}"
        evacuated = {name(node) for node in self._nodes if label(node, names.CORDONED)}
        is_spot = any(self._notices[node].is_spot for node in leaving)
        left = (min(self.cap, SPOT_SECONDS) if is_spot else self.cap) - (self.kube.now() - since).total_seconds()
        attempts = self._attempts.setdefault(move, _Attempts())
        if time.monotonic() < attempts.next_at or evacuated.issuperset(leaving):
            return
        attempts.next_at = time.monotonic() + RETRY_SECONDS
        # A move that is under way has yet to take the room that was counted for it.
        if (attempts.were_started and left <= 0) or (attempts.lacked_room and self._is_moving_any):
            return
        if not self._room:
            self._room = room_outside(set(), self._nodes, await self.kube.list(Query("Pod", fields=overview.SCHEDULED)))
        departure = plan_departure(s, set(leaving), self._room, Evacuate(nodes=leaving, by="guard"))
        attempts.lacked_room, attempts.were_started = not departure.request, bool(departure.request)
        if not departure.request:
            await self._say(s, "NoRoomToMove", departure.member.summary, cause)
            return
        # While there is time to ask again, a job that has no checkpoint is refused rather than stopped.
        is_last_try = 0 < left < 4 * (departure.longest_wait or 0) + TEARDOWN_SECONDS
        request: ObjectRequest = departure.within(left) if is_last_try else departure.request
        await self.start_workflow(
            "Restart", move, request.json_value(), f"move {request.target} in {request.namespace}"
        )

    async def _say(self, s: Snapshot, reason: str, message: str, cause: str = "") -> None:
        key = hashlib.sha256(f"{uid(s.target)} {cause} {message}".encode()).hexdigest()[:32]
        if key not in self._said:
            subject = ObjectRef.of(s.target)
            await events.announce(self.kube, namespace(s.target), subject, key, reason, message[:1000], warning=True)
            self._said = {key, *(self._said if len(self._said) < 10_000 else [])}


def _why_not_restart(s: Snapshot) -> str | None:
    target = {"target": ref(s.target), "namespace": namespace(s.target)}
    try:
        if s.target["kind"] == "RayService":
            rollout.plan_rollout(s, Rollout.parse(target), rollout.restarted(s.target["spec"], "now"), None)
        else:
            plan_restart(s, Restart.parse(target))
    except Refused as error:
        return f"a restart would be refused, since {error}"
    return None
