"""Waiting on watches: a view reads like the API, and wakes its reader when anything that it read changes."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Protocol, Self

from changeover.kube.client import WATCH_SECONDS, ApiError, Kube
from changeover.objects import Obj, Patch, Query, uid


class Reader(Protocol):
    async def list(self, where: Query) -> list[Obj]: ...


@dataclass
class _Mirror:
    objects: dict[str, Obj]
    version: str
    task: asyncio.Task[None] | None = None


class View:
    """A query is listed when first read, and watched only once someone waits, so a check that passes at once
    costs no watch."""

    def __init__(self, kube: Kube, watch_seconds: int = WATCH_SECONDS) -> None:
        """After `watch_seconds` each query is listed afresh. So is one whose connection has died."""
        self._kube, self._watch_seconds = kube, watch_seconds
        self._mirrors: dict[Query, _Mirror] = {}
        self._changed = asyncio.Event()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        self.forget()

    async def list(self, where: Query) -> list[Obj]:
        if where not in self._mirrors:
            found, version = await self._kube.listing(where)
            self._mirrors[where] = _Mirror({uid(obj): obj for obj in found}, version)
        mirror = self._mirrors[where]
        if mirror.task and mirror.task.done():
            del self._mirrors[where]
            with suppress(ApiError):  # listing again either mends it, or raises
                mirror.task.result()
            return await self.list(where)
        return [*mirror.objects.values()]

    async def patch(self, patch: Patch) -> bool:
        """Writes, and shows the result to the next read. False if the object had changed."""
        self._changed.set()
        try:
            written = await self._kube.patch(patch)
        except ApiError as error:
            if error.status != 409:
                raise
            self.forget(written_to=patch.obj)
            return False
        for where, mirror in self._mirrors.items():
            if uid(written) in mirror.objects:
                mirror.objects[uid(written)] = written
                if where.name:
                    mirror.version = written["metadata"]["resourceVersion"]
        return True

    def forget(self, written_to: Obj | None = None) -> None:
        for where, mirror in [*self._mirrors.items()]:
            if not written_to or uid(written_to) in mirror.objects:
                del self._mirrors[where]
                if mirror.task:
                    mirror.task.cancel()

    def follow(self) -> None:
        """Watches whatever has been read."""
        for where, mirror in self._mirrors.items():
            if not mirror.task:
                mirror.task = asyncio.create_task(self._follow(where, mirror))
                mirror.task.add_done_callback(self._ended)

    async def changed(self, timeout: float) -> None:
        if not self._changed.is_set():
            self.follow()
            with suppress(TimeoutError):
                await asyncio.wait_for(self._changed.wait(), timeout)
            # Events come in bursts. The pause grows with the view, so that a check's cost stays bounded.
            await asyncio.sleep(0.005 + sum(len(m.objects) for m in self._mirrors.values()) / 10_000)
        self._changed.clear()

    async def until(self, check: Check, say: Callable[[str], None], timeout: float, poll: float) -> str | None:
        """Returns None once the check passes, or its last complaint when the time is up."""
        clock = asyncio.get_running_loop().time
        deadline = clock() + timeout
        while waiting := await check(self):
            if clock() >= deadline:
                break
            say(waiting)
            await self.changed(min(poll, deadline - clock()))
        return waiting

    async def _follow(self, where: Query, mirror: _Mirror) -> None:
        try:
            async for event, obj in self._kube.watch(where, mirror.version, self._watch_seconds):
                if event == "DELETED":
                    mirror.objects.pop(uid(obj), None)
                else:
                    mirror.objects[uid(obj)] = obj
                self._changed.set()
        except ApiError:
            await asyncio.sleep(0.5)
            raise

    def _ended(self, task: asyncio.Task[None]) -> None:
        if not task.cancelled():
            task.exception()  # seen again by the next read
            self._changed.set()


Check = Callable[[View], Awaitable[str | None]]
"""Says what it still waits for, or returns None."""
