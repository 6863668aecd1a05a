"""Rollouts of a RayService with a head and a worker, under load."""

import argparse
import asyncio
import json
import time
from collections import Counter

import aiohttp

from benchmarks.bench import Bench, arguments, main, report
from benchmarks.clients import ask, clients, lagging
from changeover import Rollout
from changeover.kinds import pods, ray, rayservice
from changeover.kube.view import View
from changeover.objects import Obj, Query, dig

TARGET = "rayservice/echo"
MIXED = [(0.1, False), (15.0, True), *[(0.2, True)] * 4]


class Rollouts:
    def __init__(self, bench: Bench, address: str, answers: Counter[str]) -> None:
        self.bench, self.address, self.answers, self.versions = bench, address, answers, 1

    async def next_spec(self) -> Obj:
        self.versions += 1
        spec = self.bench.samples.rayservice(VERSION=f"v{self.versions}")["spec"]
        return {"spec": {"rayClusterConfig": spec["rayClusterConfig"]}}

    async def selected(self, holds: bool, cluster: str) -> float:
        """When the serve Service comes to select this cluster, or ceases to."""

        async def check(view: View) -> str | None:
            (service,) = await view.list(Query("Service", self.bench.namespace, "echo-serve-svc"))
            selected = service["spec"]["selector"].get(ray.CLUSTER)  # during the canary, none
            return None if selected and (selected == cluster) == holds else "no switch"

        return await self.bench.wait(check)

    async def active(self) -> str:
        return rayservice.active((await self.bench.look(TARGET)).target)

    async def roll(self, stock: bool = False, stream: int = 0) -> float:
        """The seconds from the switch until the old pods are gone."""
        old, patch, lost = await self.active(), await self.next_spec(), self.answers["lost"]
        async with aiohttp.ClientSession() as session:
            streaming = asyncio.create_task(ask(session, self.address, stream))
            change = (
                self.bench.patch(TARGET, patch)
                if stock
                else self.bench.cli("rollout", TARGET, "--patch", json.dumps(patch))
            )
            changing = asyncio.create_task(change)
            switched = await self.selected(False, old)
            seconds = await self.bench.gone(f"{ray.CLUSTER}={old}") - switched
            await changing
            await asyncio.sleep(16 * stock)  # until the slow client has tried its old connection
            cut = f"; the {stream} s stream {'was cut' if await streaming == 'lost' else 'finished'}" if stream else ""
            await streaming
        print(f"  {'stock' if stock else 'ours'}: {seconds:.2f} s, {self.answers['lost'] - lost} lost{cut}", flush=True)
        return seconds

    async def go_back(self) -> None:
        old, lost = await self.active(), self.answers["lost"]
        request = Rollout(
            target=TARGET, namespace=self.bench.namespace, patch=json.dumps(await self.next_spec()), bake=300
        )
        async for progress in (await self.bench.client.start(request)).progress():
            if progress.step.startswith("Bake"):
                break
        await asyncio.sleep(3)
        began, aborting = time.monotonic(), asyncio.create_task(self.bench.cli("abort", TARGET))
        seconds = await self.selected(True, old) - began
        await aborting
        print(f"  back {seconds:.2f} s after `changeover abort`, {self.answers['lost'] - lost} lost", flush=True)

    async def through_ingress(self) -> None:
        backend = {"service": {"name": "echo-serve-svc", "port": {"number": 8000}}}
        metadata = {"name": "web", "namespace": self.bench.namespace}
        await self.bench.add({"kind": "Ingress", "metadata": metadata, "spec": {"defaultBackend": backend}})

        async def backends() -> list[str]:
            labels = "kubernetes.io/service-name=echo-serve-svc"
            slices = await self.bench.kube.list(Query("EndpointSlice", self.bench.namespace, labels=labels))
            return [e["addresses"][0] for s in slices for e in s["endpoints"] if dig(e, "conditions", "ready")]

        async with lagging(backends, 45) as address, clients(address, [(7.0, False)]) as sparse:
            await self.roll()
        print(f"  through an ingress that lags by 45 s: {sparse['lost']} of {sparse.total()} lost", flush=True)


async def measure(bench: Bench, options: argparse.Namespace) -> None:
    await bench.running(await bench.add(bench.samples.rayservice()))
    await bench.until(TARGET, lambda s: all(map(pods.ready, s.pods)))
    await asyncio.sleep(2)
    (service,) = await bench.kube.list(Query("Service", bench.namespace, "echo-serve-svc"))
    async with clients(lambda: service["spec"]["clusterIP"], MIXED) as answers:
        rollouts = Rollouts(bench, service["spec"]["clusterIP"], answers)
        if options.all:
            await rollouts.go_back()
        ours = report("ours", [await rollouts.roll() for _ in range(options.rounds)])
        if options.all:
            await rollouts.roll(stream=150)
            await rollouts.through_ingress()
        print(f"ours lost {answers['lost']} of {answers.total()} requests", flush=True)
        stock = await rollouts.roll(stock=True, stream=150 * options.all)
    print(f"the old pods were gone {stock / ours:.1f}x sooner than with stock")
    await bench.remove(TARGET)


if __name__ == "__main__":
    parser = arguments(__doc__, rounds=20)
    parser.add_argument("--all", action="store_true", help="also an abort, a 150 s stream and a lagging ingress")
    main(parser, measure)
