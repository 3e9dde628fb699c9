"""Splits the lines of a CSV or TSV file into rows of cells, and checks their quotes."""

import csv
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import chain, pairwise
from typing import IO

from tunesmith.data.readers import records
from tunesmith.data.readers.doubts import Doubts
from tunesmith.data.readers.lines import FENCE, numbered_lines
from tunesmith.data.readers.records import Doubt, Unreadable
from tunesmith.data.readers.tables import MAX_COLUMNS, Damaged, Row
from tunesmith.errors import DataError

SEPARATOR_LINE = re.compile(r'"?sep=(.)"?[,;\s]*', re.IGNORECASE)  # Excel's

_MAX_LINES = 10**6  # in one row
_MAX_SEPARATORS = 2**22  # in one row, quoted or not: each may cost a string before it is counted
_QUOTE_IT = 'put quotes around the cell, and write each quote inside it as ""'
_UNOPENED = (
    "a cell ends with a quote that nothing opened, so it may be the rest of a cell above. "
    f"To mend it, {_QUOTE_IT}"
)
_ROWS_IN_A_CELL = Doubt(
    f"a quoted cell holds lines that look like rows. If they are rows, {_QUOTE_IT}"
)
_DAMAGED = Unreadable(_UNOPENED)
_TAIL = Unreadable(_UNOPENED)  # and the row is too short to be one of its own
_HEAD = Unreadable(f"its last cell seems to go on in the next row; {_QUOTE_IT}")
_CUT = Unreadable(
    "the file ends in the middle of this row. If it was not cut short, end it with a line break",
    is_broken=False,
)
_NOT_INCHES = re.compile(r'\D"')
_THOUSANDS = re.compile(r"\d,\d{3}\b")


class _Swallowed(Unreadable):
    """Several rows, which a stray quote has made into one."""


@dataclass(frozen=True, slots=True)
class Dialect:
    """How a file writes its cells."""

    separator: str
    padded: bool = False  # a space follows each separator
    quoted: bool = True  # or quotes are text like any other
    escaped: bool = False  # a backslash comes before a quote or a separator that is text
    shows_quoting: bool = False  # some cell is quoted because it had to be
    quotes_all: bool = False  # even the header's first name is quoted

    def parse(self, lines: Iterator[str]) -> list[str]:
        """The cells of the next row. Raises csv.Error if its quotes are malformed."""
        reader = csv.reader(
            lines,
            delimiter=self.separator,
            skipinitialspace=self.padded,
            escapechar="\\" if self.escaped else None,
            strict=True,
        )
        return next(reader, [])

    def split(self, line: str) -> list[str]:
        """The cells of a line whose quotes mean nothing."""
        return line.removesuffix("\n").split(self.separator, MAX_COLUMNS)

    def without_quoted_cells(self, text: str) -> str:
        """The text with an underscore in place of each well-formed quoted cell."""
        mark, pad = re.escape(self.separator), " *" * self.padded
        return re.sub(rf'(?<![^{mark}\n]){pad}"(?:[^"]++|"")*+"(?![^{mark}\n])', "_", text)


class RowReader:
    """Iterates over a file's rows, numbered as a spreadsheet shows them."""

    def __init__(
        self, text: IO[str], name: str, dialect: Dialect, splits_cells: bool = False
    ) -> None:
        """With `splits_cells`, each line of a quoted cell that looks like rows is broken."""
        self.doubts, self._splits_cells = Doubts(), splits_cells
        self._unread: dict[int, str] = {}  # the text of unreadable rows, until they are yielded
        self._lines, self._name, self._dialect = numbered_lines(text, name), name, dialect
        self._shows_quoting, self._last_line = dialect.shows_quoting, ""
        self._widths: Counter[int] = Counter()  # of the rows so far that have several cells

    def __iter__(self) -> Iterator[Row]:
        for (number, cells), (_, following) in pairwise(chain(self.split_rows(), [(0, ())])):
            if isinstance(cells, list) and (following is _TAIL or following is _DAMAGED):
                is_short = len(cells) < max(self._widths, default=0)
                is_header = self._widths[len(cells)] < 2  # the first row of its width
                if is_short or (following is _TAIL and not is_header):
                    self._unread[number] = self._dialect.separator.join(cells)
                    cells = _HEAD
            if isinstance(cells, Unreadable):
                loose = self._dialect.split(self._unread.pop(number))
                yield number, Damaged(cells.reason, cells.is_broken, cells=loose)
            else:
                yield number, cells

    def split_rows(self) -> Iterator[tuple[int, list[str] | Unreadable]]:
        """Yields each row as soon as it is read, before the next can cast doubt on it."""
        dialect, number, is_fenced = self._dialect, 0, False
        always_parse = dialect.padded or dialect.escaped
        for line, first in self._lines:
            if line == 1 and (SEPARATOR_LINE.fullmatch(first) or first.startswith(FENCE)):
                is_fenced = first.startswith(FENCE)
                continue
            if is_fenced and first.strip() == FENCE:
                continue
            number, self._last_line = number + 1, first
            first = first.lstrip("\ufeff")  # joined files keep theirs
            lines: list[str] = []
            if always_parse or (dialect.quoted and '"' in first):
                cells = self._parse(first, number, line, lines)
            else:
                cells = [] if first == "\n" else dialect.split(first)
            if isinstance(cells, _Swallowed):  # each line counts, to show the size of the loss
                start = number
                for number, text in enumerate(filter(str.strip, lines), start):
                    self._unread[number] = text
                    yield number, cells
                continue
            cells = cells if isinstance(cells, Unreadable) else self._measured(cells, line)
            if isinstance(cells, Unreadable):
                self._unread[number] = "".join(lines) or first
            yield number, cells

    def _measured(self, cells: list[str], line: int) -> list[str] | Unreadable:
        """The cells, unless there are too many, or too few where the file ends in mid-line."""
        if len(cells) > MAX_COLUMNS:
            raise self._too_wide(line)
        if len(cells) > 1:
            is_open = not self._last_line.endswith("\n")
            if is_open and any(cells) and len(cells) < min(self._widths, default=0):
                return _CUT
            self._widths[len(cells)] += 1
        return cells

    def _parse(
        self, first: str, number: int, line: int, lines: list[str]
    ) -> list[str] | Unreadable:
        """The row that starts with the line `first`. The lines that it takes are put in `lines`."""
        try:
            cells = self._dialect.parse(self._take_lines(first, line, lines))
        except csv.Error:
            return self._parse_loosely(lines, line)
        if unopened := self._unopened_cell(cells, lines):
            if len(cells) < max(self._widths, default=0):
                return _TAIL
            if self._shows_quoting or '""' in unopened:
                return _DAMAGED
            self.doubts.add("row", number, _UNOPENED)
        elif len(lines) > 1 and self._are_rows(lines):
            if self._splits_cells:
                return _Swallowed(
                    f"a quote that opens a cell takes in lines {line} to {line + len(lines) - 1}, "
                    f"which look like rows. If they are, {_QUOTE_IT}. If they are one row, add "
                    "--as-is"
                )
            self.doubts.add("row", number, _ROWS_IN_A_CELL)
        elif len(lines) > 1:
            self._shows_quoting = True
        return cells

    def _take_lines(self, first: str, start: int, taken: list[str]) -> Iterator[str]:
        """Yields lines for as long as the parser asks, within the limits, and notes them."""
        size = separators = 0
        for line in chain([first], (line for _, line in self._lines)):
            size += len(line)
            separators += line.count(self._dialect.separator)
            if size > records.MAX_CHARACTERS or len(taken) >= _MAX_LINES:
                raise DataError(
                    f"{self._name}, line {start}: a row that is longer than "
                    f"{records.MAX_CHARACTERS:,} characters or {_MAX_LINES:,} lines.",
                    "Close the quote that opens a cell there, or split the row into several.",
                )
            if separators > _MAX_SEPARATORS:
                raise self._too_wide(start)
            taken.append(line)
            self._last_line = line
            yield line

    def _parse_loosely(self, lines: list[str], line: int) -> list[str] | Unreadable:
        """The cells of a row whose quotes are malformed, if they can be told."""
        for dialect in (self._dialect, replace(self._dialect, padded=True)):
            with suppress(csv.Error):  # spaces after the last quote
                return dialect.parse(iter([*lines[:-1], lines[-1].rstrip()]))
        if len(lines) > 1:  # other rows may be among these lines
            raise DataError(
                f"{self._name}, line {line}: a cell opens with a quote that does not close it.",
                f"If the file was cut short, copy it again. Otherwise {_QUOTE_IT}.",
            )
        with suppress(csv.Error):
            self._dialect.parse(iter([lines[0] + '"']))
            return Unreadable(
                "the file ends inside a quoted cell; it is cut short, or lacks a quote"
            )
        if self._dialect.separator == "\t" and not self._shows_quoting and '""' not in lines[0]:
            return self._dialect.split(lines[0])  # most programs write TSV with no quoting at all
        return Unreadable('a quoted cell holds a lone quote; write that as ""')

    def _unopened_cell(self, cells: list[str], lines: list[str]) -> str:
        """The row's unquoted cell that ends with a quote which nothing opened, if it has one."""
        if self._dialect.escaped or not any(cell.endswith('"') for cell in cells):
            return ""
        unquoted = self._dialect.without_quoted_cells("".join(lines))
        may_hold_inches = not (self._dialect.quotes_all or _NOT_INCHES.search(unquoted))
        for cell in self._dialect.split(unquoted):
            is_inches = may_hold_inches and cell[-2:-1].isdigit()
            if cell.endswith('"') and cell.count('"') % 2 and not is_inches:
                return cell
        return ""

    def _are_rows(self, lines: list[str]) -> bool:
        """Whether the lines of one quoted row would be rows of the table without their quotes."""
        # A writer that escaped a quote, or quoted a second cell, knew what it was doing.
        if sum(line.count('"') for line in lines) != 2:
            return False
        before, _, opened = lines[0].partition('"')
        first = before + opened.replace(", ", " ")  # the comma may be why the quote was opened
        width = len(self._dialect.split(first))
        if width not in self._widths or not all(self._is_row(x, width) for x in (first, lines[-1])):
            return False
        others = [line for line in lines[1:] if line.strip()]
        return 2 * sum(self._is_row(line, width) for line in others) > len(others)

    def _is_row(self, line: str, width: int) -> bool:
        """Whether a line has `width` cells, and is not prose or code that holds separators."""
        cells = self._dialect.split(line.replace('"', ""))
        if len(cells) != width or not cells[0].strip() or not any(cells[1:]):
            return False
        if self._dialect.separator == "\t":
            return True
        return not any(cell.startswith(" ") for cell in cells) and not _THOUSANDS.search(line)

    def _too_wide(self, line: int) -> DataError:
        return DataError(
            f"{self._name}, line {line}: a row of more than {MAX_COLUMNS:,} cells.",
            "Keep only the columns to train on, and put each row on a line of its own.",
        )
