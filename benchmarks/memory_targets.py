"""The memory targets. Memory is the peak resident size of the whole process.

python benchmarks/memory_targets.py 7b        tinyshakespeare.txt --work DIR
python benchmarks/memory_targets.py streaming tinyshakespeare.txt --work DIR
python benchmarks/memory_targets.py long      tinyshakespeare.txt --work DIR
python benchmarks/memory_targets.py qlora     gsm8k_train.jsonl   --work DIR
python benchmarks/memory_targets.py context                       --work DIR    plans only
"""

import argparse
import json
import os
import statistics
import threading
from bisect import bisect_left
from functools import partial
from pathlib import Path

from processes import GIB, HERE, run_json, train
from random_models import random_model
from speed import SETTINGS
from transformers import GptOssConfig, PreTrainedTokenizerFast
from workloads import read_chats, write_jsonl

import tunesmith

SMOL_360M = "HuggingFaceTB/SmolLM2-360M-Instruct"
BARE = "--batch-size 1 --eval-fraction 0 --no-shuffle"


def excerpt(args: argparse.Namespace) -> Path:
    (args.work / "text.txt").write_text(args.data.read_text()[:40_000])
    return args.work / "text.txt"


def seven_b(args: argparse.Namespace) -> None:
    flags = f"{BARE} --max-length 512 --max-steps 2 --memory 3GiB --precision {args.precision}"
    run = train(random_model("llama-2-7b", args.work), excerpt(args), args.work / "run", flags)
    print(
        f"LoRA: {run['peak_memory_bytes'] / GIB:.2f} GiB (planned "
        f"{run['planned_memory_bytes'] / GIB:.2f}), {run['train_seconds'] / 2:.0f} s a step"
    )


def streaming(args: argparse.Namespace) -> None:
    model, data = random_model("tinyllama-1b", args.work), excerpt(args)
    same = f"{BARE} --max-length 128 --max-steps 5 --checkpoint-every 0 --recompute-layers 22"
    same += f" --precision {args.precision} --narrow-weights"
    seconds = {"resident": [], "streamed": [], "streamed, cold": []}
    for _ in range(args.repeats):
        for name, times in seconds.items():
            stop = threading.Event()
            if "cold" in name:
                threading.Thread(target=keep_cold, args=(model, args.work / "run", stop)).start()
            try:
                layers = 0 if name == "resident" else 22
                run = train(model, data, args.work / "run", f"{same} --stream-layers {layers}")
            finally:
                stop.set()
            times.append(run["train_seconds"] / run["steps"])
    for name, times in seconds.items():
        ratio = statistics.median(times) / statistics.median(seconds["resident"])
        print(f"{name}: {', '.join(f'{t:.2f}' for t in times)} s a step, {ratio:.2f} times")


def keep_cold(model: Path, run: Path, stop: threading.Event) -> None:
    """Drop the model from the file cache at the start and after every step."""
    metrics, seen = run / "metrics.jsonl", None
    while not stop.wait(0.02):
        if (size := os.path.exists(metrics) and os.path.getsize(metrics)) != seen:  # noqa: PTH110, PTH202
            seen = size
            for path in model.glob("*.safetensors"):
                with path.open("rb") as file:
                    os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def long(args: argparse.Namespace) -> None:
    tokenizer = PreTrainedTokenizerFast.from_pretrained(SMOL_360M)
    text = tokenizer.decode(tokenizer.encode(excerpt(args).read_text())[:8191])
    data = write_jsonl(args.work / "long.jsonl", [{"text": text}])
    config = args.work / "settings.json"
    changes = {"batch_size": 1, "max_length": 8192, "precision": args.precision}
    config.write_text(json.dumps(SETTINGS | changes))
    ours = train(SMOL_360M, data, args.work / "run", f"--config {config} --memory {args.memory}")
    print("tunesmith", ours, flush=True)
    least = ["--checkpointing", "--return-pages"]
    theirs = run_json(
        HERE / "trl_peer.py", SMOL_360M, data, config, *least, "-o", args.work / "trl"
    )
    print("TRL", theirs)
    peaks = [run["peak_memory_bytes"] / GIB for run in (ours, theirs)]
    print(f"tunesmith {peaks[0]:.2f} GiB, TRL {peaks[1]:.2f} GiB: {peaks[0] / peaks[1]:.2f}")


def qlora(args: argparse.Namespace) -> None:
    chats, run, merged = read_chats(args.data), args.work / "run", args.work / "merged"
    data = write_jsonl(args.work / "train.jsonl", chats[:64])
    held_out = write_jsonl(args.work / "held.jsonl", chats[64:88])
    flags = f"--quantize nf4 --epochs 1 --eval-every 0 --precision {args.precision}"
    done = train(SMOL_360M, data, run, f"{flags} --eval-data {held_out}")
    run_json("-m", "tunesmith", "export", run, "-o", merged, "--overwrite", "--json")
    loss = run_json(HERE / "judge.py", merged, held_out)["before"]
    print(
        f"Held-out loss: {done['eval_loss_before']:.4f} before, {done['eval_loss_after']:.4f} with "
        f"the adapter, {loss:.4f} merged ({loss / done['eval_loss_after'] - 1:+.2%})"
    )


def context(args: argparse.Namespace) -> None:
    """The longest sequence that is planned for gpt-oss-20b, with its context limit lifted."""
    mxfp4 = {"quant_method": "mxfp4", "modules_to_not_convert": ["self_attn", "router", "lm_head"]}
    sizes = {"num_hidden_layers": 24, "num_local_experts": 32, "max_position_embeddings": 2**21}
    GptOssConfig(dtype="bfloat16", quantization_config=mxfp4, **sizes).save_pretrained(args.work)
    plan = partial(tunesmith.plan, args.work, hardware="h100-80gb", batch_size=1)
    plans = [plan(max_length=750_000)]
    for tile in (0, None):
        lengths = range(5000, 2**21, 5000)
        fitting = bisect_left(
            lengths, True, key=lambda n, tile=tile: not plan(max_length=n, tile_tokens=tile).fits
        )
        plans.append(plan(max_length=lengths[fitting - 1], tile_tokens=tile))
    for one in plans:
        print(
            f"{one.longest:,} tokens in {one.peak_memory_bytes / GIB:.1f} GiB, with "
            f"{one.host_memory['training'].total / GIB:.0f} on the host: {one.describe_levers()}"
        )


def main() -> None:
    targets = {"7b": seven_b, "streaming": streaming, "long": long, "qlora": qlora}
    targets["context"] = context
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("target", choices=targets)
    parser.add_argument("data", type=Path, nargs="?")
    parser.add_argument("--work", type=Path, required=True, help="keeps the random models")
    parser.add_argument("--precision", default="fp32", choices=["fp32", "bf16"])
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--memory", default="1.25GiB", help="tunesmith's budget in `long`")
    args = parser.parse_args()
    args.work.mkdir(parents=True, exist_ok=True)
    targets[args.target](args)


if __name__ == "__main__":
    main()
