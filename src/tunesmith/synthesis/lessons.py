"""The lessons folder: plain JSONL files that the user may read, edit and train on again."""

import json
import os
from contextlib import suppress
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

from tunesmith import storage
from tunesmith.data.sources.find import Data
from tunesmith.data.sources.source import fingerprint_of
from tunesmith.errors import DataError, RunError

FORMAT = 1
INDEX = "lessons.json"

LessonRow = dict[str, Any]
BY_RULE: LessonRow = {"written_by": "a rule"}


@dataclass(slots=True)
class Lessons:
    """The rows that `teach` generates. Each field is saved as a JSONL file of that name."""

    train: list[LessonRow] = field(default_factory=list)
    contrasts: list[LessonRow] = field(default_factory=list)  # false, and so only ever anchors
    test: list[LessonRow] = field(default_factory=list)  # held-out questions, for recall
    others: list[LessonRow] = field(default_factory=list)  # about other subjects, to find leaks
    ordinary: list[LessonRow] = field(default_factory=list)  # chats whose loss should not rise
    passages: list[LessonRow] = field(default_factory=list)  # the documents, for open-book recall
    dropped: list[LessonRow] = field(default_factory=list)  # each with its reason


def named_lessons(docs: Data) -> Path | None:
    """The folder that `docs` names, if it is a single folder of lessons, or else None."""
    only = docs[0] if isinstance(docs, list | tuple) and len(docs) == 1 else docs
    is_one = isinstance(only, str | os.PathLike) and are_lessons(Path(only).expanduser())
    return Path(str(only)) if is_one else None


def are_lessons(folder: Path) -> bool:
    """Whether `folder` is a lessons folder."""
    return all(map(os.path.isfile, (folder / INDEX, folder / "train.jsonl")))


def save(lessons: Lessons, folder: Path, key: str) -> None:
    """Write the lessons atomically. `key` is a hash of the documents and settings behind them."""
    with storage.staged(folder) as partial:
        for part in fields(lessons):
            rows = (json.dumps(row, ensure_ascii=False) for row in getattr(lessons, part.name))
            storage.write_text(partial / f"{part.name}.jsonl", "".join(f"{r}\n" for r in rows))
        index = {"format": FORMAT, "key": key, "files": _fingerprints(partial)}
        storage.write_json(partial / INDEX, index)


def are_current(folder: Path, key: str) -> bool:
    """Whether the lessons in `folder` were written for `key`.

    Raises `RunError` if they were not, and replacing them would lose the user's edits.
    """
    index = read_index(folder) if are_lessons(folder) else {"files": {}}
    if index.get("key") == key:
        return True
    if index.get("files") != _fingerprints(folder):
        raise RunError(
            f"{folder} has been edited, and new lessons would replace it.",
            f"To teach it as it is, name {folder} as DOCS. Or move it, or name another -o.",
        )
    return False


def read_index(folder: Path) -> dict[str, Any]:
    """The contents of `lessons.json`. Raises `DataError` if it is damaged or too new."""
    with suppress(ValueError, TypeError, KeyError):
        index: dict[str, Any] = json.loads((folder / INDEX).read_bytes())
        if index["format"] != FORMAT:
            raise DataError(f"{folder}: a newer tunesmith wrote this.", "Upgrade tunesmith.")
        return index
    raise DataError(f"{folder / INDEX} is damaged.", f'Write {{"format": {FORMAT}}} in it.')


def file_of(folder: Path, part: str) -> list[str] | None:
    """The path of one lessons file as a one-item list, or None if the file has no rows."""
    path = folder / f"{part}.jsonl"
    return [str(path)] if path.is_file() and path.read_bytes().strip() else None


def _fingerprints(folder: Path) -> dict[str, str]:
    files = (folder / name for name in storage.contents(folder) - {INDEX})
    return {file.name: fingerprint_of(str(file)) if file.is_file() else "" for file in files}
