"""With no Temporal configured."""

import asyncio
import hashlib
import json
import os
import signal
import socket
import stat
import sys
import textwrap
from contextlib import suppress

import aiohttp
import psutil
import pytest
from temporalio.client import Client

from changeover.embedded import private_network, programs
from changeover.embedded.home import Home
from changeover.kinds import is_suspended
from changeover.kube import kubeconfig
from changeover.kube.client import Call
from tests.harness import BIN, eventually, run
from tests.kubeconfigs import Files

pytestmark = pytest.mark.local_only


async def test_killing_the_command_stops_nothing_and_the_server_exits_when_idle(env, embedded):
    target = await env.add_kind("rayjob", SAVE_SECONDS="3")
    variables = {k: v for k, v in (os.environ | env.variables | embedded.variables).items() if v is not None}
    command = await asyncio.create_subprocess_exec(
        BIN / "changeover", "suspend", target, env=variables | {"CHANGEOVER_IDLE_SECONDS": "3"}, start_new_session=True
    )
    await env.until(target, lambda s: is_suspended(s.target))
    port = int(embedded.server["address"].rpartition(":")[2])
    os.killpg(command.pid, signal.SIGKILL)

    await eventually(lambda: env.none("Pod"))
    await env.settled()
    await eventually(lambda: not programs.is_held(embedded.home / "alive.lock"))
    with pytest.raises(ConnectionRefusedError):
        await asyncio.open_connection("127.0.0.1", port)


async def test_the_server_stays_for_a_program_that_pauses_for_longer_than_its_idle_time(env, embedded):
    program = textwrap.dedent("""
        import asyncio, sys
        from changeover import Changeover, Suspend

        async def main():
            changeover = await Changeover.connect()
            await asyncio.sleep(5)
            await changeover.run(Suspend(target=sys.argv[1]))

        asyncio.run(main())
    """)
    variables = env.variables | embedded.variables | {"CHANGEOVER_IDLE_SECONDS": "1"}

    ran = await run(sys.executable, "-c", program, await env.add_kind("jobset"), env=variables)

    assert ran.status == 0, ran.err
    assert await env.none("Pod")


async def test_a_killed_server_carries_on_from_its_file_and_on_its_own_cluster(env, embedded):
    target = await env.add_kind("rayjob", SAVE_SECONDS="4")
    await embedded.cli("suspend", target, "--no-wait")
    await env.until(target, lambda s: is_suspended(s.target))
    os.kill(embedded.server["pid"], signal.SIGKILL)
    await eventually(lambda: not programs.is_held(embedded.home / "alive.lock"))
    assert (await embedded.cli("ui")).out.startswith("http://127.0.0.1:")

    config = json.loads((env.folder / "user").read_text())
    config["clusters"].append({"name": "other", "cluster": {"server": "https://127.0.0.1:1"}})
    config["contexts"].append({"name": "other", "context": {"cluster": "other", "user": "admin"}})
    (env.folder / "user").write_text(json.dumps(config | {"current-context": "other"}))

    await eventually(lambda: env.none("Pod"))
    await env.settled()


@pytest.mark.private_network
async def test_the_server_has_no_port_on_the_machine(embedded):
    assert (await embedded.cli("ui", CHANGEOVER_SOLE_USER=None)).status == 0
    (server,) = (p for p in psutil.Process(embedded.server["pid"]).children(recursive=True) if p.name() == "temporal")
    assert os.readlink(f"/proc/{server.pid}/ns/net") != os.readlink("/proc/self/ns/net")


async def test_the_servers_owner_can_use_temporal_on_it(env, embedded):
    target = await env.add_kind("jobset")
    ui = (await embedded.cli("ui")).out.strip()
    assert stat.S_IMODE(embedded.home.stat().st_mode) == 0o700

    request = json.dumps({"target": target, "namespace": env.ns})
    command = ["workflow", "execute", "--type=Suspend", "-t=changeover", f"--input={request}"]
    ran = await run(env.servers.temporal_program, *command, f"--address={embedded.server['address']}")

    assert ran.status == 0, ran.err
    assert await env.none("Pod")
    async with aiohttp.request("GET", ui) as page:
        assert page.status == 200


@pytest.mark.private_network
@pytest.mark.parametrize("caller", ["the owner", "another user", "a web page"])
async def test_only_the_owners_own_requests_reach_a_secluded_server(tmp_path, caller):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port, log = listener.getsockname()[1], tmp_path / "log"
        server = [sys.executable, "-u", "-m", "http.server", "-b", "127.0.0.1", "-d", str(tmp_path), str(port)]
        owner = os.getuid() + (caller == "another user")
        host = f"{'example.com' if caller == 'a web page' else '127.0.0.1'}:{port}"
        async with programs.running(private_network.command(owner, [listener], server), log, sockets=[listener]):
            await eventually(lambda: "Serving HTTP" in log.read_text())
            with suppress(aiohttp.ClientError):
                async with aiohttp.request("GET", f"http://127.0.0.1:{port}/", headers={"Host": host}):
                    pass
    assert ("GET" in log.read_text()) == (caller == "the owner")


async def test_a_user_who_gains_an_as_does_not_get_the_worker_that_had_none(env, embedded, tmp_path):
    target, files = await env.add_kind("jobset"), Files(env, tmp_path)
    assert (await embedded.cli("ui", KUBECONFIG=files.write())).status == 0
    assert files.admin["token"] not in " ".join(psutil.Process(embedded.server["pid"]).cmdline())

    ran = await embedded.cli("suspend", target, KUBECONFIG=files.write(files.admin | {"as": "viewer"}))

    assert (ran.status, '"viewer" cannot' in ran.err) == (2, True), ran.err
    assert not is_suspended(await env.get(target))


@pytest.mark.parametrize("choice", ["$AWS_PROFILE", "$(cat account)"])
@pytest.mark.sampled("$(cat account)")
async def test_a_plugin_that_now_signs_in_as_someone_else_is_followed(env, embedded, tmp_path, choice):
    target, files = await env.add_kind("jobset"), Files(env, tmp_path)
    accounts = f"/api/v1/namespaces/{env.ns}/serviceaccounts"
    await env.kube.write(Call("POST", accounts, {"metadata": {"name": "viewer"}}))
    viewer = (await env.kube.write(Call("POST", f"{accounts}/viewer/token", {"spec": {}}))).json()["status"]["token"]
    files.raw("viewer", viewer)
    files.raw("admin", files.admin["token"])
    path = files.write(files.script(f'answer "$(cat {choice})"'))

    async def cli_as(account, *words):
        files.raw("account", account)
        return await embedded.cli(*words, KUBECONFIG=path, AWS_PROFILE=account if "AWS" in choice else None)

    assert (await cli_as("admin", "ui")).status == 0
    ran = await cli_as("viewer", "suspend", target)

    assert (ran.status, ':viewer" cannot' in ran.err) == (2, True), ran.err
    assert not is_suspended(await env.get(target))


async def test_each_identity_has_its_own_folder_and_each_terminal_has_not(env, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    files = Files(env, tmp_path)

    def folder(user):
        return Home.of(kubeconfig.require(files=files.write(user))).path

    plugin = {"exec": files.plugin("a")}
    users = [files.admin, files.worker, plugin, {"exec": files.plugin("b")}]
    users += [files.admin | {"as": "viewer", "as-groups": [group]} for group in "ab"]
    folders = [*map(folder, users), *(folder({"tokenFile": files.raw("token", token)}) for token in "ab")]
    assert len(set(folders)) == len(folders)

    for variable in ("PWD", "TMUX_PANE", "SSH_TTY"):
        monkeypatch.setenv(variable, "another")
    assert folder(plugin) in folders
    monkeypatch.setenv("ANY_PLUGINS_OWN", "another")
    assert folder(plugin) not in folders
    assert folder(files.admin) in folders


async def test_a_plugins_prompt_and_error_are_shown_and_the_next_command_tries_again(env, embedded, tmp_path):
    files = Files(env, tmp_path)
    sign_in = "[ -e tried ] || { touch tried; echo 'Open the sign-in page' >&2; exit 3; }"
    path = files.write(files.script(f"{sign_in}; answer {files.admin['token']}"))

    ran = await embedded.cli("ui", KUBECONFIG=path)

    assert (ran.status, "Open the sign-in page" in ran.err, "status 3" in ran.err) == (2, True, True), ran.err
    assert (await embedded.cli("suspend", await env.add_kind("jobset"), KUBECONFIG=path)).status == 0


async def test_a_rollout_can_be_promoted_with_other_credentials_if_they_may_change_the_service(env, embedded, tmp_path):
    target, files = await env.add_kind("rayservice"), Files(env, tmp_path)
    rollout = ["rollout", target, "--image", env.other_image, "--pause", "--no-wait"]
    assert (await embedded.cli(*rollout, KUBECONFIG=files.write())).status == 0
    await env.until(target, lambda s: len(s.parts) == 2)

    refused = await embedded.cli("promote", target, KUBECONFIG=files.write(files.admin | {"as": "viewer"}))
    promoted = await embedded.cli("promote", target, KUBECONFIG=files.write(files.worker))

    assert (refused.status, '"viewer" cannot' in refused.err) == (2, True), refused.err
    assert promoted.status == 0, promoted.err
    assert {pod["spec"]["containers"][0]["image"] for pod in await env.all("Pod")} == {env.other_image}


async def test_an_operation_in_a_folder_that_is_named_for_no_identity_carries_on(env, embedded):
    target = await env.add_kind("rayjob", SAVE_SECONDS="4")
    await embedded.cli("suspend", target, "--no-wait")
    await env.until(target, lambda s: is_suspended(s.target))
    os.kill(embedded.server["pid"], signal.SIGKILL)
    await eventually(lambda: not programs.is_held(embedded.home / "alive.lock"))
    cluster = kubeconfig.require(files=env.variables["KUBECONFIG"])
    name = hashlib.sha256(f"{cluster.server} {cluster.fingerprint} {cluster.user}".encode()).hexdigest()[:16]
    embedded.home.rename(embedded.home.with_name(name))

    assert (await embedded.cli("ui")).status == 0

    temporal = await Client.connect(embedded.server["address"])
    (suspend,) = [run async for run in temporal.list_workflows("WorkflowType = 'Suspend'")]
    assert (await temporal.get_workflow_handle(suspend.id).result())["outcome"] == "done"
    assert await env.none("Pod")


async def test_an_operation_whose_server_was_killed_is_finished_after_the_token_is_replaced(env, embedded, tmp_path):
    target, files = await env.add_kind("rayjob", SAVE_SECONDS="4"), Files(env, tmp_path)
    await embedded.cli("suspend", target, "--no-wait", KUBECONFIG=files.write())
    await env.until(target, lambda s: is_suspended(s.target))
    os.kill(embedded.server["pid"], signal.SIGKILL)
    await eventually(lambda: not programs.is_held(embedded.home / "alive.lock"))
    await env.expire_lock(target)

    assert (await embedded.cli("ui", KUBECONFIG=files.write(files.worker))).status == 0

    await eventually(lambda: env.none("Pod"))
    await env.settled()
