"""The embedded Temporal on a machine that is less than ideal."""

import asyncio
import os
import pty
import shutil
import signal
from collections import namedtuple

import pytest

from changeover import Changeover, Refused
from changeover.embedded import programs
from changeover.kinds import is_suspended
from tests.harness import BIN, eventually, run

pytestmark = pytest.mark.local_only

SOLE_USER = "CHANGEOVER_SOLE_USER"
QUESTION = "Does anyone else use this machine?"


class Laptop:
    """Runs commands where the system gives no private network."""

    def __init__(self, embedded, config):
        self.embedded = embedded
        self.variables = embedded.env.variables | embedded.variables | {SOLE_USER: None}
        forbid = 'echo 0 >/proc/sys/user/max_net_namespaces && exec "$@"'
        wrapper = ["unshare", "--map-root-user", "sh", "-c", forbid, "sh"] if config.has_private_network else []
        self.command = [*wrapper, BIN / "changeover"]

    async def unattended(self, *words, **variables):
        return await run(*self.command, *words, env=self.variables | variables)

    async def at_terminal(self, *words, typed=""):
        """The exit status, and what the terminal showed."""
        ours, theirs = pty.openpty()
        variables = {key: value for key, value in (os.environ | self.variables).items() if value is not None}
        with open(ours, "r+b", buffering=0) as terminal, open(theirs):
            os.set_blocking(ours, False)
            terminal.write(typed.encode())
            process = await asyncio.create_subprocess_exec(
                *self.command, *words, stdin=theirs, stdout=asyncio.subprocess.DEVNULL, stderr=theirs, env=variables
            )
            shown = b""
            async with asyncio.timeout(120):
                while process.returncode is None:
                    await asyncio.sleep(0.05)
                    shown += terminal.read(1 << 16) or b""
            return process.returncode, shown.decode()


@pytest.fixture
def laptop(embedded, pytestconfig):
    return Laptop(embedded, pytestconfig)


async def stop(embedded):
    os.kill(embedded.server["pid"], signal.SIGKILL)
    await eventually(lambda: not programs.is_held(embedded.home / "alive.lock"))


async def test_with_no_terminal_the_refusal_names_both_ways_on(env, laptop):
    target = await env.add_kind("jobset")

    refused = await laptop.unattended("suspend", target)

    assert (refused.status, f"{SOLE_USER}=1" in refused.err, "TEMPORAL_ADDRESS" in refused.err) == (2, True, True)
    assert not is_suspended(await env.get(target))
    assert (await laptop.unattended("suspend", target, **{SOLE_USER: "1"})).status == 0
    assert await env.none("Pod")


async def test_the_only_user_is_asked_once(env, laptop):
    status, shown = await laptop.at_terminal("suspend", await env.add_kind("jobset"), typed="perhaps\nNo\n")
    assert (status, shown.count(QUESTION)) == (0, 2), shown
    assert await env.none("Pod")
    await stop(laptop.embedded)

    assert (await laptop.unattended("ui")).status == 0


async def test_on_a_shared_machine_nothing_starts_and_the_refusal_says_how_to_answer_again(laptop):
    status, shown = await laptop.at_terminal("ui", typed="\x04")
    assert (status, QUESTION in shown) == (2, True), shown
    status, shown = await laptop.at_terminal("ui", typed="y\n")
    assert (status, QUESTION in shown) == (2, True), shown

    status, shown = await laptop.at_terminal("ui")

    assert (status, QUESTION in shown, laptop.embedded.servers) == (2, False, []), shown
    os.unlink(shown.partition("delete ")[2].strip())
    assert (await laptop.at_terminal("ui", typed="n\n"))[0] == 0


async def test_the_idle_time_is_a_duration(embedded):
    for typed in ("soon", "0", "-5", "nan"):
        ran = await embedded.cli("ui", CHANGEOVER_IDLE_SECONDS=typed)
        assert (ran.status, "CHANGEOVER_IDLE_SECONDS" in ran.err) == (2, True), ran.err
    assert (await embedded.cli("ui", CHANGEOVER_IDLE_SECONDS="10m")).status == 0


async def test_a_damaged_file_is_named_and_the_advice_works(embedded):
    assert (await embedded.cli("ui")).status == 0
    await stop(embedded)
    database = embedded.home / "temporal.db"
    whole = database.read_bytes()
    for damaged in (b"", b"x" * 9000, whole[: len(whole) // 2]):
        for beside in embedded.home.glob("temporal.db-*"):
            beside.unlink()
        database.write_bytes(damaged)
        ran = await embedded.cli("ui")
        assert (ran.status, "is damaged" in ran.err) == (2, True), ran.err

    assert (await run("sh", "-c", ran.err.rpartition("run: ")[2])).status == 0
    assert (await embedded.cli("ui")).status == 0


async def test_a_full_disk_is_named_before_anything_starts(env, embedded, monkeypatch):
    monkeypatch.delenv("TEMPORAL_ADDRESS", raising=False)
    monkeypatch.setenv("XDG_STATE_HOME", str(embedded.state))
    monkeypatch.setenv("XDG_CONFIG_HOME", str(embedded.state))
    monkeypatch.setattr(shutil, "disk_usage", lambda _: namedtuple("Usage", "free")(4096))
    with pytest.raises(Refused, match=r"has 0 MB free.*XDG_STATE_HOME"):
        await Changeover.connect(kubeconfig_files=env.variables["KUBECONFIG"])
    assert embedded.servers == []


async def test_a_state_folder_that_cannot_be_made_is_named(env, embedded):
    ran = await embedded.cli("ui", XDG_STATE_HOME=env.variables["KUBECONFIG"])
    assert (ran.status, "Not a directory" in ran.err, "XDG_STATE_HOME" in ran.err) == (2, True, True), ran.err


async def test_a_cache_folder_that_cannot_be_made_is_named(env):
    ran = await env.cli("demo", XDG_CACHE_HOME=env.variables["KUBECONFIG"])
    assert (ran.status, "XDG_CACHE_HOME" in ran.err, "Traceback" in ran.err) == (1, True, False), ran.err


@pytest.mark.parametrize(
    ("program", "why"), [("echo 'Error: unknown flag'; echo; exit 1", "Error: unknown flag"), ("exit 7", "status 7")]
)
async def test_any_other_failure_to_start_gives_the_servers_own_reason(env, embedded, tmp_path, program, why):
    (tmp_path / "temporal").write_text(f"#!/bin/sh\n{program}\n")
    (tmp_path / "temporal").chmod(0o755)
    ran = await embedded.cli("ui", PATH=f"{tmp_path}:{env.variables['PATH']}")
    assert (ran.status, why in ran.err, "Traceback" in ran.err) == (1, True, False), ran.err


async def test_the_server_is_given_a_user_name_where_there_is_none(env, embedded, tmp_path):
    """The real one insists on it only for a UID with no account, which a test cannot become without root."""
    (tmp_path / "temporal").write_text(f'#!/bin/sh\n[ -n "$USER" ] && exec {env.servers.temporal_program} "$@"\n')
    (tmp_path / "temporal").chmod(0o755)
    ran = await embedded.cli("ui", PATH=f"{tmp_path}:{env.variables['PATH']}", USER=None)
    assert ran.status == 0, ran.err
