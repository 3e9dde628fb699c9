"""`predict` against transformers' pipeline, on BANKING77's test rows.

python benchmarks/predicting.py DATA FOLDER [--model NAME] [--rows 1000] [--batches 8 32 128]

The classifier is trained first, if FOLDER lacks it. The sides take turns in fresh processes, and
are timed from a loaded library to the last reply, so the weights' loading counts.
"""

import argparse
import csv
import json
import random
import time
from pathlib import Path

from processes import run_json
from tasks import lines
from workloads import write_jsonl

MODEL, NEW_TOKENS = "HuggingFaceTB/SmolLM2-135M-Instruct", 24


def with_pipeline(folder: Path, batch: int, dtype: str) -> tuple[float, list[str]]:
    import stock_only  # noqa: F401
    from transformers import pipeline

    from tunesmith.backends import memory

    memory.keep_freed_pages(True)  # tunesmith's setting helps the pipeline too
    began = time.perf_counter()
    write = pipeline("text-generation", str(folder / "merged"), dtype=dtype)
    write.tokenizer.padding_side = "left"
    texts = [row["text"] for row in lines(folder / "rows.jsonl")]
    order = sorted(texts, key=len)  # so that it pads little
    chats = [[{"role": "user", "content": text}] for text in order]
    found = write(chats, batch_size=batch, max_new_tokens=NEW_TOKENS, do_sample=False)
    replies = dict(
        zip(order, (one[0]["generated_text"][-1]["content"] for one in found), strict=True)
    )
    return time.perf_counter() - began, [replies[text] for text in texts]


def with_predict(folder: Path, known_labels: bool) -> tuple[float, list[str]]:
    import tunesmith.prediction.job  # noqa: F401 (with torch, which the pipeline has loaded too)
    from tunesmith import predict

    began, output = time.perf_counter(), folder / "out.jsonl"
    options = {"known_labels": known_labels, "max_new_tokens": NEW_TOKENS, "overwrite": True}
    predict(folder / "run", folder / "rows.jsonl", output, **options)
    return time.perf_counter() - began, [row["prediction"] for row in lines(output)]


def prepare(args: argparse.Namespace) -> list[str]:
    """Write the rows, and train the classifier if need be. Returns the right labels."""
    import tunesmith

    if not (args.folder / "merged").exists():
        data, output = args.data / "banking77_train.csv", args.folder / "run"
        run = tunesmith.train(
            args.model, data, output=output, epochs=args.epochs, samples=0, eval_fraction=0
        )
        run.export(args.folder / "merged", dtype="bf16" if args.dtype == "bfloat16" else "fp32")
    with (args.data / "banking77_test.csv").open(encoding="utf-8", newline="") as file:
        rows = random.Random(0).sample(list(csv.DictReader(file)), args.rows)
    write_jsonl(args.folder / "rows.jsonl", [{"text": row["text"]} for row in rows])
    return [row["category"] for row in rows]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="The folder of public datasets.")
    parser.add_argument("folder", type=Path)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--rows", type=int, default=1000)
    parser.add_argument("--epochs", type=float, default=0.2)
    parser.add_argument("--batches", nargs="+", default=["8", "32", "128"])
    parser.add_argument("--dtype", default="bfloat16", help="The fastest for the pipeline.")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--side", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.side:
        side, folder = args.side, args.folder
        found = (
            with_pipeline(folder, int(side), args.dtype)
            if side.isdigit()
            else with_predict(folder, side == "labels")
        )
        print(json.dumps({"seconds": found[0], "replies": found[1]}))
        return
    right, batches = prepare(args), args.batches
    for _ in range(args.rounds):
        found = {
            side: run_json(
                Path(__file__), args.data, args.folder, "--side", side, "--dtype", args.dtype
            )
            for side in ("free", "labels", *batches)
        }
        batches = [min(batches, key=lambda batch: found[batch]["seconds"])]
        best = found[batches[0]]
        for side, one in found.items():
            same, correct = (
                sum(map(str.__eq__, one["replies"], x)) for x in (best["replies"], right)
            )
            name = f"pipeline, batch {side}" if side.isdigit() else f"predict, {side}"
            speed = f"{one['seconds']:.1f} s, {best['seconds'] / one['seconds']:.1f} times"
            print(f"{name}: {speed}; {same} as the pipeline's, {correct} right", flush=True)


if __name__ == "__main__":
    main()
