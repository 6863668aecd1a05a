"""Lightning, which saves every 40 steps, and on SIGTERM.

usage: python lightning_trainer.py FOLDER
"""

import sys
import time
from pathlib import Path
from typing import Any

import lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint


class Line(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.layer = torch.nn.Linear(1, 1)

    def on_train_start(self) -> None:
        print(f"starting at step {self.global_step}", flush=True)

    def training_step(self, x: torch.Tensor) -> torch.Tensor:
        time.sleep(0.5)  # a larger model's work
        return (self.layer(x) - 2 * x).square().mean()

    def on_train_batch_end(self, *_: Any) -> None:
        print(f"finished step {self.global_step}", flush=True)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), lr=0.01)


saver = ModelCheckpoint(sys.argv[1], every_n_train_steps=40, save_last=True, save_on_exception=True)
trainer = lightning.Trainer(max_epochs=1000, callbacks=[saver], enable_progress_bar=False, logger=False)
last = Path(sys.argv[1], "last.ckpt")
loader = torch.utils.data.DataLoader(torch.rand(10_000, 1), num_workers=2, multiprocessing_context="fork")
trainer.fit(Line(), loader, ckpt_path=last if last.exists() else None)
