"""The GPU of Apple silicon, through Metal Performance Shaders. It shares the host's memory."""

import platform
from collections.abc import Callable, Mapping
from functools import reduce

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from tunesmith.backends.base import Backend, Candidate
from tunesmith.config import Precision
from tunesmith.ops.device import power_of_two, send, traits_of
from tunesmith.ops.experts import Groups, Projections, one_by_one
from tunesmith.ops.kernels import Sizes
from tunesmith.ops.matmul import Matmul

_GRAPH_BYTES = 2**28  # what MPS may always add to a pass's own needs before its caches are emptied
# An M1 or M2 adds stray memory to a matmul's sums from 32,767 terms on (pytorch/pytorch#177116).
_MOST_TERMS = 2**15 - 2**10


class MpsBackend(Backend):
    """A Mac's GPU. It runs the reference form of every operation, in as few shapes as it can."""

    name = "mps"
    unsupported: Mapping[str, str] = {
        "quantize int8": "MPS has no 8-bit matmul",
        "optimizer adamw8bit": "bitsandbytes has no 8-bit AdamW for MPS",
    }
    pads_packs = True
    fuses_blocks = True
    always_fuses_norms = True  # the stock one saves its input in fp32
    memory_speed = 60e9
    link_speed = 3e9
    utilization = 0.5

    def is_present(self) -> bool:
        return torch.backends.mps.is_available()

    def is_native(self, precision: Precision) -> bool:
        macos = int(platform.mac_ver()[0].partition(".")[0] or 0)
        return macos >= 14 if precision == "bf16" else super().is_native(precision)

    def default_precision(
        self, stored: torch.dtype | None, may_round: bool, matmul: str
    ) -> Precision:
        """bf16 even on an M1 or M2, which emulate it: a decoding step's time goes by its bytes."""
        is_half = stored is not None and stored.itemsize <= 2
        return "bf16" if is_half and self.is_native("bf16") else "fp32"

    def matmul(self, name: str, precision: Precision) -> Matmul:
        return _matmul

    def kernels(self, dtype: torch.dtype, sizes: Sizes) -> list[Candidate]:
        experts = Candidate("experts", "padded", lambda: _padded_experts, may_be_slower=False)
        return [experts] if sizes.experts else []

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


def _matmul(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """`F.linear`, with a long sum taken in parts. The head's gradient sums over the vocabulary."""
    if x.shape[-1] <= _MOST_TERMS:
        return F.linear(x, weight, bias)
    parts = map(F.linear, x.split(_MOST_TERMS, -1), weight.split(_MOST_TERMS, -1))
    total = reduce(Tensor.add_, (part.float() for part in parts))
    return (total if bias is None else total.add_(bias)).to(x.dtype)


def _padded_experts(x: Tensor, layers: Projections, groups: Groups, matmul: Matmul) -> Tensor:
    """`one_by_one`, with each expert's rows padded to one of 1, 2, 3, 4, 6, 8, 12, 16 and so on.

    Only `cat` still sees other shapes, and from torch 2.10 it compiles nothing for them.
    """
    sizes = [n + -n % max(1, power_of_two(n) // 4) for n in groups.sizes]
    padded = Groups(torch.from_numpy(np.arange(groups.count).repeat(sizes)), groups.count)
    shifts = np.cumsum([0, *np.subtract(sizes, groups.sizes)[:-1]])
    places = torch.from_numpy(np.arange(len(x)) + shifts.repeat(groups.sizes))
    (places,), total = send([places], x.device), traits_of(x.device).padded_size(sum(sizes))
    spread = x.new_zeros(total, x.shape[1]).index_put((places,), x)
    rows, spare = spread.split([sum(sizes), total - sum(sizes)])
    output = one_by_one(rows, layers, padded, matmul)
    output = torch.cat([output, output.new_zeros(len(spare), output.shape[1])])
    return output.index_select(0, places)
