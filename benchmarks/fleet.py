"""Suspends fleets of RayJobs whose pods are never scheduled, and shows where the worker's time goes."""

import argparse
import asyncio
import time
from collections import Counter

import psutil

from benchmarks.bench import Bench, api_requests, arguments, main
from changeover import Fleet
from changeover.kube.client import in_batches
from changeover.objects import Query, query, uid


async def add_fleet(bench: Bench, size: int, pods: int) -> None:
    jobs = [bench.samples.rayjob(f"job-{index}", workers=pods - 1, gated=True) for index in range(size)]
    await in_batches(
        bench.kube.create(job | {"spec": job["spec"] | {"shutdownAfterJobFinishes": True}}) for job in jobs
    )
    await bench.pod_count_is(size * pods)
    await asyncio.sleep(10)


async def remove_fleet(bench: Bench) -> None:
    await in_batches(
        bench.kube.delete(query(j), uid(j)) for j in await bench.kube.list(Query("RayJob", bench.namespace))
    )
    while await bench.kube.list(Query("RayJob", bench.namespace)):
        await asyncio.sleep(1)
    await asyncio.sleep(5)


def cpu_seconds() -> Counter[str]:
    """By program, for everything on this machine."""
    used: Counter[str] = Counter()
    for process in psutil.process_iter(["name", "cpu_times"]):
        used[process.info["name"]] += sum(process.info["cpu_times"][:2])
    return used


def busiest_since(before: Counter[str]) -> dict[str, float]:
    return {name: round(used, 1) for name, used in (cpu_seconds() - before).most_common(8)}


async def ours(bench: Bench, size: int, pods: int) -> float:
    await add_fleet(bench, size, pods)
    before, cpu, began = await bench.metrics(), cpu_seconds(), time.monotonic()
    handle = await bench.client.start(Fleet(operation="suspend", namespace=bench.namespace, kinds=["rayjob"], all=True))
    seconds = await bench.pod_count_is(0) - began
    busiest = busiest_since(cpu)
    outcomes = (await handle.result()).tally()
    used = await bench.metrics() - before
    requests = api_requests(used)
    runs = [run async for run in bench.client.temporal.list_workflows("WorkflowType = 'Fleet'")]
    steps = {name.split('"')[1]: round(value / size, 2) for name, value in used.items() if "step_seconds_sum" in name}
    print(f"ours, {size}: {seconds:.1f} s, {dict(outcomes)}")
    print(f"  per object: {seconds / size * 1000:.0f} ms, {requests / size:.1f} API requests, ", end="")
    print(f"{used['process_cpu_seconds_total'] / size * 1000:.0f} ms of the worker's CPU; seconds in steps {steps}")
    print(f"  CPU seconds: {busiest}")
    longest = max(run.history_length for run in runs)
    print(f"  worker's peak memory {bench.peak_megabytes()} MB; longest history {longest} events", flush=True)
    return seconds


async def stock(bench: Bench, size: int, pods: int) -> float:
    await add_fleet(bench, size, pods)
    jobs, cpu, began = await bench.kube.list(Query("RayJob", bench.namespace)), cpu_seconds(), time.monotonic()
    await in_batches(bench.kube.send_patch(job, {"spec": {"suspend": True}}) for job in jobs)
    seconds = await bench.pod_count_is(0) - began
    print(f"stock, {size}: {seconds:.1f} s\n  CPU seconds: {busiest_since(cpu)}", flush=True)
    return seconds


async def measure(bench: Bench, options: argparse.Namespace) -> None:
    for size in options.sizes * options.rounds:
        await remove_fleet(bench)
        seconds = await ours(bench, size, options.pods)
        if not options.local and not options.ours_only:  # the stand-ins measure nothing about KubeRay
            await remove_fleet(bench)
            print(f"{await stock(bench, size, options.pods) / seconds:.1f}x sooner than stock")


if __name__ == "__main__":
    parser = arguments(__doc__, rounds=1)
    parser.add_argument("--sizes", type=int, nargs="+", default=[100])
    parser.add_argument("--pods", type=int, default=10, help="of each job")
    parser.add_argument("--ours-only", action="store_true")
    main(parser, measure)
