"""RMSNorm as one autograd node: half the passes over memory that the usual five nodes make."""

from typing import Any

import torch
from torch import Tensor


def rms_norm(x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    """RMSNorm over the last dimension of `x` [..., hidden], with `weight` [hidden], all in fp32."""
    output: Tensor = _RmsNorm.apply(x, weight, epsilon)
    return output


class _RmsNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        norms: Tensor = torch.linalg.vector_norm(x, dim=-1, keepdim=True)
        scale = norms.square_().div_(x.shape[-1]).add_(epsilon).rsqrt_()
        normed = x * scale
        ctx.save_for_backward(normed, scale, weight)
        return normed * weight

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor | None, None]:
        normed, scale, weight = ctx.saved_tensors
        buffer = grad * normed
        grad_weight = buffer.flatten(0, -2).sum(0) if ctx.needs_input_grad[1] else None
        along = (buffer @ weight).unsqueeze(-1)  # the part of the gradient that only rescales
        torch.mul(grad, weight, out=buffer)
        return buffer.addcmul_(normed, along, value=-1 / len(weight)).mul_(scale), grad_weight, None
