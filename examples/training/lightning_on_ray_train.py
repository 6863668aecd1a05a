"""Lightning under Ray Train, with a callback that saves when the run is given notice.

usage: python lightning_on_ray_train.py STORAGE
"""

import sys
import tempfile
import time
from typing import Any

import lightning
import ray.train
import torch
from ray.train.lightning import RayDDPStrategy, RayLightningEnvironment, prepare_trainer
from ray.train.torch import TorchTrainer


class SaveOnNotice(lightning.Callback):
    saved = False

    def on_train_batch_end(self, trainer: lightning.Trainer, *_: Any) -> None:
        if not self.saved and ray.train.get_preemption_info():
            self.saved = True
            with tempfile.TemporaryDirectory() as folder:
                trainer.save_checkpoint(f"{folder}/last.ckpt")
                ray.train.report({"step": trainer.global_step}, ray.train.Checkpoint.from_directory(folder))


class Line(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.layer = torch.nn.Linear(1, 1)

    def on_train_start(self) -> None:
        print(f"starting at step {self.global_step}", flush=True)

    def training_step(self, x: torch.Tensor) -> torch.Tensor:
        time.sleep(0.2)
        return (self.layer(x) - 2 * x).square().mean()

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), lr=0.01)


def loop() -> None:
    trainer = lightning.Trainer(
        max_epochs=1000,
        strategy=RayDDPStrategy(),
        plugins=[RayLightningEnvironment()],
        callbacks=[SaveOnNotice()],
        enable_checkpointing=False,
        enable_progress_bar=False,
        logger=False,
    )
    checkpoint = ray.train.get_checkpoint()
    path = f"{checkpoint.to_directory()}/last.ckpt" if checkpoint else None
    prepare_trainer(trainer).fit(Line(), torch.utils.data.DataLoader(torch.rand(1000, 1)), ckpt_path=path)


TorchTrainer(loop, run_config=ray.train.RunConfig(name="lightning", storage_path=sys.argv[1])).fit()
