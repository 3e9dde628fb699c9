"""DPO and GRPO against TRL, on GSM8K's problems: seconds of training, and peak memory.

python benchmarks/objective_speed.py DATA dpo|grpo --trl='--batch 2' --trl='--batch 8'

The sides take turns, each time in a fresh process. Of TRL's settings, only the fastest goes on
after the first round. Both sides' times include reference scores and sampling.
"""

import argparse
import json
import statistics
import sys
import tempfile
from pathlib import Path

from processes import GIB, HERE, run_json
from tasks import Rows, lines
from workloads import write_jsonl

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
USUAL = {
    "epochs": 1,
    "learning_rate": 1e-5,
    "eval_fraction": 0,
    "samples": 0,
    "checkpoint_every": 0,
}
SETTINGS = {
    "dpo": USUAL | {"batch_size": 8},
    "grpo": USUAL
    | {"batch_size": 4, "generations": 8, "max_new_tokens": 32, "reward": f"{__file__}:variety"},
}


def variety(completion_ids: list[list[int]], **_: object) -> list[float]:
    """A reward that differs in every group, so that neither side can leave a reply out."""
    return [len(set(ids)) + sum(ids) % 100 / 100 for ids in completion_ids]


def rows_for(objective: str, data: Path, count: int) -> Rows:
    """Each problem, and for a pair its solution and the next problem's."""
    problems, rows = lines(data / "gsm8k_train.jsonl")[: count + 1], []
    for own, other in zip(problems, problems[1:], strict=False):  # noqa: RUF007
        rows.append({"prompt": [{"role": "user", "content": own["question"]}]})
        for name, one in (("chosen", own), ("rejected", other)) if objective == "dpo" else ():
            rows[-1][name] = [{"role": "assistant", "content": one["answer"]}]
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="The folder of public datasets.")
    parser.add_argument("objective", choices=SETTINGS)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--steps", type=int, default=4)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--trl", action="append", default=[], help="flags for the peer")
    args = parser.parse_args()
    settings = SETTINGS[args.objective] | {"preserve": 0}
    with tempfile.TemporaryDirectory() as scratch:
        rows = rows_for(args.objective, args.data, args.steps * settings["batch_size"])
        data, config = write_jsonl(Path(scratch, "rows.jsonl"), rows), Path(scratch, "config.json")
        config.write_text(json.dumps(settings))
        ours = ["-m", "tunesmith", "train", args.model, data, "--config", config]
        ours += ["--trust-config", "--json", "--overwrite"]
        peer = [HERE / "trl_objective_peer.py", args.model, data, config]
        commands = {"tunesmith": ours} | {f"TRL {f}": [*peer, *f.split()] for f in args.trl}
        results = {name: [] for name in commands}

        def seconds(name: str) -> float:
            return statistics.median(run["train_seconds"] for run in results[name])

        for _ in range(args.repeats):
            for name, command in commands.items():
                results[name].append(run_json(*command, "-o", Path(scratch, name)))
                print(name, f"{results[name][-1]['train_seconds']:.1f} s", file=sys.stderr)
            for name in sorted(commands.keys() - {"tunesmith"}, key=seconds)[1:]:
                del commands[name]
    for name, runs in results.items():
        times = ", ".join(f"{run['train_seconds']:.1f}" for run in runs)
        peak = max(run["peak_memory_bytes"] for run in runs) / GIB
        print(f"{name}: {times} s, {seconds(name) / seconds('tunesmith'):.2f}x, {peak:.2f} GiB")


if __name__ == "__main__":
    main()
