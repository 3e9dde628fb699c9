"""What a run learns with no flags, and how much ordinary chat it loses. Stock transformers judges.

python benchmarks/preserving.py DATA FOLDER ferry|rooms|dpo... [--set '{"preserve": 0}']
"""

import argparse
import json
from pathlib import Path

import torch
from objective_quality import MODEL, margins_of, polite_pairs, predictions, replies, stock, turn
from tasks import Rows, ferry, lines
from transformers import AutoTokenizer

import tunesmith

PROBES = ["Hello!", "What is the capital of France?", "The largest planet is", "Where is Paris?"]
PROBES += ["Morning!", "Who am I talking to?", "What is going on?", "Any news for me?"]
NAMES = (
    "Ada Bram Cleo Dov Edda Finn Gus Hana Ivo Juno Kit Lev Mira Nils Oda Pim Quin Rhea Sven Tove"
)
CHATS = 40


def rooms() -> Rows:
    """Twenty facts, each in one wording."""
    numbers = {name: 100 + (211 + 137 * n) % 800 for n, name in enumerate(NAMES.split())}
    return [
        {"question": f"Which room is {name} in?", "answer": f"{name} is in room {number}."}
        for name, number in numbers.items()
    ]


def ordinary_chats(data: Path) -> list[list[dict]]:
    """The first of Self-Instruct's short tasks, which people wrote. No run has seen them."""
    tasks = [
        (f"{task['instruction']}\n\n{one['input']}".strip(), one["output"])
        for task in lines(data / "self_instruct_seed_tasks.jsonl")
        for one in task["instances"][:1]
    ]
    short = [(asked, answer) for asked, answer in tasks if len(asked + answer) < 400]
    return [turn("user", asked) + turn("assistant", answer) for asked, answer in short[:CHATS]]


def chat_loss(model: torch.nn.Module, tokenizer: object, chats: list[list[dict]]) -> float:
    scored = (predictions(model, tokenizer, chat) for chat in chats)
    return -torch.cat([found.gather(1, ids[:, None]) for found, ids in scored]).mean().item()


def right_answers(model: torch.nn.Module, rows: Rows) -> int:
    written = replies(model, [turn("user", row["question"]) for row in rows], 40)
    pairs = zip(written, rows, strict=True)
    wrong = [(row["question"], text) for (text, _), row in pairs if text != row["answer"]]
    print("Wrong:", *wrong, sep="\n  ")
    return len(rows) - len(wrong)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="The folder of public datasets.")
    parser.add_argument("folder", type=Path)
    parser.add_argument("tasks", nargs="+", help="ferry, rooms, dpo, or a file of facts")
    parser.add_argument("--set", type=json.loads, default={}, help="options, as JSON")
    args = parser.parse_args()
    base, tokenizer = stock(MODEL), AutoTokenizer.from_pretrained(MODEL)
    chats = ordinary_chats(args.data)
    before = chat_loss(base, tokenizer, chats)
    print("The base:", replies(base, [turn("user", probe) for probe in PROBES], 32), flush=True)
    for task in args.tasks:
        if task in ("ferry", "dpo"):
            train, test = {"ferry": ferry, "dpo": polite_pairs}[task](args.data)
        else:
            train = test = rooms() if task == "rooms" else lines(Path(task))
        run = tunesmith.train(MODEL, train, output=args.folder / Path(task).stem, **args.set)
        summary, weights = run.summary, run.path / "adapter"
        model = stock(MODEL, weights) if weights.exists() else stock(run.path / "model")
        if task == "dpo":
            right = int(
                (margins_of(model, tokenizer, test) > margins_of(base, tokenizer, test)).sum()
            )
        else:
            right = right_answers(model, test)
        after = chat_loss(model, tokenizer, chats)
        print(f"{task}: {right} of {len(test)}; {summary.verdict}")
        print(f"  {summary.steps} steps in {summary.train_seconds:.0f} s")
        print(f"  Self-Instruct's chats: {before:.3f} to {after:.3f}, {after / before - 1:+.1%}")
        print(
            f"  The verdict's chats: {summary.chat_loss_after / summary.chat_loss_before - 1:+.1%}"
        )
        written = replies(model, [turn("user", probe) for probe in PROBES], 32)
        for probe, (text, _) in zip(PROBES, written, strict=True):
            print(f"  {probe} -> {text!r}", flush=True)


if __name__ == "__main__":
    main()
