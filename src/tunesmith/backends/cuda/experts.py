"""Experts by torch's grouped matmul, a CUTLASS kernel for the H100, the B200 and their like."""

import sys

import torch
from torch import Tensor

from tunesmith.ops.experts import ALIGNED_VALUES, Branch, Grouped, Groups
from tunesmith.ops.kernels import Sizes

_CAPABILITIES = {(9, 0), (10, 0), (10, 3)}
_MOST_GROUPS = 1023


def suits(dtype: torch.dtype, sizes: Sizes) -> bool:
    """Whether torch has the kernel. Where it does not, it waits for the GPU and runs a loop."""
    count, inner = sizes.experts
    is_aligned = not (sizes.width % ALIGNED_VALUES or inner % ALIGNED_VALUES)
    is_built = not torch.version.hip and sys.platform == "linux"
    has_kernel = torch.cuda.get_device_capability() in _CAPABILITIES and dtype == torch.bfloat16
    return is_built and has_kernel and is_aligned and count <= _MOST_GROUPS


def _product(
    x: Tensor, weight: Tensor, groups: Groups, branch: Branch | None, bias: Tensor | None
) -> Tensor:
    output = torch._grouped_mm(x, weight.mT, groups.ends)
    if branch:
        output += _product(*branch, groups, None, None)
    if bias is not None:
        output += bias.to(x.dtype).index_select(0, groups.experts)
    return output


def _gradient(grad: Tensor, x: Tensor, groups: Groups) -> Tensor:
    """On a B200 the kernel leaves the result for an expert with no rows unwritten."""
    products = torch._grouped_mm(grad.T, x, groups.ends)
    return products.masked_fill_(groups.is_empty[:, None, None], 0)


experts = Grouped(_product, _gradient)
