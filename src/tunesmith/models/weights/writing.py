"""Writing tensors as they come, in safetensors shards that are small enough to hold."""

from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from itertools import groupby
from pathlib import Path
from typing import Any

from safetensors.torch import save_file
from torch import Tensor
from transformers.core_model_loading import revert_weight_conversion

from tunesmith import storage
from tunesmith.models.weights import sharding

Named = Iterable[tuple[str, Tensor]]


def write_tensors(folder: Path | None, stem: str, tensors: Named) -> None:
    """Write one file, or shards and an index, named as transformers names them.

    With no `folder` the tensors are only consumed, as every rank must for rank 0 to gather them.
    """
    if folder is None:
        deque(tensors, maxlen=0)
        return
    parts: list[list[str]] = []
    held: dict[str, Tensor] = {}
    size = total = 0

    def flush() -> None:
        save_file(held, folder / f"{stem}-{len(parts) + 1}", metadata={"format": "pt"})
        parts.append(list(held))
        held.clear()

    for name, tensor in tensors:
        if held and size + tensor.nbytes > storage.SHARD_BYTES:
            flush()
            size = 0
        held[name] = tensor.contiguous()
        size, total = size + tensor.nbytes, total + tensor.nbytes
    flush()

    files: dict[str, str] = {}
    for number, keys in enumerate(parts, 1):
        which = f"-{number:05}-of-{len(parts):05}" if len(parts) > 1 else ""
        file = (folder / f"{stem}-{number}").rename(folder / f"{stem}{which}.safetensors")
        files |= dict.fromkeys(keys, file.name)
    if len(parts) > 1:
        index = {"metadata": {"total_size": total}, "weight_map": files}
        storage.write_json(folder / f"{stem}.safetensors.index.json", index)


def as_stored(model: Any, parameters: Mapping[str, Tensor]) -> Iterator[tuple[str, Tensor]]:
    """A model's tensors as its family's files name and shape them, gathered module by module."""
    lasting = model.state_dict().keys()
    tensors = {**parameters, **{n: b for n, b in model.named_buffers() if n in lasting}}
    for _, names in groupby(tensors, key=lambda name: name.rpartition(".")[0]):
        whole = {n: sharding.gathered(sharding.local(tensors[n]), tensors[n]) for n in names}
        yield from revert_weight_conversion(model, whole).items()
