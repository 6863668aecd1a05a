"""What a worker costs the API server while it has nothing to do."""

import argparse
import asyncio
from dataclasses import replace

from benchmarks.bench import COMMAND, Bench, arguments, main
from benchmarks.fleet import api_requests, metrics
from changeover.embedded import programs

SETTLE_SECONDS = 120


async def measure(bench: Bench, options: argparse.Namespace) -> None:
    """The namespaces need not exist: Kubernetes lists and watches an absent one as an empty one."""
    namespaces = ",".join(f"{bench.namespace}-{index}" for index in range(options.namespaces))
    (port,) = programs.free_ports(1)
    command = [COMMAND, "worker", f"--namespaces={namespaces}", f"--listen=127.0.0.1:{port}"]
    async with programs.running(command, bench.folder / "idle.log", bench.env):
        idle = replace(bench, metrics_port=port)
        await asyncio.sleep(SETTLE_SECONDS)
        before = await metrics(idle)
        await asyncio.sleep(60 * options.minutes)
        after = await metrics(idle)
    used, memory = after - before, after["process_resident_memory_bytes"] / 2**20
    print(
        f"{options.namespaces} namespaces: {api_requests(used) / options.minutes:.0f} API requests a minute, "
        f"{used['process_cpu_seconds_total'] / options.minutes:.1f} CPU-seconds a minute, {memory:.0f} MB"
    )


if __name__ == "__main__":
    parser = arguments(__doc__, rounds=1)
    parser.add_argument("--namespaces", type=int, default=20)
    parser.add_argument("--minutes", type=int, default=20, help="each watch is renewed about every ten")
    main(parser, measure)
