"""The fast path: sample packing without padding, shared prefixes, and fused losses."""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, replace
from typing import Any, Self, TypeVar

import torch
import transformers
from torch import Tensor

from tunesmith.backends.cpu.matmul import NativeMatmul
from tunesmith.backends.devices import Compute
from tunesmith.models import structure
from tunesmith.models.build import quietly
from tunesmith.models.forward.base import Forward, attention_spec
from tunesmith.models.forward.blocks import BLOCKS, FusedBlocks, attend
from tunesmith.models.layers import Linear, swap_linear, take_over
from tunesmith.models.vision import ImageInputs, tower_of
from tunesmith.models.weights.sharding import inside
from tunesmith.ops import loss
from tunesmith.ops.kernels import REFERENCE, Kernels
from tunesmith.ops.kv_cache import KVCache, Prompt
from tunesmith.ops.outputs import TopK
from tunesmith.ops.pack import Pack

T = TypeVar("T")

_ATTENTION = "tunesmith"
_PACKED_ADAPTER_BYTES = 2**27


@dataclass(frozen=True, slots=True)
class Fusion:
    """What the fast path may use for one model on one device, as the probe has found."""

    blocks: frozenset[str] = frozenset()  # of `blocks.BLOCKS`
    kernels: Kernels = REFERENCE
    has_kv_cache: bool = True  # whether it can write many replies at once

    def __str__(self) -> str:
        fused = ", ".join(block for block in BLOCKS if block in self.blocks) or "none"
        return f"{self.kernels}; fused blocks: {fused}"


class PackedForward(Forward):
    """Runs the decoder on a whole pack. Logits are made only where there is a target."""

    name = "tuned"

    def __init__(self, model: Any, compute: Compute, fusion: Fusion | None = None) -> None:
        super().__init__(model, compute)
        self.fusion = fusion or Fusion()
        self.kernels = self.fusion.kernels
        for name, layer in structure.linear_layers(model).items():
            if isinstance(layer, Linear) or compute.matmul != "torch" or self.fusion.blocks:
                ours = swap_linear(model, name, compute.multiply)
                ours.kernels, ours.dropout.kernel = self.kernels, self.kernels.keep_mask
        for module in structure.expert_stacks(model).values():
            take_over(module, compute.multiply).kernels = self.kernels
        self._blocks = FusedBlocks(model, compute, self.kernels, self.fusion.blocks)
        self.family = sys.modules[type(self.decoder).__module__]
        transformers.AttentionInterface.register(_ATTENTION, _packed_attention)
        self._stock_attention = self.decoder.config._attn_implementation
        self._dora_norms: dict[Linear, Tensor] = {}
        self.engage()

    def engage(self) -> None:
        self._blocks.engage()
        for layer, norms in self._dora_norms.items():  # another adapter may have been on the base
            layer.known_norms = norms
        with quietly():
            self.decoder.set_attn_implementation(_ATTENTION)

    def release(self) -> None:
        self._blocks.release()
        with quietly():
            self.decoder.set_attn_implementation(self._stock_attention)

    @property
    def is_hybrid(self) -> bool:
        return bool(structure.mixers_of(self.model))

    @contextmanager
    def generating(self) -> Iterator[None]:
        """The context for `prefill` and `decode`, in which the adapter must not change."""
        self._blocks.cast_adapter()
        with ExitStack() as held:
            held.callback(self._dora_norms.clear)
            for layer in self.model.modules():
                if isinstance(layer, Linear) and layer.magnitude is not None and layer.is_resident:
                    held.callback(setattr, layer, "known_norms", None)
                    layer.known_norms = self._dora_norms[layer] = layer.row_norms()
            if isinstance(matmul := self.compute.multiply, NativeMatmul):
                matrices = self._blocks.cast_matrices
                held.enter_context(matmul.keeping_packed(matrices, _PACKED_ADAPTER_BYTES))
            yield

    def new_cache(self, slots: int, lanes: int, longest: int) -> KVCache:
        return KVCache(slots, lanes, longest, self.compute.device, self.kernels.paged_attention)

    @torch.no_grad()
    def prefill(self, prompts: Sequence[Prompt], cache: KVCache) -> tuple[Tensor, Sequence[int]]:
        """Put prompts in the KV cache. Returns the logits after each, and any offsets of RoPE's."""
        pack = cache.begin_prefill(prompts).to(self.compute.device)
        images = self._images(pack)
        logits = self._next_logits(pack.ids, pack.positions, pack, cache, pack.target_rows, images)
        return logits[: len(prompts)], images.offsets if images else ()

    @torch.no_grad()
    def decode(self, ids: Tensor, positions: Tensor, cache: KVCache) -> Tensor:
        """Add a token to each row of the step that `cache` has begun, and return the logits."""
        return self._next_logits(ids, positions, None, cache, slice(None))

    def _outputs(self, pack: Pack) -> "PackedOutputs":
        self._blocks.cast_adapter()
        hidden, routers = self._decoder(pack.ids, pack.positions, pack, None, self._images(pack))
        return PackedOutputs(self, pack, hidden, routers)

    def _images(self, pack: Pack) -> ImageInputs | None:
        if all(sequence.ids.min() >= 0 for sequence in pack.sequences):
            return None
        return ImageInputs.of(pack, tower_of(self.model), self.config.pad_token_id or 0)

    def _next_logits(
        self,
        ids: Tensor,
        positions: Tensor,
        pack: Pack | None,
        cache: KVCache,
        rows: Tensor | slice,
        images: ImageInputs | None = None,
    ) -> Tensor:
        with quietly(), self.compute.autocast():
            hidden, _ = self._decoder(ids, positions, pack, cache, images)
        return inside(self.model, lambda: self._logits(hidden[rows]))

    def _logits(self, hidden: Tensor) -> Tensor:
        """A few trained rows of the head get their own product, which spares a copy of it."""
        layer = self.model.get_output_embeddings()
        trained = getattr(layer, "trained", None)
        if not trained or trained.ids is None or trained.is_bypassed:
            return self.head.logits(hidden)
        bias = None if layer.bias is None else layer.bias.index_select(0, trained.ids)
        own = self._head_of(trained.rows, bias).logits(hidden)
        base = self._head_of(layer.weight, layer.bias).logits(hidden)
        return base.index_copy_(1, trained.ids, own)

    def _decoder(
        self,
        ids: Tensor,
        positions: Tensor,
        pack: Pack | None,
        cache: KVCache | None,
        images: ImageInputs | None,
    ) -> tuple[Tensor, tuple[Tensor, ...]]:
        """The last hidden state [tokens, width], and each layer's router logits if it has any."""
        kernel = self.kernels.attention
        inputs = {
            "input_ids": ids[None],
            "position_ids": positions[None],
            "attention_kernel": kernel,
        }
        inputs |= images.for_decoder(kernel) if images else {}

        def run() -> tuple[Tensor, tuple[Tensor, ...]]:
            with images.embedded(self.decoder.get_input_embeddings()) if images else nullcontext():
                output = self.decoder(**inputs, use_cache=False, pack=pack, kv_cache=cache)
            return output.last_hidden_state, getattr(output, "router_logits", None) or ()

        hidden, routers = inside(self.model, run)
        if routers and len(routers[0]) < len(ids):  # a tiled MLP gives its logits tile by tile
            routers = torch.cat(routers).split(len(ids))
        return hidden.squeeze(0), routers


@dataclass(frozen=True, slots=True)
class PackedOutputs:
    """Outputs as hidden states, from which each loss makes the logits a chunk at a time."""

    forward: PackedForward
    pack: Pack
    hidden: Tensor  # [tokens, width]
    routers: tuple[Tensor, ...]  # each [tokens, experts]
    temperature: float = 1.0

    def cross_entropy(self, weights: Tensor | None = None) -> Tensor:
        targets, weights = self.pack.targets, self.pack.weights(weights)
        total = self._with_head(lambda x: loss.cross_entropy(self.hidden, x, targets, weights))
        return self.pack.unpad(total)

    def logprobs(self) -> Tensor:
        found = self._with_head(lambda head: loss.logprobs(self.hidden, head, self.pack.targets))
        return self.pack.unpad(found)

    def kl(self, other: Self | TopK, symmetric: bool = False) -> Tensor:
        pack = self.pack
        ours, weights = self.hidden[pack.target_rows], pack.weights()

        def divergence(head: loss.Head) -> Tensor:
            if isinstance(other, TopK):
                teacher = TopK(pack.pad(other.ids), pack.pad(other.logprobs), other.vocabulary)
                return loss.kl_from_top_k(ours, head, teacher, weights)
            theirs = other.hidden.detach()[other.pack.target_rows]
            return loss.kl_divergence(ours, head, theirs, other.forward.head, symmetric, weights)

        return pack.unpad(self._with_head(divergence))

    def tempered(self, temperature: float) -> Self:
        return replace(self, temperature=temperature)

    def top_k(self, k: int | Tensor, vocabulary: int) -> TopK:
        hidden, k = (
            self.hidden[self.pack.target_rows],
            k if isinstance(k, int) else self.pack.pad(k),
        )
        ids, logprobs = self._with_head(lambda head: loss.top_k(hidden, head, k, vocabulary)[:2])
        return TopK(self.pack.unpad(ids), self.pack.unpad(logprobs), vocabulary)

    def scores(self) -> tuple[Tensor, Tensor]:
        logprobs, likeliest = self._with_head(
            lambda head: loss.target_scores(self.hidden, head, self.pack.targets)
        )
        return self.pack.unpad(logprobs), self.pack.unpad(likeliest)

    def router_loss(self) -> Tensor | float:
        """The family's load-balancing loss, on each sequence alone so packing cannot matter."""
        if not self.routers:
            return 0.0
        pack, formula = self.pack, self.forward.family.load_balancing_loss_func
        count, chosen = self.routers[0].shape[-1], structure.experts_per_token(self.forward.config)
        lineage, *routers = (x.to(pack.labels.device) for x in (pack.lineage, *self.routers))
        losses = [
            segment.trained * formula(tuple(layer[rows] for layer in routers), count, chosen)
            for segment, rows in zip(pack.segments, lineage.split(pack.lengths), strict=True)
        ]
        return self.forward.router_weight * torch.stack(losses).sum()

    def _with_head(self, work: Callable[[loss.Head], T]) -> T:
        """Do `work` with the head. Under FSDP it is whole only inside the model's forward pass."""

        def run() -> T:
            head = self.forward.head
            return work(replace(head, shaping=head.shaping.tempered(self.temperature)))

        return inside(self.forward.model, run)


def _packed_attention(
    module: Any,
    query: Tensor,  # [1, heads, tokens, width]
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    **options: Any,
) -> tuple[Tensor, None]:
    q, k, v = (x.squeeze(0).transpose(0, 1) for x in (query, key, value))
    return attend(module, q, k, v, attention_spec(query, options), **options)[None], None
