"""The servers that we start for the user: where they come from, and how they are kept from outliving us."""

import asyncio
import os
import shutil
import signal
import socket
import subprocess
import sys
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Sequence
from contextlib import ExitStack, asynccontextmanager, closing, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import platformdirs
from filelock import AsyncFileLock, FileLock, Timeout

from changeover.api.errors import Failed
from changeover.embedded import private_network

TEMPORAL_FILE, TEMPORAL_LOG = "temporal.db", "temporal.log"
_PACKAGES = {
    "temporal": "temporalio-cli>=1.7",
    "etcd": "etcd>=3.4",
    "kube-apiserver": "kubernetes-server=1.34",
    "kube-controller-manager": "kubernetes-server=1.34",
}
# Left alone, the dev server polls its own queues 20 times a second, which adds 100 ms to every step.
_TEMPORAL_SETTINGS = (
    "history.transferProcessorMaxPollRPS=1000",
    "history.timerProcessorMaxPollRPS=1000",
    'history.timerProcessorMaxTimeShift="10ms"',
    "system.enableActivityEagerExecution=true",
    "matching.numTaskqueueReadPartitions=1",
    "matching.numTaskqueueWritePartitions=1",
)
_TEMPORAL_VARIABLES = {"TEMPORAL_VERSION_CHECK_DISABLED": "1", "GOGC": "300"}


async def find(program: str, package: str | None = None) -> str:
    """The program on the PATH, or else conda-forge's, installed into the user's cache."""
    return shutil.which(program) or await install(program, package)


async def install(program: str, package: str | None = None) -> str:
    spec = package or _PACKAGES[program]
    try:
        cache = platformdirs.user_cache_path("changeover", ensure_exists=True)
    except OSError as error:
        raise Failed(f"cannot make a cache for {spec} ({error}); set XDG_CACHE_HOME to a folder of yours") from None
    prefix = cache / spec.replace(">", "").replace("=", "-")
    async with AsyncFileLock(f"{prefix}.lock"):
        if not (prefix / "complete").exists():
            import rattler

            print(f"Installing {spec} from conda-forge, once", file=sys.stderr)
            try:
                records = await rattler.solve(["conda-forge"], [spec], virtual_packages=rattler.VirtualPackage.detect())
                await rattler.install(records, prefix, show_progress=True)
            except Exception as error:
                raise Failed(f"cannot install {spec} ({error}); put `{program}` on the PATH instead") from None
            (prefix / "complete").touch()
    return str(prefix / "bin" / program)


@contextmanager
def _listening(count: int) -> Iterator[list[socket.socket]]:
    with ExitStack() as stack:
        yield [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]


def _ports(sockets: list[socket.socket]) -> list[int]:
    return [sock.getsockname()[1] for sock in sockets]


def free_ports(count: int) -> list[int]:
    """Each is left in TIME_WAIT, so for a minute only a program that names it, with SO_REUSEADDR, can take it."""
    with _listening(count) as sockets:
        for listener in sockets:
            with socket.create_connection(listener.getsockname()):
                listener.accept()[0].close()
        return _ports(sockets)


@asynccontextmanager
async def running(
    command: Sequence[str], log: Path, env: dict[str, str] | None = None, sockets: Sequence[socket.socket] = ()
) -> AsyncIterator[asyncio.subprocess.Process]:
    """Runs a program that ends when we do, even if we are killed: a shell beside it waits for our pipe to close."""
    tether = 'exec 3<&0; (read _ <&3; kill -9 0) & exec "$@" </dev/null 3<&-'
    with log.open("ab") as output:
        process = await asyncio.create_subprocess_exec(
            *("sh", "-c", tether, "sh", *command),
            stdin=asyncio.subprocess.PIPE,
            stdout=output,
            stderr=output,
            env=os.environ | (env or {}),
            pass_fds=[sock.fileno() for sock in sockets],
            start_new_session=True,
        )
    try:
        yield process
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        await process.wait()


async def detach(module: str, arguments: Sequence[str], ready: Path, log: Path, stdin: bytes = b"") -> None:
    """Starts a module of ours where neither Ctrl-C nor our end reaches it, and waits for it to write `ready`.

    Secrets go in `stdin`, since every user of the machine can read the arguments.
    """
    ready.unlink(missing_ok=True)
    with log.open("wb") as output:
        process = subprocess.Popen(
            [sys.executable, "-m", module, *arguments],
            stdin=subprocess.PIPE,
            stdout=output,
            stderr=output,
            cwd=log.parent,
            start_new_session=True,
        )
    assert process.stdin
    with suppress(BrokenPipeError), process.stdin:
        process.stdin.write(stdin)
    while not ready.exists():
        if process.poll() is not None:
            why = _last_line(log) or f"it exited with status {process.returncode}"
            raise Failed(f"the background process did not start: {why} (more in {log.parent})")
        await asyncio.sleep(0.02)


def _last_line(log: Path) -> str:
    return log.read_text(errors="replace").strip().rpartition("\n")[2][-300:]  # Go puts the cause last


def is_held(lock: Path) -> bool:
    """Whether a process that took this lock is alive. Unlike a process id, a lock cannot go stale."""
    try:
        with FileLock(lock, timeout=0):
            return False
    except Timeout:
        return True


async def wait_until(ready: Callable[[], Awaitable[object]], process: asyncio.subprocess.Process, log: Path) -> None:
    """Calls `ready` until it stops raising."""

    async def poll() -> None:
        while True:
            with suppress(Exception):
                await ready()
                return
            await asyncio.sleep(0.02)

    tasks = [asyncio.create_task(poll()), asyncio.create_task(process.wait())]
    done, _ = await asyncio.wait(tasks, timeout=120, return_when=asyncio.FIRST_COMPLETED)
    for task in tasks:
        task.cancel()
    if tasks[0] not in done:
        status = process.returncode
        what = "did not answer in 2 minutes" if status is None else f"exited with status {status}"
        raise Failed(f"{log.stem} {what}: {_last_line(log) or 'it logged nothing'}")


class TemporalServer(NamedTuple):
    address: str
    ui: str
    process: asyncio.subprocess.Process


@asynccontextmanager
async def temporal_server(
    program: str,
    folder: Path,
    ports: Sequence[int] = (),
    *,
    secluded: bool = False,
    meanwhile: Callable[[], None] | None = None,
) -> AsyncIterator[TemporalServer]:
    """A secluded server's ports stay ours even if it dies, so that nobody else can pose as it.

    `meanwhile` is called while the server starts.
    """
    with _listening(2 if secluded else 0) as sockets:
        port, ui_port = _ports(sockets) if secluded else (ports or free_ports(2))
        command = [program, "server", "start-dev", "--ip=127.0.0.1", f"--port={port}", f"--ui-port={ui_port}"]
        command += [f"--db-filename={folder / TEMPORAL_FILE}", "--log-level=error"]
        command += ["--sqlite-pragma=journal_mode=WAL", "--sqlite-pragma=synchronous=NORMAL"]
        command += [f"--dynamic-config-value={setting}" for setting in _TEMPORAL_SETTINGS]
        address, log = f"127.0.0.1:{port}", folder / TEMPORAL_LOG
        if secluded:
            command = private_network.command(os.getuid(), sockets, command)

        async def ready() -> None:
            from temporalio.client import Client  # slow to import, so not before the server is starting

            reader, writer = await asyncio.open_connection("127.0.0.1", port)
            with closing(writer):
                await reader.readexactly(1)  # gRPC speaks first, and the client is slow to give up
            await (await Client.connect(address)).count_workflows()

        # It will not start unless its user has a name, and a container's often has none.
        variables = _TEMPORAL_VARIABLES | {"USER": os.environ.get("USER") or str(os.getuid())}
        async with running(command, log, variables, sockets) as process:
            if meanwhile:
                meanwhile()
            await wait_until(ready, process, log)
            yield TemporalServer(address, f"http://127.0.0.1:{ui_port}", process)
