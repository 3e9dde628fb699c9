"""Offloading from a GPU: activations, optimizer state and weights wait in pinned host memory.

The copies run on streams of their own, beside the computing.
"""

import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import TypeVar

import torch
from torch import Tensor
from torch._utils import _take_tensors

PIECE_BYTES = 2**24  # large enough for the link's full speed
GROUP_WEIGHTS = 2**24  # small parameters' optimizer state travels together, up to so many weights
_NEIGHBOUR_WEIGHTS = 2**26  # of an 8B model's largest linear layer
_LEAST_SPLIT_BYTES = 2**16

T = TypeVar("T")
OptimizerState = dict[str, Tensor]


def new_piece(size: int) -> Tensor:
    """`size` bytes of pinned memory."""
    return torch.empty(size, dtype=torch.uint8, pin_memory=True)


class Pinned:
    """Room for one tensor in pinned memory, as pieces whose sizes are powers of two.

    torch rounds each pinned block up to a power of two, which can nearly double a tensor.
    """

    def __init__(self, like: Tensor, take: Callable[[int], Tensor] = new_piece) -> None:
        self.shape, self.dtype, self.nbytes = like.shape, like.dtype, like.nbytes
        self.pieces = [take(size) for size in _piece_sizes(self.nbytes)]

    @classmethod
    def of(cls, tensor: Tensor) -> "Pinned":
        """A copy of a tensor from any device."""
        pinned = cls(tensor)
        pinned.write(tensor)
        return pinned

    def write(self, tensor: Tensor, non_blocking: bool = False) -> None:
        """Copy `tensor` here."""
        for piece, part in self._beside(tensor.detach().contiguous()):
            piece.copy_(part, non_blocking)

    def read(self, into: Tensor, non_blocking: bool = False) -> Tensor:
        """Copy the values into a contiguous tensor, and return that tensor."""
        for piece, part in self._beside(into):
            part.copy_(piece, non_blocking)
        return into

    def empty_on(self, device: torch.device) -> Tensor:
        """An empty tensor on `device` that `read` can fill."""
        return torch.empty(self.shape, dtype=self.dtype, device=device)

    def _beside(self, tensor: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        assert (tensor.shape, tensor.dtype) == (self.shape, self.dtype)
        rest = tensor.view(-1).view(torch.uint8)
        for piece in self.pieces:
            yield piece[: len(rest)], rest[: len(piece)]
            rest = rest[len(piece) :]


class Transfer:
    """Copies that are under way, whose tensors on the device are held until `finish`.

    Their memory is then reused in the compute stream's own order. With `record_stream`, the
    peak would depend on how far the host has run ahead of the GPU.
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

    def load(self, read: Callable[[], T]) -> T:
        """Call `read` with its uploads on this stream, and wait for them. It is for a thread."""
        torch.cuda.set_device(self._stream.device)  # or the thread would start a context on GPU 0
        with torch.cuda.stream(self._stream):
            tensors = read()
        self._stream.synchronize()
        return tensors

    def adopt(self, tensors: Iterable[Tensor]) -> None:
        """Tell the allocator that the compute stream now uses tensors that `load` made."""
        for tensor in tensors:
            tensor.record_stream(torch.cuda.current_stream(self._device))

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


@dataclass(slots=True, weakref_slot=True, eq=False)
class _Offloaded:
    """A saved tensor that waits in pinned memory."""

    place: Pinned
    spare: dict[int, list[Tensor]]  # where its pieces go back to, by size
    earlier: "weakref.ref[_Offloaded] | None"  # the one that the backward pass will need next
    transfer: Transfer | None  # while it is leaving the device, or arriving

    def __del__(self) -> None:
        for piece in self.place.pieces:
            self.spare[len(piece)].append(piece)


class ActivationOffloader:
    """Copies a layer's input out while the layer runs, and back one layer before it is needed."""

    def __init__(self, device: torch.device) -> None:
        self._copies = CopyStream(device)
        # One stream orders all uses of a piece, so it can be reused at once. torch's own cache
        # would pin more memory until the GPU had caught up with the host.
        self._spare: dict[int, list[Tensor]] = defaultdict(list)
        self._latest: weakref.ref[_Offloaded] | None = None

    def offload(self, tensor: Tensor) -> _Offloaded | Tensor:
        if not (tensor.is_cuda and tensor.numel()):
            return tensor.detach()
        latest = self._latest and self._latest()
        if latest and latest.transfer:
            latest.transfer.finish()
            latest.transfer = None
        place = Pinned(tensor, self._take)
        leaving = self._copies.download([tensor], [place])
        saved = _Offloaded(place, self._spare, self._latest, leaving)
        self._latest = weakref.ref(saved)
        return saved

    def fetch(self, saved: _Offloaded | Tensor) -> Tensor:
        if isinstance(saved, Tensor):
            return saved
        (tensor,) = (saved.transfer or self._copies.upload([saved.place])).finish()
        saved.transfer = None
        earlier = saved.earlier and saved.earlier()
        if earlier and not earlier.transfer:
            earlier.transfer = self._copies.upload([earlier.place])
        return tensor

    def _take(self, size: int) -> Tensor:
        return self._spare[size].pop() if self._spare[size] else new_piece(size)


def most_visiting(largest: int) -> int:
    """The most weights whose state is on the device at once, given the largest parameter's."""
    largest = max(largest, GROUP_WEIGHTS)
    return largest + 2 * min(largest, _NEIGHBOUR_WEIGHTS)


class OffloadedState:
    """Each parameter's optimizer state, by name, in pinned memory."""

    def __init__(self, device: torch.device) -> None:
        self.of: dict[Tensor, dict[str, Pinned]] = {}
        self._device = device
        self._up, self._down = CopyStream(device), CopyStream(device)  # the link is full duplex

    def visit(self, update: Callable[[dict[Tensor, OptimizerState]], None]) -> None:
        """Have `update` change each group's state in place, on the device.

        Meanwhile the next group's state arrives and the last one's leaves, if there is room.
        """
        groups = list(_take_tensors(self.of, 4 * GROUP_WEIGHTS))  # the limit is in bytes of fp32
        sizes = [sum(parameter.numel() for parameter in group) for group in groups]
        room = most_visiting(max(sizes))
        arriving: Transfer | None = None
        leaving: Transfer | None = None
        for index, group in enumerate(groups):
            if not arriving:
                if leaving:
                    leaving.finish()
                arriving = self._up.upload(self._places(group))
            tensors, arriving = arriving.finish(), None
            if index + 1 < len(groups) and sum(sizes[max(0, index - 1) : index + 2]) <= room:
                arriving = self._up.upload(self._places(groups[index + 1]))
            each = iter(tensors)
            update({p: {name: next(each) for name in self.of[p]} for p in group})
            if leaving:
                leaving.finish()
            leaving = self._down.download(tensors, self._places(group))
            del tensors, each
        if leaving:
            leaving.finish()

    def settled(self, parameter: Tensor) -> dict[str, Pinned]:
        """A parameter's state, once the host may read and write it."""
        torch.cuda.synchronize(self._device)
        return self.of[parameter]

    def _places(self, group: list[Tensor]) -> list[Pinned]:
        return [place for parameter in group for place in self.of[parameter].values()]


def _piece_sizes(size: int) -> Iterator[int]:
    """Powers of two that add up to `size`, or to at most 32 KiB more."""
    while size > _LEAST_SPLIT_BYTES:
        piece = min(PIECE_BYTES, 1 << (size.bit_length() - 1))
        yield piece
        size -= piece
    if size:
        yield 1 << (size - 1).bit_length()
