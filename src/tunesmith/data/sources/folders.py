"""Which files in a folder, or among a pattern's matches, are data, and which are litter."""
# `os.path` answers False where `Path` raises: without permission, or for too long a name.
# ruff: noqa: PTH110, PTH112

import filecmp
import logging
import os
import re
import zipfile
from collections import defaultdict
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import cache
from pathlib import Path, PurePosixPath

from tunesmith.config import DataOptions
from tunesmith.data import readers, store
from tunesmith.data.code.languages import is_code
from tunesmith.data.readers import ROW_SUFFIXES
from tunesmith.data.readers.files import File, is_our_page, suffix_of
from tunesmith.data.sources.reach import Reach
from tunesmith.errors import DataError

log = logging.getLogger(__name__)

SETTINGS_SUFFIXES = {".json", ".yaml", ".yml"}  # these hold rows, or a program's settings
BACKUP_NAME = re.compile(
    r"(?i).*(~|\.(bak\d*|backup|bkp|old|orig|rej|save|sw[op]|te?mp|crdownload|partial))|#.*#"
)
IMAGE = "an image"

_LOG_NAME = re.compile(
    r"(?i).*\.log([.-][\d.-]+)?(\.(gz|bz2|xz|zst))?|nohup\.out|slurm-[\d_]+\.(out|err)"
)
_SYSTEM_NAME = re.compile(
    r"(?i)(eh)?thumbs\.db|desktop\.ini|icon\r|~\$.*|__macosx|\$recycle\.bin|lost\+found|@eadir"
    r"|system volume information|.*:zone\.identifier"
)
_TOOL_FOLDERS = {"__pycache__", "node_modules", "wandb", "mlruns", "lightning_logs"}
# What editors, file managers and people add to the name of a copy, or the folder they keep it in.
_COPY = re.compile(
    r"(?i)([ ._-]+(copy( \(?\d+\)?)?|backup|bak|old|orig)| \(copy\))(?=(\.\w+)*$)"
    r"|(?<![^/])(copy of |(backups?|bak|old)/)"
)
_NUMBERED_COPY = re.compile(r" ?\(\d+\)(?=(\.\w+)*$)")
_ABOUT_THE_DATA = re.compile(r"(readme|licen[cs]e|attribution|notice|sources)(\.\w+)?", re.I)
_SPLIT = re.compile(r"(?<![a-z])(train|test|val|valid|validation|dev|eval)(?:ing)?(?![a-z])")
_KEY = re.compile(rb"\s*(-----BEGIN [A-Z ]*PRIVATE KEY|PuTTY-User-Key-File)")
_DATA_SUFFIXES = {*ROW_SUFFIXES, *readers.DOCUMENT_SUFFIXES, ".doc", ".epub", ".ods", ".odt"}
_DATA_SUFFIXES |= {".ppt", ".pptx", ".rtf", ".xls", ".xlsm", ".zip"}
_MOST_NAMED = 20

_LOG, _BACKUP = "a log", "a backup"
_UNREADABLE, _NO_READER = "unreadable", "a format with no reader"
# A file that is left out for one of these reasons may well be data, so the user is warned.
_REMEDIES = {
    _UNREADABLE: "Check its permissions, or where the link leads",
    _NO_READER: "Unpack it, or save it as .docx, .xlsx, PDF or UTF-8 text",
}


class Listing:
    """The paths below a folder, each with the reason to leave it out, or None if it is data."""

    def __init__(self, root: Path, options: DataOptions) -> None:
        self.root, self._options = root, options
        self.reasons: dict[Path, str | None] = {}
        self.splits: tuple[str, ...] = ()

    def paths(self, reason: str | None = None) -> list[Path]:
        """Return the data files in order of name, or the paths that are left out for a reason."""
        return [path for path, its_reason in self.reasons.items() if its_reason == reason]

    def add_files(self, paths: Iterable[Path]) -> None:
        """Judge each file by its name, and then by its content."""
        files = sorted(paths, key=lambda path: path.parts)
        self.reasons |= {path: _litter(path, self.root) for path in files}
        # Where there is nothing else, logs or backups must be what was meant.
        for wanted in ([None], [_LOG, _BACKUP]):
            tried = [path for path in files if self.reasons[path] in wanted]
            require_within_reach(self.root, tried, self._options)
            self.reasons |= {path: _content_fault(path, self._options.encoding) for path in tried}
            if self.paths():
                break

    def leave_out(self, reason: str, applies: Callable[[Path], object]) -> None:
        self.reasons |= dict.fromkeys(filter(applies, self.paths()), reason)

    def left_out(self) -> dict[str, str]:
        """Return the names that were left out, as one line for each reason."""
        names = defaultdict(list)
        for path, reason in sorted(self.reasons.items()):
            if reason:
                slash = "/" * os.path.isdir(path)
                names[reason].append(path.relative_to(self.root).as_posix() + slash)
        return {reason: listed(group) for reason, group in names.items()}

    def report(self) -> list[str]:
        """Log what was left out, and return warnings about what may be data. Raises if much is."""
        files, warnings = self.paths(), []
        are_images_used = not files or any(suffix_of(file.name) in ROW_SUFFIXES for file in files)
        for reason, names in self.left_out().items():
            if remedy := _REMEDIES.get(reason):
                warnings.append(f"left out of its folder, as {reason}: {names}. {remedy}")
            elif reason != IMAGE or not are_images_used:
                log.info(f"{self.root}: left out, as {reason}: {names}")
        lost = sum(reason in _REMEDIES for reason in self.reasons.values())
        total = lost + len(files or self.paths(IMAGE))
        if lost > self._options.max_broken * total and not self._options.as_is:
            raise DataError(
                f"{self.root}: {lost:,} of {total:,} files that may be data cannot be read."
                + "".join(f"\n  {warning[0].upper()}{warning[1:]}." for warning in warnings),
                "To go on without them, add --as-is.",
            )
        return warnings


def list_folder(folder: Path, options: DataOptions) -> Listing:
    """Return the data files of one split in a folder and its subfolders."""
    listing, found, entered = Listing(folder, options), [], [folder.resolve()]
    for parent, folders, names in os.walk(folder, followlinks=True):
        found += [Path(parent, name) for name in names]
        folders.sort()
        for path in [Path(parent, name) for name in folders]:
            reason = _litter(path, folder)
            if not reason and not os.access(path, os.R_OK | os.X_OK):
                reason = _UNREADABLE
            if not reason and path.is_symlink():
                require_within_reach(folder, [path], options)
                real = path.resolve()
                if any(real.is_relative_to(one) or one.is_relative_to(real) for one in entered):
                    reason = "a link to what is read already"
                else:
                    entered.append(real)
            if reason:
                listing.reasons[path] = reason
                folders.remove(path.name)
    listing.add_files(found)

    rows = [path for path in listing.paths() if suffix_of(path.name) in ROW_SUFFIXES]
    others = [path for path in listing.paths() if not _ABOUT_THE_DATA.fullmatch(path.name)]
    holds_rows = any(map(is_surely_data, rows)) or (rows and others == rows)
    if holds_rows or (listing.paths(IMAGE) and not others):
        listing.leave_out("about the data", lambda path: _ABOUT_THE_DATA.fullmatch(path.name))
        listing.leave_out("a script beside rows", lambda path: is_code(path.name))
    if shards := {p for p in rows if suffix_of(p.name) in readers.FORMATS["HDF5"].suffixes}:
        listing.leave_out("beside shards", lambda path: path not in shards)
    splits = _splits(listing.paths(), folder, options.split or "train")
    listing.splits = tuple(splits)
    listing.leave_out("of another split", lambda path: path not in splits[options.split or "train"])
    return listing


def list_matches(pattern: Path, matches: list[Path], options: DataOptions) -> Listing:
    """Return the data files among the matches of a pattern."""
    root = next(folder for folder in pattern.parents if not re.search(r"[*?\[]", str(folder)))
    listing, files = Listing(root, options), []
    reason_for = cache(lambda folder: _litter(folder, root))
    for path in matches:
        folders = [root / name for name in path.relative_to(root).parents[-2::-1]]
        if outer := next(filter(reason_for, folders), None):
            listing.reasons[outer] = reason_for(outer)
        elif not path.is_dir():
            files.append(path)
        elif "**" not in pattern.parts:
            listing.reasons[path] = "a folder"
    listing.add_files(files)
    return listing


def require_within_reach(folder: Path, paths: Iterable[Path], options: DataOptions) -> None:
    """Raise if a link among a folder's paths leads out of the folder. A broken link is harmless."""
    reach = Reach.of(folder, options.data_root)
    if outside := [path for path in paths if not reach.allows(path) and os.path.exists(path)]:
        link, target = outside[0], outside[0].resolve()
        problem = f"{link} is a link that leads out of the data's folder, to {target}."
        raise DataError(problem, reach.remedy_for(*outside))


def is_surely_data(path: Path) -> bool:
    """Return whether a file's name says that it holds rows, so that a fault in it is an error."""
    return suffix_of(path.name) in ROW_SUFFIXES - SETTINGS_SUFFIXES or path.stem == "qna"


def is_our_output(folder: Path) -> bool:
    """Return whether a folder is a run, an export, an adapter or prepared data."""
    # A run that was copied without its hidden files is known by its tokens.
    marks = (".tunesmith-run", f"tokens/train/{store.INDEX}", "tunesmith-export.json")
    is_marked = any(os.path.exists(folder / mark) for mark in (*marks, "adapter_config.json"))
    return is_marked or (os.path.exists(folder / store.INDEX) and store.is_a_store(folder))


def listed(names: list[str]) -> str:
    """Return paths as one line. Many files of one type in a folder are given as a count."""
    groups = defaultdict(list)
    for name in names:
        path = PurePosixPath(name)
        folder = f"{path.parts[0]}/**/" if len(path.parts) > 1 else ""
        groups[f"{folder}*{'/' if name.endswith('/') else path.suffix}"].append(name)
    return ", ".join(
        f"{pattern} ({len(group):,})" if len(group) > _MOST_NAMED else ", ".join(group)
        for pattern, group in groups.items()
    )


def _splits(files: list[Path], folder: Path, asked: str) -> dict[str, set[Path]]:
    """Return the files of each split. Training on a dataset's test rows would be a leak."""
    names = {path: path.relative_to(folder).as_posix().lower() for path in files}
    # A held-out file is named as a training file is, apart from the split's word and any numbers.
    words = {path: set(_SPLIT.findall(name)) for path, name in names.items()}
    stems = {path: _SPLIT.sub("", re.sub(r"\d|\.[^/]*$", "", name)) for path, name in names.items()}
    trained = {stems[path] for path in files if words[path] == {"train"}}
    splits: dict[str, set[Path]] = {"train": set()}
    for path in files:
        held_out = words[path] - {"train"} if stems[path] in trained else set()
        splits.setdefault(min(held_out, default="train"), set()).add(path)
    word = re.compile(rf"(?<![a-z]){re.escape(asked.lower())}(?![a-z])")
    splits.setdefault(asked, {path for path in files if word.search(names[path])})
    return splits


def _litter(path: Path, root: Path) -> str | None:
    """Return why the name of a file or folder below `root` shows that it is not data."""
    if path.name.startswith("."):
        return "hidden"
    if _SYSTEM_NAME.fullmatch(path.name):
        return "the system's"
    if os.path.isdir(path):
        if path.name in _TOOL_FOLDERS or os.path.exists(path / "pyvenv.cfg"):
            return "a tool's"
        return "tunesmith's own" if is_our_output(path) else None
    if _LOG_NAME.fullmatch(path.name):
        return _LOG
    return _BACKUP if BACKUP_NAME.fullmatch(path.name) or _is_a_copy(path, root) else None


def _is_a_copy(path: Path, root: Path) -> bool:
    """Return whether a file is named as a copy of another that is there too."""
    name = path.relative_to(root).as_posix()
    if _COPY.search(name) and os.path.exists(root / _COPY.sub("", name)):
        return True
    original = root / _NUMBERED_COPY.sub("", name)  # `faq (1).csv` may as well be the next part
    are_files = original != path and path.is_file() and original.is_file()
    return are_files and filecmp.cmp(path, original, shallow=False)


def _content_fault(path: Path, encoding: str | None) -> str | None:
    """Return why a file's content is not data."""
    if not (path.is_file() and os.access(path, os.R_OK)):
        return _UNREADABLE
    file = File(str(path), encoding)
    if _KEY.match(file.start):
        return "a private key"
    if is_our_page(file.start):
        return "tunesmith's own"
    if readers.is_readable(file):
        return None
    if file.suffix in readers.IMAGE_SUFFIXES:
        return IMAGE
    if file.suffix == ".zip" and _is_unpacked(path):
        return "unpacked already"
    return _NO_READER if file.suffix in _DATA_SUFFIXES else "binary"


def _is_unpacked(archive: Path) -> bool:
    """Return whether a zip archive's files stand beside it, or in a folder of its name."""
    with suppress(zipfile.BadZipFile), zipfile.ZipFile(archive) as opened:
        names = [name for name in opened.namelist() if not name.startswith("__MACOSX")]
        places = (archive.parent, archive.with_suffix(""))
        return any(all(os.path.exists(place / name) for name in names) for place in places)
    return False
