"""Pre-training a 10M Llama from scratch, against transformers' Trainer and LitGPT.

`speed` takes turns at a few dozen steps. `loss` trains to the end: tunesmith with its defaults,
and each peer at three rates. All get the same shape, tokenizer, blocks and batch.
"""

import argparse
import json
import statistics
import sys
from pathlib import Path

import numpy as np
import yaml
from processes import HERE, run_json, train

import tunesmith

LENGTH, VOCABULARY = 256, 4096
WARM = 8  # steps that are not timed, so that LitGPT's compiling is not held against it


def set_up(text: Path, work: Path, tokens: int) -> None:
    """The last tenth of the text is held out, and the tokenizer does not see it."""
    whole = text.read_text("utf-8")
    (work / "train.txt").write_text(whole[: len(whole) * 9 // 10], "utf-8")
    (work / "valid.txt").write_text(whole[len(whole) * 9 // 10 :], "utf-8")
    options = {"max_length": LENGTH, "vocab_size": VOCABULARY, "overwrite": True}
    prepared = tunesmith.prepare("llama-10m", work / "train.txt", work / "prepared", **options)
    for name in ("train", "valid"):
        tokenizer = {"tokenizer": str(prepared / "tokenizer"), "max_length": LENGTH}
        found = tunesmith.inspect("llama-10m", work / f"{name}.txt", limit=0, **tokenizer)
        np.save(work / f"{name}.npy", [e.ids for e in found.examples if len(e.ids) == LENGTH])
    plan = tunesmith.plan("llama-10m", prepared, max_tokens=tokens, eval_fraction=0)
    print(f"{plan.parameters:,} parameters, {plan.steps:,} steps", flush=True)


def ours(work: Path, flags: str) -> dict:
    flags = f"--checkpoint-every 0 --eval-every 0 {flags}"
    done = train("llama-10m", work / "prepared", work / "run", flags)
    rows = map(json.loads, (work / "run/metrics.jsonl").read_text().splitlines())
    speeds = [row["tokens_per_second"] for row in rows][WARM:]
    return {"speed": statistics.harmonic_mean(speeds), "loss": done["eval_loss_after"]}


def peer(
    name: str, python: str, work: Path, steps: int, batch: int, rate: float, precision: str
) -> dict:
    done = run_json(HERE / f"{name}_peer.py", work, steps, batch, rate, precision, python=python)
    speed = batch * LENGTH / statistics.mean(np.diff(done["times"])[WARM - 1 :])
    return {"speed": speed, "loss": done["loss"]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("target", choices=["speed", "loss"])
    parser.add_argument("text", type=Path)
    parser.add_argument("--work", type=Path, required=True)
    parser.add_argument("--litgpt", help="the Python of an environment that has LitGPT")
    parser.add_argument("--tokens", type=int, default=10**6)
    parser.add_argument("--rates", type=float, nargs="+", default=[3e-4, 1e-3, 3e-3])
    parser.add_argument("--batch", type=int, default=4, help="for `speed`")
    parser.add_argument("--precision", choices=["fp32", "bf16"], default="fp32", help="the peers'")
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()
    work = args.work.absolute()
    work.mkdir(parents=True, exist_ok=True)
    set_up(args.text, work, args.tokens)
    peers = {"trainer": sys.executable} | ({"litgpt": args.litgpt} if args.litgpt else {})

    if args.target == "speed":
        speeds, steps = {name: [] for name in ["tunesmith", *peers]}, WARM + 24
        for _ in range(args.repeats):
            flags = f"--max-steps {steps} --batch-size {args.batch} --eval-fraction 0"
            speeds["tunesmith"].append(ours(work, flags)["speed"])
            for name, python in peers.items():
                speeds[name].append(
                    peer(name, python, work, steps, args.batch, 0, args.precision)["speed"]
                )
        for name, found in speeds.items():
            print(
                f"{name}: {statistics.median(found):,.0f} ({min(found):,.0f} to {max(found):,.0f})"
            )
        first, *others = map(statistics.median, speeds.values())
        print(f"Tokens/s against the fastest peer: {first / max(others):.2f}")
        return

    print(
        "tunesmith:",
        ours(work, f"--max-tokens {args.tokens} --eval-data {work}/valid.txt"),
        flush=True,
    )
    batch = yaml.safe_load((work / "run/config.yaml").read_text())["batch_size"]
    steps = json.loads((work / "run/summary.json").read_text())["steps"]
    for rate in args.rates:
        for name, python in peers.items():
            print(
                f"{name} at {rate:g}:",
                peer(name, python, work, steps, batch, rate, args.precision),
                flush=True,
            )


if __name__ == "__main__":
    main()
