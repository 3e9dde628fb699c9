"""Which of the files in a folder, or of those that match a pattern, are data."""

import logging
import os
import re
import zipfile
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from functools import cache
from pathlib import Path

from tunesmith.config import DataOptions
from tunesmith.data.code.languages import is_code
from tunesmith.data.readers import (
    DOCUMENT_SUFFIXES,
    FORMATS,
    IMAGE_SUFFIXES,
    ROW_SUFFIXES,
    is_readable,
)
from tunesmith.data.readers.files import File, is_our_page, suffix_of
from tunesmith.data.sources import litter
from tunesmith.data.sources.reach import Reach
from tunesmith.errors import DataError

log = logging.getLogger(__name__)

# Rows are kept in these, but so are the settings of a codebase.
_MAYBE_SETTINGS = {".json", ".yaml", ".yml"}
_DATA_SUFFIXES = {*ROW_SUFFIXES, *DOCUMENT_SUFFIXES, ".doc", ".epub", ".ods", ".odt", ".ppt"}
_DATA_SUFFIXES |= {".pptx", ".rtf", ".xls", ".xlsm", ".zip"}

_ABOUT_THE_DATA = re.compile(r"(readme|licen[cs]e|attribution|notice|sources)(\.\w+)?", re.I)
_SPLIT = re.compile(r"(?<![a-z])(train|test|val|valid|validation|dev|eval)(?:ing)?(?![a-z])")
_KEY = re.compile(rb"\s*(-----BEGIN [A-Z ]*PRIVATE KEY|PuTTY-User-Key-File)")

_UNREADABLE, _NO_READER = "unreadable", "a format with no reader"
_IMAGE = "an image"
# What may well be data is not left out quietly.
_REMEDIES = {
    _UNREADABLE: "Check its permissions, or where the link leads",
    _NO_READER: "Unpack it, or save it as .docx, .xlsx, PDF or UTF-8 text",
}


class Listing:
    """The files below a folder that are data, and the reason for each one that is left out."""

    def __init__(self, root: Path, options: DataOptions) -> None:
        self.root, self._options = root, options
        self.files: list[Path] = []
        self.splits: list[str] = []
        self._left_out: dict[str, list[Path]] = defaultdict(list)

    def report(self) -> list[str]:
        """Log what was left out, or return warnings if it may be data. Raises if that is much."""
        warnings = []
        are_images_used = not self.files or any(
            suffix_of(f.name) in ROW_SUFFIXES for f in self.files
        )
        for reason, names in self.left_out().items():
            if reason in _REMEDIES:
                warnings.append(
                    f"left out of its folder, as {reason}: {names}. {_REMEDIES[reason]}"
                )
            elif reason != _IMAGE or not are_images_used:
                log.info(f"{self.root}: left out, as {reason}: {names}")
        lost = sum(len(self._left_out.get(reason, ())) for reason in _REMEDIES)
        total = lost + (len(self.files) or len(self.images))
        if lost > self._options.max_broken * total and not self._options.as_is:
            raise DataError(
                f"{self.root}: {lost:,} of {total:,} files that may be data cannot be read."
                + "".join(f"\n  {warning[0].upper()}{warning[1:]}." for warning in warnings),
                "To go on without them, add --as-is.",
            )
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
        paths = sorted(paths, key=lambda path: path.parts)
        reasons = {path: litter.reason_for(path, self.root) for path in paths}
        # Where there is nothing else, logs or backups must be what was meant.
        for wanted in ([None], [litter.LOG, litter.BACKUP]):
            tried = [path for path in paths if reasons[path] in wanted]
            require_within_reach(self.root, tried, self._options)
            reasons |= {path: _fault(path, self._options.encoding) for path in tried}
            if None in reasons.values():
                break
        for path, reason in reasons.items():
            if reason:
                self.leave_out(path, reason)
            else:
                self.files.append(path)

    def _name(self, path: Path) -> str:
        return path.relative_to(self.root).as_posix() + "/" * os.path.isdir(path)  # noqa: PTH112


def list_folder(folder: Path, options: DataOptions) -> Listing:
    """Return the data files of one split in a folder and its subfolders."""
    listing, found, entered = Listing(folder, options), [], [folder.resolve()]
    for parent, folders, names in os.walk(folder, followlinks=True):
        found += [Path(parent, name) for name in names]
        folders.sort()
        for path in [Path(parent, name) for name in folders]:
            reason = _folder_fault(path, folder)
            if not reason and path.is_symlink():
                require_within_reach(folder, [path], options)
                real = path.resolve()
                if any(real.is_relative_to(one) or one.is_relative_to(real) for one in entered):
                    reason = "a link to what is read already"
                entered += [] if reason else [real]
            if reason:
                listing.leave_out(path, reason)
                folders.remove(path.name)
    listing.add_files(found)

    rows = [path for path in listing.files if suffix_of(path.name) in ROW_SUFFIXES]
    others = [path for path in listing.files if not _ABOUT_THE_DATA.fullmatch(path.name)]
    if listing.images and not others:
        listing.keep_only([], "about the data")
    if any(map(is_surely_data, rows)) or (rows and others == rows):
        listing.keep_only(others, "about the data")
        listing.keep_only((p for p in others if not is_code(p.name)), "a script beside rows")
    if shards := [path for path in rows if suffix_of(path.name) in FORMATS["HDF5"].suffixes]:
        listing.keep_only(shards, "beside shards")
    splits = _splits(listing.files, folder, options.split or "train")
    listing.splits = list(splits)
    listing.keep_only(splits[options.split or "train"], "of another split")
    return listing


def list_matches(pattern: Path, matches: list[Path], options: DataOptions) -> Listing:
    """Return the data files among the matches of a pattern."""
    root = next(folder for folder in pattern.parents if not re.search(r"[*?\[]", str(folder)))
    listing, files = Listing(root, options), []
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


def require_within_reach(folder: Path, paths: Iterable[Path], options: DataOptions) -> None:
    """Raise if a link among a folder's paths leads out of it. A broken link leads nowhere."""
    reach = Reach.of(folder, options.data_root)
    if outside := [path for path in paths if not reach.allows(path) and os.path.exists(path)]:  # noqa: PTH110
        raise DataError(
            f"{outside[0]} is a link that leads out of the data's folder, to "
            f"{outside[0].resolve()}.",
            reach.remedy_for(*outside),
        )


def is_surely_data(path: Path) -> bool:
    """Return whether a file's name says that it holds rows, so that a fault in it is an error."""
    return suffix_of(path.name) in ROW_SUFFIXES - _MAYBE_SETTINGS or path.stem == "qna"


def _splits(files: list[Path], folder: Path, asked: str) -> dict[str, list[Path]]:
    """Return the files of each split. Training on a dataset's test rows would be a leak."""
    names = {path: path.relative_to(folder).as_posix().lower() for path in files}
    # A held-out file is named as one for training is, but for that word and its numbers.
    words = {path: set(_SPLIT.findall(name)) for path, name in names.items()}
    stems = {path: _SPLIT.sub("", re.sub(r"\d|\.[^/]*$", "", name)) for path, name in names.items()}
    trained = {stems[path] for path in files if words[path] == {"train"}}
    splits: dict[str, list[Path]] = {"train": []}
    for path in files:
        held_out = words[path] - {"train"} if stems[path] in trained else set()
        splits.setdefault(min(held_out, default="train"), []).append(path)
    word = re.compile(rf"(?<![a-z]){re.escape(asked.lower())}(?![a-z])")
    splits.setdefault(asked, [path for path in files if word.search(names[path])])
    return splits


def _folder_fault(folder: Path, root: Path) -> str | None:
    """Return why a folder is not entered."""
    if reason := litter.reason_for(folder, root):
        return reason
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
    if is_readable(file):
        return None
    if file.suffix in IMAGE_SUFFIXES:
        return _IMAGE
    if file.suffix == ".zip" and _is_unpacked(path):
        return "unpacked already"
    return _NO_READER if file.suffix in _DATA_SUFFIXES else "binary"


def _is_unpacked(archive: Path) -> bool:
    """Return whether a zip archive's files stand beside it, or in a folder of its name."""
    with suppress(zipfile.BadZipFile), zipfile.ZipFile(archive) as opened:
        names = [name for name in opened.namelist() if not name.startswith("__MACOSX")]
        places = (archive.parent, archive.with_suffix(""))
        return any(all(os.path.exists(place / name) for name in names) for place in places)  # noqa: PTH110
    return False
