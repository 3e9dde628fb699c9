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

_SPELLABLE = (datetime.date, datetime.time, datetime.timedelta, decimal.Decimal)


class Record(NamedTuple):
    """One row of data, before its fields are given a meaning."""

    row: int  # from 1: a line of JSONL, a spreadsheet's row, or a place in a list
    value: object
    size: int  # about how many characters it holds
    where: str = ""  # its sheet or its entry, if the number alone would not find it
    stored: Mapping[str, object] | None = None  # with `Hints.verbatim`: each cell as written


class Notice(str):
    """Something that the user should know about how a file was read."""


class Doubt(Notice):
    """A sign that a file would be misread, with its remedy. It stops the reading unless `as_is`."""


class DoubtError(DataError):
    """A file that is probably data cannot be read until it is mended, or a flag says how."""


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
    is_broken: bool = True  # False if it was left out on purpose
    remains: Mapping[str, str] = field(default_factory=dict, compare=False)  # its likely fields


@dataclass(frozen=True, slots=True)
class Passage:
    """A stretch of a document that is too long to hold whole."""

    text: str
    is_first: bool
    is_last: bool


@dataclass(frozen=True, slots=True)
class Hints:
    """The options that a reader needs."""

    is_header: Callable[[Iterable[str]], bool]  # whether these fields make a row that can train
    subset: str | None = None
    split: str | None = None
    encoding: str | None = None
    as_is: bool = False  # read what is hidden or in doubt, like everything else
    verbatim: bool = False  # the rows will be written out again, so keep blank ones, and `stored`


Records = Iterator[Record | Notice]


class LimitError(Exception):
    """A row is past one of the limits, or cannot be held without losing part of it."""


def record_of(row: int, value: object, where: str = "") -> Record:
    """Return a record that holds a copy of any value. Raises LimitError if it is past a limit."""
    copier = _Copier(lambda spelled: spelled)
    return Record(row, copier.copy(value, 0), copier.characters, where)


def as_json(value: object) -> Any:
    """Return a copy that is made of JSON's types alone."""
    return _Copier(lambda spelled: spelled.value).copy(value, 0)


def for_a_function(value: object) -> Any:
    """Return a copy for the user's code. Its numbers compare as numbers, and keep their digits."""
    return _Copier(_typed).copy(value, 0)


def _typed(spelled: Spelled) -> object:
    if json.dumps(spelled.value) == spelled:
        return spelled.value
    is_decimal = isinstance(spelled.value, float) and re.fullmatch(r"-?[\d.]+(e.\d*)?", spelled)
    return _Decimal(spelled) if is_decimal else str(spelled)


class _Decimal(float):
    """A float that prints as it was written."""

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


@dataclass(slots=True)
class _Copier:
    """Copies any value into plain types, and counts it against the limits on a row."""

    convert: Callable[[Spelled], object]
    characters: int = 0
    values: int = 0

    def copy(self, value: object, depth: int) -> Any:
        self.values += 1
        if self.values > MAX_VALUES:
            raise LimitError(f"it holds over {MAX_VALUES:,} values")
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
            raise LimitError(f"it is nested too deeply (over {MAX_DEPTH} levels)")
        if isinstance(value, Mapping):
            return {str(key): self.copy(item, depth + 1) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self.copy(item, depth + 1) for item in value]
        if isinstance(value, np.ndarray | np.generic):  # as pandas holds what came from Arrow
            return self.copy(without_nulls(value.tolist()), depth + 1)
        if isinstance(value, Unreadable):
            return value
        if isinstance(value, LimitError):  # a parser left it in place of a value
            raise value
        if isinstance(value, (*_SPELLABLE, _Decimal)):
            return str(value)
        if text := os.fspath(value) if isinstance(value, os.PathLike) else as_data_url(value):
            return self.copy(text, depth)
        return {"type": type(value).__name__}  # harmless in a field that is not used
