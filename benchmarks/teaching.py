"""What `teach` makes a model recall, and what that costs it.

Each subject in `subjects/` is invented. The pipeline never sees its `test` questions. Its `own`
questions ask for the same facts in other words, and stand for a user's.
"""

import argparse
import json
import time
from pathlib import Path

from processes import HERE, run_json

import tunesmith

MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
SUBJECTS = {  # and the real ones that its test questions are also asked about
    "composer": ("Ilse Varnholt", ["Clara Schumann", "Frédéric Chopin"]),
    "company": ("Quillfeather Cycles", ["Brompton Bicycle", "Volvo"]),
    "island": ("Tessaly Rock", ["Malta", "Easter Island"]),
}
CHATS, LONGEST_CHAT = 40, 500  # characters


def rows_of(path: Path) -> list[dict]:
    return [json.loads(line) for line in path.read_text("utf-8").splitlines()]


def measure(target: object, subject: str, chats: Path, work: Path) -> dict:
    name, real = SUBJECTS[subject]
    tests = rows_of(HERE / f"subjects/{subject}.test.jsonl")
    others = [r | {"question": r["question"].replace(name, other)} for other in real for r in tests]
    questions = work / f"{subject}.questions.jsonl"
    questions.write_text("".join(json.dumps(row) + "\n" for row in tests + others))
    short = [
        r for r in rows_of(chats) if len(r["instruction"] + str(r["instances"])) < LONGEST_CHAT
    ]
    found = tunesmith.evaluate(target, short[:CHATS], questions=questions, device="cpu")
    right = [answer.right for answer in found.answers]
    return {
        "recall": sum(right[: len(tests)]),
        "leaks": sum(right[len(tests) :]),
        "chat_loss": found.loss,
        "chat_tokens": found.tokens,
        "replies": [(answer.question, answer.reply, answer.right) for answer in found.answers],
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("subject", choices=SUBJECTS)
    parser.add_argument("arms", nargs="+", choices=["base", "plain", "document", "own"])
    parser.add_argument("--chats", type=Path, required=True, help="Self-Instruct's seed tasks")
    parser.add_argument("--work", type=Path, required=True)
    args, flags = parser.parse_known_args()
    args.work.mkdir(parents=True, exist_ok=True)
    document, own = (HERE / f"subjects/{args.subject}{end}" for end in (".md", ".own.jsonl"))
    commands = {
        # Enough passes to know the text by heart; the default of 5 would teach less.
        "plain": [
            "train",
            MODEL,
            document,
            "--epochs",
            15,
            "--learning-rate",
            1e-3,
            "--samples",
            0,
        ],
        "document": ["teach", MODEL, document],
        "own": ["teach", MODEL, document, own],
    }
    for arm in args.arms:
        run, began = args.work / f"{args.subject}-{arm}", time.monotonic()
        usual = ["-o", run, "--overwrite", "--json", "--device", "cpu", *flags]
        summary = run_json("-m", "tunesmith", *commands[arm], *usual) if arm in commands else {}
        found = {"minutes": round((time.monotonic() - began) / 60, 1)}
        found |= measure(run if summary else MODEL, args.subject, args.chats, args.work)
        run.with_suffix(".json").write_text(json.dumps(found | {"summary": summary}, indent=1))
        del found["replies"]
        print(args.subject, arm, found, flush=True)


if __name__ == "__main__":
    main()
