"""CSV and TSV. Cells are text, and arrive exactly as they were written."""

import csv
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import chain, islice
from typing import IO

from tunesmith.data.readers import records, tables
from tunesmith.data.readers.files import File
from tunesmith.data.readers.lines import FENCE, numbered_lines
from tunesmith.data.readers.records import Hints, Records, Unreadable
from tunesmith.data.readers.tables import TOP_ROWS, Row
from tunesmith.errors import DataError

_SEPARATORS = ",\t;|"
_EXCEL_S_LINE = re.compile(r'"?sep=(.)"?[,;\s]*', re.IGNORECASE)


@dataclass(frozen=True, slots=True)
class _Dialect:
    separator: str
    padded: bool = False  # a space follows each separator

    def parse(self, lines: Iterator[str]) -> list[str] | None:
        options = {"delimiter": self.separator, "skipinitialspace": self.padded, "strict": True}
        return next(csv.reader(lines, **options), None)  # type: ignore[arg-type]


def looks_like_a_table(start: str, hints: Hints) -> bool:
    """As Excel's "Unicode Text", which it saves as .txt."""
    first, *others = start.lstrip("\n").split("\n")
    for line, mark in [(first, mark) for mark in ",;\t"] + [(line, "\t") for line in others[:4]]:
        names = [cell.strip('"') for cell in line.split(mark)]
        # Prose may well begin with "Input, output, ", and code is indented with tabs.
        is_prose = mark != "\t" and any(name.startswith(" ") for name in names)
        if sum(map(bool, names)) > 1 and not is_prose and hints.is_header(names):
            return True
    return False


def read_csv(file: File, hints: Hints) -> Records:
    csv.field_size_limit(max(csv.field_size_limit(), records.MAX_CHARACTERS))
    dialect = _find_dialect(file, hints)
    with file.text() as text:
        rows = _rows(text, file.name, dialect)
        yield from tables.read_table(list(islice(rows, TOP_ROWS)), rows, hints)


def _find_dialect(file: File, hints: Hints) -> _Dialect:
    """The separator that gives known names, or failing that, the most rows of one width."""
    with file.text() as text:
        named = _EXCEL_S_LINE.fullmatch(text.readline(64))
    usual = "\t" if file.suffix == ".tsv" else ","
    scores = {}
    for separator in named[1] if named else dict.fromkeys(usual + _SEPARATORS):
        top: list[Row] = []
        with file.text() as text, suppress(DataError):
            top += islice(_rows(text, file.name, _Dialect(separator)), TOP_ROWS)
        tidy = [cells for _, cells in top if not isinstance(cells, Unreadable)]
        unquoted = [(0, [cell.strip(' "') for cell in cells]) for cells in tidy]
        known = tables.known_header(unquoted, hints)
        wide = [cells for cells in tidy if len(cells) > 1]
        header = tidy[known] if known is not None else next(iter(wide), [])
        padded = len(header) > 1 and all(cell[:1] in ("", " ") for cell in header[1:])
        even = max(Counter(map(len, wide)).values(), default=0)
        score = (known is not None, len(header) > 1, even if known is None else 0)
        scores[_Dialect(separator, padded and any(header[1:]))] = score
    return max(scores, key=scores.__getitem__)


def _rows(text: IO[str], name: str, dialect: _Dialect) -> Iterator[Row]:
    """Numbered as a spreadsheet shows them."""
    lines = numbered_lines(text, name)
    number, is_fenced = 0, False
    for place, first in lines:
        if place == 1 and (_EXCEL_S_LINE.fullmatch(first) or first.startswith(FENCE)):
            is_fenced = first.startswith(FENCE)
            continue
        if is_fenced and first.strip() == FENCE:
            continue
        number += 1
        if '"' not in first and not dialect.padded:
            yield number, first.lstrip("\ufeff").removesuffix("\n").split(dialect.separator)
            continue
        taken: list[str] = []
        try:
            following = chain([first.lstrip("\ufeff")], (line for _, line in lines))
            yield number, dialect.parse(_kept_in(taken, following)) or []
        except csv.Error:
            yield number, _mended(taken, dialect, f"{name}, line {place}")


def _kept_in(taken: list[str], lines: Iterator[str]) -> Iterator[str]:
    for line in lines:
        taken.append(line)
        yield line


def _mended(lines: list[str], dialect: _Dialect, where: str) -> list[str] | Unreadable:
    """A row whose quotes are not as Excel writes them."""
    for spaced in (dialect, replace(dialect, padded=True)):
        with suppress(csv.Error):  # spaces after the last quote
            return spaced.parse(iter([*lines[:-1], lines[-1].rstrip()])) or []
    remedy = 'Put quotes around the cell, and write each quote inside it as "".'
    if len(lines) > 1:  # other rows may be in there
        raise DataError(f"{where}: a cell opens with a quote that does not close it.", remedy)
    if dialect.separator == "\t":  # most programs write TSV with no quoting at all
        return lines[0].removesuffix("\n").split("\t")
    return Unreadable('a quoted cell holds a lone quote; write that as ""')
