"""Parquet and Arrow, read a batch at a time."""

import json
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from typing import IO, Any

import pyarrow
import pyarrow.ipc
import pyarrow.parquet
from pyarrow import types

from tunesmith.data.readers import json_files, records, tables
from tunesmith.data.readers.files import File
from tunesmith.data.readers.records import Hints, Records, Unreadable

_BATCH_ROWS = 256


def read_columns(file: File, hints: Hints) -> Records:
    """Yield a record for each row of a Parquet file, an Arrow file (Feather) or an Arrow stream."""
    row = 0
    with file.parsing() as stream:
        for batch in _batches(stream, file.start):
            columns = dict(zip(_names(batch), batch.columns, strict=True))
            for index, record in enumerate(records.numbered(rows_in([batch]), row + 1)):
                row = record.row
                if hints.verbatim:  # an array of one value keeps any type exactly
                    cells = {name: column.slice(index, 1) for name, column in columns.items()}
                    record = record._replace(stored=cells)
                yield record


def rows_in(batches: Iterable[Any]) -> Iterator[dict[str, object]]:
    """Yield the rows of Arrow record batches as dicts."""
    for batch in batches:
        names, features = _names(batch), class_features(batch.schema)
        for start in range(0, batch.num_rows, _BATCH_ROWS):
            columns = map(values_of, batch.slice(start, _BATCH_ROWS).columns)
            for cells in zip(*columns, strict=True):
                yield with_class_names(dict(zip(names, cells, strict=True)), features)


def values_of(column: Any, keeps_nulls: bool = False) -> list[Any]:
    """Return a column's values as Python objects."""
    if types.is_float32(column.type):  # or 0.1 would be 0.10000000149011612
        column = column.cast("string").cast("float64")
    try:
        values = column.to_pylist()
    except (OverflowError, ValueError) as error:  # which matters only if the column is used
        return [Unreadable(f"a column of {column.type} holds a bad value: {error}")] * len(column)
    return list(map(_converter(column.type, keeps_nulls), values))


def class_features(schema: Any) -> dict[str, Any]:
    """Return the features that hold a `ClassLabel`, as `datasets` records them in a schema."""
    with suppress(AttributeError, LookupError, RecursionError, TypeError, ValueError):
        features = json.loads(schema.metadata[b"huggingface"])["info"]["features"]
        return {name: one for name, one in features.items() if "ClassLabel" in json.dumps(one)}
    return {}


def with_class_names(value: Any, feature: Any) -> Any:
    """Put each class's name in place of the number that `datasets` stores, at any depth."""
    if feature and isinstance(feature, list):  # how older releases wrote a list
        feature = {"feature": feature[0]}
    if not feature or not isinstance(feature, Mapping):
        return value
    if feature.get("_type") == "ClassLabel" and type(value) is int:
        names = feature.get("names") or ()
        if value == -1:  # an unlabelled row
            return None
        return names[value] if 0 <= value < len(names) else value
    if isinstance(value, list):
        return [with_class_names(item, feature.get("feature")) for item in value]
    if isinstance(value, dict):
        return {key: with_class_names(item, feature.get(key)) for key, item in value.items()}
    return value


def _batches(stream: IO[bytes], start: bytes) -> Iterator[Any]:
    options = pyarrow.ipc.IpcReadOptions(use_threads=False)
    if start.startswith(b"PAR1"):
        table = pyarrow.parquet.ParquetFile(
            stream, buffer_size=2**20, pre_buffer=False, page_checksum_verification=True
        )
        for group in range(table.num_row_groups):
            yield from table.iter_batches(_BATCH_ROWS, row_groups=[group], use_threads=False)
    elif start.startswith(b"ARROW1"):
        table = pyarrow.ipc.open_file(stream, options=options)
        yield from map(table.get_batch, range(table.num_record_batches))
    else:
        yield from pyarrow.ipc.open_stream(stream, options=options)


def _names(batch: Any) -> list[str]:
    names: list[str] = batch.schema.names
    return tables.distinct_names(names) if len(set(names)) < len(names) else names


def _converter(kind: Any, keeps_nulls: bool) -> Callable[[Any], object]:
    """Return a function that drops the nulls which a struct adds for other rows' keys."""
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
    if hasattr(kind, "value_field"):  # any kind of list
        convert = _converter(kind.value_type, keeps_nulls)
        return lambda items: items and [convert(item) for item in items]
    return lambda value: value
