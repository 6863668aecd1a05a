"""The steps that real training jobs lose in a suspend and resume, with the stock operators and with Changeover.

The image must hold torch, lightning, transformers, accelerate, uv, and Ray with Train and Tune.
"""

import argparse
import asyncio
import random
import re
from pathlib import Path
from typing import NamedTuple

from benchmarks.bench import Bench, arguments, main
from changeover import Restart, Resume, Suspend
from changeover.kinds import jobset, ray
from changeover.objects import Obj, name
from changeover.ray.dashboard import Ray

EXAMPLES = Path(__file__).parents[1] / "examples/training"
LOOP = "/examples/pytorch_loop.py /state"


class Case(NamedTuple):
    command: str
    options: dict[str, str] = {}
    env: dict[str, str] = {}
    trainjob: bool = False


CASES = {
    "pytorch": Case(f"python {LOOP}"),
    "wrapper": Case("bash /examples/wrapper.sh"),
    "pipeline": Case(f"python {LOOP} | tee /tmp/copy"),
    "uv": Case(f"uv run --no-project --offline python {LOOP}"),
    "torchrun": Case(f"torchrun --nproc-per-node 2 {LOOP}"),
    "accelerate": Case(f"accelerate launch {LOOP}"),
    "pytorch-periodic": Case(f"python {LOOP} --no-handler", {"checkpoint_log": "saved step"}),
    "lightning": Case("python /examples/lightning_trainer.py /state"),
    "transformers": Case("python /examples/transformers_trainer.py /state"),
    "train-notice": Case("python /examples/ray_train_run.py /state --on-notice"),
    "train-periodic": Case("python /examples/ray_train_run.py /state"),
    "train-v1": Case("python /examples/ray_train_run.py /state", env={"RAY_TRAIN_V2_ENABLED": "0"}),
    "tune": Case("python /examples/tune_sweep.py /state"),
    "trainjob": Case(f"torchrun {LOOP}", trainjob=True),
    "trainjob-periodic": Case(f"torchrun {LOOP} --no-handler", {"checkpoint_log": "saved step"}, trainjob=True),
}
WRAPPER = f"cd /tmp\npython {LOOP}\necho 'the next command ran'\n"
# It overwrites its one checkpoint for two fifths of the time, has no handler, and fails if that cannot be loaded.
OVERWRITES = """
import os, time, torch
step = torch.load("/state/last.pt")["step"] if os.path.exists("/state/last.pt") else 0
print("starting at step", step, flush=True)
for _ in torch.utils.data.DataLoader(range(100_000), num_workers=2, multiprocessing_context="fork"):
    time.sleep(0.5)
    step += 1
    print("finished step", step, flush=True)
    if step % 6 == 0:
        with open("/state/last.pt", "wb") as file:
            time.sleep(2)
            torch.save({"step": step}, file)
"""


class Job:
    """Judged only by what it prints. A Ray job's log is under /state, so the lines of its last moments outlive it."""

    def __init__(self, bench: Bench, job_name: str, case: Case) -> None:
        self.bench, self.name, self.case = bench, job_name, case
        self.target = f"{'trainjob' if case.trainjob else 'rayjob'}/{job_name}"

    async def create(self) -> None:
        samples = self.bench.samples
        job = samples.rayjob(self.name, 0, False, None, RAY_DEDUP_LOGS="0", **self.case.env)
        job["spec"] |= {"entrypoint": self.case.command, "shutdownAfterJobFinishes": True, "submissionMode": "HTTPMode"}
        head = job["spec"]["rayClusterSpec"]["headGroupSpec"]
        head["rayStartParams"]["num-cpus"] = "2"  # Ray Train V1 takes one for itself
        pod = head["template"]["spec"]
        container = pod["containers"][0]
        pod["volumes"].append({"name": "examples", "configMap": {"name": "examples"}})
        container["volumeMounts"].append({"name": "examples", "mountPath": "/examples"})
        if not self.case.trainjob:
            container["volumeMounts"].append({"name": "state", "mountPath": "/tmp/ray", "subPath": "ray"})
            await self.bench.add(job)
            return
        runtime, trainjob = samples.runtime(self.name), samples.trainjob(self.name)
        runtime["spec"]["mlPolicy"]["torch"] = {}
        container |= {"name": "node", "command": self.case.command.split()}
        jobset.templates(runtime["spec"]["template"]["spec"])["node"]["spec"] = pod | {"restartPolicy": "Never"}
        trainjob["spec"]["runtimeRef"]["name"] = self.name
        trainjob["spec"]["trainer"] = {"numProcPerNode": 1}
        await self.bench.add(runtime)
        await self.bench.add(trainjob)

    async def log(self, follow: bool = False) -> str:
        """The current run's. With `follow`, a TrainJob's is read to its end."""
        s = await self.bench.look(self.target)
        if self.case.trainjob:

            async def read(pod: Obj) -> str:
                return "\n".join([line async for _, line in self.bench.kube.log(pod, 600, follow=str(follow).lower())])

            return "\n".join(await asyncio.gather(*map(read, s.pods)))
        head = ray.head(s.pods, s.target["status"]["rayClusterName"])
        assert head
        return await (await Ray.connect(self.bench.kube, head)).tail(s.target["status"]["jobId"], 5000)

    async def training(self) -> int:
        """Returns the step that it began at, once it has taken another."""
        await self.bench.running(self.target)
        for _ in range(600):
            log = await self.log()
            starts = steps(log, "starting at")
            if starts and starts.keys() == steps(log, "finished").keys() and len(starts) == 1 + (self.name == "tune"):
                return sum(starts.values())
            if "Traceback" in log:
                break
            await asyncio.sleep(0.5)
        raise RuntimeError(f"{self.name} does not train:\n{log[-3000:]}")

    async def last_ray_log(self, job_id: str) -> str:
        """A stopped run's output, read from the next run's pod. Its workers' last lines never reach its driver."""
        s = await self.bench.look(self.target)
        head = ray.head(s.pods, s.target["status"]["rayClusterName"])
        assert head
        cluster, reader = await Ray.connect(self.bench.kube, head), f"read-{job_id}"
        folder = f"$(dirname /tmp/ray/session_2*/logs/job-driver-{job_id}.log)"
        await cluster.submit(
            reader, f"cat {folder}/job-driver-{job_id}.log {folder}/worker-*.out | grep -a -e step -e ran$"
        )
        while (await cluster.job(reader) or {}).get("status") not in ("SUCCEEDED", "FAILED"):
            await asyncio.sleep(0.5)
        return await cluster.log(reader)

    async def cycle(self, stock: bool, after: float) -> str:
        await asyncio.sleep(after)
        s, said = await self.bench.look(self.target), ""
        following = asyncio.create_task(self.log(follow=True)) if self.case.trainjob else None
        if stock:
            await self.bench.patch(self.target, {"spec": {"suspend": True}})
            await self.bench.gone(_pods_of(s.pods[0]))
            await self.bench.patch(self.target, {"spec": {"suspend": False}})
        else:
            where = {"target": self.target, "namespace": self.bench.namespace}
            result = await self.bench.client.run(Suspend.parse(where | self.case.options))
            said = f" ({result.outcome}: {result.summary})"
            await self.bench.client.run(Resume.parse(where))
        await self.bench.until(self.target, lambda now: now.pods and name(now.pods[0]) not in map(name, s.pods))
        resumed = await self.training()
        log = await following if following else await self.last_ray_log(s.target["status"]["jobId"])
        if not stock and "the next command ran" in log:
            raise RuntimeError("the wrapper's next command ran")
        return f"{max(0, sum(steps(log, 'finished').values()) - resumed)} steps lost{said}"


def _pods_of(pod: Obj) -> str:
    key = ray.CLUSTER if ray.CLUSTER in pod["metadata"]["labels"] else jobset.NAME
    return f"{key}={pod['metadata']['labels'][key]}"


def steps(log: str, words: str) -> dict[str, int]:
    """The highest step after these words, for each trial."""
    found: dict[str, int] = {}
    for trial, step in re.findall(rf"(?:trial (\d+) )?{words} step (\d+)", log):
        found[trial] = max(found.get(trial, 0), int(step))
    return found


async def compare(bench: Bench, case: str, options: argparse.Namespace) -> None:
    job, moments = Job(bench, case, CASES[case]), random.Random(case)
    await job.create()
    await job.training()
    for stock in (False, True)[: 1 if options.no_stock else 2]:
        lost = await job.cycle(stock, after=moments.uniform(2, 12))
        print(f"{case}, {'stock' if stock else 'Changeover'}: {lost}", flush=True)
    await bench.remove(job.target)


async def at_random_moments(bench: Bench, rounds: int) -> None:
    job, moments = Job(bench, "overwrites", Case("python /examples/overwrites.py")), random.Random(0)
    await job.create()
    await job.training()
    for number in range(1, rounds + 1):
        await asyncio.sleep(moments.uniform(1, 6))
        result = await bench.client.run(Restart(target=job.target, namespace=bench.namespace))
        assert result.stopped
        waited = result.stopped.saved[0].seconds
        print(f"suspend {number}: signalled after {waited:.1f} s; step {await job.training()} loaded", flush=True)
    await bench.remove(job.target)


async def measure(bench: Bench, options: argparse.Namespace) -> None:
    files = {path.name: path.read_text() for path in EXAMPLES.glob("*.py")}
    files |= {"wrapper.sh": WRAPPER, "overwrites.py": OVERWRITES}
    await bench.add(
        {"kind": "ConfigMap", "metadata": {"name": "examples", "namespace": bench.namespace}, "data": files}
    )
    for case in options.cases:
        await compare(bench, case, options)
    if options.rounds:
        await at_random_moments(bench, options.rounds)


if __name__ == "__main__":
    parser = arguments(__doc__, rounds=20)
    parser.add_argument("--cases", nargs="*", choices=CASES, default=list(CASES))
    parser.add_argument("--no-stock", action="store_true")
    main(parser, measure)
