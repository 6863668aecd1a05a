"""Runs a worker until it is told to stop."""

import asyncio
import gc
import json
import logging
import signal
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from datetime import UTC, datetime, timedelta
from importlib.metadata import version

from aiohttp import web
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from temporalio import activity
from temporalio.api.workflowservice.v1 import DescribeNamespaceRequest
from temporalio.client import Client
from temporalio.runtime import LogForwardingConfig, LoggingConfig, Runtime, TelemetryConfig
from temporalio.service import RPCError
from temporalio.worker import Worker

from changeover.words import count
from changeover.worker.loops import Loops
from changeover.worker.plugin import ChangeoverPlugin

log = logging.getLogger(__name__)


class JsonLines(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        line = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "logger": record.name,
            "message": record.getMessage(),
        }
        if activity.in_activity():
            line |= {"workflow_id": activity.info().workflow_id or "", "step": activity.info().activity_type}
        if record.exc_info:
            line["error"] = self.formatException(record.exc_info)
        return json.dumps(line)


def log_as_json() -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(JsonLines())
    logging.basicConfig(level=logging.INFO, handlers=[handler])
    native = LoggingConfig(LoggingConfig.default.filter, LogForwardingConfig(logging.getLogger("temporalio.core")))
    Runtime.set_default(Runtime(telemetry=TelemetryConfig(logging=native)))
    logging.getLogger("temporalio.activity").setLevel(logging.ERROR)  # it warns of every refusal, with a traceback


def make_worker(client: Client, task_queue: str, plugin: ChangeoverPlugin) -> Worker:
    return Worker(
        client,
        task_queue=task_queue,
        plugins=[plugin],
        build_id=f"changeover {version('changeover')}",  # the default hashes every module, for a third of a second
        # Activities mostly wait, for pods or for a job to save.
        max_concurrent_activities=5000,
        max_cached_workflows=300,
        max_heartbeat_throttle_interval=timedelta(seconds=1),
        sticky_queue_schedule_to_start_timeout=timedelta(seconds=2),
        # An activity that is cut short is repeated by the next worker, so there is no need to wait for long ones.
        graceful_shutdown_timeout=timedelta(seconds=2),
    )


def on_signal() -> asyncio.Event:
    stop = asyncio.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    return stop


async def run(worker: Worker, stop: asyncio.Event) -> None:
    gc.freeze()  # or every full collection walks all that was imported
    gc.set_threshold(20_000)  # one list of pods makes more objects than the default allows between collections
    running, stopped = asyncio.create_task(worker.run()), asyncio.create_task(stop.wait())
    log.info("serving task queue %s", worker.task_queue)
    await asyncio.wait([running, stopped], return_when=asyncio.FIRST_COMPLETED)
    if not running.done():
        await worker.shutdown()
    stopped.cancel()
    await running


async def _reaches_temporal(client: Client) -> bool:
    """By a call in the namespace, since Temporal Cloud lets an API key make no other, not even the health check."""
    request = DescribeNamespaceRequest(namespace=client.namespace)
    try:
        await client.workflow_service.describe_namespace(request, timeout=timedelta(seconds=2))
    except RPCError:
        return False
    return True


@asynccontextmanager
async def serve_health(worker: Worker, loops: Loops, address: str) -> AsyncIterator[None]:
    async def alive(_: web.Request) -> web.Response:
        return web.Response(text="ok")

    async def ready(_: web.Request) -> web.Response:
        """Ready while it can serve any namespace. Otherwise one that is deleted would block every upgrade."""
        problems = loops.problems()
        if not (worker.is_running and await _reaches_temporal(worker.client)):
            status, verdict = 503, "not polling Temporal"
        elif not loops.serving:
            status, verdict = 503, "no namespace can be read"
        else:
            status, verdict = 200, f"ready, with {count(len(problems), 'problem')}" if problems else "ok"
        return web.Response(status=status, text="\n".join([verdict, *problems]))

    async def metrics(_: web.Request) -> web.Response:
        return web.Response(body=generate_latest(), headers={"Content-Type": CONTENT_TYPE_LATEST})

    app = web.Application()
    app.add_routes([web.get("/healthz", alive), web.get("/readyz", ready), web.get("/metrics", metrics)])
    runner = web.AppRunner(app, access_log=None)
    await runner.setup()
    host, _, port = address.rpartition(":")
    await web.TCPSite(runner, host or None, int(port)).start()
    try:
        yield
    finally:
        await runner.cleanup()
