"""Parsing one JSON value, within the limits on a row and without losing any of it."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from tunesmith.data.readers import records
from tunesmith.data.readers.records import LimitError, Spelled, Unreadable

_STRING = re.compile(r'"(?:[^"\\]++|\\.)*+"?', re.DOTALL)
_OPENS_A_RECORD = re.compile(r'[\s\ufeff]*+"?(?:\[\s*+)?\{\s*+\\?"[^"\n]*"\s*:')


class JsonText(str):
    """A record that is yet to be parsed, by whichever process takes it."""


class JsonNumber(Spelled):
    """A number with a fraction or an exponent, whose spelling is valid JSON."""

    __slots__ = ()


@dataclass(frozen=True, slots=True)
class RepeatedKey(Unreadable):
    """The value of a key that an object gives twice, with different values."""


class _RepeatedKeyError(Exception):
    pass


def _marking_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    for key, value in pairs:
        if key in fields and fields[key] != value and value == value:  # NaN repeats itself too
            value = RepeatedKey(f"`{key}` stands twice in one object, with different values")
        fields[key] = value
    return fields


def _refusing_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(fields := dict(pairs)) < len(pairs):
        raise _RepeatedKeyError
    return fields


def _spelled(text: str) -> Spelled:
    return JsonNumber.of(text, float(text))


# With `strict` off, strings may hold raw tabs and line ends.
_DECODER = json.JSONDecoder(parse_float=_spelled, object_pairs_hook=_refusing_repeats, strict=False)
_MARKING = json.JSONDecoder(parse_float=_spelled, object_pairs_hook=_marking_repeats, strict=False)
_SKIPPING = json.JSONDecoder(parse_float=len, object_pairs_hook=len, strict=False)


def looks_like_json(start: str) -> bool:
    """Return whether a text opens an object or a list of objects, even one encoded twice."""
    return bool(_OPENS_A_RECORD.match(start))


def decode(text: str, start: int = 0) -> tuple[Any, int, bool]:
    """Return the value at `start`, where it ends, and whether it may hold a `RepeatedKey`."""
    try:
        return *_DECODER.raw_decode(text, start), False
    except _RepeatedKeyError:
        return *_MARKING.raw_decode(text, start), True


def end_of(text: str, start: int) -> int:
    """Return where the value at `start` ends, at a fraction of the cost of building it."""
    return _SKIPPING.raw_decode(text, start)[1]


def check_size(text: str, limit: int) -> None:
    """Raise LimitError if the JSON holds over `limit` values, before they fill the memory."""
    if len(text) > limit and _count_values(text) > limit:
        without_strings = _STRING.sub("", text, count=2 * limit)
        if _count_values(without_strings) > limit:
            raise LimitError(records.too_many_values(limit))


def parse(text: str) -> object:
    """Return the one value in a text, or an `Unreadable` that says why there is none."""
    value = _parse_row(text)
    return repeated_key_in(value) or value


def parsed(value: object) -> object:
    """Return a record's value, parsing it if it came as text or was encoded twice."""
    return unwrapped(_parse_row(value) if isinstance(value, JsonText) else value)


def unwrapped(value: object) -> object:
    """Return the record that a string holds if it was encoded twice, and otherwise the value."""
    while isinstance(value, str) and looks_like_json(value):
        inner = _parse_row(value)
        if isinstance(inner, Unreadable) and not value.rstrip().endswith(("}", "]")):
            break  # prose that begins with some JSON
        value = inner
    return value


def repeated_key_in(value: object) -> RepeatedKey | None:
    """Return the mark of a repeated key, if it is the value or one of its fields."""
    fields = value.values() if isinstance(value, dict) else [value]
    return next((field for field in fields if isinstance(field, RepeatedKey)), None)


def with_repeats_lifted(row: object) -> object:
    """Mark each field that holds a repeated key at any depth. An unused one is then harmless."""
    if isinstance(row, dict):
        return {key: _first_repeat(field) or field for key, field in row.items()}
    return _first_repeat(row) or row


def describe(error: json.JSONDecodeError) -> str:
    return error.msg[0].lower() + error.msg[1:].removesuffix(" at")


def _parse_row(text: str) -> object:
    text = text.strip().lstrip("\ufeff").removesuffix(",").strip()
    try:
        check_size(text, records.MAX_VALUES)
        value, end, has_repeats = decode(text)
        if end < len(text):
            raise json.JSONDecodeError("Extra data", text, end)
        if text.count("[") + text.count("{") > records.MAX_DEPTH:
            records.record_of(0, value)
        return with_repeats_lifted(value) if has_repeats else value
    except json.JSONDecodeError as error:
        return Unreadable(f"not valid JSON: {describe(error)} at column {error.colno}")
    except RecursionError:
        return Unreadable("it is nested too deeply")
    except ValueError:
        return Unreadable("it holds a number with thousands of digits")
    except LimitError as error:
        return Unreadable(str(error))


def _count_values(text: str) -> int:
    return sum(map(text.count, ",[{"))


def _first_repeat(value: object) -> RepeatedKey | None:
    waiting = [value]
    while waiting:
        if isinstance(item := waiting.pop(), RepeatedKey):
            return item
        if isinstance(item, Mapping | list):
            waiting += item.values() if isinstance(item, Mapping) else item
    return None
