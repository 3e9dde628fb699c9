"""The layers that are swapped into a model: linear layers, experts, and trained token rows.

transformers holds a layer's experts as 3-D parameters, here called stacks. `Experts` runs them,
with any adapter and quantised or not. The stacks stay in their own module.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from tunesmith import storage
from tunesmith.backends.cpu.matmul import NativeMatmul
from tunesmith.backends.devices import Compute
from tunesmith.models.structure import (
    decoder_of,
    expert_stacks,
    linear_layers,
    shape_of,
    stack_names,
)
from tunesmith.ops.experts import Projections, Routes
from tunesmith.ops.kernels import REFERENCE
from tunesmith.ops.linear import Gate, Lora, Projection, Weight, linear
from tunesmith.ops.matmul import Matmul
from tunesmith.ops.quantized import EncodedMatrix, Int8, Nf4, Quantized
from tunesmith.ops.rowwise import MaskKernel, keep_mask


@dataclass(slots=True)
class Dropout:
    """One model's LoRA dropout. It is on while `positions` is set, from forward to backward."""

    rate: float = 0.0
    seed: int = 0
    step: int = 0
    positions: Tensor | None = None
    kernel: MaskKernel = keep_mask

    @property
    def is_on(self) -> bool:
        return bool(self.rate) and self.positions is not None

    def key(self, module: str) -> int:
        """The seed of a module's masks in this step."""
        return int(storage.digest(self.seed, self.step, module), 16)

    def keep(self, module: str, x: Tensor) -> Tensor:
        """The mask [tokens, width] of the inputs that dropout spares."""
        positions, width = self.positions, x.shape[-1]
        if positions is None or len(positions) != x.numel() // width:  # as for an expert
            positions = torch.arange(x.numel() // width, device=x.device)
        return self.kernel(self.key(module), positions, width, self.rate)


class TrainedRows(nn.Module):
    """The rows of the embeddings or the head that train, in fp32. If `ids` is None, all do."""

    def __init__(self, rows: Tensor, ids: Sequence[int] | None) -> None:
        super().__init__()
        self.rows, self.is_bypassed = nn.Parameter(rows.float().contiguous()), False
        self.ids = None if ids is None else torch.tensor(ids, device=rows.device)

    def within(self, table: Tensor) -> Tensor:
        """The table with these rows in it."""
        if self.is_bypassed or self.ids is None:
            return table if self.is_bypassed else self.rows
        return table.to(torch.float32, copy=True).index_copy_(0, self.ids, self.rows)

    def looked_up(self, ids: Tensor, base: Tensor) -> Tensor:
        """The embeddings of `ids`: a trained row where there is one, or else the row of `base`."""
        if self.is_bypassed or self.ids is None:
            return base if self.is_bypassed else self.rows.index_select(0, ids).to(base.dtype)
        is_ours, place = (ids[:, None] == self.ids).max(1)
        return torch.where(is_ours[:, None], self.rows.index_select(0, place).to(base.dtype), base)


class Linear(nn.Module):
    """A stock linear layer's own parameters, on a chosen matmul, with room for a LoRA branch."""

    lora_a: nn.Parameter | None
    lora_b: nn.Parameter | None
    magnitude: nn.Parameter | None  # DoRA's

    def __init__(self, name: str, stock: nn.Module, matmul: Matmul) -> None:
        super().__init__()
        self.weight: nn.Parameter = stock.get_parameter("weight")
        self.bias: nn.Parameter | None = getattr(stock, "bias", None)
        self.transposed = isinstance(stock, Conv1D)  # GPT-2 keeps [inputs, outputs]
        self.out_features, self.in_features = shape_of(stock)
        self.quantized: Quantized | Int8 | None = None  # if it is set, `weight` has only a shape
        self.lora_a = self.lora_b = self.magnitude = None
        self.known_norms: Tensor | None = None  # of `row_norms`, while replies are written
        self.trained: TrainedRows | None = None  # if it is a head
        self.is_bypassed = False  # whether its LoRA branch is switched off
        self.name, self.matmul, self.scale, self.dropout = name, matmul, 0.0, Dropout()
        self.kernels = REFERENCE

    @property
    def is_resident(self) -> bool:
        """Whether `matrix` works between passes, unlike with a streamed or a sharded weight."""
        is_whole = type(self.weight) is nn.Parameter
        return is_whole and bool(self.quantized or not self.weight.is_meta)

    def matrix(self) -> Tensor:
        """The base weight as [outputs, inputs], dequantised unless it is in int8."""
        weight = self.trained.within(self.weight) if self.trained else self.weight
        if isinstance(self.quantized, EncodedMatrix):
            weight = self.quantized.dense(self.kernels.dequantize)
        elif isinstance(self.quantized, Nf4):
            weight = self.quantized.dense()
        return weight.T if self.transposed else weight

    def adapt(
        self, a: Tensor, b: Tensor, scale: float, dropout: Dropout, magnitude: Tensor | None = None
    ) -> None:
        """Add a LoRA branch. It is kept in fp32, so that no update is too small to count."""
        self.lora_a, self.lora_b = (nn.Parameter(x.float().contiguous()) for x in (a, b))
        self.magnitude = None if magnitude is None else nn.Parameter(magnitude.float())
        self.scale, self.dropout = scale, dropout

    def projection(self) -> Projection:
        """The layer's current weights, for `ops.linear`."""
        branch = () if self.is_bypassed else (self.lora_a, self.lora_b)
        return Projection(self._factor(), self.bias, *branch)

    def forward(self, x: Tensor, gate: Gate | None = None) -> Tensor:
        projection, lora = self.projection(), Lora(self.scale)
        if projection.a is not None and self.dropout.is_on:
            lora = Lora(self.scale / (1 - self.dropout.rate), self.dropout.keep(self.name, x))
        if self.magnitude is None or self.is_bypassed:
            return linear(x, [projection], self.matmul, lora, gate)[0]
        (output,) = linear(x, [projection._replace(bias=None)], self.matmul, lora, gate)
        norms = self.row_norms() if self.known_norms is None else self.known_norms
        scaled = output * (self.magnitude / norms)
        return (scaled if self.bias is None else scaled + self.bias).to(output.dtype)

    @torch.no_grad()
    def row_norms(self) -> Tensor:
        """The norms of the rows of `weight + scale * b @ a`, which DoRA takes as constants."""
        assert self.lora_a is not None
        assert self.lora_b is not None
        with torch.autocast(self.lora_a.device.type, enabled=False):
            weight = self.matrix().to(torch.float32, copy=True)
            weight.addmm_(self.lora_b, self.lora_a, alpha=self.scale)
            return weight.square_().sum(1).sqrt_().clamp_min(1e-30)

    def _factor(self) -> Weight:
        if isinstance(self.quantized, Int8):
            return self.quantized
        if not self.quantized:
            return self.matrix()
        if hasattr(self.weight, "packed"):  # while replies are written, if there is room
            return self.weight
        if isinstance(self.quantized, Nf4) and not self.transposed:  # it has a fused matmul
            return self.quantized
        return self.matrix


@contextmanager
def adapter_disabled(model: nn.Module) -> Iterator[None]:
    """Within the block the model is its base: it has no adapter, and makes no gradients."""
    layers = [layer for layer in model.modules() if isinstance(layer, Linear | Stack | TrainedRows)]
    try:
        for layer in layers:
            layer.is_bypassed = True
        with torch.no_grad():
            yield
    finally:
        for layer in layers:
            layer.is_bypassed = False


def remove_adapter(model: nn.Module) -> None:
    """Make the model its base again, so that another adapter can be attached."""
    for layer in list(model.modules()):
        if isinstance(layer, Linear | Stack):
            layer.lora_a = layer.lora_b = None
        if isinstance(layer, Linear):
            layer.magnitude = layer.known_norms = None
        if isinstance(layer, Linear | nn.Embedding) and getattr(layer, "trained", None):
            layer.trained = None


@contextmanager
def packed_for_decoding(model: Any, matmul: Matmul, room: int) -> Iterator[None]:
    """Within the block, up to `room` bytes of resident weights stay packed for the CPU's matmul.

    Quantised ones are first dequantised, which would otherwise be done again for each token.
    """
    if not isinstance(matmul, NativeMatmul):
        yield
        return
    ours = [m for m in model.modules() if isinstance(m, Linear) and not m.transposed]
    weights = [layer.weight for layer in dict.fromkeys([*ours, model.get_output_embeddings()])]
    weights += [layer.trained.rows for layer in ours if layer.trained]
    whole: list[Tensor] = [w for w in weights if type(w) is nn.Parameter and not w.is_meta]
    quantized = [layer for layer in ours if isinstance(layer.quantized, Quantized)]
    values = chain(whole, map(Linear.matrix, quantized))
    with matmul.keeping_packed([*whole, *(layer.weight for layer in quantized)], room, values):
        yield


def swap_linear(model: nn.Module, name: str, matmul: Matmul) -> Linear:
    """Replace the named layer with a `Linear` that has its parameters, unless it is one."""
    layer = model.get_submodule(name)
    if not isinstance(layer, Linear):
        layer = Linear(name, layer, matmul)
        model.set_submodule(name, layer)
    return layer


def widenable_weights(model: Any) -> set[str]:
    """The matrices and embeddings that can stay in their stored dtype, and be upcast on use."""
    table, head = model.get_input_embeddings(), model.get_output_embeddings()
    modules = set(linear_layers(model).values())
    modules |= {table} if isinstance(table, nn.Embedding) else set()
    modules |= {head} if type(head) in (nn.Linear, Linear) else set()
    for child in decoder_of(model).children():  # Gemma's embeddings for each layer
        if getattr(child, "num_embeddings", 0) >= len(table.weight):
            modules.add(child)
    weights = {f"{name}.weight" for name, module in model.named_modules() if module in modules}
    return weights | expert_stacks(model).keys()


def give_rows(model: nn.Module, name: str, trained: TrainedRows, compute: Compute) -> None:
    """Have the named embeddings or head take `trained` rows in place of their own."""
    table = model.get_submodule(name)
    if isinstance(table, nn.Embedding):
        widen_rows(table, compute.dtype)
    else:
        table = swap_linear(model, name, compute.multiply)
    table.trained = trained


def widen_rows(embedding: nn.Embedding, dtype: torch.dtype) -> None:
    """Make an embedding upcast the rows that it looks up, before Gemma's would scale them."""
    stock, embedding.padding_idx = type(embedding).forward, None  # that only steers gradients

    def forward(ids: Tensor) -> Tensor:
        table, trained = embedding.weight, getattr(embedding, "trained", None)
        rows = table.index_select(0, ids.flatten()).to(dtype)
        rows = trained.looked_up(ids.flatten(), rows) if trained else rows
        embedding._parameters["weight"] = rows  # type: ignore[assignment]
        try:
            return stock(embedding, torch.arange(len(rows), device=ids.device).view_as(ids))
        finally:
            embedding.weight = table

    embedding.forward = forward  # type: ignore[assignment]


class Stack(nn.Module):
    """What is added to one stack: its quantised form, and a LoRA branch for each expert."""

    lora_a: nn.Parameter | None  # [experts, rank, inputs]
    lora_b: nn.Parameter | None  # [experts, outputs, rank]

    def __init__(self) -> None:
        super().__init__()
        self.quantized: EncodedMatrix | None = None  # if set, the stack has only a shape
        self.lora_a = self.lora_b = None
        self.scale, self.is_bypassed = 0.0, False

    def adapt(self, a: Tensor, b: Tensor, scale: float) -> None:
        self.lora_a, self.lora_b = (nn.Parameter(x.float().contiguous()) for x in (a, b))
        self.scale = scale


class Experts(nn.Module):
    """The forward pass of one module of experts. It is that module's child, `tunesmith`."""

    def __init__(self, module: Any, matmul: Matmul) -> None:
        super().__init__()
        self._names = stack_names(module)
        self._owner, self._matmul = [module], matmul  # in a list, or it would be a child
        self.stacks = nn.ModuleDict({name: Stack() for name in self._names})
        self.kernels = REFERENCE

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        """`hidden_states` are [tokens, width], and the router's choices [tokens, k]."""
        (module,), (first, second) = self._owner, map(self._projections, self._names)
        routes = Routes.of(top_k_index, len(getattr(module, self._names[0])))
        weights = top_k_weights.flatten().index_select(0, routes.choices)[:, None]

        def project(rows: Tensor, layers: Projections) -> Tensor:
            return self.kernels.experts(rows, layers, routes.groups, self._matmul)

        x = project(routes.spread(hidden_states), first)
        x = module._apply_gate(x) if module.has_gate else module.act_fn(x)
        has_norm = getattr(module, "has_post_expert_norm", False)
        if has_norm or module.has_bias:
            x = project(x, second)
            x = module._apply_post_expert_norm(x, routes.groups.experts) if has_norm else x
            x = x * weights.to(x.dtype)
        else:  # the rest is linear, so the rows are weighted where they are narrowest
            x = project(x * weights.to(x.dtype), second)
        return routes.collect(x).to(hidden_states.dtype)

    def _projections(self, name: str) -> Projections:
        (module,), stack = self._owner, self.stacks[name]
        assert isinstance(stack, Stack)

        def by_output(matrices: Tensor) -> Tensor:
            return matrices.mT if module.is_transposed else matrices

        def dequantized(experts: Any) -> Tensor:
            assert stack.quantized
            return by_output(stack.quantized.dense(self.kernels.dequantize, experts))

        weight = dequantized if stack.quantized else by_output(getattr(module, name))
        bias = getattr(module, f"{name}_bias") if module.has_bias else None
        branch = () if stack.is_bypassed else (stack.lora_a, stack.lora_b, stack.scale)
        return Projections(weight, bias, *branch)


def take_over(module: Any, matmul: Matmul) -> Experts:
    """Give a module of experts the forward pass of `Experts`, unless it has that already."""
    if not hasattr(module, "tunesmith"):
        module.tunesmith = Experts(module, matmul)
        module.forward = module.tunesmith.forward
    experts: Experts = module.tunesmith
    return experts


def stack_of(model: nn.Module, name: str, matmul: Matmul) -> Stack:
    """The `Stack` for the 3-D parameter of that name."""
    module, _, own = name.rpartition(".")
    stack = take_over(model.get_submodule(module), matmul).stacks[own]
    assert isinstance(stack, Stack)
    return stack
