"""LitGPT's `pretrain` on `pretraining.py`'s blocks. At the rate 0 it only measures speed."""

import ctypes
import json
import sys
import time
from pathlib import Path

import numpy as np
import torch
from litgpt import GPT, Config, pretrain
from litgpt.args import EvalArgs, TrainArgs
from litgpt.data import DataModule
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils.data import DataLoader

M_TRIM_THRESHOLD, M_MMAP_MAX = -1, -4


class Blocks(DataModule):
    def __init__(self, work: Path, batch: int):
        super().__init__()
        self.train, self.valid = (
            torch.from_numpy(np.load(work / f"{n}.npy")) for n in ("train", "valid")
        )
        self.batch = batch

    def train_dataloader(self):
        return DataLoader(self.train, self.batch, shuffle=True, drop_last=True)

    def val_dataloader(self):
        return DataLoader(self.valid[: self.batch], self.batch)


def main(work: Path, steps: int, batch: int, rate: float, precision: str) -> None:
    for setting, value in ((M_TRIM_THRESHOLD, 2**31 - 1), (M_MMAP_MAX, 0)):
        ctypes.CDLL(None).mallopt(setting, value)  # tunesmith's allocator setting helps it too
    shape, data = (
        json.loads((work / "run/architecture/config.json").read_text()),
        Blocks(work, batch),
    )
    length = data.train.shape[1] - 1  # it is given no block's last token, which has no label
    config = Config(
        block_size=length,
        padded_vocab_size=shape["vocab_size"],
        n_layer=shape["num_hidden_layers"],
        n_embd=shape["hidden_size"],
        n_head=shape["num_attention_heads"],
        intermediate_size=shape["intermediate_size"],
        rotary_percentage=1.0,
        parallel_residual=False,
        bias=False,
        norm_class_name="RMSNorm",
        mlp_class_name="LLaMAMLP",
    )
    times, trained = [], {}
    pretrain.save_checkpoint = lambda _, state, *__: trained.update(state)  # its file is a pickle
    register_optimizer_step_post_hook(lambda *_: times.append(time.monotonic()))
    options = {"lr": rate or 1e-4, "betas": (0.9, 0.95), "weight_decay": 0.1}
    pretrain.setup(
        "pythia-14m",  # only a name; the config decides
        config,
        work / "litgpt",
        {"fp32": "32-true", "bf16": "bf16-mixed"}[precision],
        data=data,
        train=TrainArgs(
            save_interval=None,
            log_interval=100,
            global_batch_size=batch,
            micro_batch_size=batch,
            max_tokens=steps * batch * length,
            max_norm=1.0,
            min_lr=0.0,
            lr_warmup_steps=steps // 20,
            tie_embeddings=True,
        ),
        eval=EvalArgs(interval=10**9, max_iters=1, final_validation=False),
        optimizer={"class_path": "torch.optim.AdamW", "init_args": options},
        devices=1,
        logger_name="csv",
    )
    loss = held_out_loss(trained["model"].state_dict(), config, data) if rate else None
    print(json.dumps({"times": times, "loss": loss}))


@torch.no_grad()
def held_out_loss(weights: dict, config: Config, data: Blocks) -> float:
    model = GPT(config).eval()
    model.load_state_dict(weights)
    losses = [
        torch.nn.functional.cross_entropy(model(ids[None, :-1])[0], ids[1:]) for ids in data.valid
    ]
    return torch.stack(losses).mean().item()


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3]), float(sys.argv[4]), sys.argv[5])
