"""Transformers' Trainer on a tiny GPT-2, which saves every 40 steps, and on SIGTERM.

usage: python transformers_trainer.py FOLDER
"""

import sys
import time
from typing import Any

import torch
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainerCallback, TrainerState, TrainingArguments
from transformers.trainer_utils import get_last_checkpoint


class Progress(TrainerCallback):
    def on_train_begin(self, _: TrainingArguments, state: TrainerState, *__: Any, **___: Any) -> None:
        print(f"starting at step {state.global_step}", flush=True)

    def on_optimizer_step(self, _: TrainingArguments, state: TrainerState, *__: Any, **___: Any) -> None:
        time.sleep(0.5)  # a larger model's work
        print(f"finished step {state.global_step + 1}", flush=True)


arguments = TrainingArguments(sys.argv[1], save_steps=40, enable_jit_checkpoint=True, disable_tqdm=True)
model = GPT2LMHeadModel(GPT2Config(vocab_size=100, n_embd=16, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0))
texts = [{"input_ids": tokens, "labels": tokens} for tokens in torch.randint(100, (20_000, 8))]
trainer = Trainer(model, arguments, train_dataset=texts, callbacks=[Progress()])
trainer.train(resume_from_checkpoint=get_last_checkpoint(sys.argv[1]))
