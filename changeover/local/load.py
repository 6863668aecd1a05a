"""Requests to a RayService through the API server's Service proxy, which follows its endpoints."""

import asyncio
from collections import Counter
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from changeover.kube.client import ApiError, Call, Kube


async def request(kube: Kube, namespace: str, service: str, stream: int = 0) -> str:
    """The version that answered in full, or "lost"."""
    path = f"/api/v1/namespaces/{namespace}/services/{service}-serve-svc:8000/proxy/"
    try:
        reply = await kube.read(Call("GET", path, params={"stream": str(stream)}, timeout=stream + 15))
    except ApiError:
        return "lost"
    return reply.body.decode().rpartition("\n")[2] or "lost"


@asynccontextmanager
async def load(kube: Kube, namespace: str, service: str) -> AsyncIterator[Counter[str]]:
    """Up to thirty requests a second, for an hour at most, counted by their answers."""
    answers, stop = Counter[str](), asyncio.Event()

    async def client() -> None:
        for _ in range(108_000):
            if stop.is_set():
                return
            answers[await request(kube, namespace, service)] += 1
            await asyncio.sleep(1 / 30)

    task = asyncio.create_task(client())
    try:
        yield answers
    finally:
        stop.set()
        await task
