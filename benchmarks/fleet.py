"""Suspends fleets of RayJobs whose ten pods are never scheduled, and shows where the worker's time goes."""

import argparse
import asyncio
import re
import time
from collections import Counter
from pathlib import Path

import aiohttp
import psutil

from benchmarks.bench import Bench, arguments, main
from changeover import Fleet
from changeover.kube.client import Call, in_batches
from changeover.objects import Query, query, uid


async def pods_left(bench: Bench, wanted: int) -> float:
    """Asks for one pod and a count, since watching thousands would take a core from what is being measured."""
    path = await bench.kube.path(Query("Pod", bench.namespace))
    for _ in range(36_000):
        page = (await bench.kube.read(Call("GET", path, params={"limit": "1"}))).json()
        if len(page["items"]) + page["metadata"].get("remainingItemCount", 0) == wanted:
            return time.monotonic()
        await asyncio.sleep(0.25)
    raise TimeoutError


async def add_fleet(bench: Bench, size: int) -> None:
    jobs = [bench.samples.rayjob(f"job-{index}", workers=9, gated=True) for index in range(size)]
    await in_batches(
        bench.kube.create(job | {"spec": job["spec"] | {"shutdownAfterJobFinishes": True}}) for job in jobs
    )
    await pods_left(bench, size * 10)
    await asyncio.sleep(10)


async def remove_fleet(bench: Bench) -> None:
    await in_batches(
        bench.kube.delete(query(j), uid(j)) for j in await bench.kube.list(Query("RayJob", bench.namespace))
    )
    while await bench.kube.list(Query("RayJob", bench.namespace)):
        await asyncio.sleep(1)
    await asyncio.sleep(5)


async def metrics(bench: Bench) -> Counter[str]:
    async with aiohttp.request("GET", f"http://127.0.0.1:{bench.metrics_port}/metrics") as response:
        return Counter(
            {name: float(value) for name, value in re.findall(r"^(\w\S*) (\S+)$", await response.text(), re.M)}
        )


def api_requests(used: Counter[str]) -> int:
    return sum(value for name, value in used.items() if name.startswith("changeover_api_requests_total"))


def cpu_seconds() -> Counter[str]:
    """By program, for everything on this machine."""
    used: Counter[str] = Counter()
    for process in psutil.process_iter(["name", "cpu_times"]):
        used[process.info["name"]] += sum(process.info["cpu_times"][:2])
    return used


async def ours(bench: Bench, size: int) -> float:
    await add_fleet(bench, size)
    before, cpu, began = await metrics(bench), cpu_seconds(), time.monotonic()
    handle = await bench.client.start(Fleet(operation="suspend", namespace=bench.namespace, kinds=["rayjob"], all=True))
    seconds = await pods_left(bench, 0) - began
    busiest = {name: round(used, 1) for name, used in (cpu_seconds() - cpu).most_common(8)}
    outcomes = (await handle.result()).tally()
    used = await metrics(bench) - before
    requests = api_requests(used)
    peak = re.findall(r"VmHWM:\s*(\d+)", Path(f"/proc/{bench.worker.pid}/status").read_text())[0]
    runs = [run async for run in bench.client.temporal.list_workflows("WorkflowType = 'Fleet'")]
    steps = {name.split('"')[1]: round(value / size, 2) for name, value in used.items() if "step_seconds_sum" in name}
    print(f"ours, {size}: {seconds:.1f} s, {dict(outcomes)}")
    print(f"  per object: {seconds / size * 1000:.0f} ms, {requests / size:.1f} API requests, ", end="")
    print(f"{used['process_cpu_seconds_total'] / size * 1000:.0f} ms of the worker's CPU; seconds in steps {steps}")
    print(f"  CPU seconds: {busiest}")
    print(
        f"  worker's peak memory {int(peak) // 1024} MB; longest history {max(r.history_length for r in runs)} events",
        flush=True,
    )
    await remove_fleet(bench)
    return seconds


async def stock(bench: Bench, size: int) -> float:
    await add_fleet(bench, size)
    jobs, began = await bench.kube.list(Query("RayJob", bench.namespace)), time.monotonic()
    await in_batches(bench.kube.send_patch(job, {"spec": {"suspend": True}}) for job in jobs)
    seconds = await pods_left(bench, 0) - began
    print(f"stock, {size}: {seconds:.1f} s", flush=True)
    await remove_fleet(bench)
    return seconds


async def measure(bench: Bench, options: argparse.Namespace) -> None:
    for size in options.sizes * options.rounds:
        seconds = await ours(bench, size)
        if not options.local and not options.ours_only:  # the stand-ins measure nothing about KubeRay
            print(f"{await stock(bench, size) / seconds:.1f}x sooner than stock")


if __name__ == "__main__":
    parser = arguments(__doc__, rounds=1)
    parser.add_argument("--sizes", type=int, nargs="+", default=[100])
    parser.add_argument("--ours-only", action="store_true")
    main(parser, measure)
