"""A plain training script: it saves on SIGTERM, and carries on from what it saved."""

import os
import signal
import sys
import time
from pathlib import Path

import ray

saved = Path(os.environ["STATE"], "step")
step = int(saved.read_text()) if saved.exists() else 0


def save(*_: object) -> None:
    time.sleep(float(os.environ.get("SAVE_SECONDS", 1)))
    saved.write_text(str(step))
    print(f"saved step {step}", flush=True)
    sys.exit()


ray.init()
signal.signal(signal.SIGTERM, save)  # after ray.init(), which sets a handler of its own
print(f"starting at step {step}", flush=True)
while True:
    time.sleep(0.2)
    step += 1
