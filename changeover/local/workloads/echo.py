"""A Serve application that answers with its VERSION, or fails if that is "broken". `?stream=N` takes N seconds.

Each replica takes LOAD_SECONDS to start, as if it loaded a model, and each answer takes DELAY_SECONDS. One request in
every FAIL_EVERY fails. With `broken: true` in its user_config, they all do. `?break=1` breaks a stream half-way.
"""

import asyncio
import os
import time
from collections.abc import AsyncIterator
from typing import Any

from ray import serve

VERSION = os.environ.get("VERSION", "")
FAIL_EVERY = int(os.environ.get("FAIL_EVERY", 0))


class Echo:
    def __init__(self) -> None:
        time.sleep(float(os.environ.get("LOAD_SECONDS", 0)))
        self.broken, self.requests = VERSION == "broken", 0

    def reconfigure(self, config: dict[str, bool]) -> None:
        self.broken = config.get("broken", False)

    async def __call__(self, request: Any) -> Any:
        from starlette.responses import PlainTextResponse, StreamingResponse

        async def ticks(seconds: int) -> AsyncIterator[str]:
            for _ in range(seconds):
                yield "tick\n"
                await asyncio.sleep(1)
            if "break" in request.query_params:
                raise RuntimeError("the stream broke")
            yield VERSION

        self.requests += 1
        number = self.requests  # others arrive while this one waits
        await asyncio.sleep(float(os.environ.get("DELAY_SECONDS", 0)))
        if seconds := int(request.query_params.get("stream", 0)):
            return StreamingResponse(ticks(seconds))
        busy = request.url.path == "/busy"
        fails = self.broken or (FAIL_EVERY and number % FAIL_EVERY == 0)
        return PlainTextResponse(VERSION, 500 if fails else 503 if busy else 200)


app = serve.deployment(max_ongoing_requests=100, ray_actor_options={"num_cpus": 0})(Echo).bind()
