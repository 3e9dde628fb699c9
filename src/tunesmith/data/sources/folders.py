"""Which of the files in a folder are data."""

import logging
import os
import re
from collections.abc import Iterable
from pathlib import Path

from tunesmith.data.code.languages import is_code
from tunesmith.data.readers import ROW_SUFFIXES, SHARD_SUFFIXES, is_readable
from tunesmith.data.readers.files import File, suffix_of

log = logging.getLogger(__name__)

# Rows are kept in these, but so are the settings of a codebase.
_MAYBE_SETTINGS = {".json", ".yaml", ".yml"}

_NOT_ENTERED = {"__pycache__", "__MACOSX", "node_modules"}
_ABOUT_THE_DATA = re.compile(r"(readme|licen[cs]e|attribution|notice|sources)(\.\w+)?", re.I)
_SPLIT = re.compile(r"(?<![a-z])(train|test|val|valid|validation|dev|eval)(?:ing)?(?![a-z])")
_KEY = re.compile(rb"\s*(-----BEGIN [A-Z ]*PRIVATE KEY|PuTTY-User-Key-File)")
_SHOWN = 5


def files_in(folder: Path, split: str | None) -> list[Path]:
    """In one order on every system. Hidden files, runs and environments are passed over."""
    found = []
    for parent, folders, names in os.walk(folder):
        folders[:] = [name for name in folders if _is_entered(Path(parent, name))]
        found += [Path(parent, name) for name in names if not name.startswith((".", "~$"))]
    found = sorted((path for path in found if path.is_file()), key=lambda path: path.parts)
    rows = [path for path in found if suffix_of(path.name) in ROW_SUFFIXES]
    kept = readable(found)
    others = [path for path in kept if not _ABOUT_THE_DATA.fullmatch(path.name)]
    if any(map(is_surely_data, rows)) or (rows and others == rows):
        kept = [path for path in others if not is_code(path.name)]  # what made the rows
    # What lies beside shards says how they were made.
    kept = [path for path in rows if suffix_of(path.name) in SHARD_SUFFIXES] or kept

    kept = _of_split(kept, folder, split)
    if left := [str(path.relative_to(folder)) for path in sorted({*found} - {*kept})]:
        more = f" and {len(left) - _SHOWN:,} more" if len(left) > _SHOWN else ""
        log.info(f"{folder}: files not used: {', '.join(left[:_SHOWN])}{more}")
    return kept


def _of_split(files: list[Path], folder: Path, split: str | None) -> list[Path]:
    """A dataset's folder holds its test rows too, and training on those would be a leak."""
    names = {path: path.relative_to(folder).as_posix().lower() for path in files}
    if split not in (None, "train"):
        word = re.compile(rf"(?<![a-z]){re.escape(str(split).lower())}(?![a-z])")
        return [path for path in files if word.search(names[path])]
    # Such a file is named as one for training is, but for that word and its numbers.
    words = {path: set(_SPLIT.findall(name)) for path, name in names.items()}
    stems = {path: _SPLIT.sub("", re.sub(r"\d|\.[^/]*$", "", name)) for path, name in names.items()}
    trained = {stems[path] for path in files if words[path] == {"train"}}
    return [path for path in files if not (words[path] - {"train"} and stems[path] in trained)]


def is_surely_data(path: Path) -> bool:
    return suffix_of(path.name) in ROW_SUFFIXES - _MAYBE_SETTINGS or path.stem == "qna"


def readable(paths: Iterable[Path]) -> list[Path]:
    """A file that was not named one by one is never a private key."""
    files = ((path, File(str(path))) for path in paths if path.is_file())
    return [path for path, file in files if is_readable(file) and not _KEY.match(file.start)]


def _is_entered(folder: Path) -> bool:
    is_tooling = any((folder / name).exists() for name in ("pyvenv.cfg", ".tunesmith-run"))
    return not (folder.name.startswith(".") or folder.name in _NOT_ENTERED or is_tooling)
