"""CSV and TSV files, parsed strictly in the dialect that their start shows. Cells stay text."""

import csv
import io
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import chain, dropwhile, islice
from typing import Any

from tunesmith.data.readers import records, tables
from tunesmith.data.readers.files import File
from tunesmith.data.readers.records import Hints, Notice, Records
from tunesmith.data.readers.tables import MAX_COLUMNS, TableRow
from tunesmith.errors import DataError

Dialect = dict[str, Any]  # keywords for `csv.reader`

_SAMPLE = 2**20  # characters that decide the dialect
_MAX_LINES = 10**6  # in one row
_MAX_SEPARATORS = 2**22  # in one row, quoted or not: the parser may make a string for each
_SEPARATOR_LINE = re.compile(r'"?sep=(.)"?[,;\s]*', re.IGNORECASE)  # Excel's
_INNER_QUOTE = re.compile(r'[^"\t\n]" *[^"\t\n ]')  # no writer of TSV that quotes leaves this
_THOUSANDS = re.compile(r"\d,\d{3}\b")
_QUOTE_IT = 'put quotes around the cell, and write each quote inside it as ""'


def read_csv(file: File, hints: Hints) -> Records:
    """Yield a record for each row of a CSV or TSV file."""
    csv.field_size_limit(max(csv.field_size_limit(), records.MAX_CHARACTERS))
    sample = file.head(_SAMPLE)
    dialect = _find_separator(sample, "\t" if file.suffix == ".tsv" else ",", hints)
    if _has_escapes(sample, dialect["delimiter"]):
        dialect["escapechar"] = "\\"
        yield Notice("a backslash is read as an escape for the character after it")
    elif dialect["delimiter"] == "\t" and _has_no_quoting(sample):
        dialect["quoting"] = csv.QUOTE_NONE
    yield from tables.read_table(_rows(file, dialect, hints), hints, separator=dialect["delimiter"])


def looks_like_a_table(start: str, hints: Hints) -> bool:
    """Return whether a text starts with a known header, as Excel's "Unicode Text" (.txt) does."""
    first, *others = start.lstrip("\n").split("\n")
    for line, mark in [(first, mark) for mark in ",;\t"] + [(line, "\t") for line in others[:4]]:
        names = [cell.strip('"') for cell in line.split(mark)]
        # Prose may well begin with "Input, output, ", and code is indented with tabs.
        is_prose = mark != "\t" and any(name.startswith(" ") for name in names)
        if sum(map(bool, names)) > 1 and not is_prose and hints.is_header(names):
            return True
    return False


def _find_separator(sample: str, usual: str, hints: Hints) -> Dialect:
    """Return the dialect that gives known names or, failing that, the most rows of one width."""
    named = _SEPARATOR_LINE.fullmatch(sample[:64].partition("\n")[0])
    scored = []
    for separator in named[1] if named else dict.fromkeys(usual + ",\t;|"):
        top = list(islice(csv.reader(io.StringIO(sample), delimiter=separator), tables.TOP_ROWS))
        unquoted = [TableRow(0, [cell.strip(' "') for cell in cells]) for cells in top]
        known = tables.known_header(unquoted, hints)
        wide = [cells for cells in top if len(cells) > 1]
        header = top[known] if known is not None else next(iter(wide), [])
        is_padded = any(header[1:]) and all(cell[:1] in ("", " ") for cell in header[1:])
        even = max(Counter(map(len, wide)).values(), default=0)
        # Of two known headers the first counts: the other belongs to a file joined to this one.
        score = (known is not None, len(header) > 1, even if known is None else -known)
        scored.append((score, {"delimiter": separator, "skipinitialspace": is_padded}))
    return max(scored, key=lambda pair: pair[0])[1]


def _has_no_quoting(sample: str) -> bool:
    """Return whether a TSV has quotes that no quoting explains, and a whole row on each line."""
    lines = [line for line in sample.split("\n")[:-1] if line.strip()]  # the last may be cut
    widths = {line.count("\t") for line in dropwhile(lambda line: "\t" not in line, lines)}
    if len(widths) != 1 or '""' in sample:
        return False
    text = "\n".join(lines)
    return bool(_INNER_QUOTE.search(text)) or text.count('"') % 2 == 1


def _has_escapes(sample: str, separator: str) -> bool:
    """Return whether backslashes escape the quotes and separators, as Spark and MySQL write."""
    if len(sample) == _SAMPLE:
        sample = sample.rpartition("\n")[0]
    mark = re.escape(separator)
    unescaped = re.sub(rf'\\[\\"\n{mark}]', "_", sample)
    if "\\" not in sample or "\\" in unescaped:
        return False

    def is_regular(text: str) -> bool:
        unquoted = re.sub(rf'(?<![^{mark}\n])"(?:[^"]++|"")*+"(?![^{mark}\n])', "_", text)
        widths = {line.count(separator) for line in unquoted.split("\n") if line.strip()}
        return len(widths) == 1 and '"' not in unquoted

    return is_regular(unescaped) and not is_regular(sample)


def _rows(file: File, dialect: Dialect, hints: Hints) -> Iterator[TableRow]:
    """Yield a file's rows apart from empty lines. One with malformed quotes has a problem."""
    separator, lines, number = dialect["delimiter"], file.lines(), 0
    is_fenced = file.start.startswith(b"```")  # it was copied from a chat or a README
    widths: set[int] = set()
    for line, first in lines:
        if (line == 1 and _SEPARATOR_LINE.fullmatch(first)) or (is_fenced and first[:3] == "```"):
            continue
        number, where, problem = number + 1, f"{file.name}, line {line}", ""
        taken: list[str] = []
        # Joined files keep their byte-order marks.
        remaining = chain([first.lstrip("\ufeff")], (text for _, text in lines))
        feed = _within_limits(remaining, taken, separator, where)
        try:
            cells = next(csv.reader(feed, strict=True, **dialect), [])
        except csv.Error as error:
            if len(taken) > 1:  # other rows may be among these lines
                raise DataError(
                    f"{where}: a cell opens with a quote that does not close it.",
                    f"If the file was cut short, copy it again. Otherwise {_QUOTE_IT}.",
                ) from None
            cells = first.removesuffix("\n").split(separator)
            problem = 'a quoted cell holds a lone quote; write that as ""'
            if "end of data" in str(error):
                problem = "the file ends inside a quoted cell; it is cut short, or lacks a quote"
        if len(cells) > MAX_COLUMNS:
            raise _too_wide(where)
        if len(taken) > 1 and not hints.as_is and _are_rows(taken, separator, widths):
            problem = (
                f"a quote that opens a cell takes in lines {line} to {line + len(taken) - 1}, "
                f"which look like rows. If they are, {_QUOTE_IT}"
            )
            remedy = "If they are one row, add --as-is"
            if hints.verbatim:
                raise DataError(f"{file.name}, row {number}: {problem}.", f"{remedy}.")
            start = number  # each line counts as a row, to show the size of the loss
            for number, text in enumerate(filter(str.strip, taken), start):
                yield TableRow(number, text.rstrip("\n").split(separator), f"{problem}. {remedy}")
        elif cells:
            widths.add(len(cells))
            yield TableRow(number, cells, problem)


def _within_limits(
    lines: Iterable[str], taken: list[str], separator: str, where: str
) -> Iterator[str]:
    """Give the parser the lines of one row for as long as it asks, and add each to `taken`."""
    size = separators = 0
    for line in lines:
        size += len(line)
        separators += line.count(separator)
        if size > records.MAX_CHARACTERS or len(taken) >= _MAX_LINES:
            raise DataError(
                f"{where}: a row that is longer than {records.MAX_CHARACTERS:,} characters or "
                f"{_MAX_LINES:,} lines.",
                "Close the quote that opens a cell there, or split the row into several.",
            )
        if separators > _MAX_SEPARATORS:
            raise _too_wide(where)
        taken.append(line)
        yield line


def _are_rows(lines: list[str], separator: str, widths: set[int]) -> bool:
    """Return whether the lines of one quoted row would be rows of the table without the quotes."""
    # A writer that escaped a quote, or quoted a second cell, meant the line breaks.
    if sum(line.count('"') for line in lines) != 2:
        return False
    before, _, opened = lines[0].partition('"')
    first = before + opened.replace(", ", " ")  # the comma may be why the quote was opened
    width = first.count(separator) + 1

    def is_row(line: str) -> bool:
        cells = line.rstrip("\n").replace('"', "").split(separator)
        is_prose = any(cell.startswith(" ") for cell in cells) or _THOUSANDS.search(line)
        is_full = len(cells) == width and bool(cells[0].strip()) and any(cells[1:])
        return is_full and (separator == "\t" or not is_prose)

    others = [is_row(line) for line in lines[1:] if line.strip()]
    return width in widths and is_row(first) and others[-1] and 2 * sum(others) > len(others)


def _too_wide(where: str) -> DataError:
    return DataError(
        f"{where}: a row of more than {MAX_COLUMNS:,} cells.",
        "Keep only the columns to train on, and put each row on a line of its own.",
    )
