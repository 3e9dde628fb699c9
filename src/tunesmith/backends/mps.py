"""The GPU of Apple silicon, through Metal Performance Shaders. It shares the host's memory."""

import platform
from collections.abc import Callable, Mapping

import torch
from torch import nn

from tunesmith.backends.base import Backend
from tunesmith.config import Precision

_GRAPH_BYTES = 2**28  # what MPS may always add to a pass's own needs before its caches are emptied


class MpsBackend(Backend):
    """A Mac's GPU. It runs the reference form of every operation."""

    name = "mps"
    unsupported: Mapping[str, str] = {
        "quantize int8": "MPS has no 8-bit matmul",
        "optimizer adamw8bit": "bitsandbytes has no 8-bit AdamW for MPS",
    }
    memory_speed = 60e9
    link_speed = 3e9
    utilization = 0.5

    def is_present(self) -> bool:
        return torch.backends.mps.is_available()

    def is_native(self, precision: Precision) -> bool:
        macos = int(platform.mac_ver()[0].partition(".")[0] or 0)
        return macos >= 14 if precision == "bf16" else super().is_native(precision)

    def free_bytes(self) -> int:
        lent_to_gpu = torch.mps.recommended_max_memory() - torch.mps.driver_allocated_memory()
        return min(super().free_bytes(), lent_to_gpu)

    def held_bytes(self) -> int:
        return super().held_bytes() + torch.mps.driver_allocated_memory()

    def peak_bytes(self) -> int:
        return self.held_bytes()  # MPS records no peak

    def empty_cache(self) -> None:
        torch.mps.empty_cache()
        super().empty_cache()

    def limit_cache(self, embedding: nn.Module, limit: Callable[[], int]) -> None:
        """MPS keeps a compiled graph for every shape that it has seen, and buffers of every size.

        From torch 2.13, emptying the cache drops the graphs too. So the process may always hold
        what one pass needs, or it would compile the same graphs in every pass.
        """
        needed: int | None = 0  # held after the first pass with empty caches; None during that pass

        def before_pass(*_: object) -> None:
            nonlocal needed
            held = self.held_bytes()
            if needed is None:
                needed = held
            elif held > max(limit(), needed + _GRAPH_BYTES):
                self.empty_cache()
                needed = None

        embedding.register_forward_pre_hook(before_pass)
