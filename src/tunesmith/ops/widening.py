"""Matmuls on a weight that is stored in a narrower dtype and upcast a block at a time."""

import torch
from torch import Tensor

from tunesmith.hardware.matmul import Matmul

# Values of a weight that are upcast at once. oneDNN copies the weight that it is given, so on a
# CPU this also bounds that copy.
BLOCK_VALUES = {"cpu": 2**22, "mps": 2**25, "cuda": 2**27, "xla": 2**27}


def multiply(matmul: Matmul, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`x @ weight.T + bias` in the dtype of `x`. Upcasting bf16 or fp16 to fp32 is exact.

    `x` is [tokens, inputs], `weight` is [outputs, inputs] and the result is [tokens, outputs].
    """
    block = BLOCK_VALUES[x.device.type]
    if weight.numel() <= block or (weight.dtype == x.dtype and not x.is_cpu):
        return matmul(x, weight.to(x.dtype), bias)

    # Blocks follow the weight's rows in memory, which are its columns when it is transposed.
    transposed = weight.stride(0) == 1
    stored = weight.T if transposed else weight
    rows = max(1, block // stored.shape[1])
    buffer = None if weight.dtype == x.dtype else x.new_empty(rows, stored.shape[1])
    output = (torch.zeros if transposed else torch.empty)(
        len(x), len(weight), dtype=torch.float32 if transposed else x.dtype, device=x.device
    )
    for start in range(0, len(stored), rows):
        span = slice(start, start + rows)
        part = stored[span]
        part = part if buffer is None else buffer[: len(part)].copy_(part)
        if transposed:
            output += matmul(x[:, span], part.T, None)
        else:
            output[:, span] = matmul(x, part, None)
    return (output if bias is None else output.add_(bias)).to(x.dtype)
