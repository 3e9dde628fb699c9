"""Activation offloading: tensors saved for the backward pass wait off the device."""

import tempfile
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import IO, Any

import torch
from torch import Tensor

from tunesmith import storage


def offloaded(device: torch.device) -> AbstractContextManager[Any]:
    """A context that offloads saved tensors: to pinned host memory from CUDA, else to disk."""
    if device.type == "cuda":
        return torch.autograd.graph.save_on_cpu(pin_memory=True)
    return torch.autograd.graph.saved_tensors_hooks(_spill, _read_back)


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
