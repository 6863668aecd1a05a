"""What can be wrong with the embedded Temporal's files, and what to do about it."""

import re
import shlex
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from changeover.api.errors import Refused

_LEAST_FREE_MB = 20
_ELSEWHERE = "set XDG_STATE_HOME to another folder, or TEMPORAL_ADDRESS to a Temporal of your own"
# SQLite's words. A file has no tables if the server was stopped while it was making them.
_DAMAGE = re.compile("file is not a database|database disk image is malformed|no such table")


def require_room(folder: Path) -> None:
    """With no room the server cannot even log why it fails, and may leave its file half written."""
    if (free := shutil.disk_usage(folder).free // 10**6) < _LEAST_FREE_MB:
        raise Refused(
            f"the disk that holds {folder} has {free} MB free, and the background Temporal needs {_LEAST_FREE_MB}. "
            f"Make room, or {_ELSEWHERE}"
        )


@contextmanager
def explaining_errors(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise Refused(
            f"the background Temporal cannot use {error.filename or folder}: {error.strerror or error}. "
            f"Mend that, or {_ELSEWHERE}"
        ) from None


def refuse_if_damaged(database: Path, log: Path) -> None:
    if log.exists() and (damage := _DAMAGE.search(log.read_text(errors="replace"))):
        raise Refused(
            f"the background Temporal's file is damaged ({damage[0]}). Deleting it loses only what the history UI "
            "shows: an operation that was under way is finished or undone from its record in Kubernetes. "
            f"To delete it, run: rm {shlex.quote(str(database))}*"
        ) from None
