"""An upgrade from release 0.1.0, which is installed from this repository's history, in the middle of its work."""

import asyncio
import io
import json
import os
import subprocess
import sys
import tarfile
from contextlib import AsyncExitStack, asynccontextmanager, suppress

import pytest
from temporalio.client import WorkflowQueryFailedError
from temporalio.service import RPCError
from temporalio.worker import Worker

from changeover import ChangeoverPlugin, Refused, Resume
from changeover.api import schedules
from changeover.kinds import is_suspended
from changeover.objects import deleting, label
from examples.borrow_gpus import BorrowGpus
from tests.harness import eventually, run
from tests.scenarios.test_rollout import version

pytestmark = [pytest.mark.own_worker, pytest.mark.xdist_group("my-team")]

FIRST_RELEASE = "b6d148e"
KEEP = "example.com/keep"


class Release:
    def __init__(self, env, folder):
        self.env, self.folder = env, folder

    def install(self):
        archive = subprocess.run(["git", "archive", FIRST_RELEASE], capture_output=True, check=True).stdout
        with tarfile.open(fileobj=io.BytesIO(archive)) as files:
            files.extractall(self.folder / "source", filter="tar")
        pip = [sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--no-build-isolation", "--no-index"]
        subprocess.run([*pip, "--target", self.folder / "site", self.folder / "source"], check=True)

    @property
    def variables(self):
        return self.env.variables | {"PYTHONPATH": str(self.folder / "site"), "PYTHONSAFEPATH": "1"}

    async def cli(self, *words):
        return await run(sys.executable, "-m", "changeover", *words, env=self.variables)

    @asynccontextmanager
    async def process(self, *words):
        started = await asyncio.create_subprocess_exec(sys.executable, *words, env=os.environ | self.variables)
        try:
            yield
        finally:
            with suppress(ProcessLookupError):
                started.kill()
            await started.wait()


async def add_slow_to_go(env, name, **labels):
    """A JobSet whose pod stays until the test lets it go."""
    jobset = env.samples.jobset(name, pods=1)
    jobset["metadata"]["labels"] |= labels
    target = await env.add(jobset)
    await env.patch((await env.look(target)).pods[0], {"metadata": {"finalizers": [KEEP]}})
    return target


async def let_pods_go(env):
    for pod in await env.all("Pod"):
        if KEEP in pod["metadata"].get("finalizers", []):
            await env.patch(pod, {"metadata": {"finalizers": None}})


async def lock_mentions(env, words):
    return any(words in str(lease["metadata"]["annotations"]) for lease in await env.all("Lease"))


async def test_what_the_first_release_stored_and_began_ends_well(env, tmp_path):
    env.kill_worker()
    old, temporal = Release(env, tmp_path), env.client.temporal
    await asyncio.to_thread(old.install)
    job, service = await env.add_kind("rayjob"), await env.add_kind("rayservice")
    single, borrowed = await add_slow_to_go(env, "single"), await add_slow_to_go(env, "borrowed")
    approved = [await add_slow_to_go(env, f"member-{number}", team="a") for number in (0, 1)]

    async with AsyncExitStack() as old_workers:
        await old_workers.enter_async_context(old.process("-m", "changeover", "worker", "--namespaces", env.ns))
        assert (await old.cli("suspend", job, "--no-checkpoint")).status == 0
        assert (await old.cli("rollout", service, "--patch", version("v2"))).status == 0
        crons = ("--suspend", "0 20 1 1 *", "--resume", "0 7 1 1 *")
        assert (await old.cli("schedule", "create", env.ns, *crons, "-l", "team=a")).status == 0
        commands = {
            "suspend": ["suspend", single],
            "rollout": ["rollout", service, "--patch", version("v3"), "--pause"],
            "fleet": ["suspend", "-l", "team=a", "--concurrency", "1", "--yes"],
        }
        waiting = {name: asyncio.create_task(old.cli(*words, "-o", "json")) for name, words in commands.items()}
        await old_workers.enter_async_context(
            old.process(tmp_path / "source/examples/borrow_gpus.py", borrowed, env.ns)
        )
        for target in (single, borrowed, approved[0]):
            await env.until(target, lambda s: all(map(deleting, s.pods)))
        await env.until(service, lambda s: len(s.parts) == 2)
        borrowing = "WorkflowType = 'BorrowGpus' AND ExecutionStatus = 'Running'"
        parent = await anext(temporal.list_workflows(borrowing))
        assert await lock_mentions(env, '"version":1') and not await lock_mentions(env, '"version":2')
    unapproved = await add_slow_to_go(env, "late", team="a")

    async def paused_again():
        with suppress(Refused, RPCError, WorkflowQueryFailedError):  # until the old run has been taken over
            status = await (await env.client.current(service, env.ns, ("Rollout",))).status()
            return status.waiting_for.startswith("paused")

    env.start_worker()
    plugin = ChangeoverPlugin(namespaces=[env.ns], cluster=env.client.cluster)
    async with (
        Worker(temporal, task_queue="my-team", workflows=[BorrowGpus], plugins=[plugin]),
        env.load(service) as answers,
    ):
        await eventually(lambda: lock_mentions(env, '"version":2'))
        await let_pods_go(env)
        await eventually(paused_again)
        await env.client.promote(service, env.ns)
        ran = {name: await task for name, task in waiting.items()}
        assert await temporal.get_workflow_handle(parent.id).result() == f"borrowed 1 GPUs from {borrowed}"

    assert {name: each.status for name, each in ran.items()} == dict.fromkeys(commands, 0), ran
    assert (ran["suspend"].json["outcome"], ran["suspend"].json["stopped"]["gpus"]) == ("done", 1)
    assert ran["rollout"].json["rolled"]["gate_held"] and await env.request(service) == "v3" and "lost" not in answers
    assert [member["outcome"] for member in ran["fleet"].json["members"]] == ["done", "done"]
    suspended = [each for each in (single, borrowed, *approved, unapproved) if is_suspended(await env.get(each))]
    assert suspended == [single, *approved] and await env.holds() == []
    assert not any(label(pod, "jobset.sigs.k8s.io/jobset-name") == "single" for pod in await env.all("Pod"))

    assert "starting at step" in (await env.cli("logs", job)).out
    assert (await env.do(Resume, job)).outcome == "done"
    assert [entry["operation"] for entry in (await env.cli("history", job, "-o", "json")).json] == ["suspend", "resume"]
    assert (await env.cli("undo", service)).status == 0 and await env.request(service) == "v2"
    await temporal.get_schedule_handle(f"changeover/{env.ns}/resume").trigger()
    for target in approved:
        await env.running(target)
    await schedules.change(temporal, env.ns, "delete")


@pytest.mark.real_only
async def test_a_job_that_the_first_release_has_signalled_keeps_its_time_to_save(env, tmp_path):
    env.kill_worker()
    old = Release(env, tmp_path)
    await asyncio.to_thread(old.install)
    job = await env.add_kind("rayjob", SAVE_SECONDS="40")
    async with old.process("-m", "changeover", "worker", "--namespaces", env.ns):
        waiting = asyncio.create_task(old.cli("suspend", job, "-o", "json"))
        await eventually(lambda: lock_mentions(env, '"deadline"'))
        await asyncio.sleep(3)

    env.start_worker()

    assert json.loads((await waiting).out)["stopped"]["freed_at"]
    assert "saved step" in await env.kept_log(job) and await env.none("Pod")
