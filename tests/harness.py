"""What a scenario does to its cluster, and how it judges the outcome: by pods, endpoints and objects."""

import asyncio
import inspect
import json
import os
import secrets
import sys
import tempfile
import time
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import yaml
from temporalio.client import Client

from changeover import Changeover, names, permissions
from changeover.kinds import jobset, kind_of, pods, ray
from changeover.kube import kubeconfig
from changeover.kube import secrets as stored
from changeover.kube.client import ApiError, Call, Kube
from changeover.kube.snapshot import find, snapshot, target_query
from changeover.local import gpus, load
from changeover.local.samples import Samples
from changeover.local.standins import BLOCKED_PORT, DOWN
from changeover.local.standins.node import register
from changeover.lock import lease
from changeover.lock.record import EXPIRY
from changeover.objects import Query, deleting, finalizers, label, name, query, ref, uid
from changeover.ray.dashboard import Ray
from tests import forks, worker
from tests.restricted import RestrictedSamples, restrict

BIN = Path(sys.executable).parent
RBAC = "/apis/rbac.authorization.k8s.io/v1"


class Servers(NamedTuple):
    kubeconfig: str
    temporal: str
    temporal_program: str
    options: object


class Ran(NamedTuple):
    status: int
    stdout: bytes
    err: str

    @property
    def out(self):
        return self.stdout.decode()

    @property
    def json(self):
        return json.loads(self.out)


def _environ(variables):
    """Ours with these. None removes one."""
    return {key: value for key, value in (os.environ | dict(variables)).items() if value is not None}


async def run(*command, env=(), stdin=None):
    pipe = asyncio.subprocess.PIPE
    process = await asyncio.create_subprocess_exec(
        *map(str, command), stdin=pipe, stdout=pipe, stderr=pipe, env=_environ(env)
    )
    out, err = await process.communicate(stdin)
    return Ran(process.returncode, out, err.decode())


async def eventually(condition, timeout=240):
    """The condition's value, once it is true."""
    deadline, pause = time.monotonic() + timeout, 0.06
    while True:
        with suppress(ApiError):
            value = condition()
            if value := await value if inspect.isawaitable(value) else value:
                return value
        assert time.monotonic() < deadline, f"never true: {inspect.getsource(condition).strip()}"
        await asyncio.sleep(pause := min(pause * 1.6, 0.5))


@dataclass
class Env:
    servers: Servers
    kube: Kube
    samples: Samples
    client: Changeover
    folder: Path
    worker: object = None

    @property
    def ns(self):
        return self.samples.namespace

    @property
    def real(self):
        return bool(self.servers.options.kubeconfig)

    @property
    def other_image(self):
        return self.servers.options.other_image

    @property
    def variables(self):
        return {
            "KUBECONFIG": str(self.folder / "user"),
            "TEMPORAL_ADDRESS": self.servers.temporal,
            "CHANGEOVER_TASK_QUEUE": self.client.task_queue,
            "PATH": f"{BIN}:{Path(self.servers.temporal_program).parent}:{os.environ['PATH']}",
        }

    # The worker

    def start_worker(self, guard_cap=60, skew=0, drain_cap=1800):
        """`skew` is how many seconds its clock is fast."""
        self.kill_worker()
        self.worker = worker.start(
            self.folder, str(self.folder / "worker"), self.servers.temporal, self.ns, guard_cap, skew, drain_cap
        )

    def kill_worker(self):
        if self.worker:
            self.worker.kill()
            self.worker.join()

    async def replace_worker(self):
        """Kills the worker and starts another. Of the chart's, the one pod that has been running longest goes."""
        if not self.servers.options.deployed:
            return self.start_worker()
        listed = await self.kube.list(
            Query("Pod", self.servers.options.deployed, labels="app.kubernetes.io/component=worker")
        )
        pod = min((p for p in listed if not deleting(p)), key=lambda p: p["metadata"]["creationTimestamp"])
        return await self.kube.delete(query(pod), uid(pod), gracePeriodSeconds=1)

    def arm(self, *faults):
        (self.folder / "draft").write_text(json.dumps([vars(fault) for fault in faults]))
        (self.folder / "draft").rename(self.folder / "faults")

    def writes(self):
        log = self.folder / "writes"
        return [json.loads(line) for line in log.read_text().splitlines()] if log.exists() else []

    async def expire_lock(self, target):
        """Ages the Lease, as a minute with no worker would."""

        def age(record):
            record.holder.claim.renewed -= 2 * EXPIRY

        await lease.update(self.kube, lease.where(self.ns, uid(await self.get(target))), age)

    # Objects

    async def add(self, obj, wait=True):
        if obj["kind"] == "TrainJob":  # Trainer's webhook looks for the runtime in a cache, which may lag
            target = ref(await eventually(lambda: self.kube.create(obj), timeout=10))
        else:
            target = ref(await self.kube.create(obj))
        if wait:
            await self.running(target)
        return target

    async def add_kind(self, kind, **options):
        """A small running object of any kind."""
        if kind == "trainjob":
            await self.kube.create(self.samples.runtime())
        small = {"workers": 0} if kind.startswith("ray") else {}
        return await self.add(getattr(self.samples, kind)(**small | options))

    async def limit_gpus(self, number):
        """From now on the samples ask for a kind of GPU that only this test uses, of which the cluster has so many."""
        self.samples = replace(self.samples, gpu=f"{self.ns}.example.com/gpu")
        await gpus.set_gpus(self.kube, name((await self.kube.list(Query("Node")))[0]), self.samples.gpu, number)

    async def add_pool(self, *gpus_of_each):
        """Nodes for the samples' pods, with this many GPUs each. On a real cluster they must exist already."""
        self.samples = replace(self.samples, gpu=f"{self.ns}.example.com/gpu", pool=self.ns)
        nodes = [f"{self.ns}-{index}" for index in range(len(gpus_of_each))]
        if self.real:
            nodes = [name(node) for node in await self.kube.list(Query("Node"))][: len(nodes)]
        for node, number in zip(nodes, gpus_of_each, strict=True):
            if not self.real:
                await register(self.kube, node)
            await self.patch_node(node, {"metadata": {"labels": {"pool": self.ns}}})
            await gpus.set_gpus(self.kube, node, self.samples.gpu, number)
        return nodes

    async def node(self, node):
        return await self.kube.get(Query("Node", name=node))

    async def patch_node(self, node, body):
        await self.patch({"kind": "Node", "metadata": {"name": node}}, body)

    async def cordon(self, node, wanted=True):
        await self.patch_node(node, {"spec": {"unschedulable": wanted or None}})

    async def add_queue(self, gpus):
        for obj in self.samples.queue("team", gpus):
            await self.kube.create(obj)

    async def get(self, target):
        return await find(self.kube, target, self.ns)

    async def look(self, target):
        return await snapshot(self.kube, await self.get(target))

    async def all(self, kind, labels=""):
        return await self.kube.list(Query(kind, self.ns, labels=labels))

    async def none(self, kind, labels=""):
        return not await self.all(kind, labels)

    async def patch(self, obj, body, manager="kubectl-edit", status=False):
        """As someone else would."""
        where = target_query(obj, self.ns) if isinstance(obj, str) else query(obj)
        return await self.patch_path(await self.kube.path(where) + "/status" * status, body, manager)

    async def patch_path(self, path, body, manager="kubectl-edit"):
        headers = {"Content-Type": "application/merge-patch+json"}
        return (await self.kube.write(Call("PATCH", path, body, {"fieldManager": manager}, headers))).json()

    async def delete(self, target):
        await self.kube.delete(target_query(target, self.ns), uid(await self.get(target)))

    async def block_port(self, port):
        """As a firewall between the API server and the present pods would. None opens it again."""
        for pod in await self.all("Pod"):
            if self.real:
                ran = await run(self.servers.options.firewall, pod["status"]["podIP"], *filter(None, [port]))
                assert ran.status == 0, ran.err
            await self.patch(pod, {"metadata": {"labels": {BLOCKED_PORT: port and str(port)}}})
        await asyncio.sleep(0.2)

    async def edit_runtime(self, **container):
        (runtime,) = await self.all("TrainingRuntime")
        pod = jobset.templates(runtime["spec"]["template"]["spec"])["node"]["spec"]
        for each in pods.containers(pod):
            each |= container
        await self.patch(runtime, {"spec": runtime["spec"]})

    async def until(self, target, holds):
        async def look():
            s = await self.look(target)
            return s if holds(s) else None

        return await eventually(look)

    async def running(self, target):
        """Also waits for the program inside to be doing its work."""
        s = await self.until(target, lambda s: kind_of(target).state(s) == "running")
        if "train.py" in s.target["spec"].get("entrypoint", "") and s.target["status"].get("jobStatus"):
            await eventually(lambda: self.driver_says(target, "starting at step"))
        if s.target["kind"] == "RayService":
            await self.until(target, lambda s: all(map(pods.ready, s.pods)))
            await eventually(lambda: self.serves(target))
        return await self.look(target)

    async def ray(self, target, cluster=None):
        s = await self.look(target)
        heads = [
            p for p in s.pods if label(p, "ray.io/node-type") == "head" and cluster in (None, label(p, ray.CLUSTER))
        ]
        return await Ray.connect(self.kube, heads[0])

    async def driver_says(self, target, words, job=None):
        """What follows these words in the running driver's log."""
        job = job or (await self.get(target))["status"]["jobId"]
        return (await (await self.ray(target)).tail(job, 50)).partition(words)[2].partition("\n")[0].strip()

    async def request(self, target, stream=0):
        return await load.request(self.kube, self.ns, target.partition("/")[2], stream)

    async def serves(self, target):
        return await self.request(target) != "lost"

    def load(self, target):
        return load.load(self.kube, self.ns, target.partition("/")[2])

    @asynccontextmanager
    async def operator_down(self):
        """What comes back is a new process, with no deletion timers and no memory of the Serve configs it sent."""

        async def become(down, command):
            await self.patch(
                {"kind": "Namespace", "metadata": {"name": self.ns}}, {"metadata": {"labels": {DOWN: down}}}
            )
            ran = await run("sh", "-c", command or "sleep 0.3")
            assert ran.status == 0, ran.err

        await become("true", self.servers.options.stop_kuberay)
        try:
            yield
        finally:
            await become(None, self.servers.options.start_kuberay)

    async def restart_operator(self):
        """Returns once it has had time for several passes."""
        async with self.operator_down():
            pass
        await asyncio.sleep(10 if self.real else 2)

    # Operations

    async def start(self, model, target, **fields):
        return await self.client.start(model(target=target, namespace=self.ns, **fields))

    async def do(self, model, target, **fields):
        return await (await self.start(model, target, **fields)).result()

    async def cli(self, *words, stdin=None, **variables):
        return Ran(*await forks.run_cli(words, _environ(self.variables | variables), stdin))

    async def temporal(self, workflow, *inputs):
        options = ["--type", workflow, "--task-queue", self.client.task_queue, "-o", "json"]
        options += [part for text in inputs for part in ("--input", text)]
        return await run(self.servers.temporal_program, "workflow", "execute", *options, env=self.variables)

    async def reached(self, handle, step):
        """Returns once the operation has begun the step whose summary starts so."""
        async for progress in handle.progress():
            if progress.step.startswith(step):
                return
        raise AssertionError(f"it never reached {step!r}: {await handle.result()}")

    # Judging

    async def history(self, target, count=1):
        """The object's past operations, once there are this many."""

        async def recorded():
            record = await lease.read(self.kube, self.ns, uid(await self.get(target)))
            return record.past if record and len(record.past) >= count else None

        return await eventually(recorded)

    async def kept_log(self, target):
        return (await stored.load(self.kube, self.ns, uid(await self.get(target)), "logs")).get("log", "")

    async def holds(self):
        """Everything of ours that keeps someone else's object from moving."""
        found = [f"lock of {obj['spec'].get('holderIdentity')}" for obj in await self.all("Lease", lease.BUSY)]
        for obj in (*await self.all("RayCluster"), *await self.all("Job"), *await self.all("Pod", names.HOLD)):
            hidden = label(obj, "ray.io/originated-from-crd") and not label(obj, ray.ORIGIN)
            if names.HOLD in finalizers(obj) or label(obj, names.HOLD) or hidden:
                found.append(ref(obj))
        for obj in (*await self.all("Pod"), *await self.all("Service"), *await self.all("RayCluster")):
            if names.TRAFFIC in json.dumps([obj["metadata"].get("labels"), obj["spec"]]):
                found.append(f"the canary's label on {ref(obj)}")
        if self.samples.pool:
            found += map(ref, await self.kube.list(Query("Node", labels=f"pool={self.ns},{names.CORDONED}")))
        return found + [ref(s) for s in await self.all("RayService") if names.GATE in s["spec"]["serveConfigV2"]]

    async def settled(self):
        async def free():
            return not await self.holds()

        await eventually(free)

    async def assert_one_cluster(self, target, spec, cluster=None):
        s = await self.look(target)
        assert s.target["spec"] == spec
        assert len(s.parts) == 1
        assert {label(pod, ray.CLUSTER) for pod in s.pods} == {cluster or s.parts[0]["metadata"]["name"]}
        assert names.HOLD not in json.dumps(s.parts[0]["metadata"] | {"managedFields": None})
        assert await self.holds() == []


async def _write_kubeconfigs(kube, servers, namespace, folder):
    """The user is the cluster's admin. The worker has just the permissions that the chart gives it."""

    async def post(path, body):
        return (await kube.write(Call("POST", path, body))).json()

    account = f"/api/v1/namespaces/{namespace}/serviceaccounts"
    await post(account, {"metadata": {"name": "worker"}})
    subject = {"kind": "ServiceAccount", "name": "worker", "namespace": namespace}
    for kind, scope, table in (
        ("Role", f"/namespaces/{namespace}", permissions.NAMESPACED),
        ("ClusterRole", "", permissions.CLUSTER_WIDE | permissions.ON_NODES),
    ):
        rules = [
            {"apiGroups": [group], "resources": [plural], "verbs": verbs} for (group, plural), verbs in table.items()
        ]
        await post(f"{RBAC}{scope}/{kind.lower()}s", {"metadata": {"name": namespace}, "rules": rules})
        role = {"apiGroup": "rbac.authorization.k8s.io", "kind": kind, "name": namespace}
        await post(
            f"{RBAC}{scope}/{kind.lower()}bindings",
            {"metadata": {"name": namespace}, "roleRef": role, "subjects": [subject]},
        )
    config = yaml.safe_load(Path(servers.kubeconfig).read_text())
    context = next(c["context"] for c in config["contexts"] if c["name"] == config["current-context"])
    context["namespace"] = namespace
    for cluster in (entry["cluster"] for entry in config["clusters"] if "certificate-authority" in entry["cluster"]):
        cluster["certificate-authority"] = str(Path(servers.kubeconfig).parent / cluster["certificate-authority"])
    (folder / "user").write_text(json.dumps(config))
    token = (await post(f"{account}/worker/token", {"spec": {}}))["status"]["token"]
    (folder / "worker").write_text(
        json.dumps(config | {"users": [{"name": context["user"], "user": {"token": token}}]})
    )


async def _clean_up(env):
    """Frees the cluster for the next test, whatever state this one left."""
    kube = env.kube
    if env.real and await env.all("Pod", BLOCKED_PORT):
        await env.block_port(None)
    for pod in await env.all("Pod") if env.real else []:
        await kube.delete(query(pod), uid(pod), gracePeriodSeconds=1)
    for pod in await env.all("Pod", names.HOLD):
        await kube.edit(query(pod), uid(pod), lambda _: {"metadata": {"finalizers": None}})
    for kind in ("RayJob", "RayService", "TrainJob", "JobSet", "RayCluster", "Job"):
        for obj in await env.all(kind):
            await kube.delete(query(obj), uid(obj))
            await kube.edit(
                query(obj), uid(obj), lambda o: {"metadata": {"finalizers": None}} if finalizers(o) else None
            )
    # The API server looks through every ClusterRoleBinding for each request, so those left behind slow all later tests.
    for kind in ("clusterroles", "clusterrolebindings"):
        await kube.write(Call("DELETE", f"{RBAC}/{kind}/{env.ns}"))
    if not env.real:  # deleting a namespace costs more than most tests, and the stack is thrown away
        return
    for node in await kube.list(Query("Node", labels=f"pool={env.ns}")):
        await env.patch(node, {"spec": {"unschedulable": None, "taints": None}})
    for kind in ("Namespace", "ClusterQueue", "ResourceFlavor"):
        for obj in await kube.list(Query(kind, name=env.ns)):
            await kube.delete(query(obj), uid(obj))


@asynccontextmanager
async def environment(servers):
    options, namespace = servers.options, f"test-{secrets.token_hex(4)}"
    samples = (RestrictedSamples if options.restricted else Samples)(
        namespace, options.image, not options.no_token_auth
    )
    cluster = kubeconfig.require(files=servers.kubeconfig)
    with tempfile.TemporaryDirectory() as temporary:
        async with Kube(cluster) as kube:
            made = await kube.create({"kind": "Namespace", "metadata": {"name": namespace}})
            if options.restricted:
                await restrict(kube, made)
            await kube.create(samples.programs())
            await _write_kubeconfigs(kube, servers, namespace, folder := Path(temporary))
            queue = names.TASK_QUEUE if options.deployed else namespace
            env = Env(
                servers,
                kube,
                samples,
                Changeover(await Client.connect(servers.temporal), task_queue=queue, cluster=cluster),
                folder,
            )
            if not options.deployed:
                env.start_worker()
            try:
                yield env
            finally:
                env.kill_worker()
                if (log := folder / "worker.log").exists():
                    print(log.read_text()[-6000:])
                await _clean_up(env)
