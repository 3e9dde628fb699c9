"""Cerebras Model Zoo's HDF5 shards: rows of ids, a loss mask and labels that are shifted."""

from typing import Any

import numpy as np

from tunesmith import extras
from tunesmith.data.readers.files import File
from tunesmith.data.readers.records import MAX_VALUES, Hints, Record, Records, Unreadable
from tunesmith.errors import DataError
from tunesmith.ops.sequence import TokenSequence

_VALUES_AT_ONCE = 2**20


def read_shard(file: File, hints: Hints) -> Records:
    h5py = extras.require("h5py", "h5py", "Reading HDF5 shards")
    with file.seekable() as stream:
        try:
            with h5py.File(stream) as shard:
                is_its_own = isinstance(shard.get("data", getlink=True), h5py.HardLink)
                rows: Any = shard["data"] if is_its_own else None
                _check(rows, file.name)
                step = max(1, _VALUES_AT_ONCE // rows.shape[2])
                for start in range(0, len(rows), step):
                    for number, row in enumerate(rows[start : start + step], start + 1):
                        yield Record(number, _sequence(*row), row.shape[1])
        except OSError as error:
            raise file.damaged(error) from None


def _check(rows: Any, name: str) -> None:
    shape: Any = getattr(rows, "shape", None) or ()
    is_shaped = len(shape) == 3 and shape[1] == 3 and 0 < shape[2] <= MAX_VALUES
    if not is_shaped or rows.dtype.kind not in "iu" or rows.external or rows.is_virtual:
        raise DataError(
            f"{name}: it has no dataset `data` of integers in the shape [rows, 3, length]"
            + (f", but one of {list(shape)}." if shape else "."),
            "Give shards that hold ids, a loss mask and labels, or give the text itself.",
        )


def _sequence(ids: np.ndarray, mask: np.ndarray, labels: np.ndarray) -> TokenSequence | Unreadable:
    """Up to its last label that counts, so that no padding is left."""
    if not len(counted := np.flatnonzero(mask)):
        return Unreadable("its loss mask is all zero", is_broken=False)
    last = counted[-1]
    if (ids[counted[:-1] + 1] != labels[counted[:-1]]).any():
        return Unreadable("its labels are not its ids shifted by one")
    whole = np.append(ids[: last + 1], labels[last]).astype(np.int32)
    return TokenSequence(whole, np.append(False, mask[: last + 1] != 0))
