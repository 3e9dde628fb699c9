"""Safetensors files: reading one tensor at a time, checking for NaN, writing, and converting."""

import logging
import math
import mmap
import os
import pickle
import sys
import zipfile
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import NamedTuple, TypeVar

import torch
from safetensors.torch import save_file
from torch import Tensor

from tunesmith import storage
from tunesmith.errors import ModelError
from tunesmith.models.sources import read_header

log = logging.getLogger(__name__)

T = TypeVar("T")

_DTYPES = {"F64": torch.float64, "F32": torch.float32, "BF16": torch.bfloat16, "F16": torch.float16}
_DTYPES |= {"I64": torch.int64, "I32": torch.int32, "I16": torch.int16, "I8": torch.int8}
_DTYPES |= {"U8": torch.uint8, "BOOL": torch.bool}
_DTYPES |= {"F8_E4M3": torch.float8_e4m3fn, "F8_E8M0": torch.float8_e8m0fnu}
_READ_BYTES = 2**23  # prefetched at a time
_BLOCK_VALUES = 2**22  # mapped at a time, when a file is scanned
PIECE_BYTES = 2**27  # held at a time, when a `.bin` file is converted


@dataclass(frozen=True, slots=True)
class StoredTensor:
    """Where a tensor is in a safetensors file, and which parameter it loads into.

    A tensor that is quantised, or has rows added, is `decode(*raw)`. Its `shape` and `dtype` are
    then those of the result.
    """

    file: Path
    key: str
    shape: tuple[int, ...]
    dtype: torch.dtype
    offset: int
    parameter: str = ""
    pattern: str | None = None  # set if transformers joins or splits it on loading, as experts
    raw: tuple["StoredTensor", ...] = ()
    decode: Callable[..., Tensor] | None = None

    @property
    def is_quantized(self) -> bool:
        return len(self.raw) > 1

    def cast(self, dtype: torch.dtype | None) -> torch.dtype:
        """Its dtype once the model's floating-point weights are cast to `dtype`."""
        return dtype if dtype and self.dtype.is_floating_point else self.dtype

    def size(self, dtype: torch.dtype | None = None) -> int:
        return math.prod(self.shape) * self.cast(dtype).itemsize

    def mapped(self) -> Tensor:
        """The tensor, memory-mapped. Its pages leave the process with the last reference to it."""
        if self.decode and len(self.shape) == 3:  # an expert at a time, for the temporaries' sake
            whole = torch.empty(self.shape, dtype=self.dtype)
            for place, *parts in zip(whole, *(part.mapped() for part in self.raw), strict=True):
                place.copy_(self.decode(*parts))
            return whole
        if self.decode:
            return self.decode(*(part.mapped() for part in self.raw))
        if not self.size():
            return torch.empty(self.shape, dtype=self.dtype)
        with self.file.open("rb") as file:
            flat = mapped_bytes(file.fileno(), self.offset, self.size(), self.dtype)
        return flat.view(self.shape)

    def warm(self) -> None:
        """Prefetch the tensor into the page cache, which is not this process's memory."""
        for part in self.raw:
            part.warm()
        end = self.offset + self.size() * (not self.raw)
        with self.file.open("rb", buffering=0) as file, Path(os.devnull).open("wb") as nowhere:
            file.seek(self.offset)
            for start in range(self.offset, end, _READ_BYTES):
                size = min(_READ_BYTES, end - start)
                if sys.platform == "linux":
                    os.sendfile(nowhere.fileno(), file.fileno(), start, size)  # copies nothing
                else:
                    file.read(size)


def mapped_bytes(descriptor: int, offset: int, size: int, dtype: torch.dtype) -> Tensor:
    """A stretch of an open file as a flat tensor. Writing to it does not change the file."""
    lead = offset % mmap.ALLOCATIONGRANULARITY
    pages = mmap.mmap(descriptor, lead + size, access=mmap.ACCESS_COPY, offset=offset - lead)
    return torch.frombuffer(pages, dtype=dtype, offset=lead)


def list_tensors(path: Path) -> list[StoredTensor]:
    """The tensors in a checked header, with their offsets, which safetensors does not expose."""
    start, header = read_header(path)
    tensors = []
    for key, entry in header.items():
        if (dtype := _DTYPES.get(entry["dtype"])) is None:
            problem = f"{path}: {key} is quantised as {entry['dtype']}, which cannot be read."
            raise ModelError(problem, "Use the model's 16-bit original.")
        offset = start + entry["data_offsets"][0]
        tensors.append(StoredTensor(path, key, tuple(entry["shape"]), dtype, offset))
    return sorted(tensors, key=lambda tensor: tensor.offset)


def faulty_tensors(file: Path) -> list[str]:
    """The names of a file's tensors that are not finite. It is scanned again only if it changes."""

    def scan() -> list[str]:
        return [tensor.key for tensor in list_tensors(file) if not _is_sound(tensor)]

    return storage.remembered("finite", storage.file_version(file), scan)


def is_finite(values: Tensor) -> bool:
    """Whether no value is NaN or infinite. Unlike `isfinite`, it makes no copy of its own size."""
    if not (values.is_floating_point() and values.numel()):
        return True
    if values.dtype.itemsize == 1:  # FP8 has no infinity, and is NaN if all its bits are set
        bits = 0x7F if values.dtype.is_signed else 0xFF
        return int((values.view(torch.uint8) & bits).max()) != bits
    return all(map(math.isfinite, values.aminmax()))


def not_finite(model: str, tensor: str) -> ModelError:
    """The error for a model or an adapter with a tensor that is not finite."""
    return ModelError(
        f"{model}: the tensor {tensor} holds NaN or infinite values.",
        "If its training diverged, use an earlier checkpoint. If it overflowed in fp16, use the "
        "original in bf16 or fp32. Otherwise the file is damaged: copy or download it again.",
    )


class Shard(NamedTuple):
    """A safetensors file that has been written, under a provisional name."""

    file: str
    keys: list[str]
    size: int


def write_tensors(folder: Path, stem: str, tensors: Iterable[tuple[str, Tensor]]) -> None:
    """Write one file, or shards and an index. One shard is held at a time."""
    name_shards(folder, stem, write_shards(folder, tensors))


def write_shards(folder: Path, tensors: Iterable[tuple[str, Tensor]]) -> list[Shard]:
    """Write tensors into as many files as they need, for `name_shards` to name."""

    def write(batch: list[tuple[str, Tensor]]) -> Shard:
        file, held = storage.partial_name(folder), {key: x.contiguous() for key, x in batch}
        save_file(held, file, metadata={"format": "pt"})
        return Shard(file.name, list(held), sum(tensor.nbytes for tensor in held.values()))

    return list(map(write, batches(tensors, lambda item: item[1].nbytes, storage.SHARD_BYTES)))


def name_shards(folder: Path, stem: str, shards: list[Shard]) -> None:
    """Name the files as transformers does, with an index if there are several."""
    files: dict[str, str] = {}
    for number, shard in enumerate(shards, 1):
        which = f"-{number:05}-of-{len(shards):05}" if len(shards) > 1 else ""
        file = (folder / shard.file).rename(folder / f"{stem}{which}.safetensors")
        files |= dict.fromkeys(shard.keys, file.name)
    if len(shards) > 1:
        index = {"metadata": {"total_size": sum(one.size for one in shards)}, "weight_map": files}
        storage.write_json(folder / f"{stem}.safetensors.index.json", index)


def batches(items: Iterable[T], size_of: Callable[[T], int], limit: int) -> Iterator[list[T]]:
    """Consecutive items whose sizes sum to at most `limit`. A larger item is a batch by itself."""
    batch: list[T] = []
    size = 0
    for item in items:
        if batch and size + size_of(item) > limit:
            yield batch
            batch, size = [], 0
        batch.append(item)
        size += size_of(item)
    if batch:
        yield batch


def as_safetensors(shard: Path, remedy: str) -> list[Path]:
    """A `.bin` file as safetensors files in the cache. `remedy` is for a damaged `shard`."""
    stamp = storage.digest(shard.resolve(), shard.stat().st_size, shard.stat().st_mtime_ns)
    folder = storage.cache_folder() / "converted" / f"{shard.stem}-{stamp}"
    storage.cached_folder(folder, partial(_convert, shard, remedy), storage.cached_checksum)
    return sorted(folder.glob("*.safetensors"))


def _convert(shard: Path, remedy: str, folder: Path) -> None:
    """Write a shard in pieces, mapping it anew for each, since it may not fit in memory."""
    log.info(f"Converting {shard.name} to safetensors, once, in {folder.parent}")
    mappable = zipfile.is_zipfile(shard)  # torch before 1.6 wrote files that are read whole
    tensors = _unpickle(shard, mappable, remedy)
    waiting = list(tensors)
    while waiting:
        piece: dict[str, Tensor] = {}
        while waiting and sum(tensor.nbytes for tensor in piece.values()) < PIECE_BYTES:
            key = waiting.pop()
            piece[key] = tensors[key].clone(memory_format=torch.contiguous_format)  # unties it
        save_file(piece, folder / f"{len(waiting):05}.safetensors", metadata={"format": "pt"})
        if mappable:
            tensors = _unpickle(shard, mappable, remedy)


def _unpickle(shard: Path, mappable: bool, remedy: str) -> dict[str, Tensor]:
    """A `.bin` file's tensors. `weights_only` refuses any code in the file."""
    try:
        loaded = torch.load(shard, map_location="cpu", weights_only=True, mmap=mappable)
    except (pickle.UnpicklingError, RuntimeError, EOFError, OSError, LookupError) as error:
        if not (mappable and isinstance(error, pickle.UnpicklingError)):
            problem = f"{shard}: damaged or cut short, or not only tensors."
            raise ModelError(problem, remedy) from None
        loaded = None
    if not (isinstance(loaded, dict) and all(isinstance(x, Tensor) for x in loaded.values())):
        raise ModelError(
            f"{shard}: it holds more than named tensors, and no code in it will be run.",
            "Save just the weights, with `save_pretrained`, or `torch.save` of a state dict.",
        )
    if not loaded:
        raise ModelError(f"{shard}: it holds no tensors.", "Save the weights again.")
    return loaded


def _is_sound(tensor: StoredTensor) -> bool:
    if not tensor.shape:  # a limit may be infinite on purpose, as in Gemma 4's encoders
        return not tensor.mapped().float().isnan()
    values = math.prod(tensor.shape)
    for start in range(0, values, _BLOCK_VALUES):
        offset = tensor.offset + start * tensor.dtype.itemsize
        block = replace(tensor, offset=offset, shape=(min(_BLOCK_VALUES, values - start),))
        if not is_finite(block.mapped()):
            return False
    return True
