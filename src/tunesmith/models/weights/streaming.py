"""Fetching a layer's frozen weights just before it runs, while the next layer's are on the way."""

import copy
import tempfile
import weakref
from collections import defaultdict
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from functools import cached_property
from typing import IO

import torch
from torch import Tensor
from torch.nn import functional as F

from tunesmith import storage
from tunesmith.backends import backend_of
from tunesmith.backends.cuda.offloading import CopyStream, Pinned, Transfer
from tunesmith.models.weights.files import WeightSource
from tunesmith.models.weights.stored import mapped_bytes
from tunesmith.ops.quantized import Nf4

Weights = dict[str, Tensor]


class LayerStreamer:
    """Fetches layers' weights, and keeps no reference to them, so each is freed after use."""

    def __init__(self, files: "Nf4Spill", device: torch.device) -> None:
        self._files, self._device = files, device
        self._worker = ThreadPoolExecutor(1, "tunesmith-prefetch")
        self._copies = CopyStream(device) if backend_of(device).has_pinned_memory else None
        self.reset(keep_on_host=False)

    def reset(self, keep_on_host: bool) -> None:
        """Forget every weight. Those to come are held on the host, or read from their files."""
        self._dtypes: dict[int | None, dict[str, torch.dtype | None]] = defaultdict(dict)
        self._keeps = keep_on_host
        self._on_host: Weights = {}
        self._pinned: dict[str, Pinned] = {}
        self._coming: dict[int, Transfer | Future[Weights | None]] = {}

    def add(self, layer: int | None, name: str, dtype: torch.dtype | None) -> None:
        """Stream a weight with its layer. With no `dtype`, it arrives as it is stored."""
        self._dtypes[layer][name] = dtype
        if self._keeps and self._copies:
            tensor = self._files.read(name)
            is_no_wider = dtype and dtype.itemsize <= tensor.dtype.itemsize
            self._pinned[name] = Pinned.of(tensor.to(dtype) if is_no_wider else tensor)
        elif self._keeps:
            self._on_host[name] = self._files.read(name).clone()

    def fetch(self, layer: int, ahead: int) -> Weights:
        """A layer's streamed weights, if it has any. The layer `ahead` is prefetched."""
        coming, self._coming = self._coming.get(layer), {}
        weights = self._receive(layer, coming) if layer in self._dtypes else {}
        if ahead in self._dtypes:
            self._coming = {ahead: self._send_for(ahead)}
        return weights

    def _send_for(self, layer: int) -> Transfer | Future[Weights | None]:
        if self._copies and self._keeps:
            return self._copies.upload([self._pinned[name] for name in self._dtypes[layer]])
        return self._worker.submit(self._prefetch, layer)  # reading a file would block the host

    def _receive(self, layer: int, coming: Transfer | Future[Weights | None] | None) -> Weights:
        if coming is None and self._copies:
            coming = self._send_for(layer)
        if isinstance(coming, Transfer):
            arrived = coming.finish()
            return {name: arrived.pop(0).to(dtype) for name, dtype in self._dtypes[layer].items()}
        weights = coming.result() if coming else None
        if weights and self._copies:
            self._copies.adopt(weights.values())
        return weights or self._read(layer)

    def _prefetch(self, layer: int) -> Weights | None:
        if self._copies:
            return self._copies.load(lambda: self._read(layer))
        # Memory is shared, and a CPU computes straight from the file cache: fill only that.
        for name in () if self._keeps else self._dtypes[layer]:
            self._files.warm(name)
        return None

    def _read(self, layer: int) -> Weights:
        read = self._on_host.__getitem__ if self._keeps else self._files.read
        return {
            name: read(name).to(self._device).to(dtype)
            for name, dtype in self._dtypes[layer].items()
        }


class Nf4Spill:
    """A source's weights. Those given to `add` wait in a temporary file, as bytes of NF4."""

    def __init__(self, source: WeightSource) -> None:
        self._source = source
        self._places: dict[str, tuple[int, int]] = {}
        self._forms: dict[str, tuple[Nf4, torch.Size]] = {}  # one matrix's, on the meta device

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
        with storage.explained(storage.cache_folder(), storage.OTHER_CACHE):
            for matrix in stored if stored.ndim == 3 else [stored]:
                one = Nf4.of(matrix.to(device))
                parts = (one.state.absmax.view(torch.uint8), one.packed.flatten())
                aligned = F.pad(torch.cat(parts), (0, -len(parts[1]) % 4))  # for the next scales
                self._file.write(aligned.cpu().numpy().data)
            self._file.flush()
        one.state.absmax = one.state.absmax.to("meta")
        self._forms[name] = replace(one, packed=one.packed.to("meta")), stored.shape
        self._places[name] = start, self._file.tell() - start

    def dense(self, name: str, read: Tensor) -> Tensor:
        """The weight that a result of `read` stands for, on the same device."""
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
