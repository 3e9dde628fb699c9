"""From the rows of a CSV file or a worksheet to records: find the header, and name each cell."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import chain
from typing import NamedTuple

from tunesmith.data.readers import records
from tunesmith.data.readers.records import Doubt, Hints, Notice, Record, Records, Unreadable

MAX_COLUMNS, SHEET_ROWS = 2**14, 2**20  # as in Excel
TOP_ROWS = 30  # the header is among these
BLANK = Unreadable("it is blank", is_broken=False)

_NAME = re.compile(r"\s*[^\W\d][\w -]{0,40}\s*")
_MOST_TITLES = 5  # rows above the header that are as wide as the header


class TableRow(NamedTuple):
    number: int  # from 1, as a spreadsheet shows it
    cells: Sequence[str]
    problem: str = ""  # why the row cannot be trained on


class Heading(str):
    """A column's distinct name."""

    written = ""  # its cell in the header, which may be empty or repeated
    separator = ""  # of its file


class Cell(records.Spelled):
    """The text that a workbook's cell shows, with the value that the cell holds."""

    number_format = "General"
    problem = ""  # why a row that needs the cell cannot be trained on


def read_table(
    rows: Iterator[TableRow], hints: Hints, *, where: str = "", separator: str = ""
) -> Records:
    """Yield a record for each row under the header, and follow the headers of joined tables.

    A worksheet has no `separator`. Its cells cannot slip sideways, so its widths go unchecked.
    """
    top = top_rows(rows)
    start = _header_index(top, hints)
    if start is None:
        return
    header, first_rows = top[start], top[start + 1 :]
    if titles := [_filled(row.cells) for row in top[:start] if _filled(row.cells)]:
        as_wide = sum(width >= _filled(header.cells) for width in titles)
        kind = Doubt if as_wide > _MOST_TITLES else Notice
        yield kind(f"the header is row {header.number}, and what is above it is not used")

    table, previous = _Table(header.cells, hints, separator), header.number
    table.allow_last_separator([row.cells for row in first_rows if _filled(row.cells)])
    for number, cells, problem in chain(first_rows, rows):
        is_blank = not _filled(cells)
        if hints.verbatim:  # blank rows keep their place, apart from empty lines at the end
            for blank in range(previous + 1, number + is_blank)[:SHEET_ROWS]:
                yield Record(blank, BLANK, 0, where, table.stored(()))
            previous = number
        if is_blank:
            continue
        if table.is_header(cells):
            if _keys(cells) != table.keys:
                place = f"{where}, row {number}" if where else f"row {number}"
                yield Notice(f"{place}: read as a new header, for the rows below it")
                table = _Table(cells, hints, separator)
        else:
            if separator and table.hides_a_header(cells):
                yield Doubt(
                    f"row {number}: a second header, with another separator or no line of its "
                    "own. Put the rows from there on in a file of their own, and name both files"
                )
            stored = table.stored(cells) if hints.verbatim else None
            yield Record(number, table.fields(cells, problem), sum(map(len, cells)), where, stored)


def top_rows(rows: Iterator[TableRow]) -> list[TableRow]:
    """Take the first TOP_ROWS rows from the iterator, or fewer if they are very long."""
    top, size = [], 0
    for row in rows:
        top.append(row)
        size += sum(map(len, row.cells))
        if len(top) == TOP_ROWS or size > records.MAX_CHARACTERS:
            break
    return top


def known_header(top: Sequence[TableRow], hints: Hints) -> int | None:
    """Return the index of the first row whose cells name the columns of a dataset format."""
    widths = [_filled(row.cells) for row in top]
    for index, (_, cells, _) in enumerate(top):
        if not hints.is_header(cells):
            continue
        # A lone `text` may as well be a title, or a label in the data.
        is_sure = hints.is_header(cell for cell in cells if cell.strip().lower() != "text")
        is_first = widths[index] > max(widths[:index], default=0)
        has_index = not index and len(cells) > 1 and not cells[0]  # pandas gives it no name
        if (is_sure or is_first) and (widths[index] > 1 or has_index or _usual_width(top) == 1):
            return index
    return None


def distinct_names(header: Sequence[str]) -> list[str]:
    """Return the header's names, with spaces after a repeated one so that no column is hidden."""
    seen: Counter[str] = Counter()
    names = []
    for column, cell in enumerate(header, 1):
        name = cell.strip() or f"column {column}"
        names.append(name + " " * seen[name])
        seen[name] += 1
    return names


class _Table:
    """One header, and how the rows below it become fields."""

    def __init__(self, header: Sequence[str], hints: Hints, separator: str) -> None:
        self.keys = _keys(header)
        self._known = set(self.keys) - {""}
        self._names = distinct_names(header[: len(self.keys)])
        self._header, self._width = header, len(header)
        self._hints, self._separator = hints, separator

    def allow_last_separator(self, rows: list[Sequence[str]]) -> None:
        """Expect one more cell if every row but the header ends with a separator."""
        if len(rows) > 1 and all(len(cells) == self._width + 1 and not cells[-1] for cells in rows):
            self._width += 1

    def fields(self, cells: Sequence[str], problem: str) -> dict[str, str] | Unreadable:
        """Return a row's cells by name, or the reason why they may be in the wrong columns."""
        cells, names = self._aligned(cells), self._names
        is_too_wide = len(cells) > self._width or _filled(cells[len(names) :])
        if self._separator and not problem and (is_too_wide or len(cells) < len(names)):
            problem = (
                f"it has {len(cells)} cell{'s' * (len(cells) > 1)} and the header {len(names)}; "
                "a cell that holds the separator or a line break needs quotes around it, and an "
                "empty cell needs its separator"
            )
        if problem:  # the first and last cells are the likeliest to be in their columns
            ends = {names[0]: cells[0], names[-1]: cells[-1]}
            return Unreadable(problem, remains=ends if self._separator else {})
        return dict.fromkeys(names, "") | dict(zip(names, cells, strict=False))

    def stored(self, cells: Sequence[str]) -> dict[str, object]:
        """Return all of a row's cells, sound or not. Those past the last name go by number."""
        empty = "" if self._separator else None  # a workbook's empty cell is no text
        row: dict[str, object] = dict.fromkeys(self._headings, empty)
        for column, cell in enumerate(self._aligned(cells)):
            if cell or isinstance(cell, Cell):
                is_named = column < len(self._names)
                row[self._headings[column] if is_named else Heading(f"column {column + 1}")] = cell
        return row

    def is_header(self, cells: Sequence[str]) -> bool:
        """Return whether a row is itself a header, as where two files were joined."""
        names = [c for c in cells if _NAME.fullmatch(c) or c.strip().lower() in self._known]
        if not names:
            return False
        keys, filled = {name.strip().lower() for name in names}, _filled(cells)
        shared = len(keys & self._known)
        if (keys == self._known and len(names) == filled) or shared >= max(2, filled / 2):
            return True
        if len(names) < filled or not self._hints.is_header(names):
            return False
        # Known names are common words. One alone, or a pair in columns that are not trained on
        # (`user` and `assistant` as roles), is data.
        if any(self._hints.is_header([name]) for name in names):
            return False
        trained = {cells[column] for column in self._needed_columns if column < len(cells)}
        is_reshaped = bool(self._separator) and len(cells) != self._width
        return is_reshaped or not self._hints.is_header(set(names) - trained)

    def hides_a_header(self, cells: Sequence[str]) -> bool:
        """Return whether a row is a header with another separator, or ends with a header."""
        if self._width == 1:
            return False
        if len(cells) == 1:
            names = [name.strip('"') for name in re.split(r"[,;\t|]", cells[0][:4096])]
            return len(names) > 1 and self._hints.is_header(names)
        if len(cells) != 2 * self._width - 1:
            return False
        joint, *others = (cell.strip('" ').lower() for cell in cells[self._width - 1 :])
        return joint.endswith(tuple(self._known)) and self._known.issuperset(others)

    def _aligned(self, cells: Sequence[str]) -> Sequence[str]:
        """Return a row's cells. A table of one column is a list, whose commas need no quotes."""
        return [self._separator.join(cells)] if self._separator and self._width == 1 else cells

    @cached_property
    def _headings(self) -> list[Heading]:
        headings = list(map(Heading, self._names))
        for heading, cell in zip(headings, self._header, strict=False):
            heading.written, heading.separator = str(cell), self._separator
        return headings

    @cached_property
    def _needed_columns(self) -> Sequence[int]:
        """The columns without which the header would name no dataset format."""
        names = self._names

        def search(start: int, stop: int) -> list[int]:  # by halves, for very wide tables
            if self._hints.is_header(names[:start] + names[stop:]):
                return []
            middle = (start + stop) // 2
            return [start] if middle == start else search(start, middle) + search(middle, stop)

        return search(0, len(names)) if self._hints.is_header(names) else range(len(names))


def _keys(header: Sequence[str]) -> list[str]:
    """Return the header's names in lower case, without the empty cells at its end."""
    keys = [cell.strip().lower() for cell in header]
    while keys and not keys[-1]:
        keys.pop()
    return keys


def _header_index(top: Sequence[TableRow], hints: Hints) -> int | None:
    """Return the row with known names or, failing that, the first that is as wide as most."""
    if (known := known_header(top, hints)) is not None:
        return known
    width = _usual_width(top)
    return next((index for index, row in enumerate(top) if _filled(row.cells) >= width), None)


def _usual_width(top: Sequence[TableRow]) -> int:
    widths = Counter(filter(None, (_filled(row.cells) for row in top)))
    return max(widths, key=lambda width: (widths[width], width), default=1)


def _filled(cells: Sequence[str]) -> int:
    return sum(1 for cell in cells if cell.strip())
