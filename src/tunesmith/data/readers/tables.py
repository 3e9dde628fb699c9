"""Turns a table's rows of cells into records: finds the header, and names each cell by it."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, islice, pairwise

from tunesmith.data.readers import records
from tunesmith.data.readers.doubts import Doubts
from tunesmith.data.readers.records import (
    Doubt,
    Hints,
    Notice,
    Record,
    Records,
    Spelled,
    Unreadable,
)
from tunesmith.data.readers.row_widths import Cells, WidthCheck

MAX_COLUMNS = 2**14  # as in Excel
TOP_ROWS = 30  # the header is among these
SHEET_ROWS = 2**20  # as in Excel

_NAME = re.compile(r"\s*[^\W\d][\w -]{0,40}\s*")
_MOST_TITLES = 5  # rows above the header that are as wide as it is
BLANK = Unreadable("it is blank", is_broken=False)


class Heading(str):
    """A column's distinct name, and its cell in the header, which may be empty or repeated."""

    written: str


class Cell(Spelled):
    """The text that a workbook's cell shows, with the value that it holds."""

    number_format = "General"
    problem = ""  # why a row that needs the cell cannot be used


@dataclass(frozen=True, slots=True)
class Damaged(Unreadable):
    """A row of CSV that cannot be trusted, with its cells as far as they can be told."""

    cells: Cells = ()


Row = tuple[int, Cells | Damaged]  # with its number, from 1


def top_rows(rows: Iterator[Row]) -> list[Row]:
    """Takes the first `TOP_ROWS` rows from the iterator, or fewer if they are very long."""
    top, size = [], 0
    for number, cells in islice(rows, TOP_ROWS):
        top.append((number, cells))
        size += 0 if isinstance(cells, Unreadable) else sum(map(len, cells))
        if size > records.MAX_CHARACTERS:
            break
    return top


def known_header(top: Sequence[Row], hints: Hints) -> int | None:
    """The index of the first row whose cells name the columns of a dataset format."""
    widths = [_filled(cells) for _, cells in top]
    for index, (_, cells) in enumerate(top):
        if isinstance(cells, Unreadable) or not hints.is_header(cells):
            continue
        # One known name may as well be a title, or a label in the data.
        is_sure = hints.is_header(cell for cell in cells if cell.strip().lower() != "text")
        is_first = widths[index] > max(widths[:index], default=0)
        has_index = not index and len(cells) > 1 and not cells[0]  # pandas gives it no name
        if (is_sure or is_first) and (widths[index] > 1 or has_index or _usual_width(top) <= 1):
            return index
    return None


def read_table(
    rows: Iterator[Row], hints: Hints, *, where: str = "", separator: str | None = None
) -> Records:
    """Yields a record for each row under the header, and follows the headers of joined tables.

    With no `separator` it is a grid, such as a worksheet, whose cells cannot slip into other
    columns, so widths go unchecked.
    """
    top = top_rows(rows)
    if (start := _header_index(top, hints)) is None:
        damaged = [(n, row) for n, row in top if isinstance(row, Unreadable)]
        yield from (Record(n, Unreadable(row.reason), 0, where) for n, row in damaged)
        return
    number, header = top[start]
    assert not isinstance(header, Unreadable)
    doubts = Doubts(where)
    if any(isinstance(cells, Unreadable) or _filled(cells) for _, cells in top[:start]):
        as_wide = sum(_filled(cells) >= _filled(header) for _, cells in top[:start])
        kind = Doubt if as_wide > _MOST_TITLES else Notice
        yield kind(f"the header is row {number}, and what is above it is not used")
    last = previous = number  # the last row that is no empty line, and the last that was handled

    def filled_rows() -> Iterator[Row]:
        nonlocal last
        for number, cells in chain(top[start + 1 :], rows):
            last = number if cells else last
            if isinstance(cells, Unreadable) or any(map(str.strip, cells)):
                yield number, cells

    def blank_rows(stop: int) -> Iterator[Record]:
        numbers = range(previous + 1, stop if separator else min(stop, SHEET_ROWS))
        return (Record(n, BLANK, 0, where, table.stored(())) for n in numbers)

    rest = filled_rows()
    ahead = top_rows(rest)
    table = _Table(header, hints, doubts, separator, [cells for _, cells in ahead])
    is_damaged = False  # whether the last row was
    for (number, cells), (_, following) in pairwise(chain(ahead, rest, [(0, ())])):
        stored, loose = None, cells.cells if isinstance(cells, Damaged) else cells
        if hints.verbatim:
            yield from blank_rows(number)
            previous, stored = number, table.stored(loose)
        if isinstance(cells, Damaged):
            is_damaged = True
            yield Record(number, table.unreadable(cells, loose), 0, where, stored)
        elif not (header := table.header_in(cells, following)):
            fields = table.fields(number, cells, is_damaged, following)
            is_damaged = isinstance(fields, Unreadable)
            yield Record(number, fields, sum(map(len, cells)), where, stored)
        else:
            if len(header) < len(cells):
                reason = "a header follows it on the same line; put a line break between them"
                yield Record(number, Unreadable(reason), 0, where, stored)
            if _keys(header) != table.keys:
                doubts.add("row", number, "read as a new header, for the rows below it")
                table = _Table(header, hints, doubts, separator, [following])
    if hints.verbatim:
        yield from blank_rows(last + 1)
    yield from doubts.notices()


def distinct_names(header: Cells) -> list[str]:
    """The header's names, with spaces after a repeated one so that no column hides another."""
    seen: Counter[str] = Counter()
    names = []
    for column, cell in enumerate(header, 1):
        name = cell.strip() or f"column {column}"
        names.append(name + " " * seen[name])
        seen[name] += 1
    return names


class _Table:
    """One header, and what it makes of the rows below it."""

    def __init__(
        self,
        header: Cells,
        hints: Hints,
        doubts: Doubts,
        separator: str | None,
        first_rows: Iterable[Cells | Unreadable],
    ) -> None:
        self.keys = _keys(header)
        self._names = distinct_names(header[: len(self.keys)])
        self._headings = list(map(Heading, self._names))
        for heading, cell in zip(self._headings, header, strict=False):
            heading.written = str(cell)
        self._known = set(self.keys) - {""}
        self._hints, self._width, self._separator = hints, len(header), separator
        neighbours = [
            cells
            for cells in first_rows
            if not isinstance(cells, Unreadable) and not self.header_in(cells, ())
        ]
        self._check = WidthCheck(self._names, len(header), neighbours, hints, doubts)

    def fields(
        self, number: int, cells: Cells, follows_damage: bool, following: Cells | Unreadable
    ) -> dict[str, str] | Unreadable:
        """The row's cells by their names, or the reason why they may be in the wrong columns."""
        if self._separator and self._width == 1:  # a list, whose commas need no quotes
            cells = [self._separator.join(cells)]
        elif self._separator:
            if isinstance(following, Sequence) and len(following) != len(cells):  # a new table?
                following = () if self.header_in(following, following) else following
            if problem := self._check.problem(number, cells, follows_damage, following):
                return self.unreadable(problem, cells)
        return dict.fromkeys(self._names, "") | dict(zip(self._names, cells, strict=False))

    def unreadable(self, problem: Unreadable, cells: Cells) -> Unreadable:
        """A damaged row. Its first and last cells are the likeliest to be in their columns."""
        ends = {self._names[0]: cells[0], self._names[-1]: cells[-1]} if cells else {}
        return Unreadable(problem.reason, problem.is_broken, ends)

    def stored(self, cells: Cells) -> dict[str, object]:
        """All of a row's cells, sound or not. Those past the last name go by their numbers."""
        if self._separator and self._width == 1:
            cells = [self._separator.join(cells)]
        empty = "" if self._separator else None  # a workbook's empty cell is no text
        row: dict[str, object] = dict.fromkeys(self._headings, empty)
        for heading, cell in zip(self._headings, cells, strict=False):
            row[heading] = cell if cell or isinstance(cell, Cell) else empty
        for column, cell in enumerate(cells[len(row) :], len(row) + 1):
            if cell:
                heading = Heading(f"column {column}")
                heading.written, row[heading] = "", cell
        return row

    def header_in(self, cells: Cells, following: Cells | Unreadable) -> Cells:
        """The header that this row is or ends with, where files were joined. Empty for data."""
        if len(cells) == 2 * self._width - 1 > 1 and (glued := self._glued_header(cells)):
            return glued
        names = [c for c in cells if _NAME.fullmatch(c) or c.strip().lower() in self._known]
        if not names:
            return ()
        keys = {name.strip().lower() for name in names}
        shared = len(keys & self._known)
        if (keys == self._known and len(names) == _filled(cells)) or (
            shared >= 2 and 2 * shared >= _filled(cells)
        ):
            return cells
        if len(names) < _filled(cells) or not self._hints.is_header(names):
            return ()
        if self._separator and len(cells) != self._width:
            return cells if isinstance(following, Sequence) and len(following) == len(cells) else ()
        # Known names are common words. One alone, or a pair in columns that are not trained on
        # (`user` and `assistant` as roles), is data.
        if any(self._hints.is_header([name]) for name in names):
            return ()
        trained = {cells[column] for column in self._needed if column < len(cells)}
        return () if self._hints.is_header(set(names) - trained) else cells

    @cached_property
    def _needed(self) -> Sequence[int]:
        """The columns without which the header would name no dataset format."""
        names = self._names

        def search(start: int, stop: int) -> list[int]:  # by halves, for very wide tables
            if self._hints.is_header(names[:start] + names[stop:]):
                return []
            middle = (start + stop) // 2
            return [start] if middle == start else search(start, middle) + search(middle, stop)

        return search(0, len(names)) if self._hints.is_header(names) else range(len(names))

    def _glued_header(self, cells: Cells) -> Cells:
        """The header at the end of a row, if the file before it had no final line break."""
        joint, *tail = cells[self._width - 1 :]
        missing = self._known - set(_keys(tail))
        if len(missing) == 1 and joint[1:].lower().rstrip('"').endswith(first := missing.pop()):
            return [next(name for name in self._names if name.lower() == first), *tail]
        return ()


def _keys(header: Cells) -> list[str]:
    """The header's names in lower case, up to the last one."""
    keys = [cell.strip().lower() for cell in header]
    while keys and not keys[-1]:
        keys.pop()
    return keys


def _header_index(top: Sequence[Row], hints: Hints) -> int | None:
    """The row with known names or, failing that, the first that is as wide as most."""
    if (known := known_header(top, hints)) is not None:
        return known
    width = max(_usual_width(top), 1)
    return next((index for index, (_, cells) in enumerate(top) if _filled(cells) >= width), None)


def _usual_width(top: Sequence[Row]) -> int:
    widths = Counter(width for _, cells in top if (width := _filled(cells)))
    return max(widths, key=lambda width: (widths[width], width), default=0)


def _filled(cells: Cells | Unreadable) -> int:
    return 0 if isinstance(cells, Unreadable) else sum(1 for cell in cells if cell.strip())
