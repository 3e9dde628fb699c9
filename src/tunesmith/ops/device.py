"""Copying small host tensors to a device without making the host wait for it."""

from collections.abc import Sequence

import torch
from torch import Tensor

_ALIGNMENT = 16  # bytes; Triton compiles a kernel again for a pointer that is aligned otherwise


def send(tensors: Sequence[Tensor], device: torch.device) -> list[Tensor]:
    """The one-dimensional host `tensors` on `device`. To a GPU they go in one asynchronous copy.

    An ordinary copy waits until the GPU has finished all that is queued, and leaves it idle.
    """
    if device.type != "cuda":
        return [tensor.to(device) for tensor in tensors]
    sizes = [tensor.nbytes + -tensor.nbytes % _ALIGNMENT for tensor in tensors]

    def parts_of(buffer: Tensor) -> list[Tensor]:
        parts = zip(buffer.split(sizes), tensors, strict=True)
        return [part[: tensor.nbytes].view(tensor.dtype) for part, tensor in parts]

    staged = torch.empty(sum(sizes), dtype=torch.uint8, pin_memory=True)
    for part, tensor in zip(parts_of(staged), tensors, strict=True):
        part.copy_(tensor)
    return parts_of(staged.to(device, non_blocking=True))
