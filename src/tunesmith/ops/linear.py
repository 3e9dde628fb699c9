"""Linear layers with optional LoRA branches, as one autograd node on a chosen matmul.

Layers that read the same input, as q, k and v do, can share a node. Their LoRA branches then share
the matmuls with `a`, and the input's gradient is accumulated in one buffer.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce
from itertools import chain
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tunesmith.ops.matmul import FusedMatmul, Matmul, Term, prepared, sum_of
from tunesmith.ops.quantized import Int8, Nf4
from tunesmith.ops.rowwise import GateKernel, run_node

# The node's arguments are five of its own, and then the fields of each `Projection` in turn.
_OWN_ARGUMENTS, _FIELDS = 5, 4
_WEIGHTS = slice(_OWN_ARGUMENTS, None, _FIELDS)
_BIASES = slice(_OWN_ARGUMENTS + 1, None, _FIELDS)

Weight = Tensor | Callable[[], Tensor] | Nf4 | Int8
"""A weight [outputs, inputs], a function that rebuilds it for each pass, or a quantised form."""


class Projection(NamedTuple):
    """One linear layer, which has a LoRA branch if it has `a` and `b`."""

    weight: Weight
    bias: Tensor | None = None
    a: Tensor | None = None  # [rank, inputs]
    b: Tensor | None = None  # [outputs, rank]


class CastLora(NamedTuple):
    """The LoRA matrices of a node's layers in the compute dtype, outside autograd."""

    a: Tensor  # [sum of ranks, inputs]
    b: list[Tensor]  # each [outputs, rank]

    @classmethod
    def of(cls, layers: Sequence[Projection], dtype: torch.dtype) -> "CastLora | None":
        """Join and cast the layers' matrices, if any layer has a branch."""
        a = [layer.a.detach().to(dtype) for layer in layers if layer.a is not None]
        b = [layer.b.detach().to(dtype) for layer in layers if layer.b is not None]
        return cls(_joined(a, 0), b) if a else None

    @property
    def ranks(self) -> list[int]:
        return [b.shape[1] for b in self.b]


@dataclass(frozen=True, slots=True)
class Lora:
    """How a node's branches work. Each adds `scale * (x * keep) @ a.T @ b.T` to its layer."""

    scale: float = 0.0
    keep: Tensor | None = None  # [tokens, inputs] the dropout mask, true where an input is kept
    cast: CastLora | None = None  # if the caller has it ready


class Gate(NamedTuple):
    """What makes a node's input `activation(values) * x`. That product is never saved."""

    values: Tensor
    activation: str
    kernel: GateKernel


def linear(
    x: Tensor, layers: Sequence[Projection], matmul: Matmul, lora: Lora, gate: Gate | None = None
) -> list[Tensor]:
    """Each layer's `x @ weight.T + bias` plus its branch, from [..., inputs] to [..., outputs].

    The result is in autocast's dtype if autocast is on, and otherwise in that of `x`.
    """
    if torch.is_autocast_enabled(x.device.type):
        x = x.to(torch.get_autocast_dtype(x.device.type))
    fields: list[Weight | None] = []
    is_fused = isinstance(matmul, FusedMatmul)  # then it rounds a weight itself
    for weight, bias, a, b in layers:
        if isinstance(weight, Tensor) and weight.requires_grad and not is_fused:
            weight = weight.to(x.dtype)
        fields += [weight, None if bias is None else bias.to(x.dtype), a, b]
    rows = x.reshape(-1, x.shape[-1])
    values = None if gate is None else gate.values.reshape(rows.shape)
    gating = (None, None) if gate is None else (gate.activation, gate.kernel)
    outputs = run_node(_Linear, rows, values, gating, matmul, lora, *fields)
    return [output.view(*x.shape[:-1], output.shape[-1]) for output in outputs]


class _Linear(torch.autograd.Function):
    """The base matmuls and LoRA, accumulated into one buffer a layer. Only inputs are saved."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        gate: Tensor | None,
        gating: tuple[str, GateKernel],
        matmul: Matmul,
        lora: Lora,
        *fields: Any,
    ) -> tuple[Tensor, ...]:
        layers = [Projection(*fields[n : n + _FIELDS]) for n in range(0, len(fields), _FIELDS)]
        activation, kernel = gating
        inputs = x if gate is None else kernel.forward(gate, x, activation)
        left = inputs if isinstance(layers[0].weight, Int8) else prepared(matmul, inputs)
        branches: list[list[Term]] = [[] for _ in layers]
        ctx.adapted = [index for index, layer in enumerate(layers) if layer.a is not None]
        cast, down = lora.cast or CastLora.of(layers, x.dtype), None
        if cast:
            kept = left if lora.keep is None else inputs * lora.keep
            down = matmul(kept, cast.a, None)  # [tokens, sum of ranks]
            for index, part, b in zip(
                ctx.adapted, down.split_with_sizes(cast.ranks, 1), cast.b, strict=True
            ):
                branches[index].append(Term(part, b, lora.scale))
        outputs = [_forward(left, *pair, matmul) for pair in zip(layers, branches, strict=True)]

        needs_x = cast or gate is not None or any(ctx.needs_input_grad[_WEIGHTS])
        dense = [layer.weight if isinstance(layer.weight, Tensor) else None for layer in layers]
        ctx.save_for_backward(x if needs_x else None, gate, down, lora.keep, *dense)
        ctx.others = [None if isinstance(one.weight, Tensor) else one.weight for one in layers]
        ctx.gating, ctx.matmul, ctx.scale, ctx.cast = gating, matmul, lora.scale, cast
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *given: Tensor) -> tuple[Tensor | None, ...]:
        x, gate, down, keep, *dense = ctx.saved_tensors
        matmul, cast, wanted = ctx.matmul, ctx.cast, ctx.needs_input_grad
        activation, kernel = ctx.gating
        grads = [grad.contiguous() for grad in given]
        weights = [other or weight for other, weight in zip(ctx.others, dense, strict=True)]
        lefts = grads if isinstance(weights[0], Int8) else [prepared(matmul, g) for g in grads]
        if cast:
            pairs = zip(ctx.adapted, cast.b, strict=True)
            grad_down = _joined([matmul(lefts[index], b.T, None) for index, b in pairs], 1)

        grad_x = grad_gate = None
        if wanted[0] or wanted[1]:
            branch = [Term(grad_down, cast.a.T, ctx.scale)] if cast and keep is None else []
            grad_x = _backward(lefts, weights, branch, matmul)
            if cast and keep is not None:
                grad_x.addcmul_(grad_down @ cast.a, keep, value=ctx.scale)
        del lefts
        if gate is not None and grad_x is not None:
            x, grad_gate, grad_x = kernel.backward(grad_x, gate, x, activation)
        elif gate is not None:
            x = kernel.forward(gate, x, activation)

        of_fields: list[Tensor | None] = []
        for grad, trains, has_bias in zip(grads, wanted[_WEIGHTS], wanted[_BIASES], strict=True):
            grad_weight = _weight_gradient(matmul, grad, x) if trains else None
            of_fields += [grad_weight, grad.sum(0) if has_bias else None, None, None]
        if cast:
            parts = zip(ctx.adapted, down.split_with_sizes(cast.ranks, 1), strict=True)
            factors = [(grad_down, x if keep is None else x * keep)]
            factors += [(part, grads[index]) for index, part in parts]
            of_a, *of_b = _lora_gradients(matmul, factors, ctx.scale)
            for index, a, b in zip(
                ctx.adapted, of_a.split_with_sizes(cast.ranks), of_b, strict=True
            ):
                of_fields[_FIELDS * index + 2 : _FIELDS * (index + 1)] = a, b.T
        return grad_x, grad_gate, None, None, None, *of_fields


def _forward(x: Any, layer: Projection, branch: list[Term], matmul: Matmul) -> Tensor:
    """One layer's output. `x` has been `prepared`, unless the weight is in int8."""
    weight = layer.weight
    if isinstance(weight, Int8):
        output = weight.forward(x, matmul)
    elif isinstance(weight, Nf4) and isinstance(x, Tensor) and weight.fuses_with(x):
        output = weight.forward(x)
    else:
        return sum_of(matmul, [Term(x, _dense(weight)), *branch], layer.bias)
    return sum_of(matmul, branch, total=output if layer.bias is None else output.add_(layer.bias))


def _backward(grads: list[Any], weights: list[Any], branch: list[Term], matmul: Matmul) -> Tensor:
    """The gradient of the input that the layers share."""
    pairs = zip(grads, weights, strict=True)
    if not isinstance(weights[0], Int8):
        return sum_of(matmul, chain((Term(g, _dense(w).T) for g, w in pairs), branch))
    products = (weight.backward(grad, matmul) for grad, weight in pairs)
    return sum_of(matmul, branch, total=reduce(Tensor.add_, products))


def _dense(weight: Tensor | Callable[[], Tensor] | Nf4) -> Tensor:
    if isinstance(weight, Nf4):
        return weight.dense()
    return weight if isinstance(weight, Tensor) else weight()


def _weight_gradient(matmul: Matmul, grad: Tensor, x: Tensor) -> Tensor:
    if isinstance(matmul, FusedMatmul):
        return matmul.weight_gradient(grad, x, 1.0)
    return matmul(grad.T, x.T, None)


def _lora_gradients(
    matmul: Matmul, factors: list[tuple[Tensor, Tensor]], scale: float
) -> list[Tensor]:
    """Each `scale * thin.T @ wide` in fp32. On a GPU, to cast them all takes two launches."""
    if isinstance(matmul, FusedMatmul):
        return [matmul.weight_gradient(thin, wide, scale) for thin, wide in factors]
    tensors = [matmul(thin.T, wide.T, None) for thin, wide in factors]
    if tensors[0].dtype == torch.float32:
        torch._foreach_mul_(tensors, scale)
        return tensors
    flat = torch.cat([tensor.flatten() for tensor in tensors])
    wide = torch.mul(flat, scale, out=torch.empty_like(flat, dtype=torch.float32))
    parts = wide.split([tensor.numel() for tensor in tensors])
    return [part.view(tensor.shape) for part, tensor in zip(parts, tensors, strict=True)]


def _joined(tensors: list[Tensor], dim: int) -> Tensor:
    return tensors[0] if len(tensors) == 1 else torch.cat(tensors, dim)
