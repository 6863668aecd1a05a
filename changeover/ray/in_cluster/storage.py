"""What is said of any checkpoints: where they are kept, and how often they come."""

from __future__ import annotations

import os
import socket
import statistics
from typing import Any

from .actors import Facts


def describe_storage(storage: Any) -> Facts:
    """Describes a Ray Train or Tune StorageContext, as this process sees it. Remote storage has no mount."""
    mount = None
    if storage.storage_filesystem.type_name == "local":
        path = os.path.realpath(storage.experiment_fs_path)
        with open("/proc/self/mounts") as mounts:
            points = [line.split()[1].replace("\\040", " ") for line in mounts]
        mount = max((point for point in points if os.path.commonpath([point, path]) == point), key=len)
    name, path = storage.experiment_dir_name, storage.experiment_fs_path
    return {"name": name, "path": path, "mount": mount, "host": socket.gethostname()}


def period(times: list[float]) -> float | None:
    """The usual time between checkpoints. Those within a second are one checkpoint, told by several ranks."""
    gaps = [later - earlier for earlier, later in zip(times, times[1:]) if later - earlier > 1]  # noqa: B905, RUF007
    return statistics.median(gaps[-5:]) if gaps else None
