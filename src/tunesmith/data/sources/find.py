"""What the user called DATA, as a list of sources that can be named, fingerprinted and read."""

import logging
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from itertools import chain, groupby, islice
from pathlib import Path
from typing import Any

from tunesmith import storage
from tunesmith.config import DataOptions, Settings
from tunesmith.data.formats.messages import holds_turns
from tunesmith.data.formats.rows import RowFormats
from tunesmith.data.readers import binary_format
from tunesmith.data.readers.files import File
from tunesmith.data.sources import objects, streams
from tunesmith.data.sources.named import sources_named
from tunesmith.data.sources.reach import Reach
from tunesmith.data.sources.source import MapRecord, Source, mapped, spooled, with_notices
from tunesmith.errors import DataError

log = logging.getLogger(__name__)

PathLike = str | os.PathLike[str]
Data = PathLike | Iterable[Any]
"""A file, folder, pattern or Hub id; records, a data frame or a dataset; or a list of those."""

_NAMED = re.compile(r"([^=/\\]+)=(.+)")
_NO_SPLIT = "it has no split {!r}, so --split has no effect"
_NO_SUBSET = "it has no subset or sheet {!r}, so --subset has no effect"
_UNUSED = "its split {0!r} is not used. To measure on it, add --eval-split {0}"
_VALIDATION = ("validation", "valid", "val", "dev", "eval")
_VALIDATION_BATCHES = 64  # a published split can be far larger than a run needs


def find_sources(
    data: Data | None, options: DataOptions | None = None, map_record: MapRecord | None = None
) -> list[Source]:
    """Return the sources that DATA names. A file that is not there raises DataError at once."""
    options, parts, sources = options or DataOptions.parse({}), _parts(data), []
    for part, item in enumerate(parts):
        if isinstance(item, str | os.PathLike):
            with storage.explained(os.fspath(item)[:200], "then run the command again"):
                found = sources_named(os.fspath(item), options)
        else:
            name = "<records>" if len(parts) == 1 else f"<records {part + 1}>"
            reach = Reach.of(Path.cwd(), options.data_root).with_roots(*objects.caches())
            source = objects.source_of(item, name, RowFormats(options).hints)
            found = [replace(source, folder=reach)]
        sources += [replace(source, part=part) for source in _warn_of_idle_options(found, options)]
    return [_mapped(source, map_record, options) for source in sources] if map_record else sources


def require_sources(
    data: Data | None, options: DataOptions | None = None, map_record: MapRecord | None = None
) -> list[Source]:
    """Return the sources that DATA names, of which there must be at least one."""
    if sources := find_sources(data, options, map_record):
        return sources
    raise DataError("No data was given.", "Name a file, a folder or a dataset after the model.")


def find_run_sources(
    data: Data | None, eval_data: Data | None, asked: Settings, map_record: MapRecord | None = None
) -> tuple[list[Source], list[Source], Settings]:
    """Return the sources to train on, those to hold out, and settings that name any such split."""
    data = _parts(data) if isinstance(data, Iterator) else data  # it may be read twice
    choosing = asked if eval_data is None else asked.replace(eval_fraction=0)
    sources = find_training_sources(data, choosing, map_record)
    split = _validation_split(sources, choosing)
    if split != asked.evaluation.split:
        batches = asked.evaluation.batches or _VALIDATION_BATCHES
        asked = asked.replace(eval_split=split, eval_batches=batches)
        log.info(f"The data's split {split!r} is held out.")
    return sources, find_eval_sources(data, eval_data, asked, map_record), asked


def find_training_sources(
    data: Data | None, asked: Settings, map_record: MapRecord | None = None
) -> list[Source]:
    """Return the sources to train on. A stream is represented by its first window."""
    parts, options = _parts(data), asked.reading
    if not (parts and (asked.data.stream or any(map(objects.is_a_stream, parts)))):
        whole = data if isinstance(data, Mapping) else parts  # in a list, it would be one row
        return _warn_of_unused_splits(require_sources(whole, options, map_record), asked)
    if len(parts) > 1:
        remedy = "Mix them first, as with `datasets.interleave_datasets`."
        raise DataError("A stream cannot be trained beside other data.", remedy)
    source = streams.open_stream(parts[0], RowFormats(options).hints, map_record)
    return _warn_of_unused_splits(_warn_of_idle_options([source], options), asked)


def find_eval_sources(
    data: Data | None, eval_data: Data | None, asked: Settings, map_record: MapRecord | None = None
) -> list[Source]:
    """Return the held-out sources. `eval_split` alone names another split of the training data."""
    split = asked.evaluation.split
    held_out = asked.replace(split=split or asked.data.split)
    if split and eval_data is None:
        eval_data = data
    if split and eval_data is data and (asked.data.stream or objects.is_a_stream(data)):
        (start,) = _require_split(find_training_sources(data, held_out, map_record), split)
        return [replace(start, stream=None, given=None, notices=())]  # its first window will do
    sources: list[Source] = []
    are_splits = eval_data is data and isinstance(data, Mapping)  # and not named sets
    for label, item in [("", data)] if are_splits else _labelled(eval_data):
        first_part = sources[-1].part + 1 if sources else 0
        for one in find_sources([item] if _is_data(item) else item, held_out.reading, map_record):
            given = f"{label}={one.given}" if label and one.given else one.given
            part = first_part + one.part
            sources.append(replace(one, part=part, label=label, given=given, split=split))
    if eval_data is data:
        return _require_split(sources, split)
    # `split` and `subset` were given for the training data, and need not apply here.
    inherited = (_NO_SPLIT.format(asked.data.split), _NO_SUBSET.format(asked.data.subset))
    return [replace(s, notices=tuple(n for n in s.notices if n not in inherited)) for s in sources]


def as_given(sources: list[Source]) -> list[str] | None:
    """Return each DATA by name, if all of them can be named in a config file."""
    parts = {source.part: source.given for source in sources}.values()
    return [given for given in parts if given] if parts and all(parts) else None


def _labelled(data: Data | None) -> list[tuple[str, Any]]:
    """Return each evaluation set with its name: the key of a dict, or NAME in `NAME=DATA`."""
    names_columns = RowFormats(DataOptions.parse({})).hints.is_header
    if isinstance(data, Mapping) and not objects.holds_rows(data) and not names_columns(data):
        return [(str(name), part) for name, value in data.items() for part in _parts(value)]
    found = []
    for item in _parts(data):
        is_text = isinstance(item, str) and not os.path.exists(item)  # noqa: PTH110
        named = _NAMED.fullmatch(item) if is_text else None
        found.append((named[1], named[2]) if named else ("", item))
    return found


def _parts(data: Data | None) -> list[Any]:
    """Return each DATA. A list is several only if each item is a name, or holds rows."""
    if data is None:
        return []
    if isinstance(data, Iterator):  # of records, or of paths as `Path.glob` gives
        first = list(islice(data, 1))
        data = chain(first, data)
        if all(isinstance(item, str | os.PathLike) for item in first):
            data = list(data)
    if isinstance(data, set):
        data = sorted(data, key=str)
    return list(data) if isinstance(data, list | tuple) and all(map(_is_data, data)) else [data]


def _is_data(item: object) -> bool:
    is_a_chat = isinstance(item, list) and holds_turns(item[:1])
    return isinstance(item, str | os.PathLike) or (objects.holds_rows(item) and not is_a_chat)


def _warn_of_idle_options(sources: list[Source], options: DataOptions) -> list[Source]:
    """Warn if `split` or `subset` chooses nothing in one DATA."""
    first, notices = sources[0], []
    if (first.given or "").startswith("hf://"):  # which refuses what it does not have
        return sources
    if options.split not in (None, "train", *first.splits):
        notices.append(_NO_SPLIT.format(options.split))
    files = [source.path for source in sources if source.path and source.heading is None]
    if options.subset and not any(binary_format(File(path)) == "xlsx" for path in files):
        notices.append(_NO_SUBSET.format(options.subset))
    return with_notices(sources, notices)


def _validation_split(sources: list[Source], asked: Settings) -> str | None:
    """Return the split to hold out: the one asked for, or else one that every DATA sets aside."""
    evaluation = asked.evaluation
    is_settled = evaluation.split or evaluation.data or evaluation.fraction is not None
    if is_settled or _trained_split(asked) != "train":
        return evaluation.split
    shared = set.intersection(*({*source.splits} for source in sources))
    return next((name for name in _VALIDATION if shared >= {"train", name}), None)


def _trained_split(asked: Settings) -> str:
    return (asked.data.split or "train").partition("[")[0]  # as in train[:100]


def _warn_of_unused_splits(sources: list[Source], asked: Settings) -> list[Source]:
    trained, held_out, warned = _trained_split(asked), _validation_split(sources, asked), []
    for _, group in groupby(sources, lambda source: source.part):
        part = list(group)
        splits = part[0].splits if trained in part[0].splits else ()
        unused = [name for name in splits if name not in (trained, held_out)]
        warned += with_notices(part, list(map(_UNUSED.format, unused)))
    return warned


def _require_split(sources: list[Source], split: str | None) -> list[Source]:
    """Refuse to take the training rows themselves for the held-out split."""
    for source in sources:
        if _NO_SPLIT.format(split) in source.notices:
            raise DataError(
                f"{source.name} has no split {split!r} to hold out.",
                "Name the held-out rows with --eval-data instead, or leave --eval-split out.",
            )
    return sources


def _mapped(source: Source, function: MapRecord, options: DataOptions) -> Source:
    """Return a source whose records have been through the user's `map_record`."""
    if source.prepared:
        raise DataError(f"{source.name} is tokenised already.", "Give map_record to `prepare`.")
    if source.heading is not None or source.is_a_dump:
        raise DataError(
            f"{source.name} is source code.", "Leave map_record out, or add code=False."
        )
    found = replace(source, notices=()).read(RowFormats(options).hints)
    rows = spooled(mapped(found, function, source.name))
    return replace(source, path=None, given=None, rows=rows)
