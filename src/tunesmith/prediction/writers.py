"""Writing rows to a file of the type that its suffix names, without holding them all."""

import csv
import datetime
import math
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import Any

from tunesmith.data.readers.tables import SHEET_ROWS, Cell, Heading
from tunesmith.errors import DataError, gist
from tunesmith.prediction.values import as_json, as_text, is_arrow, typed

Rows = Callable[[], Iterator[Mapping[str, object]]]
"""Gives the rows from the start, each time that it is called."""

_OPENS_A_FORMULA = re.compile(r"\s*[=+\-@]|[\t\r]")
_NUMBER = re.compile(r"\s*([-+]?[\d.,]*\d([eE][-+]?\d+)?%?|\+\d[\d ().-]{6,})\s*")  # or a phone's
# After its first sign: an operator, a link, a call, a cell, a range or a subtraction.
_COMPUTES = re.compile(
    r"[=|!&+*^/<>\[{$\"]|[^\W\d][\w.]*\s*\(|\b[a-z]{1,3}\d+\b|\w:\w|\d\s*-\s*\d", re.IGNORECASE
)
_NOT_IN_XML = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]")
_LIKE_AN_ESCAPE = re.compile(r"_(?=x[\da-fA-F]{4}_)")
_CELL_CHARACTERS, _EXACT_DIGITS = 2**15 - 1, 15  # Excel's limits
_ROW_GROUP = 4096
_TO_JSONL = "Name a .jsonl file with -o. Any predictions that were made are kept for that."


def write_jsonl(path: Path, columns: list[str], rows: Rows) -> None:
    with _opened(path, "utf-8") as file:
        file.writelines(f"{as_json(row)}\n" for row in rows())


def write_json(path: Path, columns: list[str], rows: Rows) -> None:
    with _opened(path, "utf-8") as file:
        file.writelines(f"{',' if n else '['}\n{as_json(row)}" for n, row in enumerate(rows()))
        file.write("\n]\n")


def write_csv(separator: str, path: Path, columns: list[str], rows: Rows) -> None:
    """With a byte-order mark, which Excel needs. A `'` keeps text from being run as a formula."""

    def cell(value: object) -> str:
        text = as_text(value)
        return f"'{text}" if _could_run(text) else text

    with _opened(path, "utf-8-sig") as file:
        lines = _lines(columns, rows)
        csv.writer(file, delimiter=separator).writerows(map(cell, line) for line in lines)


def write_xlsx(path: Path, columns: list[str], rows: Rows) -> None:
    """Text is stored as text, whatever it begins with."""
    import openpyxl
    from openpyxl.cell import WriteOnlyCell

    book = openpyxl.Workbook(write_only=True)
    sheet = book.create_sheet("predictions")

    def cell(value: object) -> object:
        plain = typed(value)
        if isinstance(value, Cell) and not isinstance(value.value, str):
            made = WriteOnlyCell(sheet, value.value)  # type: ignore[arg-type]
            made.number_format = value.number_format
            return made
        if plain is None or _fits_a_cell(plain):
            return plain
        text = _LIKE_AN_ESCAPE.sub("_x005F_", as_text(value))
        text = _NOT_IN_XML.sub(lambda found: f"_x{ord(found[0]):04X}_", text)
        if len(text) > _CELL_CHARACTERS:
            raise DataError(f"a text of {len(text):,} characters fits no cell of Excel", _TO_JSONL)
        made = WriteOnlyCell(sheet, text)
        made.data_type = "s"
        return made

    try:
        for number, line in enumerate(_lines(columns, rows), 1):
            if number > SHEET_ROWS:
                raise DataError(f"a sheet of Excel holds only {SHEET_ROWS:,} rows", _TO_JSONL)
            sheet.append(list(map(cell, line)))
    except DataError as error:
        raise DataError(f"Row {number:,} of the output: {error.problem}.", _TO_JSONL) from None
    finally:
        book.save(path)  # which also deletes the sheet's temporary file


def write_parquet(path: Path, columns: list[str], rows: Rows) -> None:
    """In two passes, of which the first finds types that hold every row."""
    import pyarrow as pa
    from pyarrow import parquet

    unfit = (pa.ArrowException, OverflowError)

    def groups() -> Iterator[dict[str, list[object]]]:
        left = rows()
        while some := list(islice(left, _ROW_GROUP)):
            yield {name: [row.get(name) for row in some] for name in columns}

    kinds = dict.fromkeys(columns, pa.null())
    mixed, typed_by_file = set[str](), set[str]()
    for group in groups():
        for name, values in group.items():
            if not all(isinstance(value, str | None) for value in values):
                typed_by_file.add(name)
            try:
                both = [pa.schema({"": kinds[name]}), pa.schema({"": _array(values).type})]
                kinds[name] = pa.unify_schemas(both, promote_options="permissive").types[0]
            except unfit:
                mixed.add(name)
    # A workbook's or YAML's column of numbers and words can be text. JSON's would lose its types.
    for name in mixed & typed_by_file:
        raise DataError(f"No one type of Parquet holds the column `{name}`.", _TO_JSONL)
    kinds |= dict.fromkeys(mixed, pa.string())
    schema = pa.schema((_in_utf8(name), kind) for name, kind in kinds.items())
    try:
        with parquet.ParquetWriter(path, schema) as writer:
            for group in groups():
                group.update({name: [as_text(v) or None for v in group[name]] for name in mixed})
                arrays = [_array(group[name], kind) for name, kind in kinds.items()]
                writer.write_table(pa.table(arrays, schema=schema))
    except unfit as error:
        raise DataError(f"The rows fit no types of Parquet: {gist(error)}.", _TO_JSONL) from None


WRITERS: dict[str, Callable[[Path, list[str], Rows], None]] = {
    ".jsonl": write_jsonl,
    ".json": write_json,
    ".csv": partial(write_csv, ","),
    ".tsv": partial(write_csv, "\t"),
    ".xlsx": write_xlsx,
    ".parquet": write_parquet,
}
MAY_REFUSE = (write_xlsx, write_parquet)  # the types that cannot hold every row


def _opened(path: Path, encoding: str) -> Any:
    return path.open("w", encoding=encoding, errors="backslashreplace", newline="")


def _lines(columns: list[str], rows: Rows) -> Iterator[Iterable[object]]:
    """The header as it was written, and then each row's cells."""
    header = [name.written if isinstance(name, Heading) else name for name in columns]
    return chain([header], (map(row.get, columns) for row in rows()))


def _could_run(text: str) -> bool:
    """Whether a spreadsheet could compute anything from a cell. `- milk` and `@jo` are safe."""
    opening = _OPENS_A_FORMULA.match(text)
    if not opening or _NUMBER.fullmatch(text):
        return False
    return opening[0][-1] not in "+-@" or bool(_COMPUTES.search(text, opening.end()))


def _fits_a_cell(value: object) -> bool:
    """Whether Excel holds a value exactly as a number, a flag or a date."""
    if isinstance(value, datetime.datetime):
        return value.tzinfo is None and not value.microsecond and value.year > 1900
    if isinstance(value, datetime.date):
        return value.year > 1900
    is_short = isinstance(value, int) and len(str(value)) <= _EXACT_DIGITS
    return is_short or (isinstance(value, float) and math.isfinite(value))


def _array(values: list[Any], kind: Any = None) -> Any:
    """A column's values in Arrow. Those that came from Arrow keep their very type."""
    import pyarrow as pa

    own = {value.type if is_arrow(value) else None for value in values if value is not None}
    if len(own) == 1 and (first := own.pop()) is not None and kind in (None, first):
        return pa.concat_arrays([pa.nulls(1, first) if v is None else v for v in values])
    return pa.array(list(map(_in_utf8, values)), kind)


def _in_utf8(value: object) -> Any:
    """A typed copy of a value, in which half of a surrogate pair is spelled as its escape."""
    value = typed(value)
    if isinstance(value, Mapping):
        return {_in_utf8(key): _in_utf8(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_in_utf8, value))
    return value.encode(errors="backslashreplace").decode() if isinstance(value, str) else value
