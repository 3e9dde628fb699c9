"""DATA of unknown length, read as numbered windows of rows that can each be found again."""

import copy
import io
import json
import logging
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from tunesmith import remote
from tunesmith.data.readers import records
from tunesmith.data.readers.files import suffix_of
from tunesmith.data.readers.json_files import parse
from tunesmith.data.readers.records import Hints, Record, Unreadable
from tunesmith.data.sources import objects
from tunesmith.data.sources.objects import MapRecord, Rows
from tunesmith.errors import DataError, TunesmithError, gist

# A window ends with the row that reaches either. They decide the order, so they never change.
WINDOW_ROWS, WINDOW_CHARACTERS = 4096, 2**23

_UNNAMED = "<stream>"
_BLANK = Unreadable("it is blank")

State = dict[str, Any] | None
Reading = tuple[Iterator[Any], Callable[[], State]]  # rows, and how to ask where they have got to


@dataclass(frozen=True, slots=True)
class Place:
    """Where a window begins."""

    number: int = 0
    epoch: int = 0
    row: int = 0  # so many come before it in this epoch
    state: State = None  # the dataset's own, which can skip them without reading
    fingerprint: str | None = None  # of its rows, once they have been read


class Window(NamedTuple):
    place: Place
    rows: Rows
    after: Place


@dataclass(frozen=True, slots=True)
class Stream:
    """Rows that are read while training, from any place that an earlier window has reached."""

    name: str
    open: Callable[[State], Reading]
    map_record: MapRecord | None = None
    given: str | None = None  # its DATA, if it has a name
    on_ray: bool = False
    splits: tuple[str, ...] = ()  # all those that its dataset has

    def windows(self, place: Place) -> Iterator[Window]:
        """Yield windows from `place` on, without end. The first must match its fingerprint."""
        # A shuffled dataset's state leaves out its buffer, and only the rows can show that.
        for state in [place.state, None] if place.state else [None]:
            found = self._windows(place, state)
            first = next(found)
            if place.fingerprint in (None, first.place.fingerprint):
                yield first
                yield from found
        raise DataError(
            f"{self.name} gives other rows from row {place.row + 1:,} on than it did before.",
            "A stream must repeat its order: give its shuffle a seed, and leave its files as "
            "they are.",
        )

    def _windows(self, place: Place, state: State) -> Iterator[Window]:
        while True:
            with self._explained():
                rows, tell = self.open(state)
                found = records.numbered(
                    islice(rows, 0 if state else place.row, None), place.row + 1
                )
                while taken := _one_window(found):
                    rows_read = replace(self._spooled(taken), on_ray=self.on_ray)
                    after = Place(place.number + 1, place.epoch, taken[-1].row, _plain(tell()))
                    yield Window(
                        replace(place, fingerprint=rows_read.fingerprint), rows_read, after
                    )
                    place = after
            if not place.row:
                raise DataError(f"{self.name}: it has no rows.", "Name another dataset or split.")
            place, state = Place(place.number, place.epoch + 1), None

    def _spooled(self, taken: list[Record]) -> Rows:
        if self.map_record:
            return objects.mapped(iter(taken), self.map_record, self.name)
        return objects.spooled(iter(taken))

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except TunesmithError:
            raise
        except Exception as error:  # the user's own code may run in it
            raise DataError(
                f"{self.name} cannot be read on: {type(error).__name__}: {gist(error)}.",
                "Mend that. A run that has begun goes on from there with `resume`.",
            ) from error


def is_one(data: object) -> bool:
    """Return whether DATA is an object that can only be streamed."""
    return objects.is_streaming(data) or objects.is_on_ray(data)


def open_stream(data: Any, hints: Hints, map_record: MapRecord | None) -> Stream:
    """Return a stream of a Ray or streaming dataset, a Hub id, or JSONL or Parquet files."""
    if objects.is_on_ray(data):
        return Stream(_UNNAMED, lambda _: (objects.rows_on_ray(data), dict), map_record, None, True)
    if objects.is_streaming(data):
        dataset = objects.of_split(data, _UNNAMED, hints)
        opener = partial(_open_dataset, dataset)
        return Stream(_UNNAMED, opener, map_record, splits=tuple(objects.splits_in(data, hints)))
    if not isinstance(data, str | os.PathLike):
        raise DataError(
            "This data is in memory, and no stream.",
            "Leave `stream` out, or give a streaming dataset.",
        )
    name = os.fspath(data)
    if remote.is_url(name) and remote.Remote(name).url != name.rstrip("/"):
        raise DataError("A link with a query cannot be streamed.", "Leave --stream out.")
    where = name if "://" in name else str(Path(os.path.expanduser(name)).absolute())  # noqa: PTH111
    if suffix_of(name) in (".jsonl", ".ndjson"):
        return Stream(
            name, partial(_open_lines, where, hints.encoding or "utf-8"), map_record, where
        )
    dataset, given = _load(name, where, hints)
    opener = partial(_open_dataset, objects.of_split(dataset, name, hints))
    return Stream(name, opener, map_record, given, splits=tuple(objects.splits_in(dataset, hints)))


def _load(name: str, where: str, hints: Hints) -> tuple[Any, str]:
    import datasets

    with objects.explained(name):
        if suffix_of(name) == ".parquet":
            return datasets.load_dataset("parquet", data_files=where, streaming=True), where
        if remote.is_url(name) or Path(where).exists():
            raise DataError(
                f"{name} cannot be streamed.",
                "Name a Hub dataset, or JSONL or Parquet files, as `folder/*.jsonl` in quotes.",
            )
        if not (hub_id := (remote.hub_id_of(name) or "").removeprefix("datasets/")):
            raise objects.no_such_file(name)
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
                        raise DataError(
                            f"{closed.path}: a row of over {records.MAX_CHARACTERS:,} bytes.",
                            "Split it into several.",
                        )
                    place["byte"] += len(line)
                    yield _parsed(line, encoding)
            place.update(file=place["file"] + 1, byte=0)

    return rows(), place.copy


def _parsed(line: bytes, encoding: str) -> object:
    try:
        return parse(line.decode(encoding)) if line.strip() else _BLANK
    except UnicodeDecodeError:
        return Unreadable(f"it is not valid {encoding.upper()}; name its encoding with --encoding")


def _open_dataset(dataset: Any, state: State) -> Reading:
    from tunesmith.data.readers.columnar import class_features, with_class_names

    dataset = copy.copy(dataset)
    dataset.__dict__ = dict(vars(dataset))  # else shared, and it would begin at `state` ever after
    if state:
        logging.getLogger("datasets.iterable_dataset").addFilter(_is_news)
        dataset.load_state_dict(state)
    features = class_features(dataset.features.arrow_schema) if dataset.features else {}
    named = (with_class_names(row, features) for row in dataset)
    return map(records.without_nulls, named), dataset.state_dict


def _is_news(record: logging.LogRecord) -> bool:
    """Drop the warning about a lost shuffle buffer, which `Stream.windows` makes up for."""
    return "shuffle buffer" not in record.getMessage()


def _one_window(found: Iterator[Record]) -> list[Record]:
    taken, size = [], 0
    for record in (record for record in found if record.value is not _BLANK):
        taken.append(record)
        size += record.size
        if len(taken) == WINDOW_ROWS or size >= WINDOW_CHARACTERS:
            break
    return taken


def _plain(state: State) -> State:
    try:
        return json.loads(json.dumps(state)) or None
    except (TypeError, ValueError):
        return None
