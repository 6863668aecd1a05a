"""A Serve application that answers with its VERSION, or fails if that is "broken". `?stream=N` takes N seconds.

Each replica takes LOAD_SECONDS to start, as if it loaded a model.
"""

import asyncio
import os
import time
from collections.abc import AsyncIterator
from typing import Any

from ray import serve

VERSION = os.environ.get("VERSION", "")


class Echo:
    def __init__(self) -> None:
        time.sleep(float(os.environ.get("LOAD_SECONDS", 0)))

    async def __call__(self, request: Any) -> Any:
        from starlette.responses import PlainTextResponse, StreamingResponse

        async def ticks(seconds: int) -> AsyncIterator[str]:
            for _ in range(seconds):
                yield "tick\n"
                await asyncio.sleep(1)
            yield VERSION

        if seconds := int(request.query_params.get("stream", 0)):
            return StreamingResponse(ticks(seconds))
        busy = request.url.path == "/busy"
        return PlainTextResponse(VERSION, 500 if VERSION == "broken" else 503 if busy else 200)


app = serve.deployment(max_ongoing_requests=100, ray_actor_options={"num_cpus": 0})(Echo).bind()
