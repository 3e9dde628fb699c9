"""Finds the rows of a CSV file whose cells have slipped into other columns.

A row that is wider or narrower than the header may be damaged, or its writer may be careless
about empty cells at the end. The neighbouring rows tell the two apart.
"""

from collections import Counter
from collections.abc import Sequence

from tunesmith.data.readers.doubts import Doubts
from tunesmith.data.readers.records import Hints, Unreadable

Cells = Sequence[str]

_HABIT = 3  # this many rows that are written the same way are no accident
_NEEDS_QUOTES = "a cell that holds the separator needs quotes around it"
_FRAGMENT = Unreadable(
    "it seems to share a cell with the broken row next to it; a cell that holds a line break "
    "needs quotes around it",
    is_broken=False,  # the accident counts once
)


class WidthCheck:
    """Compares each row's cells with the header, the first rows, and the sound rows so far."""

    def __init__(
        self,
        names: Sequence[str],
        width: int,
        neighbours: Sequence[Cells],
        hints: Hints,
        doubts: Doubts,
    ) -> None:
        """`width` counts the header's cells, with any empty ones after its last name."""
        self._names, self._hints, self._doubts = names, hints, doubts
        widths = Counter(map(len, neighbours))
        exact = [cells for cells in neighbours if len(cells) == width]
        # Some programs end every row but the header with a separator.
        self._width = width if exact else max([width, *(n for n, _ in widths.most_common(1))])
        self._header_width = width
        short = sum(count for n, count in widths.items() if 1 < n < len(names))
        self._mostly_short = 2 * short >= len(neighbours) > 0
        self._may_omit_cells = short >= _HABIT or len(neighbours) - short < _HABIT
        spaces = Counter(column for cells in exact for column in _spaced_columns(cells))
        self._spaced = {column for column, count in spaces.items() if count > short}
        # The fewest and the most cells that a sound row fills, up to its last filled one.
        reaches = [_reach(cells) for cells in neighbours if len(cells) == self._width]
        self._least, self._most = min(reaches, default=len(names)), max(reaches, default=0)
        self._always_spaced = {column for column, n in spaces.items() if 2 * n > len(exact)}
        self._has_line_breaks = any("\n" in cell for cells in exact for cell in cells)

    def problem(
        self, number: int, cells: Cells, follows_damage: bool, following: Cells | Unreadable
    ) -> Unreadable | None:
        """Why the row's cells cannot be trusted to be in their columns, if they cannot."""
        if problem := self._wrong_width(number, cells):
            return problem
        return _FRAGMENT if self._is_fragment(cells, follows_damage, following) else None

    def _is_fragment(
        self, cells: Cells, follows_damage: bool, following: Cells | Unreadable
    ) -> bool:
        """Whether a row of the right width is one line of a cell that has lost its quotes."""
        if "\n" in cells[-1]:
            return False
        width = 0 if isinstance(following, Unreadable) else len(following)
        precedes_damage = bool(following) and width not in (len(cells), len(self._names))
        if (follows_damage or precedes_damage) and _spaced_columns(cells) - self._always_spaced:
            return True  # a sentence, split at its comma
        # Where cells hold line breaks, a short row is likely the rest of the row above.
        is_continued = self._has_line_breaks and 0 < width < min(len(cells), len(self._names))
        return is_continued and (width == 1 or not self._may_omit_cells)

    def _wrong_width(self, number: int, cells: Cells) -> Unreadable | None:
        reach = _reach(cells)
        if len(cells) < len(self._names):
            return self._too_few(number, cells)
        # A stray separator moves the last filled cell one column on, where an empty one hides it.
        if reach > len(self._names) or (len(cells) > self._width and reach > self._least):
            return self._too_many(len(cells))
        if len(cells) > self._header_width and _spaced_columns(cells) - self._spaced:
            return self._too_many(len(cells))
        if self._mostly_short and _spaced_columns(cells) - self._spaced:
            return Unreadable(f"it has more cells than the rows around it; {_NEEDS_QUOTES}")
        self._least, self._most = min(self._least, reach), max(self._most, reach)
        return None

    def _too_many(self, count: int) -> Unreadable:
        return Unreadable(f"{self._counted(count)}; {_NEEDS_QUOTES}")

    def _too_few(self, number: int, cells: Cells) -> Unreadable | None:
        """Why a short row is left out, or None if it only omits columns that may be empty."""
        count, is_known = len(cells), self._hints.is_header(self._names)
        if not is_known or self._hints.is_header(self._names[:count]):
            # No other row fills the columns that it lacks, and no "" has run into its last cell.
            if count >= self._most and cells[-1].count('"') % 2 == 0:
                return None
            if self._may_omit_cells:
                warning = (
                    "fewer cells than the header, so the last columns are read as empty. If that "
                    "is right, end each such row with a separator for each empty cell"
                )
                self._doubts.add("row", number, warning)
                return None
        reason = (
            f"{self._counted(count)}; a cell or a separator is missing, the row is cut short, or "
            "a cell that holds a line break needs quotes around it"
        )
        return Unreadable(reason, is_broken=False)  # like a row whose answer is empty

    def _counted(self, count: int) -> str:
        return f"it has {count} cell{'s' * (count > 1)} and the header {len(self._names)}"


def _reach(cells: Cells) -> int:
    """The number of cells up to the last one that is filled."""
    reach = len(cells)
    while reach and not cells[reach - 1].strip():
        reach -= 1
    return reach


def _spaced_columns(cells: Cells) -> set[int]:
    """The columns whose text starts with a space, as the rest of a sentence does after a comma."""
    return {i for i, cell in enumerate(cells) if i and cell.startswith(" ") and cell.strip()}
