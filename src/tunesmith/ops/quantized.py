"""Decoding the forms of quantised checkpoints: FP8, MXFP4 and bitsandbytes' 4 bits."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, Protocol

import torch
from torch import Tensor

from tunesmith.ops.nf4 import bitsandbytes, without_hub_kernels

_E2M1 = [0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0]  # then the same, negative


class Quantized(Protocol):
    """A frozen matrix that is held in few bits."""

    def dense(self) -> Tensor:
        """The matrix in 16 bits, or as wide as its model is."""


@dataclass(frozen=True, slots=True)
class Encoded:
    """A matrix as a checkpoint has it: for each run of its rows, a decoder and what that takes."""

    runs: Sequence[tuple[Callable[..., Tensor], Sequence[Tensor]]]

    def dense(self) -> Tensor:
        parts = [decode(*tensors) for decode, tensors in self.runs]
        return parts[0] if len(parts) == 1 else torch.cat(parts)


def from_fp8(
    dtype: torch.dtype, block: Sequence[int] | None, codes: Tensor, scales: Tensor
) -> Tensor:
    """E4M3 `codes` [..., rows, columns] as bytes, with a scale for all, each row or each block."""
    values = _fp8_values(codes.device)[codes.int()]
    scales = scales.float().reshape(*codes.shape[:-2], -1, scales.shape[-1] if block else 1)
    for dim, size in zip((-2, -1), block or (), strict=False):
        scales = scales.repeat_interleave(size, dim).narrow(dim, 0, codes.shape[dim])
    return values.mul_(scales).to(dtype)


def from_mxfp4(dtype: torch.dtype, blocks: Tensor, exponents: Tensor) -> Tensor:
    """MXFP4 as in gpt-oss: `blocks` [..., outputs, groups, 16] to [..., inputs, outputs].

    A byte holds two E2M1 values, the low half first, and each 32 share a power of two.
    """
    values = _fp4_pairs(blocks.device)[blocks.int()].flatten(-2)
    return values.mul_(torch.exp2(exponents.float() - 127)[..., None]).flatten(-2).to(dtype).mT


def from_bitsandbytes(
    dtype: torch.dtype,
    state: dict[str, Any],
    codes: Tensor,
    scales: Tensor,
    code: Tensor,
    *nested: Tensor,
) -> Tensor:
    """NF4 or FP4. With double quantisation, `nested` are the scales' own scales and code."""
    functional, shape = bitsandbytes().functional, state["shape"]
    with without_hub_kernels():
        if nested:
            scales = functional.dequantize_blockwise(
                scales, absmax=nested[0], code=nested[1], blocksize=state["nested_blocksize"]
            )
            scales = scales.float() + state["nested_offset"]
        rows = (1, math.prod(shape)) if shape[-1] % state["blocksize"] else shape  # as in `Nf4.of`
        known = functional.QuantState(
            scales, torch.Size(rows), code, state["blocksize"], state["quant_type"], dtype
        )
        weight: Tensor = functional.dequantize_4bit(codes.view(torch.uint8).view(-1, 1), known)
    return weight.view(shape)


@cache
def _fp8_values(device: torch.device) -> Tensor:
    """A table, since MPS has no such dtype."""
    return torch.arange(256, dtype=torch.uint8).view(torch.float8_e4m3fn).float().to(device)


@cache
def _fp4_pairs(device: torch.device) -> Tensor:
    values, byte = torch.tensor([*_E2M1, *(-value for value in _E2M1)]), torch.arange(256)
    return torch.stack([values[byte % 16], values[byte // 16]], 1).to(device)
