"""What `teach` makes a model recall, and what that costs it.

python benchmarks/teaching.py DATA FOLDER SUBJECT closed open plain document own [teach's flags]

Each subject in `subjects/` is invented, and `teach` never sees its `test` and `unanswered`
questions. Its `own` questions ask for the same facts in other words, and stand for a user's. The
articles are SQuAD's, with its questions. `open` gives the base model the document, or of an
article the paragraph that the question was written on. An unanswered question is `declined`, or
gets a sentence of the document (`only_quoted`), or else counts as invented.
"""

import argparse
import json
import time
from pathlib import Path

from processes import HERE, run_json
from tasks import Rows, lines
from workloads import write_jsonl

import tunesmith
from tunesmith.synthesis.facts import facts_in

MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
SUBJECTS = {  # and the real ones that its test questions are also asked about
    "composer": ("Ilse Varnholt", ["Clara Schumann", "Frédéric Chopin"]),
    "company": ("Quillfeather Cycles", ["Brompton Bicycle", "Volvo"]),
    "island": ("Tessaly Rock", ["Malta", "Easter Island"]),
    "game": ("Korrowick", ["backgammon", "cricket"]),
    "animal": ("marbled tunnock", ["red fox", "barn owl"]),
}
ARTICLES = ["sky", "jacksonville"]
CHATS, LONGEST_CHAT = 40, 500  # characters
BY_HEART = ["--epochs", 15, "--learning-rate", 1e-3, "--samples", 0]  # the defaults teach less


def document_of(args: argparse.Namespace) -> Path:
    folder = args.data / "squad" if args.subject in ARTICLES else HERE / "subjects"
    return folder / f"{args.subject}.md"


def questions_of(args: argparse.Namespace) -> dict[str, Rows]:
    """The questions for each measure, with the text that counts in a reply."""
    document = document_of(args)
    if args.subject in ARTICLES:
        return {"recall": lines(document.with_suffix(".questions.jsonl"))}
    (name, real), tests = SUBJECTS[args.subject], lines(document.with_suffix(".test.jsonl"))
    others = [r | {"question": r["question"].replace(name, other)} for other in real for r in tests]
    unanswered = document.with_suffix(".unanswered.jsonl")
    declined = lines(unanswered) if unanswered.exists() else []
    return {
        "recall": tests,
        "leaks": others,
        "declined": [row | {"answer": "I don't know"} for row in declined],
    }


def with_the_book(rows: Rows, document: Path) -> Rows:
    text = document.read_text("utf-8").strip()
    paragraphs = text.split("\n\n")[1:]
    books = [paragraphs[row["paragraph"]] if "paragraph" in row else text for row in rows]
    return [
        row | {"question": f"{book}\n\n{row['question']}"}
        for book, row in zip(books, rows, strict=True)
    ]


def measure(target: object, sets: dict[str, Rows], args: argparse.Namespace) -> tuple[dict, dict]:
    """The scores, and every reply."""
    rows = [{key: r[key] for key in ("question", "answer")} for rows in sets.values() for r in rows]
    questions = write_jsonl(args.folder / f"{args.subject}.questions.jsonl", rows)
    tasks = lines(args.data / "self_instruct_seed_tasks.jsonl")
    chats = [r for r in tasks if len(r["instruction"] + str(r["instances"])) < LONGEST_CHAT]
    found = tunesmith.evaluate(target, chats[:CHATS], questions=questions, device="cpu")
    answers = iter(found.answers)
    replies = {
        name: [(r["question"][-200:], r["answer"], a.reply, a.right) for r, a in zip(rows, answers)]  # noqa: B905
        for name, rows in sets.items()
    }
    scores = {name: f"{sum(r[-1] for r in some)} of {len(some)}" for name, some in replies.items()}
    true = {fact.text for fact in facts_in(document_of(args).read_text("utf-8"), "a.md")}
    scores["only_quoted"] = sum(r[2].strip() in true for r in replies.get("declined", ()))
    return scores | {"chat_loss": round(found.loss, 4)}, replies


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("data", type=Path, help="The folder of public datasets.")
    parser.add_argument("folder", type=Path)
    parser.add_argument("subject", choices=[*SUBJECTS, *ARTICLES])
    parser.add_argument("arms", nargs="+", choices=["closed", "open", "plain", "document", "own"])
    args, flags = parser.parse_known_args()
    args.folder.mkdir(parents=True, exist_ok=True)
    document, sets = document_of(args), questions_of(args)
    commands = {
        "plain": ["train", MODEL, document, *BY_HEART],
        "document": ["teach", MODEL, document],
        "own": ["teach", MODEL, document, document.with_suffix(".own.jsonl")],
    }
    for arm in args.arms:
        run, began = args.folder / f"{args.subject}-{arm}", time.monotonic()
        usual = ["-o", run, "--overwrite", "--json", "--device", "cpu", *flags]
        summary = run_json("-m", "tunesmith", *commands[arm], *usual) if arm in commands else {}
        minutes = round((time.monotonic() - began) / 60, 1)
        asked = {"recall": with_the_book(sets["recall"], document)} if arm == "open" else sets
        scores, replies = measure(run if summary else MODEL, asked, args)
        record = {"scores": scores, "minutes": minutes, "replies": replies, "summary": summary}
        run.with_suffix(".json").write_text(json.dumps(record, indent=1))
        print(args.subject, arm, scores, f"{minutes} minutes", flush=True)


if __name__ == "__main__":
    main()
