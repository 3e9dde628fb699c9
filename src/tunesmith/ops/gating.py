"""The gated activation of an MLP, `activation(gate) * up`: SwiGLU and GeGLU."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": F.silu,
    "gelu_tanh": partial(F.gelu, approximate="tanh"),
}
_DERIVATIVES: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "silu": torch.ops.aten.silu_backward,
    "gelu_tanh": partial(torch.ops.aten.gelu_backward, approximate="tanh"),
}


def _forward(gate: Tensor, up: Tensor, activation: str) -> Tensor:
    """The product."""
    return ACTIVATIONS[activation](gate).mul_(up)


def _backward(
    grad: Tensor, gate: Tensor, up: Tensor, activation: str
) -> tuple[Tensor, Tensor, Tensor]:
    """The product again, and the gradients of `gate` and `up`. `grad` is overwritten."""
    grad_gate = _DERIVATIVES[activation](grad * up, gate)
    activated = ACTIVATIONS[activation](gate)
    grad_up = grad.mul_(activated)
    return activated.mul_(up), grad_gate, grad_up


class GateKernel(NamedTuple):
    """An implementation of the gated activation. The default is the reference, in torch."""

    forward: Callable[[Tensor, Tensor, str], Tensor] = _forward
    backward: Callable[[Tensor, Tensor, Tensor, str], tuple[Tensor, Tensor, Tensor]] = _backward
