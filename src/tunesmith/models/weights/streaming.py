"""Fetching a layer's frozen weights just before it runs, while the next layer's are on the way."""

from collections import defaultdict
from concurrent.futures import Future, ThreadPoolExecutor

import torch
from torch import Tensor

from tunesmith.models.weights.files import WeightSource

Weights = dict[str, Tensor]


class LayerStreamer:
    """Holds nothing that it has handed out, so a layer's weights go when the layer is done."""

    def __init__(self, files: WeightSource, device: torch.device) -> None:
        self._files, self._device = files, device
        self._worker = ThreadPoolExecutor(1, "tunesmith-prefetch")
        self._side = torch.cuda.Stream(device) if device.type == "cuda" else None
        self.reset(keep_on_host=False)

    def reset(self, keep_on_host: bool) -> None:
        self._dtypes: dict[int | None, dict[str, torch.dtype | None]] = defaultdict(dict)
        self._on_host: Weights | None = {} if keep_on_host else None
        self._coming: dict[int, Future[Weights | None]] = {}

    def add(self, layer: int | None, name: str, dtype: torch.dtype | None) -> None:
        """With no `dtype`, the weight arrives as it is stored."""
        self._dtypes[layer][name] = dtype
        if self._on_host is not None:
            tensor = self._files.read(name)
            self._on_host[name] = tensor.pin_memory() if self._side else tensor.clone()

    def fetch(self, layer: int, ahead: int) -> Weights:
        """Nothing for a layer that is resident."""
        coming, self._coming = self._coming.get(layer), {}
        weights = coming.result() if coming else None
        if weights and self._side:
            for tensor in weights.values():
                tensor.record_stream(torch.cuda.current_stream(self._device))
        if ahead in self._dtypes:
            self._coming = {ahead: self._worker.submit(self._prefetch, ahead)}
        return weights or self._read(layer)

    def _prefetch(self, layer: int) -> Weights | None:
        if self._side:
            with torch.cuda.stream(self._side):
                weights = self._read(layer)
            self._side.synchronize()
            return weights
        # Memory is shared, and a CPU computes straight from the file cache: fill only that.
        for name in self._dtypes[layer] if self._on_host is None else ():
            self._files.warm(name)
        return None

    def _read(self, layer: int) -> Weights:
        read = self._files.read if self._on_host is None else self._on_host.__getitem__
        return {
            name: read(name).to(self._device).to(dtype)
            for name, dtype in self._dtypes.get(layer, {}).items()
        }
