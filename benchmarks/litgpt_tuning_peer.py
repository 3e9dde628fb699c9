"""LitGPT's `finetune` on `speed.py`'s tokens, one example to a pass. It only measures speed."""

import ctypes
import json
import resource
import shutil
import sys
import time
from pathlib import Path

import stock_only  # noqa: F401
import torch
from huggingface_hub import snapshot_download
from litgpt.args import EvalArgs, TrainArgs
from litgpt.data import DataModule
from litgpt.finetune import full, lora
from litgpt.scripts.convert_hf_checkpoint import convert_hf_checkpoint
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils.data import DataLoader

M_TRIM_THRESHOLD, M_MMAP_MAX = -1, -4
LAYERS = ("query", "key", "value", "projection", "mlp")


class Rows(DataModule):
    began = None

    def __init__(self, examples: list[list[list[int]]]):
        super().__init__()
        self.rows = []
        for ids, trained in (map(torch.tensor, example) for example in examples):
            counts = dict.fromkeys(("raw", "raw_plus_prompt_template"), len(ids))
            labels = ids.masked_fill(trained == 0, -100)
            self.rows.append({"input_ids": ids, "labels": labels, "token_counts": counts})

    def train_dataloader(self):
        def timed(rows):
            self.began = self.began or time.monotonic()
            return torch.utils.data.default_collate(rows)

        return DataLoader(self.rows, collate_fn=timed)

    def val_dataloader(self):
        return DataLoader(self.rows[:1])


def main(model: str, tokens: Path, settings: dict, output: Path) -> None:
    for setting, value in ((M_TRIM_THRESHOLD, -1), (M_MMAP_MAX, 0)):
        ctypes.CDLL(None).mallopt(setting, value)  # tunesmith's allocator setting helps it too
    checkpoint = output / model
    if not checkpoint.exists():
        files = snapshot_download(model, allow_patterns=["*.json", "model.safetensors"])
        convert_hf_checkpoint(Path(shutil.copytree(files, checkpoint)))
    data, batch = Rows(json.loads(tokens.read_text())), settings["batch_size"]
    ends = []

    def after_step(*_) -> None:
        ends.append(time.monotonic())
        if len(ends) == len(data.rows) // batch:
            peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
            seconds = {"train_seconds": ends[-1] - data.began, "later_seconds": ends[-1] - ends[0]}
            print(json.dumps(seconds | {"peak_memory_bytes": peak}))
            sys.exit()

    register_optimizer_step_post_hook(after_step)
    train = TrainArgs(global_batch_size=batch, micro_batch_size=1, lr_warmup_steps=1, epochs=2)
    precision = {"fp32": "32-true", "bf16": "bf16-true"}[settings["precision"]]
    usual = {"out_dir": output, "precision": precision, "data": data, "train": train}
    usual["eval"] = EvalArgs(interval=10**9, max_new_tokens=1)
    if settings["method"] == "full":
        full.setup(checkpoint, **usual)
    else:
        branch = {"lora_r": settings["rank"], "lora_alpha": settings["alpha"], "lora_dropout": 0}
        lora.setup(checkpoint, **usual, **branch, **{f"lora_{name}": True for name in LAYERS})


if __name__ == "__main__":
    main(
        sys.argv[1], Path(sys.argv[2]), json.loads(Path(sys.argv[3]).read_text()), Path(sys.argv[5])
    )
