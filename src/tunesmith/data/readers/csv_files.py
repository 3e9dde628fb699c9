"""Reads CSV and TSV files, in the dialect that their start shows. Cells stay text, as written."""

import csv
import io
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import dropwhile, islice

from tunesmith.data.readers import records, tables
from tunesmith.data.readers.csv_rows import SEPARATOR_LINE, Dialect, RowReader
from tunesmith.data.readers.files import File
from tunesmith.data.readers.records import Hints, Notice, Records, Unreadable
from tunesmith.data.readers.tables import TOP_ROWS, Row
from tunesmith.errors import DataError

_SEPARATORS = ",\t;|"
_SAMPLE = 2**20  # characters that decide the dialect
_INNER_QUOTE = re.compile(r'[^"\t\n]" *[^"\t\n ]')  # in TSV, no writer that quotes leaves this


def looks_like_a_table(start: str, hints: Hints) -> bool:
    """Whether a text starts with a known header, as Excel's "Unicode Text" (.txt) does."""
    first, *others = start.lstrip("\n").split("\n")
    for line, mark in [(first, mark) for mark in ",;\t"] + [(line, "\t") for line in others[:4]]:
        names = [cell.strip('"') for cell in line.split(mark)]
        # Prose may well begin with "Input, output, ", and code is indented with tabs.
        is_prose = mark != "\t" and any(name.startswith(" ") for name in names)
        if sum(map(bool, names)) > 1 and not is_prose and hints.is_header(names):
            return True
    return False


def read_csv(file: File, hints: Hints) -> Records:
    """Yields a record for each row of a CSV or TSV file, and notices of what is in doubt."""
    csv.field_size_limit(max(csv.field_size_limit(), records.MAX_CHARACTERS))
    with file.text() as text:
        sample = text.read(_SAMPLE)
    usual = "\t" if file.suffix == ".tsv" else ","
    dialect = _with_quoting(_find_separator(sample, usual, hints), sample)
    if dialect.escaped:
        yield Notice("a backslash is read as an escape for the character after it")
    with file.text() as text:
        reader = RowReader(text, file.name, dialect, not (hints.as_is or hints.verbatim))
        rows = _one_separator(iter(reader), file.name, hints)
        yield from tables.read_table(rows, hints, separator=dialect.separator)
        yield from reader.doubts.notices()


def _find_separator(sample: str, usual: str, hints: Hints) -> Dialect:
    """The separator that gives known names or, failing that, the most rows of one width."""
    named = SEPARATOR_LINE.fullmatch(sample[:64].partition("\n")[0])
    scores = {}
    for separator in named[1] if named else dict.fromkeys(usual + _SEPARATORS):
        top = _top_rows(sample, Dialect(separator))
        sound = [cells for _, cells in top if not isinstance(cells, Unreadable)]
        unquoted = [(0, [cell.strip(' "') for cell in cells]) for cells in sound]
        known = tables.known_header(unquoted, hints)
        wide = [cells for cells in sound if len(cells) > 1]
        header = sound[known] if known is not None else next(iter(wide), [])
        padded = len(header) > 1 and all(cell[:1] in ("", " ") for cell in header[1:])
        even = max(Counter(map(len, wide)).values(), default=0)
        # Of two known headers the first counts: the other is that of a file joined to this one.
        score = (known is not None, len(header) > 1, even if known is None else -known)
        scores[Dialect(separator, padded and any(header[1:]))] = score
    return max(scores, key=scores.__getitem__)


def _with_quoting(dialect: Dialect, sample: str) -> Dialect:
    """The dialect, with the way that the sample's writer treats quotes."""
    is_whole = len(sample) < _SAMPLE
    sample = sample if is_whole else sample[: sample.rfind("\n") + 1]
    if _has_escapes(dialect, sample):
        return replace(dialect, escaped=True)
    mark = re.escape(dialect.separator)
    quoted_cell = re.compile(rf'(?<![^{mark}\n])"((?:[^"\n]|"")++)"(?![^{mark}\n])')
    if (first := quoted_cell.match(sample)) and first[1].isidentifier():
        return replace(dialect, shows_quoting=True, quotes_all=True)
    if any('""' in cell or dialect.separator in cell for cell in quoted_cell.findall(sample)):
        return replace(dialect, shows_quoting=True)
    if dialect.separator == "\t" and not dialect.padded and _has_bare_quotes(sample, is_whole):
        return replace(dialect, quoted=False)
    return dialect


def _has_bare_quotes(sample: str, is_whole: bool) -> bool:
    """Whether a TSV has quotes that no quoting explains, and each line is a row without them."""
    lines = [line for line in sample.split("\n") if line.strip()]
    table = dropwhile(lambda line: "\t" not in line, lines)
    if len({line.count("\t") for line in table}) != 1 or '""' in sample:
        return False
    # An odd quote near the end of what was read may be closed in what was not.
    is_settled = sample.endswith("\n") if is_whole else '"' not in sample[-4096:]
    return bool(_INNER_QUOTE.search(sample)) or (is_settled and sample.count('"') % 2 == 1)


def _has_escapes(dialect: Dialect, sample: str) -> bool:
    """Whether backslashes escape the sample's quotes and separators, as some databases write."""
    escape = re.compile(rf'\\[\\"\n{re.escape(dialect.separator)}]')
    without = escape.sub("_", sample)
    if "\\" not in sample or "\\" in without:
        return False

    def is_regular(text: str) -> bool:
        lines = [line for line in dialect.without_quoted_cells(text).split("\n") if line.strip()]
        widths = {line.count(dialect.separator) for line in lines}
        return len(widths) == 1 and not any('"' in line for line in lines)

    return is_regular(without) and not is_regular(sample)


def _top_rows(sample: str, dialect: Dialect) -> list[tuple[int, list[str] | Unreadable]]:
    rows: list[tuple[int, list[str] | Unreadable]] = []
    with suppress(DataError):  # it may be the wrong dialect, or the sample's end
        rows += islice(RowReader(io.StringIO(sample), "", dialect).split_rows(), TOP_ROWS)
    return rows


def _one_separator(rows: Iterator[Row], name: str, hints: Hints) -> Iterator[Row]:
    """Passes rows on, and stops at the header of a joined file that has another separator."""
    is_table = False
    for number, cells in rows:
        if not isinstance(cells, Unreadable):
            if is_table and len(cells) == 1 and _is_whole_header(cells[0], hints):
                raise DataError(
                    f"{name}, row {number}: a second header, with another separator.",
                    "Put the rows from there on in a file of their own, and name both files.",
                )
            is_table = is_table or (len(cells) > 1 and all(cells[:2]))
        yield number, cells


def _is_whole_header(cell: str, hints: Hints) -> bool:
    """Whether one cell holds a known header, with separators of its own."""
    return "\n" not in cell and looks_like_a_table(cell[:4096].replace("|", "\t"), hints)
