"""Reads Parquet and Arrow files a batch at a time, and measures each row before it is built."""

from collections.abc import Callable, Iterable, Iterator
from typing import IO, Any

import numpy as np
import pyarrow
import pyarrow.compute
import pyarrow.ipc
import pyarrow.parquet
from pyarrow import types

from tunesmith.data import class_labels
from tunesmith.data.readers import json_files, records, tables
from tunesmith.data.readers.files import File
from tunesmith.data.readers.records import Hints, Records, Unreadable
from tunesmith.errors import DataError

_BATCH_ROWS = 256
_BATCH_BYTES = 2**27
_BYTES_PER_CHARACTER = 4  # at most, in UTF-8
_TEXT_TYPES = (pyarrow.string(), pyarrow.large_string(), pyarrow.binary(), pyarrow.large_binary())
_VIEW_TYPES = (pyarrow.string_view(), pyarrow.binary_view())
_SPLIT_IT = "Leave out the columns that are not training data, or split long rows into several."


def read_parquet(file: File, hints: Hints) -> Records:
    """Yields a record for each row of a Parquet file."""

    def batches(stream: IO[bytes]) -> Iterator[Any]:
        table = pyarrow.parquet.ParquetFile(
            stream, buffer_size=2**20, pre_buffer=False, page_checksum_verification=True
        )
        first_row = 1
        for index in range(table.num_row_groups):
            group = table.metadata.row_group(index)
            if group.num_rows:
                size = _batch_rows(group, f"{file.name}, from row {first_row}")
                yield from table.iter_batches(size, row_groups=[index], use_threads=False)
            first_row += group.num_rows

    return _read(file, hints, batches)


def read_arrow(file: File, hints: Hints) -> Records:
    """Yields a record for each row of an Arrow stream or file (Feather)."""

    def batches(stream: IO[bytes]) -> Iterable[Any]:
        options = pyarrow.ipc.IpcReadOptions(use_threads=False)
        if not file.start.startswith(b"ARROW1"):
            return pyarrow.ipc.open_stream(stream, options=options)  # type: ignore[no-any-return]
        table = pyarrow.ipc.open_file(stream, options=options)
        return map(table.get_batch, range(table.num_record_batches))

    return _read(file, hints, batches)


def rows_in(batches: Iterable[Any]) -> Iterator[dict[str, object] | Unreadable]:
    """Yields the rows of Arrow record batches as dicts. One that is past a limit is unreadable."""
    for batch in batches:
        names, named = _names(batch), class_labels.for_schema(batch.schema)
        for start in range(0, batch.num_rows, _BATCH_ROWS):
            for part in _within_limits(batch.slice(start, _BATCH_ROWS)):
                if isinstance(part, Unreadable):
                    yield part
                    continue
                for cells in zip(*map(values_of, part.columns), strict=True):
                    yield named(dict(zip(names, cells, strict=True)))


def _names(batch: Any) -> list[str]:
    names: list[str] = batch.schema.names
    return tables.distinct_names(names) if len(set(names)) < len(names) else names


def _read(file: File, hints: Hints, batches: Callable[[IO[bytes]], Iterable[Any]]) -> Records:
    row = 0
    with file.seekable() as stream:
        try:
            for batch in batches(stream):
                columns = dict(zip(_names(batch), batch.columns, strict=True))
                for index, record in enumerate(records.numbered(rows_in([batch]), row + 1)):
                    row = record.row
                    if hints.verbatim:  # an array of one value keeps any type exactly
                        cells = {name: column.slice(index, 1) for name, column in columns.items()}
                        record = record._replace(stored=cells)
                    yield record
        except MemoryError:  # a page or a batch is unpacked whole, and its size is not on record
            raise DataError(
                f"{file.name}, from row {row + 1}: a block that unpacks to more than fits in "
                "memory.",
                f"{_SPLIT_IT} If none is long, write the file in smaller batches.",
            ) from None
        except (pyarrow.ArrowException, OSError, UnicodeError) as error:
            raise file.damaged(error) from None


def _batch_rows(group: Any, where: str) -> int:
    """How many rows of a Parquet row group to decode at once, judged by its metadata alone."""
    size = values = largest = 0.0  # of a row
    for column in map(group.column, range(group.num_columns)):
        size += column.total_uncompressed_size / group.num_rows
        values += column.num_values / group.num_rows
        if column.physical_type == "BYTE_ARRAY" and column.has_dictionary_page:
            # One entry may fill the dictionary, and each value may be a copy of it.
            packed = column.data_page_offset - column.dictionary_page_offset
            ratio = column.total_uncompressed_size / max(column.total_compressed_size, 1)
            largest = max(largest, packed * ratio)
    if size > _BYTES_PER_CHARACTER * records.MAX_CHARACTERS or values > 16 * records.MAX_VALUES:
        raise DataError(
            f"{where}: rows of {size:,.0f} bytes and {values:,.0f} values on average. A row's "
            f"limit is {records.MAX_CHARACTERS:,} characters and {records.MAX_VALUES:,} values.",
            _SPLIT_IT,
        )
    return int(min(max(_BATCH_BYTES / max(size + 8 * values, largest, 1), 1), _BATCH_ROWS))


def _within_limits(batch: Any) -> Iterator[Any]:
    """Halves a batch until each part is small enough to build, or is one row that is not."""
    sizes = [_measure(column) for column in batch.columns]
    size, values = sum(size for size, _ in sizes), sum(values for _, values in sizes)
    if size <= _BYTES_PER_CHARACTER * records.MAX_CHARACTERS and values <= records.MAX_VALUES:
        yield batch
    elif batch.num_rows > 1:
        yield from _within_limits(batch.slice(0, batch.num_rows // 2))
        yield from _within_limits(batch.slice(batch.num_rows // 2))
    elif values > records.MAX_VALUES:
        yield Unreadable(f"it holds over {records.MAX_VALUES:,} values")
    else:
        yield Unreadable(f"it is longer than {records.MAX_CHARACTERS:,} characters")


def _measure(array: Any) -> tuple[int, int]:
    """The bytes of text, and the number of values, that an array would have in Python."""
    kind = array.type
    if isinstance(kind, pyarrow.BaseExtensionType):
        return _measure(array.storage)
    if types.is_struct(kind):
        parts = [_measure(field) for field in array.flatten()]
        return sum(size for size, _ in parts), sum(values for _, values in parts)
    if types.is_map(kind):
        first, last = array.offsets[0].as_py(), array.offsets[-1].as_py()
        return _measure(array.values.slice(first, last - first))
    if types.is_dictionary(kind):
        lengths = _lengths(array.dictionary)
        used = array.indices.drop_null().to_numpy()
        return (0 if lengths is None else int(lengths[used].sum())), len(array)
    if _is_list(kind):
        size, values = _measure(array.flatten())
        return size, max(values, len(array))
    return (0 if (lengths := _lengths(array)) is None else int(lengths.sum())), len(array)


def _lengths(array: Any) -> Any:
    """Each value's length in bytes as a NumPy array, or None unless they are text or bytes."""
    if array.type in _VIEW_TYPES and len(array):
        views = np.frombuffer(array.buffers()[1], np.int32)  # four to a value, its length first
        return views[4 * array.offset :: 4][: len(array)]
    if array.type in _TEXT_TYPES:
        return pyarrow.compute.binary_length(array).fill_null(0).to_numpy()
    return None


def _is_list(kind: Any) -> bool:
    return bool(types.is_nested(kind) and hasattr(kind, "value_field"))


def values_of(column: Any, keeps_nulls: bool = False) -> list[Any]:
    """A column's values as Python objects."""
    if types.is_float32(column.type):  # or 0.1 would be 0.10000000149011612
        column = column.cast("string").cast("float64")
    try:
        values = column.to_pylist()
    except (OverflowError, ValueError) as error:  # which matters only if the column is used
        return [Unreadable(f"a column of {column.type} holds a bad value: {error}")] * len(column)
    return list(map(_converter(column.type, keeps_nulls), values))


def _converter(kind: Any, keeps_nulls: bool) -> Callable[[Any], object]:
    """A function that drops the nulls which a struct adds to a value for other rows' keys."""
    if getattr(kind, "extension_name", None) == "arrow.json":  # its nulls are its author's
        return lambda text: text and json_files.parse(text)
    if types.is_struct(kind):
        fields = {field.name: _converter(field.type, keeps_nulls) for field in kind}
        return lambda row: (
            row and {k: fields[k](v) for k, v in row.items() if keeps_nulls or v is not None}
        )
    if types.is_map(kind):
        convert = _converter(kind.item_type, keeps_nulls)
        return lambda pairs: None if pairs is None else {key: convert(item) for key, item in pairs}
    if _is_list(kind):
        convert = _converter(kind.value_type, keeps_nulls)
        return lambda items: items and [convert(item) for item in items]
    return lambda value: value
