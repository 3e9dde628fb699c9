"""transformers with PEFT in a plain loop, at the fastest micro-batch size that fits, for gpu.py."""

import argparse
import json
import time
from contextlib import suppress

import stock_only  # noqa: F401
import torch
from peft import LoraConfig, get_peft_model
from peft.helpers import disable_input_dtype_casting
from torch import nn
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

RANK = 16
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


def lora_config(model) -> LoraConfig:
    """What tunesmith adapts by default. A token's experts share the rank between them."""
    head = model.get_output_embeddings()
    linear = [n for n, m in model.named_modules() if isinstance(m, nn.Linear) and m is not head]
    stacks = [name for name, x in model.named_parameters() if ".experts." in name and x.ndim == 3]
    rank = max(1, RANK // getattr(model.config, "num_experts_per_tok", 1))
    return LoraConfig(
        r=RANK,
        lora_alpha=2 * RANK,
        target_modules=linear,
        target_parameters=stacks or None,
        rank_pattern=dict.fromkeys(stacks, rank),
        alpha_pattern=dict.fromkeys(stacks, 2 * rank),
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("model", "device", "precision"):
        parser.add_argument(name)
    for name in ("rows", "length"):
        parser.add_argument(name, type=int)
    parser.add_argument("--nf4", action="store_true")
    args = parser.parse_args()
    dtype = DTYPES[args.precision]
    loading = {"dtype": dtype, "device_map": args.device}
    if args.nf4:
        loading["quantization_config"] = BitsAndBytesConfig(
            load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=dtype
        )
    model = AutoModelForCausalLM.from_pretrained(args.model, **loading)
    model = get_peft_model(model, lora_config(model))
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
