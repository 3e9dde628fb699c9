"""Counting the rows that get no prediction, and refusing a job that has too many."""

from dataclasses import dataclass, field

from tunesmith.data.formats.content import BrokenRowError, SkippedRowError
from tunesmith.errors import DataError
from tunesmith.inference.generate import ContextError
from tunesmith.prediction.rows import Row

Failure = SkippedRowError | DataError

_MOST_EMPTY = 0.5  # of the rows; more suggests that the prompt is in another column


def described(row: Row, failure: Failure) -> str:
    """Where a row is and why it has no prediction, in text that can be stored as UTF-8."""
    reason = getattr(failure, "problem", str(failure)).rstrip(".")
    return f"{row.where}: {reason}.".encode(errors="backslashreplace").decode()


@dataclass(slots=True)
class Failures:
    """The rows that have failed in one pass."""

    count: int = 0
    broken: int = 0  # those that are not merely empty
    _first: dict[bool, tuple[Row, Failure]] = field(default_factory=dict)  # by whether it is broken

    def add(self, row: Row, failure: Failure) -> None:
        is_broken = isinstance(failure, BrokenRowError | DataError)
        self.count += 1
        self.broken += is_broken
        self._first.setdefault(is_broken, (row, failure))

    def check(self, rows: int, max_broken: float) -> None:
        """Raise if too many of `rows` have failed. One is too many only if it is all."""
        is_broken = self.broken > max(1, max_broken * rows)
        is_empty = self.count > max(1, max_broken * rows, _MOST_EMPTY * rows)
        if is_broken or is_empty or self.count == rows:
            row, failure = self._first[is_broken or self.broken == self.count]
            # The remedy for a long prompt is meant for a chat.
            remedy = "" if isinstance(failure, ContextError) else failure.remedy
            others = " With --max-broken 1 the others are answered." * (self.count < rows)
            raise DataError(
                f"{self.count:,} of {rows:,} rows have no prompt that can be used. "
                f"{described(row, failure)}",
                f"{remedy or 'Correct them.'}{others}",
            )
