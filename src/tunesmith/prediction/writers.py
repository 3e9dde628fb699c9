"""Writing rows to a file of the type that its suffix names, without holding them all."""

import csv
import json
import re
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import Any

from tunesmith.data.readers.records import Spelled, Unreadable
from tunesmith.errors import DataError, gist

Rows = Callable[[], Iterator[Mapping[str, object]]]
"""Gives the rows from the start, each time that it is called."""

_FORMULA = re.compile(r"\s*[=+\-@]|[\t\r]")
_NUMBER = re.compile(r"\s*[-+]?[\d.,]*\d([eE][-+]?\d+)?%?\s*")
_NOT_IN_XML = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]")
_EMBEDDED_IMAGE = re.compile(r"data:image/\w+;base64,[\w+/=]*")
_SHEET_ROWS, _CELL_CHARACTERS, _EXACT_DIGITS = 2**20, 2**15 - 1, 15  # Excel's limits
_ROW_GROUP = 4096
_TO_JSONL = "Name a .jsonl file with -o. The predictions are kept for that."


def write_jsonl(path: Path, columns: list[str], rows: Rows) -> None:
    with _opened(path, "utf-8") as file:
        file.writelines(f"{_json(row)}\n" for row in rows())


def write_json(path: Path, columns: list[str], rows: Rows) -> None:
    with _opened(path, "utf-8") as file:
        file.writelines(f"{',' if n else '['}\n{_json(row)}" for n, row in enumerate(rows()))
        file.write("\n]\n")


def write_csv(separator: str, path: Path, columns: list[str], rows: Rows) -> None:
    """With a byte-order mark, which Excel needs. A `'` keeps text from being run as a formula."""

    def cell(value: object) -> str:
        text = _text(value)
        return f"'{text}" if _FORMULA.match(text) and not _NUMBER.fullmatch(text) else text

    with _opened(path, "utf-8-sig") as file:
        lines = chain([columns], (map(row.get, columns) for row in rows()))
        csv.writer(file, delimiter=separator).writerows(map(cell, line) for line in lines)


def write_xlsx(path: Path, columns: list[str], rows: Rows) -> None:
    """Text is stored as text, whatever it begins with."""
    import openpyxl
    from openpyxl.cell import WriteOnlyCell

    book = openpyxl.Workbook(write_only=True)
    sheet = book.create_sheet("predictions")

    def cell(value: object) -> object:
        plain = _plain(value)
        is_exact = isinstance(plain, int) and len(str(plain)) <= _EXACT_DIGITS
        if plain is None or is_exact or isinstance(plain, float):
            return plain
        text = _NOT_IN_XML.sub(lambda found: f"_x{ord(found[0]):04X}_", _text(value))
        if len(text) > _CELL_CHARACTERS:
            raise DataError(f"A text of {len(text):,} characters fits no cell of Excel.", _TO_JSONL)
        made = WriteOnlyCell(sheet, text)
        made.data_type = "s"
        return made

    try:
        for number, line in enumerate(chain([columns], (map(r.get, columns) for r in rows()))):
            if number == _SHEET_ROWS:
                raise DataError(f"A sheet of Excel holds only {_SHEET_ROWS:,} rows.", _TO_JSONL)
            sheet.append(list(map(cell, line)))
    finally:
        book.save(path)  # which also deletes the sheet's temporary file


def write_parquet(path: Path, columns: list[str], rows: Rows) -> None:
    """In two passes, of which the first finds types that hold every row."""
    import pyarrow as pa
    from pyarrow import parquet

    def groups() -> Iterator[dict[str, list[object]]]:
        left = rows()
        while some := list(islice(left, _ROW_GROUP)):
            yield {name: [_plain(row.get(name)) for row in some] for name in columns}

    try:
        schemas = [pa.table(group).schema for group in groups()]
        schema = pa.unify_schemas(schemas, promote_options="permissive")
        with parquet.ParquetWriter(path, schema) as writer:
            for group in groups():
                writer.write_table(pa.table(group, schema))
    except (pa.ArrowException, OverflowError) as error:
        raise DataError(f"The rows fit no types of Parquet: {gist(error)}.", _TO_JSONL) from None


WRITERS: dict[str, Callable[[Path, list[str], Rows], None]] = {
    ".jsonl": write_jsonl,
    ".json": write_json,
    ".csv": partial(write_csv, ","),
    ".tsv": partial(write_csv, "\t"),
    ".xlsx": write_xlsx,
    ".parquet": write_parquet,
}


def _opened(path: Path, encoding: str) -> Any:
    return path.open("w", encoding=encoding, errors="backslashreplace", newline="")


def _plain(value: object) -> object:
    """A value with the types that its file gave it."""
    if isinstance(value, Mapping):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_plain, value))
    if isinstance(value, Spelled):
        return value.value if isinstance(value.value, int | float | None) else str(value)
    return None if isinstance(value, Unreadable) else value


def _json(value: object) -> str:
    return json.dumps(_plain(value), ensure_ascii=False, default=str)


def _text(value: object) -> str:
    """A value as it was spelled, or as JSON."""
    if value is None or isinstance(value, Unreadable):
        return ""
    text = str(value) if isinstance(value, str) else _json(value)
    return _EMBEDDED_IMAGE.sub("<image>", text)  # which would fit no cell
