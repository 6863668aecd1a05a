"""Runs one task: it surveys until it is told to go, then acts, and reports both through its log."""

import json
import os
import signal
import sys
import time
import types
from typing import Any

PACKAGE = "changeover_agent"


def report(state: dict[str, Any]) -> None:
    if os.fstat(1).st_size > 20_000:  # the log is fetched whole, and only its last line matters
        os.ftruncate(1, 0)
    print("changeover:", json.dumps(state), flush=True)


def load(sources: dict[str, str]) -> types.ModuleType:
    """Makes modules of the sources, in order, and returns the last."""
    import ray.cloudpickle

    sys.modules[PACKAGE] = types.ModuleType(PACKAGE)
    for name, source in sources.items():
        module = sys.modules[f"{PACKAGE}.{name}"] = types.ModuleType(f"{PACKAGE}.{name}")
        module.__package__ = PACKAGE
        exec(compile(source, f"{PACKAGE}/{name}.py", "exec"), vars(module))
        ray.cloudpickle.register_pickle_by_value(module)  # the actors that run this code cannot import it
    return module


def run(order: dict[str, Any]) -> None:
    import ray
    from ray.experimental.internal_kv import _internal_kv_get

    ray.init(log_to_driver=False, logging_level="error")
    task = getattr(load(order["sources"]), order["task"])(**order["settings"])
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())  # after ray.init, which sets its own
    try:
        reported = None
        while not (go := _internal_kv_get(order["go"])):
            if (state := task.survey()) != reported:
                report(reported := state)
            time.sleep(0.02)
        for state in task.act(go):
            report(state)
    finally:
        task.undo()


if __name__ == "__main__":
    try:
        run(json.loads(sys.argv[1]))
    except Exception as error:
        report({"error": type(error).__name__})
        raise
