"""Where each tensor's storage is said to be, how much is allocated, and who last touched it."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

import torch
from torch import Tensor

from tests.simulated import counts
from tests.simulated.streams import Stream, current_stream, host_clock

# What torch's C++ makes for its own use (`at::zeros(x.options())`) looks like a request for the
# host, since C++ sees only CPU tensors. It is UNDECIDED until it meets another tensor.
HOST, PINNED, DEVICE, UNDECIDED = "host", "pinned", "device", "undecided"

_storage_of = torch._C.TensorBase.untyped_storage


class RaceError(RuntimeError):
    """An access whose result on a real device would depend on timing."""


@dataclass(slots=True)
class Allocator:
    """The bytes in use on the device and in pinned memory."""

    capacity: int = 0
    allocated: int = 0
    peak: int = 0
    pinned: int = 0
    freed_too_soon: list[str] = field(default_factory=list)  # a finalizer cannot raise

    def take(self, place: str, size: int) -> None:
        if place == DEVICE:
            if size > 0 and self.allocated + size > self.capacity:
                raise torch.OutOfMemoryError(f"Out of memory. Tried to allocate {size} bytes.")
            self.allocated += size
            self.peak = max(self.peak, self.allocated)
        elif place == PINNED:
            self.pinned += size
        for block in counts.active:
            block.peak_bytes = max(block.peak_bytes, self.allocated)
            block.peak_pinned_bytes = max(block.peak_pinned_bytes, self.pinned)


allocator = Allocator()


class Block:
    """The record that is attached to a storage, unless that is ordinary host memory."""

    def __init__(self, place: str, size: int) -> None:
        self.place, self.size, self.owner = place, 0, current_stream()
        self.capture_id = self.owner.capture and self.owner.capture.id
        self.writes: dict[Stream, int] = {}  # each stream's last launch that wrote it
        self.uses: dict[Stream, int] = {}  # and that read or wrote it
        self.recorded: set[Stream] = set()  # by `record_stream`
        if place == PINNED and size:
            size = 1 << (size - 1).bit_length()
        allocator.take(place, size)
        self.size = size

    def touch(self, stream: Stream | None, writes: bool, operation: str) -> None:
        """Note an access by a stream's latest launch, or by the host if `stream` is None."""
        for other, launch in list((self.uses if writes else self.writes).items()):
            if not (
                stream.follows(other, launch) if stream else launch <= host_clock.get(other, 0)
            ):
                raise RaceError(
                    f"{operation} at {counts.source_line()} does not wait for the stream that "
                    f"last used its {self.place} memory."
                )
        if stream:
            self.uses[stream] = stream.clock[stream]
            if writes:
                self.writes[stream] = stream.clock[stream]

    def __del__(self) -> None:
        if allocator is None:  # the interpreter is shutting down
            return
        allocator.take(self.place, -self.size)
        # The caching allocator hands freed memory straight back to the stream that allocated it.
        for stream in self.uses.keys() - self.recorded if self.place == DEVICE else ():
            if not self.owner.follows(stream, self.uses[stream]):
                allocator.freed_too_soon.append(counts.source_line())


def block_of(tensor: Tensor) -> Block | None:
    return _storage_of(tensor).__dict__.get("block")


def launched(name: str, read: Sequence[Tensor], written: Sequence[Tensor]) -> None:
    """Queue a launch on the current stream, and refuse it if it races with another."""
    if allocator.freed_too_soon:
        line, allocator.freed_too_soon = allocator.freed_too_soon[0], []
        raise RaceError(f"Memory freed at {line} was in use on a stream, without record_stream.")
    stream = current_stream()
    stream.clock[stream] += 1
    touch(stream, name, read, written)


def touch(stream, name: str, read: Sequence[Tensor], written: Sequence[Tensor]) -> None:
    for tensors, writes in ((read, False), (written, True)):
        for block in filter(None, map(block_of, tensors)):
            block.touch(stream, writes, name)


def place_of(tensor: Tensor) -> str:
    block = block_of(tensor)
    return block.place if block else HOST


def put(tensor: Tensor, place: str) -> Tensor:
    """Declare that a tensor's storage is in `place`."""
    if place != place_of(tensor) and not tensor.is_meta:
        storage = _storage_of(tensor)
        storage.block = None if place == HOST else Block(place, storage.nbytes())
    return tensor


class _Disguise(threading.local):
    is_off = False


disguise = _Disguise()


@contextmanager
def undisguised() -> Iterator[None]:
    """Inside a kernel, where every tensor is the CPU tensor that it is and nothing is counted."""
    before, disguise.is_off = disguise.is_off, True
    try:
        yield
    finally:
        disguise.is_off = before


def on_device(tensor: Tensor) -> bool:
    return not disguise.is_off and place_of(tensor) == DEVICE
