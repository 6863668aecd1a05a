"""What a worker costs the API server while it has nothing to do."""

import argparse
import asyncio

from benchmarks.bench import Bench, api_requests, arguments, main

SETTLE_SECONDS = 120


async def measure(bench: Bench, options: argparse.Namespace) -> None:
    await asyncio.sleep(SETTLE_SECONDS)
    before = await bench.metrics()
    await asyncio.sleep(60 * options.minutes)
    after = await bench.metrics()
    used, memory = after - before, after["process_resident_memory_bytes"] / 2**20
    print(
        f"{options.namespaces} namespaces: {api_requests(used) / options.minutes:.0f} API requests a minute, "
        f"{used['process_cpu_seconds_total'] / options.minutes:.1f} CPU-seconds a minute, {memory:.0f} MB"
    )


if __name__ == "__main__":
    parser = arguments(__doc__, rounds=1)
    parser.set_defaults(namespaces=20)
    parser.add_argument("--minutes", type=int, default=20, help="each watch is renewed about every ten")
    main(parser, measure)
