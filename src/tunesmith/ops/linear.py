"""A linear layer with an optional LoRA branch, as one autograd node on a chosen back end."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from tunesmith.hardware.matmul import Matmul
from tunesmith.ops.int8 import Int8
from tunesmith.ops.widening import multiply

Weight = Tensor | Callable[[], Tensor] | Int8
"""A weight [outputs, inputs], a function that rebuilds it for each pass, or its int8 form."""


@dataclass(frozen=True, slots=True)
class Lora:
    """A LoRA branch, which adds `scale * (x * keep) @ a.T @ b.T` to a linear layer's output."""

    a: Tensor  # [rank, inputs]
    b: Tensor  # [outputs, rank]
    scale: float
    keep: Tensor | None = None  # [tokens, inputs] the dropout mask, true where an input is kept


def linear(
    x: Tensor, weight: Weight, bias: Tensor | None, matmul: Matmul, lora: Lora | None = None
) -> Tensor:
    """`x @ weight.T + bias` plus the LoRA branch, from [..., inputs] to [..., outputs].

    It is computed in autocast's dtype if autocast is on, and otherwise in that of `x`.
    """
    if torch.is_autocast_enabled(x.device.type):
        x = x.to(torch.get_autocast_dtype(x.device.type))
    if isinstance(weight, Tensor) and weight.requires_grad:
        weight = weight.to(x.dtype)
    bias = None if bias is None else bias.to(x.dtype)
    branch = (lora.a, lora.b, lora.scale, lora.keep) if lora else (None, None, 0.0, None)
    output: Tensor = _Linear.apply(x.reshape(-1, x.shape[-1]), weight, bias, *branch, matmul)
    return output.view(*x.shape[:-1], output.shape[-1])


def _forward(x: Tensor, weight: Weight, bias: Tensor | None, matmul: Matmul) -> Tensor:
    if isinstance(weight, Int8):
        output = weight.forward(x, matmul)
        return output if bias is None else output.add_(bias)
    return multiply(matmul, x, weight if isinstance(weight, Tensor) else weight(), bias)


def _backward(grad: Tensor, weight: Weight, matmul: Matmul) -> Tensor:
    if isinstance(weight, Int8):
        return weight.backward(grad, matmul)
    return multiply(matmul, grad, (weight if isinstance(weight, Tensor) else weight()).T)


class _Linear(torch.autograd.Function):
    """The base matmul and LoRA, accumulated into one buffer. It saves no output, only inputs."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Weight,
        bias: Tensor | None,
        a: Tensor | None,
        b: Tensor | None,
        scale: float,
        keep: Tensor | None,
        matmul: Matmul,
    ) -> Tensor:
        dense, ctx.other_weight = (weight, None) if isinstance(weight, Tensor) else (None, weight)
        output, down = _forward(x, weight, bias, matmul), None
        if a is not None and b is not None:
            a, b = a.to(x.dtype), b.to(x.dtype)
            x_kept = x if keep is None else x * keep
            down = matmul(x_kept, a, None).mul_(scale)  # [tokens, rank]
            output.addmm_(down, b.T)
        needs_x = a is not None or ctx.needs_input_grad[1]
        ctx.save_for_backward(x if needs_x else None, dense, a, b, down, keep)
        ctx.scale, ctx.matmul = scale, matmul
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, a, b, down, keep = ctx.saved_tensors
        matmul, grad = ctx.matmul, grad.contiguous()
        wants_x, wants_weight, wants_bias = ctx.needs_input_grad[:3]
        grad_x = _backward(grad, ctx.other_weight or weight, matmul) if wants_x else None
        grad_weight = matmul(grad.T, x.T, None) if wants_weight else None
        grad_bias = grad.sum(0) if wants_bias else None
        grad_a = grad_b = None
        if a is not None:
            grad_down = matmul(grad, b.T, None).mul_(ctx.scale)
            grad_a = matmul(grad_down.T, (x if keep is None else x * keep).T, None)
            grad_b = matmul(down.T, grad.T, None).T
            if grad_x is not None and keep is None:
                grad_x.addmm_(grad_down, a)
            elif grad_x is not None:
                grad_x.addcmul_(grad_down @ a, keep)
        return grad_x, grad_weight, grad_bias, grad_a, grad_b, None, None, None
