"""The background process behind `changeover.embedded`: a Temporal server on a file, and a worker."""

import asyncio
import hashlib
import json
import sys
import time
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from temporalio import activity
from temporalio.client import Client
from temporalio.exceptions import ApplicationError
from temporalio.worker import (
    ActivityInboundInterceptor,
    ExecuteActivityInput,
    HandleSignalInput,
    Interceptor,
    WorkflowInboundInterceptor,
    WorkflowInterceptorClassInput,
)

from changeover import kubeconfig, names, programs
from changeover.embedded import Home
from changeover.worker import process
from changeover.worker.plugin import ChangeoverPlugin


class Plugin(ChangeoverPlugin):
    def scopes(self) -> list[str]:
        """A person's kubeconfig is seldom allowed to watch the whole cluster."""
        return sorted(self.kube.visited)


class OwnerOnly(Interceptor):
    """Closes what signatures leave open: replaying a signed request, and a signal with nothing to sign."""

    def __init__(self, runs: Path) -> None:
        self._runs = runs

    def intercept_activity(self, next: ActivityInboundInterceptor) -> ActivityInboundInterceptor:
        runs = self._runs

        class FirstRunOnly(ActivityInboundInterceptor):
            async def execute_activity(self, input: ExecuteActivityInput) -> Any:
                info = activity.info()
                record = runs / hashlib.sha256(str(info.workflow_id).encode()).hexdigest()
                signed = all(argument is not None for argument in input.args)
                if signed and not record.exists():
                    record.write_text(str(info.workflow_run_id))
                if not signed or record.read_text() != info.workflow_run_id:
                    raise ApplicationError("this is not the owner's request", type="Refused", non_retryable=True)
                return await super().execute_activity(input)

        return FirstRunOnly(next)

    def workflow_interceptor_class(self, input: WorkflowInterceptorClassInput) -> type[WorkflowInboundInterceptor]:
        return _SignedSignals


class _SignedSignals(WorkflowInboundInterceptor):
    async def handle_signal(self, input: HandleSignalInput) -> None:
        # What is signed for a workflow is also in its history, so each signal must say what it is.
        if list(input.args) == ["promote"] or (input.signal == "waiting" and len(input.args) == 1):
            await super().handle_signal(input)


async def serve(home: Home, cluster: kubeconfig.Cluster, temporal: str, idle_seconds: float) -> None:
    async with programs.temporal_server(temporal, home.path) as server:
        client = await Client.connect(server.address, data_converter=home.converter())
        (home.path / "runs").mkdir(exist_ok=True)
        plugin = Plugin(cluster=cluster, guard_cap=None)
        worker = process.make_worker(client, names.TASK_QUEUE, plugin, [OwnerOnly(home.path / "runs")])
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


def main(folder: str, cluster: str, temporal: str, idle_seconds: str) -> None:
    home = Home(Path(folder))
    process.log_as_json()
    try:
        with FileLock(home.alive, timeout=30):
            asyncio.run(serve(home, kubeconfig.Cluster(**json.loads(cluster)), temporal, float(idle_seconds)))
    except Timeout:
        sys.exit("another embedded server holds this folder")


if __name__ == "__main__":
    main(*sys.argv[1:])
