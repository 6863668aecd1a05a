"""With no Temporal configured, one is started in the background: one per cluster and identity.

Its server has no login, and any user of the machine can reach its port. So every payload is signed with a key that
only the owner can read, and the worker takes an unsigned one for null.
"""

import dataclasses
import hashlib
import hmac
import json
import os
import secrets
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Self

import platformdirs
from filelock import AsyncFileLock, FileLock, Timeout
from temporalio.api.common.v1 import Payload
from temporalio.converter import DataConverter, PayloadCodec, SerializationContext, WithSerializationContext

from changeover import programs
from changeover.kubeconfig import Cluster

IDLE_SECONDS = "600"


class Signer(PayloadCodec, WithSerializationContext):
    """Leaves the data as it is, so that the history UI can still show it."""

    def __init__(self, key: bytes, purpose: str = "") -> None:
        self._key, self._purpose = key, purpose

    def with_context(self, context: SerializationContext) -> Self:
        """What is signed for one workflow, or for one of its steps, is good for no other."""
        return type(self)(self._key, repr([getattr(context, part, None) for part in ("workflow_id", "activity_type")]))

    def _sign(self, payload: Payload) -> bytes:
        return hmac.new(self._key, f"{self._purpose}\0".encode() + payload.data, "sha256").hexdigest().encode()

    async def encode(self, payloads: Sequence[Payload]) -> list[Payload]:
        return [Payload(data=p.data, metadata={**p.metadata, "signature": self._sign(p)}) for p in payloads]

    async def decode(self, payloads: Sequence[Payload]) -> list[Payload]:
        null = Payload(metadata={"encoding": b"binary/null"})
        return [p if hmac.compare_digest(p.metadata.get("signature", b""), self._sign(p)) else null for p in payloads]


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

    def converter(self) -> DataConverter:
        return dataclasses.replace(DataConverter.default, payload_codec=Signer((self.path / "key").read_bytes()))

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
        if not (key := self.path / "key").exists():
            key.write_bytes(secrets.token_bytes(32))
        idle = os.environ.get("CHANGEOVER_IDLE_SECONDS", IDLE_SECONDS)
        arguments = [
            str(self.path),
            json.dumps(dataclasses.asdict(cluster)),
            await programs.find("temporal"),
            idle,
        ]
        await programs.detach("changeover.worker.embedded", arguments, self.address, self.path / "worker.log")
