"""From the name of a file, a folder, a pattern, a URL or a Hub dataset to its sources."""
# `os.path` answers where `Path` raises: for too long a name, or for one like `~name.csv`.
# ruff: noqa: PTH100, PTH110, PTH111, PTH112, PTH113, PTH207, PTH208

import glob
import logging
import os
import re
from dataclasses import replace
from pathlib import Path

from tunesmith import remote, storage
from tunesmith.config import DataOptions, suggest
from tunesmith.data import readers, store
from tunesmith.data.code import dumps, languages, trees
from tunesmith.data.formats.rows import RowFormats
from tunesmith.data.readers import records
from tunesmith.data.readers.files import File
from tunesmith.data.readers.records import Record, Unreadable
from tunesmith.data.sources import folders, objects
from tunesmith.data.sources.reach import Reach, named_roots
from tunesmith.data.sources.source import RowSet, Source, with_notices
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
    path = Path(os.path.expanduser(name))
    is_an_example = path.parent == Path("examples") and os.path.isfile(EXAMPLES / path.name)
    if is_an_example and not os.path.exists(path):
        log.info(f"{name} is not here, so the example that comes with tunesmith is read.")
        path = EXAMPLES / path.name
    if os.path.isfile(path):
        return _within(path.parent, _file(path, options), options, path.absolute())
    if os.path.isdir(path):
        return _within(path, _folder(path, options), options, path.absolute())
    if os.path.exists(path):
        raise DataError(f"{name} is a pipe or a device.", "Save the data to a file, and name that.")
    if glob.has_magic(name) and len(name) < 4096:
        return _matches(path, options)
    if hub_id := remote.hub_id_of(name):
        url = name if name.startswith("hf://") else f"hf://datasets/{hub_id}"
        source = objects.load_dataset(url, name, RowFormats(options).hints)
        # It has no folder here, so its rows may name no file of the user's.
        reach = Reach(Path.cwd()).with_roots(*objects.caches(), *named_roots(options.data_root))
        return [replace(source, given=url, folder=reach)]
    raise no_such_file(name)


def no_such_file(name: str) -> DataError:
    """Return the error for DATA that is not on disk, and is not surely on the Hub."""
    path = Path(os.path.expanduser(name))
    remedy = f"Check the path; the working folder is {Path.cwd()}."
    if os.path.isdir(path.parent):
        guess = suggest(path.name, os.listdir(path.parent))
        remedy = guess if guess.startswith("Did") else remedy
    if name.count("/") == 1 and name[0].isalnum() and not path.suffix:
        remedy += f" If it is on the Hugging Face Hub, write hf://datasets/{name[:200]}"
    return DataError(f"{name[:200]}: no such file.", remedy)


def _within(root: Path, sources: list[Source], options: DataOptions, given: Path) -> list[Source]:
    """Let each source's rows name the files under `root`, counting from their own file's folder."""
    roots, placed = Reach.of(root, options.data_root).roots, []
    for source in sources:
        folder = Path(source.path).parent if source.path else root.absolute()
        placed.append(replace(source, given=str(given), folder=Reach(folder, roots)))
    return placed


def _fetched(url: str, options: DataOptions) -> list[Source]:
    shown, copy = remote.shown(url), remote.download(url)
    if copy is None:
        raise DataError(f"{shown}: there is no file there.", "Check the URL.")
    base = re.sub(r"/[^/]*[*?\[].*", "", shown.rstrip("/")) if copy.is_dir() else shown
    given = url if shown == url else None  # a link's query may be a secret
    sources = sources_named(str(copy), options)
    return [replace(one, name=one.name.replace(str(copy), base), given=given) for one in sources]


def _file(path: Path, options: DataOptions) -> list[Source]:
    if _are_code([path], options) and not _is_a_dump(path, options):
        return _loose_code([path])
    source = replace(_data_file(path, options), is_optional=False)
    if options.split or _A_SPLITS_KEY.search(File(str(path)).start):  # or it is parsed for nothing
        return [replace(source, splits=_splits_in([source], options))]
    return [source]


def _matches(pattern: Path, options: DataOptions) -> list[Source]:
    matches = sorted(map(Path, glob.glob(str(pattern), recursive=True)), key=lambda p: p.parts)
    listing = folders.list_matches(pattern, matches, options)
    if not (files := listing.paths()):
        problem = f"{str(pattern)[:200]}: no file matches.{_left_out(listing)}"
        raise DataError(problem, f"The working folder is {Path.cwd()}.")
    found = _loose_code(files) if _are_code(files, options) else _data_files(files, options)
    splits = _splits_in(found, options) if options.split else ()
    found = [replace(source, splits=splits) for source in with_notices(found, listing.report())]
    return _within(listing.root, found, options, Path(glob.escape(str(Path.cwd())), pattern))


def _folder(path: Path, options: DataOptions) -> list[Source]:
    if store.is_a_store(path):
        return [Source(str(path), prepared=store.TokenStore(path))]
    names = storage.contents(path)
    if "dataset_dict.json" in names or names >= {"state.json", "dataset_info.json"}:
        folders.require_within_reach(path, path.rglob("*"), options)
        return [objects.load_dataset(str(path), str(path), RowFormats(options).hints)]
    if options.code or (options.code is None and trees.is_a_tree(path)):
        if files := trees.files_in(path):
            return list(map(_code_file, files))
        raise DataError(f"{path}: no file in it can be read as data.", "Name another folder.")
    listing = folders.list_folder(path, options)
    found = [replace(one, splits=listing.splits) for one in _data_files(listing.paths(), options)]
    found = found or _image_folder(path, listing.paths(folders.IMAGE), options.split)
    if not found:
        which = f" of the split {options.split!r}" if options.split else ""
        problem = f"{path}: no file{which} in it can be read as data.{_left_out(listing)}"
        raise DataError(problem, "Name another folder, or the files themselves.")
    return with_notices(found, listing.report())


def _image_folder(folder: Path, images: list[Path], split: str | None) -> list[Source]:
    """Make each image a row, with its subfolder as its label. Splits are folders, as `train/`."""
    names, top = [image.relative_to(folder) for image in images], Path(split or "train")
    splits = sorted({name.parts[0] for name in names if name.parent.parts})
    if split in (None, "train") and "train" not in splits:
        top, splits = Path(), []
    rows = [
        {"file_name": name.as_posix()} | ({} if name.parent == top else {"label": name.parent.name})
        for name in names
        if name.is_relative_to(top)
    ]
    fingerprint = storage.digest(str(folder.absolute()), rows)
    row_set = RowSet(fingerprint, len(str(rows)), lambda: records.numbered(rows))
    return [Source(str(folder), rows=row_set, splits=tuple(splits))] if rows else []


def _splits_in(sources: list[Source], options: DataOptions) -> tuple[str, ...]:
    files = [s.path for s in sources if s.path and s.heading is None and not s.is_a_dump]
    hints = RowFormats(options).hints
    return tuple(dict.fromkeys(split for file in files for split in readers.splits_in(file, hints)))


def _left_out(listing: folders.Listing) -> str:
    return "".join(f"\n  Left out, as {why}: {names}" for why, names in listing.left_out().items())


def _are_code(files: list[Path], options: DataOptions) -> bool:
    most_are = 2 * sum(languages.is_code(file.name) for file in files) > len(files)
    return most_are if options.code is None else options.code


def _loose_code(files: list[Path]) -> list[Source]:
    """Return source files that are in no tree, each headed by its path from the working folder."""
    paths, here = [Path(os.path.abspath(file)) for file in files], Path.cwd()
    names = [p.relative_to(here).as_posix() if p.is_relative_to(here) else p.name for p in paths]
    return list(map(_code_file, trees.judged(map(trees.TreeFile, files, names))))


def _code_file(file: trees.TreeFile) -> Source:
    """Return a source file. One that is left out still has a row, to be counted and listed."""
    name = str(file.path)
    if file.left_out is None:
        return Source(name, str(file.path.absolute()), is_optional=True, heading=file.heading)
    record = Record(1, Unreadable(f"left out, as {file.left_out}", is_broken=False), 0)
    rows = RowSet(storage.digest(file.left_out), 0, lambda: iter([record]))
    return Source(name, rows=rows, is_optional=True)


def _data_files(files: list[Path], options: DataOptions) -> list[Source]:
    """Return the sources in a listing. Code among documents is still read as code."""
    code = [file for file in files if _are_code([file], options)]
    others = [_data_file(file, options) for file in files if not _are_code([file], options)]
    return others + _loose_code(code)


def _data_file(file: Path, options: DataOptions) -> Source:
    if is_a_dump := _is_a_dump(file, options):
        log.info(f"{file} holds a codebase, and is read as code. For plain text, add --no-code.")
    is_optional = not folders.is_surely_data(file)
    return Source(str(file), str(file.absolute()), is_optional=is_optional, is_a_dump=is_a_dump)


def _is_a_dump(file: Path, options: DataOptions) -> bool:
    return options.code is not False and dumps.is_a_dump(str(file), options.encoding)
