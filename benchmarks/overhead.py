"""Our own time on the embedded server: from the request to the first write, plus from the last pod to the result."""

import argparse
import asyncio
import json
import os
import signal
import statistics
import tempfile
import time
from collections import defaultdict
from collections.abc import Awaitable, Callable

from benchmarks.bench import COMMAND, Bench, arguments, main
from changeover import Changeover
from changeover.api.requests import REQUESTS
from changeover.embedded import programs
from changeover.embedded.home import Home
from changeover.kube.snapshot import target_query
from changeover.kube.view import View
from changeover.objects import Query, deleting, dig, uid

Interface = Callable[[str, dict[str, str]], Awaitable[object]]


async def timed(bench: Bench, interface: Interface, verb: str, target: str, size: int) -> tuple[float, float]:
    before = await bench.look(target)
    fields = {"target": target, "namespace": bench.namespace}
    fields |= {"image": f"example/ray:{time.monotonic_ns()}"} if verb == "rollout" else {}
    old, generation = set(map(uid, before.pods)), before.target["metadata"]["generation"]

    async def written(view: View) -> str | None:
        (now,) = await view.list(target_query(target, bench.namespace))
        retrying = dig(now, "status", "jobDeploymentStatus") == "Retrying"
        return None if retrying or now["metadata"]["generation"] != generation else "no write yet"

    async def settled(view: View) -> str | None:
        listed = await view.list(Query("Pod", bench.namespace))
        running = [pod for pod in listed if pod["status"]["phase"] == "Running" and not deleting(pod)]
        done = not old & set(map(uid, listed)) and len(running) >= (0 if verb == "suspend" else size)
        return None if done else "the pods are still moving"

    first, last = (asyncio.create_task(bench.wait(check)) for check in (written, settled))
    await asyncio.sleep(0.5)
    began = time.monotonic()
    await interface(verb, fields)
    ended = time.monotonic()
    return await first - began, max(0, ended - await last)


def interfaces(temporal: str, home: Home) -> dict[str, Interface]:
    async def call(*command: str) -> None:
        quiet = asyncio.subprocess.DEVNULL
        if await (await asyncio.create_subprocess_exec(*command, stdout=quiet, stderr=quiet)).wait():
            raise RuntimeError(f"{command} failed")

    async def sdk(verb: str, fields: dict[str, str]) -> None:
        await (await Changeover.connect()).run(REQUESTS[verb].parse(fields))

    async def raw(verb: str, fields: dict[str, str]) -> None:
        where = ["--address", json.loads(home.address.read_text())["address"], "--task-queue", "changeover"]
        await call(temporal, "workflow", "execute", *where, "--type", verb.title(), "--input", json.dumps(fields))

    async def cli(verb: str, fields: dict[str, str]) -> None:
        await call(COMMAND, verb, fields.pop("target"), *(f"--{key}={value}" for key, value in fields.items()))

    return {"CLI, cold": cli, "SDK, cold": sdk, "SDK": sdk, "temporal": raw, "CLI": cli}


async def stop(home: Home) -> None:
    if home.address.exists():
        os.kill(json.loads(home.address.read_text())["pid"], signal.SIGTERM)
    while programs.is_held(home.alive):
        await asyncio.sleep(0.1)


async def measure(bench: Bench, options: argparse.Namespace) -> None:
    bench.worker.terminate()
    with tempfile.TemporaryDirectory() as state:
        os.environ.update(bench.env, TEMPORAL_ADDRESS="", XDG_STATE_HOME=state)
        ways = interfaces(await programs.find("temporal"), home := Home.of(bench.kube.cluster))
        for size in options.pods:
            job, service = (
                bench.samples.rayjob(workers=size - 1, SAVE_SECONDS="0"),
                bench.samples.rayservice(workers=size - 1),
            )
            job["spec"]["submissionMode"] = "HTTPMode"
            for obj, verbs in ((job, ["suspend", "resume", "restart"]), (service, ["rollout"])):
                await bench.running(target := await bench.add(obj))
                times: dict[str, dict[str, list[tuple[float, float]]]] = defaultdict(lambda: defaultdict(list))
                for way in [name for name in ways for _ in range(1 if "cold" in name else options.rounds)]:
                    for verb in verbs:
                        if "cold" in way:
                            await stop(home)
                        times[verb][way].append(await timed(bench, ways[way], verb, target, size))
                for verb, row in times.items():
                    halves = {way: map(statistics.median, zip(*runs, strict=True)) for way, runs in row.items()}
                    cells = (f"{way} {first:.2f} + {last:.2f}" for way, (first, last) in halves.items())
                    print(f"{verb}, {size} pods: {'; '.join(cells)}", flush=True)
                bench.client = await Changeover.connect()
                await bench.remove(target)
        await stop(home)


if __name__ == "__main__":
    parser = arguments(__doc__, rounds=3)
    parser.add_argument("--pods", type=int, nargs="+", default=[2, 200])
    main(parser, measure)
