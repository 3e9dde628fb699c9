"""Excel workbooks. A cell is read as the text that Excel shows for it."""

import datetime
import re
import warnings
import zipfile
from collections.abc import Iterator
from decimal import ROUND_HALF_UP, Decimal, localcontext
from itertools import islice
from typing import Any

import openpyxl
from openpyxl.utils.escape import unescape

from tunesmith.config import suggest
from tunesmith.data.readers import tables
from tunesmith.data.readers.files import File
from tunesmith.data.readers.records import Hints, Notice, Records
from tunesmith.data.readers.tables import TOP_ROWS, Row
from tunesmith.errors import DataError

MAX_UNPACKED_BYTES = 2**31
ALL_SHEETS = "all"

_FIXED = re.compile(
    r'"?(?P<sign>[$€£¥]?)"?(?P<grouped>#,##)?(?P<whole>0+)(\.(?P<decimals>0+))?(?P<percent>%)?'
)


def read_workbook(file: File, hints: Hints) -> Records:
    with file.seekable() as stream:
        try:
            _check_archive(zipfile.ZipFile(stream), file.name)
            with warnings.catch_warnings(action="ignore"):  # of styles that it does not know
                book = openpyxl.load_workbook(stream, read_only=True, data_only=True)
            sheets = {sheet.title: sheet for sheet in book.worksheets}
            chosen = _choose(sheets, file.name, hints)
            if others := [title for title in sheets if title not in chosen]:
                yield Notice(f"sheets that are not used: {', '.join(others)}")
            for title in chosen:
                rows, where = _rows(sheets[title]), f"sheet {title}" if len(chosen) > 1 else ""
                top = list(islice(rows, TOP_ROWS))
                yield from tables.read_table(top, rows, hints, where=where, may_overflow=True)
        except (zipfile.BadZipFile, KeyError, ValueError, TypeError, SyntaxError) as error:
            raise file.damaged(error) from None


def _check_archive(archive: zipfile.ZipFile, name: str) -> None:
    if "xl/workbook.xml" not in archive.namelist():
        raise DataError(
            f"{name}: a zip archive or an office file, but not an xlsx workbook.",
            "Unpack it and name the folder, or save it as xlsx, CSV, text or PDF.",
        )
    if sum(entry.file_size for entry in archive.infolist()) > MAX_UNPACKED_BYTES:
        raise DataError(f"{name}: over 2 GiB unpacked, a workbook's limit.", "Save it as CSV.")


def _choose(sheets: dict[str, Any], name: str, hints: Hints) -> list[str]:
    if hints.subset in sheets:
        return [hints.subset]
    if hints.subset not in (None, ALL_SHEETS) and len(sheets) > 1:
        raise DataError(f"{name} has no sheet {hints.subset!r}.", suggest(hints.subset, sheets))
    tops = {title: list(islice(_rows(sheet), TOP_ROWS)) for title, sheet in sheets.items()}
    known = [title for title, top in tops.items() if tables.known_header(top, hints) is not None]
    if len(known) > 1 and hints.subset is None:
        raise DataError(
            f"{name}: several sheets hold rows to train on: {', '.join(known)}.",
            f"Name one with --subset {known[0]!r}, or take them all with --subset {ALL_SHEETS}.",
        )
    return known or sorted(tops, key=lambda title: -len(tops[title]))[:1]


def _rows(sheet: Any) -> Iterator[Row]:
    sheet.reset_dimensions()  # some programs write wrong ones, and rows would be lost
    for number, row in enumerate(sheet.iter_rows(), 1):
        if any(cells := [_shown(cell) for cell in row]):
            yield number, cells


def _shown(cell: Any) -> str:
    value = cell.value
    if value is None or cell.data_type == "e":  # as #N/A
        return ""
    if isinstance(value, str):
        return unescape(value).replace("\r\n", "\n")
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, datetime.datetime) and value.time() == datetime.time():
        return value.date().isoformat()
    if isinstance(value, datetime.time | datetime.timedelta):
        return _clock(value, cell.number_format.lower())
    if not isinstance(value, int | float):
        return str(value)
    if not (fixed := _FIXED.fullmatch(cell.number_format or "")):
        return f"{value:.15g}" if isinstance(value, float) else str(value)
    decimals, percent = len(fixed["decimals"] or ""), fixed["percent"] or ""
    width = len(fixed["whole"]) + (decimals and decimals + 1)
    exact = Decimal(f"{value:.15g}") * (100 if percent else 1)
    with localcontext(rounding=ROUND_HALF_UP):
        digits = f"{exact:0{width}{',' if fixed['grouped'] else ''}.{decimals}f}"
    return fixed["sign"] + digits + percent


def _clock(value: datetime.time | datetime.timedelta, style: str) -> str:
    if isinstance(value, datetime.time):
        value = datetime.timedelta(hours=value.hour, minutes=value.minute, seconds=value.second)
    minutes, seconds = divmod(round(value.total_seconds()), 60)
    shown = f"{minutes // 60:0{1 + ('hh' in style)}}:{minutes % 60:02}"
    return f"{shown}:{seconds:02}" if "s" in style else shown
