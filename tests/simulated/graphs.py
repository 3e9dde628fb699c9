"""CUDA graphs: a capture lists the launches with their addresses, and a replay makes them again.

As on a GPU, a capture leaves every tensor as it was, and its results hold rubbish until a replay.
A replay that would read freed or moved memory is refused, where a GPU would read what is there.
"""

import itertools
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor, UntypedStorage
from torch.utils._pytree import tree_leaves, tree_map_only

from tests.simulated import counts, streams
from tests.simulated.memory import DEVICE, allocator, block_of, launched, place_of, undisguised

graph_pool_handle = zip(itertools.repeat(0), itertools.count(1)).__next__

_pools: dict[tuple[int, int], weakref.ref] = {}


class StaleBufferError(RuntimeError):
    """A replay of a graph, one of whose buffers has been freed or has moved."""


class _Pool:
    """The memory that some graphs' own tensors take turns in. It lasts as long as they do."""

    size = 0

    def grow_to(self, size: int) -> None:
        allocator.take(DEVICE, max(0, size - self.size))
        self.size = max(size, self.size)

    def __del__(self) -> None:
        if allocator is not None:  # or the interpreter is shutting down
            allocator.take(DEVICE, -self.size)


@dataclass(eq=False)
class _Buffer:
    """A storage, as a graph knows it."""

    storage: weakref.ref
    address: int
    first: UntypedStorage  # its bytes when the capture first met it
    is_own: bool  # whether it is in the graph's pool, or is a scalar that a kernel was given
    line: str = field(default_factory=counts.source_line)

    def memory(self) -> UntypedStorage:
        storage = self.storage()
        if self.is_own:
            return self.first.clone() if storage is None else storage.copy_(self.first)
        if storage is None or storage.data_ptr() != self.address:
            change = "been freed" if storage is None else "moved"
            raise StaleBufferError(f"A buffer that was captured at {self.line} has {change}.")
        return storage


class _Pointer:
    def __init__(self, buffer: _Buffer, x: Tensor) -> None:
        self.buffer, self._dtype = buffer, x.dtype
        self._layout = (x.storage_offset(), x.shape, x.stride())

    def within(self, memory: dict[_Buffer, UntypedStorage]) -> Tensor:
        return torch.empty(0, dtype=self._dtype).set_(memory[self.buffer], *self._layout)


class _Launch(NamedTuple):
    kernel: Callable
    arguments: tuple  # positional and named, with a `_Pointer` for each tensor
    results: list[_Pointer]


class CUDAGraph:
    """`torch.cuda.CUDAGraph`."""

    def __init__(self) -> None:
        self._launches: list[_Launch] = []
        self._buffers: list[_Buffer] = []
        self._buffer_of = weakref.WeakKeyDictionary()
        self.id = object()  # which marks the blocks that are allocated during its capture
        self.fault: str | None = "it has not been captured"

    def capture_begin(self, pool=None, capture_error_mode="global") -> None:
        stream = streams.current_stream()
        if stream is streams.COMPUTE_STREAM:
            raise streams.CaptureError("CUDA graphs must be captured on a non-default stream.")
        self._pool = _pools[pool]() if pool in _pools else _Pool()
        if self._pool is None:
            raise streams.CaptureError("A pool cannot be used again once all its graphs are gone.")
        _pools[pool or graph_pool_handle()] = weakref.ref(self._pool)
        self.mode, self.fault = capture_error_mode, None
        self._start, self._most = allocator.allocated, 0
        stream.capture = self

    def add(self, kernel: Callable, args, kwargs):
        """Capture a launch. It runs too, since the code that follows needs its results' shapes."""
        arguments = tree_map_only(Tensor, self._pointer, (args, kwargs))
        result = kernel(*args, **kwargs)
        results = [self._pointer(x, is_result=True) for x in _tensors(result)]
        self._launches.append(_Launch(kernel, arguments, results))
        self._most = max(self._most, allocator.allocated - self._start)
        return result

    def _pointer(self, x: Tensor, is_result: bool = False) -> _Pointer:
        storage = x.untyped_storage()
        is_scalar = place_of(x) != DEVICE and not is_result
        if storage not in self._buffer_of:
            is_own = is_scalar or is_result or block_of(x).capture_id is self.id
            known = storage.clone() if is_scalar else storage  # a scalar is taken by value
            buffer = _Buffer(weakref.ref(known), storage.data_ptr(), storage.clone(), is_own)
            self._buffers.append(buffer)
            self._buffer_of[storage] = buffer
        return _Pointer(self._buffer_of[storage], x)

    @undisguised()
    def capture_end(self) -> None:
        streams.current_stream().capture = None
        for buffer in self._buffers:
            if (storage := buffer.storage()) is not None:
                storage.copy_(buffer.first)
                if buffer.is_own:
                    storage.fill_(255)  # NaN
        if self.fault:
            raise streams.CaptureError(f"The capture failed earlier: {self.fault}.")
        self._pool.grow_to(self._most)

    @undisguised()
    def replay(self) -> None:
        if self.fault:
            raise streams.CaptureError(f"The graph cannot be replayed: {self.fault}.")
        memory = {buffer: buffer.memory() for buffer in self._buffers}
        outside = [storage for buffer, storage in memory.items() if not buffer.is_own]
        launched("graph", [torch.empty(0, dtype=torch.uint8).set_(x) for x in outside], [])
        counts.add("graph", launches=1)
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            for kernel, arguments, results in self._launches:
                args, kwargs = tree_map_only(_Pointer, lambda p: p.within(memory), arguments)
                for place, x in zip(results, _tensors(kernel(*args, **kwargs)), strict=True):
                    place.within(memory).copy_(x)


def run(kernel: Callable, *args, **kwargs):
    """Compute a launch on the CPU, and add it to the current stream's capture if there is one."""
    with undisguised():
        capture = streams.current_stream().capture
        return capture.add(kernel, args, kwargs) if capture else kernel(*args, **kwargs)


def _tensors(result) -> list[Tensor]:
    return [x for x in tree_leaves(result) if isinstance(x, Tensor)]
