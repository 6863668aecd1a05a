"""What every activity is given, besides its own input: the cluster, its operation's object, and the lock."""

import math
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field

from changeover.kinds import Kind, Snapshot, kind_of, pods, ray
from changeover.kube import events
from changeover.kube.client import ApiError, Kube
from changeover.kube.snapshot import Gone, snapshot, target_query
from changeover.kube.view import Check, Reader, View
from changeover.lock.held import Lock
from changeover.lock.record import Operation
from changeover.objects import Obj, Query, uid
from changeover.ray.agent import Agent, Task
from changeover.ray.dashboard import Ray
from changeover.records import ObjectRef


@dataclass
class Context:
    kube: Kube
    op: Operation
    lock: Lock
    say: Callable[[str], None]
    """Tells whoever is watching what the activity waits for."""
    began: float = field(default_factory=time.monotonic)
    """When this step first began, on the monotonic clock. A retry does not move it."""

    @property
    def kind(self) -> Kind:
        return kind_of(self.op.target)

    @property
    def agent_id(self) -> str:
        return self.lock.holder.agent_id

    def note(self, *notes: str) -> None:
        """Adds to the result's notes."""
        self.lock.notes += notes

    def left(self, seconds: float) -> float:
        """What remains of a time that counts from the start of this step."""
        return seconds - (time.monotonic() - self.began)

    async def target(self, reader: Reader | None = None) -> Obj:
        found = await (reader or self.kube).list(target_query(self.op.target, self.op.namespace))
        if not found or uid(found[0]) != self.op.uid:
            raise Gone
        return found[0]

    async def look(self, reader: Reader | None = None, *, references: bool = False) -> Snapshot:
        return await snapshot(reader or self.kube, await self.target(reader), references=references)

    async def pods(self, selectors: list[str], reader: Reader | None = None) -> list[Obj]:
        queries = (Query("Pod", self.op.namespace, labels=labels) for labels in selectors)
        return [pod for where in queries for pod in await (reader or self.kube).list(where)]

    async def cluster_pods(self, cluster: ObjectRef, reader: Reader | None = None) -> list[Obj]:
        return await self.pods([ray.selector([cluster.name])], reader)

    async def reach(self, cluster: ObjectRef, reader: Reader | None = None) -> Ray | None:
        """The cluster's dashboard. None if it has no running head."""
        head = ray.head(await self.cluster_pods(cluster, reader), cluster.name)
        running = head and not pods.ended(head) and head["status"].get("podIP")
        return await Ray.connect(self.kube, head) if head and running else None

    async def stop_agent(self, cluster: ObjectRef, task: Task) -> None:
        """If Ray can be reached. An agent that is left behind does no harm, and ends with its cluster."""
        with suppress(ApiError):
            if found := await self.reach(cluster):
                await Agent(found, self.agent_id, task).stop()

    async def announce(self, reason: str, message: str, *, warning: bool = False) -> None:
        """Leaves a Kubernetes Event on the target."""
        op = self.op
        subject = ObjectRef(kind=self.kind.name, name=op.target.partition("/")[2], uid=op.uid)
        text = f"{message[:800]} (workflow {op.claim.workflow_id[:200]})"
        await events.announce(self.kube, op.namespace, subject, op.claim.id, reason, text, warning=warning)

    async def until(self, check: Check, timeout: float = math.inf, poll: float = 5) -> str | None:
        """Waits on watches. Returns None once the check passes, or what it still waits for when the time is up."""
        async with View(self.kube) as view:
            return await view.until(check, self.say, timeout, poll)
