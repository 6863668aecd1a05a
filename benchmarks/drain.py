"""Empties a node under a RayJob, a TrainJob and a RayService: with stock, with the guard, and with `evacuate`.

It cordons and drains the cluster's first two nodes, which must share /var/tmp/changeover.
"""

import argparse
import asyncio
import re
import time
from collections import Counter
from contextlib import suppress
from itertools import product

from benchmarks.bench import Bench, arguments, main
from benchmarks.clients import clients
from changeover import Evacuate, Result, names
from changeover.embedded import programs
from changeover.kinds import jobset, kind_of, pods, ray
from changeover.kube import secrets
from changeover.kube.client import ApiError
from changeover.kube.view import View
from changeover.lock import lease
from changeover.objects import Obj, Query, dig, name, query, uid
from changeover.ray.dashboard import Ray

WAYS = ("stock", "guard", "evacuate")
PARTS = ("worker", "head")
CLIENTS = [(0.1, False), (0.2, True), (0.2, True)]
_SERVICES = "kubernetes.io/service-name in (echo-serve-svc,echo-head-svc)"
STOCK_SECONDS = 45
"""How long after its drain stock's outcome is read."""


class Drains:
    def __init__(self, bench: Bench, doomed: str, other: str) -> None:
        self.bench, self.doomed, self.other = bench, doomed, other

    def prefer(self, template: Obj, *, doomed: bool) -> None:
        rule = {"key": "kubernetes.io/hostname", "operator": "In", "values": [self.doomed if doomed else self.other]}
        preferred = [{"weight": 100, "preference": {"matchExpressions": [rule]}}]
        template["spec"]["affinity"] = {"nodeAffinity": {"preferredDuringSchedulingIgnoredDuringExecution": preferred}}

    async def add(self, obj: Obj, way: str) -> str:
        if way == "guard":
            obj["metadata"] |= {"annotations": {names.ON_DRAIN: "move"}}
            obj["metadata"]["labels"][names.GUARD] = "true"
        await self.bench.running(target := await self.bench.add(obj))
        await self.bench.until(target, lambda s: all(map(pods.ready, s.pods)))
        await asyncio.sleep(5)
        return target

    async def empty(self, target: str, way: str) -> Result | None:
        """Returns our operation's result. The node is uncordoned again."""
        if way == "evacuate":
            await self.bench.client.run(Evacuate(nodes=[self.doomed]))
        else:
            kubectl = await programs.find("kubectl", "kubernetes-client")
            flags = ("--ignore-daemonsets", "--delete-emptydir-data", "--timeout=600s")
            quiet = asyncio.subprocess.DEVNULL
            drain = await asyncio.create_subprocess_exec(
                kubectl, "drain", self.doomed, *flags, stdout=quiet, stderr=quiet
            )
            if await drain.wait():
                raise RuntimeError("the drain did not finish")
        await asyncio.sleep(STOCK_SECONDS if way == "stock" else 0)
        result = None if way == "stock" else await self._result(target)
        await self.bench.kube.edit(Query("Node", name=self.doomed), None, lambda _: {"spec": {"unschedulable": None}})
        return result

    async def _result(self, target: str) -> Result:
        record = await lease.read(self.bench.kube, self.bench.namespace, uid((await self.bench.look(target)).target))
        assert record
        workflow = record.holder.claim.workflow_id if record.holder else record.past[-1].workflow_id
        return Result.model_validate(await self.bench.client.temporal.get_workflow_handle(workflow).result())

    async def remove(self, target: str) -> None:
        s = await self.bench.look(target)
        if kind_of(target).state(s) == "running":
            await self.bench.remove(target)
            return
        await self.bench.delete(s.target)
        await self.bench.gone()

    async def job(self, obj: Obj, way: str, case: str) -> None:
        target = await self.add(obj, way)
        result = await self.empty(target, way)
        s = await self.bench.look(target)
        found = [f"it is {kind_of(target).state(s)}"]
        if result and (stopped := result.stopped) and stopped.freed_at and stopped.committed_at:
            empty = (stopped.freed_at - stopped.committed_at).total_seconds() - max(
                each.seconds for each in stopped.saved
            )
            found += [result.outcome, f"empty {empty:.1f} s after the save"]
        if result and s.target["kind"] == "RayJob":
            kept = (await secrets.load(self.bench.kube, self.bench.namespace, uid(s.target), "logs"))["log"]
            found.append(f"saved step {re.findall(r'saved step (\d+)', kept)[-1]}, {await self._first_line(target)}")
        print(f"{case}, {way}: {'; '.join(found)}", flush=True)
        await self.remove(target)

    async def _first_line(self, target: str) -> str:
        s = await self.bench.look(target)
        cluster = await Ray.connect(self.bench.kube, next(filter(ray.is_head, s.pods)))
        for _ in range(60):
            with suppress(ApiError):
                if found := re.search(r"starting at step \d+", await cluster.tail(s.target["status"]["jobId"], 50)):
                    return found[0]
            await asyncio.sleep(1)
        raise TimeoutError

    async def rayjob(self, part: str, way: str, queue: str | None) -> None:
        job = self.bench.samples.rayjob(f"{part}-{way}-{queue or 'free'}", queue=queue, SAVE_SECONDS="3")
        job["spec"]["submissionMode"] = "HTTPMode"  # so that no submitter's pod decides the case
        self._place(job["spec"]["rayClusterSpec"], part)
        await self.job(job, way, f"RayJob's {part}" + " under Kueue" * bool(queue))

    def _place(self, cluster: Obj, part: str) -> None:
        for group, spec in ray.groups(cluster).items():
            self.prefer(spec["template"], doomed=(group == "headgroup") == (part == "head"))

    async def service(self, part: str, way: str) -> None:
        service = self.bench.samples.gpu_service(workers=1)
        self._place(service["spec"]["rayClusterConfig"], part)
        _answer_with_node_name(service["spec"]["rayClusterConfig"])
        target = await self.add(service, way)
        (address,) = await self.bench.kube.list(Query("Service", self.bench.namespace, "echo-serve-svc"))
        async with clients(lambda: address["spec"]["clusterIP"], CLIENTS) as answers:
            watching = asyncio.create_task(self._from_last_request_to_empty(target, answers))
            await self.empty(target, way)
        took = "" if way == "stock" else f"; empty {await watching:.1f} s after its last request"
        watching.cancel()
        print(f"RayService's {part}, {way}: {answers['lost']} of {answers.total()} requests lost{took}", flush=True)
        await self.remove(target)

    async def _from_last_request_to_empty(self, target: str, answers: Counter[str]) -> float:
        """From the node's last answer, or from its pods leaving the endpoints if that is later."""

        async def unlisted(view: View) -> str | None:
            slices = await view.list(Query("EndpointSlice", self.bench.namespace, labels=_SERVICES))
            nodes = {endpoint.get("nodeName") for each in slices for endpoint in dig(each, "endpoints", default=[])}
            return "listed" if self.doomed in nodes else None

        last_request, answered = await self.bench.wait(unlisted), answers[self.doomed]
        emptied = asyncio.create_task(self.bench.until(target, lambda s: self.doomed not in map(pods.node, s.pods)))
        while not (await asyncio.wait([emptied], timeout=0.05))[0]:
            if answers[self.doomed] > answered:
                last_request, answered = time.monotonic(), answers[self.doomed]
        return emptied.result() - last_request


def _answer_with_node_name(cluster: Obj) -> None:
    for group in ray.groups(cluster).values():
        (version,) = (each for each in ray.container(group["template"])["env"] if each["name"] == "VERSION")
        version |= {"value": "", "valueFrom": {"fieldRef": {"fieldPath": "spec.nodeName"}}}


async def measure(bench: Bench, options: argparse.Namespace) -> None:
    drains = Drains(bench, *map(name, (await bench.kube.list(Query("Node")))[:2]))
    if not options.no_jobs:
        await move_jobs(drains, options.ways)
    for way, part in product(options.ways, options.service_parts):
        await drains.service(part, way)


async def move_jobs(drains: Drains, ways: list[str]) -> None:
    bench = drains.bench
    queue_objects = [await bench.kube.create(obj) for obj in bench.samples.queue("team", gpus=4)]
    runtime = bench.samples.runtime()
    drains.prefer(jobset.templates(runtime["spec"]["template"]["spec"])["node"], doomed=True)
    await bench.add(runtime)
    for way in ways:
        for queue in (None, "team") if way != "stock" else (None,):
            trainjob = bench.samples.trainjob(f"{way}-{queue or 'free'}", queue)
            await drains.job(trainjob, way, "TrainJob" + " under Kueue" * bool(queue))
        for part in PARTS:
            await drains.rayjob(part, way, "team" if part == "head" and way != "stock" else None)
    for obj in reversed(queue_objects):
        await bench.kube.delete(query(obj), uid(obj))


if __name__ == "__main__":
    parser = arguments(__doc__, rounds=1)
    parser.add_argument("--ways", nargs="+", choices=WAYS, default=WAYS)
    parser.add_argument("--no-jobs", action="store_true")
    parser.add_argument("--service-parts", nargs="*", choices=PARTS, default=PARTS)
    main(parser, measure)
