"""Fetching a layer's frozen weights just before it runs, while the next layer's are on the way."""

from collections import defaultdict
from concurrent.futures import Future, ThreadPoolExecutor

import torch
from torch import Tensor

from tunesmith.backends import backend_of
from tunesmith.backends.cuda.offloading import CopyStream, Pinned, Transfer
from tunesmith.models.weights.files import WeightSource

Weights = dict[str, Tensor]


class LayerStreamer:
    """Holds nothing that it has handed out, so a layer's weights go when the layer is done."""

    def __init__(self, files: WeightSource, device: torch.device) -> None:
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
        """A layer's streamed weights, if it has any. Those of `ahead` are sent for."""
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
