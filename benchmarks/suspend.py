"""From the command to the last pod gone, for a RayJob with a head, a worker and a submitter."""

import argparse
import asyncio
import time

from benchmarks.bench import Bench, arguments, main, report


async def once(bench: Bench, name: str, way: str) -> float:
    job = bench.samples.rayjob(name, SAVE_SECONDS="10")
    job["spec"]["shutdownAfterJobFinishes"] = True  # stock KubeRay needs it
    await bench.running(target := await bench.add(job))
    await asyncio.sleep(5)  # until the driver has set its handler
    gone, began, own = asyncio.create_task(bench.gone()), time.monotonic(), 0.0
    if way == "stock":
        await bench.patch(target, {"spec": {"suspend": True}})
    elif way == "no checkpoint":
        await bench.cli("suspend", target, "--no-checkpoint")
    else:
        (saved,) = (await bench.cli("suspend", target))["stopped"]["saved"]
        if saved["outcome"] != "exited" or "saved step" not in (await bench.cli("logs", target))["log"]:
            raise RuntimeError(f"the job did not save: {saved}")
        own = saved["seconds"]
    return await gone - began - own


async def measure(bench: Bench, options: argparse.Namespace) -> None:
    times: dict[str, list[float]] = {"stock": [], "no checkpoint": [], "checkpoint, less the job's own time": []}
    for number in range(options.rounds):
        for index, way in enumerate(times):
            times[way].append(await once(bench, f"job-{number}-{index}", way))
            print(f"  {way}: {times[way][-1]:.2f} s", flush=True)
    stock, *ours = (report(way, seconds) for way, seconds in times.items())
    print("sooner than stock by", " and ".join(f"{stock / seconds:.1f}x" for seconds in ours))


if __name__ == "__main__":
    main(arguments(__doc__, rounds=3), measure)
