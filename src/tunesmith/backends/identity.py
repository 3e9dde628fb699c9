"""What a device is, as far as cached measurements and compiled kernels depend on it."""

import platform

import torch

from tunesmith import storage
from tunesmith.backends import xla


def identify(device: torch.device) -> str:
    """A hash of the hardware and of torch, so that no cached measurement outlives either."""
    if device.type == "cuda":
        hardware: object = torch.cuda.get_device_name(device)
    elif device.type == "xla":
        hardware = [platform.node(), xla.chip_bytes(), xla.chips()]
    else:
        hardware = [cpu_features() or platform.node(), torch.backends.cpu.get_cpu_capability()]
    return storage.digest(torch.__version__, device.type, hardware)


def cpu_features() -> dict[str, object]:
    """The CPU's instruction sets, or nothing where torch is too old to tell."""
    return dict(torch.cpu.get_capabilities()) if hasattr(torch.cpu, "get_capabilities") else {}
