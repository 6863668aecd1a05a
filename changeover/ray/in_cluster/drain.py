"""Counts a cluster's requests until it is told to go. Then it moves clients off, and counts the connections left.

In a rollout in steps it does that earlier too, for the nodes that are leaving.
"""

from __future__ import annotations

import gc
import json
import time
from collections import Counter
from collections.abc import Iterator
from typing import Any

import ray
from ray.experimental.internal_kv import _internal_kv_get

from .replicas import prefer_to_stop_on
from .traffic import CLOSE, grpc_calls, read_counts, stop_counting

GRPC_IDLE_SECONDS = 5.0
LOOK_SECONDS = 0.2
IDLE_SECONDS = 1.0


def servers(proxy: Any) -> list[Any]:
    import uvicorn

    if not hasattr(proxy, "changeover_servers"):
        proxy.changeover_servers = [o for o in gc.get_objects() if type(o) is uvicorn.Server]
    return list(proxy.changeover_servers)


def set_header(proxy: Any, wanted: bool) -> None:
    for server in servers(proxy):
        # Open connections hold a reference to one of these lists, so each is changed in place.
        for headers in (server.config.encoded_headers, server.server_state.default_headers):
            headers[:] = [header for header in headers if header != CLOSE] + [CLOSE] * wanted


def close_if_idle(connection: Any) -> None:
    cycle: Any = getattr(connection, "cycle", False)  # a websocket has none, and is never idle
    if cycle is False or (cycle and not cycle.response_complete):
        return
    seen, since = getattr(connection, "changeover_idle", (False, 0.0))
    if seen is not cycle:
        connection.changeover_idle = (cycle, time.monotonic())
    elif time.monotonic() - since > IDLE_SECONDS:
        connection.shutdown()  # sends what is still buffered first


def open_sockets(ports: list[int]) -> int:
    """Connections to these ports that can still carry a request, or have a response left to send."""
    found = 0
    for table in ("/proc/net/tcp", "/proc/net/tcp6"):
        try:
            with open(table) as lines:
                rows = [line.split() for line in lines][1:]
        except FileNotFoundError:  # no IPv6
            continue
        for _, local, _, state, queues, *_ in rows:
            listening, is_open = state == "0A", state in ("01", "03", "08")
            unsent = int(queues.partition(":")[0], 16) > 1  # a FIN counts as one byte
            found += int(local.rpartition(":")[2], 16) in ports and not listening and (is_open or unsent)
    return found


def shed(proxy: Any, ports: list[int]) -> int:
    set_header(proxy, True)
    for server in servers(proxy):
        for connection in list(server.server_state.connections):
            connection.loop.call_soon_threadsafe(close_if_idle, connection)
    return open_sockets(ports) + grpc_calls(proxy, GRPC_IDLE_SECONDS)


class Drain:
    def __init__(self, ports: list[int], name: str) -> None:
        self.ports, self.name = ports, name
        self.told: set[str] = set()
        self.leaving: list[str] | None = None
        """None until it has been told of any."""
        self.gone: set[str] = set()
        """Ray goes on listing a deleted pod's proxy for a while, and calls to it hang."""
        self.busy_at = time.monotonic()
        self.counts: dict[str, dict[str, Any]] = {}
        """Each proxy's latest. Those of one that has gone still count."""
        self.forget(self.message().get("gone", []))
        self.each_proxy(lambda proxy: len(servers(proxy)))  # if Ray has changed, this or the next fails at once
        self.each_proxy(read_counts, name, False)

    def each_proxy(self, function: Any, *args: Any, only: list[str] | None = None) -> dict[str, Any]:
        named = [a for a in ray.util.list_named_actors(all_namespaces=True) if "SERVE_PROXY_ACTOR" in a["name"]]
        by_node = {actor["name"].rpartition("-")[2]: actor for actor in named}
        chosen = [actor for node, actor in by_node.items() if node not in self.gone and (not only or node in only)]
        proxies = [ray.get_actor(actor["name"], actor["namespace"]) for actor in chosen]
        answers = ray.get([proxy.__ray_call__.remote(function, *args) for proxy in proxies], timeout=5)
        return {proxy._actor_id.hex(): answer for proxy, answer in zip(proxies, answers)}

    def traffic(self) -> dict[str, Any] | None:
        """None if it is not known."""
        self.told |= {word for word in ("rebalance", "settle") if _internal_kv_get(f"gcs://{self.name}-{word}.zip")}
        try:
            self.counts |= self.each_proxy(read_counts, self.name, self.told == {"rebalance"})
        except (ray.exceptions.RayError, ValueError):
            return None
        sums: dict[str, Any] = {}
        for application, counts in (item for proxy in self.counts.values() for item in proxy.items()):
            numbers = sums.setdefault(application, {"latencies": Counter()})
            numbers["latencies"].update(counts["latencies"])
            numbers |= {key: numbers.get(key, 0) + value for key, value in counts.items() if key != "latencies"}
        return sums

    def message(self) -> dict[str, list[str]]:
        return dict(json.loads(_internal_kv_get(f"gcs://{self.name}-nodes.zip") or "{}"))

    def forget(self, nodes: list[str]) -> None:
        self.gone.update(set(nodes) - {ray.get_runtime_context().get_node_id()})  # we run on the head, which stays

    def follow_message(self) -> None:
        if not (message := self.message()):
            return
        self.forget(message["gone"])
        if self.leaving is None or message["leaving"] or self.leaving:  # again each time: the controller may restart
            prefer_to_stop_on(message["leaving"])
        if message["leaving"] != self.leaving:
            self.each_proxy(set_header, False)
            self.leaving, self.busy_at = message["leaving"], time.monotonic()

    def shed_clients(self, *, everywhere: bool) -> dict[str, Any]:
        try:
            self.follow_message()
            if not (everywhere or self.leaving):
                return {"leaving": self.leaving}
            counts = list(self.each_proxy(shed, self.ports, only=None if everywhere else self.leaving).values())
            found = sum(counts) if counts or not everywhere else None
        except (ray.exceptions.RayError, ValueError):
            found = None
        if found != 0:  # unknown is never quiet
            self.busy_at = time.monotonic()
        state = {"open": found, "quiet": time.monotonic() - self.busy_at, "at": time.time()}
        return state if everywhere else state | {"leaving": self.leaving}

    def survey(self) -> dict[str, Any]:
        time.sleep(LOOK_SECONDS)
        return self.shed_clients(everywhere=False) | {"traffic": self.traffic()}

    def act(self, _go: bytes) -> Iterator[dict[str, Any]]:
        self.busy_at = time.monotonic()
        while True:
            yield self.shed_clients(everywhere=True) | {"traffic": self.traffic()}
            time.sleep(LOOK_SECONDS)

    def undo(self) -> None:
        self.each_proxy(set_header, False)
        self.each_proxy(stop_counting, self.name)
        if self.leaving:
            prefer_to_stop_on([])
