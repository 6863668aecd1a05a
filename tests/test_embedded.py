"""With no Temporal configured."""

import asyncio
import json
import os
import signal
import socket
import stat
import sys
from contextlib import suppress

import aiohttp
import psutil
import pytest

from changeover import programs, seclusion
from changeover.objects import flagged
from tests.harness import BIN, eventually, run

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


async def test_the_server_has_no_port_on_the_machine_and_its_owner_can_use_temporal_on_it(env, embedded):
    target = await env.add_kind("jobset")
    ui = (await embedded.cli("ui")).out.strip()
    assert stat.S_IMODE(embedded.home.stat().st_mode) == 0o700
    (server,) = (p for p in psutil.Process(embedded.server["pid"]).children(recursive=True) if p.name() == "temporal")
    assert os.readlink(f"/proc/{server.pid}/ns/net") != os.readlink("/proc/self/ns/net")

    request = json.dumps({"target": target, "namespace": env.ns})
    command = ["workflow", "execute", "--type=Suspend", "-t=changeover", f"--input={request}"]
    ran = await run(env.servers.temporal_program, *command, f"--address={embedded.server['address']}")

    assert ran.status == 0, ran.err
    assert await env.none("Pod")
    async with aiohttp.request("GET", ui) as page:
        assert page.status == 200


@pytest.mark.parametrize("caller", ["the owner", "another user", "a web page"])
async def test_only_the_owners_own_requests_reach_a_secluded_server(tmp_path, caller):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port, log = listener.getsockname()[1], tmp_path / "log"
        server = [sys.executable, "-u", "-m", "http.server", "-b", "127.0.0.1", "-d", str(tmp_path), str(port)]
        owner = os.getuid() + (caller == "another user")
        host = f"{'example.com' if caller == 'a web page' else '127.0.0.1'}:{port}"
        async with programs.running(seclusion.command(owner, [listener], server), log, sockets=[listener]):
            await eventually(lambda: "Serving HTTP" in log.read_text())
            with suppress(aiohttp.ClientError):
                async with aiohttp.request("GET", f"http://127.0.0.1:{port}/", headers={"Host": host}):
                    pass
    assert ("GET" in log.read_text()) == (caller == "the owner")


async def test_a_machine_that_allows_no_private_network_is_refused_unless_it_has_one_user(env, embedded):
    target = await env.add_kind("jobset")
    forbid = 'echo 0 >/proc/sys/user/max_net_namespaces && exec "$@"'
    command = ["unshare", "--map-root-user", "sh", "-c", forbid, "sh", BIN / "changeover", "suspend", target]

    refused = await run(*command, env=env.variables | embedded.variables)

    assert refused.status == 1 and f"{seclusion.SOLE_USER}=1" in refused.err
    assert not flagged(await env.get(target))
    assert (await run(*command, env=env.variables | embedded.variables | {seclusion.SOLE_USER: "1"})).status == 0
    assert await env.none("Pod")
