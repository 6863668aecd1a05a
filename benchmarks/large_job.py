"""What the worker spends on one RayJob as its pods grow in number."""

import argparse
import time

from benchmarks.bench import Bench, api_requests, arguments, main
from changeover import Restart, Resume, Suspend


async def measure(bench: Bench, options: argparse.Namespace) -> None:
    for pods in options.pods:
        job = bench.samples.rayjob(f"job-{pods}", workers=pods - 1, SAVE_SECONDS="0")
        job["spec"]["submissionMode"] = "HTTPMode"  # so that there is no submitter pod
        await bench.running(target := await bench.add(job))
        for model in (Restart, Suspend, Resume):
            before, began = await bench.metrics(), time.monotonic()
            result = await bench.client.run(model(target=target, namespace=bench.namespace))
            seconds, used = time.monotonic() - began, await bench.metrics() - before
            print(
                f"{model.action}, {pods} pods: {result.outcome} in {seconds:.1f} s, {api_requests(used):.0f} API "
                f"requests, {used['process_cpu_seconds_total']:.1f} CPU-seconds, peak {bench.peak_megabytes()} MB",
                flush=True,
            )
        await bench.remove(target)


if __name__ == "__main__":
    parser = arguments(__doc__, rounds=1)
    parser.add_argument("--pods", type=int, nargs="+", default=[200, 2000])
    main(parser, measure)
