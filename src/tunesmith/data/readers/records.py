"""What readers yield, and the limits on one row."""

import datetime
import decimal
import json
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

import numpy as np

from tunesmith.errors import DataError
from tunesmith.vision.decoding import as_data_url

MAX_CHARACTERS = 2**26
MAX_VALUES = 10**6
MAX_DEPTH = 100

_DEEP = f"it is nested too deeply (over {MAX_DEPTH} levels)"
_FOR_EACH_ROW = {"context", "instruction", "instructions", "system", "system_prompt", "tools"}
_SPELLABLE = (datetime.date, datetime.time, datetime.timedelta, decimal.Decimal)


class Record(NamedTuple):
    row: int  # from 1: a line of JSONL, a spreadsheet's row, or a place in a list
    value: object
    size: int  # about how many characters it holds
    where: str = ""  # its sheet or its entry, if the number alone would not find it
    stored: Mapping[str, object] | None = None  # with `Hints.verbatim`, where `value` loses any


class Notice(str):
    """Something that the user should know about how a file was read."""


class Doubt(Notice):
    """A sign that a file would be misread, with its remedy. It stops the reading unless `as_is`."""


class DoubtError(DataError):
    """A file that may well be data is not read until it is mended, or a flag says how."""


class Spelled(str):
    """A number, flag or date as it was written: an answer of 4.50 is not 4.5."""

    __slots__ = ("value",)
    value: object

    @classmethod
    def of(cls, text: str, value: object) -> Self:
        spelled = cls(text)
        spelled.value = value
        return spelled


@dataclass(frozen=True, slots=True)
class Unreadable:
    """Stands for a record or a field that could not be read."""

    reason: str
    is_broken: bool = True  # or it was left out on purpose
    remains: Mapping[str, str] = field(default_factory=dict, compare=False)  # its likely fields


@dataclass(frozen=True, slots=True)
class Passage:
    """A stretch of a document that is too long to hold whole."""

    text: str
    is_first: bool
    is_last: bool


@dataclass(frozen=True, slots=True)
class Hints:
    """What a reader may need to know of the user's wishes."""

    is_header: Callable[[Iterable[str]], bool]  # whether these fields make a row that can train
    subset: str | None = None
    split: str | None = None
    encoding: str | None = None
    as_is: bool = False  # read what is hidden or in doubt, like everything else
    verbatim: bool = False  # the rows will be written out again, so keep blank ones, and `stored`


Records = Iterator[Record | Notice]


class LimitError(Exception):
    """A row is past one of the limits."""


def too_many_values(limit: int) -> str:
    return f"it holds over {limit:,} values"


def record_of(row: int, value: object, where: str = "") -> Record:
    """Return a record that holds a copy of any value. Raises LimitError if it is past a limit."""
    copier = _Copier(lambda spelled: spelled)
    return Record(row, copier.copy(value, 0), copier.characters, where)


def as_json(value: object) -> Any:
    """Return a copy that is made of JSON's types alone."""
    return _Copier(lambda spelled: spelled.value).copy(value, 0)


def for_a_function(value: object) -> Any:
    """Return a copy whose numbers can be compared, and keep their spelling if handed back."""
    return _Copier(_typed).copy(value, 0)


def _typed(spelled: Spelled) -> object:
    if json.dumps(spelled.value) == spelled:
        return spelled.value
    return (
        _Decimal(spelled)
        if re.fullmatch(r"-?[\d.]+(e.\d*)?", spelled) and isinstance(spelled.value, float)
        else str(spelled)
    )


class _Decimal(float):
    def __init__(self, text: str) -> None:
        self._text = str.__str__(text)

    def __str__(self) -> str:
        return self._text


def numbered(values: Iterable[object], first: int = 1) -> Iterator[Record]:
    """Yield a record for each value. One that is past a limit is unreadable."""
    for row, value in enumerate(values, first):
        try:
            yield record_of(row, value)
        except LimitError as error:
            yield Record(row, Unreadable(str(error)), 0)


def without_nulls(value: object) -> object:
    """Drop the null keys that column storage adds to give all nested objects the same fields."""
    if isinstance(value, dict):
        return {key: without_nulls(item) for key, item in value.items() if item is not None}
    if isinstance(value, list | np.ndarray):
        return [without_nulls(item) for item in value]
    return value


def rows_of(value: object, hints: Hints) -> list[Any]:
    """Return the rows of a list, of an object that wraps one, or of an object of columns."""
    if not isinstance(value, Mapping):
        return value if isinstance(value, list) else [value]
    if lists := splits_of(value, hints):
        if len(lists) == 1 or (hints.split or "train") in lists:
            rows = lists.get(hints.split or "train") or next(iter(lists.values()))
            return list(with_shared_fields(rows, value))
        names = ", ".join(map(str, lists))
        return [Unreadable(f"it holds several lists of rows ({names}); name one with --split")]
    if not hints.is_header(value):
        if are_rows(rows := list(value.values())) and all(map(hints.is_header, rows)):
            return rows
        if _is_pandas_split(value):
            return [dict(zip(value["columns"], cells, strict=True)) for cells in value["data"]]
    columns = list(value.values())
    if _are_labelled(columns):
        # By label and not by position, so that a missing cell cannot shift the others.
        labels = dict.fromkeys(label for column in columns for label in column)
        if len(labels) * len(columns) <= 2 * sum(map(len, columns)):
            return [{name: cells.get(label) for name, cells in value.items()} for label in labels]
    if all(map(_is_column, columns)) and len(set(map(len, columns))) == 1:
        return [dict(zip(value, cells, strict=True)) for cells in zip(*columns, strict=True)]
    return [value]


def splits_of(value: object, hints: Hints) -> dict[str, list[Any]]:
    """Return the lists of rows that an object wraps, by name. A row's own lists do not count."""
    if not isinstance(value, Mapping) or hints.is_header(value):
        return {}
    lists = {key: item for key, item in value.items() if are_rows(item)}
    if len(lists) > 1:
        lists.pop("tools", None)  # which the rows share
    return {} if any(_is_part_of_a_row(*entry) for entry in lists.items()) else lists


def with_shared_fields(rows: Iterable[object], wrapper: Mapping[Any, object]) -> Iterator[object]:
    """Give each row that lacks them the fields beside its list that are meant for every row."""
    shared = {
        name: item
        for name, item in wrapper.items()
        if item and item is not rows and str(name).lower() in _FOR_EACH_ROW
    }
    for row in rows:
        if shared and isinstance(row, Mapping):
            own = {str(name).lower() for name, item in row.items() if item}
            if any(map(_opens_with_a_system_turn, row.values())):
                own |= {"system", "system_prompt"}
            row = {**row, **{k: item for k, item in shared.items() if str(k).lower() not in own}}
        yield row


def _opens_with_a_system_turn(turns: Any) -> bool:
    return are_rows(turns) and "system" in (turns[0].get("role"), turns[0].get("from"))


def _is_part_of_a_row(name: object, items: list[Any]) -> bool:
    """Return whether a list holds the turns of one chat, or the segments of one document."""
    first = items[0].keys()
    is_a_turn = first & {"role", "from"} and first & {"content", "value", "parts"}
    return bool(is_a_turn) or (name == "segments" and first == {"label", "text"})


def _is_pandas_split(value: Mapping[Any, Any]) -> bool:
    """Return whether this is a table as `to_json(orient="split")` writes it."""
    names, rows = value.get("columns"), value.get("data")
    return (
        isinstance(names, list)
        and isinstance(rows, list)
        and all(isinstance(name, str) for name in names)
        and len(set(names)) == len(names)
        and all(isinstance(cells, list) and len(cells) == len(names) for cells in rows)
    )


def are_rows(items: object) -> bool:
    """Return whether this is a list of one or more objects."""
    return (
        isinstance(items, list) and bool(items) and all(isinstance(row, Mapping) for row in items)
    )


def _are_labelled(columns: list[Any]) -> bool:
    """Return whether these are columns as pandas writes them: each maps the index to its cells."""
    if not are_rows(columns):
        return False
    index = columns[0].keys()
    is_shared = min(len(columns), len(index) - 1) > 1 and all(c.keys() == index for c in columns)
    return is_shared or all(str(label).isdigit() for column in columns for label in column)


def _is_column(cells: object) -> bool:
    return isinstance(cells, list) and not any(isinstance(cell, Mapping) for cell in cells)


@dataclass(slots=True)
class _Copier:
    convert: Callable[[Spelled], object]
    characters: int = 0
    values: int = 0

    def copy(self, value: object, depth: int) -> Any:
        self.values += 1
        if self.values > MAX_VALUES:
            raise LimitError(too_many_values(MAX_VALUES))
        if isinstance(value, str):
            self.characters += len(value)
            if self.characters > MAX_CHARACTERS:
                raise LimitError(f"it is longer than {MAX_CHARACTERS:,} characters")
            if isinstance(value, Spelled):
                return self.convert(value)
            return str.__str__(value)  # an enum's value, and not its name
        if value is None or type(value) in (bool, int, float):
            return value
        if depth >= MAX_DEPTH:
            raise LimitError(_DEEP)
        if isinstance(value, Mapping):
            return {str(key): self.copy(item, depth + 1) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self.copy(item, depth + 1) for item in value]
        if isinstance(value, np.ndarray | np.generic):  # as pandas holds what came from Arrow
            return self.copy(without_nulls(value.tolist()), depth + 1)
        if isinstance(value, Unreadable):
            return value
        if isinstance(value, (*_SPELLABLE, _Decimal)):
            return str(value)
        if text := os.fspath(value) if isinstance(value, os.PathLike) else as_data_url(value):
            return self.copy(text, depth)
        return {"type": type(value).__name__}  # harmless in a field that is not used
