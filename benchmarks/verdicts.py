"""The verdict on twenty runs whose outcome is known from how they were made.

python benchmarks/verdicts.py DATA FOLDER [CASE...]

Finished runs in FOLDER are judged again and not trained again.
"""

import argparse
import json
import random
from pathlib import Path

from tasks import Rows, cards, ferry, instructions, seeds, shuffled, sums

import tunesmith

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
FAILED = "unproven worse diverged"


def orders(count: int) -> Rows:
    """Made-up orders to turn into JSON."""
    draw, rows = random.Random(0), []
    for _ in range(count):
        item, town = (
            draw.choice(["lamps", "kettles", "ropes", "maps"]),
            draw.choice(["Oslo", "Lima", "Pune"]),
        )
        order = {"item": item, "count": draw.randrange(2, 99), "town": town}
        wording = draw.choice(
            ["Send {count} {item} to {town}.", "{town} needs {item}, {count} of them."]
        )
        rows.append({"prompt": wording.format(**order), "completion": json.dumps(order)})
    return rows


def facts(data: Path) -> Rows:
    """Questions on an article that the model has not read, each asked once."""
    rows = map(json.loads, (data / "squad/sky.questions.jsonl").read_text().splitlines())
    return [{"question": row["question"], "answer": row["answer"]} for row in rows]


def cases(data: Path) -> dict[str, tuple[object, dict, str, str | None]]:
    """Each run's data and options, the verdicts that are right, and the cause that it must name."""
    boat, labels, text = ferry(data)[0], cards(data)[0], instructions(data)[0]
    noise = [a | {"answer": b["answer"]} for a, b in zip(labels, shuffled(labels), strict=True)]
    play = [{"text": (data / "tinyshakespeare.txt").read_text()[:40_000]}]
    few, last = {"eval_fraction": 0.25}, {"epochs": 12, "keep": "last"}
    full = {"method": "full"}
    return {
        "ferry": (boat, {}, "learned", None),
        "cards": (labels, {}, "learned", None),
        "cards, briefly": (labels, {"epochs": 2}, "learned", None),
        "cards, full": (labels, full | {"epochs": 2, "lr": 2e-4}, "learned", None),
        "orders": (orders(100), {"epochs": 2}, "learned", None),
        "instructions": (text, {"epochs": 1}, "learned", None),
        "a play": (play, {"max_length": 128, "epochs": 1} | few, "learned", None),
        "overfitted, best kept": (text[:60], {"epochs": 10} | few, "learned", "overfit"),
        "ferry, low rate": (boat, {"epochs": 5, "lr": 3e-4}, "unproven", "undertrained"),
        "cards, 6 steps": (labels, {"max_steps": 6}, "unproven", "undertrained"),
        "instructions, rate 1e-7": (text, {"max_steps": 8, "lr": 1e-7}, "unproven", "undertrained"),
        "shuffled labels": (noise, {"epochs": 2}, "unproven", None),
        "sums": (sums(data)[0][:80], {"epochs": 1} | few, "unproven worse", None),
        "facts": (facts(data), {"epochs": 3}, "unproven", "facts"),
        "two held-out rows": (text[:24], {}, "unproven", "few_rows"),
        "tested on its own rows": (boat, {"eval_data": boat, "epochs": 5}, "unproven", "leaked"),
        "overfitted, last kept": (seeds(data)[0][:40], last | few, "worse", "overfit"),
        "cards, rate 0.02": (labels, {"epochs": 1, "lr": 0.02}, FAILED, "rate"),
        "cards, rate 1": (labels, {"max_steps": 12, "lr": 1}, "diverged", "rate"),
        "full, rate 0.02": (text, full | {"max_steps": 12, "lr": 0.02}, "diverged", "rate"),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="The folder of public datasets.")
    parser.add_argument("folder", type=Path)
    parser.add_argument("names", nargs="*")
    given = parser.parse_args()
    results = []
    for name, (rows, options, right, cause) in cases(given.data).items():
        if given.names and name not in given.names:
            continue
        if (folder := given.folder / name).exists():
            (folder / "report.html").unlink(missing_ok=True)
            verdict = tunesmith.resume(folder).summary.verdict
        else:
            verdict = tunesmith.train(MODEL, rows, output=folder, **options).summary.verdict
        is_right = verdict.status in right.split() and cause in (None, *verdict.causes)
        results.append((is_right, verdict.status == "learned" != right))
        print("right" if is_right else "WRONG", name, verdict, sep="\t", flush=True)
    rights, flattered = map(sum, zip(*results, strict=True))
    print(f"{rights} of {len(results)} are right, and {flattered} failed runs are called learned.")


if __name__ == "__main__":
    main()
