"""InstructLab's `qna.yaml`, versions 1 to 3, as rows of a question and an answer."""

from collections.abc import Iterator, Mapping
from typing import Any

from tunesmith.data.readers.records import Unreadable

DOCUMENT_IS_NOT_READ = (
    "only its questions and answers are trained; to train its document, name that too"
)

_SEEDS, _PAIRS = "seed_examples", "questions_and_answers"


def is_qna(document: Mapping[Any, object]) -> bool:
    fields = _fields(document)
    has_rows = any(isinstance(value, list) for value in fields.values())
    return _SEEDS in fields or (fields.keys() >= {"created_by", "version"} and not has_rows)


def remarks(document: object) -> Iterator[str]:
    """Yield what the user should know about how a knowledge file is trained."""
    fields = _fields(document)
    seeds = fields.get(_SEEDS)
    if isinstance(seeds, list) and any(_PAIRS in _fields(seed) for seed in seeds):
        yield DOCUMENT_IS_NOT_READ
        if not fields.get("document"):
            yield "it has no `document`, which a knowledge file should name"


def knowledge(document: object) -> tuple[list[str], list[str]]:
    """Return the patterns that name a knowledge file's documents, and the passages it quotes."""
    top = _fields(document)
    patterns, seeds = _fields(top.get("document")).get("patterns"), top.get(_SEEDS)
    names = [str(p).rpartition("/")[2] for p in patterns] if isinstance(patterns, list) else []
    seeds = [s for s in map(_fields, seeds) if _PAIRS in s] if isinstance(seeds, list) else []
    quotes = [str(seed["context"]) for seed in seeds if isinstance(seed.get("context"), str)]
    return [name.replace("**", "*") for name in names if name.strip(".")], quotes


def entries(document: Mapping[Any, object]) -> Iterator[tuple[object, str]]:
    """Yield each row of a `qna.yaml`, and where in the file it stands.

    A skill's context is part of its question. A knowledge file's is left out, since the model is
    to give those answers without it.
    """
    top = _fields(document)
    seeds = top.get(_SEEDS)
    if not isinstance(seeds, list) or not seeds:
        yield Unreadable(f"`{_SEEDS}` is missing or empty"), ""
        return
    is_knowledge = "document" in top or "document_outline" in top
    for number, seed in enumerate(map(_fields, seeds), 1):
        where, pairs = f"seed example {number}", seed.get(_PAIRS)
        if isinstance(pairs, list) and pairs:
            for place, pair in enumerate(map(_fields, pairs), 1):
                yield _row(pair, None), f"{where}, pair {place}"
        elif _PAIRS in seed or (is_knowledge and not seed.keys() & {"question", "answer"}):
            yield Unreadable(f"`{_PAIRS}` is missing or empty"), where
        else:
            yield _row(seed, None if is_knowledge else seed.get("context")), where


def _row(pair: dict[str, object], context: object) -> object:
    row = {"question": pair.get("question"), "answer": pair.get("answer"), "context": context}
    # The line end after a block of text is YAML's, and not the author's.
    row = {key: value.strip() if isinstance(value, str) else value for key, value in row.items()}
    missing = [key for key in ("question", "answer") if not row[key]]
    return Unreadable(f"`{missing[0]}` is missing or empty") if missing else row


def _fields(value: object) -> dict[str, object]:
    items = value.items() if isinstance(value, Mapping) else ()
    return {str(key).strip().lower(): item for key, item in items}
