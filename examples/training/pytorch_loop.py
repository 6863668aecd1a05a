"""A PyTorch loop with a DataLoader, alone or under torchrun. It saves every 40 steps, and on SIGTERM.

usage: python pytorch_loop.py FOLDER [--no-handler]
"""

import os
import signal
import sys
import threading
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader

checkpoint = Path(sys.argv[1], "last.pt")
model, step = torch.nn.Linear(100, 1), 0
if checkpoint.exists():
    state = torch.load(checkpoint)
    model.load_state_dict(state["model"])
    step = state["step"]
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
if distributed := "RANK" in os.environ:
    dist.init_process_group("gloo")
first_rank = not distributed or dist.get_rank() == 0


def save() -> None:
    draft = checkpoint.with_suffix(".pt.tmp")
    torch.save({"model": model.state_dict(), "step": step}, draft)
    draft.replace(checkpoint)  # a save that is cut short leaves the last one whole
    print(f"saved step {step}", flush=True)


stopping = threading.Event()
if "--no-handler" not in sys.argv:
    signal.signal(signal.SIGTERM, lambda *_: stopping.set())


def every_rank_stops() -> bool:
    flag = torch.tensor(int(stopping.is_set()))
    if distributed:
        dist.all_reduce(flag)
    return bool(flag)


# In a pod, torchrun signals each rank's whole process group. The loader's workers leave it.
loader = DataLoader(
    torch.randn(100_000, 100),
    batch_size=8,
    num_workers=2,
    multiprocessing_context="fork",
    worker_init_fn=lambda _: os.setpgid(0, 0),
)
if first_rank:
    print(f"starting at step {step}", flush=True)
for batch in loader:
    optimizer.zero_grad()
    model(batch).square().mean().backward()
    optimizer.step()
    time.sleep(0.5)  # a larger model's work
    step, stop = step + 1, every_rank_stops()
    if first_rank:
        print(f"finished step {step}", flush=True)
    if first_rank and (stop or step % 40 == 0):
        save()
    if stop:
        break
if distributed:
    dist.barrier()
    dist.destroy_process_group()
