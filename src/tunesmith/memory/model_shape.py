"""A model's dimensions, counted on the meta device from its config alone."""

import math
from dataclasses import dataclass
from typing import Any

from tunesmith.memory.activations import Activations
from tunesmith.memory.vision import VisionShape
from tunesmith.models import layers, structure
from tunesmith.models.adapters import targeting
from tunesmith.models.build import build_skeleton
from tunesmith.models.forward.base import sizes_of
from tunesmith.models.sources import ModelSource


@dataclass(frozen=True, slots=True)
class Matrices:
    """A layer's weights of one kind, by how the checkpoint has them."""

    plain: float
    encoded: float = 0  # those that are quantised there
    encoded_bytes: float = 0

    @property
    def count(self) -> float:
        return self.plain + self.encoded


@dataclass(frozen=True, slots=True)
class ModelShape:
    """The sizes that memory estimates need, in values. Per-layer figures are means over layers."""

    parameters: int  # of the text model
    towers: int  # of any encoders of images or sound
    vision: VisionShape
    depth: int  # decoder layers
    stored_bytes: int  # bytes per weight in the checkpoint, once it is decoded
    largest: int  # values in the largest parameter
    largest_linear: int
    head: int  # weights of the LM head
    vocabulary: int
    tables: int  # weights outside the layers that can stay in their stored dtype: the embeddings
    linears: Matrices
    experts: Matrices
    others: float  # a layer's other matrices, which are always held wide
    active: float  # the weights of matrices that one token uses in a layer

    width: int  # hidden size
    heads: int
    query_width: int
    key_width: int
    inner: float  # intermediate size, summed over the MLPs that one token goes through
    routed: int  # experts that one token goes through
    state: int  # values that the recurrent layers carry for a sequence, over all layers
    adapted_inputs: float  # the sum of the input widths of a layer's adapted linear layers
    widest_adapted: int  # the largest of those input widths
    adapted_layers: float
    adapter: int  # LoRA's parameters on linear layers, at rank 1
    expert_adapter: int  # and on experts
    window: int | None  # of sliding-window attention
    score_copies: int  # where attention cannot be fused, tensors of scores that it keeps
    activations: Activations

    @property
    def matrices(self) -> float:
        """The weights in all of a layer's matrices."""
        return self.linears.count + self.experts.count + self.others

    @property
    def is_quantized(self) -> bool:
        return bool(self.linears.encoded or self.experts.encoded)

    @property
    def checkpoint_bytes(self) -> int:
        encoded = [self.linears, self.experts]
        saved = sum(kind.encoded * self.stored_bytes - kind.encoded_bytes for kind in encoded)
        return int((self.parameters + self.towers) * self.stored_bytes - self.depth * saved)


def measure(source: ModelSource, targets: list[str] | None = None) -> ModelShape:
    """Count a model's dimensions without loading weights. `targets` are LoRA's target modules."""
    model: Any = build_skeleton(source.config)
    whole, vision = sum(p.numel() for p in model.parameters()), VisionShape.of(model)
    parameters = sum(p.numel() for p in structure.drop_towers(model).parameters())
    config, decoder = source.text_config, structure.decoder_layers(model)
    depth, width = len(decoder), model.get_input_embeddings().embedding_dim
    in_decoder = {module for layer in decoder for module in layer.modules()}

    shapes = {
        n: structure.shape_of(m)
        for n, m in structure.linear_layers(model).items()
        if m in in_decoder
    }
    stacks = {name: structure.stack_shape(model, name) for name in structure.expert_stacks(model)}
    adapted = list(map(structure.shape_of, targeting.choose_layers(model, targets).values()))
    adapted_stacks = [stacks[name] for name in targeting.choose_stacks(model, targets)]
    linears, experts = (_matrices(source, each, depth, each is stacks) for each in (shapes, stacks))
    matrices = [p for layer in decoder for p in layer.parameters() if p.ndim > 1]
    routed = structure.experts_per_token(config)
    in_stacks = [p for p in matrices if p.ndim == 3 and p.shape[1] > 1]  # and not convolutions
    active = linears.count + sum(p[0].numel() * routed for p in in_stacks) / depth

    sizes = sizes_of(config)
    query, key = sizes.heads * sizes.key_dim, sizes.kv_heads * sizes.key_dim
    gated = bool(routed) or any("gate" in name for name, _ in decoder[-1].named_parameters())
    softcaps = getattr(config, "attn_logit_softcapping", None)
    widenable = {model.get_parameter(name) for name in layers.widenable_weights(model)}

    return ModelShape(
        parameters=parameters,
        towers=whole - parameters,
        vision=vision,
        depth=depth,
        stored_bytes=source.stored_dtype.itemsize if source.stored_dtype else 4,
        largest=max(p.numel() for p in model.parameters()),
        largest_linear=max(
            (math.prod(shape[-2:]) for shape in [*shapes.values(), *stacks.values()]), default=0
        ),
        head=width * config.vocab_size,
        vocabulary=config.vocab_size,
        tables=sum(p.numel() for p in widenable - set(matrices)),
        linears=linears,
        experts=experts,
        others=sum(p.numel() for p in matrices) / depth - linears.count - experts.count,
        active=active,
        width=width,
        heads=sizes.heads,
        query_width=query,
        key_width=key,
        inner=max(width, (active - 2 * width * (query + key)) / width / (3 if gated else 2)),
        routed=routed,
        state=structure.state_values(model),
        adapted_inputs=sum(inputs for _, inputs in adapted) / depth,
        widest_adapted=max((inputs for _, inputs in adapted), default=0),
        adapted_layers=len(adapted) / depth,
        adapter=sum(outputs + inputs for outputs, inputs in adapted),
        expert_adapter=sum(count * (outputs + inputs) for count, outputs, inputs in adapted_stacks),
        window=structure.largest(config, "sliding_window") or None,
        score_copies=2 if softcaps else int(any(hasattr(module, "sinks") for module in in_decoder)),
        activations=Activations(source.config, targets),
    )


def _matrices(
    source: ModelSource, shapes: dict[str, Any], depth: int, are_experts: bool
) -> Matrices:
    how, plain, encoded, size = source.quantization, 0, 0, 0.0
    for name, shape in shapes.items():
        if each := how and how.bytes_of(name, are_experts):
            encoded, size = encoded + math.prod(shape), size + each * math.prod(shape)
        else:
            plain += math.prod(shape)
    return Matrices(plain / depth, encoded / depth, size / depth)
