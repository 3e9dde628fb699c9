"""DATA of unknown length, read as numbered windows of rows that can each be found again."""

import copy
import io
import json
import logging
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from tunesmith import remote
from tunesmith.data.readers import json_files, records
from tunesmith.data.readers.files import row_too_large, suffix_of
from tunesmith.data.readers.records import Hints, Record, Records, Unreadable
from tunesmith.data.sources import named, objects
from tunesmith.data.sources.source import MapRecord, RowSet, Source, mapped, spooled
from tunesmith.errors import DataError, TunesmithError, gist

# A window ends with the row that reaches either size. They decide the order, so never change them.
WINDOW_ROWS, WINDOW_CHARACTERS = 4096, 2**23

_BLANK = Unreadable("it is blank")

State = dict[str, Any] | None
Reading = tuple[Iterator[Any], Callable[[], State]]  # rows, and how to ask where they have got to


@dataclass(frozen=True, slots=True)
class Place:
    """Where a window begins."""

    number: int = 0
    epoch: int = 0
    row: int = 0  # how many rows come before the window in this epoch
    state: State = None  # the dataset's own, with which it can skip those rows unread
    fingerprint: str | None = None  # of its rows, once they have been read


class Window(NamedTuple):
    place: Place
    rows: RowSet
    after: Place


@dataclass(frozen=True, slots=True)
class Stream:
    """Rows that are read while training, from any place that an earlier window has reached."""

    name: str
    open: Callable[[State], Reading]
    map_record: MapRecord | None = None
    on_ray: bool = False

    def windows(self, place: Place) -> Iterator[Window]:
        """Yield windows from `place` on, without end. The first must match its fingerprint."""
        # A shuffled dataset's state leaves out its buffer, and only the rows can show that.
        for state in [place.state, None] if place.state else [None]:
            try:
                found = self._windows(place, state)
                first = next(found)
                if place.fingerprint in (None, first.place.fingerprint):
                    yield first
                    yield from found
            except TunesmithError:
                raise
            except Exception as error:  # the user's own code may run in a dataset
                raise DataError(
                    f"{self.name} cannot be read on: {type(error).__name__}: {gist(error)}.",
                    "Mend that. A run that has begun goes on from there with `resume`.",
                ) from error
        raise DataError(
            f"{self.name} gives other rows from row {place.row + 1:,} on than it did before.",
            "A stream must repeat its order: give its shuffle a seed, and leave its files as "
            "they are.",
        )

    def _windows(self, place: Place, state: State) -> Iterator[Window]:
        while True:
            rows, tell = self.open(state)
            found = records.numbered(islice(rows, 0 if state else place.row, None), place.row + 1)
            while taken := _one_window(found):
                window: Records = iter(taken)
                if self.map_record:
                    window = mapped(window, self.map_record, self.name)
                row_set = spooled(window, self.on_ray)
                after = Place(place.number + 1, place.epoch, taken[-1].row, _as_json(tell()))
                yield Window(replace(place, fingerprint=row_set.fingerprint), row_set, after)
                place = after
            if not place.row:
                raise DataError(f"{self.name}: it has no rows.", "Name another dataset or split.")
            place, state = Place(place.number, place.epoch + 1), None


def open_stream(data: Any, hints: Hints, map_record: MapRecord | None) -> Source:
    """Return the source for a Ray or streaming dataset, a Hub id, or JSONL or Parquet files."""
    name, given = "<stream>", None
    if isinstance(data, str | os.PathLike):
        name = os.fspath(data)
        data, given = _load(name, hints)
    elif not objects.is_a_stream(data):
        problem = "This data is in memory, so it cannot be streamed."
        raise DataError(problem, "Leave `stream` out, or give a streaming dataset.")
    data, splits = objects.choose_split(data, name, hints)
    opener = partial(_open_dataset, data)
    if isinstance(data, str):
        opener = partial(_open_lines, data, hints.encoding or "utf-8")
    stream = Stream(name, opener, map_record, objects.is_on_ray(data))
    first = next(stream.windows(Place())).rows
    given = None if map_record else given
    return Source(name, rows=first, given=given, stream=stream, splits=splits)


def _load(name: str, hints: Hints) -> tuple[Any, str]:
    """Return a streaming dataset or a pattern of JSONL files, and a name for it from any folder."""
    if remote.is_url(name) and remote.Remote(name).url != name.rstrip("/"):
        raise DataError("A link with a query cannot be streamed.", "Leave --stream out.")
    where = name if "://" in name else str(Path(os.path.expanduser(name)).absolute())  # noqa: PTH111
    if suffix_of(name) in (".jsonl", ".ndjson"):
        return where, where
    import datasets

    with objects.explained(name):
        if suffix_of(name) == ".parquet":
            return datasets.load_dataset("parquet", data_files=where, streaming=True), where
        if remote.is_url(name) or Path(where).exists():
            remedy = "Name a Hub dataset, or JSONL or Parquet files, as `folder/*.jsonl` in quotes."
            raise DataError(f"{name} cannot be streamed.", remedy)
        hub_id = (remote.hub_id_of(name) or "").removeprefix("datasets/")
        if not hub_id:
            raise named.no_such_file(name)
        dataset = datasets.load_dataset(hub_id, hints.subset, streaming=True)
        return dataset, f"hf://datasets/{hub_id}"


def _open_lines(pattern: str, encoding: str, state: State) -> Reading:
    """Read JSONL files. `datasets` would turn text into dates, and stop at a broken row."""
    import fsspec

    place = dict(state or {"file": 0, "byte": 0})

    def rows() -> Iterator[object]:
        for closed in fsspec.open_files(pattern, compression="infer")[place["file"] :]:
            with closed as file:
                if place["byte"]:
                    file.seek(place["byte"])
                lines = io.BufferedReader(file, 2**20)
                while line := lines.readline(records.MAX_CHARACTERS + 1):
                    if len(line) > records.MAX_CHARACTERS:
                        raise row_too_large(closed.path)
                    place["byte"] += len(line)
                    yield _parsed(line, encoding)
            place.update(file=place["file"] + 1, byte=0)

    return rows(), place.copy


def _parsed(line: bytes, encoding: str) -> object:
    try:
        return json_files.parse(line.decode(encoding)) if line.strip() else _BLANK
    except UnicodeDecodeError:
        return Unreadable(f"it is not valid {encoding.upper()}; name its encoding with --encoding")


def _open_dataset(dataset: Any, state: State) -> Reading:
    from tunesmith.data.readers.columnar import class_features, with_class_names

    if objects.is_on_ray(dataset):  # which has no state, and is read up to the place
        return objects.rows_on_ray(dataset), dict
    dataset = copy.copy(dataset)
    dataset.__dict__ = dict(vars(dataset))  # else shared, and it would begin at `state` ever after
    if state:
        # It warns of a lost shuffle buffer, which `Stream.windows` makes up for.
        logger = logging.getLogger("datasets.iterable_dataset")
        logger.addFilter(lambda record: "shuffle buffer" not in record.getMessage())
        dataset.load_state_dict(state)
    features = class_features(dataset.features.arrow_schema) if dataset.features else {}
    rows = (with_class_names(row, features) for row in dataset)
    return map(records.without_nulls, rows), dataset.state_dict


def _one_window(found: Iterator[Record]) -> list[Record]:
    taken, size = [], 0
    for record in (record for record in found if record.value is not _BLANK):
        taken.append(record)
        size += record.size
        if len(taken) == WINDOW_ROWS or size >= WINDOW_CHARACTERS:
            break
    return taken


def _as_json(state: State) -> State:
    try:
        return json.loads(json.dumps(state)) or None
    except (TypeError, ValueError):
        return None
