"""transformers' Trainer on `pretraining.py`'s blocks. At the rate 0 it only measures speed."""

import json
import sys
import time
from pathlib import Path

import numpy as np
import stock_only  # noqa: F401
import torch
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    Trainer,
    TrainerCallback,
    TrainingArguments,
)

from tunesmith.backends import memory


class Stopwatch(TrainerCallback):
    def __init__(self):
        self.times = []

    def on_step_end(self, *args, **kwargs):
        self.times.append(time.monotonic())


def blocks(path: Path) -> list[dict]:
    return [{"input_ids": ids, "labels": ids} for ids in torch.from_numpy(np.load(path))]


def main(work: Path, steps: int, batch: int, rate: float, precision: str) -> None:
    memory.keep_freed_pages(True)  # tunesmith's allocator setting helps it too
    torch.manual_seed(0)
    config = AutoConfig.from_pretrained(work / "run/architecture", use_cache=False)
    config.initializer_range = type(config)().initializer_range  # each side draws its own way
    usual = {"weight_decay": 0.1, "adam_beta2": 0.95, "lr_scheduler_type": "cosine"}
    stopwatch = Stopwatch()
    trainer = Trainer(
        AutoModelForCausalLM.from_config(config),
        TrainingArguments(
            work / "trainer",
            max_steps=steps,
            per_device_train_batch_size=batch,
            learning_rate=rate or 1e-4,
            warmup_steps=steps // 20,
            use_cpu=True,
            bf16=precision == "bf16",
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
            **usual,
        ),
        train_dataset=blocks(work / "train.npy"),
        callbacks=[stopwatch],
    )
    trainer.train()
    loss = trainer.evaluate(blocks(work / "valid.npy"))["eval_loss"] if rate else None
    print(json.dumps({"times": stopwatch.times, "loss": loss}))


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3]), float(sys.argv[4]), sys.argv[5])
