"""tunesmith against TRL and LitGPT on the same rows: tokens/s, peak memory and held-out loss.

They take turns, each time in a fresh process, and the slower peer drops out after the first round.
All get the same rows in the same order, the same settings and the same token count. tunesmith takes
its default precision; that of the settings is the peers'. One judge, stock
transformers with PEFT, then scores each result on the rows that follow the training rows.
"""

import argparse
import json
import math
import statistics
import sys
import tempfile
from dataclasses import dataclass
from itertools import cycle, islice
from pathlib import Path

import yaml
from processes import GIB, HERE, run_json
from random_models import SHAPES, random_model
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
    "preserve": 0,
}


@dataclass(frozen=True)
class Sides:
    """Who takes part, and how often."""

    ours: tuple[str, ...] = ("",)  # tunesmith's flags, for each of its sides
    once: tuple[str, ...] = ()  # more of those, that are run only for their held-out loss
    trl: str = ""
    litgpt: str | None = None
    repeats: int = 3
    peer_steps: int | None = None


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", type=Path, help="chats, or a text to cut into documents")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--held-out", type=int, default=15)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--model", default=MODEL, help="or a shape in random_models.py")
    parser.add_argument("--set", nargs="+", default=[], help="for all sides, as method=full")
    parser.add_argument("--trl", default="", help="flags for trl_peer.py, as --trl='--batch 8'")
    parser.add_argument("--also", action="append", default=[], help="as --also='--precision fp32'")
    parser.add_argument("--once", action="append", default=[], help="the same, in one round only")
    parser.add_argument("--litgpt", help="the Python of an environment that has LitGPT")
    parser.add_argument(
        "--peer-steps",
        type=int,
        help="where all steps are alike: stop the peers after so many, and do not time their first",
    )
    args = parser.parse_args()
    settings = SETTINGS | {k: yaml.safe_load(v) for k, v in (one.split("=") for one in args.set)}
    count = args.steps * settings["batch_size"]
    if args.data.suffix == ".txt":
        rows = read_documents(args.data, args.model, settings["max_length"], count + args.held_out)
    else:
        rows = read_chats(args.data)[: count + args.held_out]
    split = len(rows) - args.held_out
    trained = list(islice(cycle(rows[:split]), count))  # a short file is gone through again
    ours = ("--precision auto", *args.also)
    sides = Sides(ours, tuple(args.once), args.trl, args.litgpt, args.repeats, args.peer_steps)
    with tempfile.TemporaryDirectory() as scratch:
        model = (
            random_model(args.model, Path(scratch), MODEL) if args.model in SHAPES else args.model
        )
        compare(model, trained, rows[split:], settings, sides)


def compare(model: object, rows: list, held: list, settings: dict, sides: Sides) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        work = Path(scratch)
        train, config = write_jsonl(work / "train.jsonl", rows), work / "settings.json"
        config.write_text(json.dumps(settings))
        limits = [run_json(HERE / "limit.py", model, train, config, work / "tokens.json")]
        examples = json.loads((work / "tokens.json").read_text())
        kept = sides.peer_steps and sides.peer_steps * settings["batch_size"]
        (work / "peer.json").write_text(json.dumps(examples[:kept]))
        peer_rows = write_jsonl(work / "peer.jsonl", rows[:kept])

        ours = [sys.executable, "-m", "tunesmith", "train", model, train, "--config", config]
        commands = {
            _name(flags): [*ours, *flags.split(), "--json", "--overwrite"]
            for flags in (*sides.ours, *sides.once)
        }
        trl = [HERE / "trl_peer.py", model, peer_rows, config, *sides.trl.split()]
        commands["TRL"] = [sys.executable, *trl]
        if sides.litgpt:
            litgpt = [HERE / "litgpt_tuning_peer.py", model, work / "peer.json", config]
            commands["LitGPT"] = [sides.litgpt, *litgpt]
        peers, results = {"TRL", "LitGPT"} & commands.keys(), {name: [] for name in commands}
        for _ in range(sides.repeats):
            for name, (python, *command) in commands.items():
                run = run_json(*command, "-o", work / name, python=python)
                timed, seconds = examples, run["train_seconds"]
                if kept and name in peers:
                    timed, seconds = examples[settings["batch_size"] : kept], run["later_seconds"]
                results[name].append(run | {"speed": sum(len(ids) for ids, _ in timed) / seconds})
                print(name, f"{results[name][-1]['speed']:,.0f} tokens/s", file=sys.stderr)
            limits.append(run_json(HERE / "limit.py", model, train, config, work / "tokens.json"))
            slower = sorted(peers & commands.keys(), key=lambda name: _speed(results[name]))[:-1]
            for name in [*slower, *map(_name, sides.once)]:
                commands.pop(name, None)

        losses = {}
        if held:
            judged = [n for n in results if n not in peers or (n == "TRL" and not kept)]
            kind = "adapter" if settings["method"] == "lora" else "model"
            tuned = [work / name / kind for name in judged]
            found = run_json(HERE / "judge.py", model, write_jsonl(work / "held", held), *tuned)
            losses = dict(zip(judged, found["after"], strict=True)) | {"before": found["before"]}
        for name in results.keys() - peers:
            chosen = yaml.safe_load((work / name / "config.yaml").read_text())
            print(f"{name} ran in {chosen['precision']}, on the {chosen['matmul']} matmul.")
    tokens = sum(len(ids) for ids, _ in examples)
    report(results, peers, tokens, max(limits, key=lambda limit: limit["rate"]), losses)


def report(results: dict, peers: set, tokens: int, limit: dict, losses: dict) -> None:
    most = tokens * limit["rate"] / limit["flops"]
    peer = max(_speed(results[name]) for name in peers)
    print("| | Tokens/s (range) | Times the faster peer | Of the limit | Memory | Held-out loss |")
    for name, runs in results.items():
        speed, speeds = _speed(runs), [run["speed"] for run in runs]
        spread = f" ({min(speeds):,.0f} to {max(speeds):,.0f})" if len(runs) > 1 else ""
        peak = max(run["peak_memory_bytes"] for run in runs) / GIB
        loss = f"{losses[name]:.4f}" if name in losses else ""
        print(
            f"| {name} | {speed:,.0f}{spread} | {speed / peer:.2f} | {speed / most:.0%} "
            f"| {peak:.2f} GiB | {loss} |"
        )
    print(f"\nThe limit: {most:,.0f} tokens/s, at {limit['rate'] / 1e9:,.0f} GFLOP/s.")
    print(f"Tokens: {tokens:,}. Held-out loss before: {losses.get('before', math.nan):.4f}.")


def _name(flags: str) -> str:
    return f"tunesmith {flags}".removesuffix("--precision auto").strip()


def _speed(runs: list[dict]) -> float:
    return statistics.median(run["speed"] for run in runs)


if __name__ == "__main__":
    main()
