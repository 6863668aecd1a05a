"""With no Temporal configured, one is started in the background: one per cluster and identity."""

import fcntl
import functools
import hashlib
import json
import os
import time
from contextlib import suppress
from pathlib import Path
from typing import Self

import platformdirs
from filelock import AsyncFileLock, FileLock, Timeout
from pydantic import TypeAdapter, ValidationError

from changeover.api.errors import Failed, Refused
from changeover.api.requests import Seconds
from changeover.embedded import disk, other_users, programs
from changeover.kube import exec_plugin, identity
from changeover.kube.kubeconfig import Cluster

SECLUDED = "secluded"
"""The argument that tells the background process to give the server a private network."""


def _idle_seconds() -> float:
    text = os.environ.get("CHANGEOVER_IDLE_SECONDS") or "10m"
    with suppress(ValidationError):
        if (seconds := float(TypeAdapter(Seconds).validate_python(text))) >= 1:
            return seconds
    raise Refused(f"CHANGEOVER_IDLE_SECONDS must be from 1 second to 7 days, such as 600 or 10m, not {text[:40]!r}")


@functools.cache
def _share_until_exit(lock: Path) -> None:
    """Takes a shared lock, which the system releases when this process ends, however it ends."""
    fcntl.flock(os.open(lock, os.O_RDWR | os.O_CREAT, 0o600), fcntl.LOCK_SH)


class Home:
    """One embedded server's folder."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.address = path / "address.json"
        self.alive = path / "alive.lock"
        self._door = path / "door.lock"
        """Held to start the server, to use it, and by the server to exit, so that none of these race."""
        self._clients = path / "clients.lock"
        """Shared by the running programs that were given the address. One may be waiting at a prompt, or asleep."""

    @classmethod
    def of(cls, cluster: Cluster) -> Self:
        """The folder's name has two parts: for the cluster and the user's name, and for the identity behind it."""
        name = hashlib.sha256(f"{cluster.server} {cluster.fingerprint} {cluster.user}".encode()).hexdigest()[:16]
        state = platformdirs.user_state_path("changeover")
        home = cls(state / f"{name}-{identity.digest(cluster)}")
        with disk.explaining_errors(state):
            if (state / name).exists():
                home._inherit(cls(state / name))
            home.path.mkdir(mode=0o700, parents=True, exist_ok=True)
        return home

    def _inherit(self, shared: Home) -> None:
        """Takes over a stopped server, with its operations, from a release whose folders had only the first part."""
        with FileLock(shared.path.with_suffix(".lock")):
            if shared.path.exists() and not self.path.exists() and not programs.is_held(shared.alive):
                shared.path.rename(self.path)

    def siblings(self) -> list[dict[str, str]]:
        """The addresses of the other running servers for this cluster and user name."""
        found = []
        for address in sorted(self.path.parent.glob(f"{self.path.name.partition('-')[0]}*/{self.address.name}")):
            if address != self.address and programs.is_held(Home(address.parent).alive):
                with suppress(FileNotFoundError):  # it has just retired
                    found.append(json.loads(address.read_text()))
        return found

    def publish(self, address: str, ui: str) -> None:
        draft = self.address.with_suffix(".new")
        draft.write_text(json.dumps({"address": address, "ui": ui, "pid": os.getpid()}))
        draft.rename(self.address)

    def last_opened(self) -> float:
        try:
            return self.address.stat().st_mtime
        except FileNotFoundError:
            return 0

    def retire(self, idle_seconds: float) -> bool:
        """Withdraws the address, unless a program has asked for it lately, or has asked and is still running."""
        try:
            with FileLock(self._door, timeout=0):
                if programs.is_held(self._clients) or time.time() - self.address.stat().st_mtime <= idle_seconds:
                    return False
                self.address.unlink()
                return True
        except Timeout:
            return False

    async def open(self, cluster: Cluster) -> dict[str, str]:
        """The address of the server, which is started if it is not running."""
        if plugin := cluster.credentials.plugin:
            # Here, where its prompt or its error can be seen. The worker then finds the user signed in.
            await exec_plugin.run(plugin, cluster.endpoint)
        with disk.explaining_errors(self.path):
            disk.require_room(self.path)
            async with AsyncFileLock(self._door):
                if not (programs.is_held(self.alive) and self.address.exists()):
                    await self._start(cluster)
                self.address.touch()
                _share_until_exit(self._clients)
                return dict(json.loads(self.address.read_text()))

    async def _start(self, cluster: Cluster) -> None:
        idle = _idle_seconds()
        network = SECLUDED if await other_users.must_be_kept_out(self.path.parent) else "open"
        arguments = [str(self.path), await programs.find("temporal"), str(idle), network]
        log, stdin = self.path / "worker.log", TypeAdapter(Cluster).dump_json(cluster)
        server_log = self.path / programs.TEMPORAL_LOG
        server_log.unlink(missing_ok=True)  # an earlier start's errors must not be taken for this one's
        try:
            await programs.detach("changeover.worker.embedded", arguments, self.address, log, stdin)
        except Failed:
            disk.refuse_if_damaged(self.path / programs.TEMPORAL_FILE, server_log)
            raise
