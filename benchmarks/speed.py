"""tunesmith against TRL and LitGPT on the same rows: tokens/s, peak memory and held-out loss.

    python benchmarks/speed.py self_instruct_seed_tasks.jsonl --rows 64
    python benchmarks/speed.py drone_training.jsonl --rows 16
    python benchmarks/speed.py tinyshakespeare.txt --rows 4 --set batch_size=1

They take turns, each time in a fresh process. All get the same rows in the same order, the same
settings and the same token count. One judge, stock transformers with PEFT, then scores each result
on the rows that follow the training rows in the file.
"""

import argparse
import json
import math
import statistics
import sys
import tempfile
from itertools import zip_longest
from pathlib import Path

import yaml
from processes import GIB, HERE, run_json
from workloads import read_chats, read_documents, write_jsonl

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SETTINGS = {
    "method": "lora",
    "rank": 16,
    "alpha": 32,
    "batch_size": 8,
    "epochs": 1,
    "learning_rate": 2e-4,
    "schedule": "constant",
    "warmup": 0,
    "max_length": 2048,
    "shuffle": False,
    "precision": "fp32",
    "device": "cpu",
    "eval_fraction": 0,
    "checkpoint_every": 0,
    "samples": 0,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", type=Path, help="chats, or a text to cut into documents")
    parser.add_argument("--rows", type=int, default=64)
    parser.add_argument("--held-out", type=int, default=16)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--set", nargs="+", default=[], help="for both sides, as method=full")
    parser.add_argument("--trl", default="", help="flags for trl_peer.py, as --trl='--batch 8'")
    parser.add_argument("--also", action="append", default=[], help="as --also='--quantize int8'")
    parser.add_argument("--litgpt", help="the Python of an environment that has LitGPT")
    args = parser.parse_args()
    settings = SETTINGS | {k: yaml.safe_load(v) for k, v in (one.split("=") for one in args.set)}
    count = args.rows + args.held_out
    if args.data.suffix == ".txt":
        rows = read_documents(args.data, args.model, settings["max_length"], count)
    else:
        rows = read_chats(args.data)[:count]
    sides = (args.trl, args.also, args.repeats, args.litgpt)
    compare(args.model, rows[: args.rows], rows[args.rows :], settings, *sides)


def compare(
    model: object,
    rows: list,
    held: list,
    settings: dict,
    trl: str,
    also: list[str],
    repeats: int,
    litgpt: str | None = None,
) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        work = Path(scratch)
        train, config = write_jsonl(work / "train.jsonl", rows), work / "settings.json"
        config.write_text(json.dumps(settings))
        ours = ["-m", "tunesmith", "train", model, train, "--config", config, "--json"]
        commands = {
            f"tunesmith {flags}".strip(): [*ours, *flags.split(), "--overwrite"]
            for flags in ["", *also]
        }
        commands["TRL"] = [HERE / "trl_peer.py", model, train, config, *trl.split()]
        judged, pythons, tokens = list(commands), {}, work / "tokens.json"
        if litgpt:
            commands["LitGPT"] = [HERE / "litgpt_tuning_peer.py", model, tokens, config]
            pythons["LitGPT"] = {"python": litgpt}
        results, limits = {name: [] for name in commands}, []
        for _ in range(repeats):
            limits.append(run_json(HERE / "limit.py", model, train, config, tokens))
            for name, command in commands.items():
                run = run_json(*command, "-o", work / name, **pythons.get(name, {}))
                results[name].append(run)
                print(name, f"{run['train_seconds']:.1f} s", file=sys.stderr)
        losses = {"before": math.nan, "after": []}
        if held:
            kind = "adapter" if settings["method"] == "lora" else "model"
            tuned = [work / name / kind for name in judged]
            losses = run_json(HERE / "judge.py", model, write_jsonl(work / "held", held), *tuned)
    report(results, max(limits, key=lambda limit: limit["rate"]), losses)


def report(results: dict[str, list[dict]], limit: dict, losses: dict) -> None:
    tokens = results["tunesmith"][0]["tokens"]
    rates = {name: [tokens / r["train_seconds"] for r in runs] for name, runs in results.items()}
    most = tokens * limit["rate"] / limit["flops"]
    peer = max(statistics.median(rates[name]) for name in rates if "tunesmith" not in name)
    print("| | Tokens/s (range) | Times the faster peer | Of the limit | Memory | Held-out loss |")
    for (name, runs), loss in zip_longest(results.items(), losses["after"], fillvalue=math.nan):
        speed, peak = statistics.median(rates[name]), max(r["peak_memory_bytes"] for r in runs)
        print(
            f"| {name} | {speed:,.0f} ({min(rates[name]):,.0f} to {max(rates[name]):,.0f}) "
            f"| {speed / peer:.2f} | {speed / most:.0%} "
            f"| {peak / GIB:.2f} GiB | {loss:.4f} |"
        )
    print(f"\nThe limit: {most:,.0f} tokens/s, at {limit['rate'] / 1e9:,.0f} GFLOP/s.")
    print(f"Tokens: {tokens:,} (TRL counts {results['TRL'][0]['tokens']:,}).")
    print(f"Held-out loss before training: {losses['before']:.4f}.")


if __name__ == "__main__":
    main()
