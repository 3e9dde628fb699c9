"""A model's dimensions, counted on the meta device from its config alone."""

from dataclasses import dataclass
from typing import Any

from torch import nn

from tunesmith.models import layers
from tunesmith.models.adapters.lora import choose_layers
from tunesmith.models.build import build_skeleton
from tunesmith.models.forward import blocks
from tunesmith.models.sources import ModelSource

_ACTIVATION_KEYS = ("hidden_activation", "hidden_act", "activation_function")
_UNFUSED_ACTIVATIONS = {"gelu_new", "gelu_fast", "quick_gelu"}  # several torch ops each


@dataclass(frozen=True, slots=True)
class ModelShape:
    """The sizes that memory estimates need, in values. Per-layer figures are means over layers."""

    parameters: int
    depth: int  # decoder layers
    stored_bytes: int  # bytes per weight in the checkpoint
    largest: int  # values in the largest parameter
    largest_linear: int
    head: int  # weights of the LM head
    vocabulary: int
    tables: int  # weights of the embeddings and the head that can stay in their stored dtype
    linears: float  # a layer's weights in linear layers
    experts: float  # a layer's other matrices, such as MoE experts
    active: float  # the linear and expert weights that one token uses in a layer

    width: int  # hidden size
    heads: int
    query_width: int
    key_width: int
    inner: float  # intermediate size, summed over the MLPs that one token goes through
    routed: int  # experts that one token goes through
    inner_copies: int  # tensors of that width that the activation keeps for the backward pass
    normed: float  # values of a token that a layer's norms take
    has_rms_norm: bool
    fuses_norms: bool  # whether the fast path can fuse its norms, in fp32 or with kernels
    fuses_mlp: bool  # whether it can make the gated product again in place of keeping it
    linear_inputs: float  # the sum of the input widths of a layer's linear layers
    adapted_inputs: float  # the same for those that LoRA adapts
    widest_adapted: int  # the largest of those input widths
    adapter: int  # LoRA's parameters, at rank 1
    window: int | None  # of sliding-window attention
    score_copies: int  # where attention cannot be fused, tensors of scores that it keeps


def measure(source: ModelSource, targets: list[str] | None = None) -> ModelShape:
    """Count a model's dimensions without loading weights. `targets` are LoRA's target modules."""
    model: Any = build_skeleton(source.config)
    config, decoder = source.text_config, layers.decoder_layers(model)
    depth, width = len(decoder), model.get_input_embeddings().embedding_dim
    in_decoder = {module for layer in decoder for module in layer.modules()}

    def size(name: str, default: int) -> int:
        value = getattr(config, name, None)
        return value if isinstance(value, int) and value > 0 else default

    shapes = {
        m: layers.shape_of(m) for m in layers.linear_layers(model).values() if m in in_decoder
    }
    adapted = [layers.shape_of(module) for module in choose_layers(model, targets).values()]
    linears = sum(outputs * inputs for outputs, inputs in shapes.values())
    matrices = [p for layer in decoder for p in layer.parameters() if p.ndim > 1]
    routed = size("num_experts_per_tok", 0)
    active_experts = sum(p[0].numel() * routed for p in matrices if p.ndim == 3)

    heads = size("num_attention_heads", 1)
    head_width = size("head_dim", width // heads)
    query, key = heads * head_width, size("num_key_value_heads", heads) * head_width
    attention_weights = 2 * width * (query + key) * depth
    mlp_weights = linears + active_experts - attention_weights
    activation = next((getattr(config, n) for n in _ACTIVATION_KEYS if hasattr(config, n)), "")
    gated = bool(routed) or any("gate" in name for name, _ in decoder[-1].named_parameters())
    is_unfused = activation in _UNFUSED_ACTIVATIONS or hasattr(config, "swiglu_limit")
    activation_copies = 4 if is_unfused else 1
    norms = [
        (n, m) for layer in decoder for n, m in layer.named_modules() if "Norm" in type(m).__name__
    ]
    mlps = [module for block, module in blocks.candidates(model) if block == "mlp"]
    softcaps = getattr(config, "attn_logit_softcapping", None)
    qk_norm_widths = {"q_norm": query, "k_norm": key}
    widenable = {model.get_parameter(name) for name in layers.widenable_weights(model)}

    return ModelShape(
        parameters=sum(p.numel() for p in model.parameters()),
        depth=depth,
        stored_bytes=source.stored_dtype.itemsize if source.stored_dtype else 4,
        largest=max(p.numel() for p in model.parameters()),
        largest_linear=max((outputs * inputs for outputs, inputs in shapes.values()), default=0),
        head=width * config.vocab_size,
        vocabulary=config.vocab_size,
        tables=sum(p.numel() for p in widenable - set(matrices)),
        linears=linears / depth,
        experts=(sum(p.numel() for p in matrices) - linears) / depth,
        active=(linears + active_experts) / depth,
        width=width,
        heads=heads,
        query_width=query,
        key_width=key,
        inner=max(width, mlp_weights / depth / width / (3 if gated else 2)),
        routed=routed,
        inner_copies=activation_copies + (2 if gated else 0),
        normed=sum(qk_norm_widths.get(name.rpartition(".")[2], width) for name, _ in norms) / depth,
        fuses_norms=all(map(blocks.norm_spec, {type(m): m for _, m in norms}.values())),
        fuses_mlp=len(mlps) == depth and not is_unfused and bool(blocks.activation_of(mlps[0])),
        has_rms_norm=not any(isinstance(module, nn.LayerNorm) for _, module in norms),
        linear_inputs=sum(inputs for _, inputs in shapes.values()) / depth,
        adapted_inputs=sum(inputs for _, inputs in adapted) / depth,
        widest_adapted=max((inputs for _, inputs in adapted), default=0),
        adapter=sum(outputs + inputs for outputs, inputs in adapted),
        window=size("sliding_window", 0) or None,
        score_copies=2 if softcaps else int(any(hasattr(module, "sinks") for module in in_decoder)),
    )
