"""Tensors that wait in pinned host memory, and copies that run beside a GPU's computing."""

import math
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

PIECE_BYTES = 2**24  # large enough for the link's full speed
_LEAST_SPLIT_BYTES = 2**16


def new_piece(size: int) -> Tensor:
    """`size` bytes of pinned memory."""
    return torch.empty(size, dtype=torch.uint8, pin_memory=True)


class Pinned:
    """Room for one tensor in pinned memory, as pieces whose sizes are powers of two.

    torch rounds each pinned block up to a power of two, which can nearly double a tensor.
    """

    def __init__(self, like: Tensor, take: Callable[[int], Tensor] = new_piece) -> None:
        self.shape, self.dtype = like.shape, like.dtype
        self.pieces = [take(size) for size in _piece_sizes(self.nbytes)]

    @classmethod
    def of(cls, tensor: Tensor) -> "Pinned":
        """A copy of a tensor from any device."""
        pinned = cls(tensor)
        pinned.write(tensor)
        return pinned

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def write(self, tensor: Tensor, non_blocking: bool = False) -> None:
        """Copy `tensor` here."""
        for piece, part in self._beside(tensor.detach().contiguous()):
            piece.copy_(part, non_blocking)

    def read(self, into: Tensor, non_blocking: bool = False) -> Tensor:
        """Copy it into a contiguous tensor, and return that."""
        for piece, part in self._beside(into):
            part.copy_(piece, non_blocking)
        return into

    def empty_on(self, device: torch.device) -> Tensor:
        """A tensor on `device` that it can be read into."""
        return torch.empty(self.shape, dtype=self.dtype, device=device)

    def _beside(self, tensor: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        assert (tensor.shape, tensor.dtype) == (self.shape, self.dtype)
        rest = tensor.view(-1).view(torch.uint8)
        for piece in self.pieces:
            yield piece[: len(rest)], rest[: len(piece)]
            rest = rest[len(piece) :]


class Transfer:
    """Copies that are under way. It holds their tensors on the device until it is finished.

    So their memory is reused in the compute stream's own order. With `record_stream`, the peak
    would depend on how far the host has run ahead of the GPU.
    """

    def __init__(self, tensors: list[Tensor], side: torch.cuda.Stream, device: torch.device):
        self._tensors, self._compute = tensors, torch.cuda.current_stream(device)
        self._done = side.record_event()

    def finish(self) -> list[Tensor]:
        """Make the compute stream, not the host, wait for the copies. Returns their tensors."""
        tensors, self._tensors = self._tensors, []
        if tensors:
            self._compute.wait_event(self._done)
        return tensors

    def __del__(self) -> None:
        self.finish()


class CopyStream:
    """A CUDA stream for copies. Each begins after the computing that was queued before it."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._stream = device, torch.cuda.Stream(device)

    def upload(self, sources: Sequence[Pinned]) -> Transfer:
        """Begin to copy tensors to the device."""
        return self._start(Pinned.read, sources, [x.empty_on(self._device) for x in sources])

    def download(self, tensors: Sequence[Tensor], places: Sequence[Pinned]) -> Transfer:
        """Begin to copy tensors from the device."""
        return self._start(Pinned.write, places, [x.detach().contiguous() for x in tensors])

    def _start(
        self,
        copy: Callable[[Pinned, Tensor, bool], object],
        places: Sequence[Pinned],
        tensors: list[Tensor],
    ) -> Transfer:
        self._stream.wait_stream(torch.cuda.current_stream(self._device))
        with torch.cuda.stream(self._stream):
            for place, tensor in zip(places, tensors, strict=True):
                copy(place, tensor, True)
        return Transfer(tensors, self._stream, self._device)


def _piece_sizes(size: int) -> Iterator[int]:
    """Powers of two that add up to `size`, or to at most 32 KiB more."""
    while size > _LEAST_SPLIT_BYTES:
        yield (piece := min(PIECE_BYTES, 1 << (size.bit_length() - 1)))
        size -= piece
    if size:
        yield 1 << (size - 1).bit_length()
