"""A text's lines, none of which may be endless."""

from collections.abc import Iterator
from typing import IO

from tunesmith.data.readers import records
from tunesmith.errors import DataError

FENCE = "```"  # around rows that were copied from a chat or a README


def numbered_lines(text: IO[str], name: str) -> Iterator[tuple[int, str]]:
    """Yield each line with its number from 1, and refuse one that is past the limit on a row."""
    limit = records.MAX_CHARACTERS
    for number, line in enumerate(iter(lambda: text.readline(limit + 1), ""), 1):
        if len(line) > limit:
            raise too_long(name, number)
        yield number, line


def too_long(name: str, line: int) -> DataError:
    return DataError(
        f"{name}, line {line}: a row that is longer than {records.MAX_CHARACTERS:,} characters.",
        "Split it into several. A text file may hold a document of any length.",
    )
