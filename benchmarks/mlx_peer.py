"""mlx-lm's own LoRA trainer at its fastest micro-batch size, and its decoding, for gpu.py."""

import argparse
import json
import math
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import redirect_stdout
from pathlib import Path
from types import SimpleNamespace

import mlx.core as mx
import numpy as np
from mlx.optimizers import AdamW
from mlx_lm.generate import BatchGenerator, generate_step
from mlx_lm.tuner.trainer import TrainingArgs, train
from mlx_lm.tuner.utils import linear_to_lora_layers
from mlx_lm.utils import load_model, maybe_set_recommended_wired_limit

LORA = {"rank": 16, "scale": 2.0, "dropout": 0.0}
PASSES = 4  # any of the first three may be compiled
PROMPT, NEW = 256, 32  # tokens, as in gpu_decoding.py


def training_speed(model, ids: np.ndarray, micro_batch: int, checkpointing: bool) -> float:
    """Tokens a second in the fastest pass, by mlx-lm's own clock. The pass may lack an update."""
    reports = []
    with tempfile.TemporaryDirectory() as folder, redirect_stdout(sys.stderr):
        arguments = TrainingArgs(
            batch_size=micro_batch,
            grad_accumulation_steps=len(ids) // micro_batch,
            iters=PASSES,
            steps_per_report=1,
            max_seq_length=ids.shape[1],
            grad_checkpoint=checkpointing,
            clear_cache_threshold=sys.maxsize,  # by default each pass allocates its buffers anew
            adapter_file=f"{folder}/adapter.safetensors",
        )
        rows = [(row.tolist(), 0) for row in ids]
        callback = SimpleNamespace(on_train_loss_report=reports.append)
        train(model, AdamW(1e-4), rows, args=arguments, training_callback=callback)
    return max(report["tokens_per_second"] for report in reports)


def training_speeds(model, ids: np.ndarray) -> dict[str, float]:
    """By setting. A Mac swaps instead of failing, so a size that would not fit is not tried."""
    model.freeze()
    linear_to_lora_layers(model, len(model.layers), LORA)
    limit = mx.device_info().get("max_recommended_working_set_size", math.inf)
    weights, speeds = mx.get_active_memory(), {}
    for size in (n for n in (1, 2, 4, 8) if n <= len(ids)):
        mx.reset_peak_memory()
        try:
            speeds[f"micro-batch {size}"] = training_speed(model, ids, size, False)
        except RuntimeError as error:  # Metal has run out of memory
            print(error, file=sys.stderr)
            break
        finally:
            mx.clear_cache()
        if 2 * mx.get_peak_memory() - weights > limit:
            break
    if not speeds or mx.get_peak_memory() > limit:
        speeds["micro-batch 1, gradient checkpointing"] = training_speed(model, ids, 1, True)
    return speeds


def decoding_speed(model, rows: int) -> float:
    """Greedy tokens a second, by the median step that has all rows."""
    random = np.random.default_rng(0)
    lengths = random.integers(PROMPT // 2, PROMPT, rows)
    prompts = [random.integers(0, 256, length).tolist() for length in lengths]
    batch = BatchGenerator(model, max_tokens=NEW, completion_batch_size=rows)
    batch.insert(prompts)
    seconds = median_step(batch.next_generated, rows)
    batch.close()
    if rows == 1:  # for which it has a loop of its own
        alone = ([token] for token in generate_step(mx.array(prompts[0]), model, max_tokens=NEW))
        seconds = min(seconds, median_step(lambda: next(alone, []), 1))
    return rows / seconds


def median_step(step: Callable[[], list], rows: int) -> float:
    """In seconds. `step` returns the tokens that it wrote, and none once all replies have ended."""
    seconds, start = [], time.perf_counter()
    while tokens := step():
        before, start = start, time.perf_counter()
        if len(tokens) == rows:
            seconds.append(start - before)
    return statistics.median(seconds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path, help="a transformers folder")
    for name in ("rows", "length"):
        parser.add_argument(name, type=int)
    args = parser.parse_args()
    maybe_set_recommended_wired_limit()
    model, _ = load_model(args.model)
    decoding = {rows: decoding_speed(model, rows) for rows in (1, 32)}
    # A row's last token is only a label.
    ids = np.random.default_rng(0).integers(0, 256, (args.rows, args.length + 1))
    speeds = training_speeds(model, ids)
    best = max(speeds, key=speeds.get)
    print(json.dumps({"tokens_per_second": speeds[best], "setting": best, "decoding": decoding}))


if __name__ == "__main__":
    main()
