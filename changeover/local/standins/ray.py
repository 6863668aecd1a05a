"""Ray, as seen through the pod proxy. Its jobs and applications imitate those in `workloads`."""

import asyncio
import json
import math
import re
import shlex
import ssl
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any

from aiohttp import web

from changeover.local.standins import BLOCKED_PORT, jobs
from changeover.local.standins.fields import CLUSTER, NODE_TYPE, ORIGIN, pod_ended, pod_ready
from changeover.local.standins.jobs import Job
from changeover.local.standins.node import KUBELET_PORT, Kubelet, variable
from changeover.local.standins.serve import Replica, Serve
from changeover.local.standins.world import World
from changeover.objects import Obj, controller, deleting, dig, label, namespace, query, uid

TOKEN = "stand-in-token"
_ORDER = """'{"task":"""
"""How the last argument of our agent's command begins."""


@cache
def _order(entrypoint: str) -> Obj:
    """The agent's last argument, without its sources, which are slow to unquote."""
    order, sources, _ = entrypoint[entrypoint.rindex(_ORDER) :].partition(', "sources":')
    return dict(json.loads(shlex.split(order + "}'" if sources else order)[0]))


class Cluster:
    """One head pod's Ray."""

    def __init__(self, network: Network, head: Obj) -> None:
        self.network, self.head = network, head
        self.key = (namespace(head), label(head, ORIGIN) or label(head, CLUSTER))
        self.jobs: dict[str, Job] = {}
        self.orders: dict[str, tuple[float, bytes]] = {}
        self.controller = Serve(head)
        self.busy_at = 0.0
        self.answered: list[tuple[bool, float]] = []
        """Whether each request succeeded, and how long its first byte took."""
        self.counted_from: dict[str, int] = {}

    @property
    def is_configured_to_fail(self) -> bool:
        return any(dig(app, "deployments", 0, "user_config", "broken") for app in self.controller.apps.values())

    def pods(self) -> list[Obj]:
        cluster = self.network.world.get("RayCluster", self.head, controller(self.head)["name"])
        return [pod for pod in self.network.world.owned(cluster, "Pod") if pod_ready(pod)] if cluster else []

    def submit(self, name: str, entrypoint: str) -> None:
        self.jobs.setdefault(name, Job(entrypoint, self.head, self.key))

    def describe(self, name: str) -> Obj:
        job, code = self.jobs[name], None
        if command := re.fullmatch(r"(?:sleep (\d+); )?(?:echo .*; )?exit (\d+)", job.entrypoint):
            code = int(command[2]) if time.monotonic() > job.began + int(command[1] or 0) else None
        status = "STOPPED" if job.stopped else {None: "RUNNING", 0: "SUCCEEDED"}.get(code, "FAILED")
        return {
            "submission_id": name,
            "job_id": "01",
            "status": status,
            "driver_exit_code": code,
            "driver_node_id": "1",
        }

    def log(self, name: str) -> str:
        job = self.jobs[name]
        if _ORDER in job.entrypoint:
            return f"changeover: {json.dumps(self._agent(job))}\n"
        said = re.search(r"echo (.*);", job.entrypoint)
        return f"{said[1]}\n" if said else job.log()

    def _agent(self, agent: Job) -> Obj:
        order = _order(agent.entrypoint)
        go = None if agent.stopped else self.orders.get(order["go"])
        if order["task"] == "Checkpoint":
            return jobs.report(order["settings"], self.jobs, agent.began, go)
        traffic = self._traffic(self.counted_from.setdefault(order["go"], len(self.answered)))
        message = self.orders.get(order["go"].replace(".zip", "-nodes.zip"))
        leaving = json.loads(message[1])["leaving"] if message and not agent.stopped else None
        self.controller.stop_first = leaving or []
        if not (go or leaving):
            return {"traffic": traffic, "leaving": leaving}
        if busy := sum(self.network.requests[uid(pod)] for pod in self.pods() if go or uid(pod) in (leaving or [])):
            self.busy_at = time.monotonic()
        state = {"open": busy, "quiet": time.monotonic() - self.busy_at, "at": time.time(), "traffic": traffic}
        return state if go else state | {"leaving": leaving}

    def _traffic(self, first: int) -> Obj:
        if not (answered := self.answered[first:]):
            return {}
        latencies = Counter(math.floor(4 * math.log2(max(1, 1000 * took))) for ok, took in answered if ok)
        errors = len(answered) - latencies.total()
        return {"echo": {"requests": len(answered), "errors": errors, "latencies": latencies}}

    def go(self, package: str, content: bytes) -> None:
        sent_at = self.orders.get(f"gcs://{package}", (time.monotonic(),))[0]
        self.orders[f"gcs://{package}"] = sent_at, content

    def deploy(self, config: Obj) -> None:
        self.controller.deploy(config, self.pods())

    def serve(self) -> Obj:
        return self.controller.status(self.pods())


class Network:
    """Answers the API server's calls to pods."""

    def __init__(self, world: World) -> None:
        self.world = world
        self.requests: Counter[str] = Counter()
        self._clusters: dict[str, Cluster] = {}

    def cluster(self, raycluster: Obj | None) -> Cluster | None:
        listed = self.world.owned(raycluster, "Pod") if raycluster else []
        head = next((pod for pod in listed if label(pod, NODE_TYPE) == "head" and pod_ready(pod)), None)
        return self._of(head) if head else None

    def _of(self, head: Obj) -> Cluster:
        return self._clusters.setdefault(uid(head), Cluster(self, head))

    async def listen(self, path: Path, kubelet: Kubelet) -> asyncio.Server:
        tls = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
        tls.load_cert_chain(path.parent / "certs/apiserver.crt", path.parent / "certs/apiserver.key")

        async def tunnel(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
            address, _, port = (await reader.readuntil(b"\r\n\r\n")).split()[1].decode().partition(":")

            async def handle(request: web.BaseRequest) -> web.StreamResponse:
                if port == str(KUBELET_PORT):
                    return await kubelet.logs(self.world, request)
                pods = (obj for key, obj in self.world.objects.items() if key.kind == "Pod")
                pod = next((obj for obj in pods if dig(obj, "status", "podIP") == address), None)
                if pod and port == label(pod, BLOCKED_PORT):
                    writer.transport.abort()
                if not pod or pod_ended(pod) or port == label(pod, BLOCKED_PORT):
                    return web.Response(status=502)
                return await (self._dashboard if port == "8265" else self._serve)(pod, request)

            http = web.Server(handle)()
            writer.write(b"HTTP/1.1 200 OK\r\n\r\n")
            transport: Any = writer.transport
            if port == str(KUBELET_PORT):
                await writer.start_tls(tls)
                transport, early = writer.transport, await reader.readuntil(b"\r\n\r\n")
            else:
                early = b""
            transport.set_protocol(http)
            http.connection_made(transport)
            http.data_received(early)
            self._tunnels.append(writer)  # a writer that is collected closes its transport

        self._tunnels: list[asyncio.StreamWriter] = []
        return await asyncio.start_unix_server(tunnel, path)

    async def _dashboard(self, head: Obj, request: web.BaseRequest) -> web.StreamResponse:
        cluster, guarded = self._of(head), variable(head, "RAY_AUTH_MODE") == "token"
        if request.path == "/api/authentication_mode":
            return web.json_response({"authentication_mode": "token" if guarded else "disabled"})
        if request.headers.get("X-Ray-Authorization") != (f"Bearer {TOKEN}" if guarded else None):
            return web.Response(status=401)
        reply: Any = {}
        match request.method, request.path.strip("/").split("/")[1:]:
            case "GET", ["jobs"]:
                reply = list(map(cluster.describe, cluster.jobs))
            case "POST", ["jobs"]:
                body = await request.json()
                cluster.submit(body["submission_id"], body["entrypoint"])
            case _, ["jobs", name, *_] if name not in cluster.jobs:
                return web.Response(status=404)
            case "GET", ["jobs", name]:
                reply = cluster.describe(name)
            case "GET", ["jobs", name, "logs"]:
                reply = {"logs": cluster.log(name)}
            case "POST", ["jobs", name, "stop"]:
                cluster.jobs[name].stopped = True
            case "GET", ["v0", "logs", "file"]:
                return web.Response(text=cluster.log(request.query["filename"][len("job-driver-") : -len(".log")]))
            case "GET", ["v0", "actors" | "placement_groups"]:
                reply = {"data": {"result": {"result": []}}}
            case "PUT", ["packages", "gcs", package]:
                cluster.go(package, await request.read())
            case "GET", ["serve", "applications"]:
                reply = cluster.serve()
            case "PUT", ["serve", "applications"]:
                cluster.deploy(await request.json())
            case _:
                return web.Response(status=404)
        return web.json_response(reply)

    async def _serve(self, pod: Obj, request: web.BaseRequest) -> web.StreamResponse:
        version, end = variable(pod, "VERSION"), time.monotonic() + int(request.query.get("stream", 0))
        cluster = self.cluster(self.world.get("RayCluster", pod, label(pod, CLUSTER)))
        counted = cluster.answered if cluster and "Changeover-Probe" not in request.headers else []
        broken = version == "broken" or bool(cluster and cluster.is_configured_to_fail)
        replica = cluster.controller.choose_replica() if cluster and cluster.controller.needs_gpus else None
        if cluster and cluster.controller.needs_gpus and not replica:
            return web.Response(status=503)
        await asyncio.sleep(delay := float(variable(pod, "DELAY_SECONDS", "0")))
        counted.append((not broken, delay + 0.002))
        response = web.StreamResponse(status=500 if broken else 503 if request.path == "/busy" else 200)
        with self._counted(pod, replica):
            await response.prepare(request)
            while time.monotonic() < end:
                await response.write(b"tick\n")
                await asyncio.sleep(0.2)
                if self._is_gone(pod) or (replica and (replica.is_killed or self._is_gone(replica.pod))):
                    return response  # cut short, with no version
            await response.write(version.encode())
            return response

    def _is_gone(self, pod: Obj) -> bool:
        now = self.world.objects.get(query(pod))
        return not now or uid(now) != uid(pod) or deleting(now)

    @contextmanager
    def _counted(self, pod: Obj, replica: Replica | None) -> Iterator[None]:
        def count(change: int) -> None:
            self.requests[uid(pod)] += change
            if replica:
                replica.requests += change

        count(1)
        try:
            yield
        finally:
            count(-1)
