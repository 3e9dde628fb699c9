"""JSONL and JSON, a record at a time. What the file holds decides which it is."""

import json
import re
from collections.abc import Iterator
from itertools import islice
from typing import IO

from tunesmith.data.readers import records
from tunesmith.data.readers.files import File
from tunesmith.data.readers.lines import numbered_lines, too_long
from tunesmith.data.readers.records import Hints, LimitError, Record, Records, Spelled, Unreadable
from tunesmith.errors import DataError

# Between records: the marks of joined files, commas, comments and Markdown's fences.
_BETWEEN = re.compile(r"(?:[\s\ufeff,]+|(?://|#|```)[^\n]*)*+")
_OPENS_A_RECORD = re.compile(r'[\s\ufeff]*(\[\s*)?\{\s*"[^"\n]*"\s*:')
_OPENS_A_LIST = re.compile(r'\[|\{\s*"(?:data|records|rows)"\s*:\s*\[(?=\s*\{)')
_BLOCK = 2**20
_LOOKAHEAD = 2**12

# Raw tabs and line ends in strings are allowed.
_DECODER = json.JSONDecoder(parse_float=lambda text: Spelled.of(text, float(text)), strict=False)


class JsonText(str):
    """A record that is yet to be parsed, by whichever process takes it."""


def looks_like_json(start: str) -> bool:
    return bool(_OPENS_A_RECORD.match(start))


def read_json(file: File, hints: Hints) -> Records:
    with file.text() as text:
        by_line = _has_a_record_to_a_line(text)
    with file.text() as text:
        if by_line:
            for number, line in numbered_lines(text, file.name):
                if not _BETWEEN.fullmatch(line):
                    yield Record(number, JsonText(line), len(line))
        else:
            yield from records.numbered(_Scanner(text, file.name).rows(hints))


def parsed(value: object) -> object:
    """A record's value, whether or not it came as text."""
    return parse(value) if isinstance(value, JsonText) else value


def parse(text: str) -> object:
    """One value, or why it is unreadable."""
    try:
        value = _DECODER.decode(text.strip().lstrip("\ufeff").removesuffix(","))
        if text.count("[") + text.count("{") > records.MAX_DEPTH:
            records.record_of(0, value)
        return value
    except json.JSONDecodeError as error:
        return Unreadable(f"not valid JSON: {_describe(error)} at column {error.colno}")
    except RecursionError:
        return Unreadable("it is nested too deeply")
    except ValueError:
        return Unreadable("it holds a number with thousands of digits")
    except LimitError as error:
        return Unreadable(str(error))


def _has_a_record_to_a_line(text: IO[str]) -> bool:
    """Looks a few lines in, since the first may be the broken one."""
    starts = iter(lambda: text.readline(records.MAX_CHARACTERS), "")
    lines = []
    for line in islice((line for line in starts if not _BETWEEN.fullmatch(line)), 8):
        lines.append(line.strip())
        if not lines[0].startswith("{") and not line.endswith("\n"):
            break
    if len(lines) < 2:
        return False
    if lines[0].startswith("["):
        return isinstance(parse(lines[0]), list)
    if isinstance(parse(lines[0]), dict):
        return True
    if lines[0].endswith(tuple("{[,:")):  # it opens one value that goes on over many lines
        return False
    return any(isinstance(parse(line), dict) for line in (lines[1], lines[-1]))


class _Scanner:
    """Reads values through a window, so that an array of any size takes little memory."""

    def __init__(self, text: IO[str], name: str) -> None:
        self._text, self._name = text, name
        self._window, self._at, self._lines_before = "", 0, 0

    def rows(self, hints: Hints) -> Iterator[object]:
        """Those of an array, of a wrapped array, or of objects that follow one another."""
        while self._peek():
            if opening := _OPENS_A_LIST.match(self._window, self._at):
                self._at = opening.end()
                yield from self._until("]")
                if opening[0] != "[":
                    self._skip_other_fields()
            elif isinstance(value := self._value(), dict) and _is_a_row(value, hints):
                yield value
            else:
                yield from records.rows_of(value, hints)

    def _until(self, closer: str) -> Iterator[object]:
        while self._peek() != closer:
            yield self._value()
        self._at += 1

    def _skip_other_fields(self) -> None:
        while (next_ := self._peek()) != "}":
            if next_ == ":":
                self._at += 1
            else:
                self._value()
        self._at += 1

    def _peek(self) -> str:
        """The first character of the next value, or nothing at the end."""
        while True:
            end = _BETWEEN.match(self._window, self._at).end()  # type: ignore[union-attr]
            if len(self._window) - end > _LOOKAHEAD or not self._widen():
                self._at = end
                return self._window[end : end + 1]

    def _value(self) -> object:
        while True:
            try:
                value, self._at = _DECODER.raw_decode(self._window, self._at)
                return value
            except json.JSONDecodeError as error:
                is_cut = "Unterminated" in error.msg or len(self._window) - error.pos < _LOOKAHEAD
                if not (is_cut and self._widen()):
                    raise DataError(
                        f"{self._name}, line {self._line(error.pos)}: not valid JSON: "
                        f"{_describe(error)}.",
                        "Mend that line. A file holds one array of records, or one to a line.",
                    ) from None
            except (RecursionError, ValueError):
                raise DataError(
                    f"{self._name}, line {self._line(self._at)}: a record that is nested too "
                    "deeply, or holds a number with thousands of digits.",
                    "Remove that record.",
                ) from None

    def _widen(self) -> bool:
        held = len(self._window) - self._at
        if held > records.MAX_CHARACTERS + _LOOKAHEAD:
            raise too_long(self._name, self._line(self._at))
        if more := self._text.read(max(_BLOCK, held)):
            self._lines_before = self._line(self._at) - 1
            self._window, self._at = self._window[self._at :] + more, 0
        return bool(more)

    def _line(self, place: int) -> int:
        return self._lines_before + self._window.count("\n", 0, place) + 1


def _is_a_row(value: dict[str, object], hints: Hints) -> bool:
    return hints.is_header(value) and any(isinstance(item, str) for item in value.values())


def _describe(error: json.JSONDecodeError) -> str:
    return error.msg[0].lower() + error.msg[1:].removesuffix(" at")
