"""4-bit NF4 weights for QLoRA, through bitsandbytes."""

import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from typing import Any, Self

from torch import Size, Tensor

from tunesmith import extras

_BLOCK = 64
NF4_BYTES = 0.5 + 4 / _BLOCK  # for each weight: four bits, and its share of a block's fp32 scale


@cache
def bitsandbytes() -> Any:
    """Import bitsandbytes, without letting it download code."""
    logger = logging.getLogger("bitsandbytes")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        with without_hub_kernels():
            return extras.require("bitsandbytes", "bitsandbytes", "NF4 or 8-bit AdamW")
    finally:
        logger.setLevel(level)


@contextmanager
def without_hub_kernels() -> Iterator[None]:
    """Hide the `kernels` package, with which bitsandbytes would fetch and run code from the Hub.

    It looks for it on import on some CPUs, and from macOS 26 on when it first handles NF4 on MPS.
    """
    hidden = sys.modules.get("kernels")
    sys.modules["kernels"] = None  # type: ignore[assignment]
    try:
        yield
    finally:
        sys.modules.pop("kernels", None)
        if hidden:
            sys.modules["kernels"] = hidden


@dataclass(frozen=True, slots=True)
class Nf4:
    """A weight quantised to NF4: the packed 4-bit values, and bitsandbytes' quantisation state."""

    packed: Tensor
    state: Any
    shape: Size

    @classmethod
    def of(cls, weight: Tensor) -> Self:
        """Quantise a weight [outputs, inputs]."""
        # bitsandbytes' AVX-512 kernel takes the wrong scales if a block runs on into the next row.
        rows = weight.reshape(1, -1) if weight.shape[-1] % _BLOCK else weight
        with without_hub_kernels():
            quantize = bitsandbytes().functional.quantize_4bit
            packed, state = quantize(rows, blocksize=_BLOCK, quant_type="nf4")
        return cls(packed, state, weight.shape)

    def dense(self) -> Tensor:
        """Dequantise to [outputs, inputs] in the stored dtype, so a merge keeps the same values."""
        with without_hub_kernels():
            weight: Tensor = bitsandbytes().functional.dequantize_4bit(self.packed, self.state)
        return weight.view(self.shape)
