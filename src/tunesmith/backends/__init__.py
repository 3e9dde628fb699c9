"""One `Backend` for each kind of device: its memory, precision, shapes and kernels.

No code outside this package tests a device's type. It asks the back end what it needs to know.

To add a device, see docs/internals/architecture.md#a-device.
"""

import torch

from tunesmith.backends.base import Backend
from tunesmith.backends.cpu import HOST
from tunesmith.backends.cuda import CudaBackend
from tunesmith.backends.mps import MpsBackend
from tunesmith.backends.xla import XlaBackend
from tunesmith.ops.device import TRAITS

# By torch's name for the device. `--device auto` takes the first that is present.
BACKENDS: dict[str, Backend] = {
    "cuda": CudaBackend(),
    "mps": MpsBackend(),
    "xla": XlaBackend(),
    "cpu": HOST,
}
TRAITS.update(BACKENDS)

__all__ = ["BACKENDS", "HOST", "Backend", "backend_of", "is_compiled"]


def backend_of(device: torch.device) -> Backend:
    """The back end for a device, such as the one that a tensor is on."""
    return BACKENDS[device.type]


def is_compiled(device: str | None) -> bool:
    """Whether `--device` names a device with fixed shapes. Those only train, and only by SFT."""
    return device in BACKENDS and BACKENDS[device].has_fixed_shapes
