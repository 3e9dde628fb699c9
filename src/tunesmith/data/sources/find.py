"""What the user called DATA, as a list of sources that can be named, fingerprinted and read."""

import glob
import hashlib
import os
import re
from collections.abc import Container, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import chain, islice
from pathlib import Path
from typing import Any

from tunesmith import remote, storage
from tunesmith.config import DataOptions, Settings, suggest
from tunesmith.data import store
from tunesmith.data.code import languages, trees
from tunesmith.data.formats.content import Code
from tunesmith.data.formats.messages import holds_turns
from tunesmith.data.formats.rows import RowFormats
from tunesmith.data.readers import (
    DOCUMENT_SUFFIXES,
    ROW_SUFFIXES,
    has_subsets,
    read_file,
    splits_in,
)
from tunesmith.data.readers.files import File, suffix_of
from tunesmith.data.readers.json_files import parsed
from tunesmith.data.readers.records import Hints, Notice, Record, Records, Unreadable
from tunesmith.data.sources import folders, image_folders, objects, streams
from tunesmith.data.sources.objects import MapRecord, Rows
from tunesmith.data.sources.streams import Stream
from tunesmith.data.store import TokenStore
from tunesmith.errors import DataError

PathLike = str | os.PathLike[str]
Data = PathLike | Iterable[Any]
"""A file, folder, pattern or Hub id; records, a data frame or a dataset; or a list of those."""

RECORDS = "<records>"

_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_NAMED = re.compile(r"([^=/\\]+)=(.+)")
_NO_SPLIT = "it has no split {!r}, so --split has no effect"
_NO_SUBSET = "it has no subset or sheet {!r}, so --subset has no effect"
_FILE_SUFFIXES = ROW_SUFFIXES | DOCUMENT_SUFFIXES


@dataclass(frozen=True, slots=True)
class Source:
    """A file, a folder of prepared data, or rows."""

    name: str
    path: str | None = None
    prepared: TokenStore | None = None
    rows: Rows | None = None
    given: str | None = None  # its DATA, in a form that works from any folder
    part: int = 0  # which DATA that is
    label: str = ""  # the name of its evaluation set
    is_optional: bool = False
    heading: str | None = None  # if it is source code, its path within its tree
    stream: Stream | None = None  # of which `rows` are only the start
    notices: tuple[str, ...] = ()  # warnings about its DATA as a whole

    @property
    def size(self) -> int:
        return self.rows.size if self.rows else Path(str(self.path)).stat().st_size

    @property
    def folder(self) -> Path:
        """Where the paths in its rows count from: its file's folder, or else the working one."""
        own = Path(self.path or self.name).absolute()
        return own.parent if os.path.isfile(own) else own if os.path.isdir(own) else Path.cwd()  # noqa: PTH112, PTH113

    def fingerprint(self) -> str:
        return self.rows.fingerprint if self.rows else fingerprint_of(str(self.path))

    def read(self, hints: Hints) -> Records:
        """Yield the records. An optional file that fails before any sound row gives a notice."""
        yield from map(Notice, self.notices)
        may_fail = self.is_optional
        try:
            for record in self._records(hints):
                # One sound row makes it data.
                if may_fail and not (isinstance(record, Notice) or self.heading):
                    value = parsed(record.value)
                    may_fail = not (isinstance(value, dict) and hints.is_header(value))
                yield record
        except DataError as error:
            problem = error.problem.replace(self._file, self.name)
            if not may_fail:
                raise DataError(problem, error.remedy) from error.__cause__
            yield Notice(f"it is not used. {problem}")

    @property
    def _file(self) -> str:
        return str(self.path) if self.path and remote.is_url(self.name) else self.name

    def _records(self, hints: Hints) -> Records:
        if self.rows:
            yield from self.rows.read()
        elif self.heading is None:
            yield from read_file(self._file, hints)
        else:
            with File(self._file, hints.encoding).text(keep_line_ends=True) as stream:
                text = stream.read()
            yield Record(1, Code(self.heading, text), len(text))


def find_sources(
    data: Data | None, options: DataOptions | None = None, map_record: MapRecord | None = None
) -> list[Source]:
    """Return the sources that DATA names. A file that is not there raises DataError at once."""
    options = options or DataOptions.parse({})
    parts = [] if data is None else _parts(data)
    sources = []
    for part, item in enumerate(parts):
        if isinstance(item, str | os.PathLike):
            with storage.explained(os.fspath(item)[:200], "then run the command again"):
                found = _named(os.fspath(item), options)
        else:
            name = RECORDS if len(parts) == 1 else f"<records {part + 1}>"
            hints = RowFormats(options).hints
            found = [Source(name, rows=objects.rows_of(item, name, hints))]
            found = _noting_unused(found, options, objects.splits_in(item, hints))
        sources += [replace(source, part=part) for source in found]
    return [_mapped(source, map_record, options) for source in sources] if map_record else sources


def find_training_sources(
    data: Data | None, asked: Settings, map_record: MapRecord | None = None
) -> list[Source]:
    """Return the sources to train on. A stream is represented by its first window."""
    parts = [] if data is None else _parts(data)
    if not (parts and (asked.stream or any(map(streams.is_one, parts)))):
        return require_sources(parts, asked, map_record)
    if len(parts) > 1:
        raise DataError(
            "A stream is trained on alone.",
            "Mix them first, as with `datasets.interleave_datasets`.",
        )
    stream = streams.open_stream(parts[0], RowFormats(asked).hints, map_record)
    rows = next(stream.windows(streams.Place())).rows
    given = None if map_record else stream.given
    sources = [Source(stream.name, rows=rows, given=given, stream=stream)]
    return sources if stream.has_splits else _noting_unused(sources, asked)


def find_eval_sources(
    data: Data | None, eval_data: Data | None, asked: Settings, map_record: MapRecord | None = None
) -> list[Source]:
    """Return the held-out sources. `eval_split` alone names another split of the training data."""
    options = asked.model_copy(update={"split": asked.eval_split or asked.split})
    if eval_data is None and asked.eval_split:
        eval_data = data
    if asked.eval_split and eval_data is data and (asked.stream or streams.is_one(data)):
        (start,) = find_training_sources(data, options, map_record)  # its first window will do
        return _really_split([replace(start, stream=None, given=None)], asked.eval_split)
    sources: list[Source] = []
    for label, item in _labelled(eval_data):
        part = sources[-1].part + 1 if sources else 0
        sources += [
            replace(s, part=part + s.part, label=label, given=s.given and _label(label, s.given))
            for s in find_sources([item] if _is_data(item) else item, options, map_record)
        ]
    if eval_data is data:
        return _really_split(sources, asked.eval_split)
    # `split` and `subset` were given for the training data, and need not apply here.
    inherited = (_NO_SPLIT.format(asked.split), _NO_SUBSET.format(asked.subset))
    return [replace(s, notices=tuple(n for n in s.notices if n not in inherited)) for s in sources]


def require_sources(
    data: Data | None, options: DataOptions | None = None, map_record: MapRecord | None = None
) -> list[Source]:
    """Return the sources that DATA names, of which there must be one."""
    if sources := find_sources(data, options, map_record):
        return sources
    raise DataError("No data was given.", "Name a file, a folder or a dataset after the model.")


def as_given(sources: list[Source]) -> list[str] | None:
    """Return each DATA by name, if all of them can be named in a config file."""
    parts = {source.part: source.given for source in sources}.values()
    return [given for given in parts if given] if parts and all(parts) else None


def fingerprint_of(path: str) -> str:
    """Return a hash of a file's content, which shows an edit that keeps its size and date."""
    with Path(path).open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _labelled(data: Data | None) -> list[tuple[str, Any]]:
    """Return each evaluation set with its name: the key of a dict, or NAME in `NAME=DATA`."""
    if isinstance(data, Mapping) and not objects.holds_rows(data) and _are_sets(data):
        return [(str(name), part) for name, value in data.items() for part in _parts(value)]
    found = []
    for item in [] if data is None else _parts(data):
        is_text = isinstance(item, str) and not os.path.exists(item)  # noqa: PTH110
        named = _NAMED.fullmatch(item) if is_text else None
        found.append((named[1], named[2]) if named else ("", item))
    return found


def _are_sets(data: Mapping[Any, Any]) -> bool:
    return not RowFormats(DataOptions.parse({})).is_header(data)


def _label(name: str, given: str) -> str:
    return f"{name}={given}" if name else given


def _parts(data: Data) -> list[Any]:
    """Return each DATA. A list is several only if each item is a name, or holds rows."""
    if isinstance(data, Iterator):  # of records, or of paths as `Path.glob` gives
        first = list(islice(data, 1))
        data = chain(first, data)
        if not all(isinstance(item, str | os.PathLike) for item in first):
            return [data]
        data = list(data)
    if isinstance(data, set):
        data = sorted(data, key=str)
    is_several = isinstance(data, list | tuple) and all(map(_is_data, data))
    return list(data) if is_several else [data]  # type: ignore[arg-type]


def _is_data(item: object) -> bool:
    is_a_chat = isinstance(item, list) and holds_turns(item[:1])
    return isinstance(item, str | os.PathLike) or (objects.holds_rows(item) and not is_a_chat)


def _named(name: str, options: DataOptions) -> list[Source]:
    if not name.strip():
        raise DataError("The data's name is empty.", "Name a file, a folder or a dataset.")
    if remote.is_url(name):
        return _fetched(name, options)
    path = Path(name).expanduser()
    given = str(path.absolute())
    if os.path.isfile(path):  # noqa: PTH113 (Path's own test fails on text too long for a name)
        found = _loose_code([path]) if _are_code([path], options) else [Source(str(path), given)]
        return [replace(source, given=given) for source in _noting_unused(found, options)]
    if os.path.isdir(path):  # noqa: PTH112
        return [replace(source, given=given) for source in _folder(path, options)]
    if os.path.exists(path):  # noqa: PTH110
        raise DataError(f"{name} is a pipe or a device.", "Save the data to a file, and name that.")
    if glob.has_magic(name) and len(name) < 4096:
        matches = sorted(map(Path, glob.glob(str(path), recursive=True)))  # noqa: PTH207
        pattern = str(Path(glob.escape(str(Path.cwd())), path))
        listing = folders.list_matches(path, matches, options.encoding)
        if not (files := listing.files):
            raise DataError(
                f"{name[:200]}: no file matches.{_left_out(listing)}",
                f"The working folder is {Path.cwd()}.",
            )
        found = _loose_code(files) if _are_code(files, options) else _all_found(files, options)
        found = _noting(_noting_unused(found, options), listing.report())
        return [replace(source, given=pattern) for source in found]
    is_local = os.path.isdir(path.parent) or suffix_of(name) in _FILE_SUFFIXES  # noqa: PTH112
    if name.startswith("hf://") or (_HUB_ID.fullmatch(name) and not is_local):
        url = name if name.startswith("hf://") else f"hf://datasets/{name}"
        rows = objects.load_dataset(url, RowFormats(options).hints)
        return [Source(name, rows=rows, given=url)]
    remedy = f"Check the path; the working folder is {Path.cwd()}."
    if os.path.isdir(path.parent):  # noqa: PTH112
        guess = suggest(path.name, os.listdir(path.parent))  # noqa: PTH208
        remedy = guess if guess.startswith("Did") else remedy
    raise DataError(f"{name[:200]}: no such file.", remedy)


def _fetched(url: str, options: DataOptions) -> list[Source]:
    shown = remote.shown(url)
    if (copy := remote.download(url)) is None:
        raise DataError(f"{shown}: there is no file there.", "Check the URL.")
    base = re.sub(r"/[^/]*[*?\[].*", "", shown.rstrip("/")) if copy.is_dir() else shown
    return [
        replace(
            source, name=source.name.replace(str(copy), base), given=url if shown == url else None
        )
        for source in _named(str(copy), options)
    ]


def _folder(path: Path, options: DataOptions) -> list[Source]:
    if store.is_a_store(path):
        return _noting_unused([Source(str(path), prepared=TokenStore(path))], options)
    names = storage.contents(path)
    if "dataset_dict.json" in names or names >= {"state.json", "dataset_info.json"}:
        found = [Source(str(path), rows=objects.load_dataset(str(path), RowFormats(options).hints))]
        return _noting_unused(found, options, [options.split] * ("dataset_dict.json" in names))
    if options.code or (options.code is None and trees.is_a_tree(path)):
        if entries := trees.entries_of(path):
            return _noting_unused(list(map(_code, entries)), options)
        raise DataError(f"{path}: no file in it can be read as data.", "Name another folder.")
    listing = folders.list_folder(path, options.split, options.encoding)
    if not listing.files:
        if rows := image_folders.rows_of(path, listing.images, options.split):
            return [Source(str(path), rows=rows)]
        which = f" of the split {options.split!r}" if options.split else ""
        raise DataError(
            f"{path}: no file{which} in it can be read as data.{_left_out(listing)}",
            "Name another folder, or the files themselves.",
        )
    found = _noting_unused(_all_found(listing.files, options), options, [options.split])
    return _noting(found, listing.report())


def _left_out(listing: folders.Listing) -> str:
    return "".join(f"\n  Left out, as {why}: {names}" for why, names in listing.left_out().items())


def _noting(sources: list[Source], notices: list[str]) -> list[Source]:
    """Attach warnings about a whole DATA to the first of its sources."""
    first, *others = sources
    return [replace(first, notices=(*first.notices, *notices)), *others]


def _noting_unused(
    sources: list[Source], options: DataOptions, splits: Container[str | None] = ()
) -> list[Source]:
    """Warn if `split` or `subset` chooses nothing in one DATA, which is known to have `splits`."""
    files = [s.path for s in sources if s.path and s.heading is None]
    hints, notices = RowFormats(options).hints, []
    is_known = options.split in (None, "train") or options.split in splits
    if not (is_known or any(options.split in splits_in(file, hints) for file in files)):
        notices.append(_NO_SPLIT.format(options.split))
    if options.subset and not any(map(has_subsets, files)):
        notices.append(_NO_SUBSET.format(options.subset))
    return _noting(sources, notices)


def _really_split(sources: list[Source], split: str | None) -> list[Source]:
    """Refuse to take the training rows themselves for the held-out split."""
    for source in sources:
        if _NO_SPLIT.format(split) in source.notices:
            raise DataError(
                f"{source.name} has no split {split!r} to hold out.",
                "Name the held-out rows with --eval-data instead, or leave --eval-split out.",
            )
    return sources


def _are_code(files: list[Path], options: DataOptions) -> bool:
    most_are = 2 * sum(languages.is_code(file.name) for file in files) > len(files)
    return most_are if options.code is None else options.code


def _loose_code(files: list[Path]) -> list[Source]:
    """Return source files that are in no tree, each headed by its path from the working folder."""
    paths, here = [Path(os.path.normpath(file.absolute())) for file in files], Path.cwd()
    names = [p.relative_to(here).as_posix() if p.is_relative_to(here) else p.name for p in paths]
    return list(map(_code, trees.judged(map(trees.Entry, files, names))))


def _code(entry: trees.Entry) -> Source:
    """Return a source file. One that is left out still has a row, to be counted and listed."""
    if entry.left_out is None:
        path = str(entry.path.absolute())
        return Source(str(entry.path), path, is_optional=True, heading=entry.heading)
    record = Record(1, Unreadable(f"left out, as {entry.left_out}", is_broken=False), 0)
    rows = Rows(storage.digest(entry.left_out), 0, lambda: iter([record]))
    return Source(str(entry.path), rows=rows, is_optional=True)


def _all_found(files: list[Path], options: DataOptions) -> list[Source]:
    """Return the sources in a listing. Code among documents is still read as code."""
    code = [file for file in files if _are_code([file], options)]
    return [*map(_found, sorted({*files} - {*code}, key=lambda f: f.parts)), *_loose_code(code)]


def _found(file: Path) -> Source:
    return Source(str(file), str(file.absolute()), is_optional=not folders.is_surely_data(file))


def _mapped(source: Source, function: MapRecord, options: DataOptions) -> Source:
    """Return a source whose records have been through the user's `map_record`."""
    if source.prepared:
        raise DataError(f"{source.name} is tokenised already.", "Give map_record to `prepare`.")
    if source.heading is not None:
        raise DataError(
            f"{source.name} is source code.", "Leave map_record out, or add code=False."
        )
    found = replace(source, notices=()).read(RowFormats(options).hints)
    return replace(source, path=None, given=None, rows=objects.mapped(found, function, source.name))
