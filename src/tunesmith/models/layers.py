"""The layers that are swapped into a model: linear layers with LoRA, and its dropout."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from tunesmith import storage
from tunesmith.hardware.matmul import Matmul
from tunesmith.hardware.native.matmul import NativeMatmul
from tunesmith.ops.dropout import MaskKernel, keep_mask
from tunesmith.ops.int8 import Int8
from tunesmith.ops.linear import Gate, Lora, Projection, Weight, linear
from tunesmith.ops.nf4 import Nf4

# By class, exactly: routers and grouped or ternary layers subclass nn.Linear too.
_LINEARS = {"Linear", "Conv1D", "FalconLinear"}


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


class Linear(nn.Module):
    """A stock linear layer's own parameters, on a chosen matmul, with room for a LoRA branch."""

    lora_a: nn.Parameter | None
    lora_b: nn.Parameter | None

    def __init__(self, name: str, stock: nn.Module, matmul: Matmul) -> None:
        super().__init__()
        self.weight: nn.Parameter = stock.get_parameter("weight")
        self.bias: nn.Parameter | None = getattr(stock, "bias", None)
        self.transposed = isinstance(stock, Conv1D)  # GPT-2 keeps [inputs, outputs]
        self.out_features, self.in_features = shape_of(stock)
        self.quantized: Nf4 | Int8 | None = None  # if it is set, `weight` has only a shape
        self.lora_a = self.lora_b = None
        self.is_bypassed = False  # whether its LoRA branch is switched off
        self.name, self.matmul, self.scale, self.dropout = name, matmul, 0.0, Dropout()

    def matrix(self) -> Tensor:
        """The base weight as [outputs, inputs], dequantised if it is NF4."""
        weight = self.quantized.dense() if isinstance(self.quantized, Nf4) else self.weight
        return weight.T if self.transposed else weight

    def adapt(self, a: Tensor, b: Tensor, scale: float, dropout: Dropout) -> None:
        """Add a LoRA branch. It is kept in fp32, so that no update is too small to count."""
        self.lora_a, self.lora_b = (nn.Parameter(x.float().contiguous()) for x in (a, b))
        self.scale, self.dropout = scale, dropout

    def projection(self) -> Projection:
        """Its weights as they are now, for `ops.linear`."""
        branch = () if self.is_bypassed else (self.lora_a, self.lora_b)
        return Projection(self._factor(), self.bias, *branch)

    def forward(self, x: Tensor, gate: Gate | None = None) -> Tensor:
        projection, lora = self.projection(), Lora(self.scale)
        if projection.a is not None and self.dropout.is_on:
            lora = Lora(self.scale / (1 - self.dropout.rate), self.dropout.keep(self.name, x))
        return linear(x, [projection], self.matmul, lora, gate)[0]

    def _factor(self) -> Weight:
        if isinstance(self.quantized, Nf4):
            return self.matrix
        return self.quantized or self.matrix()


@contextmanager
def adapter_disabled(model: nn.Module) -> Iterator[None]:
    """Within the block the model is its base: it has no adapter, and makes no gradients."""
    layers = [layer for layer in model.modules() if isinstance(layer, Linear)]
    try:
        for layer in layers:
            layer.is_bypassed = True
        with torch.no_grad():
            yield
    finally:
        for layer in layers:
            layer.is_bypassed = False


def packed_for_decoding(model: Any, matmul: Matmul, room: int) -> AbstractContextManager[None]:
    """Within the block, up to `room` bytes of resident weights stay packed for the matmul."""
    if not isinstance(matmul, NativeMatmul):
        return nullcontext()
    ours = [m for m in model.modules() if isinstance(m, Linear) and not m.transposed]
    weights = [layer.weight for layer in dict.fromkeys([*ours, model.get_output_embeddings()])]
    whole = [w for w in weights if type(w) is nn.Parameter and not w.is_meta]  # nor FSDP's shards
    return matmul.keeping_packed(whole, room)


def linear_layers(model: Any) -> dict[str, nn.Module]:
    """The text decoder's linear layers, without the head."""
    head, decoder = model.get_output_embeddings(), set(model.get_decoder().modules())
    return {
        name: module
        for name, module in model.named_modules()
        if type(module).__name__ in _LINEARS and module in decoder and module is not head
    }


def swap_linear(model: nn.Module, name: str, matmul: Matmul) -> Linear:
    """Replace the named layer with a `Linear` that has its parameters, unless it is one."""
    layer = model.get_submodule(name)
    if not isinstance(layer, Linear):
        layer = Linear(name, layer, matmul)
        model.set_submodule(name, layer)
    return layer


def shape_of(layer: nn.Module) -> tuple[int, int]:
    """A linear layer's numbers of outputs and inputs."""
    rows, columns = layer.get_parameter("weight").shape
    transposed = isinstance(layer, Conv1D) or getattr(layer, "transposed", False)
    return (columns, rows) if transposed else (rows, columns)


def decoder_layers(model: Any) -> list[nn.Module]:
    """The decoder's transformer layers: its largest list of modules."""
    stacks = [m for m in model.get_decoder().modules() if isinstance(m, nn.ModuleList)]
    return list(max(stacks, key=lambda stack: sum(p.numel() for p in stack.parameters())))


def widenable_weights(model: Any) -> set[str]:
    """The weights that can stay in their stored type: linear layers', the head's, embeddings'."""
    table, head = model.get_input_embeddings(), model.get_output_embeddings()
    modules = set(linear_layers(model).values())
    modules |= {table} if isinstance(table, nn.Embedding) else set()
    modules |= {head} if type(head) in (nn.Linear, Linear) else set()
    return {f"{name}.weight" for name, module in model.named_modules() if module in modules}


def widen_rows(embedding: nn.Embedding, dtype: torch.dtype) -> None:
    """Make an embedding upcast the rows that it looks up, before Gemma's would scale them."""
    stock, embedding.padding_idx = type(embedding).forward, None  # that only steers gradients

    def forward(ids: Tensor) -> Tensor:
        table = embedding.weight
        rows = table.index_select(0, ids.flatten()).to(dtype)
        embedding.weight = nn.Parameter(rows, requires_grad=False)
        try:
            return stock(embedding, torch.arange(len(rows), device=ids.device).view_as(ids))
        finally:
            embedding.weight = table

    embedding.forward = forward  # type: ignore[assignment]
