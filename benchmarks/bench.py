"""What every benchmark needs: a namespace, a Temporal server, a running worker and a stopwatch."""

import argparse
import asyncio
import json
import os
import re
import secrets
import statistics
import sys
import tempfile
import time
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import aiohttp
from temporalio.client import Client

from changeover import Changeover, Suspend
from changeover.embedded import programs
from changeover.kinds import Snapshot, kind_of
from changeover.kube import kubeconfig
from changeover.kube.client import ApiError, Call, Kube
from changeover.kube.snapshot import find, snapshot
from changeover.kube.view import Check, View
from changeover.local.samples import Samples
from changeover.local.stack import ControlPlane
from changeover.objects import Obj, Query, query, ref, uid

COMMAND = str(Path(sys.executable).with_name("changeover"))
# The webhooks of Trainer and Kueue look for a TrainJob's runtime in caches, which may not have a new one yet.
RUNTIME_LAG_SECONDS = 10


def arguments(description: str | None, rounds: int) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--image", default=Samples.image)
    parser.add_argument("--no-token-auth", action="store_true", help="for Ray before 2.52")
    parser.add_argument("--rounds", type=int, default=rounds)
    parser.add_argument("--namespaces", type=int, default=1, help="how many the worker serves")
    parser.add_argument("--local", action="store_true", help="use the local stack, not $KUBECONFIG")
    return parser


def report(what: str, seconds: Sequence[float]) -> float:
    middle = statistics.median(seconds)
    print(f"{what}: median {middle:.2f} s, from {min(seconds):.2f} to {max(seconds):.2f}, n={len(seconds)}", flush=True)
    return middle


def api_requests(used: Counter[str]) -> int:
    return sum(value for name, value in used.items() if name.startswith("changeover_api_requests_total"))


@dataclass
class Bench:
    kube: Kube
    samples: Samples
    client: Changeover
    env: dict[str, str]
    worker: asyncio.subprocess.Process
    metrics_port: int

    @property
    def namespace(self) -> str:
        return self.samples.namespace

    async def add(self, obj: Obj) -> str:
        deadline = time.monotonic() + RUNTIME_LAG_SECONDS
        while True:
            try:
                return ref(await self.kube.create(obj))
            except ApiError:
                if obj["kind"] != "TrainJob" or time.monotonic() > deadline:
                    raise
            await asyncio.sleep(0.2)

    async def patch(self, target: str, body: Obj) -> None:
        await self.kube.send_patch(await find(self.kube, target, self.namespace), body)

    async def wait(self, check: Check, timeout: float = 900) -> float:
        """The moment at which the check passed."""
        async with View(self.kube) as view:
            if waiting := await view.until(check, lambda _: None, timeout, 1):
                raise TimeoutError(waiting)
        return time.monotonic()

    async def until(self, target: str, holds: Callable[[Snapshot], object], timeout: float = 900) -> float:
        async def check(view: View) -> str | None:
            return None if holds(await snapshot(view, await find(view, target, self.namespace))) else target

        return await self.wait(check, timeout)

    async def look(self, target: str) -> Snapshot:
        return await snapshot(self.kube, await find(self.kube, target, self.namespace))

    async def running(self, target: str) -> float:
        return await self.until(target, lambda s: kind_of(target).state(s) == "running")

    async def gone(self, labels: str = "") -> float:
        """When no pod with these labels is left."""
        return await self._none_left(Query("Pod", self.namespace, labels=labels))

    async def _none_left(self, where: Query) -> float:
        async def check(view: View) -> str | None:
            left = await view.list(where)
            return f"{ref(left[0])} is still there" if left else None

        return await self.wait(check)

    async def metrics(self) -> Counter[str]:
        """The worker's."""
        async with aiohttp.request("GET", f"http://127.0.0.1:{self.metrics_port}/metrics") as response:
            series = re.findall(r"^(\w\S*) (\S+)$", await response.text(), re.MULTILINE)
        return Counter({name: float(value) for name, value in series})

    def peak_megabytes(self) -> int:
        """The worker's."""
        return int(re.findall(r"VmHWM:\s*(\d+)", Path(f"/proc/{self.worker.pid}/status").read_text())[0]) // 1024

    async def pod_count_is(self, wanted: int) -> float:
        """Asks for one pod and a count, since watching thousands would take a core from what is being measured."""
        path = await self.kube.path(Query("Pod", self.namespace))
        for _ in range(36_000):
            page = (await self.kube.read(Call("GET", path, params={"limit": "1"}))).json()
            if len(page["items"]) + page["metadata"].get("remainingItemCount", 0) == wanted:
                return time.monotonic()
            await asyncio.sleep(0.25 + page["metadata"].get("remainingItemCount", 0) / 5000)
        raise TimeoutError

    async def cli(self, *words: str) -> Any:
        command = (COMMAND, *words, "-n", self.namespace, "-o", "json")
        pipe = asyncio.subprocess.PIPE
        process = await asyncio.create_subprocess_exec(*command, stdout=pipe, stderr=pipe, env=os.environ | self.env)
        out, err = await process.communicate()
        if process.returncode:
            raise RuntimeError(err.decode()[-2000:])
        return json.loads(out)

    async def remove(self, *targets: str) -> None:
        for target in targets:
            await self.client.run(Suspend(target=target, namespace=self.namespace, checkpoint=False))
            await self.delete(await find(self.kube, target, self.namespace))

    async def delete(self, obj: Obj) -> None:
        """Returns once its name is free. KubeRay's finalizer keeps a RayService for a moment."""
        await self.kube.delete(query(obj), uid(obj))
        await self._none_left(query(obj))


@asynccontextmanager
async def bench(options: argparse.Namespace) -> AsyncIterator[Bench]:
    async with AsyncExitStack() as exits:
        folder, env = Path(exits.enter_context(tempfile.TemporaryDirectory())), {}
        if options.local:
            await exits.enter_async_context((plane := ControlPlane(folder)).running())
            env["KUBECONFIG"] = str(plane.kubeconfig)
        cluster = kubeconfig.require(files=env.get("KUBECONFIG"))
        kube = await exits.enter_async_context(Kube(cluster))
        samples = Samples(f"bench-{secrets.token_hex(3)}", options.image, not options.no_token_auth)
        namespace = await kube.create({"kind": "Namespace", "metadata": {"name": samples.namespace}})
        exits.push_async_callback(kube.delete, query(namespace), uid(namespace))
        await kube.create(samples.programs())
        server = await exits.enter_async_context(programs.temporal_server(await programs.find("temporal"), folder))
        env["TEMPORAL_ADDRESS"], (port,) = server.address, programs.free_ports(1)
        # Kubernetes lists and watches a namespace that does not exist as an empty one.
        served = [samples.namespace, *(f"{samples.namespace}-{index}" for index in range(1, options.namespaces))]
        command = [COMMAND, "worker", f"--namespaces={','.join(served)}", f"--listen=127.0.0.1:{port}"]
        worker = await exits.enter_async_context(programs.running(command, folder / "worker.log", env))
        await asyncio.sleep(4)
        client = Changeover(await Client.connect(server.address), cluster=cluster)
        yield Bench(kube, samples, client, env, worker, port)


def main(parser: argparse.ArgumentParser, measure: Callable[[Bench, argparse.Namespace], Awaitable[None]]) -> None:
    async def run(options: argparse.Namespace) -> None:
        async with bench(options) as prepared:
            await measure(prepared, options)

    asyncio.run(run(parser.parse_args()))
