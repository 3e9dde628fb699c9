"""`answers.json`: what a run asks its model before and after training, and the replies."""

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Literal

from tunesmith import storage
from tunesmith.config import FORMAT
from tunesmith.errors import RunError

REPLY_TOKENS = 48

Kind = Literal["held_out", "trained", "sample", "question", "other", "open_book"]
"""Scored rows of the data, rows that are only shown, the user's two kinds of question, and the
first kind again with a passage in the prompt."""


@dataclass(frozen=True, slots=True)
class Answer:
    """A prompt, its right answers, and the model's replies before and after training."""

    kind: Kind
    prompt: str
    expected: list[str]
    ids: list[int]  # of the prompt, so that a run needs no file but its own
    stops: list[int]
    before: str | None = None
    after: str | None = None
    limit: int = REPLY_TOKENS  # on a reply's tokens
    should_stop: bool = True  # a document goes on
    stopped_before: bool = True
    stopped_after: bool = True
    facts: list[str] = field(default_factory=list)  # names and numbers that the model has to know


def write(path: Path, answers: Sequence[Answer]) -> None:
    """Replace the file with these answers."""
    storage.write_text(path, json.dumps({"format": FORMAT, "answers": list(map(asdict, answers))}))


def read(path: Path) -> list[Answer]:
    """The answers in the file, or none if there is no file."""
    try:
        return [Answer(**values) for values in json.loads(path.read_bytes())["answers"]]
    except FileNotFoundError:
        return []
    except (ValueError, KeyError, TypeError):
        raise RunError(f"{path} is damaged.", "Delete it, to go on without it.") from None
