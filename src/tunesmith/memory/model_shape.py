"""A model's dimensions, counted on the meta device from its config alone."""

import math
from collections.abc import Iterable
from typing import Any, NamedTuple

from torch import Tensor

from tunesmith.memory.activations import Activations
from tunesmith.models import layers, structure
from tunesmith.models.adapters import targeting
from tunesmith.models.build import build_skeleton
from tunesmith.models.forward.base import sizes_of
from tunesmith.models.sources import ModelSource
from tunesmith.models.tiling import mlps_of
from tunesmith.vision.families import family_of


class Matrices(NamedTuple):
    """A layer's weights of one kind, by how the checkpoint stores them."""

    plain: float
    encoded: float  # the weights that are quantised in the checkpoint
    encoded_bytes: float

    @property
    def total(self) -> float:
        return self.plain + self.encoded


class ModelShape:
    """The sizes that memory estimates need, in values. Per-layer figures are means over layers."""

    def __init__(self, source: ModelSource, targets: list[str] | None = None) -> None:
        """No weights are loaded. `targets` are LoRA's target modules."""
        model: Any = build_skeleton(source.config)
        with_towers = _count(model.parameters())
        self.vision = VisionShape.of(model)
        self.parameters = _count(structure.drop_towers(model).parameters())  # of the text model
        self.towers = with_towers - self.parameters  # of any encoders of images or sound
        self.activations = Activations(source.config, targets)

        config, decoder = source.text_config, structure.decoder_layers(model)
        in_decoder = {module for layer in decoder for module in layer.modules()}
        self.depth = depth = len(decoder)
        self.width: int = model.get_input_embeddings().embedding_dim
        self.vocabulary: int = config.vocab_size
        self.head: int = self.width * self.vocabulary
        self.routed = structure.experts_per_token(config)
        self.state = structure.state_values(model)  # that all recurrent layers carry for a sequence

        # The weights.
        found = structure.linear_layers(model).items()
        linears = {name: structure.shape_of(layer) for name, layer in found if layer in in_decoder}
        stacks = {n: structure.stack_shape(model, n) for n in structure.expert_stacks(model)}
        matrices = [p for layer in decoder for p in layer.parameters() if p.ndim > 1]
        widenable = {model.get_parameter(name) for name in layers.widenable_weights(model)}
        shapes = [*linears.values(), *stacks.values()]
        self.stored_bytes = source.stored_dtype.itemsize if source.stored_dtype else 4  # decoded
        self.largest: int = max(p.numel() for p in model.parameters())
        self.largest_linear = max((math.prod(shape[-2:]) for shape in shapes), default=0)
        self.largest_stack = max(map(math.prod, shapes), default=0)  # or linear layer
        self.tables = _count(widenable - set(matrices))  # the embeddings, which can stay narrow
        self.linears = _matrices(source, linears, depth, are_experts=False)
        self.experts = _matrices(source, stacks, depth, are_experts=True)
        self.expert_count = sum(count for count, _, _ in stacks.values()) / 2 / depth  # two stacks
        self.matrices = _count(matrices) / depth
        self.others = self.matrices - self.linears.total - self.experts.total  # always held wide
        self.is_quantized = bool(self.linears.encoded or self.experts.encoded)
        one_expert = _count(p[0] for p in matrices if p.ndim == 3 and p.shape[1] > 1)  # no convs
        self.active: float = self.linears.total + one_expert * self.routed / depth  # per token

        # Attention, and the intermediate size summed over the MLPs that one token goes through.
        sizes = sizes_of(config)
        self.heads, self.kv_heads = sizes.heads, sizes.kv_heads
        self.query_width = sizes.heads * sizes.key_dim
        self.key_width = sizes.kv_heads * sizes.key_dim
        self.window = structure.largest(config, "sliding_window") or None
        # For each token, a chunked delta rule's backward pass makes eight tensors as wide as its
        # values, and for each chunk of 64 a state and that state's gradient.
        _, heads, key_dim, value_dim = sizes.delta_rule or (0, 0, 0, 0)
        self.delta_rule_work = heads * value_dim * (8 + 2 * key_dim / 64)
        has_sinks = any(hasattr(module, "sinks") for module in in_decoder)
        # The tensors of scores that attention saves on the plain path, where it is eager.
        self.score_copies = 2 if getattr(config, "attn_logit_softcapping", None) else int(has_sinks)
        is_gated = self.routed or any("gate" in name for name, _ in decoder[-1].named_parameters())
        in_mlps = self.active - 2 * self.width * (self.query_width + self.key_width)
        self.inner: float = max(self.width, in_mlps / self.width / (3 if is_gated else 2))
        self.mlp_share = max(0, in_mlps / self.active)  # of a token's matmuls
        self.has_mlps = any(map(mlps_of, decoder))  # as modules, which can be tiled

        # LoRA. Its parameters are counted at rank 1.
        adapted = list(map(structure.shape_of, targeting.choose_layers(model, targets).values()))
        adapted_stacks = [stacks[name] for name in targeting.choose_stacks(model, targets)]
        self.adapted_layers = len(adapted) / depth
        self.adapted_inputs = sum(inputs for _, inputs in adapted) / depth  # their summed widths
        self.widest_adapted = max((inputs for _, inputs in adapted), default=0)
        self.adapter: int = sum(outputs + inputs for outputs, inputs in adapted)
        self.expert_adapter = sum(n * (outputs + inputs) for n, outputs, inputs in adapted_stacks)

    @property
    def checkpoint_bytes(self) -> int:
        """The size of the model's files."""
        kinds = [self.linears, self.experts]
        saved = sum(kind.encoded * self.stored_bytes - kind.encoded_bytes for kind in kinds)
        return int((self.parameters + self.towers) * self.stored_bytes - self.depth * saved)


class VisionShape(NamedTuple):
    """A vision tower's dimensions, its projector included. A model with none has zeros."""

    parameters: int = 0
    adapter: int = 0  # LoRA's parameters on its linear layers, at rank 1
    depth: int = 0
    width: int = 0
    inner: int = 0
    patches: int = 0  # that it reads for each token that the decoder gets
    pixels: int = 0  # values in a patch

    @classmethod
    def of(cls, skeleton: Any) -> "VisionShape":
        """The shape of a model's tower, before the tower is dropped."""
        if not (family := family_of(skeleton.config)):
            return cls()
        config, towers = skeleton.config.vision_config, structure.vision_towers(skeleton).values()
        linears = structure.vision_layers(skeleton).values()
        return cls(
            parameters=sum(_count(tower.parameters()) for tower in towers),
            adapter=sum(sum(structure.shape_of(layer)) for layer in linears),
            depth=structure.largest(config, "num_hidden_layers", "depth"),
            width=config.hidden_size,
            inner=config.intermediate_size,
            patches=family.patches_per_token(skeleton.config),
            pixels=3 * config.patch_size**2,
        )

    def working_values(self, tokens: int) -> int:
        """The values that are alive at once, while an image of `tokens` goes through a layer."""
        return tokens * self.patches * (2 * self.inner + 6 * self.width + 3 * self.pixels)

    def kept_values(self, tokens: int) -> int:
        """The values that a tower in training keeps for images of `tokens`: its layers' inputs."""
        return tokens * self.patches * ((self.depth + 3) * self.width + self.pixels)

    def flops(self, tokens: float) -> float:
        """The FLOPs of a forward pass on images of `tokens`."""
        return 2 * self.parameters * self.patches * tokens


def _count(tensors: Iterable[Tensor]) -> int:
    return sum(tensor.numel() for tensor in tensors)


def _matrices(
    source: ModelSource, shapes: dict[str, Any], depth: int, are_experts: bool
) -> Matrices:
    plain, encoded, encoded_bytes = 0, 0, 0.0
    for name, shape in shapes.items():
        bytes_each = source.quantization and source.quantization.bytes_of(name, are_experts)
        if bytes_each:
            encoded += math.prod(shape)
            encoded_bytes += bytes_each * math.prod(shape)
        else:
            plain += math.prod(shape)
    return Matrices(plain / depth, encoded / depth, encoded_bytes / depth)
