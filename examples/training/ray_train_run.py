"""Ray Train, V1 or V2, which saves every 40 steps. With --on-notice, it also saves on a preemption notice.

usage: python ray_train_run.py STORAGE [--on-notice]
"""

import os
import sys
import tempfile
import time
from pathlib import Path

import ray.train

V2 = os.environ.get("RAY_TRAIN_V2_ENABLED", "1") == "1"
if V2:
    from ray.train.v2.api.data_parallel_trainer import DataParallelTrainer
else:
    from ray.train.data_parallel_trainer import DataParallelTrainer

storage, on_notice = sys.argv[1], "--on-notice" in sys.argv


def loop() -> None:
    step, noticed = 0, False
    if checkpoint := ray.train.get_checkpoint():
        with checkpoint.as_directory() as folder:
            step = int(Path(folder, "step").read_text())
    print(f"starting at step {step}", flush=True)
    while True:
        time.sleep(0.5)  # the model's work
        step += 1
        print(f"finished step {step}", flush=True)
        save_now = on_notice and ray.train.get_preemption_info() and not noticed
        if save_now or step % 40 == 0:
            with tempfile.TemporaryDirectory() as folder:
                Path(folder, "step").write_text(str(step))
                ray.train.report({"step": step}, checkpoint=ray.train.Checkpoint.from_directory(folder))
        noticed = noticed or save_now


# V2 carries on from a run of the same name by itself. V1 must be told to.
if not V2 and DataParallelTrainer.can_restore(f"{storage}/example"):
    trainer = DataParallelTrainer.restore(f"{storage}/example", train_loop_per_worker=loop)
else:
    trainer = DataParallelTrainer(loop, run_config=ray.train.RunConfig(name="example", storage_path=storage))
trainer.fit()
