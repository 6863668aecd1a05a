"""The embedded Temporal has no login. It starts only if other users can be kept out, or if there are none."""

import asyncio
import os
import socket
import sys
from pathlib import Path

from changeover.api.errors import Refused
from changeover.embedded import private_network

SOLE_USER = "CHANGEOVER_SOLE_USER"
_STDIN, _STDERR = 0, 2
_ALONE, _SHARED = "alone", "shared"
_ANSWERS = {"y": _SHARED, "yes": _SHARED, "n": _ALONE, "no": _ALONE}


async def must_be_kept_out(state: Path) -> bool:
    """True if the server is to get a private network. Refuses if it needs one and cannot have it."""
    if os.environ.get(SOLE_USER) == "1":
        return False
    if not (why := await private_network.why_unavailable()):
        return True
    problem = f"this system cannot keep other users out of the background Temporal ({why})"
    kept = state / f"users-of-{_machine()}"
    answer = kept.read_text(errors="replace").strip() if kept.exists() else None
    if answer not in (_ALONE, _SHARED) and (answer := await _ask(problem)):
        kept.write_text(f"{answer}\n")
    if answer == _ALONE:
        return False
    if answer == _SHARED:
        raise Refused(
            f"{problem}, and you said that the machine is shared. Set TEMPORAL_ADDRESS to a Temporal of your own; "
            f"or, to be asked again, delete {kept}"
        )
    raise Refused(
        f"{problem}. Set TEMPORAL_ADDRESS to a Temporal of your own; or, if nobody else uses this machine, "
        f"set {SOLE_USER}=1"
    )


def _machine() -> str:
    """Several machines can share one home folder. A Mac's host name changes with the network that it is on."""
    return "this-mac" if sys.platform == "darwin" else socket.gethostname()


async def _ask(problem: str) -> str | None:
    """None if there is no terminal, or no answer."""
    if not (os.isatty(_STDIN) and os.isatty(_STDERR)):
        return None
    print(f"No Temporal is configured, and {problem}.", file=sys.stderr)
    print("Anyone who can log in here could use it to act on your cluster as you.", file=sys.stderr)
    while True:
        print("Does anyone else use this machine? [y/n] ", end="", file=sys.stderr, flush=True)
        if not (line := await _read_line()):
            print(file=sys.stderr)
            return None
        if answer := _ANSWERS.get(line.strip().lower()):
            return answer


async def _read_line() -> str:
    """Unlike input(), this lets Ctrl-C end the command."""
    loop, typed = asyncio.get_running_loop(), asyncio.Event()
    loop.add_reader(_STDIN, typed.set)
    try:
        await typed.wait()
    finally:
        loop.remove_reader(_STDIN)
    return os.read(_STDIN, 1024).decode(errors="replace")
