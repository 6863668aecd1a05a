"""Suspend-and-resume cycles of a TrainJob whose runtime has been edited, beside what stock does."""

import argparse
import asyncio
import math
import time
from collections.abc import AsyncIterator

from benchmarks.bench import Bench, arguments, main, report
from changeover import Resume, Suspend
from changeover.kinds import Snapshot, jobset, kind_of, pods
from changeover.objects import Obj, Query, dig, query, uid


def images(s: Snapshot) -> set[str]:
    return {container["image"] for pod in s.pods for container in pods.containers(pod["spec"])}


def runs(s: Snapshot) -> bool:
    return kind_of("trainjob").state(s) == "running"


async def add_queue(bench: Bench) -> list[Obj]:
    objects = bench.samples.queue("team", gpus=64)
    return [await bench.kube.create(obj) for obj in objects]


async def add_case(bench: Bench, name: str, queue: str | None, edit: Obj) -> str:
    trainjob = bench.samples.trainjob(name, queue)
    trainjob["spec"]["runtimeRef"]["name"] = name
    await bench.add(runtime := bench.samples.runtime(name))
    await bench.running(target := await bench.add(trainjob))
    for container in pods.containers(jobset.templates(runtime["spec"]["template"]["spec"])["node"]["spec"]):
        container |= edit
    await bench.kube.edit(Query("TrainingRuntime", bench.namespace, name), None, lambda _: {"spec": runtime["spec"]})
    return target


async def cycles(rounds: int) -> AsyncIterator[bool]:
    """Whether to suspend, by turns. The kubelet reports once a second, so each round begins at another point in it."""
    for number in range(rounds):
        for suspend in (True, False):
            await asyncio.sleep(number / rounds)
            yield suspend


async def stock(bench: Bench, target: str, suspend: bool) -> float | None:
    """The seconds until the pods have followed, or None if they do not."""
    s, began = await bench.look(target), time.monotonic()
    await bench.kube.send_patch(
        s.workload or s.target, {"spec": {"active": not suspend} if s.workload else {"suspend": suspend}}
    )
    try:
        return await bench.until(target, lambda s: not s.pods if suspend else runs(s), timeout=8) - began
    except TimeoutError:
        return None


async def ours(bench: Bench, target: str, model: type[Suspend | Resume]) -> float:
    began = time.monotonic()
    await bench.client.run(model(target=target, namespace=bench.namespace))
    return time.monotonic() - began


async def case(bench: Bench, target: str, rounds: int) -> list[float]:
    """The seconds of each suspend and resume, by turns."""
    times, seen = [], []
    async for suspend in cycles(rounds):
        times.append(await ours(bench, target, Suspend if suspend else Resume))
        seen.append(images(await bench.look(target)))
    kept = sum(seen[index : index + 2] == [set(), {bench.samples.image}] for index in range(0, len(seen), 2))
    stopped = await stock(bench, target, True) is not None
    await ours(bench, target, Suspend)
    resumed = await stock(bench, target, False) is not None
    said = (
        f"stock {'suspends' if stopped else 'leaves the pods running'}, and {'resumes' if resumed else 'gets no pod'}"
    )
    print(f"{target}: {kept} of {rounds} cycles kept the images; {said}", flush=True)
    await ours(bench, target, Suspend)
    return times


async def measure(bench: Bench, options: argparse.Namespace) -> None:
    queue_objects = await add_queue(bench)
    edits: dict[str, Obj] = {
        "image": {"image": options.other_image},
        "env": {"env": [{"name": "SAVE_SECONDS", "value": "0.3"}]},
    }
    cases = [
        await add_case(bench, f"{what}{'-kueue' * bool(q)}", q, edit)
        for what, edit in edits.items()
        for q in (None, "team")
        if options.only in (None, f"{what}{'-kueue' * bool(q)}")
    ]
    if options.between:
        await (await asyncio.create_subprocess_shell(options.between)).wait()
    if options.together:
        await asyncio.gather(*(case(bench, target, options.rounds) for target in cases))
    else:
        times = [await case(bench, target, options.rounds) for target in cases]
        plain = await add_case(bench, "unedited", None, {})
        alone = [await stock(bench, plain, suspend) or math.nan async for suspend in cycles(options.rounds)]
        for index, verb in enumerate(("suspend", "resume")):
            base = report(f"stock {verb}, with no drift", alone[index::2])
            for target, seconds in zip(cases, times, strict=True):
                print(f"  adds {report(f'our {verb} of {target}', seconds[index::2]) - base:.2f} s")
    await bench.remove(
        *(f"trainjob/{dig(t, 'metadata', 'name')}" for t in await bench.kube.list(Query("TrainJob", bench.namespace)))
    )
    for obj in queue_objects:
        await bench.kube.delete(query(obj), uid(obj))


if __name__ == "__main__":
    parser = arguments(__doc__, rounds=10)
    parser.add_argument("--other-image", default="rayproject/ray:2.61.0-py311")
    parser.add_argument("--only", choices=["image", "image-kueue", "env", "env-kueue"])
    parser.add_argument("--between", help="a command to run after the edits, such as an upgrade of Trainer")
    parser.add_argument("--together", action="store_true", help="run the four cases at once, and time nothing")
    main(parser, measure)
