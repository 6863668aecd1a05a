"""The background process behind `changeover.embedded.home`: a Temporal server on a file, and a worker."""

import asyncio
import sys
import time
from pathlib import Path

from filelock import FileLock, Timeout
from pydantic import TypeAdapter

from changeover import names
from changeover.api.errors import Unsuccessful
from changeover.embedded import programs
from changeover.embedded.home import SECLUDED, Home
from changeover.kube import kubeconfig


def _load_worker() -> None:
    """It takes a second or more, and so does the server's start."""
    from changeover.kube import login
    from changeover.worker import process

    process.log_as_json()
    login.load_library()


async def serve(home: Home, cluster: kubeconfig.Cluster, temporal: str, idle_seconds: float, *, secluded: bool) -> None:
    async with programs.temporal_server(temporal, home.path, secluded=secluded, meanwhile=_load_worker) as server:
        from temporalio.client import Client

        from changeover.worker import process
        from changeover.worker.plugin import PersonalPlugin

        client = await Client.connect(server.address)
        plugin = PersonalPlugin(cluster=cluster, guard_cap=None)
        if cluster.credentials.plugin:
            plugin.kube.last_command = home.last_opened
        worker = process.make_worker(client, names.TASK_QUEUE, plugin)
        stop = process.on_signal()
        running = asyncio.create_task(process.run(worker, stop))
        while not (worker.is_running or running.done()):
            await asyncio.sleep(0.01)
        if not running.done():
            home.publish(server.address, server.ui)
        busy_at = time.time()
        while not (await asyncio.wait([running], timeout=min(5, idle_seconds / 2)))[0]:
            if server.process.returncode is not None:
                stop.set()
            elif (await client.count_workflows("ExecutionStatus = 'Running'")).count:
                busy_at = time.time()
            elif time.time() - busy_at > idle_seconds and home.retire(idle_seconds):
                stop.set()
        home.address.unlink(missing_ok=True)
        running.result()


def main(folder: str, temporal: str, idle_seconds: str, network: str) -> None:
    home = Home(Path(folder))
    cluster = TypeAdapter(kubeconfig.Cluster).validate_json(sys.stdin.buffer.read())
    try:
        with FileLock(home.alive, timeout=30):
            asyncio.run(serve(home, cluster, temporal, float(idle_seconds), secluded=network == SECLUDED))
    except Unsuccessful as error:
        sys.exit(str(error))
    except Timeout:
        sys.exit("another embedded server holds this folder")


if __name__ == "__main__":
    main(*sys.argv[1:])
