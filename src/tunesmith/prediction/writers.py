"""Giving rows back, as a file or in memory. Each value keeps its type and spelling if it can."""

import base64
import csv
import datetime
import json
import math
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import Any

from tunesmith.data.readers.json_files import JsonNumber
from tunesmith.data.readers.records import Spelled, Unreadable
from tunesmith.data.readers.tables import SHEET_ROWS, Cell, Heading
from tunesmith.errors import DataError, gist
from tunesmith.vision.decoding import as_data_url

RowSource = Callable[[], Iterator[Mapping[str, object]]]  # each call starts from the first row
Writer = Callable[[Path, list[str], RowSource], None]

_PADDED = re.compile(r"0\d[\d -]*")  # as a number format shows a postcode or a phone number
_OPENS_A_FORMULA = re.compile(r"\s*[=+\-@]|[\t\r]")
_NUMBER_OR_PHONE = re.compile(r"\s*([-+]?[\d.,]*\d([eE][-+]?\d+)?%?|\+\d[\d ().-]{6,})\s*")
# After the first sign: an operator, a link, a call, a cell, a range or a subtraction.
_COMPUTES = re.compile(
    r"[=|!&+*^/<>\[{$\"]|[^\W\d][\w.]*\s*\(|\b[a-z]{1,3}\d+\b|\w:\w|\d\s*-\s*\d", re.IGNORECASE
)
_NOT_IN_XML = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]")
_LIKE_AN_ESCAPE = re.compile(r"_(?=x[\da-fA-F]{4}_)")
_CELL_CHARACTERS, _EXACT_DIGITS = 2**15 - 1, 15  # Excel's limits
_ROW_GROUP = 4096
_TO_JSONL = "Name a .jsonl file with -o. Any predictions that were made are kept for that."


def in_memory(data: Any, added: list[str], rows: list[Mapping[str, object]]) -> Any:
    """A copy of `data` with the `added` columns of `rows`.

    A data frame, a dataset or an Arrow table keeps its type. Other data becomes a list of dicts.
    """
    columns = {name: [row[name] for row in rows] for name in added}
    if hasattr(data, "assign"):  # pandas
        return data.assign(**columns)
    if hasattr(data, "append_column"):  # Arrow
        for name, values in columns.items():
            data = data.append_column(name, [values])
        return data
    if hasattr(data, "flatten_indices"):  # Hugging Face
        for name, values in columns.items():
            data = data.add_column(name, values)
        return data
    if isinstance(data, list | tuple) and all(type(record) is dict for record in data):
        pairs = zip(data, rows, strict=True)
        return [record | {name: row[name] for name in added} for record, row in pairs]
    return [_plain(row) for row in rows]


def write_jsonl(path: Path, columns: list[str], rows: RowSource) -> None:
    with path.open("w", encoding="utf-8", errors="backslashreplace", newline="") as file:
        file.writelines(f"{as_json(row)}\n" for row in rows())


def write_json(path: Path, columns: list[str], rows: RowSource) -> None:
    with path.open("w", encoding="utf-8", errors="backslashreplace", newline="") as file:
        file.writelines(f"{',' if n else '['}\n{as_json(row)}" for n, row in enumerate(rows()))
        file.write("\n]\n")


def write_csv(separator: str, path: Path, columns: list[str], rows: RowSource) -> None:
    """Write CSV with a byte-order mark, which Excel needs.

    An input's semicolons stay, since the Excel that wrote them would not split at commas.
    """
    if separator == "," and isinstance(columns[0], Heading) and columns[0].separator == ";":
        separator = ";"
    with path.open("w", encoding="utf-8-sig", errors="backslashreplace", newline="") as file:
        lines = _lines(columns, rows)
        csv.writer(file, delimiter=separator).writerows(map(_csv_cell, line) for line in lines)


def write_xlsx(path: Path, columns: list[str], rows: RowSource) -> None:
    """Write a workbook, in which text is stored as text even if it looks like a formula."""
    import openpyxl
    from openpyxl.cell import WriteOnlyCell

    book = openpyxl.Workbook(write_only=True)
    sheet = book.create_sheet("predictions")

    def cell(value: object, row: int) -> object:
        if isinstance(value, Cell) and not isinstance(value.value, str):
            made = WriteOnlyCell(sheet, value.value)  # type: ignore[arg-type]
            made.number_format = value.number_format
            return made
        if _fits_a_cell(typed := _typed(value)):
            return typed
        text = _LIKE_AN_ESCAPE.sub("_x005F_", _as_text(value))
        text = _NOT_IN_XML.sub(lambda found: f"_x{ord(found[0]):04X}_", text)
        if len(text) > _CELL_CHARACTERS:
            problem = f"a text of {len(text):,} characters fits no cell of Excel"
            raise DataError(f"Row {row:,} of the output: {problem}.", _TO_JSONL)
        made = WriteOnlyCell(sheet, text)
        made.data_type = "s"
        return made

    try:
        for number, line in enumerate(_lines(columns, rows), 1):
            if number > SHEET_ROWS:
                raise DataError(f"A sheet of Excel holds only {SHEET_ROWS:,} rows.", _TO_JSONL)
            sheet.append([cell(value, number) for value in line])
    finally:
        book.save(path)  # which also deletes the sheet's temporary file


def write_parquet(path: Path, columns: list[str], rows: RowSource) -> None:
    """Write Parquet in two passes. The first finds, for each column, a type that fits every row."""
    import pyarrow as pa
    from pyarrow import parquet

    def groups() -> Iterator[dict[str, list[object]]]:
        left = rows()
        while group := list(islice(left, _ROW_GROUP)):
            yield {name: [row.get(name) for row in group] for name in columns}

    kinds = dict.fromkeys(columns, pa.null())
    mixed, typed_by_file = set[str](), set[str]()
    for group in groups():
        for name, values in group.items():
            if not all(isinstance(value, str | None) for value in values):
                typed_by_file.add(name)
            try:
                both = [pa.schema({"": kinds[name]}), pa.schema({"": _array(values).type})]
                kinds[name] = pa.unify_schemas(both, promote_options="permissive").types[0]
            except (pa.ArrowException, OverflowError):
                mixed.add(name)
    # A workbook's or YAML's column of numbers and words can be text. JSON's would lose its types.
    if unfit := mixed & typed_by_file:
        raise DataError(f"No one type of Parquet holds the column `{min(unfit)}`.", _TO_JSONL)
    kinds |= dict.fromkeys(mixed, pa.string())
    schema = pa.schema((_plain(name), kind) for name, kind in kinds.items())
    try:
        with parquet.ParquetWriter(path, schema) as writer:
            for group in groups():
                group.update({name: [_as_text(v) or None for v in group[name]] for name in mixed})
                arrays = [_array(group[name], kind) for name, kind in kinds.items()]
                writer.write_table(pa.table(arrays, schema=schema))
    except (pa.ArrowException, OverflowError) as error:
        raise DataError(f"The rows fit no types of Parquet: {gist(error)}.", _TO_JSONL) from None


WRITERS: dict[str, Writer] = {
    ".jsonl": write_jsonl,
    ".json": write_json,
    ".csv": partial(write_csv, ","),
    ".tsv": partial(write_csv, "\t"),
    ".xlsx": write_xlsx,
    ".parquet": write_parquet,
}
MAY_REFUSE = (write_xlsx, write_parquet)  # the types that cannot hold every row


def _lines(columns: list[str], rows: RowSource) -> Iterator[Iterable[object]]:
    """The header as it was written, and then each row's cells."""
    header = [name.written if isinstance(name, Heading) else name for name in columns]
    return chain([header], (map(row.get, columns) for row in rows()))


def _csv_cell(value: object) -> str:
    """A cell's text, with `'` in front if a spreadsheet could compute it. `- milk` is safe."""
    text = _as_text(value)
    opening = _OPENS_A_FORMULA.match(text)
    if not opening or _NUMBER_OR_PHONE.fullmatch(text):
        return text
    is_safe = opening[0][-1] in "+-@" and not _COMPUTES.search(text, opening.end())
    return text if is_safe else f"'{text}"


def _fits_a_cell(value: object) -> bool:
    """Whether Excel holds a value exactly as a number, a flag, a date or an empty cell."""
    if isinstance(value, datetime.datetime):
        return value.tzinfo is None and not value.microsecond and value.year > 1900
    if isinstance(value, datetime.date):
        return value.year > 1900
    is_short = isinstance(value, int) and len(str(value)) <= _EXACT_DIGITS
    return value is None or is_short or (isinstance(value, float) and math.isfinite(value))


def _array(values: list[Any], kind: Any = None) -> Any:
    """A column's values as an Arrow array. Values that came from Arrow keep their exact type."""
    import pyarrow as pa

    own = {value.type if _is_arrow(value) else None for value in values if value is not None}
    original = own.pop() if len(own) == 1 else None
    if original is not None and kind in (None, original):
        return pa.concat_arrays([pa.nulls(1, original) if v is None else v for v in values])
    return pa.array(list(map(_plain, values)), kind)


def _is_arrow(value: object) -> bool:
    """Whether a value is an Arrow array, which holds one cell of a Parquet or Arrow file."""
    return hasattr(value, "to_pylist")


def _typed(value: object) -> Any:
    """The Python value that a cell stands for, unless that would lose how the cell was written.

    YAML takes `01234` for 668 and `NO` for False, so such values stay text.
    """
    if isinstance(value, Cell):
        is_padded = isinstance(value.value, int) and _PADDED.fullmatch(value)
        return str(value) if is_padded else value.value
    if isinstance(value, Spelled):
        is_plain = isinstance(value, JsonNumber) or json.dumps(value.value) == value
        return value.value if is_plain else str(value)
    if _is_arrow(value):
        from tunesmith.data.readers.columnar import values_of

        (value,) = values_of(value, keeps_nulls=True)
        if isinstance(value, float) and math.isnan(value):  # a missing number, which JSON lacks
            return None
    return None if isinstance(value, Unreadable) else value


def _plain(value: object) -> Any:
    """A deep copy in Python's own types. Half of a surrogate pair is spelled as its escape."""
    value = _typed(value)
    if isinstance(value, Mapping):
        return {_plain(key): _plain(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_plain, value))
    return value.encode(errors="backslashreplace").decode() if isinstance(value, str) else value


def as_json(value: object) -> str:
    """A value as JSON, in which a number that came from JSON keeps all of its digits."""
    if isinstance(value, JsonNumber):
        return str(value)
    value = _typed(value)
    if isinstance(value, Mapping):
        fields = (f"{as_json(str(key))}: {as_json(item)}" for key, item in value.items())
        return f"{{{', '.join(fields)}}}"
    if isinstance(value, list):
        return f"[{', '.join(map(as_json, value))}]"
    return json.dumps(value, ensure_ascii=False, default=_as_text)


def _as_text(value: object) -> str:
    """A value as it was spelled. Lists and objects are JSON, dates ISO 8601, and bytes base64."""
    if isinstance(value, str) and not isinstance(value, Cell):
        return str(value)
    plain = _typed(value)
    if plain is None:
        return ""
    if isinstance(plain, bytes):
        return as_data_url(plain) or base64.b64encode(plain).decode()
    if isinstance(plain, datetime.date):
        return plain.isoformat()
    return as_json(plain) if isinstance(plain, Mapping | list | bool) else str(plain)
