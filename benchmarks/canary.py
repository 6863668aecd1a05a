"""Good and bad releases of a one-pod RayService, under about 100 requests a second."""

import argparse
import asyncio
import json
import time
from collections import Counter

from benchmarks.bench import Bench, arguments, main
from benchmarks.clients import clients
from changeover import Failed, Result, Rollout
from changeover.kinds import rayservice
from changeover.objects import Obj, Query

TARGET = "rayservice/echo"
BUSY = [(0.06, False)] * 4 + [(0.06, True)] * 4
STOCK_SECONDS = 30
"""Stock never goes back, so its failures are counted for this long."""


class Releases:
    def __init__(self, bench: Bench, answers: Counter[str]) -> None:
        self.bench, self.answers = bench, answers

    def patch(self, version: str, **variables: str) -> Obj:
        spec = self.bench.samples.rayservice(workers=0, VERSION=version, **variables)["spec"]
        return {"spec": {"rayClusterConfig": spec["rayClusterConfig"]}}

    async def roll(self, patch: Obj, **options: str) -> Result:
        request = {"target": TARGET, "namespace": self.bench.namespace, "patch": json.dumps(patch), **options}
        try:
            return await self.bench.client.run(Rollout.parse(request))
        except Failed as failure:
            assert failure.result
            return failure.result

    async def failures_of(self, version: str, seen: list[float]) -> None:
        """Notes when each of its failed requests was answered."""
        for _ in range(100_000):
            seen += [time.monotonic()] * (self.answers[f"{version} failed"] - len(seen))
            await asyncio.sleep(0.02)

    async def bad(self, what: str, version: str, patch: Obj, **options: str) -> None:
        seen: list[float] = []
        watching = asyncio.create_task(self.failures_of(version, seen))
        result = await self.roll(patch, **options)
        watching.cancel()
        failed = f"{len(seen)} requests failed, over {seen[-1] - seen[0]:.2f} s" if seen else "no request failed"
        print(f"{what}: {failed}\n  {result.outcome}: {result.summary}", flush=True)

    async def slower(self) -> None:
        """On busy cores Serve itself adds tens of milliseconds, so the old version must take more than that."""
        await self.roll(self.patch("quick", DELAY_SECONDS="0.1"))
        await self.bad("takes 500 ms, not 100", "slow", self.patch("slow", DELAY_SECONDS="0.5"), max_latency="2x")

    async def good(self, rounds: int) -> None:
        """The first half are of a service that fails one request in fifty by itself."""
        verdicts, lost = Counter[str | None](), self.answers["lost"]
        for number in range(rounds):
            flaky = {"FAIL_EVERY": "50"} if number < rounds // 2 else {}
            result = await self.roll(self.patch(f"good-{number}", DELAY_SECONDS="0.02", **flaky))
            assert result.rolled
            verdicts[result.rolled.verdict] += 1
            print(f"  {result.outcome}: {result.summary}", flush=True)
        print(f"good releases: {dict(verdicts)}; {self.answers['lost'] - lost} requests lost", flush=True)

    async def stock(self) -> None:
        old, before = rayservice.active((await self.bench.look(TARGET)).target), self.answers["broken failed"]
        await self.bench.patch(TARGET, self.patch("broken"))
        await self.bench.until(TARGET, lambda s: rayservice.active(s.target) != old)
        await asyncio.sleep(STOCK_SECONDS)
        print(f"stock: {self.answers['broken failed'] - before} requests failed in {STOCK_SECONDS} s", flush=True)


async def measure(bench: Bench, options: argparse.Namespace) -> None:
    await bench.running(await bench.add(bench.samples.rayservice(workers=0, DELAY_SECONDS="0.02", FAIL_EVERY="50")))
    await asyncio.sleep(3)
    (service,) = await bench.kube.list(Query("Service", bench.namespace, "echo-serve-svc"))
    async with clients(lambda: service["spec"]["clusterIP"], BUSY) as answers:
        releases = Releases(bench, answers)
        await releases.good(options.rounds)
        await releases.bad("fails every request", "broken", releases.patch("broken"))
        await releases.bad("fails one in ten", "flaky", releases.patch("flaky", FAIL_EVERY="10"))
        await releases.slower()
        print(f"in all, {answers['lost']} of {answers.total()} requests were lost", flush=True)
        await releases.stock()
    await bench.remove(TARGET)


if __name__ == "__main__":
    main(arguments(__doc__, rounds=20), measure)
