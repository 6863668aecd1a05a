"""The three promises, shown on the local stack with the real commands."""

import asyncio
import os
import signal
import sys
import tempfile
from collections.abc import Callable
from contextlib import AsyncExitStack
from dataclasses import replace
from pathlib import Path

import click

from changeover.api.errors import Failed
from changeover.embedded import programs
from changeover.kinds import Snapshot, jobset, kind_of, ray
from changeover.kube import kubeconfig
from changeover.kube.client import Kube
from changeover.kube.snapshot import find, snapshot
from changeover.local import gpus, load
from changeover.local.samples import Samples
from changeover.local.stack import WHAT_IS_REAL, Stack, local_stack
from changeover.local.standins.scheduler import DEFAULT_NODE
from changeover.objects import Obj, Query, deleting, ref
from changeover.ray.dashboard import Ray
from changeover.words import count

COMMAND = (sys.executable, "-m", "changeover")
SCARCE_GPU = "example.com/gpu"


def say(text: str) -> None:
    click.secho(text, fg="cyan")


async def add_samples(kube: Kube) -> None:
    samples = Samples(image="example/ray:1")
    objects = (samples.rayjob(workers=2, SAVE_SECONDS="3"), samples.rayservice(), samples.runtime(), samples.trainjob())
    await gpus.set_gpus(kube, DEFAULT_NODE, SCARCE_GPU, 3)
    made = [await kube.create(obj) for obj in (*objects, replace(samples, gpu=SCARCE_GPU).gpu_service("model"))]
    for obj in (obj for obj in made if obj["kind"] != "TrainingRuntime"):
        await running(kube, ref(obj))


async def until(kube: Kube, target: str, holds: Callable[[Snapshot], object]) -> Snapshot:
    for _ in range(600):
        s = await snapshot(kube, await find(kube, target, "default"))
        if holds(s):
            return s
        await asyncio.sleep(0.1)
    raise Failed(f"{target} did not reach the state that was expected")


async def running(kube: Kube, target: str) -> Snapshot:
    return await until(kube, target, lambda s: kind_of(target).state(s) == "running")


class Demo:
    def __init__(self, stack: Stack, kube: Kube, exits: AsyncExitStack) -> None:
        self.stack, self.kube, self.exits = stack, kube, exits

    async def start_worker(self) -> None:
        worker = programs.running([*COMMAND, "worker"], self.stack.folder / "worker.log", self.stack.env)
        self.worker = await self.exits.enter_async_context(worker)

    async def run(self, *arguments: str) -> None:
        click.secho(f"$ changeover {' '.join(arguments)}", bold=True)
        process = await asyncio.create_subprocess_exec(*COMMAND, *arguments, env=os.environ | self.stack.env)
        if await process.wait():
            raise Failed("the demo's command failed")

    async def suspend(self) -> None:
        say("\n1. A suspend that has begun runs to its end. This job needs 3 s to save, and we kill the worker in it.")
        suspending = asyncio.create_task(self.run("suspend", "rayjob/train"))
        await until(self.kube, "rayjob/train", lambda s: any(map(deleting, s.parts)) or s.target["spec"].get("suspend"))
        await asyncio.sleep(1)
        self.worker.send_signal(signal.SIGKILL)
        say("\r\033[Kkill -9 the worker. A new one takes over when its heartbeat is missed.")
        await self.start_worker()
        await suspending
        await self.run("logs", "rayjob/train")
        await self.run("resume", "rayjob/train")
        s = await running(self.kube, "rayjob/train")
        head = ray.head(s.pods, s.target["status"]["rayClusterName"])
        assert head
        log = await (await Ray.connect(self.kube, head)).tail(s.target["status"]["jobId"], 1)
        say(f"The new driver says: {log.strip()}")

    async def rollout(self) -> None:
        say("\n2. A rollout deletes the old cluster only when its requests have finished. One is a 10 s stream.")
        async with load.load(self.kube, "default", "echo") as answers:
            stream = asyncio.create_task(load.request(self.kube, "default", "echo", stream=10))
            await self.run("rollout", "rayservice/echo", "--image", "example/ray:2", "--probe", "/")
            answers[await stream] += 1
        say(f"{count(answers.total(), 'request')} were made, the stream included, and {answers['lost']} were lost.")
        if answers["lost"]:
            raise Failed("that is a broken promise")

    async def rollout_in_steps(self) -> None:
        say("\nIt needs no room for a second cluster. This service has two GPU workers, and there are three GPUs.")
        async with load.load(self.kube, "default", "model") as answers:
            await self.run("rollout", "rayservice/model", "--image", "example/ray:2", "--max-surge", "1")
        say(f"{count(answers.total(), 'request')} were made, and {answers['lost']} were lost.")
        if answers["lost"]:
            raise Failed("that is a broken promise")

    async def trainjob(self) -> None:
        say("\n3. A resumed TrainJob runs its own images. We edit its runtime, which leaves Trainer unable to act.")

        def new_image(runtime: Obj) -> Obj:
            spec = runtime["spec"]["template"]["spec"]
            jobset.templates(spec)["node"]["spec"]["containers"][0]["image"] = "example/ray:2"
            return {"spec": runtime["spec"]}

        await self.kube.edit(Query("TrainingRuntime", "default", "torch"), None, new_image)
        await self.run("suspend", "trainjob/tune")
        await self.run("resume", "trainjob/tune")
        images = {pod["spec"]["containers"][0]["image"] for pod in (await running(self.kube, "trainjob/tune")).pods}
        say(f"Its pods run {', '.join(images)}, as they did before.")


async def demo() -> None:
    say(f"Starting a local cluster.\n{WHAT_IS_REAL}")
    async with AsyncExitStack() as exits:
        folder = Path(exits.enter_context(tempfile.TemporaryDirectory(prefix="changeover-")))
        stack = await exits.enter_async_context(local_stack(folder))
        kube = await exits.enter_async_context(Kube(kubeconfig.require(files=str(stack.kubeconfig))))
        show = Demo(stack, kube, exits)
        await show.start_worker()
        await add_samples(kube)
        await show.suspend()
        await show.rollout()
        await show.rollout_in_steps()
        await show.trainjob()
    say("\nTo try it yourself: changeover local up")
