"""Warnings about a table's rows and cells, gathered so that each is given once."""

from collections import Counter, defaultdict
from collections.abc import Iterator

from tunesmith.data.readers.records import Doubt, Notice

_MOST_NAMED = 5


class Doubts:
    """Counts the places that each warning applies to, and remembers the first few."""

    def __init__(self, where: str = "") -> None:
        self._prefix = f"{where}, " if where else ""
        self._counts: Counter[tuple[str, str]] = Counter()
        self._places: defaultdict[tuple[str, str], list[str]] = defaultdict(list)

    def add(self, noun: str, place: int | str, warning: str) -> None:
        """Notes a warning about one place, such as ("row", 7) or ("cell", "B2")."""
        self._counts[noun, warning] += 1
        if self._counts[noun, warning] <= _MOST_NAMED:
            self._places[noun, warning].append(str(place))

    def notices(self) -> Iterator[Notice]:
        for (noun, warning), count in self._counts.items():
            places = ", ".join(self._places[noun, warning])
            more = f" and {count - _MOST_NAMED:,} more" if count > _MOST_NAMED else ""
            kind = Doubt if isinstance(warning, Doubt) else Notice
            yield kind(f"{self._prefix}{noun}{'s' * (count > 1)} {places}{more}: {warning}")
