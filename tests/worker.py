"""The real worker, in a process that a test can kill, and with faults around its calls."""

import asyncio
import json
import os
import re
import signal
import sys
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime, timedelta

from temporalio import activity
from temporalio.client import Client

from changeover import objects
from changeover.kube import kubeconfig
from changeover.kube.client import ApiError, Kube
from changeover.worker import process
from changeover.worker.plugin import ChangeoverPlugin
from tests.forks import FORKS


@dataclass
class Fault:
    """What to do to the `nth` write whose description matches, and on for `times` in all."""

    pattern: str
    action: str  # kill before, kill after, lose the reply, or an HTTP status
    nth: int = 0
    times: int = 1
    each: bool = False  # count each description by itself


def describe(call):
    """A name for a write that is the same in every run: the step, the verb, the resource, and the fields."""
    step = activity.info().activity_type.removeprefix("changeover.") if activity.in_activity() else "background"
    resource, *rest = call.path.partition("/namespaces/")[2].split("/")[1:] or ["nodes"]
    detail = re.sub(r"changeover-(\w+)-[^/]*", r"\1", "/".join(rest[1:]))
    fields = ""
    if call.method == "PATCH" and resource != "leases":
        fields = ",".join(
            sorted(k for k in call.body if k != "metadata")
            or sorted(set(call.body["metadata"]) - {"uid", "resourceVersion"})
        )
    return " ".join(filter(None, [f"{step}:", call.method, resource, detail, fields]))


def _inject(folder):
    """A test arms faults by leaving a file, which the worker takes. The next worker therefore starts with none."""
    real, faults, seen = Kube.write, [], Counter()

    async def write(self, call):
        with suppress(FileNotFoundError):
            faults[:] = [Fault(**fault) for fault in json.loads((folder / "faults").read_text())]
            (folder / "faults").unlink()
            seen.clear()
        name, action = describe(call), None
        for fault in (fault for fault in faults if re.fullmatch(fault.pattern, name)):
            seen[key := name if fault.each else fault.pattern] += 1
            action = fault.action if fault.nth < seen[key] <= fault.nth + fault.times else action
        with (folder / "writes").open("a") as log:
            print(json.dumps({"write": name, "path": call.path, "fault": action}), file=log)
        if action == "kill before":
            os.kill(os.getpid(), signal.SIGKILL)
        if action and action.isdigit():
            raise ApiError(int(action), f"injected HTTP {action}", retry_after=0.3 * (action == "429"))
        try:
            return await real(self, call)
        finally:
            if action == "kill after":
                os.kill(os.getpid(), signal.SIGKILL)
            if action == "lose the reply":
                raise ApiError(0, "the reply was lost")

    Kube.write = write


def _skew_clock(seconds):
    class Skewed(datetime):
        @classmethod
        def now(cls, zone=None):
            return datetime.now(zone) + timedelta(seconds=seconds)

    objects.datetime = Skewed


def _main(folder, files, address, namespace, guard_cap, skew, drain_cap):
    sys.stderr = (folder / "worker.log").open("a", buffering=1)
    process.log_as_json()
    _inject(folder)
    _skew_clock(skew)

    async def serve():
        plugin = ChangeoverPlugin(
            namespaces=[namespace], guard_cap=guard_cap, drain_cap=drain_cap, cluster=kubeconfig.require(files=files)
        )
        await process.run(process.make_worker(await Client.connect(address), namespace, plugin), process.on_signal())

    asyncio.run(serve())


def start(folder, files, address, namespace, guard_cap=60, skew=0, drain_cap=1800):
    worker = FORKS.Process(
        target=_main, args=(folder, files, address, namespace, guard_cap, skew, drain_cap), daemon=True
    )
    worker.start()
    return worker
