"""Recording a decoding step as a CUDA graph, whose kernels the host then starts in one launch."""

import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from tunesmith.backends.base import NotRecordableError, Step

_WAIT_WARNING = "called a synchronizing CUDA operation"


class Recorder:
    """Captures steps that share one memory pool, which is released with the last of them."""

    def __init__(self) -> None:
        self._pool, self._stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream()
        # torch refuses a pool whose graphs are all gone, so they are kept with the recorder.
        self._graphs: list[torch.cuda.CUDAGraph] = []
        self._results = torch.empty(0, dtype=torch.uint8)

    def __call__(self, step: Step) -> Step:
        """Run `step` once to warm it up, capture it, and return its replay."""
        with self._aside(), _refusing_waits():
            like = step().to("meta")
        # If each graph kept its own logits, those of all buckets and adapters could take gigabytes.
        if len(self._results) < like.nbytes:
            self._results = torch.empty(like.nbytes, dtype=torch.uint8, device="cuda")
        result = self._results[: like.nbytes].view(like.dtype).view(like.shape)

        self._graphs.append(graph := torch.cuda.CUDAGraph())
        with self._aside():
            torch.cuda.empty_cache()  # the pool cannot take cached memory, nor free it in a capture
            graph.capture_begin(self._pool, capture_error_mode="thread_local")
            try:
                result.copy_(step())
            finally:
                graph.capture_end()

        def replay() -> Tensor:
            graph.replay()
            return result

        return replay

    @contextmanager
    def _aside(self) -> Iterator[None]:
        """Work on the side stream, and keep nothing from it in torch's caches.

        A graph holds addresses. So a weight's cast and cuBLAS's workspace must be in its own pool,
        and not in a cache that autocast or the end of another graph may empty.
        """
        main = torch.cuda.current_stream()
        self._stream.wait_stream(main)
        uncached = torch.autocast("cuda", enabled=False, cache_enabled=False)
        try:
            with torch.cuda.stream(self._stream), uncached:
                yield
        finally:
            torch._C._cuda_clearCublasWorkspaces()
            main.wait_stream(self._stream)


@contextmanager
def _refusing_waits() -> Iterator[None]:
    """Afterwards, raise if this thread waited for the GPU. A capture would break at that wait.

    torch's switch is for the whole process, so it only warns: other threads may wait as they like.
    """
    warned: list[tuple[int, str]] = []
    before = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(action="always"):
        warnings.showwarning = lambda text, *_: warned.append((threading.get_ident(), str(text)))
        torch.cuda.set_sync_debug_mode("warn")
        try:
            yield
        finally:
            torch.cuda.set_sync_debug_mode(before)
    if any(thread == threading.get_ident() and _WAIT_WARNING in text for thread, text in warned):
        raise NotRecordableError("the host waits for the GPU in it")
