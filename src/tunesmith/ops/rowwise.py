"""RMSNorm as one autograd node, together with the residual addition before it."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tunesmith.ops.nodes import run_node


class NormSpec(NamedTuple):
    """The formula `x * rsqrt(mean(x**2) + epsilon) * (offset + weight)`. Gemma's offset is 1."""

    epsilon: float
    offset: float = 0.0


def _forward(
    x: Tensor, residual: Tensor | None, weight: Tensor, spec: NormSpec
) -> tuple[Tensor, Tensor, Tensor]:
    """The normed rows, the sum that was normed, and each row's reciprocal RMS [rows, 1]."""
    total = x if residual is None else residual + x
    norms: Tensor = torch.linalg.vector_norm(total, dim=-1, keepdim=True, dtype=torch.float32)
    scale = norms.square_().div_(x.shape[-1]).add_(spec.epsilon).rsqrt_()
    return (total * scale).mul_(_gain(weight, spec)).to(total.dtype), total, scale


def _backward(
    grad: Tensor,
    grad_total: Tensor | None,
    total: Tensor,
    scale: Tensor,
    weight: Tensor,
    spec: NormSpec,
    wants_weight: bool,
) -> tuple[Tensor, Tensor | None]:
    """The gradients of the sum, with `grad_total` added, and of the weight."""
    gain, grad = _gain(weight, spec), grad.float()
    buffer = grad * total
    grad_weight = scale[:, 0] @ buffer if wants_weight else None
    along = (buffer @ gain)[:, None] * scale.square()  # the part of the gradient that only rescales
    torch.mul(grad, gain, out=buffer).addcmul_(total, along, value=-1 / len(gain)).mul_(scale)
    return (buffer if grad_total is None else buffer.add_(grad_total)).to(total.dtype), grad_weight


def _gain(weight: Tensor, spec: NormSpec) -> Tensor:
    return weight.float() + spec.offset if spec.offset else weight.float()


class NormKernel(NamedTuple):
    """An implementation of RMSNorm on [rows, width]. The default is the reference, in torch."""

    forward: Callable[..., tuple[Tensor, Tensor, Tensor]] = _forward
    backward: Callable[..., tuple[Tensor, Tensor | None]] = _backward


def rms_norm(
    kernel: NormKernel, x: Tensor, residual: Tensor | None, weight: Tensor, spec: NormSpec
) -> tuple[Tensor, Tensor]:
    """RMSNorm over the last dimension of `x + residual`, and that sum. It is computed in fp32.

    Go on with the returned sum even if there is no residual: the gradient that reaches it is then
    added in the norm's own backward pass, and needs no pass of its own.
    """
    rows = (None if tensor is None else tensor.reshape(-1, len(weight)) for tensor in (x, residual))
    normed, total = run_node(_RmsNorm, *rows, weight, spec, kernel)
    return normed.view(x.shape), total.view(x.shape)


class _RmsNorm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        residual: Tensor | None,
        weight: Tensor,
        spec: NormSpec,
        kernel: NormKernel,
    ) -> tuple[Tensor, Tensor]:
        normed, total, scale = kernel.forward(x, residual, weight, spec)
        ctx.save_for_backward(total, scale, weight)
        ctx.set_materialize_grads(False)
        ctx.spec, ctx.kernel = spec, kernel
        return normed, total

    @staticmethod
    def backward(ctx: Any, grad: Tensor, grad_total: Tensor | None) -> tuple[Tensor | None, ...]:
        _, wants_residual, wants_weight, *_ = ctx.needs_input_grad
        grad_x, grad_weight = ctx.kernel.backward(
            grad, grad_total, *ctx.saved_tensors, ctx.spec, wants_weight
        )
        return grad_x, grad_x if wants_residual else None, grad_weight, None, None
