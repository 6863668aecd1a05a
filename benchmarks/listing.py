"""`changeover list` on running RayClusters and JobSets of one pod each, from the start of the CLI to its end."""

import argparse
import asyncio
import time

from benchmarks.bench import Bench, arguments, main, report
from changeover.kube.client import in_batches

MOST_LOOKS = 100


async def measure(bench: Bench, options: argparse.Namespace) -> None:
    names = [f"object-{index}" for index in range(options.size // 2)]
    await in_batches(bench.kube.create(bench.samples.raycluster(name, workers=0)) for name in names)
    await in_batches(bench.kube.create(bench.samples.jobset(name, pods=1)) for name in names)
    for _ in range(MOST_LOOKS):
        await asyncio.sleep(10)
        if all(row["state"] == "running" for row in await bench.cli("list")):
            break
    await asyncio.sleep(10)
    times = []
    for _ in range(options.rounds):
        began = time.monotonic()
        rows = await bench.cli("list")
        times.append(time.monotonic() - began)
    report(f"{len(rows)} objects, {sum(row['state'] == 'running' for row in rows)} of them running", times)


if __name__ == "__main__":
    parser = arguments(__doc__, rounds=5)
    parser.add_argument("--size", type=int, default=1000)
    main(parser, measure)
