"""One linear layer for each expert, with its LoRA branch, on rows that are sorted by expert."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tunesmith.ops.linear import Lora, Projection, linear
from tunesmith.ops.matmul import Matmul
from tunesmith.ops.rowwise import run_node

ALIGNED_VALUES = 8  # torch's grouped matmul takes only rows of a multiple of 16 bytes


@dataclass
class Groups:
    """Which expert each row goes to. An expert's rows are together, and are called its group."""

    experts: Tensor  # [rows], in ascending order
    count: int  # of all experts, whether or not they have a row

    @cached_property
    def ends(self) -> Tensor:
        """[count] int32: the row after each group's last. The host does not wait for it."""
        every = torch.arange(self.count, device=self.experts.device)
        return torch.searchsorted(self.experts, every, right=True, out_int32=True)

    @cached_property
    def is_empty(self) -> Tensor:
        """[count] bool: whether an expert has no rows."""
        return self.experts.new_ones(self.count, dtype=torch.bool).index_fill_(
            0, self.experts, False
        )

    @cached_property
    def sizes(self) -> list[int]:
        """The number of rows in each group. The host waits for a GPU."""
        return torch.bincount(self.experts.cpu(), minlength=self.count).tolist()


class Projections(NamedTuple):
    """A `Projection` for each expert. Its branch adds `scale * x @ a.T @ b.T`.

    A quantised `weight` is a function that dequantises the experts which an index picks.
    """

    weight: Tensor | Callable[[Any], Tensor]  # [experts, outputs, inputs]
    bias: Tensor | None = None  # [experts, outputs]
    a: Tensor | None = None  # [experts, rank, inputs]
    b: Tensor | None = None  # [experts, outputs, rank]
    scale: float = 0.0


ExpertsKernel = Callable[[Tensor, Projections, Groups, Matmul], Tensor]
"""An implementation of `one_by_one`."""


def one_by_one(x: Tensor, layers: Projections, groups: Groups, matmul: Matmul) -> Tensor:
    """Each row through its expert's layer, from [rows, inputs] to [rows, outputs]."""
    weight, *others, scale = layers
    # Unbind once, since indexing for each expert would make a whole stack's gradient each time.
    if isinstance(weight, Tensor):
        weights: Any = weight.unbind()
    else:
        weights = [partial(weight, expert) for expert in range(groups.count)]
    fields = [[None] * groups.count if each is None else each.unbind() for each in others]
    outputs = [
        linear(rows, [Projection(*layer)], matmul, Lora(scale))[0]
        for rows, *layer in zip(x.split(groups.sizes), weights, *fields, strict=True)
        if len(rows)
    ]
    return torch.cat(outputs)


Branch = tuple[Tensor, Tensor]
"""A second product to add: [rows, rank] by [experts, outputs, rank]."""


@dataclass(frozen=True, slots=True)
class Grouped:
    """An `ExpertsKernel` made of two grouped matmuls, in which the host never waits.

    `product(x, weight, groups, branch, bias)` is `x @ weight.T` for each group, plus the other two.
    `gradient(grad, x, groups)` is `grad.T @ x` for each group, as [experts, outputs, inputs].
    """

    product: Callable[[Tensor, Tensor, Groups, Branch | None, Tensor | None], Tensor]
    gradient: Callable[[Tensor, Tensor, Groups], Tensor]
    most_rows: float = math.inf  # past which `one_by_one` is faster

    def __call__(self, x: Tensor, layers: Projections, groups: Groups, matmul: Matmul) -> Tensor:
        if len(x) > self.most_rows:
            return one_by_one(x, layers, groups, matmul)
        if torch.is_autocast_enabled(x.device.type):
            x = x.to(torch.get_autocast_dtype(x.device.type))
        weight, bias, a, b, scale = layers
        if not isinstance(weight, Tensor):
            wanted: Any = slice(None)
            if len(x) < groups.count:  # as in decoding: dequantise only each row's own expert
                wanted, groups = (
                    groups.experts,
                    Groups(torch.arange(len(x), device=x.device), len(x)),
                )
                bias, a, b = (None if each is None else each[wanted] for each in (bias, a, b))
            weight = partial(weight, wanted)
        output: Tensor = run_node(_GroupedLinear, x, weight, bias, a, b, scale, groups, self)
        return output


class _GroupedLinear(torch.autograd.Function):
    """A quantised or wider weight is converted again in the backward pass, and so is not saved."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor | Callable[[], Tensor],
        bias: Tensor | None,
        a: Tensor | None,
        b: Tensor,
        scale: float,
        groups: Groups,
        kernel: Grouped,
    ) -> Tensor:
        down = None
        if a is not None:
            ctx.rank, ctx.scale = a.shape[1], scale
            a, b = _aligned(a, 1, x.dtype, 1.0), _aligned(b, 2, x.dtype, scale)
            down = kernel.product(x, a, groups, None, None)
        is_dense = isinstance(weight, Tensor)
        needs_x = a is not None or (isinstance(weight, Tensor) and weight.requires_grad)
        ctx.save_for_backward(x if needs_x else None, weight if is_dense else None, a, b, down)
        ctx.dequantize, ctx.groups, ctx.kernel = None if is_dense else weight, groups, kernel
        branch = None if down is None else (down, b)
        return kernel.product(x, _dense(weight, x.dtype), groups, branch, bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, a, b, down = ctx.saved_tensors
        product, gradient, groups = ctx.kernel.product, ctx.kernel.gradient, ctx.groups
        wants_x, wants_weight, wants_bias = ctx.needs_input_grad[:3]
        grad = grad.contiguous()
        grad_x = grad_weight = grad_bias = grad_a = grad_b = branch = None
        if a is not None:
            grad_down = product(grad, b.mT, groups, None, None)
            grad_a = gradient(grad_down, x, groups)[:, : ctx.rank]
            grad_b = gradient(grad, down, groups)[..., : ctx.rank].float().mul_(ctx.scale)
            branch = grad_down, a.mT
        if wants_x:
            dense = _dense(ctx.dequantize or weight, grad.dtype)
            grad_x = product(grad, dense.mT, groups, branch, None)
            del dense
        if wants_weight:
            grad_weight = gradient(grad, x, groups)
        if wants_bias:
            grad_bias = gradient(grad, grad.new_ones(len(grad), ALIGNED_VALUES), groups)[..., 0]
        return grad_x, grad_weight, grad_bias, grad_a, grad_b, None, None, None


def _aligned(factor: Tensor, dim: int, dtype: torch.dtype, scale: float) -> Tensor:
    """A LoRA factor in `dtype` and scaled, with zeros added to its rank, which is along `dim`."""
    shape, rank = list(factor.shape), factor.shape[dim]
    shape[dim] += -rank % ALIGNED_VALUES
    padded = factor.new_zeros(shape, dtype=dtype)
    torch.mul(factor, scale, out=padded.narrow(dim, 0, rank))
    return padded


def _dense(weight: Tensor | Callable[[], Tensor], dtype: torch.dtype) -> Tensor:
    return (weight if isinstance(weight, Tensor) else weight()).to(dtype)


class Routes(NamedTuple):
    """The router's choices as rows: one for each token and each of its `k` experts."""

    groups: Groups
    choices: Tensor  # [rows] each row's place among the router's flattened choices
    tokens: Tensor  # [rows] each row's token
    rows: Tensor  # [tokens, k] each choice's row

    @classmethod
    def of(cls, chosen: Tensor, count: int) -> "Routes":
        """`chosen` is [tokens, k], and each is one of `count` experts."""
        experts, choices = chosen.flatten().sort(stable=True)
        tokens, rows = choices // chosen.shape[1], choices.argsort().view(chosen.shape)
        return cls(Groups(experts, count), choices, tokens, rows)

    def spread(self, x: Tensor) -> Tensor:
        """A copy of its token for each row, from [tokens, width] to [rows, width]."""
        spread: Tensor = run_node(_Route, x, self, True)
        return spread

    def collect(self, x: Tensor) -> Tensor:
        """The sum of each token's rows, from [rows, width] to [tokens, width]."""
        collected: Tensor = run_node(_Route, x, self, False)
        return collected


class _Route(torch.autograd.Function):
    """Spreading and collecting are each other's gradient.

    Autograd's own gradient would add the rows up atomically: in 16 bits, and in no fixed order.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, routes: Routes, spreads: bool) -> Tensor:
        ctx.routes, ctx.spreads = routes, spreads
        if spreads:
            return x.index_select(0, routes.tokens)
        with torch.autocast(x.device.type, enabled=False):  # which would give the sums in fp32
            return x.index_select(0, routes.rows.flatten()).view(*routes.rows.shape, -1).sum(1)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return run_node(_Route, grad, ctx.routes, not ctx.spreads), None, None
