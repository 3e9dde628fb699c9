"""Excel workbooks, read by openpyxl. A cell is the text that the sheet shows."""

import datetime
import re
import shlex
import warnings
import zipfile
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import openpyxl
from openpyxl.styles.numbers import BUILTIN_FORMATS
from openpyxl.utils.cell import get_column_letter, range_boundaries
from openpyxl.utils.datetime import from_excel

from tunesmith.config import suggest
from tunesmith.data.readers import number_formats, records, tables
from tunesmith.data.readers.files import File
from tunesmith.data.readers.records import Doubt, Hints, Notice, Record, Records, Unreadable
from tunesmith.data.readers.tables import MAX_COLUMNS, Cell, TableRow
from tunesmith.errors import DataError, first_few

# openpyxl holds a whole workbook in memory, with an object for each cell of a merged range too.
LIMITS = {
    "bytes unpacked": 2**29,
    "bytes of styles": 2**26,
    "XML tags": 2**24,
    "cells in a row": MAX_COLUMNS,
    "characters in a row": records.MAX_CHARACTERS,
    "merged or linked ranges": 2**18,
    "merged or linked cells": 2**21,
}

_RANGE = re.compile(
    rb"""(?:mergeCell|hyperlink|comment)\s[^<>]*?\bref=["']([A-Z]+\d+:[A-Z]+\d+)["']"""
)
_FORMULA = re.compile(rb"<(?:\w+:)?f[ >]")
_ESCAPE = re.compile(r"_x(00[01][0-9A-F]|005F|D[89A-F][0-9A-F]{2})_")  # what XML cannot hold

_ISO_DATE, _ISO_TIME = "yyyy-mm-dd", "hh:mm:ss"
# Each computer shows these formats in its own region's way. The keys are how their codes begin.
_REGIONAL = {
    BUILTIN_FORMATS[14]: _ISO_DATE,
    BUILTIN_FORMATS[22]: f"{_ISO_DATE} {_ISO_TIME}",
    **dict.fromkeys(("[$-F800]", "[$-x-sysdate]"), _ISO_DATE),
    **dict.fromkeys(("[$-F400]", "[$-x-systime]"), _ISO_TIME),
}
_EAST_ASIAN_DATES = {*range(27, 37), *range(50, 59)}  # format ids, which openpyxl calls General
_ACCOUNTING = r'_("$"* #,##0.00_);_("$"* \(#,##0.00\);_("$"* "-"??_);_(@_)'  # openpyxl drops the ;
# Names in a language other than English, or a locale id that chooses another calendar.
_FOREIGN = re.compile(r"(?i)\[\$-(0*[1-9a-f][0-9a-f]{4,}\]|(?!\w*09\]|en\b).*(mmm|ddd|am/pm))")

_HIDDEN = "hidden. Unhide it or delete it, or add --as-is to read it"
_READ_ANYWAY = "hidden, but read like the others"
_UNSAVED = "a formula with no saved value. Open the workbook in a spreadsheet, and save it again"
_SAVE_AS_CSV = "To keep what the sheet shows, save it as CSV"
_MOST_NAMED = 5  # cells in one warning


def read_workbook(file: File, hints: Hints) -> Records:
    """Yield a record for each row of the chosen sheets."""
    book, formulas = _load(file)
    sheets = {s.title: _Sheet(file, s, formulas.get(s.title, {}), hints) for s in book.worksheets}
    chosen = _choose_sheets(file, sheets, hints)
    if others := [title for title in sheets if title not in chosen]:
        yield Notice(f"sheets that are not used: {', '.join(others)}")
    for title in chosen:
        sheet, where = sheets[title], f"sheet {title}" if len(chosen) > 1 else ""
        if sheet.is_hidden and hints.subset != title:
            yield Doubt(f"sheet {title} is hidden")
        for record in tables.read_table(sheet.rows(), hints, where=where):
            if isinstance(record, Record) and isinstance(record.value, dict):
                for name, cell in record.value.items():
                    if isinstance(cell, Cell) and cell.problem:  # harmless unless it is needed
                        record.value[name] = Unreadable(cell.problem)
            yield record
        yield from sheet.notices(f"{where}, " if where else "")


def _load(file: File) -> tuple[Any, dict[str, dict[str, str]]]:
    """Return a workbook with its saved values, and each sheet's formulas by cell."""
    formulas = {}
    # openpyxl warns of each feature that it would not save.
    with file.parsing() as stream, warnings.catch_warnings(action="ignore"):
        if _check_archive(zipfile.ZipFile(stream), file):  # a load gives formulas or values
            for sheet in openpyxl.load_workbook(stream, keep_links=False).worksheets:
                cells = (cell for cell in _cells(sheet).values() if cell.data_type == "f")
                formulas[sheet.title] = {c.coordinate: str(c.value) for c in cells}
        return openpyxl.load_workbook(stream, data_only=True, keep_links=False), formulas


def _check_archive(archive: zipfile.ZipFile, file: File) -> bool:
    """Enforce the limits before openpyxl builds anything. Return whether there are formulas."""
    sizes = {part.filename: part.file_size for part in archive.infolist()}
    if "xl/workbook.xml" not in sizes:
        raise DataError(
            f"{file.name}: a zip archive or an office file, but not an xlsx workbook.",
            "Unpack it and name the folder, or save it as xlsx, CSV, text or PDF.",
        )
    _check_limit(file.name, "bytes unpacked", sum(sizes.values()))
    _check_limit(file.name, "bytes of styles", sizes.get("xl/styles.xml", 0))
    tags = spanned = 0
    has_formulas = False
    for name in filter(lambda name: name.endswith(".xml"), sizes):
        xml = archive.open(name).read(sizes[name])
        if b"<!DOCTYPE" in xml:
            raise ValueError("it declares XML entities, which no spreadsheet does")
        tags += xml.count(b"<")
        _check_limit(file.name, "XML tags", tags)
        _check_limit(file.name, "cells in a row", max(r.count(b"/c>") for r in xml.split(b"/row>")))
        for count, found in enumerate(_RANGE.finditer(xml), 1):
            bounds: Any = range_boundaries(found[1].decode())
            left, top, right, bottom = bounds
            spanned += (abs(right - left) + 1) * (abs(bottom - top) + 1)
            _check_limit(file.name, "merged or linked ranges", count)
            _check_limit(file.name, "merged or linked cells", spanned)
        has_formulas = has_formulas or bool(_FORMULA.search(xml))
    return has_formulas


def _check_limit(where: str, what: str, count: int) -> None:
    if count > LIMITS[what]:
        raise DataError(
            f"{where}: over {LIMITS[what]:,} {what}, a workbook's limit.",
            "Take out what is not training data, or save the sheet as CSV.",
        )


def _choose_sheets(file: File, sheets: dict[str, "_Sheet"], hints: Hints) -> list[str]:
    """Return the sheet that the user names, or those with known columns, or else the fullest."""
    if hints.subset in sheets:
        return [hints.subset]
    if len(sheets) == 1:
        return list(sheets)
    if hints.subset not in (None, "all"):
        problem = f"{file.name} has no sheet {hints.subset!r}."
        raise DataError(problem, suggest(hints.subset, sheets))
    tops = {title: tables.top_rows(sheet.rows()) for title, sheet in sheets.items()}
    known = [title for title, top in tops.items() if tables.known_header(top, hints) is not None]
    if not (hints.subset and hints.as_is):
        known = [title for title in known if not sheets[title].is_hidden] or known
    if hints.subset is None and len(known) > 1:
        raise DataError(
            f"{file.name}: several sheets hold rows to train on: {', '.join(known)}.",
            f"Name one with --subset {shlex.quote(known[0])}, or take them all with --subset all.",
        )
    return known or sorted(tops, key=lambda title: (sheets[title].is_hidden, -len(tops[title])))[:1]


class _Sheet:
    """One sheet's rows, and the warnings that reading them has raised."""

    def __init__(self, file: File, sheet: Any, formulas: dict[str, str], hints: Hints) -> None:
        self.is_hidden = sheet.sheet_state != "visible"
        self._sheet, self._formulas, self._hints = sheet, formulas, hints
        self._where = f"{file.name}, sheet {sheet.title}"
        # The places, in order and each once, by their noun and the warning about them.
        self._warnings: defaultdict[tuple[str, str], dict[str, None]] = defaultdict(dict)

    def rows(self) -> Iterator[TableRow]:
        """Yield the rows that hold anything. A merged cell's text is in each of its rows."""
        sheet, reads_hidden = self._sheet, self._hints.as_is or self._hints.verbatim
        grid: defaultdict[int, dict[int, str]] = defaultdict(dict)
        for (row, column), cell in _cells(sheet).items():
            text = self._shown(cell)
            if text or isinstance(text, Cell):
                grid[row][column] = text
        for merged in sheet.merged_cells.ranges:
            text = grid.get(merged.min_row, {}).get(merged.min_col, "")
            for row in filter(grid.__contains__, range(merged.min_row + 1, merged.max_row + 1)):
                grid[row][merged.min_col] = text
        spans = [span for span in sheet.column_dimensions.values() if span.hidden]
        hidden = {n for span in spans for n in range(span.min, min(span.max, MAX_COLUMNS) + 1)}

        for row, texts in sorted(grid.items()):
            where, problem = f"{self._where}, row {row}", ""
            _check_limit(where, "cells in a row", max(texts))
            _check_limit(where, "characters in a row", sum(map(len, texts.values())))
            for column in sorted(hidden.intersection(texts)):
                letter, text = get_column_letter(column), texts[column]
                if reads_hidden:
                    self._warnings["column", _READ_ANYWAY][letter] = None
                else:
                    texts[column] = _unusable(text, text, f"column {letter} is {_HIDDEN}")
            if row in sheet.row_dimensions and sheet.row_dimensions[row].hidden:
                if reads_hidden:
                    self._warnings["row", _READ_ANYWAY][str(row)] = None
                else:
                    problem = f"it is {_HIDDEN}"
            yield TableRow(row, [texts.get(n, "") for n in range(1, max(texts) + 1)], problem)

    def notices(self, prefix: str) -> Iterator[Notice]:
        """Yield each warning once, with the first few places that it applies to."""
        for (noun, warning), places in self._warnings.items():
            named = first_few(places, _MOST_NAMED)
            yield Notice(f"{prefix}{noun}{'s' * (len(places) > 1)} {named}: {warning}")

    def _shown(self, cell: Any) -> str:
        """Return a cell's text. For rows that will be written out again, it keeps the value too."""
        value = cell.value
        if value is None:
            if cell.data_type == "str" or cell.coordinate not in self._formulas:  # as ="" saves
                return ""
            self._warnings["cell", _UNSAVED][cell.coordinate] = None
            problem = f"cell {cell.coordinate} is {_UNSAVED}"
            return _unusable("", self._formulas[cell.coordinate], problem)
        if cell.data_type == "e":
            return _unusable("", value, f"its cell in column {cell.column_letter} is {value}")
        code = _ACCOUNTING if cell.number_format == BUILTIN_FORMATS[44] else cell.number_format
        if isinstance(value, str):
            return number_formats.format_text(_unescaped(value), code)
        if cell._style.numFmtId in _EAST_ASIAN_DATES and code == "General" and 0 <= value < 10**6:
            value = from_excel(value, self._sheet.parent.epoch)
            code = BUILTIN_FORMATS[14] if isinstance(value, datetime.date) else "[$-F400]"
        text, warning = _formatted(value, code)
        if warning:
            self._warnings["cell", warning][cell.coordinate] = None
        if not self._hints.verbatim:
            return text
        is_a_day = isinstance(value, datetime.datetime) and value.time() == datetime.time()
        kept = Cell.of(text, value.date() if is_a_day else value)
        kept.number_format = code
        return kept


def _formatted(value: Any, code: str) -> tuple[str, str]:
    """Return the text for a flag, a number or a date, and a warning if the sheet may differ."""
    if isinstance(value, bool):
        return str(value).upper(), ""
    is_number, warning = isinstance(value, int | float), ""
    for start, iso in _REGIONAL.items():
        if code.startswith(start):
            code = iso
            warning = f"shown in each computer's regional format, and read as {iso}. {_SAVE_AS_CSV}"
    if _FOREIGN.search(code):
        warning = f"the number format {code} is applied with English names. {_SAVE_AS_CSV}"
    try:
        apply = number_formats.format_number if is_number else number_formats.format_moment
        return apply(value, code), warning
    except (ArithmeticError, TypeError, ValueError):
        plain = number_formats.general(value) if is_number else str(value).removesuffix(" 00:00:00")
        warning = f"the number format {code[:255]} cannot be applied, so the plain value is read"
        return plain, f"{warning}. {_SAVE_AS_CSV}"


def _cells(sheet: Any) -> dict[tuple[int, int], Any]:
    """Return the cells that the file lists. `iter_rows` would create all those between them."""
    return sheet._cells  # type: ignore[no-any-return]


def _unescaped(text: str) -> str:
    if "_x" in text:  # two escapes may be the halves of one character
        text = _ESCAPE.sub(lambda found: chr(int(found[1], 16)), text)
        text = text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
    return text.replace("\r\n", "\n")


def _unusable(text: str, value: str, problem: str) -> Cell:
    cell = Cell.of(text, value)
    cell.problem = problem
    return cell
