"""Reading JSONL and JSON a record at a time. The content decides which of the two a file is.

Arrays are scanned with the standard decoder. ijson cannot take its place: it respells `1e5`,
refuses NaN, raw tabs and trailing commas, and names no line for an error.
"""

import json
import re
from collections import deque
from collections.abc import Iterator
from itertools import islice
from typing import IO

from tunesmith.data.readers import json_values, records
from tunesmith.data.readers.files import File
from tunesmith.data.readers.json_values import JsonText, parse, parsed
from tunesmith.data.readers.lines import numbered_lines, too_long
from tunesmith.data.readers.records import (
    Doubt,
    Hints,
    LimitError,
    Notice,
    Record,
    Records,
    Unreadable,
)
from tunesmith.errors import DataError

__all__ = ["JsonText", "parse", "parsed", "read_json", "splits_in"]

MAX_WHOLE_VALUES = 4 * 10**6  # in an object of columns, rows or splits, which is read whole

# Between records: the byte-order marks of joined files, commas, comments and Markdown's fences.
_BETWEEN = re.compile(r"(?:[\s\ufeff,]+|(?://|#|```)[^\n]*)*+")
_OPENS_A_LIST = re.compile(r'\[|\{\s*"(data|records|rows)"\s*:\s*\[(?=\s*\{)')
_HELD_OUT = re.compile(r"(?i)test|val|dev")
_BLOCK = 2**20
_LOOKAHEAD = 2**12


def read_json(file: File, hints: Hints) -> Records:
    """Yield the rows of a JSONL file unparsed, or those of a JSON file parsed."""
    if _has_a_record_to_a_line(file):
        with file.text() as text:
            for number, line in numbered_lines(text, file.name):
                if not _BETWEEN.fullmatch(line):
                    yield Record(number, JsonText(line), len(line))
        return
    with file.text() as text:
        scanner = _Scanner(text, file.name, hints)
        rows = records.with_shared_fields(scanner.rows(), _fields_after_the_rows(file, hints))
        yield from records.numbered(rows)
        yield from scanner.notices


def splits_in(file: File, hints: Hints) -> list[str]:
    """Return the names of the lists of rows that a file wraps."""
    if _has_a_record_to_a_line(file):
        return []
    with file.text() as text:
        scanner = _Scanner(text, file.name, hints)
        next(scanner.rows(), None)
        return scanner.splits


def _fields_after_the_rows(file: File, hints: Hints) -> dict[object, object]:
    """Return the fields that follow an array which is read as a stream, in a pass of their own."""
    with file.text() as text:
        scanner = _Scanner(text, file.name, hints)
        if scanner.opens_a_wrapper():
            deque(scanner.rows(), maxlen=0)
        return scanner.later_fields


def _has_a_record_to_a_line(file: File) -> bool:
    """Return whether a file is JSONL, judging by a few lines, since the first may be broken."""
    with file.text() as text:
        starts = iter(lambda: text.readline(records.MAX_CHARACTERS), "")
        lines = islice((line for line in starts if not _BETWEEN.fullmatch(line)), 8)
        first = next(lines, "")
        if len(first) >= records.MAX_CHARACTERS or not (second := next(lines, "")):
            return False
        first = first.strip()
        if first.startswith("["):
            return isinstance(parsed(JsonText(first)), list)
        if _is_an_object(first):
            return True
        if first.endswith(tuple("{[,:")):  # it opens one value that goes on over many lines
            return False
        last = second
        for line in lines:
            last = line
        return _is_an_object(second) or _is_an_object(last)


def _is_an_object(line: str) -> bool:
    return isinstance(parsed(JsonText(line)), dict)


class _Scanner:
    """Reads values through a window, so that an array of any size takes little memory."""

    def __init__(self, text: IO[str], name: str, hints: Hints) -> None:
        self._text, self._name, self._hints = text, name, hints
        self._window, self._at, self._lines_before = "", 0, 0
        self._has_repeats = False
        self.splits: list[str] = []
        self.notices: list[Notice] = []
        self.later_fields: dict[object, object] = {}  # those that follow a wrapped array

    def opens_a_wrapper(self) -> bool:
        return self._peek() == "{" and bool(_OPENS_A_LIST.match(self._window, self._at))

    def rows(self) -> Iterator[object]:
        """Yield the rows of an array, of a wrapped array, or of objects that follow one another."""
        for row in self._rows():
            if self._has_repeats:
                is_known = isinstance(row, dict) and self._hints.is_header(row)
                row = json_values.with_repeats_lifted(row)
                row = row if is_known else json_values.repeated_key_in(row) or row
            yield row

    def _rows(self) -> Iterator[object]:
        while self._peek():
            if opening := _OPENS_A_LIST.match(self._window, self._at):
                self._at = opening.end()
                self.splits += filter(None, opening.groups())
                while self._peek() != "]":
                    yield self._value(records.MAX_VALUES)
                self._at += 1
                if opening[1]:
                    yield from self._other_fields(opening[1])
                continue
            value = json_values.unwrapped(self._value(MAX_WHOLE_VALUES))
            if _is_a_row(value, self._hints):
                yield value
                continue
            self.splits += (splits := records.splits_of(value, self._hints))
            if splits and (repeated := json_values.repeated_key_in(value)):
                yield repeated
            yield from records.rows_of(value, self._hints)

    def _other_fields(self, wrapper: str) -> Iterator[Unreadable]:
        """Pass over the fields that follow a wrapped array, and report any that holds rows."""
        while self._peek() != "}":
            key = self._value(records.MAX_VALUES)
            if self._peek() != ":":
                raise self._invalid(self._at, "expecting ':' delimiter")
            self._at += 1
            self._peek()
            value = self._value(MAX_WHOLE_VALUES)
            first = value[0] if isinstance(value, list) and records.are_rows(value) else ()
            self.later_fields[str(key)] = value
            if key == wrapper:
                yield Unreadable(f"`{key}` stands twice in one object, and the second is not read")
            elif self._hints.is_header(first):
                kind = Notice if _HELD_OUT.search(str(key)) else Doubt
                self.notices.append(kind(f"only `{wrapper}` is read, and `{key}` holds rows too"))
        self._at += 1

    def _peek(self) -> str:
        """Return the first character of the next value, or nothing at the end of the file."""
        while True:
            end = _BETWEEN.match(self._window, self._at).end()  # type: ignore[union-attr]
            if len(self._window) - end > _LOOKAHEAD or not self._widen():
                self._at = end
                return self._window[end : end + 1]

    def _value(self, limit: int) -> object:
        """Return the next value. One of over `limit` values is refused before it is built."""
        try:
            if len(self._window) - self._at > 2 * _BLOCK:
                self._take_in(limit)
            try:
                value, self._at, self._has_repeats = json_values.decode(self._window, self._at)
            except json.JSONDecodeError:
                self._take_in(limit)
                value, self._at, self._has_repeats = json_values.decode(self._window, self._at)
            return value
        except json.JSONDecodeError as error:
            raise self._invalid(error.pos, json_values.describe(error)) from None
        except LimitError as error:
            problem, remedy = str(error), "Write the rows as JSONL, or as one array of small rows."
        except (RecursionError, ValueError):
            problem = "it is nested too deeply, or holds a number with thousands of digits"
            remedy = "Remove that record."
        where = f"{self._name}, line {self._line(self._at)}"
        raise DataError(f"{where}: a record cannot be read: {problem}.", remedy)

    def _take_in(self, limit: int) -> None:
        """Widen the window until it holds the whole of the next value."""
        while True:
            try:
                end = json_values.end_of(self._window, self._at)
                return json_values.check_size(self._window[self._at : end], limit)
            except json.JSONDecodeError as error:
                if "Unterminated" not in error.msg and len(self._window) - error.pos >= _LOOKAHEAD:
                    raise
                json_values.check_size(self._window[self._at :], limit)
                if not self._widen():
                    raise

    def _widen(self) -> bool:
        held = len(self._window) - self._at
        if (room := records.MAX_CHARACTERS + 2 * _LOOKAHEAD - held) <= 0:
            raise too_long(self._name, self._line(self._at))
        if more := self._text.read(min(max(_BLOCK, held), room)):
            self._lines_before = self._line(self._at) - 1
            self._window, self._at = self._window[self._at :] + more, 0
        return bool(more)

    def _invalid(self, place: int, problem: str) -> DataError:
        return DataError(
            f"{self._name}, line {self._line(place)}: not valid JSON: {problem}.",
            "Mend that line. A file holds one array of records, or one to a line.",
        )

    def _line(self, place: int) -> int:
        return self._lines_before + self._window.count("\n", 0, place) + 1


def _is_a_row(value: object, hints: Hints) -> bool:
    if not (isinstance(value, dict) and hints.is_header(value)):
        return False
    return any(isinstance(item, str) for item in value.values())
