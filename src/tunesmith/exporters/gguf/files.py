"""Writing a GGUF file, and opening it again."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import torch
from torch import Tensor

from tunesmith import progress
from tunesmith.exporters.gguf.tensors import BLOCK_VALUES, FLOATS, Entry
from tunesmith.exporters.readback import fail
from tunesmith.models.weights.files import WeightSource
from tunesmith.models.weights.stored import mapped_bytes

FORMAT = 1
_MARK = "tunesmith.format"


def is_ours(path: Path) -> bool:
    """Whether tunesmith wrote this GGUF file."""
    with path.open("rb") as file:
        start = file.read(4096)
    return start.startswith(b"GGUF") and _MARK.encode() in start


def write(
    path: Path,
    architecture: str,
    values: Mapping[str, Any],
    extra: Mapping[str, Tensor],
    entries: list[Entry],
) -> None:
    """Write the metadata `values`, the `extra` tensors and the model's, a block at a time."""
    writer = gguf.GGUFWriter(path, architecture)
    for key, value in {_MARK: FORMAT, **values}.items():
        kind = gguf.GGUFValueType.get_type(value)
        is_a_count = kind == gguf.GGUFValueType.INT32
        writer.add_key_value(key, value, gguf.GGUFValueType.UINT32 if is_a_count else kind)
    arrays = {name: tensor.float().numpy() for name, tensor in extra.items()}
    for name, array in arrays.items():
        writer.add_tensor_info(name, array.shape, array.dtype, array.nbytes)
    for entry in entries:
        writer.add_tensor_info(entry.name, entry.shape, np.dtype("f4"), entry.size, entry.kind)
    try:
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
    finally:
        writer.close()
    # The library would take each tensor whole, and one table can be 2 GiB in fp32.
    with path.open("ab") as file, progress.task("Writing", len(arrays) + len(entries)) as task:
        for blocks in [*([a] for a in arrays.values()), *(entry.blocks() for entry in entries)]:
            writer.write_padding(file, file.tell())
            for block in blocks:
                file.write(block.data)
            task.advance()
        writer.write_padding(file, file.tell())


class Written(WeightSource):
    """A GGUF file's weights in transformers' layout. Raises if the file is not as planned."""

    def __init__(self, path: Path, values: Mapping[str, Any], entries: list[Entry]) -> None:
        try:
            reader = gguf.GGUFReader(path)
        except (ValueError, IndexError) as error:
            fail(f"it cannot be parsed ({error})")
        for key, value in values.items():
            found = reader.fields[key].contents() if key in reader.fields else None
            if found != (float(np.float32(value)) if isinstance(value, float) else value):
                fail(f"{key} is missing or wrong")
        tensors = {tensor.name: tensor for tensor in reader.tensors}
        self._path, self._places = path, {}
        self.can_run = not any(entry.is_rearranged for entry in entries)  # in transformers
        for entry in entries:
            tensor = tensors.get(entry.name)
            if not tensor or (tuple(tensor.shape[::-1]), tensor.tensor_type) != (
                entry.shape,
                entry.kind,
            ):
                fail(f"{entry.name} is missing, or has the wrong shape or type")
            self._places[entry.parameter] = entry, int(tensor.data_offset)

    def __contains__(self, name: str) -> bool:
        return name in self._places

    def stored_dtype(self, name: str) -> torch.dtype:
        """The dtype that `read` gives: fp16 for a quantised tensor, which is ample for it."""
        return FLOATS.get(self._places[name][0].kind, torch.float16)

    def read(self, name: str) -> Tensor:
        entry, offset = self._places[name]
        with self._path.open("rb") as file:
            raw = mapped_bytes(file.fileno(), offset, entry.size, torch.uint8)
        if entry.kind in FLOATS:
            return entry.restored(raw.view(FLOATS[entry.kind]).view(entry.shape))
        dense, rows = torch.empty(entry.shape, dtype=torch.float16), BLOCK_VALUES // entry.shape[1]
        for into, block in zip(
            dense.split(rows), raw.view(len(dense), -1).split(rows), strict=True
        ):
            into.copy_(torch.from_numpy(gguf.dequantize(block.numpy(), entry.kind)))
        return entry.restored(dense)
