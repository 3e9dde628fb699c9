"""Int8 matmuls for frozen linear layers, in the forward and the backward pass.

Both operands are quantised with one scale per row. An outlier would leave the rest of its row few
levels, so both are first rotated by the same Hadamard matrix, which spreads the outlier over a
block and leaves the product unchanged. No token's result depends on another's.
"""

import math
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple, Self

import torch
from torch import Tensor
from torch.nn import functional as F

from tunesmith.backends.matmul import Matmul

INT8_BYTES = 2  # per weight: the forward and the backward pass each need their own copy

_BLOCK = 64
_LEVELS = 127
_MIN_CUDA_ROWS = 32


class Rows(NamedTuple):
    """A matrix that has been Hadamard-rotated and quantised to int8, with one scale per row."""

    values: Tensor  # [rows, columns] int8
    scales: Tensor  # [rows, 1]

    @classmethod
    def of(cls, x: Tensor, matmul: Matmul) -> "Rows":
        """Rotate and quantise `x` [rows, columns]."""
        rotation = _hadamard(math.gcd(x.shape[1], _BLOCK), x.device)
        rotated = matmul(x.float().reshape(-1, len(rotation)), rotation, None).view(x.shape)
        largest = torch.maximum(rotated.amax(1, keepdim=True), rotated.amin(1, keepdim=True).neg_())
        scales = largest.div_(_LEVELS).clamp_min_(1e-30)
        return cls(rotated.mul_(1 / scales).round_().to(torch.int8), scales)


@dataclass(frozen=True, slots=True)
class Int8:
    """A frozen weight in int8, quantised once for the forward pass and once for the backward."""

    by_output: Rows
    by_input: Rows

    @classmethod
    def of(cls, weight: Tensor) -> Self:
        """Quantise a weight [outputs, inputs]."""
        return cls(Rows.of(weight, F.linear), Rows.of(weight.T, F.linear))

    def forward(self, x: Tensor, matmul: Matmul) -> Tensor:
        """`x @ weight.T`, from [tokens, inputs] to [tokens, outputs]."""
        return _product(x, self.by_output, matmul)

    def backward(self, grad: Tensor, matmul: Matmul) -> Tensor:
        """`grad @ weight`, from [tokens, outputs] to [tokens, inputs]."""
        return _product(grad, self.by_input, matmul)


def _product(x: Tensor, weight: Rows, matmul: Matmul) -> Tensor:
    with torch.autocast(x.device.type, enabled=False):
        values, scales = Rows.of(x, matmul)
    if x.is_cuda and len(x) < _MIN_CUDA_ROWS:
        values = F.pad(values, (0, 0, 0, _MIN_CUDA_ROWS - len(x)))
    sums = torch._int_mm(values, weight.values.T)[: len(x)]
    # The floats take the place of the integers, which saves a pass through fresh memory.
    return sums.view(torch.float32).copy_(sums).mul_(scales).mul_(weight.scales.T).to(x.dtype)


@cache
def _hadamard(size: int, device: torch.device) -> Tensor:
    """The orthogonal, symmetric Hadamard matrix [size, size]. `size` is a power of two."""
    matrix, two = torch.ones(1, 1), torch.tensor([[1.0, 1.0], [1.0, -1.0]])
    while len(matrix) < size:
        matrix = torch.kron(two, matrix)
    return matrix.div_(math.sqrt(size)).to(device)
