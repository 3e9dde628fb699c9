"""Which of the files in a folder, or of those that match a pattern, are data."""

import logging
import os
import re
from collections import defaultdict
from collections.abc import Iterable
from functools import cache
from pathlib import Path

from tunesmith.data.code.languages import is_code
from tunesmith.data.readers import (
    DOCUMENT_SUFFIXES,
    IMAGE_SUFFIXES,
    ROW_SUFFIXES,
    SHARD_SUFFIXES,
    is_readable,
)
from tunesmith.data.readers.files import File, is_our_page, suffix_of
from tunesmith.data.sources import litter

log = logging.getLogger(__name__)

# Rows are kept in these, but so are the settings of a codebase.
_MAYBE_SETTINGS = {".json", ".yaml", ".yml"}
_DATA_SUFFIXES = {*ROW_SUFFIXES, *DOCUMENT_SUFFIXES, ".doc", ".epub", ".ods", ".odt", ".ppt"}
_DATA_SUFFIXES |= {".pptx", ".rtf", ".xls", ".xlsm", ".zip"}

_ABOUT_THE_DATA = re.compile(r"(readme|licen[cs]e|attribution|notice|sources)(\.\w+)?", re.I)
_SPLIT = re.compile(r"(?<![a-z])(train|test|val|valid|validation|dev|eval)(?:ing)?(?![a-z])")
_KEY = re.compile(rb"\s*(-----BEGIN [A-Z ]*PRIVATE KEY|PuTTY-User-Key-File)")

_LINKED, _UNREADABLE, _NO_READER = "a linked folder", "unreadable", "a format with no reader"
_IMAGE = "an image"
# What may well be data gets a warning, with one of these.
_REMEDIES = {
    _LINKED: "To read it, name it as DATA too",
    _UNREADABLE: "Check its permissions, or where the link leads",
    _NO_READER: "Unpack it, or save it as .docx, .xlsx, PDF or UTF-8 text",
}


class Listing:
    """The files below a folder that are data, and the reason for each one that is left out."""

    def __init__(self, root: Path, encoding: str | None) -> None:
        self.root, self._encoding = root, encoding
        self.files: list[Path] = []
        self._left_out: dict[str, list[Path]] = defaultdict(list)

    def report(self) -> list[str]:
        """Log what was left out. Return warnings instead for whatever may be data."""
        warnings = []
        for reason, names in self.left_out().items():
            if reason in _REMEDIES:
                warnings.append(
                    f"left out of its folder, as {reason}: {names}. {_REMEDIES[reason]}"
                )
            elif reason != _IMAGE:
                log.info(f"{self.root}: left out, as {reason}: {names}")
        return warnings

    @property
    def images(self) -> list[Path]:
        """The image files, which are no data themselves, but may be named by rows."""
        return self._left_out.get(_IMAGE, [])

    def left_out(self) -> dict[str, str]:
        """Return the names that were left out, as one line for each reason."""
        return {
            reason: litter.listed([self._name(path) for path in sorted(set(paths))])
            for reason, paths in self._left_out.items()
        }

    def leave_out(self, path: Path, reason: str) -> None:
        self._left_out[reason].append(path)

    def keep_only(self, kept: Iterable[Path], reason: str) -> None:
        """Leave out all the other files, for one reason."""
        before, self.files = self.files, list(kept)
        for path in {*before} - {*self.files}:
            self.leave_out(path, reason)

    def add_files(self, paths: Iterable[Path]) -> None:
        """Take in those of the files that can be read and are not litter, in a fixed order."""
        reasons = {
            path: litter.reason_for(path, self.root) or _fault(path, self._encoding)
            for path in sorted(paths, key=lambda path: path.parts)
        }
        # Where there is nothing else, logs or backups must be what was meant.
        last_resorts = [] if None in reasons.values() else [litter.LOG, litter.BACKUP]
        for path, reason in reasons.items():
            if reason := _fault(path, self._encoding) if reason in last_resorts else reason:
                self.leave_out(path, reason)
            else:
                self.files.append(path)

    def _name(self, path: Path) -> str:
        return path.relative_to(self.root).as_posix() + "/" * os.path.isdir(path)  # noqa: PTH112


def list_folder(folder: Path, split: str | None, encoding: str | None) -> Listing:
    """Return the data files of one split in a folder and its subfolders."""
    listing, found = Listing(folder, encoding), []
    for parent, folders, names in os.walk(folder):
        found += [Path(parent, name) for name in names]
        reasons = {name: _folder_fault(Path(parent, name), folder) for name in folders}
        folders[:] = [name for name in folders if not reasons[name]]
        for name, reason in reasons.items():
            if reason:
                listing.leave_out(Path(parent, name), reason)
    listing.add_files(found)

    rows = [path for path in listing.files if suffix_of(path.name) in ROW_SUFFIXES]
    others = [path for path in listing.files if not _ABOUT_THE_DATA.fullmatch(path.name)]
    if listing.images and not others:
        listing.keep_only([], "about the data")
    if any(map(is_surely_data, rows)) or (rows and others == rows):
        listing.keep_only(others, "about the data")
        listing.keep_only((p for p in others if not is_code(p.name)), "a script beside rows")
    if shards := [path for path in rows if suffix_of(path.name) in SHARD_SUFFIXES]:
        listing.keep_only(shards, "beside shards")
    listing.keep_only(_of_split(listing.files, folder, split), "of another split")
    return listing


def list_matches(pattern: Path, matches: list[Path], encoding: str | None) -> Listing:
    """Return the data files among the matches of a pattern."""
    root = next(folder for folder in pattern.parents if not re.search(r"[*?\[]", str(folder)))
    listing, files = Listing(root, encoding), []
    reason_for = cache(lambda folder: litter.reason_for(folder, root))
    for path in matches:
        folders = [root / name for name in path.relative_to(root).parents[-2::-1]]
        if outer := next(filter(reason_for, folders), None):
            listing.leave_out(outer, str(reason_for(outer)))
        elif not path.is_dir():
            files.append(path)
        elif "**" not in pattern.parts:
            listing.leave_out(path, "a folder")
    listing.add_files(files)
    return listing


def is_surely_data(path: Path) -> bool:
    """Return whether a file's name says that it holds rows, so that a fault in it is an error."""
    return suffix_of(path.name) in ROW_SUFFIXES - _MAYBE_SETTINGS or path.stem == "qna"


def _of_split(files: list[Path], folder: Path, split: str | None) -> list[Path]:
    """Return the files of one split. Training on a dataset's test rows would be a leak."""
    names = {path: path.relative_to(folder).as_posix().lower() for path in files}
    if split not in (None, "train"):
        word = re.compile(rf"(?<![a-z]){re.escape(str(split).lower())}(?![a-z])")
        return [path for path in files if word.search(names[path])]
    # A held-out file is named as one for training is, but for that word and its numbers.
    words = {path: set(_SPLIT.findall(name)) for path, name in names.items()}
    stems = {path: _SPLIT.sub("", re.sub(r"\d|\.[^/]*$", "", name)) for path, name in names.items()}
    trained = {stems[path] for path in files if words[path] == {"train"}}
    return [path for path in files if not (words[path] - {"train"} and stems[path] in trained)]


def _folder_fault(folder: Path, root: Path) -> str | None:
    """Return why a folder is not entered. A link could lead anywhere, or in a circle."""
    if reason := litter.reason_for(folder, root):
        return reason
    if folder.is_symlink():
        return _LINKED
    return None if os.access(folder, os.R_OK | os.X_OK) else _UNREADABLE


def _fault(path: Path, encoding: str | None) -> str | None:
    """Return why a file's content is not data."""
    if not (path.is_file() and os.access(path, os.R_OK)):
        return _UNREADABLE
    file = File(str(path), encoding)
    if _KEY.match(file.start):
        return "a private key"
    if is_our_page(file.start):
        return "tunesmith's own"
    if is_readable(file) and file.suffix != ".rtf":
        return None
    if file.suffix in IMAGE_SUFFIXES:
        return _IMAGE
    return _NO_READER if file.suffix in _DATA_SUFFIXES else "binary"
