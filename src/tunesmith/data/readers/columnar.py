"""Parquet and Arrow files, a batch at a time."""

from collections.abc import Callable, Iterable, Iterator
from typing import IO, Any

import pyarrow
import pyarrow.ipc
import pyarrow.parquet

from tunesmith.data.readers import json_files, records
from tunesmith.data.readers.files import File
from tunesmith.data.readers.records import Hints, Records

_BATCH_ROWS = 256


def read_parquet(file: File, hints: Hints) -> Records:
    def batches(stream: IO[bytes]) -> Iterable[Any]:
        table = pyarrow.parquet.ParquetFile(stream, buffer_size=2**20, pre_buffer=False)
        return table.iter_batches(_BATCH_ROWS, use_threads=False)  # type: ignore[no-any-return]

    return _read(file, batches)


def read_arrow(file: File, hints: Hints) -> Records:
    def batches(stream: IO[bytes]) -> Iterable[Any]:
        if not file.start.startswith(b"ARROW1"):
            return pyarrow.ipc.open_stream(stream)  # type: ignore[no-any-return]
        table = pyarrow.ipc.open_file(stream)
        return map(table.get_batch, range(table.num_record_batches))

    return _read(file, batches)


def rows_in(batches: Iterable[Any]) -> Iterator[dict[str, object]]:
    for batch in batches:
        converters = [_converter(field.type) for field in batch.schema]
        for start in range(0, batch.num_rows, _BATCH_ROWS):
            columns = [_values(column) for column in batch.slice(start, _BATCH_ROWS).columns]
            for cells in zip(*columns, strict=True):
                values = (convert(cell) for convert, cell in zip(converters, cells, strict=True))
                yield dict(zip(batch.schema.names, values, strict=True))


def _values(column: Any) -> list[Any]:
    if pyarrow.types.is_float32(column.type):  # or 0.1 would be 0.10000000149011612
        column = column.cast("string").cast("float64")
    try:
        return column.to_pylist()  # type: ignore[no-any-return]
    except (OverflowError, ValueError) as error:  # which matters only if the column is used
        return [records.Unreadable(f"a column of {column.type} holds a bad value: {error}")] * len(
            column
        )


def _read(file: File, batches: Callable[[IO[bytes]], Iterable[Any]]) -> Records:
    with file.seekable() as stream:
        try:
            yield from records.numbered(rows_in(batches(stream)))
        except (pyarrow.ArrowException, OSError, UnicodeError) as error:
            raise file.damaged(error) from None


def _converter(kind: Any) -> Callable[[Any], object]:
    """Drops the nulls that a struct adds for other rows' keys. JSON keeps its author's."""
    if getattr(kind, "extension_name", None) == "arrow.json":
        return lambda text: text and json_files.parse(text)
    if pyarrow.types.is_struct(kind):
        fields = {field.name: _converter(field.type) for field in kind}
        return lambda row: row and {k: fields[k](v) for k, v in row.items() if v is not None}
    if pyarrow.types.is_map(kind):
        convert = _converter(kind.item_type)
        return lambda pairs: pairs and {key: convert(item) for key, item in pairs}
    if pyarrow.types.is_nested(kind) and hasattr(kind, "value_type"):
        convert = _converter(kind.value_type)
        return lambda items: items and [convert(item) for item in items]
    return lambda value: value
