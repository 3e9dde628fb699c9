"""The operations that treat each token's row alone: RMSNorm, RoPE, gating and dropout.

Each has a reference form here, and a type for the kernels that may take its place.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from tunesmith.ops.device import traits_of


class _Unrecorded:
    """The context of a forward pass that no backward pass will follow."""

    needs_input_grad = ()

    def save_for_backward(self, *tensors: object) -> None: ...

    def set_materialize_grads(self, value: bool) -> None: ...


def run_node(node: type[torch.autograd.Function], *arguments: Any) -> Any:
    """Run an autograd node. With no gradient, skip `apply`: a tenth of a small model's decoding."""
    if torch.is_grad_enabled():
        return node.apply(*arguments)
    return node.forward(_Unrecorded(), *arguments)


class NormSpec(NamedTuple):
    """The formula `x * rsqrt(mean(x**2) + epsilon) * (offset + weight)`. Gemma's offset is 1."""

    epsilon: float
    offset: float = 0.0


def _norm_forward(
    x: Tensor, residual: Tensor | None, weight: Tensor, spec: NormSpec
) -> tuple[Tensor, Tensor, Tensor]:
    """The normed rows, the sum that was normed, and each row's reciprocal RMS [rows, 1]."""
    total = x if residual is None else residual + x
    norms: Tensor = torch.linalg.vector_norm(total, dim=-1, keepdim=True, dtype=torch.float32)
    scale = norms.square_().div_(x.shape[-1]).add_(spec.epsilon).rsqrt_()
    return (total * scale).mul_(_gain(weight, spec)).to(total.dtype), total, scale


def _norm_backward(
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

    forward: Callable[..., tuple[Tensor, Tensor, Tensor]] = _norm_forward
    backward: Callable[..., tuple[Tensor, Tensor | None]] = _norm_backward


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


ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": F.silu,
    "gelu_tanh": partial(F.gelu, approximate="tanh"),
}
_DERIVATIVES: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "silu": torch.ops.aten.silu_backward,
    "gelu_tanh": partial(torch.ops.aten.gelu_backward, approximate="tanh"),
}


def _gate_forward(gate: Tensor, up: Tensor, activation: str) -> Tensor:
    """`activation(gate) * up`: SwiGLU or GeGLU."""
    return ACTIVATIONS[activation](gate).mul_(up)


def _gate_backward(
    grad: Tensor, gate: Tensor, up: Tensor, activation: str
) -> tuple[Tensor, Tensor, Tensor]:
    """The product again, and the gradients of `gate` and `up`. `grad` is overwritten."""
    grad_gate = _DERIVATIVES[activation](grad * up, gate)
    activated = ACTIVATIONS[activation](gate)
    grad_up = grad.mul_(activated)
    return activated.mul_(up), grad_gate, grad_up


class GateKernel(NamedTuple):
    """An implementation of an MLP's gated activation. The default is the reference."""

    forward: Callable[..., Tensor] = _gate_forward
    backward: Callable[[Tensor, Tensor, Tensor, str], tuple[Tensor, Tensor, Tensor]] = (
        _gate_backward
    )


MaskKernel = Callable[[int, Tensor, int, float], Tensor]
"""An implementation of `keep_mask`."""

HASH_MULTIPLIER = 0x45D9F3B


def keep_mask(key: int, positions: Tensor, width: int, rate: float) -> Tensor:
    """A dropout mask [tokens, width], true where a value is kept, for `positions` [tokens].

    The mask is a pure function of the 64-bit `key`, the token's position and the column, so neither
    packing nor the device changes it. The hash is on unsigned 32-bit words, held as int32.
    """
    row_key, column_key, threshold = hash_words(key, rate)
    rows = _mix(positions.int() ^ row_key)
    columns = _mix(torch.arange(width, dtype=torch.int32, device=positions.device) ^ column_key)
    mask = positions.new_empty(len(rows), width, dtype=torch.bool)
    size = max(1, traits_of(positions.device).hashed_values // width)
    for block, part in zip(rows.split(size), mask.split(size), strict=True):
        torch.ge(_mix(block[:, None] ^ columns).bitwise_xor_(-(2**31)), threshold, out=part)
    return mask


def hash_words(key: int, rate: float) -> tuple[int, int, int]:
    """As int32: the rows' key, the columns' key, and the least hash that is kept, less 2**31."""
    row_key, column_key = ((word + 2**31) % 2**32 - 2**31 for word in (key, key >> 32))
    return row_key, column_key, min(round(rate * 2**32), 2**32 - 1) - 2**31


def _mix(x: Tensor) -> Tensor:
    for _ in range(2):
        x.bitwise_xor_((x >> 16).bitwise_and_(0xFFFF)).mul_(HASH_MULTIPLIER)
    return x
