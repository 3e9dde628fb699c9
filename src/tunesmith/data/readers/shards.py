"""Cerebras Model Zoo's HDF5 shards, whose rows hold ids, a loss mask and shifted labels."""

import math
from typing import Any

import numpy as np

from tunesmith import extras
from tunesmith.data.readers.files import File
from tunesmith.data.readers.records import MAX_VALUES, Hints, Record, Records, Unreadable
from tunesmith.errors import DataError
from tunesmith.ops.sequence import TokenSequence

_VALUES_AT_ONCE = 2**20
_MAX_CHUNK_BYTES = 2**29  # HDF5 unpacks a chunk whole
_MAX_PACKING = 10_000  # gzip reaches 1,032; beyond that, rows were declared but never written


def read_shard(file: File, hints: Hints) -> Records:
    """Yield a token sequence for each row of a shard."""
    h5py = extras.require("h5py", "h5py", "Reading HDF5 shards")
    with file.parsing() as stream, h5py.File(stream) as shard:
        is_in_file = isinstance(shard.get("data", getlink=True), h5py.HardLink)
        rows: Any = shard["data"] if is_in_file else None
        _check(rows, file.name)
        step = max(1, _VALUES_AT_ONCE // rows.shape[2])
        for start in range(0, len(rows), step):
            for number, row in enumerate(rows[start : start + step], start + 1):
                yield Record(number, _sequence(*row), row.shape[1])


def _check(rows: Any, name: str) -> None:
    """Refuse a dataset of another shape, one that lives in other files, or one past a limit."""
    shape: Any = getattr(rows, "shape", None) or ()
    is_shaped = len(shape) == 3 and shape[1] == 3 and 0 < shape[2] <= MAX_VALUES
    if not is_shaped or rows.dtype.kind not in "iu" or rows.external or rows.is_virtual:
        raise DataError(
            f"{name}: it has no dataset `data` of integers in the shape [rows, 3, length]"
            + (f", but one of {list(shape)}." if shape else "."),
            "Give shards that hold ids, a loss mask and labels, or give the text itself.",
        )
    if math.prod(rows.chunks or ()) * rows.dtype.itemsize > _MAX_CHUNK_BYTES:
        raise DataError(
            f"{name}: its chunks are over 512 MiB each, a shard's limit.",
            f"Write it again with chunks of one row: chunks=(1, 3, {shape[2]}).",
        )
    if rows.nbytes > max(_MAX_PACKING * rows.id.get_storage_size(), _VALUES_AT_ONCE):
        raise DataError(
            f"{name}: it declares {shape[0]:,} rows, but most were never written.",
            "Prepare the shard again, and let that finish.",
        )


def _sequence(ids: np.ndarray, mask: np.ndarray, labels: np.ndarray) -> TokenSequence | Unreadable:
    """Return a row's tokens up to its last trained label, so that no padding is left."""
    counted = np.flatnonzero(mask)
    if not len(counted):
        return Unreadable("its loss mask is all zero", is_broken=False)
    last = counted[-1]
    if (ids[counted[:-1] + 1] != labels[counted[:-1]]).any():
        return Unreadable("its labels are not its ids shifted by one")
    tokens = np.append(ids[: last + 1], labels[last])
    if (tokens.astype(np.int32) != tokens).any():
        return Unreadable("it has ids outside any vocabulary")
    return TokenSequence(tokens.astype(np.int32), np.append(False, mask[: last + 1] != 0))
