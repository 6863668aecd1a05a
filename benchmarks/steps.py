"""Rollouts of a RayService on a cluster with one GPU to spare or none, beside stock on a cluster with room."""

import argparse
import asyncio
import json
import re
import time
from collections import Counter
from collections.abc import Awaitable
from contextlib import suppress
from dataclasses import replace

from benchmarks.bench import Bench, api_requests, arguments, main, report
from benchmarks.clients import clients, streams
from changeover import Failed, Rollout
from changeover.kinds import pods, ray, rayservice
from changeover.local import gpus
from changeover.objects import Obj, Query, name
from changeover.plans import serve
from changeover.ray.dashboard import Ray

TARGET = "rayservice/echo"
MIXED = [(0.1, False), *[(0.2, True)] * 4]
STREAM_SECONDS = 5
STOCK_SECONDS = 90
"""How long stock is given on a full cluster."""
ABORTS = [("Drain old", 1), ("Add new", 2), ("Judge", 1), ("Drain old", 2), ("Add new", 3), ("Bake", 1)]
"""With --max-surge 0, each step's summary, and its occurrence."""


def _differing_kinds(stock: Obj, ours: Obj) -> list[str]:
    kinds = [kind for kind in stock | ours if ours.get(kind) != stock.get(kind)]
    for kind in kinds:
        print(f"  {kind} with stock: {stock.get(kind)}\n  {kind} with ours: {ours.get(kind)}", flush=True)
    return kinds


class Steps:
    def __init__(self, bench: Bench, workers: int) -> None:
        self.bench, self.workers, self.versions = bench, workers, 1
        self.answers = Counter[str]()

    async def set_spare(self, spare: int) -> None:
        node = (await self.bench.kube.list(Query("Node")))[0]
        await gpus.set_gpus(self.bench.kube, name(node), self.bench.samples.gpu, self.workers + spare)

    async def add_service(self) -> None:
        await self.bench.running(await self.bench.add(self.bench.samples.gpu_service(workers=self.workers)))
        await self.bench.until(TARGET, lambda s: all(map(pods.ready, s.pods)))
        await asyncio.sleep(2)

    def next_spec(self) -> Obj:
        self.versions += 1
        spec = self.bench.samples.gpu_service(workers=self.workers, VERSION=f"v{self.versions}")["spec"]
        return {"spec": {"rayClusterConfig": spec["rayClusterConfig"]}}

    def request(self, **options: object) -> Rollout:
        fields = {"target": TARGET, "namespace": self.bench.namespace, "patch": json.dumps(self.next_spec())}
        return Rollout.parse(fields | options)

    async def timed(self, what: str, rollout: Awaitable[object]) -> tuple[float, float]:
        """The seconds until the old pods are gone, and the GPU-seconds held meanwhile."""
        old, lost = rayservice.active((await self.bench.look(TARGET)).target), self.answers["lost"]
        async with gpus.usage(self.bench.kube, self.bench.namespace) as used:
            began = time.monotonic()
            await rollout
            seconds = await self.bench.gone(f"{ray.CLUSTER}={old}") - began
        extra = used.gpu_seconds - self.workers * seconds
        print(
            f"  {what}: {seconds:.0f} s, at most {used.most_held} GPUs, {used.gpu_seconds:.0f} GPU-seconds "
            f"({extra:+.0f} beyond its own), {self.answers['lost'] - lost} lost",
            flush=True,
        )
        return seconds, used.gpu_seconds

    async def end_state(self) -> Obj:
        """Every object of the service, and Serve's configuration, less the names and versions that must differ."""
        await asyncio.sleep(3)
        s = await self.bench.look(TARGET)
        head = ray.head(s.pods, cluster := rayservice.active(s.target))
        assert head
        status = await (await Ray.connect(self.bench.kube, head)).serve()
        services = await self.bench.kube.list(Query("Service", self.bench.namespace))
        state = {"Serve": [[app["deployed_app_config"] for app in status["applications"].values()]]}
        state["Serve"].append([each["deployment_config"] for each in serve.deployments(status).values()])
        for obj in (s.target, *s.parts, *s.pods, *services):
            kept = [obj["metadata"].get(field) for field in ("labels", "annotations", "finalizers")]
            state.setdefault(obj["kind"], []).append([*kept, obj["spec"]])
        varying = rf'{cluster}|"v\d+"|kube-api-access-\w+|(workers-to-delete|recreate-hash)": "\w+"'
        return {kind: sorted(re.sub(varying, "", json.dumps(obj)) for obj in listed) for kind, listed in state.items()}

    async def ours(self, surge: int, rounds: int, stock_state: Obj | None) -> None:
        await self.set_spare(surge)
        runs, differences = [], Counter[str]()
        for _ in range(rounds):
            runs.append(await self.timed(f"surge {surge}", self.bench.client.run(self.request(max_surge=surge))))
            differences.update(_differing_kinds(stock_state, await self.end_state()) if stock_state else [])
        report(f"--max-surge {surge}", [seconds for seconds, _ in runs])
        report("  GPU-seconds", [held for _, held in runs])
        if stock_state:
            print(f"  kinds of object that ended otherwise than with stock: {dict(differences)}", flush=True)

    async def abort(self, step: str, times: int) -> None:
        before, lost = await self.end_state(), self.answers["lost"]
        handle = await self.bench.client.start(self.request(max_surge=0, bake=300, step_time=2))
        seen = 0
        async for progress in handle.progress():
            if (seen := seen + (progress.step.startswith(step) and not progress.done)) == times:
                break
        await asyncio.sleep(1)
        began = time.monotonic()
        await handle.cancel()
        with suppress(Failed):
            await handle.result()
        took, same = time.monotonic() - began, await self.end_state() == before
        lost = self.answers["lost"] - lost
        print(f"  abort in {step!r} {times}: {took:.0f} s, {lost} lost, as it began: {same}", flush=True)

    async def stock_with_room(self) -> Obj:
        await self.set_spare(self.workers)
        await self.timed("stock, with room", self.bench.patch(TARGET, self.next_spec()))
        return await self.end_state()

    async def stock_when_full(self) -> None:
        await self.set_spare(1)
        old = rayservice.active((await self.bench.look(TARGET)).target)
        await self.bench.patch(TARGET, self.next_spec())
        await asyncio.sleep(STOCK_SECONDS)
        s = await self.bench.look(TARGET)
        pending, switched = sum(map(pods.has_no_room, s.pods)), rayservice.active(s.target) != old
        print(f"stock with one GPU spare, after {STOCK_SECONDS} s: switched: {switched}; pending pods: {pending}")


async def beside_stock(steps: Steps, options: argparse.Namespace) -> None:
    (service,) = await steps.bench.kube.list(Query("Service", steps.bench.namespace, "echo-serve-svc"))
    address = service["spec"]["clusterIP"]
    async with clients(lambda: address, MIXED) as steps.answers, streams(address, STREAM_SECONDS, steps.answers):
        stock_state = None if options.ours_only else await steps.stock_with_room()
        await asyncio.sleep(STREAM_SECONDS)
        steps.answers.clear()
        for surge, rounds in ((1, options.rounds), (0, options.rounds_with_none)):
            if rounds:
                await steps.ours(surge, rounds, stock_state)
        for step, times in ABORTS * options.aborts:
            await steps.set_spare(0)
            await steps.abort(step, times)
        print(f"ours lost {steps.answers['lost']} of {steps.answers.total()} requests", flush=True)
    if options.stock_when_full:
        await steps.stock_when_full()


async def cost(steps: Steps) -> None:
    await steps.set_spare(1)
    before, began = await steps.bench.metrics(), time.monotonic()
    await (handle := await steps.bench.client.start(steps.request(max_surge=1))).result()
    seconds, used = time.monotonic() - began, await steps.bench.metrics() - before
    requests = api_requests(used)
    run = (await handle.workflow.describe()).raw_info
    each = [total / steps.workers for total in (seconds, requests, run.history_length, run.history_size_bytes / 1024)]
    print("{} workers; for each, {:.1f} s, {:.0f} API requests, {:.0f} events, {:.0f} KB".format(steps.workers, *each))


async def measure(bench: Bench, options: argparse.Namespace) -> None:
    bench.samples = replace(bench.samples, gpu=f"{bench.namespace}.example.com/gpu")
    steps = Steps(bench, options.workers)
    await steps.set_spare(0)
    await steps.add_service()
    await (cost(steps) if options.local else beside_stock(steps, options))
    await bench.remove(TARGET)


if __name__ == "__main__":
    parser = arguments(__doc__, rounds=20)
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--rounds-with-none", type=int, default=0, help="more rounds, with no GPU to spare")
    parser.add_argument("--aborts", action="store_true", help="also abort at each step")
    parser.add_argument("--ours-only", action="store_true", help="leave out stock on a cluster with room")
    parser.add_argument("--stock-when-full", action="store_true", help="also try stock with one GPU to spare")
    main(parser, measure)
