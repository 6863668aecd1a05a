"""Counts, inside each of Serve's proxies, how the requests of each application end.

Ray's own metrics come up to ten seconds late, and miss a stream that breaks after its status line.
"""

from __future__ import annotations

import dataclasses
import math
import time
from collections.abc import AsyncIterator
from typing import Any

OWN_REQUEST = b"changeover-probe"
CLOSE = (b"connection", b"close")
OLDEST_CONNECTION = 1.0
"""While two versions share the traffic, a keep-alive client chooses again after this many seconds."""
# gRPC's counterparts of HTTP's 4xx.
REJECTED = ("INVALID_ARGUMENT", "NOT_FOUND", "ALREADY_EXISTS", "PERMISSION_DENIED", "UNAUTHENTICATED", "OUT_OF_RANGE")


def bucket(seconds: float) -> int:
    """Bucket N holds the times from 2^(N/4) ms, each about a fifth longer than the last."""
    return math.floor(4 * math.log2(max(1.0, seconds * 1000)))


def classify(kind: str, code: Any, *, cut_short: bool) -> str | None:
    """Which count a request adds to, besides `requests`."""
    if kind == "grpc":
        return None if code.name in ("OK", "CANCELLED") else "rejected" if code.name in REJECTED else "errors"
    if kind == "websocket":  # most close codes say only that the client went away
        return "errors" if str(code) in ("1011", "500") else None
    # 499 is a client that gave up before it had any answer, and 408 is Serve's own timeout.
    if cut_short or int(code) >= 500 or int(code) in (408, 499):
        return "errors"
    return "rejected" if int(code) >= 400 else None


class Counter:
    """Lives in a proxy. It passes every message on unchanged, but for the header that closes a connection."""

    def __init__(self, name: str) -> None:
        self.name, self.rebalances = name, False
        self.applications: dict[str, dict[str, Any]] = {}
        self.connected_at: dict[Any, float] = {}
        self.grpc_seen_at = -math.inf

    def attach(self, proxy: Any) -> None:
        find_handler = type(proxy)._get_response_handler_info

        def counted(request: Any) -> Any:
            handler = find_handler(proxy, request)
            is_http = request.request_type != "grpc"
            ours = is_http and any(key == OWN_REQUEST for key, _ in request.headers)
            if ours or request.is_health_request or request.is_route_request:
                return handler
            messages = self.follow(request, handler.metadata.application_name, handler.response_generator)
            return dataclasses.replace(handler, response_generator=messages)

        proxy._get_response_handler_info = counted

    async def follow(self, request: Any, application: str, messages: AsyncIterator[Any]) -> AsyncIterator[Any]:
        began, kind, answered_at = time.monotonic(), request.request_type, None
        unfinished, hung_up = False, self.notice_hang_up(request) if kind == "http" else []
        has_status = client_had_gone = False
        try:
            async for message in messages:
                if hasattr(message, "is_error"):  # the status, which comes last
                    has_status, count = True, classify(kind, message.code, cut_short=unfinished and not hung_up)
                    seconds = answered_at - began if answered_at and kind != "websocket" else None
                    self.add(application, count, seconds)
                elif kind == "grpc":
                    answered_at = answered_at or time.monotonic()
                elif message["type"] == "http.response.start":
                    unfinished = True
                    if self.is_due_to_close(request.scope.get("client")):
                        message = {**message, "headers": [*message.get("headers", []), CLOSE]}
                elif message["type"] == "http.response.body":
                    answered_at, unfinished = answered_at or time.monotonic(), message.get("more_body", False)
                if kind == "grpc":
                    self.grpc_seen_at = time.monotonic()
                client_had_gone = bool(hung_up)
                yield message
        finally:
            # A replica that fails in mid-stream begins a second response, on which the web server drops the request.
            if kind == "http" and not has_status:
                self.add(application, None if client_had_gone else "errors", None)

    @staticmethod
    def notice_hang_up(request: Any) -> list[Any]:
        """A list that is no longer empty once the client has gone."""
        receive, hung_up = request.receive, []

        async def watched() -> Any:
            message = await receive()
            if message["type"] == "http.disconnect":
                hung_up.append(message)
            return message

        request.receive = watched
        return hung_up

    def is_due_to_close(self, client: Any) -> bool:
        if not (self.rebalances and client):
            return False
        now, key = time.monotonic(), tuple(client)
        if now - self.connected_at.setdefault(key, now) <= OLDEST_CONNECTION:
            return False
        del self.connected_at[key]
        return True

    def add(self, application: str, count: str | None, seconds: float | None) -> None:
        counts = self.applications.setdefault(application, {"requests": 0, "errors": 0, "rejected": 0, "latencies": {}})
        counts["requests"] += 1
        if count:
            counts[count] += 1
        elif seconds is not None:
            counts["latencies"][bucket(seconds)] = counts["latencies"].get(bucket(seconds), 0) + 1


def _proxies(actor: Any) -> list[Any]:
    """Under HAProxy there are none, and nothing is counted."""
    return [proxy for name in ("http_proxy", "grpc_proxy") if (proxy := getattr(actor, name, None))]


def read_counts(actor: Any, name: str, rebalances: bool) -> dict[str, Any]:
    """Runs in a proxy actor, and begins to count at the first call. Another operation's counter is replaced."""
    counter = getattr(actor, "changeover_counter", None)
    if not counter or counter.name != name:
        counter = Counter(name)
        for proxy in _proxies(actor):
            counter.attach(proxy)
        actor.changeover_counter = counter
    counter.rebalances = rebalances
    if len(counter.connected_at) > 10_000:  # most are of connections that have closed by themselves
        counter.connected_at = {}
    return {
        app: counts | {"latencies": dict(counts["latencies"])} for app, counts in list(counter.applications.items())
    }


def stop_counting(actor: Any, name: str) -> None:
    if (counter := getattr(actor, "changeover_counter", None)) and counter.name == name:
        for proxy in _proxies(actor):
            del proxy._get_response_handler_info
        del actor.changeover_counter


def grpc_calls(actor: Any, idle_seconds: float) -> int:
    """Those under way, or 1 if a channel was used within this time. Channels cannot be moved, so only use counts."""
    counter, proxy = getattr(actor, "changeover_counter", None), getattr(actor, "grpc_proxy", None)
    recent = bool(counter and time.monotonic() - counter.grpc_seen_at < idle_seconds)
    return int(getattr(proxy, "_ongoing_requests", 0) or recent)
