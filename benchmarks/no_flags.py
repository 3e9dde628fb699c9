"""What `train` learns with no flags, scored on rows that the run never saw.

python benchmarks/no_flags.py DATA ferry|banking RUN

A RUN that has been stopped is resumed, and one that has finished is only scored.
"""

import argparse
import time
from pathlib import Path

from tasks import HERE

import tunesmith

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="The folder of public datasets.")
    parser.add_argument("task", choices=["ferry", "banking"])
    parser.add_argument("run", type=Path)
    given = parser.parse_args()
    train, test = {
        "ferry": (HERE.parent / "examples/ferry.jsonl", HERE / "subjects/ferry_test.jsonl"),
        "banking": (given.data / "banking77_train.csv", given.data / "banking77_test.csv"),
    }[given.task]

    began = time.monotonic()
    is_new = not given.run.exists()
    run = tunesmith.train(MODEL, train, output=given.run) if is_new else tunesmith.resume(given.run)
    seconds, summary, scores = (
        time.monotonic() - began,
        run.summary,
        run.evaluate(test, metric="exact_match"),
    )
    low, high = scores.intervals["exact_match"]
    print(
        f"{scores.metrics['exact_match']:.1%} ({low:.1%} to {high:.1%}) of {scores.replies:,} rows"
    )
    print(*scores.confusions, sep="\n")
    print(f"This call took {seconds:.0f} s. The verdict: {summary.verdict.status}")
    print(f"Training: {summary.train_seconds:.0f} s. Checks: {summary.check_seconds:.0f} s.")


if __name__ == "__main__":
    main()
