"""Reads Excel workbooks: chooses the sheets that hold training data, and yields their records."""

import shlex
import zipfile
import zlib
from xml.parsers.expat import ExpatError

from tunesmith.config import suggest
from tunesmith.data.readers import tables
from tunesmith.data.readers.files import File
from tunesmith.data.readers.records import Doubt, Hints, Notice, Record, Records, Unreadable
from tunesmith.data.readers.worksheets import HIDDEN, Worksheet
from tunesmith.data.readers.xlsx import Sheet, Workbook
from tunesmith.errors import DataError

ALL_SHEETS = "all"

_DAMAGE = (
    zipfile.BadZipFile,
    zlib.error,
    EOFError,
    OSError,  # an offset before the file's start
    RuntimeError,  # a part that is marked as encrypted, or packed in an unknown way
    ExpatError,
    LookupError,
    OverflowError,
    TypeError,
    ValueError,
)


def read_workbook(file: File, hints: Hints) -> Records:
    """Yields a record for each row of the chosen sheets, with cells as the text that they show."""
    with file.seekable() as stream:
        try:
            book = Workbook(zipfile.ZipFile(stream), file.name)
            chosen = _choose_sheets(book, hints)
            if others := [sheet.title for sheet in book.sheets if sheet not in chosen]:
                yield Notice(f"sheets that are not used: {', '.join(others)}")
            for sheet in chosen:
                if sheet.is_hidden and hints.subset != sheet.title:
                    yield Doubt(f"sheet {sheet.title} is hidden")
                where = f"sheet {sheet.title}" if len(chosen) > 1 else ""
                worksheet = Worksheet(book, sheet, hints, where)
                found = tables.read_table(worksheet.rows(), hints, where=where)
                yield from (_marked(record, worksheet) for record in found)
                yield from worksheet.doubts.notices()
        except _DAMAGE as error:
            raise file.damaged(error) from None


def _choose_sheets(book: Workbook, hints: Hints) -> list[Sheet]:
    """The sheet that the user names, or those with known columns, or else the fullest one."""
    by_title = {sheet.title: sheet for sheet in book.sheets}
    if hints.subset in by_title:
        return [by_title[hints.subset]]
    if len(book.sheets) == 1:
        return book.sheets
    if hints.subset not in (None, ALL_SHEETS):
        raise DataError(
            f"{book.name} has no sheet {hints.subset!r}.", suggest(hints.subset, by_title)
        )
    known, lengths = [], {}
    for sheet in book.sheets:
        top = tables.top_rows(Worksheet(book, sheet, hints).unmerged_rows())
        lengths[sheet] = len(top)
        if tables.known_header(top, hints) is not None:
            known.append(sheet)
    if not (hints.subset and hints.as_is):
        known = [sheet for sheet in known if not sheet.is_hidden] or known
    if hints.subset is None and len(known) > 1:
        titles = [sheet.title for sheet in known]
        raise DataError(
            f"{book.name}: several sheets hold rows to train on: {', '.join(titles)}.",
            f"Name one with --subset {shlex.quote(titles[0])}, or take them all with "
            f"--subset {ALL_SHEETS}.",
        )
    return known or sorted(lengths, key=lambda sheet: (sheet.is_hidden, -lengths[sheet]))[:1]


def _marked(record: Record | Notice, sheet: Worksheet) -> Record | Notice:
    """Makes a hidden row unreadable, and each cell with a problem, so that its use is reported."""
    if isinstance(record, Record) and isinstance(fields := record.value, dict):
        if record.row in sheet.hidden_rows:
            return record._replace(value=Unreadable(f"it is {HIDDEN}"))
        for name, text in fields.items():
            if isinstance(text, tables.Cell) and text.problem:
                fields[name] = Unreadable(text.problem)
    return record
