"""The lessons' folder: plain JSONL, which the user may read, edit and teach again."""

import json
import os
from contextlib import suppress
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

from tunesmith import storage
from tunesmith.data.sources.find import fingerprint_of
from tunesmith.errors import DataError, RunError

FORMAT = 1
INDEX = "lessons.json"

Row = dict[str, Any]


@dataclass(slots=True)
class Lessons:
    """Each field is a file."""

    train: list[Row] = field(default_factory=list)
    contrasts: list[Row] = field(default_factory=list)  # false, and so only ever anchors
    test: list[Row] = field(default_factory=list)  # wordings that are kept out of training
    others: list[Row] = field(default_factory=list)  # where a taught answer would be wrong
    ordinary: list[Row] = field(default_factory=list)  # chats whose loss should not rise
    dropped: list[Row] = field(default_factory=list)  # each with its reason


def are_lessons(folder: Path) -> bool:
    return all(map(os.path.isfile, (folder / INDEX, folder / "train.jsonl")))


def save(lessons: Lessons, folder: Path, key: str) -> None:
    """`key` stands for the documents and settings that they were written from."""
    with storage.staged(folder) as partial:
        for part in fields(lessons):
            rows = (json.dumps(row, ensure_ascii=False) for row in getattr(lessons, part.name))
            storage.write_text(partial / f"{part.name}.jsonl", "".join(f"{r}\n" for r in rows))
        index = {"format": FORMAT, "key": key, "files": _fingerprints(partial)}
        storage.write_json(partial / INDEX, index)


def are_current(folder: Path, key: str) -> bool:
    """Whether those in `folder` were written for `key`. If not, they must be free to replace."""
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
    with suppress(ValueError, TypeError, KeyError):
        index: dict[str, Any] = json.loads((folder / INDEX).read_bytes())
        if index["format"] != FORMAT:
            raise DataError(f"{folder}: a newer tunesmith wrote this.", "Upgrade tunesmith.")
        return index
    raise DataError(f"{folder / INDEX} is damaged.", f'Write {{"format": {FORMAT}}} in it.')


def file_of(folder: Path, part: str) -> list[str] | None:
    """None if it has no rows."""
    path = folder / f"{part}.jsonl"
    return [str(path)] if path.is_file() and path.read_bytes().strip() else None


def _fingerprints(folder: Path) -> dict[str, str]:
    files = (folder / name for name in storage.contents(folder) - {INDEX})
    return {file.name: fingerprint_of(str(file)) if file.is_file() else "" for file in files}
