"""4-bit NF4 weights for QLoRA, through bitsandbytes."""

import logging
import sys
from dataclasses import dataclass
from functools import cache
from typing import Any, Self

from torch import Tensor

from tunesmith import extras

NF4_BYTES = 0.5 + 4 / 64  # for each weight: four bits, and one fp32 scale to a block of 64


@cache
def bitsandbytes() -> Any:
    """Import bitsandbytes with the `kernels` package hidden from it.

    If it finds that package, on some CPUs it downloads and runs code from the Hub.
    """
    hidden, logger = sys.modules.get("kernels"), logging.getLogger("bitsandbytes")
    level = logger.level
    sys.modules["kernels"] = None  # type: ignore[assignment]
    logger.setLevel(logging.ERROR)
    try:
        return extras.require("bitsandbytes", "bitsandbytes", "NF4 or 8-bit AdamW")
    finally:
        logger.setLevel(level)
        del sys.modules["kernels"]
        if hidden:
            sys.modules["kernels"] = hidden


@dataclass(frozen=True, slots=True)
class Nf4:
    """A weight quantised to NF4: the packed 4-bit values, and bitsandbytes' quantisation state."""

    packed: Tensor
    state: Any

    @classmethod
    def of(cls, weight: Tensor) -> Self:
        """Quantise a weight [outputs, inputs]."""
        return cls(*bitsandbytes().functional.quantize_4bit(weight, quant_type="nf4"))

    def dense(self) -> Tensor:
        """Dequantise to [outputs, inputs] in the stored dtype, so a merge keeps the same values."""
        weight: Tensor = bitsandbytes().functional.dequantize_4bit(self.packed, self.state)
        return weight
