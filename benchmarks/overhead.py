"""Our own time: from the request to the first write to the object, plus from the last pod to the result."""

import argparse
import asyncio
import json
import os
import signal
import statistics
import tempfile
import time
from collections.abc import Awaitable, Callable
from pathlib import Path

from benchmarks.bench import COMMAND, Bench, arguments, main
from changeover import programs
from changeover.activities.snapshot import target_query
from changeover.activities.view import View
from changeover.objects import Query, deleting, dig, uid
from changeover.requests import REQUESTS

Interface = Callable[[str, str, dict[str, str]], Awaitable[object]]


async def timed(bench: Bench, interface: Interface, verb: str, target: str, size: int) -> float:
    before = await bench.look(target)
    fields = {"image": f"example/ray:{time.monotonic_ns()}"} if verb == "rollout" else {}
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
    await asyncio.sleep(0.3)
    began = time.monotonic()
    await interface(verb, target, fields)
    ended = time.monotonic()
    return await first - began + max(0, ended - await last)


def interfaces(bench: Bench, temporal: str, state: Path) -> dict[str, Interface]:
    async def call(*command: str, **variables: str) -> None:
        env, quiet = os.environ | bench.env | variables, asyncio.subprocess.DEVNULL
        if await (await asyncio.create_subprocess_exec(*command, env=env, stdout=quiet, stderr=quiet)).wait():
            raise RuntimeError(f"{command} failed")

    async def sdk(verb: str, target: str, fields: dict[str, str]) -> None:
        await bench.client.run(REQUESTS[verb].parse({"target": target, "namespace": bench.namespace, **fields}))

    async def raw(verb: str, target: str, fields: dict[str, str]) -> None:
        request = json.dumps({"target": target, "namespace": bench.namespace, **fields})
        await call(temporal, "workflow", "execute", "--type", verb.title(), "-t", "changeover", "--input", request)

    async def cli(verb: str, target: str, fields: dict[str, str]) -> None:
        flags = [f"--{key}={value}" for key, value in fields.items()]
        await call(COMMAND, verb, target, "-n", bench.namespace, *flags, TEMPORAL_ADDRESS="", XDG_STATE_HOME=str(state))

    return {"SDK": sdk, "temporal": raw, "CLI, warm": cli, "CLI, cold": cli}


async def stop_embedded(state: Path) -> None:
    for file in state.glob("changeover/*/address.json"):
        os.kill(json.loads(file.read_text())["pid"], signal.SIGTERM)
        while programs.is_held(file.with_name("alive.lock")):
            await asyncio.sleep(0.1)


async def measure(bench: Bench, options: argparse.Namespace) -> None:
    with tempfile.TemporaryDirectory() as name:
        ways = interfaces(bench, await programs.find("temporal"), state := Path(name))
        for size in (2, 200):
            job = bench.samples.rayjob(workers=size - 1, SAVE_SECONDS="0")
            job["spec"]["submissionMode"] = "HTTPMode"
            for obj, verbs in (
                (job, ["suspend", "resume", "restart"]),
                (bench.samples.rayservice(workers=size - 1), ["rollout"]),
            ):
                await bench.running(target := await bench.add(obj))
                times: dict[tuple[str, str], list[float]] = {(verb, way): [] for verb in verbs for way in ways}
                for way in list(reversed(ways)) * options.rounds:
                    for verb in verbs:
                        if "cold" in way:
                            await stop_embedded(state)
                        times[verb, way].append(await timed(bench, ways[way], verb, target, size))
                for verb in verbs:
                    medians = (f"{way} {statistics.median(times[verb, way]):.2f} s" for way in ways)
                    print(f"{verb}, {size} pods: {'; '.join(medians)}", flush=True)
                await bench.remove(target)
        await stop_embedded(state)


if __name__ == "__main__":
    main(arguments(__doc__, rounds=3), measure)
