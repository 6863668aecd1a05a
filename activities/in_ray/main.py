"""Runs one task: look, wait for the word, act, and keep reporting."""

import json
import os
import signal
import sys
import time
from typing import Any


def report(state: dict[str, Any]) -> None:
    if os.fstat(1).st_size > 50_000:  # the log is fetched whole, and only its last line matters
        os.ftruncate(1, 0)
    print("changeover:", json.dumps(state), flush=True)


def run(order: dict[str, Any]) -> None:
    import ray
    from ray.experimental.internal_kv import _internal_kv_exists

    ray.init(log_to_driver=False, logging_level="error")
    task = globals()[order["task"]](**order["settings"])
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())  # after ray.init, which sets its own
    report(task.survey())
    began = time.monotonic()
    while not _internal_kv_exists(order["go"]):
        time.sleep(0.02 if time.monotonic() - began < 10 else 0.1)
    try:
        for state in task.act():
            report(state)
    finally:
        task.undo()


if __name__ == "__main__":
    try:
        run(json.loads(sys.argv[1]))
    except Exception as error:
        report({"error": type(error).__name__})
        raise
