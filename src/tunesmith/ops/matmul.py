"""Sums of products by any matmul function, with weights that may be stored in a narrower dtype."""

from abc import abstractmethod
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tunesmith.ops.device import traits_of

Matmul = Callable[[Tensor, Tensor, Tensor | None], Tensor]
"""`x @ weight.T + bias`, outside autograd."""


class Term(NamedTuple):
    """`scale * x @ weight.T`."""

    x: Any  # [tokens, inputs], or what `prepared` has made of that
    weight: Tensor  # [outputs, inputs]
    scale: float = 1.0


class FusedMatmul:
    """A `Matmul` that upcasts weights itself, and adds up any number of terms in one pass."""

    @abstractmethod
    def prepare(self, x: Tensor) -> Any:
        """`x` made ready once, for any number of products."""

    @abstractmethod
    def sum_of(self, terms: Sequence[Term], bias: Tensor | None, total: Tensor | None) -> Tensor:
        """The terms added to `total` in place, or else to `bias`."""

    @abstractmethod
    def weight_gradient(self, grad: Tensor, x: Tensor, scale: float) -> Tensor:
        """`scale * grad.T @ x` in fp32, summed over the tokens."""


def prepared(matmul: Matmul, x: Tensor) -> Any:
    """`x` in the form in which it is cheapest to multiply several times."""
    return matmul.prepare(x) if isinstance(matmul, FusedMatmul) else x


def sum_of(
    matmul: Matmul, terms: Iterable[Term], bias: Tensor | None = None, total: Tensor | None = None
) -> Tensor:
    """The terms added to `total` in place, or else to `bias`. Then the first scale must be 1."""
    if isinstance(matmul, FusedMatmul):
        return matmul.sum_of(list(terms), bias, total)
    for x, weight, scale in terms:
        if total is None:
            total = multiply(matmul, x, weight, bias)
        elif weight.dtype != x.dtype:
            total.add_(multiply(matmul, x, weight), alpha=scale)
        elif traits_of(total.device).has_fixed_shapes:  # XLA runs an addmm with `alpha` on the host
            total.addmm_(x if scale == 1 else x * scale, weight.T)
        else:
            total.addmm_(x, weight.T, alpha=scale)
    assert total is not None
    return total


def multiply(matmul: Matmul, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`x @ weight.T + bias` in the dtype of `x`. Upcasting bf16 or fp16 to fp32 is exact.

    `x` is [tokens, inputs], `weight` is [outputs, inputs] and the result is [tokens, outputs].
    """
    if isinstance(matmul, FusedMatmul):
        return matmul(x, weight, bias)
    traits = traits_of(x.device)
    block = traits.upcast_values
    if weight.numel() <= block or (weight.dtype == x.dtype and not traits.is_host):
        return matmul(x, weight.to(x.dtype), bias)

    # Blocks follow the weight's rows in memory, which are its columns when it is transposed.
    transposed = weight.stride(0) == 1
    stored = weight.T if transposed else weight
    rows = max(1, block // stored.shape[1])
    buffer = None if weight.dtype == x.dtype else x.new_empty(rows, stored.shape[1])
    shape = (len(x), len(weight))
    output = x.new_zeros(shape, dtype=torch.float32) if transposed else x.new_empty(shape)
    for start in range(0, len(stored), rows):
        span = slice(start, start + rows)
        part = stored[span]
        part = part if buffer is None else buffer[: len(part)].copy_(part)
        if transposed:
            output += matmul(x[:, span], part.T, None)
        else:
            output[:, span] = matmul(x, part, None)
    return (output if bias is None else output.add_(bias)).to(x.dtype)
