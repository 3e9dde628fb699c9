"""The tensors in safetensors files, mapped one at a time."""

import json
import math
import mmap
import os
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from tunesmith.errors import ModelError
from tunesmith.models.sources import open_tensors

_DTYPES = {"F64": torch.float64, "F32": torch.float32, "BF16": torch.bfloat16, "F16": torch.float16}
_DTYPES |= {"I64": torch.int64, "I32": torch.int32, "I16": torch.int16, "I8": torch.int8}
_DTYPES |= {"U8": torch.uint8, "BOOL": torch.bool}
_DTYPES |= {"F8_E4M3": torch.float8_e4m3fn, "F8_E8M0": torch.float8_e8m0fnu}
_READ_BYTES = 2**23


@dataclass(frozen=True, slots=True)
class StoredTensor:
    """Where a tensor is in a safetensors file, and which parameter it loads into.

    One that is quantised, or has rows added, is `decode(*raw)`, and has that shape and dtype.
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
            return mapped_bytes(file.fileno(), self.offset, self.size(), self.dtype).view(
                self.shape
            )

    def warm(self) -> None:
        """Prefetch it into the page cache, which does not count as this process's memory."""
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


def mapped_tensors(path: Path) -> Iterator[tuple[str, Tensor]]:
    """Each tensor of a safetensors file, memory-mapped, with its key."""
    with open_tensors(path):  # raises if it is damaged
        stored = list_tensors(path)
    return ((tensor.key, tensor.mapped()) for tensor in stored)


def list_tensors(path: Path) -> list[StoredTensor]:
    """The tensors in a header that safetensors has checked, with the offsets that it hides."""
    with path.open("rb") as file:
        length = int.from_bytes(file.read(8), "little")
        header = json.loads(file.read(length))
    header.pop("__metadata__", None)
    tensors = []
    for key, entry in header.items():
        if (dtype := _DTYPES.get(entry["dtype"])) is None:
            problem = f"{path}: {key} is quantised as {entry['dtype']}, which cannot be read."
            raise ModelError(problem, "Use the model's 16-bit original.")
        offset = 8 + length + entry["data_offsets"][0]
        tensors.append(StoredTensor(path, key, tuple(entry["shape"]), dtype, offset))
    return sorted(tensors, key=lambda tensor: tensor.offset)
