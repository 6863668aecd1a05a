"""The helper, on real Ray. Its own client talks to the dashboard, with loopback in place of the pod proxy."""

import asyncio
import http.client
import os
import shlex
import sys
import tempfile
import uuid
from pathlib import Path

import aiohttp
import pytest
import pytest_asyncio

from changeover import programs
from changeover.activities.helper import Helper
from changeover.activities.kube import ApiError, Reply
from changeover.activities.ray import Ray
from changeover.local import workloads
from tests.harness import BIN, eventually

pytestmark = [pytest.mark.local_only, pytest.mark.xdist_group("ray"), pytest.mark.asyncio(loop_scope="module")]


class Loopback:
    def __init__(self, port):
        self.port = port

    async def read(self, call):
        url, body = (
            f"http://127.0.0.1:{self.port}{call.path.partition('/proxy')[2]}",
            "data" if isinstance(call.body, bytes) else "json",
        )
        try:
            async with aiohttp.request(
                call.method, url, params=call.params, headers=call.headers, **{body: call.body}
            ) as response:
                return Reply(response.status, await response.read())
        except aiohttp.ClientError as error:
            raise ApiError(0, str(error)) from None

    write = read


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def cluster():
    with tempfile.TemporaryDirectory() as name:
        home, (gcs, dashboard, agent, metrics, client) = Path(name), programs.free_ports(5)
        # These keep Ray from probing cloud metadata addresses, reporting usage, and looking for a route out.
        (home / "ray_bootstrap_config.yaml").write_text("{}")
        quiet = {"HOME": name, "RAY_USAGE_STATS_ENABLED": "0", "RAY_USAGE_STATS_REPORT_URL": "disabled"}
        env = quiet | {
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": "a-token",
            "PATH": f"{BIN}:{os.environ['PATH']}",
            "PYTHONPATH": str(Path(workloads.__file__).parent),
            "VERSION": "v1",
        }
        command = [str(BIN / "ray"), "start", "--head", "--block", "--node-ip-address=127.0.0.1", "--num-cpus=2"]
        command += [f"--port={gcs}", f"--dashboard-port={dashboard}", f"--dashboard-agent-listen-port={agent}"]
        command += [f"--metrics-export-port={metrics}", f"--ray-client-server-port={client}", f"--temp-dir={name}"]
        head = {
            "metadata": {"name": "head"},
            "spec": {"containers": [{"env": [{"name": "RAY_AUTH_TOKEN", "value": "a-token"}]}]},
        }
        async with programs.running([*command, "--object-store-memory=100000000"], home / "ray.log", env):
            yield await eventually(lambda: Ray.connect(Loopback(dashboard), head))


async def submit(cluster, entrypoint, says, **variables):
    job = f"job-{uuid.uuid4()}"

    async def started():
        await cluster.submit(job, entrypoint, {"env_vars": variables})
        return says in await cluster.tail(job, 100)

    await eventually(started)
    return job


async def arm(cluster, job, seconds=600):
    helper = Helper(cluster, uuid.uuid4().hex, "Checkpoint")
    await helper.start(jobs={job: (await cluster.job(job))["job_id"]}, seconds=seconds)
    return helper, await eventually(helper.report)


async def outcome(helper, job):
    async def ended():
        report = await helper.report()
        assert "error" not in report, await helper.ray.log(helper._job)
        state = report.get("jobs", {}).get(job, {})
        return state if "outcome" in state else None

    await helper.go()
    return await eventually(ended)


async def test_a_script_under_a_shell_gets_more_than_rays_three_seconds_and_only_when_told(cluster, tmp_path):
    script = Path(workloads.__file__).with_name("train.py")
    job = await submit(
        cluster, f"cd /; {sys.executable} {script}; true", "starting at", STATE=str(tmp_path), SAVE_SECONDS="5"
    )
    dismissed, _ = await arm(cluster, job)
    await dismissed.stop()
    await eventually(dismissed.died)
    assert (await cluster.job(job))["status"] == "RUNNING"

    helper, survey = await arm(cluster, job)

    assert survey == {"runs": []}
    assert (await outcome(helper, job))["outcome"] == "exited"
    assert (tmp_path / "step").exists()


CHANGED_SUPERVISOR = """
import time, ray
from ray.dashboard.modules.job.common import JOB_ACTOR_NAME_TEMPLATE, SUPERVISOR_ACTOR_RAY_NAMESPACE

@ray.remote(num_cpus=0)
class Supervisor:
    def __init__(self):
        self._stop_event = type("Event", (), {"is_set": lambda _: int("changed")})()

name = JOB_ACTOR_NAME_TEMPLATE.format(job_id="changed")
actor = Supervisor.options(name=name, namespace=SUPERVISOR_ACTOR_RAY_NAMESPACE).remote()
ray.get(actor.__ray_ready__.remote())
print("is up", flush=True)
time.sleep(600)
"""


async def test_a_job_that_has_gone_has_exited_but_one_that_cannot_be_stopped_is_an_error(cluster):
    owner = await submit(cluster, shlex.join([sys.executable, "-c", CHANGED_SUPERVISOR]), "is up")
    for_gone, for_changed = (Helper(cluster, uuid.uuid4().hex, "Checkpoint") for _ in range(2))

    await for_gone.start(jobs={"gone": None}, seconds=600)
    await for_changed.start(jobs={"changed": None}, seconds=600)

    assert await outcome(for_gone, "gone") == {"outcome": "exited", "seconds": 0}
    assert await eventually(for_changed.report) == {"error": "RayTaskError(ValueError)"}
    await cluster.stop(owner)


TRAIN = """
import pathlib, tempfile, time
import ray.train
from ray.train.v2.api.data_parallel_trainer import DataParallelTrainer

def save(text, seconds):
    folder = tempfile.mkdtemp()
    pathlib.Path(folder, "content").write_text(text)
    def slowly(checkpoint, name):
        time.sleep(seconds)
        return ray.train.get_context().get_storage().persist_current_checkpoint(checkpoint, name)
    ray.train.report({{}}, ray.train.Checkpoint.from_directory(folder), checkpoint_upload_fn=slowly,
                     checkpoint_upload_mode=ray.train.CheckpointUploadMode.ASYNC)

def loop(config):
    save("periodic", 2)
    print("training", config["name"], flush=True)
    while not {condition}:
        time.sleep(0.2)
    save("on notice", config["upload"])
    time.sleep(600)

def fit(name, upload):
    where = ray.train.RunConfig(storage_path={storage!r}, name=name)
    DataParallelTrainer(loop, train_loop_config=dict(name=name, upload=upload), run_config=where).fit()

{main}
"""
ASKS = "ray.train.get_preemption_info()"


def training(storage, condition=ASKS, main="fit('run', 2)"):
    return shlex.join([sys.executable, "-c", TRAIN.format(condition=condition, storage=str(storage), main=main)])


@pytest.mark.parametrize(
    ("condition", "expected", "content"),
    [(ASKS, "stored", "on notice"), ("False", "no answer", "periodic")],
)
async def test_ray_train_is_done_when_its_upload_is_and_costs_no_deadline_if_it_never_asks(
    cluster, tmp_path, condition, expected, content
):
    job = await submit(cluster, training(tmp_path, condition), "training run")
    helper, survey = await arm(cluster, job)

    state = await outcome(helper, job)

    assert [(run["name"], run["storage"]) for run in survey["runs"]] == [("run", f"{tmp_path}/run")]
    assert state["outcome"] == expected
    assert Path(state["checkpoint"], "content").read_text() == content
    assert expected == "stored" or 0 <= state["checkpoint_age"] < 600
    await cluster.stop(job)


async def test_a_job_with_two_ray_train_runs_is_done_when_the_slower_upload_is(cluster, tmp_path):
    both = "task = ray.remote(num_cpus=0)(fit); ray.get([task.remote('quick', 0), task.remote('slow', 5)])"
    job = await submit(cluster, training(tmp_path, main=both), "training quick", RAY_DEDUP_LOGS="0")

    async def both_train():
        return "training slow" in await cluster.tail(job, 100)

    await eventually(both_train)
    helper, survey = await arm(cluster, job)

    state = await outcome(helper, job)

    assert state["outcome"] == "stored"
    assert {run["name"] for run in survey["runs"]} == {"quick", "slow"}
    saved = {file.parts[-3] for file in tmp_path.glob("*/*/content") if file.read_text() == "on notice"}
    assert saved == {"quick", "slow"}
    await cluster.stop(job)


async def test_the_ray_train_example_resumes_from_the_step_that_it_stored(cluster, tmp_path):
    entrypoint = f"{sys.executable} {Path('examples/ray_train.py').absolute()} {tmp_path}"
    job = await submit(cluster, entrypoint, "starting at step 0")
    stored = await outcome((await arm(cluster, job))[0], job)
    await cluster.stop(job)

    step = Path(stored["checkpoint"], "step").read_text()
    assert int(step) > 0
    await cluster.stop(await submit(cluster, entrypoint, f"starting at step {step}"))


async def test_the_drain_moves_clients_waits_for_a_stream_and_can_be_taken_back(cluster):
    (port,) = programs.free_ports(1)
    await cluster.deploy(
        {"http_options": {"host": "127.0.0.1", "port": port}, "applications": [{"import_path": "echo:app"}]}
    )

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
        return (await helper.report()).get("open") == number

    await eventually(running)
    idle, streaming = await eventually(connect), connect()
    helper = Helper(cluster, uuid.uuid4().hex, "Drain")
    await helper.start(ports=[port])
    assert await eventually(helper.report) == {"proxies": 1}
    stream = get(streaming, "/?stream=8")

    await helper.go()

    await eventually(lambda: open_connections(1))
    assert idle.sock.recv(1) == b""
    assert connect() is None  # served, and told to close
    assert (await asyncio.to_thread(stream.read)).endswith(b"v1")
    await eventually(lambda: open_connections(0))
    await helper.stop()
    assert await eventually(connect)
