"""transformers with PEFT in a plain loop, at the fastest micro-batch size that fits, for gpu.py."""

import argparse
import json
import time
from contextlib import suppress

import stock_only  # noqa: F401
import torch
from peft import LoraConfig, get_peft_model
from peft.helpers import disable_input_dtype_casting
from transformers import AutoModelForCausalLM

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}


def tokens_per_second(model, optimizer, ids: torch.Tensor, micro_batch: int, dtype) -> float:
    """The faster of two steps, after one micro-batch to warm up."""
    seconds, trainable = [], optimizer.param_groups[0]["params"]
    for rows in (ids[:micro_batch], ids, ids):
        start = time.perf_counter()
        for part in rows.split(micro_batch):
            with torch.autocast(ids.device.type, dtype, enabled=dtype != torch.float32):
                loss = model(input_ids=part, labels=part, use_cache=False).loss
            loss.backward()
        torch.nn.utils.clip_grad_norm_(trainable, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        trainable[-1].sum().item()  # waits for the device
        seconds.append(time.perf_counter() - start)
    return ids.numel() / min(seconds[1:])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("model", "device", "precision"):
        parser.add_argument(name)
    for name in ("rows", "length"):
        parser.add_argument(name, type=int)
    args = parser.parse_args()
    dtype = DTYPES[args.precision]
    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=dtype, device_map=args.device)
    model = get_peft_model(model, LoraConfig(r=16, lora_alpha=32, target_modules="all-linear"))
    trainable = [weight for weight in model.train().parameters() if weight.requires_grad]
    optimizer = torch.optim.AdamW(trainable, 1e-4, fused=True)
    ids = torch.randint(256, (args.rows, args.length), device=args.device)

    speeds = {}
    for checkpointing in ("", ", gradient checkpointing"):
        if speeds:  # checkpointing only costs time, so it is for when nothing else fits
            break
        if checkpointing:
            model.gradient_checkpointing_enable({"use_reentrant": False})
        # Under autocast, PEFT's own cast of each input to fp32 is wasted work.
        with suppress(torch.OutOfMemoryError), disable_input_dtype_casting(model):
            for size in (n for n in (1, 2, 4, 8) if n <= args.rows):
                speed = tokens_per_second(model, optimizer, ids, size, dtype)
                speeds[f"micro-batch {size}{checkpointing}"] = speed
        optimizer.zero_grad()
    best = max(speeds, key=speeds.get)
    print(json.dumps({"tokens_per_second": speeds[best], "setting": best}))


if __name__ == "__main__":
    main()
