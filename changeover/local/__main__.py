"""The background process behind `changeover local up`."""

import asyncio
import json
import os
import sys
import tempfile
from pathlib import Path

from filelock import FileLock

from changeover.embedded import programs
from changeover.kube import kubeconfig
from changeover.kube.client import Kube
from changeover.local.demo import COMMAND, add_samples
from changeover.local.stack import local_stack
from changeover.worker.process import on_signal


async def main(state: Path) -> None:
    stop = on_signal()
    with FileLock(state.with_suffix(".lock"), timeout=0), tempfile.TemporaryDirectory(prefix="changeover-") as folder:
        async with local_stack(Path(folder)) as stack:
            async with Kube(kubeconfig.require(files=str(stack.kubeconfig))) as kube:
                await add_samples(kube)
            async with programs.running([*COMMAND, "worker"], stack.folder / "worker.log", stack.env):
                state.with_suffix(".new").write_text(json.dumps({"pid": os.getpid(), "env": stack.env}))
                state.with_suffix(".new").rename(state)
                await stop.wait()


asyncio.run(main(Path(sys.argv[1])))
