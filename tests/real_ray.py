"""A real Ray head. Our own client talks to its dashboard, with loopback in place of the pod proxy."""

import os
import tempfile
import uuid
from contextlib import AsyncExitStack, asynccontextmanager
from functools import partial
from pathlib import Path

import aiohttp

from changeover.api.errors import Failed
from changeover.embedded import programs
from changeover.kube.client import ApiError, Reply
from changeover.local import workloads
from changeover.ray.dashboard import Ray
from tests.harness import BIN, eventually

RAY_BIN = Path(os.environ.get("CHANGEOVER_TEST_RAY", BIN))
"""The folder with `ray` and `python` in it. Another environment's tries the agent on another Ray."""

STARTS = 3


class Loopback:
    def __init__(self, port, process, log):
        self.port, self.process, self.log = port, process, log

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
            assert self.process.returncode is None, f"Ray has exited:\n{self.log.read_text()[-3000:]}"
            raise ApiError(0, str(error)) from None

    write = read


@asynccontextmanager
async def real_ray():
    """Ray exits if its dashboard agent takes 15 s to start, which busy cores can cause. It is then started again."""
    async with AsyncExitStack() as stack:
        for starts_left in reversed(range(STARTS)):
            try:
                cluster = await stack.enter_async_context(_head())
                break
            except Failed:
                if not starts_left:
                    raise
        yield cluster


@asynccontextmanager
async def _head():
    with tempfile.TemporaryDirectory() as name:
        home, (gcs, dashboard, agent, metrics, client) = Path(name), programs.free_ports(5)
        # These keep Ray from probing cloud metadata addresses, reporting usage, and looking for a route out.
        (home / "ray_bootstrap_config.yaml").write_text("{}")
        quiet = {"HOME": name, "RAY_USAGE_STATS_ENABLED": "0", "RAY_USAGE_STATS_REPORT_URL": "disabled"}
        env = quiet | {
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": "a-token",
            "PATH": f"{RAY_BIN}:{os.environ['PATH']}",
            "PYTHONPATH": str(Path(workloads.__file__).parent),
            "VERSION": "v1",
            "TMPDIR": name,  # Tune keeps its locks there, in a folder that only its first user can write to
            "RAY_TRAIN_V2_ENABLED": "1",
            "RAY_DEDUP_LOGS": "0",
        }
        command = [str(RAY_BIN / "ray"), "start", "--head", "--block", "--node-ip-address=127.0.0.1", "--num-cpus=4"]
        command += [f"--port={gcs}", f"--dashboard-port={dashboard}", f"--dashboard-agent-listen-port={agent}"]
        command += [f"--metrics-export-port={metrics}", f"--ray-client-server-port={client}", f"--temp-dir={name}"]
        command += ["--object-store-memory=100000000"]
        head = {
            "metadata": {"name": "head"},
            "spec": {"containers": [{"env": [{"name": "RAY_AUTH_TOKEN", "value": "a-token"}]}]},
        }
        async with programs.running(command, log := home / "ray.log", env) as process:
            connect = partial(Ray.connect, Loopback(dashboard, process, log), head)

            async def run_a_job():
                """The dashboard answers before the node has started, so only a job shows that Ray is up."""
                await submit(await eventually(connect), "echo 'Ray is' up", "Ray is up")

            await programs.wait_until(run_a_job, process, log)
            yield await connect()


async def submit(cluster, entrypoint, says, **variables):
    job = f"job-{uuid.uuid4()}"

    async def started():
        await cluster.submit(job, entrypoint, {"env_vars": variables})
        log = await cluster.tail(job, 100)
        assert (await cluster.job(job))["status"] != "FAILED", log
        return says in log.replace(entrypoint, "")

    await eventually(started)
    return job
