"""With no Temporal configured."""

import asyncio
import json
import os
import signal
import stat
from contextlib import suppress

import pytest
from temporalio.api.workflowservice.v1 import StartWorkflowExecutionRequest
from temporalio.client import Client, WorkflowFailureError

from changeover import programs
from changeover.objects import flagged
from tests.harness import BIN, eventually

pytestmark = pytest.mark.local_only


class Embedded:
    def __init__(self, env):
        self.env, self.state = env, env.folder / "state"
        self.variables = {
            "TEMPORAL_ADDRESS": None,
            "XDG_STATE_HOME": str(self.state),
            "XDG_CONFIG_HOME": str(self.state),
        }

    async def cli(self, *words, **variables):
        return await self.env.cli(*words, **self.variables | variables)

    @property
    def home(self):
        (folder,) = (self.state / "changeover").iterdir()
        return folder

    @property
    def server(self):
        return json.loads((self.home / "address.json").read_text())


@pytest.fixture
async def embedded(env):
    env.kill_worker()
    made = Embedded(env)
    yield made
    with suppress(FileNotFoundError, ProcessLookupError):
        os.kill(made.server["pid"], signal.SIGKILL)


async def test_killing_the_command_stops_nothing_and_the_server_exits_when_idle(env, embedded):
    target = await env.add_kind("rayjob", SAVE_SECONDS="3")
    variables = {k: v for k, v in (os.environ | env.variables | embedded.variables).items() if v is not None}
    command = await asyncio.create_subprocess_exec(
        BIN / "changeover", "suspend", target, env=variables | {"CHANGEOVER_IDLE_SECONDS": "3"}, start_new_session=True
    )
    await env.until(target, lambda s: flagged(s.target))
    port = int(embedded.server["address"].rpartition(":")[2])
    os.killpg(command.pid, signal.SIGKILL)

    await eventually(lambda: env.none("Pod"))
    await env.settled()
    await eventually(lambda: not programs.is_held(embedded.home / "alive.lock"))
    with pytest.raises(ConnectionRefusedError):
        await asyncio.open_connection("127.0.0.1", port)


async def test_a_killed_server_carries_on_from_its_file_and_on_its_own_cluster(env, embedded):
    target = await env.add_kind("rayjob", SAVE_SECONDS="4")
    await embedded.cli("suspend", target, "--no-wait")
    await env.until(target, lambda s: flagged(s.target))
    os.kill(embedded.server["pid"], signal.SIGKILL)
    await eventually(lambda: not programs.is_held(embedded.home / "alive.lock"))
    assert (await embedded.cli("ui")).out.startswith("http://127.0.0.1:")

    config = json.loads((env.folder / "user").read_text())
    config["clusters"].append({"name": "other", "cluster": {"server": "https://127.0.0.1:1"}})
    config["contexts"].append({"name": "other", "context": {"cluster": "other", "user": "admin"}})
    (env.folder / "user").write_text(json.dumps(config | {"current-context": "other"}))

    await eventually(lambda: env.none("Pod"))
    await env.settled()


async def test_another_user_of_the_machine_can_neither_start_nor_replay_an_operation(env, embedded):
    target = await env.add_kind("jobset")
    first = (await embedded.cli("suspend", target, "--no-wait")).out.strip()
    assert (await embedded.cli("resume", target)).status == 0
    assert stat.S_IMODE(embedded.home.stat().st_mode) == 0o700
    stranger = await Client.connect(embedded.server["address"])

    with pytest.raises(WorkflowFailureError):
        await stranger.execute_workflow(
            "Suspend", {"target": target, "namespace": env.ns}, id="x", task_queue="changeover"
        )
    began = (
        (await stranger.get_workflow_handle(first).fetch_history())
        .events[0]
        .workflow_execution_started_event_attributes
    )
    assert target.encode() in began.input.payloads[0].data  # readable, for the UI
    for name in (first, "another id"):
        copy = {field: getattr(began, field) for field in ("workflow_type", "task_queue", "input")}
        await stranger.workflow_service.start_workflow_execution(
            StartWorkflowExecutionRequest(namespace="default", workflow_id=name, request_id=name, **copy)
        )
        with pytest.raises(WorkflowFailureError):
            await stranger.get_workflow_handle(name).result()

    assert not flagged(await env.get(target))
    assert len(await env.all("Pod")) == 2
