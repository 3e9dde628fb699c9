"""`answers.json`: what a run asks its model before and after training, and the replies."""

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Literal, get_args

from tunesmith import storage
from tunesmith.config import FORMAT
from tunesmith.errors import RunError

REPLY_TOKENS = 48

Kind = Literal["held_out", "trained", "sample", "question", "other", "open_book"]
"""Scored rows of the data (`held_out`, `trained`), rows that are only shown (`sample`), those of
`--questions` and `--other-questions`, and `--questions` again with a passage in the prompt."""

When = Literal["before", "after"]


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

    def reply(self, when: When) -> str:
        return (self.before if when == "before" else self.after) or ""

    def stopped(self, when: When) -> bool:
        return self.stopped_before if when == "before" else self.stopped_after


def by_kind(answers: Sequence[Answer]) -> dict[Kind, list[Answer]]:
    return {kind: [one for one in answers if one.kind == kind] for kind in get_args(Kind)}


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
