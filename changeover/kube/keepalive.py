"""TCP keepalive, which tells a dead connection from a quiet one.

A watch's own silence cannot: the API server sends not even a bookmark while nothing of that kind changes.
"""

import socket
import sys

from aiohttp import AddrInfoType

IDLE_SECONDS = 30
"""Before the first probe. This also keeps the connection in the tables of load balancers and NAT."""
PROBE_SECONDS = 10
PROBES = 3

if sys.platform == "darwin":
    _IDLE_OPTION = socket.TCP_KEEPALIVE
else:
    _IDLE_OPTION = socket.TCP_KEEPIDLE


def keepalive_socket(address: AddrInfoType) -> socket.socket:
    """Its reads fail once the peer has not answered for a minute."""
    family, kind, protocol, _, _ = address
    sock = socket.socket(family, kind, protocol)
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    sock.setsockopt(socket.IPPROTO_TCP, _IDLE_OPTION, IDLE_SECONDS)
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, PROBE_SECONDS)
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPCNT, PROBES)
    return sock
