"""A small controller runtime: a cache of the cluster, and a queue of objects to reconcile."""

import asyncio
import logging
from collections import defaultdict
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass, field

from changeover.kube.client import ApiError, Kube
from changeover.local.standins import DOWN, crds
from changeover.objects import (
    Obj,
    Patch,
    Query,
    controller,
    deleting,
    dig,
    label,
    merge_patch,
    namespace,
    now,
    owner_reference,
    query,
    uid,
)

Reconciler = Callable[["World", Obj], Awaitable[float | None]]
"""Returns the seconds after which it wants to be called again, if any."""

_WATCHED = (*crds.KINDS, "Namespace", "Node", "Pod", "Job", "Service", "Secret")


def stamp() -> str:
    return now().strftime("%Y-%m-%dT%H:%M:%SZ")


def conditions(**values: bool) -> list[Obj]:
    return [{"type": key, "status": str(value)} for key, value in values.items()]


def new_condition(kind: str, reason: str, status: bool = True) -> Obj:
    return {"type": kind, "status": str(status), "reason": reason, "lastTransitionTime": stamp()}


@dataclass
class Memory:
    """What KubeRay keeps only in its process, and so loses when it restarts."""

    deletion_deadlines: dict[str, float] = field(default_factory=dict)
    """By the UID of a RayCluster that its RayService no longer names."""
    sent_configs: dict[str, str] = field(default_factory=dict)
    """The last serveConfigV2 that each head pod was sent, by its UID."""


class World:
    def __init__(self, kube: Kube) -> None:
        self.kube = kube
        self.objects: dict[Query, Obj] = {}
        self.nodes: dict[str, Obj] = {}
        self.memory: dict[str, Memory] = defaultdict(Memory)
        """By namespace."""
        self._owned: dict[str, set[Query]] = defaultdict(set)
        self._gone: set[str] = set()
        self._queue: asyncio.Queue[Query] = asyncio.Queue()
        self._queued: set[Query] = set()
        self._again: set[Query] = set()
        self._timers: dict[Query, asyncio.TimerHandle] = {}

    def get(self, kind: str, near: Obj | None, name: str) -> Obj | None:
        return self.objects.get(Query(kind, namespace(near) if near else "", name))

    def owned(self, owner: Obj, kind: str) -> list[Obj]:
        return [self.objects[key] for key in sorted(self._owned.get(uid(owner), ())) if key.kind == kind]

    async def create(self, owner: Obj, kind: str, name: str, body: Obj) -> None:
        if not self.get(kind, owner, name):
            owners = [owner_reference(owner) | {"controller": True, "blockOwnerDeletion": True}]
            metadata = body.get("metadata", {}) | {
                "name": name,
                "namespace": namespace(owner),
                "ownerReferences": owners,
            }
            self._see(await self.kube.create(body | {"kind": kind, "metadata": metadata}))

    async def put(self, obj: Obj, part: str, **fields: object) -> Obj:
        """Sets fields of the spec, status or metadata, if they differ. None removes one."""
        current = {key: value for key, value in obj.get(part, {}).items() if key in fields}
        if changes := merge_patch(current, {key: value for key, value in fields.items() if value is not None}):
            before, obj = obj, await self.kube.patch(Patch(obj, {part: changes}, status=part == "status"))
            if obj != before:  # a default may have put back what was removed
                self._see(obj)
        return obj

    async def warn(self, obj: Obj, reason: str, message: str) -> None:
        """Leaves a Warning event, once for each generation of the object."""
        event_name = f"{uid(obj)}.{obj['metadata']['generation']}.{reason.lower()}"
        event = {
            "kind": "Event",
            "metadata": {"name": event_name, "namespace": namespace(obj)},
            "involvedObject": owner_reference(obj) | {"namespace": namespace(obj)},
            "type": "Warning",
            "reason": reason,
            "message": message,
            "lastTimestamp": stamp(),
        }
        try:
            await self.kube.create(event)
        except ApiError as error:
            if error.status != 409:
                raise

    async def delete(self, *objects: Obj | None) -> None:
        for obj in objects:
            if obj and not deleting(obj):
                await self.kube.delete(query(obj), uid(obj))

    async def run(self, reconcilers: dict[str, list[Reconciler]]) -> None:
        await asyncio.gather(*map(self._follow, _WATCHED), *(self._work(reconcilers) for _ in range(4)))

    def _see(self, obj: Obj, gone: bool = False) -> None:
        key, known = query(obj), self.objects.get(query(obj))
        older = known and int(known["metadata"]["resourceVersion"]) > int(obj["metadata"]["resourceVersion"])
        if uid(obj) in self._gone or (older and (not gone or uid(known or obj) != uid(obj))):
            return
        if label(obj, DOWN):
            self.memory.pop(key.name, None)
            for other in self.objects:  # an operator that comes back looks at everything at once
                if other.namespace == key.name:
                    self._wake(other)
        self._owned[dig(known and controller(known), "uid", default="")].discard(key)
        if gone:
            self._gone.add(uid(obj))
            self.objects.pop(key, None)
            self.nodes.pop(uid(obj), None)
        else:
            self.nodes |= {uid(obj): obj} if key.kind == "Node" else {}
            self.objects[key] = obj
            self._owned[controller(obj).get("uid", "")].add(key)
        part: Obj | None = obj
        while part:
            self._wake(query(part))
            part = self.get(controller(part)["kind"], part, controller(part)["name"]) if controller(part) else None

    def _wake(self, key: Query) -> None:
        if key in self._queued:
            self._again.add(key)
        else:
            self._queued.add(key)
            self._queue.put_nowait(key)

    async def _follow(self, kind: str) -> None:
        while True:
            with suppress(ApiError):
                before = [obj for key, obj in self.objects.items() if key.kind == kind]
                listed, version = await self.kube.listing(Query(kind), cached=False)
                alive = set(map(uid, listed))
                for obj in (obj for obj in before if uid(obj) not in alive):
                    self._see(obj, gone=True)
                for obj in (obj for obj in listed if self.objects.get(query(obj)) != obj):
                    self._see(obj)
                async for event, obj in self.kube.watch(Query(kind), version, seconds=3600):
                    self._see(obj, gone=event == "DELETED")
            await asyncio.sleep(0.2)

    async def _work(self, reconcilers: dict[str, list[Reconciler]]) -> None:
        while True:
            key = await self._queue.get()
            self._again.discard(key)
            obj, delays = self.objects.get(key), []
            if key.kind != "Pod" and label(self.objects.get(Query("Namespace", "", key.namespace), {}), DOWN):
                delays = [0.2]
            for reconcile in reconcilers.get(key.kind, []) if obj and not delays else []:
                try:
                    if (current := self.objects.get(key)) and (delay := await reconcile(self, current)) is not None:
                        delays.append(delay)
                except ApiError as error:
                    delays.append(0.05 if error.status == 409 else 1)
                except Exception:
                    logging.exception("cannot reconcile %s", key)
            self._queued.discard(key)
            if key in self._again:
                delays.append(0)
                self._again.discard(key)
            if timer := self._timers.pop(key, None):
                timer.cancel()
            if delays:
                self._timers[key] = asyncio.get_running_loop().call_later(min(delays), self._wake, key)
