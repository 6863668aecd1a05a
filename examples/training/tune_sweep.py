"""A Ray Tune sweep of two trials, which report a checkpoint with every iteration.

usage: python tune_sweep.py STORAGE
"""

import sys
import tempfile
import time
from pathlib import Path

from ray import tune


def trial(config: dict[str, int]) -> None:
    step = 0
    if checkpoint := tune.get_checkpoint():
        with checkpoint.as_directory() as folder:
            step = int(Path(folder, "step").read_text())
    print(f"trial {config['number']} starting at step {step}", flush=True)
    while True:
        time.sleep(2)  # the model's work
        step += 1
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "step").write_text(str(step))
            tune.report({"step": step}, checkpoint=tune.Checkpoint.from_directory(folder))
        print(f"trial {config['number']} finished step {step}", flush=True)


storage, trainable = sys.argv[1], tune.with_resources(trial, {"cpu": 0.5})
if tune.Tuner.can_restore(f"{storage}/sweep"):
    tuner = tune.Tuner.restore(f"{storage}/sweep", trainable)
else:
    config = tune.RunConfig(name="sweep", storage_path=storage)
    tuner = tune.Tuner(trainable, param_space={"number": tune.grid_search([0, 1])}, run_config=config)
tuner.fit()
print("the sweep has finished")
