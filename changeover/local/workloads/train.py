"""A plain training script: it saves on SIGTERM, and carries on from what it saved.

ON_SIGNAL=raise makes that save fail, and ON_SIGNAL=nothing leaves the handler out. SAVE_EVERY adds regular saves.
"""

import os
import signal
import sys
import time
from pathlib import Path

import ray

saved = Path(os.environ["STATE"], "step")
step = int(saved.read_text()) if saved.exists() else 0
on_signal, steps_between_saves = os.environ.get("ON_SIGNAL", "save"), 5 * int(os.environ.get("SAVE_EVERY", 0))


def save() -> None:
    saved.write_text(str(step))
    print(f"saved step {step}", flush=True)


def save_and_exit(*_: object) -> None:
    time.sleep(float(os.environ.get("SAVE_SECONDS", 1)))
    if on_signal == "raise":
        raise OSError(f"no space left under {os.environ['STATE']}")
    save()
    sys.exit()


ray.init()
if on_signal != "nothing":
    signal.signal(signal.SIGTERM, save_and_exit)  # after ray.init(), which sets a handler of its own
print(f"starting at step {step}", flush=True)
while True:
    time.sleep(0.2)
    step += 1
    if steps_between_saves and step % steps_between_saves == 0:
        save()
