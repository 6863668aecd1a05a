"""Where a Ray Train run or a Tune experiment keeps its checkpoints."""

from __future__ import annotations

import os
import socket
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
