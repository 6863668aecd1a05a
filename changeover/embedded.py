"""With no Temporal configured, one is started in the background: one per cluster and identity."""

import dataclasses
import hashlib
import json
import os
import time
from pathlib import Path
from typing import Self

import platformdirs
from filelock import AsyncFileLock, FileLock, Timeout

from changeover import programs
from changeover.kubeconfig import Cluster

IDLE_SECONDS = "600"


class Home:
    """One embedded server's folder."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.address = path / "address.json"
        self.alive = path / "alive.lock"
        self._door = path / "door.lock"
        """Held to start the server, to use it, and by the server to exit, so that none of these race."""

    @classmethod
    def of(cls, cluster: Cluster) -> Self:
        identity = hashlib.sha256(f"{cluster.server} {cluster.fingerprint} {cluster.user}".encode()).hexdigest()
        path = platformdirs.user_state_path("changeover") / identity[:16]
        path.mkdir(mode=0o700, parents=True, exist_ok=True)
        return cls(path)

    def publish(self, address: str, ui: str) -> None:
        draft = self.address.with_suffix(".new")
        draft.write_text(json.dumps({"address": address, "ui": ui, "pid": os.getpid()}))
        draft.rename(self.address)

    def retire(self, idle_seconds: float) -> bool:
        """Withdraws the address, unless a command has asked for it lately."""
        try:
            with FileLock(self._door, timeout=0):
                if idle := time.time() - self.address.stat().st_mtime > idle_seconds:
                    self.address.unlink()
                return idle
        except Timeout:
            return False

    async def open(self, cluster: Cluster) -> dict[str, str]:
        """The address of the server, which is started if it is not running."""
        async with AsyncFileLock(self._door):
            if not (programs.is_held(self.alive) and self.address.exists()):
                await self._start(cluster)
            self.address.touch()
            return dict(json.loads(self.address.read_text()))

    async def _start(self, cluster: Cluster) -> None:
        idle = os.environ.get("CHANGEOVER_IDLE_SECONDS", IDLE_SECONDS)
        arguments = [
            str(self.path),
            json.dumps(dataclasses.asdict(cluster)),
            await programs.find("temporal"),
            idle,
        ]
        await programs.detach("changeover.worker.embedded", arguments, self.address, self.path / "worker.log")
