"""The delta rule of hybrids, by flash-linear-attention."""

import importlib
from typing import Any

import torch
from torch import Tensor

from tunesmith.ops.recurrence import DeltaRuleKernel, call_chunked, delta_rule


def fla_delta_rule() -> DeltaRuleKernel:
    """The delta rule by flash-linear-attention, except in fp32, which it would round to TF32."""
    chunked = importlib.import_module("fla.ops.gated_delta_rule").chunk_gated_delta_rule

    def kernel(*arguments: Any) -> tuple[Tensor, Tensor]:
        is_fp32 = arguments[2].dtype == torch.float32
        return delta_rule(*arguments) if is_fp32 else call_chunked(chunked, *arguments)

    return kernel
