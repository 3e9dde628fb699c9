"""From the name of a file, a folder, a pattern, a URL or a Hub dataset to its sources."""

import glob
import logging
import os
import re
from dataclasses import replace
from pathlib import Path

from tunesmith import remote, storage
from tunesmith.config import DataOptions
from tunesmith.data import store
from tunesmith.data.code import dumps, languages, trees
from tunesmith.data.formats.rows import RowFormats
from tunesmith.data.readers import splits_in
from tunesmith.data.readers.files import File
from tunesmith.data.readers.records import Record, Unreadable
from tunesmith.data.sources import folders, image_folders, objects
from tunesmith.data.sources.objects import Rows
from tunesmith.data.sources.reach import Reach, named_roots
from tunesmith.data.sources.source import Source, noting
from tunesmith.data.store import TokenStore
from tunesmith.errors import DataError

log = logging.getLogger(__name__)

EXAMPLES = Path(__file__).parents[2] / "examples"  # in an installed wheel

_A_SPLITS_KEY = re.compile(rb'\b(train|val|valid|validation|dev|eval|test)"?\s*:')


def sources_named(name: str, options: DataOptions) -> list[Source]:
    """Return the sources that a name stands for. Only what is surely a Hub id goes to the Hub."""
    if not name.strip():
        raise DataError("The data's name is empty.", "Name a file, a folder or a dataset.")
    if remote.is_url(name):
        return _fetched(name, options)
    path = _local(name)
    # Path's own tests fail on text that is too long for a name.
    if os.path.isfile(path):  # noqa: PTH113
        return _within(path.parent, _file(path, options), options, str(path.absolute()))
    if os.path.isdir(path):  # noqa: PTH112
        return _within(path, _folder(path, options), options, str(path.absolute()))
    if os.path.exists(path):  # noqa: PTH110
        raise DataError(f"{name} is a pipe or a device.", "Save the data to a file, and name that.")
    if glob.has_magic(name) and len(name) < 4096:
        return _matching(path, options)
    if hub_id := remote.hub_id_of(name):
        url = name if name.startswith("hf://") else f"hf://datasets/{hub_id}"
        rows = objects.load_dataset(url, RowFormats(options).hints)
        # It has no folder here, so its rows may name no file of the user's.
        reach = Reach(Path.cwd()).with_roots(*objects.caches(), *named_roots(options.data_root))
        return [Source(name, rows=rows, given=url, splits=rows.splits, folder=reach)]
    raise objects.no_such_file(name)


def _local(name: str) -> Path:
    """Return the path that a name means. `examples/NAME` may be a file in the package."""
    path = Path(os.path.expanduser(name))  # noqa: PTH111 (Path's own raises on ~name.csv)
    example = EXAMPLES / path.name
    is_missing = path.parent == Path("examples") and not os.path.exists(path)  # noqa: PTH110
    if is_missing and os.path.isfile(example):  # noqa: PTH113
        log.info(f"{name} is not here, so the example that comes with tunesmith is read.")
        return example
    return path


def _within(root: Path, sources: list[Source], options: DataOptions, given: str) -> list[Source]:
    """Let each source's rows name the files under `root`, counting from their own file's folder."""
    roots = Reach.of(root, options.data_root).roots
    return [
        replace(
            s, given=given, folder=Reach(Path(s.path).parent if s.path else root.absolute(), roots)
        )
        for s in sources
    ]


def _fetched(url: str, options: DataOptions) -> list[Source]:
    shown = remote.shown(url)
    if (copy := remote.download(url)) is None:
        raise DataError(f"{shown}: there is no file there.", "Check the URL.")
    base = re.sub(r"/[^/]*[*?\[].*", "", shown.rstrip("/")) if copy.is_dir() else shown
    return [
        replace(
            source, name=source.name.replace(str(copy), base), given=url if shown == url else None
        )
        for source in sources_named(str(copy), options)
    ]


def _file(path: Path, options: DataOptions) -> list[Source]:
    if _are_code([path], options) and not _is_a_dump(path, options):
        return _loose_code([path])
    source = replace(_found(path, options), is_optional=False)
    if options.split or _A_SPLITS_KEY.search(File(str(path)).start):  # or it is parsed for nothing
        return [replace(source, splits=_splits_in([source], options))]
    return [source]


def _matching(pattern: Path, options: DataOptions) -> list[Source]:
    matches = sorted(map(Path, glob.glob(str(pattern), recursive=True)))  # noqa: PTH207
    listing = folders.list_matches(pattern, matches, options)
    if not (files := listing.files):
        raise DataError(
            f"{str(pattern)[:200]}: no file matches.{_left_out(listing)}",
            f"The working folder is {Path.cwd()}.",
        )
    found = _loose_code(files) if _are_code(files, options) else _all_found(files, options)
    splits = _splits_in(found, options) if options.split else ()
    found = [replace(source, splits=splits) for source in noting(found, listing.report())]
    return _within(listing.root, found, options, str(Path(glob.escape(str(Path.cwd())), pattern)))


def _folder(path: Path, options: DataOptions) -> list[Source]:
    if store.is_a_store(path):
        return [Source(str(path), prepared=TokenStore(path))]
    names = storage.contents(path)
    if "dataset_dict.json" in names or names >= {"state.json", "dataset_info.json"}:
        folders.require_within_reach(path, path.rglob("*"), options)
        rows = objects.load_dataset(str(path), RowFormats(options).hints)
        return [Source(str(path), rows=rows, splits=rows.splits)]
    if options.code or (options.code is None and trees.is_a_tree(path)):
        if entries := trees.entries_of(path):
            return list(map(_code, entries))
        raise DataError(f"{path}: no file in it can be read as data.", "Name another folder.")
    listing = folders.list_folder(path, options)
    if listing.files:
        found = _all_found(listing.files, options)
        splits = tuple(listing.splits)
    elif images := image_folders.rows_of(path, listing.images, options.split):
        found, splits = [Source(str(path), rows=images)], images.splits
    else:
        which = f" of the split {options.split!r}" if options.split else ""
        raise DataError(
            f"{path}: no file{which} in it can be read as data.{_left_out(listing)}",
            "Name another folder, or the files themselves.",
        )
    return [replace(source, splits=splits) for source in noting(found, listing.report())]


def _splits_in(sources: list[Source], options: DataOptions) -> tuple[str, ...]:
    files = [s.path for s in sources if s.path and s.heading is None and not s.is_a_dump]
    hints = RowFormats(options).hints
    return tuple(dict.fromkeys(split for file in files for split in splits_in(file, hints)))


def _left_out(listing: folders.Listing) -> str:
    return "".join(f"\n  Left out, as {why}: {names}" for why, names in listing.left_out().items())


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
    others = sorted({*files} - {*code}, key=lambda file: file.parts)
    return [*(_found(file, options) for file in others), *_loose_code(code)]


def _found(file: Path, options: DataOptions) -> Source:
    if is_a_dump := _is_a_dump(file, options):
        log.info(f"{file} holds a codebase, and is read as code. For plain text, add --no-code.")
    is_optional = not folders.is_surely_data(file)
    return Source(str(file), str(file.absolute()), is_optional=is_optional, is_a_dump=is_a_dump)


def _is_a_dump(file: Path, options: DataOptions) -> bool:
    return options.code is not False and dumps.is_one(str(file), options.encoding)
