"""A Ray Train run that saves when it is given notice, and carries on from there.

usage: python ray_train.py STORAGE
"""

import sys
import tempfile
import time
from pathlib import Path

import ray.train
from ray.train.v2.api.data_parallel_trainer import DataParallelTrainer


def loop() -> None:
    step, saved = 0, False
    if checkpoint := ray.train.get_checkpoint():
        with checkpoint.as_directory() as folder:
            step = int(Path(folder, "step").read_text())
    print(f"starting at step {step}", flush=True)
    while True:
        time.sleep(0.2)
        step += 1
        if ray.train.get_preemption_info() and not saved:
            with tempfile.TemporaryDirectory() as folder:
                Path(folder, "step").write_text(str(step))
                ray.train.report({"step": step}, ray.train.Checkpoint.from_directory(folder))
            saved = True


run_config = ray.train.RunConfig(name="example", storage_path=sys.argv[1])
DataParallelTrainer(loop, run_config=run_config).fit()
