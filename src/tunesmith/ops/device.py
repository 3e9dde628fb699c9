"""What the operations need to know of a device, and copying small tensors to one."""

from collections.abc import Sequence

import torch
from torch import Tensor

_ALIGNMENT = 16  # bytes; Triton compiles a kernel again for a pointer that is aligned otherwise
_LEAST_STEP = 128  # between two padded sizes


class DeviceTraits:
    """How the operations divide their work on one kind of device. Each `Backend` sets its own.

    A trait changes the time and the memory, and the result by no more than rounding.
    """

    is_host = False  # it is the CPU, where reading a tensor's values waits for nothing
    has_pinned_memory = False  # and streams, so that copies from the host run beside its work
    has_fixed_shapes = False  # its compiler builds a program for each new shape
    pads_packs = False  # it compiles each operation for each new shape, so see `padded_size`
    chunk_logits = 2**25  # logits that are made at once
    upcast_values = 2**25  # values of a weight that are upcast at once
    hashed_values = 2**22  # values of a dropout mask that are hashed at once
    fewest_int8_rows = 0  # that `torch._int_mm` takes
    most_4bit_rows = 0  # that bitsandbytes multiplies by a 4-bit weight without dequantising it

    def padded_size(self, count: int) -> int:
        """What a pack's tokens or targets are padded to: at most a quarter, or 127, more."""
        if not self.pads_packs:
            return count
        step = max(_LEAST_STEP, power_of_two(count) // 8)
        return count + -count % step


TRAITS: dict[str, DeviceTraits] = {}  # by device type; `backends` fills it in
_DEFAULT = DeviceTraits()


def traits_of(device: torch.device) -> DeviceTraits:
    """The traits of a device, such as the one that a tensor is on."""
    return TRAITS.get(device.type, _DEFAULT)


def power_of_two(count: int) -> int:
    """The least power of two that is not below a positive `count`."""
    return 1 << (count - 1).bit_length()


def send(tensors: Sequence[Tensor], device: torch.device) -> list[Tensor]:
    """The one-dimensional host `tensors` on `device`. To a GPU they go in one asynchronous copy.

    An ordinary copy waits until the GPU has finished all that is queued, and leaves it idle.
    """
    if not traits_of(device).has_pinned_memory:
        return [tensor.to(device) for tensor in tensors]
    sizes = [tensor.nbytes + -tensor.nbytes % _ALIGNMENT for tensor in tensors]

    def parts_of(buffer: Tensor) -> list[Tensor]:
        parts = zip(buffer.split(sizes), tensors, strict=True)
        return [part[: tensor.nbytes].view(tensor.dtype) for part, tensor in parts]

    staged = torch.empty(sum(sizes), dtype=torch.uint8, pin_memory=True)
    for part, tensor in zip(parts_of(staged), tensors, strict=True):
        part.copy_(tensor)
    return parts_of(staged.to(device, non_blocking=True))
