"""8-bit arithmetic for a frozen matmul, in both directions.

Each row of both factors gets a scale of its own. One large value would leave the rest of its row
few levels, so both are first turned by the same Hadamard matrix, which spreads it over a block
and leaves their product as it is. No token's result depends on another's.
"""

import math
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple, Self

import torch
from torch import Tensor
from torch.nn import functional as F

from tunesmith.hardware.matmul import Matmul

INT8_BYTES = 2  # for each weight: it is turned along another side for each direction

_BLOCK = 64
_LEVELS = 127
_FEWEST_CUDA_ROWS = 32


class Rows(NamedTuple):
    values: Tensor  # int8
    scales: Tensor  # [rows, 1]

    @classmethod
    def of(cls, x: Tensor, matmul: Matmul) -> "Rows":
        turn = _hadamard(math.gcd(x.shape[1], _BLOCK), x.device)
        turned = matmul(x.float().reshape(-1, len(turn)), turn, None).view(x.shape)
        largest = torch.maximum(turned.amax(1, keepdim=True), turned.amin(1, keepdim=True).neg_())
        scales = largest.div_(_LEVELS).clamp_min_(1e-30)
        return cls(turned.mul_(1 / scales).round_().to(torch.int8), scales)


@dataclass(frozen=True, slots=True)
class Int8:
    by_output: Rows
    by_input: Rows

    @classmethod
    def of(cls, weight: Tensor) -> Self:
        """From [outputs, inputs]."""
        return cls(Rows.of(weight, F.linear), Rows.of(weight.T, F.linear))

    def forward(self, x: Tensor, matmul: Matmul) -> Tensor:
        """`x @ weight.T`"""
        return _product(x, self.by_output, matmul)

    def backward(self, grad: Tensor, matmul: Matmul) -> Tensor:
        """`grad @ weight`"""
        return _product(grad, self.by_input, matmul)


def _product(x: Tensor, weight: Rows, matmul: Matmul) -> Tensor:
    with torch.autocast(x.device.type, enabled=False):
        values, scales = Rows.of(x, matmul)
    if x.is_cuda and len(x) < _FEWEST_CUDA_ROWS:
        values = F.pad(values, (0, 0, 0, _FEWEST_CUDA_ROWS - len(x)))
    sums = torch._int_mm(values, weight.values.T)[: len(x)]
    # The floats take the place of the integers, which saves a pass through fresh memory.
    return sums.view(torch.float32).copy_(sums).mul_(scales).mul_(weight.scales.T).to(x.dtype)


@cache
def _hadamard(size: int, device: torch.device) -> Tensor:
    """Orthogonal and symmetric. `size` is a power of two."""
    matrix, two = torch.ones(1, 1), torch.tensor([[1.0, 1.0], [1.0, -1.0]])
    while len(matrix) < size:
        matrix = torch.kron(two, matrix)
    return matrix.div_(math.sqrt(size)).to(device)
