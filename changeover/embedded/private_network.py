"""Runs a server that has no login where only its owner can reach it.

The server gets a network of its own, so none of its ports is on the machine's loopback. This process joins it there,
bringing sockets that listen outside, and relays the connections that the kernel says are the owner's.
"""

import asyncio
import ctypes
import fcntl
import os
import re
import socket
import struct
import sys
from collections.abc import Sequence
from contextlib import closing, suppress
from pathlib import Path
from typing import TextIO

_NEW_USER, _NEW_NETWORK = 0x10000000, 0x40000000
_SET_INTERFACE_FLAGS, _UP = 0x8914, 1
_ESTABLISHED = "01"  # a socket that has closed no longer says whose it was
# A web page can make the owner's browser call here, but only under the page's own host name.
_LOCAL = re.compile(rb"\APRI \* HTTP/2|\r\nHost: (127\.0\.0\.1|localhost):\d+\r\n", re.IGNORECASE)


async def why_unavailable() -> str | None:
    """None if this system gives us a private network. Another process tries it, since there is no way back."""
    trial = await asyncio.create_subprocess_exec(sys.executable, "-m", __name__, stderr=asyncio.subprocess.PIPE)
    _, complaint = await trial.communicate()
    if not trial.returncode:
        return None
    return complaint.decode(errors="replace").strip().rpartition("\n")[2] or f"status {trial.returncode}"


def command(owner: int, listeners: Sequence[socket.socket], server: Sequence[str]) -> list[str]:
    """The listeners must be inherited, and the server must listen on the same addresses."""
    descriptors = ",".join(str(listener.fileno()) for listener in listeners)
    return [sys.executable, "-m", __name__, str(owner), descriptors, *server]


def _leave_the_machines_network() -> None:
    unshare = ctypes.CDLL(None, use_errno=True).unshare
    if unshare(_NEW_NETWORK) and unshare(_NEW_USER | _NEW_NETWORK):  # the second is for those who are not root
        raise OSError(os.strerror(ctypes.get_errno()))
    with socket.socket() as any_socket:
        fcntl.ioctl(any_socket, _SET_INTERFACE_FLAGS, struct.pack("16sH22x", b"lo", _UP))


def _reserve(listeners: Sequence[socket.socket]) -> None:
    """The server picks free ports for itself before it listens on ours, and in here ours look free."""
    ports = ",".join(str(listener.getsockname()[1]) for listener in listeners)
    with suppress(OSError):  # some containers mount it read-only, and a clash is rare
        Path("/proc/sys/net/ipv4/ip_local_reserved_ports").write_text(ports)


def _caller(table: TextIO, connection: asyncio.StreamWriter) -> int | None:
    """The user at the other end, from the kernel's table of the outer network's sockets."""
    ends = map(connection.get_extra_info, ("peername", "sockname"))
    wanted = [f"{int.from_bytes(socket.inet_aton(host), sys.byteorder):08X}:{port:04X}" for host, port in ends]
    table.seek(0)
    return next((int(row[7]) for row in map(str.split, table) if row[1:4] == [*wanted, _ESTABLISHED]), None)


async def _copy(source: asyncio.StreamReader, sink: asyncio.StreamWriter, *, requests: bool) -> None:
    with closing(sink), suppress(OSError, EOFError, asyncio.LimitOverrunError):
        if requests:
            if not _LOCAL.search(head := await source.readuntil(b"\r\n\r\n")):
                return
            sink.write(head)
        while data := await source.read(1 << 16):
            sink.write(data)
            await sink.drain()


async def _serve(owner: int, table: TextIO, listeners: list[socket.socket], server: Sequence[str]) -> int:
    async def relay(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with closing(writer), suppress(OSError):
            if _caller(table, writer) == owner:
                answers, inside = await asyncio.open_connection(*writer.get_extra_info("sockname"))
                await asyncio.gather(_copy(reader, inside, requests=True), _copy(answers, writer, requests=False))

    for listener in listeners:
        await asyncio.start_server(relay, sock=listener)
    return await (await asyncio.create_subprocess_exec(*server)).wait()


def _enter() -> TextIO:
    """Returns the table of the outer network's sockets: opened outside, it goes on describing the outside."""
    if sys.platform != "linux":
        sys.exit("only Linux has network namespaces")
    try:
        table = open("/proc/net/tcp")  # noqa: SIM115
        _leave_the_machines_network()
    except OSError as error:
        sys.exit(f"cannot make a network namespace: {error}")
    return table


def main(owner: str, descriptors: str, *server: str) -> None:
    listeners = [socket.socket(fileno=int(descriptor)) for descriptor in descriptors.split(",")]
    table = _enter()
    _reserve(listeners)
    sys.exit(asyncio.run(_serve(int(owner), table, listeners, server)))


if __name__ == "__main__":
    if sys.argv[1:]:
        main(*sys.argv[1:])
    else:
        _enter()
