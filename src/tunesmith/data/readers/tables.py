"""From rows of cells to records: finding the header, and naming each cell by it."""

from collections import Counter
from collections.abc import Iterable, Sequence

from tunesmith.data.readers.records import Hints, Notice, Record, Records, Unreadable

Row = tuple[int, Sequence[str] | Unreadable]

TOP_ROWS = 30  # among which the header is


def known_header(top: Sequence[Row], hints: Hints) -> int | None:
    """The place of the first row whose names make a shape. A title may be a known name too."""
    widths = [_filled(cells) for _, cells in top]
    for place, (_, cells) in enumerate(top):
        if isinstance(cells, Unreadable) or not hints.is_header(cells):
            continue
        # One known name may as well be a title, or a label in the data.
        is_sure = hints.is_header(cell for cell in cells if cell.strip().lower() != "text")
        is_first = widths[place] > max(widths[:place], default=0)
        if (is_sure or is_first) and (widths[place] > 1 or _usual_width(top) <= 1):
            return place
    return None


def read_table(
    top: Sequence[Row],
    rest: Iterable[Row],
    hints: Hints,
    *,
    where: str = "",
    may_overflow: bool = False,
) -> Records:
    """A cell past the header's last is a stray separator, unless rows `may_overflow`."""
    start = known_header(top, hints)
    if start is None:  # the first row that is as wide as most
        width = max(_usual_width(top), 1)
        start = next((i for i, (_, cells) in enumerate(top) if _filled(cells) >= width), None)
    if start is None:
        return
    number, header = top[start]
    assert not isinstance(header, Unreadable)
    if any(_filled(cells) for _, cells in top[:start]):
        yield Notice(f"the header is row {number}, and what is above it is not used")
    width = max(place for place, cell in enumerate(header, 1) if cell.strip())
    names = distinct_names(header[:width])
    for rows in (top[start + 1 :], rest):
        for number, cells in rows:
            if isinstance(cells, Unreadable):
                yield Record(number, cells, 0, where)
            elif _filled(cells) and cells != header:  # joined files repeat theirs
                fields = _fields(names, cells[: len(names)] if may_overflow else cells)
                yield Record(number, fields, sum(map(len, cells)), where)


def distinct_names(header: Sequence[str]) -> list[str]:
    """A name that stands twice gets a space, so that neither column hides the other."""
    names: list[str] = []
    for place, cell in enumerate(header, 1):
        name = cell.strip() or f"column {place}"
        while name in names:
            name += " "
        names.append(name)
    return names


def _fields(names: Sequence[str], cells: Sequence[str]) -> dict[str, str] | Unreadable:
    if _filled(cells[len(names) :]):
        return Unreadable(
            f"it has {len(cells)} cells and the header {len(names)}; a cell that holds the "
            "separator needs quotes around it"
        )
    return dict.fromkeys(names, "") | dict(zip(names, cells, strict=False))


def _usual_width(top: Sequence[Row]) -> int:
    widths = Counter(width for _, cells in top if (width := _filled(cells)))
    return max(widths, key=lambda width: (widths[width], width), default=0)


def _filled(cells: Sequence[str] | Unreadable) -> int:
    return 0 if isinstance(cells, Unreadable) else sum(1 for cell in cells if cell.strip())
