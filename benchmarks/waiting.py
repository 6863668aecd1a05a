"""The actions, as Temporal Cloud counts them, of operations that wait for a person, for a lock and for quota."""

import argparse
import asyncio

from temporalio.api.enums.v1 import EventType

from benchmarks.bench import Bench, arguments, main
from changeover import Handle, Restart, Result, Resume, Rollout, Suspend

ACTIONS = (
    EventType.EVENT_TYPE_ACTIVITY_TASK_SCHEDULED,
    EventType.EVENT_TYPE_TIMER_STARTED,
    EventType.EVENT_TYPE_WORKFLOW_EXECUTION_SIGNALED,
)
"""These waits send no heartbeat and get no query, which would count too."""
DAY = 86400


async def actions(handle: Handle[Result]) -> int:
    events = (await handle.workflow.fetch_history()).events
    return sum(event.event_type in ACTIONS for event in events)


async def until_it_waits(handle: Handle[Result], words: str) -> Handle[Result]:
    async with asyncio.timeout(600):
        while words not in await handle.waiting_for():
            await asyncio.sleep(0.5)
    return handle


async def without_quota(bench: Bench) -> Handle[Result]:
    for obj in bench.samples.queue("team", gpus=1):
        await bench.add(obj)
    await bench.running(target := await bench.add(bench.samples.jobset("first", pods=1, queue="team")))
    await bench.client.run(Suspend(target=target, namespace=bench.namespace))
    await bench.running(await bench.add(bench.samples.jobset("second", pods=1, queue="team")))
    return await bench.client.start(Resume(target=target, namespace=bench.namespace, ready_timeout=DAY))


async def measure(bench: Bench, options: argparse.Namespace) -> None:
    await bench.running(service := await bench.add(bench.samples.rayservice(workers=0)))
    where = {"target": service, "namespace": bench.namespace}
    paused = Rollout.parse(where | {"image": options.other_image, "pause": True, "pause_timeout": DAY})
    waits = {"a person": await until_it_waits(await bench.client.start(paused), "paused")}
    waits["a lock"] = await until_it_waits(await bench.client.start(Restart.parse(where)), "to end")
    waits["quota"] = await until_it_waits(await without_quota(bench), "quota")
    before = {what: await actions(handle) for what, handle in waits.items()}
    await asyncio.sleep(60 * options.minutes)
    for what, handle in waits.items():
        used = await actions(handle) - before[what]
        print(f"{used} actions in {options.minutes} minutes, for {what}: {await handle.waiting_for()}")


if __name__ == "__main__":
    parser = arguments(__doc__, rounds=1)
    parser.add_argument("--other-image", default="rayproject/ray:2.61.0-py311")
    parser.add_argument("--minutes", type=int, default=60)
    main(parser, measure)
