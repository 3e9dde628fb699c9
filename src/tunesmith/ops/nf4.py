"""NF4 weights, from bitsandbytes."""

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
    """On some CPUs, importing it downloads and runs code from the Hub if `kernels` is installed."""
    hidden, logger = sys.modules.get("kernels"), logging.getLogger("bitsandbytes")
    level = logger.level
    sys.modules["kernels"] = None  # type: ignore[assignment]
    logger.setLevel(logging.ERROR)
    try:
        return extras.require(
            "bitsandbytes", "bitsandbytes", "Holding weights or state in fewer bits"
        )
    finally:
        logger.setLevel(level)
        del sys.modules["kernels"]
        if hidden:
            sys.modules["kernels"] = hidden


@dataclass(frozen=True, slots=True)
class Nf4:
    packed: Tensor
    state: Any

    @classmethod
    def of(cls, weight: Tensor) -> Self:
        return cls(*bitsandbytes().functional.quantize_4bit(weight, quant_type="nf4"))

    def dense(self) -> Tensor:
        """In the type that the weight was stored in, so a merge can hold just these values."""
        weight: Tensor = bitsandbytes().functional.dequantize_4bit(self.packed, self.state)
        return weight
