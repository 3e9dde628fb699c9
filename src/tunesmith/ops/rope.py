"""Rotary position embeddings (RoPE) on queries and keys, as one autograd node."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tunesmith.ops.nodes import run_node

RopeKernel = Callable[[Tensor, Tensor, Tensor, Tensor, float], tuple[Tensor, Tensor]]
"""An implementation of `rotate`."""


def rotate(
    query: Tensor, key: Tensor, cos: Tensor, sin: Tensor, direction: float
) -> tuple[Tensor, Tensor]:
    """Turn each pair of values half a head apart by its angle: forwards at 1, and back at -1."""
    cos, sin = (x[:, None, : x.shape[-1] // 2].float() for x in (cos, sin))

    def turned(x: Tensor) -> Tensor:
        first, second = x.chunk(2, -1)
        halves = (
            (first * cos).addcmul_(second, sin, value=-direction),
            (second * cos).addcmul_(first, sin, value=direction),
        )
        return torch.cat(halves, -1).to(x.dtype)

    return turned(query), turned(key)


def rope(
    kernel: RopeKernel, query: Tensor, key: Tensor, cos: Tensor, sin: Tensor
) -> tuple[Tensor, Tensor]:
    """RoPE on [tokens, heads, head_dim]. `cos` and `sin` are transformers' [tokens, head_dim]."""
    turned: tuple[Tensor, Tensor] = run_node(_Rope, query, key, cos, sin, kernel)
    return turned


class _Rope(torch.autograd.Function):
    """The gradient of a rotation is the rotation back, so no activation is saved."""

    @staticmethod
    def forward(
        ctx: Any, query: Tensor, key: Tensor, cos: Tensor, sin: Tensor, kernel: RopeKernel
    ) -> tuple[Tensor, Tensor]:
        ctx.angles, ctx.kernel = (cos, sin), kernel
        return kernel(query, key, cos, sin, 1.0)

    @staticmethod
    def backward(ctx: Any, grad_query: Tensor, grad_key: Tensor) -> tuple[Tensor | None, ...]:
        return *ctx.kernel(grad_query, grad_key, *ctx.angles, -1.0), None, None, None
