"""NF4 weights of streamed layers. They are quantised once, and wait in a temporary file."""

import copy
import tempfile
import weakref
from dataclasses import replace
from functools import cached_property
from typing import IO

import torch
from torch import Tensor
from torch.nn import functional as F

from tunesmith import storage
from tunesmith.models.weights.files import WeightSource
from tunesmith.models.weights.stored import mapped_bytes
from tunesmith.ops.quantized import Nf4


class Nf4Spill(WeightSource):
    """Another source's weights. Those that were `add`ed come as bytes, which `dense` decodes."""

    def __init__(self, source: WeightSource) -> None:
        self._source = source
        self._places: dict[str, tuple[int, int]] = {}
        self._forms: dict[str, tuple[Nf4, torch.Size]] = {}  # one matrix's, on the meta device

    def __contains__(self, name: str) -> bool:
        return name in self._source

    def stored_dtype(self, name: str) -> torch.dtype:
        return self._source.stored_dtype(name)

    def warm(self, name: str) -> None:
        if name not in self._places:
            self._source.warm(name)

    def read(self, name: str) -> Tensor:
        if name not in self._places:
            return self._source.read(name)
        return mapped_bytes(self._file.fileno(), *self._places[name], torch.uint8)

    def add(self, name: str, device: torch.device) -> None:
        """Quantise a matrix or a stack of them on `device`, unless that has been done."""
        if name in self._places:
            return
        stored, start = self._source.read(name), self._file.tell()
        with storage.explained(
            storage.cache_folder(), "or point TUNESMITH_CACHE at another folder"
        ):
            for matrix in stored if stored.ndim == 3 else [stored]:
                one = Nf4.of(matrix.to(device))
                parts = (one.state.absmax.view(torch.uint8), one.packed.flatten())
                self._file.write(
                    F.pad(torch.cat(parts), (0, -len(parts[1]) % 4)).cpu().numpy().data
                )
            self._file.flush()
        one.state.absmax = one.state.absmax.to("meta")
        self._forms[name] = replace(one, packed=one.packed.to("meta")), stored.shape
        self._places[name] = start, self._file.tell() - start

    def dense(self, name: str, read: Tensor) -> Tensor:
        """The weight that `read` stands for, on its device."""
        if name not in self._places:
            return read
        form, shape = self._forms[name]
        whole = read.new_empty(shape, dtype=form.state.dtype)
        matrices = whole.view(-1, *form.shape)
        for matrix, own in zip(matrices, read.view(len(matrices), -1), strict=True):
            state, split = copy.copy(form.state), form.state.absmax.nbytes
            state.absmax = own[:split].view(form.state.absmax.dtype)
            packed = own[split : split + form.packed.numel()].view(form.packed.shape)
            matrix.copy_(Nf4(packed, state, form.shape).dense())
        return whole

    @cached_property
    def _file(self) -> IO[bytes]:
        storage.cache_folder().mkdir(parents=True, exist_ok=True)  # /tmp may be in memory
        file = tempfile.TemporaryFile(dir=storage.cache_folder())  # noqa: SIM115
        weakref.finalize(self, file.close)
        return file
