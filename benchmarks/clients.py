"""Clients that dial a Service directly, as a pod would. The benchmark must run where its addresses can be reached."""

import asyncio
import random
import re
import time
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager

import aiohttp

LONGEST = 7200


async def ask(session: aiohttp.ClientSession, address: str, stream: int = 0) -> str:
    """A POST, since aiohttp would quietly repeat a GET that met a closed connection."""
    try:
        timeout = aiohttp.ClientTimeout(total=stream + 10)
        async with session.post(f"http://{address}:8000/", params={"stream": stream}, timeout=timeout) as response:
            last = (await response.text()).rpartition("\n")[2]
            if response.status == 500 and re.fullmatch(r"[\w-]+", last):  # the application's own answer
                return f"{last} failed"
            return last if response.status == 200 and last else "lost"
    except aiohttp.ClientError, TimeoutError:
        return "lost"


@asynccontextmanager
async def clients(address: Callable[[], str], pauses: list[tuple[float, bool]]) -> AsyncIterator[Counter[str]]:
    """One client for each (seconds between requests, keep-alive)."""
    answers, stop = Counter[str](), asyncio.Event()

    async def client(pause: float, keep_alive: bool) -> None:
        connector = (
            aiohttp.TCPConnector(keepalive_timeout=LONGEST) if keep_alive else aiohttp.TCPConnector(force_close=True)
        )
        async with aiohttp.ClientSession(connector=connector) as session:
            for _ in range(int(LONGEST / pause)):
                answers[await ask(session, address())] += 1
                if (await asyncio.wait([stopped], timeout=pause))[0]:
                    return

    stopped = asyncio.create_task(stop.wait())
    tasks = [asyncio.create_task(client(*settings)) for settings in pauses]
    try:
        yield answers
    finally:
        stop.set()
        await asyncio.gather(*tasks)


@asynccontextmanager
async def streams(address: str, seconds: int, answers: Counter[str]) -> AsyncIterator[None]:
    """Two clients, each of which begins a stream when its last has ended."""
    stop = asyncio.Event()

    async def client(delay: float) -> None:
        await asyncio.sleep(delay)
        async with aiohttp.ClientSession() as session:
            for _ in range(LONGEST // seconds):
                answers[await ask(session, address, seconds)] += 1
                if stop.is_set():
                    return

    tasks = [asyncio.create_task(client(delay)) for delay in (0, seconds / 2)]
    try:
        yield
    finally:
        stop.set()
        await asyncio.gather(*tasks)


@asynccontextmanager
async def lagging(backends: Callable[[], Awaitable[list[str]]], lag: float) -> AsyncIterator[Callable[[], str]]:
    """Chooses a pod as an ingress would that learns of endpoints `lag` seconds late."""
    seen = [(float("-inf"), await backends())]

    async def follow() -> None:
        for _ in range(LONGEST * 2):
            await asyncio.sleep(0.5)
            seen.append((time.monotonic(), await backends()))

    task = asyncio.create_task(follow())
    try:
        yield lambda: random.choice(next(pods for at, pods in reversed(seen) if at < time.monotonic() - lag))
    finally:
        task.cancel()
