"""Reads a worksheet's rows as the text that its cells show."""

import datetime
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple
from xml.etree.ElementTree import Element

from openpyxl.styles.numbers import is_date_format, is_timedelta_format
from openpyxl.utils.cell import column_index_from_string, get_column_letter, range_boundaries
from openpyxl.utils.datetime import (
    CALENDAR_MAC_1904,
    WINDOWS_EPOCH,
    from_excel,
    from_ISO8601,
    to_excel,
)

from tunesmith.data.readers import records, xlsx
from tunesmith.data.readers.doubts import Doubts
from tunesmith.data.readers.number_formats import code_of, shown_number, shown_text
from tunesmith.data.readers.tables import MAX_COLUMNS, Cell, Row

MAX_MERGED_RANGES = 2**18  # they are held in memory

HIDDEN = "hidden. Unhide it or delete it, or add --as-is to read it"

_UNSAVED = "a formula with no saved value. Open the workbook in a spreadsheet, and save it again"
_READ_ANYWAY = "hidden, but read like the others"


class _Merge(NamedTuple):
    first_row: int
    last_row: int
    column: int  # the leftmost, from 1


class Worksheet:
    """One sheet's rows, and the warnings that reading them has raised."""

    def __init__(
        self, book: xlsx.Workbook, sheet: xlsx.Sheet, hints: records.Hints, where: str = ""
    ) -> None:
        self.doubts = Doubts(where)
        self.hidden_rows: set[int] = set()  # that are not to be read
        self._verbatim, self._reads_hidden = hints.verbatim, hints.as_is or hints.verbatim
        self._named_columns: set[int] = set()  # the hidden ones that a warning names
        self._book, self._sheet, self._where = book, sheet, f"sheet {sheet.title}"
        self._hidden_columns = bytearray(MAX_COLUMNS + 1)

    def rows(self) -> Iterator[Row]:
        """Yields the rows that hold anything, with each merged cell's text in all of its rows."""
        waiting = sorted(self._read_layout(), reverse=True)
        merged: dict[int, tuple[int, str]] = {}  # by column: the range's last row, and its text
        for number, cells in self._filled_rows():
            while waiting and waiting[-1].first_row <= number:
                merge = waiting.pop()
                text = cells.get(merge.column, "") if merge.first_row == number else ""
                merged[merge.column] = merge.last_row, text
            merged = {column: span for column, span in merged.items() if span[0] >= number}
            cells |= {column: text for column, (_, text) in merged.items()}
            self._check_size(sum(map(len, cells.values())), number)
            yield number, _dense(cells)

    def unmerged_rows(self) -> Iterator[Row]:
        """Yields rows without first reading to the sheet's end, where merged ranges are listed."""
        return ((number, _dense(cells)) for number, cells in self._filled_rows())

    def _read_layout(self) -> Iterator[_Merge]:
        """Yields the merged ranges that span several rows, and notes the hidden columns."""
        ranges = 0
        for _, element in self._elements("col", "mergeCell"):
            if element.tag == "col" and xlsx.is_set(element, "hidden"):
                span = slice(int(element.attrib["min"]), int(element.attrib["max"]) + 1)
                self._hidden_columns[span] = b"\1" * len(self._hidden_columns[span])
            elif element.tag == "mergeCell":
                if (ranges := ranges + 1) > MAX_MERGED_RANGES:
                    what = f"over {MAX_MERGED_RANGES:,} merged ranges"
                    raise self._book.past_limit(what, self._where)
                column, first, _, last = range_boundaries(element.attrib["ref"])
                if column and first and last and last > first and column <= MAX_COLUMNS:
                    yield _Merge(first, last, column)

    def _elements(self, *tags: str) -> Iterator[tuple[int, Element]]:
        """Yields the sheet's rows and its elements with these tags, each with a row's number."""
        number = 0
        for element in self._book.elements(self._sheet.part, "row", *tags, where=self._where):
            if element.tag == "row":
                number = int(float(element.get("r", number + 1)))
            yield number, element

    def _filled_rows(self) -> Iterator[tuple[int, dict[int, str]]]:
        """Yields each row that holds anything, as its texts by column."""
        for number, row in self._elements():
            cells: dict[int, str] = {}
            column = size = 0
            for cell in row.findall("c"):
                letters = cell.get("r", "").rstrip("0123456789")
                column = column_index_from_string(letters) if letters else column + 1
                if column > MAX_COLUMNS:
                    what = f"over {MAX_COLUMNS:,} columns"
                    raise self._book.past_limit(what, self._where, f"row {number}")
                text = self._shown(cell, column, number) if len(cell) else ""
                if text or isinstance(text, Cell):
                    is_hidden = self._hidden_columns[column]
                    cells[column] = self._hidden(text, column) if is_hidden else text
                    self._check_size(size := size + len(text), number)
            if cells:
                if xlsx.is_set(row, "hidden") and self._reads_hidden:
                    self.doubts.add("row", number, _READ_ANYWAY)
                elif xlsx.is_set(row, "hidden"):
                    self.hidden_rows.add(number)
                yield number, cells

    def _hidden(self, text: str, column: int) -> str:
        """A cell of a hidden column, which breaks a row that needs it unless it is to be read."""
        letter = get_column_letter(column)
        if not self._reads_hidden:
            return _unusable(text, text, f"column {letter} is {HIDDEN}")
        if column not in self._named_columns:
            self._named_columns.add(column)
            self.doubts.add("column", letter, _READ_ANYWAY)
        return text

    def _shown(self, cell: Element, column: int, row: int) -> str:
        kind, value = cell.get("t", "n"), cell.findtext("v")
        name = f"{get_column_letter(column)}{row}"
        formats, index = self._book.formats, int(cell.get("s") or 0)
        style = formats[index] if index < len(formats) else 0
        if (inline := cell.find("is")) is not None:
            return shown_text(xlsx.text_of(inline), style)
        if not value:
            if cell.find("f") is None or (kind == "str" and value == ""):  # as ="" saves
                return ""
            self.doubts.add("cell", name, _UNSAVED)
            return _unusable("", f"={cell.findtext('f')}", f"cell {name} is {_UNSAVED}")
        if kind == "s":
            return shown_text(self._book.strings[int(value)].decode(), style)
        if kind == "str":
            return shown_text(xlsx.unescaped(value), style)
        if kind == "b":
            is_true = value in ("1", "true")
            text = str(is_true).upper()
            return Cell.of(text, is_true) if self._verbatim else text
        if kind == "e":
            return _unusable(
                "", value, f"its cell in column {get_column_letter(column)} is {value}"
            )
        epoch = CALENDAR_MAC_1904 if self._book.is_1904 else WINDOWS_EPOCH
        if kind == "d":
            number = to_excel(from_ISO8601(value), epoch)  # type: ignore[no-untyped-call]
        else:
            number = int(value) if value.lstrip("-").isdecimal() else float(value)
        text, warning = shown_number(number, style, self._book.is_1904)
        if warning:
            self.doubts.add("cell", name, warning)
        return _with_value(text, number, code_of(style), epoch) if self._verbatim else text

    def _check_size(self, characters: int, row: int) -> None:
        if characters > records.MAX_CHARACTERS:
            what = f"over {records.MAX_CHARACTERS:,} characters in a row"
            raise self._book.past_limit(what, self._where, f"row {row}")


def _unusable(text: str, value: str, problem: str) -> Cell:
    cell = Cell.of(text, value)
    cell.problem = problem
    return cell


def _with_value(text: str, number: float, code: str, epoch: datetime.datetime) -> Cell:
    """A cell that keeps the number, or the date or time that the number stands for."""
    cell = Cell.of(text, number)
    cell.number_format = code
    if is_date_format(code) and number >= 0:
        with suppress(OverflowError):
            cell.value = from_excel(number, epoch, is_timedelta_format(code))
    if isinstance(cell.value, datetime.datetime) and not number % 1:
        cell.value = cell.value.date()
    return cell


def _dense(cells: dict[int, str]) -> list[str]:
    row = [""] * max(cells)
    for column, text in cells.items():
        row[column - 1] = text
    return row
