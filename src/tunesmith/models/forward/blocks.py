"""Forward passes that are set on a model's own modules: fused attention, MLP and residual blocks.

The modules, their parameters and their names stay transformers' own. `probe.matching_blocks` finds
which blocks of a Llama-like decoder layer a family can have fused.
"""

import inspect
from collections.abc import Callable, Iterator, Set
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from tunesmith.backends.devices import Compute
from tunesmith.models.forward.llama4 import llama4_forwards
from tunesmith.models.forward.mixers import PackedMixers
from tunesmith.models.layers import Linear
from tunesmith.models.structure import decoder_layers, linear_layers
from tunesmith.ops.attention import AttentionKernel, AttentionSpec
from tunesmith.ops.kernels import Kernels
from tunesmith.ops.kv_cache import KVCache
from tunesmith.ops.linear import CastLora, Gate, Lora, linear
from tunesmith.ops.pack import Pack
from tunesmith.ops.quantized import Int8
from tunesmith.ops.rowwise import ACTIVATIONS, NormKernel, NormSpec, rms_norm, rope

BLOCKS = ("attention", "mlp", "residual")

_PARTS = {
    "attention": {"q_proj", "k_proj", "v_proj", "o_proj"},
    "mlp": {"gate_proj", "up_proj", "down_proj"},
    "residual": {"input_layernorm", "self_attn", "post_attention_layernorm", "mlp"},
}


class FusedBlocks:
    """The fused forward passes of one model. They are in use from `engage` until `release`."""

    def __init__(self, model: Any, compute: Compute, kernels: Kernels, blocks: Set[str]) -> None:
        """The linear layers of the named `blocks` must have been swapped for `Linear` already."""
        self._dtype, self._kernels = compute.dtype, kernels
        self._nodes: list[_Node] = []
        self._stock: dict[nn.Module, Any] = {}
        self._norms = {}
        is_faster = compute.backend.always_fuses_norms or "rms_norm" in kernels.names
        if is_faster or not compute.is_half:  # or else the stock one is faster
            self._norms = {norm: spec for norm in model.modules() if (spec := norm_spec(norm))}
        self._fused: dict[nn.Module, Callable[..., Any]] = {
            norm: partial(self._norm, norm) for norm in self._norms
        }
        self._fused |= PackedMixers(model, kernels).forwards
        for block, module in candidates(model):
            if block in blocks and (forward := getattr(self, f"_{block}")(module)):
                self._fused[module] = forward
        self._fused.update(llama4_forwards(model, kernels.experts, compute.multiply))

    def engage(self) -> None:
        for module, forward in self._fused.items():
            self._stock.setdefault(module, vars(module).get(_slot(module)))
            setattr(module, _slot(module), forward)

    def release(self) -> None:
        while self._stock:
            module, stock = self._stock.popitem()
            if stock is None:
                delattr(module, _slot(module))
            else:
                setattr(module, _slot(module), stock)

    @torch.no_grad()
    def cast_adapter(self) -> None:
        """Copy all LoRA matrices into the compute dtype at once, for the passes that follow."""
        pairs = [pair for node in self._nodes for pair in node.copies()]
        if pairs:
            places, matrices = zip(*pairs, strict=True)
            torch._foreach_copy_(places, matrices)

    @property
    def cast_matrices(self) -> list[Tensor]:
        """The copies that `cast_adapter` has made, as the matmul is given them."""
        return [x for node in self._nodes if node.cast for x in (node.cast.a, *node.cast.b)]

    def _node(self, *layers: Linear) -> "_Node":
        self._nodes.append(_Node(layers, self._dtype))
        return self._nodes[-1]

    def _add_norm(self, norm: Any, x: Tensor, residual: Tensor | None) -> tuple[Tensor, Tensor]:
        return rms_norm(self._kernels.rms_norm, x, residual, norm.weight, self._norms[norm])

    def _norm(self, norm: nn.Module, x: Tensor) -> Tensor:
        return self._add_norm(norm, x, None)[0]

    def _attention(self, module: Any) -> Callable[..., Any]:
        qkv = self._node(module.q_proj, module.k_proj, module.v_proj)
        project = self._node(module.o_proj)
        window = getattr(module, "sliding_window", getattr(module.config, "sliding_window", None))
        spec = AttentionSpec(module.scaling, window)

        def forward(
            hidden_states: Tensor, position_embeddings: tuple[Tensor, Tensor], **keywords: Any
        ) -> tuple[Tensor, None]:
            tokens = hidden_states.shape[1]
            q, k, v = (x.view(tokens, -1, module.head_dim) for x in qkv(hidden_states))
            if hasattr(module, "q_norm"):
                q, k = module.q_norm(q), module.k_norm(k)
            q, k = rope(self._kernels.rope, q, k, *(x.squeeze(0) for x in position_embeddings))
            attended = attend(module, q, k, v, spec, **keywords)
            return project(attended.reshape(1, tokens, -1))[0], None

        return forward

    def _mlp(self, module: Any) -> Callable[..., Any] | None:
        if not (activation := activation_of(module)):
            return None
        gate_and_up = self._node(module.gate_proj, module.up_proj)
        down = self._node(module.down_proj)

        def forward(x: Tensor) -> Tensor:
            gate, up = gate_and_up(x)
            return down(up, Gate(gate, activation, self._kernels.gate))[0]

        return forward

    def _residual(self, layer: Any) -> Callable[..., Any] | None:
        if not {layer.input_layernorm, layer.post_attention_layernorm} <= self._norms.keys():
            return None

        def forward(hidden_states: Tensor, **keywords: Any) -> Tensor:
            normed, stream = self._add_norm(layer.input_layernorm, hidden_states, None)
            attended, _ = layer.self_attn(hidden_states=normed, **keywords)
            normed, stream = self._add_norm(layer.post_attention_layernorm, attended, stream)
            return stream + layer.mlp(normed)  # type: ignore[no-any-return]

        return forward


class _Node:
    """Linear layers that read the same input, run as one autograd node."""

    def __init__(self, layers: tuple[Linear, ...], dtype: torch.dtype) -> None:
        self._layers, self._dtype = layers, dtype
        self._adapted = [layer for layer in layers if layer.lora_a is not None]
        self.cast: CastLora | None = None

    def copies(self) -> list[tuple[Tensor, Tensor]]:
        """The place of each LoRA matrix in the node's cast copy, with the matrix."""
        adapted = [layer.projection() for layer in self._adapted if not layer.is_bypassed]
        if not adapted:
            return []
        if self.cast is None:
            with torch.inference_mode(False):  # it may go on to serve in training
                cast = CastLora.of(adapted, self._dtype)
                assert cast
                self.cast = CastLora(cast.a.clone(), [b.clone() for b in cast.b])
        places = [*self.cast.a.split(self.cast.ranks), *self.cast.b]
        matrices = [*(layer.a for layer in adapted), *(layer.b for layer in adapted)]
        return list(zip(places, matrices, strict=True))  # type: ignore[arg-type]

    def __call__(self, x: Tensor, gate: Gate | None = None) -> list[Tensor]:
        adapted = [layer for layer in self._adapted if not layer.is_bypassed]
        scales = {layer.scale for layer in adapted}
        if (
            len(scales) > 1
            or any(layer.dropout.is_on or layer.magnitude is not None for layer in adapted)
            or len({type(layer.quantized) is Int8 for layer in self._layers}) > 1
        ):
            return [layer(x, gate) for layer in self._layers]
        lora = Lora(scales.pop(), cast=self.cast) if adapted else Lora()
        projections = [layer.projection() for layer in self._layers]
        return linear(x, projections, self._layers[0].matmul, lora, gate)


def attend(
    module: Any,
    query: Tensor,  # [tokens, heads, head_dim]
    key: Tensor,
    value: Tensor,
    spec: AttentionSpec,
    *,
    pack: Pack | None,
    kv_cache: KVCache | None,
    attention_kernel: AttentionKernel,
    **_: Any,
) -> Tensor:
    """Attention over a pack, or with no pack, one decoding step over the KV cache."""
    if pack is None:
        assert kv_cache
        return kv_cache.attend(module, query, key, value, spec)
    if kv_cache:
        key, value = kv_cache.prefill(module, key, value)
    return attention_kernel(query, key, value, pack, spec)


def candidates(model: Any) -> Iterator[tuple[str, nn.Module]]:
    """Each module that has just the parts of one of `BLOCKS`, with that block's name."""
    for module in (module for layer in decoder_layers(model) for module in layer.modules()):
        parts = {name.partition(".")[0] for name, _ in module.named_parameters()}
        if {"q_norm", "k_norm"} <= parts:
            parts -= {"q_norm", "k_norm"}
        if not getattr(module, "attn_logit_softcapping", None):
            yield from ((block, module) for block in BLOCKS if parts == _PARTS[block])


def fused_weights(model: Any, blocks: Set[str]) -> set[str]:
    """The names of the weights in those `blocks`, which are only ever given to the matmul."""
    layers = {
        getattr(module, part)
        for block, module in candidates(model)
        if block in blocks and block != "residual"
        for part in _PARTS[block]
    }
    return {f"{name}.weight" for name, layer in linear_layers(model).items() if layer in layers}


def norm_spec(norm: nn.Module) -> NormSpec | None:
    """The formula of a module that proves to be an RMSNorm like Llama's or Gemma's."""
    epsilon = getattr(norm, "variance_epsilon", getattr(norm, "eps", None))
    weights = dict(norm.named_parameters())
    if not (type(norm).__name__.endswith("RMSNorm") and epsilon and list(weights) == ["weight"]):
        return None
    takes = list(inspect.signature(type(norm).forward).parameters)  # a gated norm takes more
    if weights["weight"].ndim != 1 or len(takes) != 2:
        return None
    row = torch.linspace(-1, 3, len(weights["weight"]))
    x, trial = torch.stack([row, row * epsilon**0.5]), row.flip(0)  # its own may not be loaded yet
    stock = torch.func.functional_call(norm, {"weight": trial}, x)
    for spec in (NormSpec(epsilon), NormSpec(epsilon, offset=1.0)):
        if torch.allclose(rms_norm(NormKernel(), x, None, trial, spec)[0], stock, atol=1e-5):
            return spec
    return None


def activation_of(mlp: nn.Module) -> str | None:
    """The name in `ACTIVATIONS` of the function that an MLP has."""
    function = getattr(mlp, "act_fn", None) or getattr(mlp, "activation_fn", None)
    x = torch.linspace(-30, 30, 601)
    for name, ours in ACTIVATIONS.items():
        if function and torch.allclose(function(x.clone()), ours(x), atol=1e-5):
            return name
    return None


def _slot(module: nn.Module) -> str:
    """Where a module's own forward pass is. A `Placement` wraps a layer's, and calls it `body`."""
    return "body" if "body" in vars(module) else "forward"
