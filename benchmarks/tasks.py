"""Real fine-tuning tasks, each as rows to train on and rows to test on."""

import csv
import json
import random
from collections.abc import Callable
from pathlib import Path

Rows = list[dict]
HERE = Path(__file__).parent


def lines(path: Path) -> Rows:
    return [json.loads(line) for line in path.read_text().splitlines()]


def shuffled(rows: Rows) -> Rows:
    return random.Random(0).sample(rows, len(rows))


def ferry(_: Path) -> tuple[Rows, Rows]:
    """Ten facts in four wordings each, tested in two other wordings."""
    return lines(HERE.parent / "examples/ferry.jsonl"), lines(HERE / "subjects/ferry_test.jsonl")


def banking(data: Path) -> tuple[Rows, Rows]:
    """BANKING77: 10,003 customer messages in 77 classes."""

    def read(name: str) -> Rows:
        with (data / name).open(newline="") as file:
            return [{"question": r["text"], "answer": r["category"]} for r in csv.DictReader(file)]

    return shuffled(read("banking77_train.csv")), shuffled(read("banking77_test.csv"))


def cards(data: Path) -> tuple[Rows, Rows]:
    """240 of BANKING77's messages, from its ten classes whose names begin with `card_`."""
    train, test = ([r for r in rows if r["answer"].startswith("card_")] for rows in banking(data))
    return train[:240], test


def sums(data: Path) -> tuple[Rows, Rows]:
    """120 of GSM8K's worked problems."""
    return lines(data / "gsm8k_train.jsonl")[:120], lines(data / "gsm8k_test.jsonl")


def seeds(data: Path) -> tuple[Rows, Rows]:
    """Self-Instruct's seed tasks of under 700 characters: open-ended, and all different."""
    rows = [
        {"instruction": task["instruction"], **task["instances"][0]}
        for task in shuffled(lines(data / "self_instruct_seed_tasks.jsonl"))
    ]
    rows = [row for row in rows if len("".join(row.values())) < 700]
    return rows[:100], rows[100:]


def instructions(data: Path) -> tuple[Rows, Rows]:
    """Raschka's short instructions, with their polite answers."""
    rows = [
        {"instruction": row["instruction"], "input": row["input"], "output": row["chosen"]}
        for row in shuffled(json.loads((data / "polite_preferences.json").read_text()))
    ]
    return rows[:300], rows[300:]


TASKS: dict[str, Callable[[Path], tuple[Rows, Rows]]] = {
    task.__name__: task for task in (ferry, cards, seeds, sums, banking, instructions)
}
