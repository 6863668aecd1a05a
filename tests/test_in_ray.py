"""The agent, on real Ray and with the real frameworks."""

import asyncio
import http.client
import os
import re
import socket
import uuid
from contextlib import asynccontextmanager, suppress
from pathlib import Path

import aiohttp
import pytest
import pytest_asyncio

from changeover.embedded import programs
from changeover.plans import endings
from changeover.ray.agent import Agent
from changeover.ray.survey import Survey
from changeover.records import Saving, Stop
from tests.harness import eventually
from tests.real_ray import RAY_BIN, real_ray, submit

pytestmark = [pytest.mark.local_only, pytest.mark.xdist_group("ray"), pytest.mark.asyncio(loop_scope="module")]

EXAMPLES = Path("examples/training").absolute()
SETTINGS = {"max_loss": 0, "late": 0, "lifetime": 60, "pauses": False, "operation": "any"}
SETTINGS |= {"signal_name": "SIGTERM", "log_text": None, "logged_at": []}


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def cluster():
    async with real_ray() as head:
        yield head


class Suspending:
    """What a suspend does with the agent, for one job."""

    def __init__(self, cluster, job, saving):
        self.cluster, self.job, self.operation = cluster, job, uuid.uuid4().hex
        self.stop = Stop(job=job, saving=saving, timeout=120)

    async def work(self):
        self.survey = await Survey.start(None, self.cluster, self.operation, self.stop, [])
        return (await self.survey.work(0, lambda _: None))[self.job]

    async def ready(self):
        async def is_ready():
            return work if (work := await self.work()).ready else None

        return await eventually(is_ready)

    async def end(self, waits=True):
        async def ended():
            report = await self.survey.agent.report()
            assert "error" not in report, (await self.cluster.log(self.survey.agent.job))[-1500:]
            state = report.get("stopping", {}).get(self.job, {})
            return state if state.get("ended") else None

        await self.survey.agent.go(seconds=120, waits=waits)
        return endings.of_ray_job(self.job, await eventually(ended), self.stop.saving)

    async def run(self):
        await self.ready()
        return await self.end()

    async def steps(self):
        return [int(step) for step in re.findall(r"finished step (\d+)", await self.cluster.tail(self.job, 1000))]


@asynccontextmanager
async def suspending(cluster, entrypoint, says, env=(), **saving):
    job = await submit(cluster, entrypoint, says, **dict(env))
    try:
        yield Suspending(cluster, job, Saving(**saving))
    finally:
        await cluster.stop(job)


def script(folder, text):
    (path := folder / "script.py").write_text(text)
    return path


SAVES_IN_ITS_HANDLER = """
import os, signal, sys, time, torch

def save(*_):
    with open(f"{sys.argv[1]}/{os.environ.get('RANK', 0)}.pt", "wb") as file:
        time.sleep(4)  # longer than Ray's own stop allows
        if "RANK" in os.environ:
            torch.distributed.barrier(torch.distributed.new_group())  # this needs the launcher's store
        torch.save({"step": step}, file)
    print("saved", flush=True)
    sys.exit()

if __name__ == "__main__":  # from Python 3.14 on, the loader's workers import this file
    if "RANK" in os.environ:
        torch.distributed.init_process_group("gloo")
    signal.signal(signal.SIGTERM, save)
    for step, _ in enumerate(torch.utils.data.DataLoader(range(100_000), num_workers=2)):
        print("finished step", step, flush=True)
        time.sleep(0.2)
"""


@pytest.mark.parametrize(
    ("command", "launcher", "ranks"),
    [
        ("python {script} {out}", None, 1),
        ("bash -c 'python -m http.server -b 127.0.0.1 0 & python {script} {out} | tee {out}/log; {next}'", None, 1),
        ("torchrun --nproc-per-node 2 --master-port {port} {script} {out} && {next}", "torchrun", 2),
    ],
    ids=["alone", "in a pipeline", "torchrun"],
)
@pytest.mark.sampled("torchrun")
async def test_the_signal_reaches_the_trainer_and_neither_its_loader_nor_its_wrapper(
    cluster, tmp_path, command, launcher, ranks
):
    import torch

    where = {"script": script(tmp_path, SAVES_IN_ITS_HANDLER), "out": tmp_path, "next": f"touch {tmp_path}/next"}
    entrypoint = command.format(port=programs.free_ports(1)[0], **where)
    async with suspending(cluster, entrypoint, "finished step 2") as job:
        work = await job.work()

        saved = await job.end()

        assert (work.kind, work.signal, work.launcher, work.trainers) == ("script", "SIGTERM", launcher, ranks)
        assert (saved.outcome, saved.forced) == ("exited", False)
        assert max(torch.load(tmp_path / f"{rank}.pt")["step"] for rank in range(ranks)) == max(await job.steps())
        await asyncio.sleep(0.5)
        assert not (tmp_path / "next").exists()


LOOP = "print('training', flush=True)\nwhile True: time.sleep(0.1)"


@pytest.mark.parametrize(
    ("setup", "signal", "outcome", "detail"),
    [
        ("", "SIGTERM", "unhandled", None),
        ("import ray; ray.init()", "SIGTERM", "unhandled", None),
        ("signal.signal(15, lambda *_: open('/no/such'))", "SIGTERM", "crashed", "FileNotFoundError: [Errno 2]"),
        ("signal.signal(signal.SIGUSR1, lambda *_: sys.exit())", "SIGUSR1", "exited", None),
    ],
    ids=["no handler", "only Ray's handler", "a handler that raises", "Slurm's signal"],
)
@pytest.mark.sampled("only Ray's handler")
async def test_the_ways_to_end_are_told_apart(cluster, tmp_path, setup, signal, outcome, detail):
    path = script(tmp_path, f"import signal, sys, time\n{setup}\n{LOOP}")
    async with suspending(cluster, f"python {path}", "training", signal=signal) as job:
        assert (await job.work()).handled == bool(setup)
        saved = await job.end()
    assert (saved.outcome, saved.forced) == (outcome, outcome != "exited")
    assert saved.detail is None if detail is None else saved.detail.startswith(detail)


SAVES_IN_PLACE = """
import itertools, sys, time
for step in itertools.count(1):
    time.sleep(0.2)
    print("finished step", step, flush=True)
    if step % int(sys.argv[2]) == 0:
        with open(f"{sys.argv[1]}/last.ckpt", "w") as file:
            print("saving", flush=True)
            time.sleep(float(sys.argv[3]))
            file.write(str(step))
        print("checkpoint written", flush=True)
"""


async def test_no_signal_is_sent_during_a_save(cluster, tmp_path):
    async with suspending(cluster, f"python {script(tmp_path, SAVES_IN_PLACE)} {tmp_path} 5 10", "saving") as job:
        await job.work()
        assert (await job.end()).outcome == "unhandled"
    assert int((tmp_path / "last.ckpt").read_text()) % 5 == 0


async def test_a_script_is_stopped_just_after_the_line_that_follows_its_save(cluster, tmp_path):
    entrypoint = f"python {script(tmp_path, SAVES_IN_PLACE)} {tmp_path} 50 0"
    async with suspending(cluster, entrypoint, "finished step", log="checkpoint written") as job:
        saved = await job.run()
        assert (saved.outcome, saved.forced) == ("unhandled", False)
        assert (tmp_path / "last.ckpt").exists() and saved.checkpoint_age <= endings.LATE


async def test_an_agent_that_is_stopped_is_started_again_and_signals_only_once(cluster, tmp_path):
    count = "signal.signal(15, lambda *_: print('signalled', flush=True))"
    loop = f"print('training', flush=True)\nwhile not os.path.exists('{tmp_path}/exit'): time.sleep(0.1)"
    path = script(tmp_path, f"import os, signal, time\n{count}\n{loop}")
    async with suspending(cluster, f"python {path}", "training") as job:
        await job.work()
        await job.survey.agent.go(seconds=120, waits=True)

        async def signals():
            return (await cluster.tail(job.job, 100)).count("signalled")

        async def started_again():
            return "stopping" in await job.survey.agent.report() and job.survey.agent.job.endswith("-2")

        await eventually(signals)
        await cluster.stop(job.survey.agent.job)
        await eventually(started_again)
        (tmp_path / "exit").touch()

        assert (await job.end()).outcome == "exited"
        assert await signals() == 1


@pytest.mark.exhaustive
async def test_a_job_that_ray_is_stopping_already_is_waited_for_and_not_signalled_again(cluster, tmp_path):
    count = "signal.signal(15, lambda *_: print('signalled', flush=True))"
    loop = f"print('training', flush=True)\nwhile not os.path.exists('{tmp_path}/exit'): time.sleep(0.1)"
    path = script(tmp_path, f"import os, signal, time\n{count}\n{loop}")
    async with suspending(cluster, f"python {path}; true", "training", {"RAY_JOB_STOP_WAIT_TIME_S": "300"}) as job:
        await cluster.stop(job.job)
        assert (await job.work()).handled

        ending = asyncio.create_task(job.end())
        assert not (await asyncio.wait([ending], timeout=2))[0]
        (tmp_path / "exit").touch()

        await ending
        assert (await cluster.tail(job.job, 100)).count("signalled") == 1


CHANGED_SUPERVISOR = """
import time, ray
from ray.dashboard.modules.job.common import JOB_ACTOR_NAME_TEMPLATE, SUPERVISOR_ACTOR_RAY_NAMESPACE

@ray.remote(num_cpus=0)
class Supervisor:
    pass

name = JOB_ACTOR_NAME_TEMPLATE.format(job_id="changed")
actor = Supervisor.options(name=name, namespace=SUPERVISOR_ACTOR_RAY_NAMESPACE).remote()
ray.get(actor.__ray_ready__.remote())
print("is up", flush=True)
time.sleep(600)
"""


async def test_a_job_that_has_gone_has_exited_but_one_whose_supervisor_is_strange_is_an_error(cluster, tmp_path):
    async with suspending(cluster, f"python {script(tmp_path, CHANGED_SUPERVISOR)}", "is up"):
        for_gone, for_changed = (
            Agent(cluster, uuid.uuid4().hex, "Checkpoint", jobs={job: None}, **SETTINGS) for job in ("gone", "changed")
        )
        await asyncio.gather(for_gone.start(), for_changed.start())

        assert (await eventually(for_gone.report))["work"]["gone"]["outcome"] == "exited"
        assert (await eventually(for_changed.report))["error"].startswith("RayTaskError")
        await for_gone.stop()


async def test_the_agent_starts_in_an_image_that_has_only_python3(cluster, tmp_path, monkeypatch):
    (tmp_path / "python3").write_text(f'#!/bin/sh\nPATH={os.defpath} exec {RAY_BIN}/python "$@"\n')
    (tmp_path / "python3").chmod(0o755)
    send = cluster.submit
    monkeypatch.setattr(cluster, "submit", lambda job, entrypoint: send(job, f"PATH={tmp_path}; {entrypoint}"))
    agent = Agent(cluster, uuid.uuid4().hex, "Checkpoint", jobs={"gone": None}, **SETTINGS)

    await agent.start()

    assert (await eventually(agent.report))["work"]["gone"]["outcome"] == "exited"
    await agent.stop()


async def resumed_from(cluster, entrypoint, says, **env):
    async with suspending(cluster, entrypoint, says, env) as job:
        return {int(step) for step in re.findall(r"starting at step (\d+)", await cluster.tail(job.job, 1000))}


@pytest.mark.parametrize("v2", ["1", "0"], ids=["V2", "V1"])
@pytest.mark.sampled("V2")
async def test_a_periodic_ray_train_run_is_stopped_just_after_its_next_checkpoint(cluster, tmp_path, v2):
    entrypoint, env = f"python {EXAMPLES}/ray_train_run.py {tmp_path}", {"RAY_TRAIN_V2_ENABLED": v2}
    async with suspending(cluster, entrypoint, "finished step", env) as job:
        work = await job.work()
        assert (work.kind, work.periodic, work.listens) == ("train", True, False)
        assert [(storage.name, storage.path) for storage in work.storage] == [("example", f"{tmp_path}/example")]

        saved = await job.run()

        step = int(Path(saved.checkpoint, "step").read_text())
        assert not saved.forced and step % 40 == 0
        assert max(await job.steps()) - step < (1 if v2 == "1" else 20)  # only V2 can be paused
    assert await resumed_from(cluster, entrypoint, "starting at step", **env) == {step}


@pytest.mark.exhaustive
async def test_a_dismissed_agent_lets_a_paused_run_carry_on_and_any_loss_stops_it_at_once(cluster, tmp_path):
    async with suspending(cluster, f"python {EXAMPLES}/ray_train_run.py {tmp_path}", "finished step") as job:
        await job.ready()
        await job.survey.agent.stop()

        async def trains():
            return max(await job.steps()) > 42

        await eventually(trains)
        anyhow = Suspending(cluster, job.job, Saving(max_loss="any"))
        saved = await anyhow.run()
        assert (saved.outcome, saved.forced) == ("no answer", False)
        assert saved.loss > 0


@pytest.mark.exhaustive
async def test_a_ray_train_run_that_asks_gets_the_preemption_notice(cluster, tmp_path):
    async with suspending(cluster, f"python {EXAMPLES}/ray_train_run.py {tmp_path} --on-notice", "finished") as job:
        assert (await job.ready()).listens
        saved = await job.end()
        assert (saved.outcome, saved.loss, saved.forced) == ("stored", 0, False)

        async def last_step_was_saved():
            return max(await job.steps()) == int(Path(saved.checkpoint, "step").read_text())

        await eventually(last_step_was_saved, timeout=10)


GOES_ON_AFTER_ITS_RUN = """
import sys, time, ray.train
from ray.train.v2.api.data_parallel_trainer import DataParallelTrainer

DataParallelTrainer(lambda: None, run_config=ray.train.RunConfig(name="run", storage_path=sys.argv[1])).fit()
print("evaluating", flush=True)
time.sleep(600)
"""


@pytest.mark.exhaustive
async def test_a_script_whose_ray_train_run_has_finished_is_a_script_again(cluster, tmp_path):
    async with suspending(cluster, f"python {script(tmp_path, GOES_ON_AFTER_ITS_RUN)} {tmp_path}", "evaluating") as job:
        assert (await job.work()).kind == "script"
        assert (await job.end()).forced


UPLOADS_SLOWLY = """
import pathlib, sys, tempfile, time
import ray.train
from ray import tune
from ray.train.v2.api.data_parallel_trainer import DataParallelTrainer

storage = sys.argv[1]

def loop(config):
    def slowly(checkpoint, name):
        time.sleep(config["upload"])
        return ray.train.get_context().get_storage().persist_current_checkpoint(checkpoint, name)
    print("training", config["upload"], flush=True)
    for step in range(1, 10_000):
        time.sleep(0.2)
        pathlib.Path(storage, f"step-{config['upload']}").write_text(str(step))
        if step % 30 == 0:
            pathlib.Path(folder := tempfile.mkdtemp(), "step").write_text(str(step))
            ray.train.report({}, ray.train.Checkpoint.from_directory(folder), checkpoint_upload_fn=slowly,
                             checkpoint_upload_mode=ray.train.CheckpointUploadMode.ASYNC)

def trial(config):
    where = ray.train.RunConfig(storage_path=storage, name=f"run-{config['upload']}")
    DataParallelTrainer(loop, train_loop_config=config, run_config=where).fit()

config = tune.RunConfig(name="sweep", storage_path=storage)
tune.Tuner(trial, param_space={"upload": tune.grid_search([0, 3])}, run_config=config).fit()
"""


@pytest.mark.exhaustive
async def test_train_runs_inside_tune_lose_no_step_though_they_upload_in_the_background(cluster, tmp_path):
    async with suspending(cluster, f"python {script(tmp_path, UPLOADS_SLOWLY)} {tmp_path}", "training 0") as job:
        await eventually((tmp_path / "step-3").exists)
        assert {storage.name for storage in (await job.work()).storage} == {"run-0", "run-3", "sweep"}
        saved = await job.run()
        assert (saved.loss, saved.forced) == (0, False)
        for upload in (0, 3):
            latest = max(tmp_path.glob(f"run-{upload}/checkpoint_2*/step"))
            assert latest.read_text() == (tmp_path / f"step-{upload}").read_text()


@pytest.mark.exhaustive
async def test_tune_gets_the_signal_on_which_it_saves_and_its_trials_resume_where_they_were(cluster, tmp_path):
    entrypoint = f"python {EXAMPLES}/tune_sweep.py {tmp_path}"
    async with suspending(cluster, entrypoint, "trial 1 finished step 2") as job:
        work = await job.ready()
        saved = await job.end()
        log = await cluster.tail(job.job, 1000)

    assert (work.kind, work.signal, work.storage[0].path) == ("tune", "SIGUSR1", f"{tmp_path}/sweep")
    assert (saved.outcome, saved.forced) == ("stored", False)
    assert "the sweep has finished" not in log
    reached = [max(map(int, re.findall(rf"trial {n} finished step (\d+)", log))) for n in (0, 1)]
    async with suspending(cluster, entrypoint, "finished step") as again:

        async def both_started():
            found = dict(re.findall(r"trial (\d) starting at step (\d+)", await cluster.tail(again.job, 1000)))
            return [int(found[n]) for n in "01"] if len(found) == 2 else None

        assert all(start >= step for start, step in zip(await eventually(both_started), reached, strict=True))


async def assert_counted(agent, port):
    """Failures in mid-stream count. Our own probes, health checks and clients that leave a stream do not."""

    async def ask(path, read=True, **headers):
        with suppress(aiohttp.ClientPayloadError):
            async with aiohttp.request("GET", f"http://127.0.0.1:{port}{path}", headers=headers) as response:
                await (response.read() if read else response.content.readline())

    async def counted():
        counts = (await agent.report())["traffic"].get("default", {})
        return counts if counts.get("requests") == 5 else None

    await asyncio.gather(ask("/-/healthz"), ask("/busy", **{"Changeover-Probe": "true"}), ask("/?stream=9", read=False))
    await asyncio.gather(ask("/"), ask("/busy"), ask("/?stream=1"), ask("/?stream=1&break=1"))
    counts = await eventually(counted, timeout=60)
    assert (counts["errors"], counts["rejected"], sum(counts["latencies"].values())) == (2, 0, 3)


@pytest.fixture
def port():
    """Bound but not listening, so that only a program that asks for this very port can get it.

    `free_ports` reserves a port for a minute, and Serve can take longer than that to start.
    """
    with socket.socket() as reserved:
        reserved.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        reserved.bind(("127.0.0.1", 0))
        yield reserved.getsockname()[1]


async def test_the_drain_moves_clients_waits_for_a_stream_and_can_be_taken_back(cluster, port):
    async def deployed():
        """Serve's first start can time out on busy cores. KubeRay, too, sends its configuration until it is taken."""
        options = {"host": "127.0.0.1", "port": port}
        await cluster.deploy({"http_options": options, "applications": [{"import_path": "echo:app"}]})
        return True

    def get(connection, path="/"):
        connection.request("GET", path)
        return connection.getresponse()

    def connect():
        connection = http.client.HTTPConnection("127.0.0.1", port, timeout=60)
        with get(connection) as response:
            return connection if response.read() == b"v1" and not response.will_close else None

    async def running():
        return [app["status"] for app in (await cluster.serve())["applications"].values()] == ["RUNNING"]

    async def open_connections(number):
        return (await agent.report()).get("open") == number

    await eventually(deployed)
    await eventually(running)
    await eventually(connect)
    agent = Agent(cluster, uuid.uuid4().hex, "Drain", ports=[port])
    await agent.start()
    assert await eventually(agent.report) == {"traffic": {}, "leaving": None}
    await assert_counted(agent, port)
    idle, streaming = await eventually(connect), connect()
    stream = get(streaming, "/?stream=8")

    await agent.go()

    await eventually(lambda: open_connections(1))
    assert idle.sock.recv(1) == b""
    assert connect() is None  # served, and told to close
    assert (await asyncio.to_thread(stream.read)).endswith(b"v1")
    await eventually(lambda: open_connections(0))
    await agent.stop()
    assert await eventually(connect)
