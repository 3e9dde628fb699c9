"""Activation offloading: tensors saved for the backward pass wait off the device."""

import tempfile
import weakref
from collections import defaultdict
from dataclasses import dataclass
from typing import IO

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks

from tunesmith import storage
from tunesmith.backends.cuda.offloading import CopyStream, Pinned, Transfer, new_piece


def offloading(device: torch.device) -> saved_tensors_hooks:
    """A reusable context that offloads saved tensors: to pinned memory from CUDA, else to disk."""
    if device.type == "cuda":
        offloader = _Offloader(device)
        return saved_tensors_hooks(offloader.send_off, offloader.fetch)
    return saved_tensors_hooks(_spill, _read_back)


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


class _Offloader:
    """Copies a layer's input out while the layer runs, and back one layer before it is needed."""

    def __init__(self, device: torch.device) -> None:
        self._copies = CopyStream(device)
        # One stream orders all uses of a piece, so it can be reused at once. torch's own cache
        # would pin more memory until the GPU had caught up with the host.
        self._spare: dict[int, list[Tensor]] = defaultdict(list)
        self._latest: weakref.ref[_Offloaded] | None = None

    def send_off(self, tensor: Tensor) -> _Offloaded | Tensor:
        if not (tensor.is_cuda and tensor.numel()):
            return tensor.detach()
        if (latest := self._latest and self._latest()) and latest.transfer:
            latest.transfer.finish()
            latest.transfer = None
        place = Pinned(tensor, self._take)
        saved = _Offloaded(
            place, self._spare, self._latest, self._copies.download([tensor], [place])
        )
        self._latest = weakref.ref(saved)
        return saved

    def fetch(self, saved: _Offloaded | Tensor) -> Tensor:
        if isinstance(saved, Tensor):
            return saved
        (tensor,) = (saved.transfer or self._copies.upload([saved.place])).finish()
        saved.transfer = None
        if (earlier := saved.earlier and saved.earlier()) and not earlier.transfer:
            earlier.transfer = self._copies.upload([earlier.place])
        return tensor

    def _take(self, size: int) -> Tensor:
        return self._spare[size].pop() if self._spare[size] else new_piece(size)


@dataclass(frozen=True, slots=True)
class _Spilled:
    """A saved tensor that waits in a temporary file."""

    file: IO[bytes]  # has no name, so it goes when it is closed or the process dies
    shape: torch.Size
    dtype: torch.dtype
    device: torch.device

    def __del__(self) -> None:
        self.file.close()


def _spill(tensor: Tensor) -> _Spilled:
    folder = storage.cache_folder()  # the system's temporary folder is often in memory
    with storage.explained(folder, "or point TUNESMITH_CACHE at another folder"):
        folder.mkdir(parents=True, exist_ok=True)
        file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115
        spilled = _Spilled(file, tensor.shape, tensor.dtype, tensor.device)
        file.write(_bytes(tensor.detach().cpu().contiguous()))
        file.flush()
    return spilled


def _read_back(spilled: _Spilled) -> Tensor:
    tensor = torch.empty(spilled.shape, dtype=spilled.dtype)
    spilled.file.seek(0)
    spilled.file.readinto(_bytes(tensor))  # type: ignore[attr-defined]
    return tensor.to(spilled.device)


def _bytes(tensor: Tensor) -> memoryview:
    return tensor.view(-1).view(torch.uint8).numpy().data
