"""The fast path: sample packing without padding, shared prefixes, and fused losses."""

import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self, TypeVar

import torch
import transformers
from torch import Tensor

from tunesmith.hardware.devices import Compute
from tunesmith.hardware.matmul import BACKENDS
from tunesmith.models.build import quietly
from tunesmith.models.forward.base import Forward, attention_spec
from tunesmith.models.layers import fuse_norms, linear_layers, swap_linear
from tunesmith.models.weights.sharding import inside
from tunesmith.ops import loss
from tunesmith.ops.attention import attend
from tunesmith.ops.kv_cache import KVCache
from tunesmith.ops.pack import Pack
from tunesmith.ops.sequence import Role

T = TypeVar("T")

_ATTENTION = "tunesmith"


class PackedForward(Forward):
    """Runs the decoder on a whole pack. Logits are made only where there is a target."""

    name = "tuned"

    def __init__(self, model: Any, compute: Compute) -> None:
        super().__init__(model, compute)
        if compute.matmul != "torch":
            for name in linear_layers(model):
                swap_linear(model, name, BACKENDS[compute.matmul])
        if compute.precision == "fp32":
            fuse_norms(model)
        self.family = sys.modules[type(model).__module__]  # before FSDP gives it another class
        transformers.AttentionInterface.register(_ATTENTION, _packed_attention)
        self._stock_attention = model.config._attn_implementation
        self.engage()

    def engage(self) -> None:
        with quietly():
            self.model.set_attn_implementation(_ATTENTION)

    def release(self) -> None:
        self.model.set_attn_implementation(self._stock_attention)

    @torch.no_grad()
    def read_prompts(self, pack: Pack, cache: KVCache) -> Tensor:
        """Prefill: put a pack of prompts in the KV cache, and return the logits after each."""
        last = pack.lineage[torch.tensor(pack.lengths).cumsum(0) - 1]
        logits = self._next_logits(pack.ids, pack.positions, pack, cache, last)
        cache.filled(pack)
        return logits

    @torch.no_grad()
    def read_next(self, ids: Tensor, cache: KVCache) -> Tensor:
        """Decode: add one token to each row of the KV cache, and return the logits after it."""
        ids, positions = ids.to(self.compute.device), cache.lengths.to(self.compute.device)
        logits = self._next_logits(ids, positions, None, cache, slice(None))
        cache.stepped()
        return logits

    def _outputs(self, pack: Pack, only: Role | None) -> "PackedOutputs":
        asked, pack = (None, pack) if only is None else (pack.targets_with(only), pack.only(only))
        hidden, routers = self._decoder(pack.ids, pack.positions, pack, None)
        return PackedOutputs(self, pack, hidden, routers, asked)

    def _next_logits(
        self,
        ids: Tensor,
        positions: Tensor,
        pack: Pack | None,
        cache: KVCache,
        rows: Tensor | slice,
    ) -> Tensor:
        with quietly(), self.compute.autocast():
            hidden, _ = self._decoder(ids, positions, pack, cache)
        return inside(self.model, lambda: self.head.logits(hidden[rows]))

    def _decoder(
        self, ids: Tensor, positions: Tensor, pack: Pack | None, cache: KVCache | None
    ) -> tuple[Tensor, tuple[Tensor, ...]]:
        """The last hidden state [tokens, width], and each layer's router logits if it has any."""

        def run() -> tuple[Tensor, tuple[Tensor, ...]]:
            output = self.model.base_model(
                input_ids=ids[None],
                position_ids=positions[None],
                use_cache=False,
                pack=pack,
                kv_cache=cache,
            )
            return output.last_hidden_state, getattr(output, "router_logits", None) or ()

        hidden, routers = inside(self.model, run)
        return hidden[0], routers


@dataclass(frozen=True, slots=True)
class PackedOutputs:
    """Outputs as hidden states, from which each loss makes the logits a chunk at a time."""

    forward: PackedForward
    pack: Pack
    hidden: Tensor  # [tokens, width]
    routers: tuple[Tensor, ...]  # each [tokens, experts]
    asked: Tensor | None  # if `pack` is a part of another, which of that one's targets it has

    def cross_entropy(self, weights: Tensor | None = None) -> Tensor:
        return self._with_head(
            lambda head: loss.cross_entropy(self.hidden, head, self._targets, weights)
        )

    def logprobs(self) -> Tensor:
        return self._with_head(lambda head: loss.logprobs(self.hidden, head, self._targets))

    def kl(self, other: Self, symmetric: bool = False) -> Tensor:
        rows = self.pack.target_rows if other.asked is None else self.pack.target_rows[other.asked]
        ours, theirs = self.hidden[rows], other.hidden.detach()[other.pack.target_rows]
        return self._with_head(
            lambda head: loss.kl_divergence(ours, head, theirs, other.forward.head, symmetric)
        )

    def scores(self) -> tuple[Tensor, Tensor]:
        return self._with_head(lambda head: loss.target_scores(self.hidden, head, self._targets))

    def router_loss(self) -> Tensor | float:
        """By the family's own formula on each sequence alone, so that packing cannot matter."""
        if not self.routers:
            return 0.0
        pack, formula = self.pack, self.forward.family.load_balancing_loss_func
        experts, chosen = self.routers[0].shape[-1], self.forward.config.num_experts_per_tok
        losses = [
            segment.trained * formula(tuple(layer[rows] for layer in self.routers), experts, chosen)
            for segment, rows in zip(pack.segments, pack.lineage.split(pack.lengths), strict=True)
        ]
        return self.forward.router_weight * torch.stack(losses).sum()

    @property
    def _targets(self) -> loss.Targets:
        return loss.Targets(self.pack.target_rows, self.pack.labels)

    def _with_head(self, work: Callable[[loss.Head], T]) -> T:
        """Under FSDP, the head's weight is whole only inside the model's forward pass."""
        return inside(self.forward.model, lambda: work(self.forward.head))


def _packed_attention(
    module: Any,
    query: Tensor,  # [1, heads, tokens, width]
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    pack: Pack | None,
    kv_cache: KVCache | None,
    **options: Any,
) -> tuple[Tensor, None]:
    spec = attention_spec(query, options)
    q, k, v = (x.squeeze(0).transpose(0, 1) for x in (query, key, value))
    if pack is None:
        assert kv_cache
        return kv_cache.attend(module, q, k, v, spec)[None], None
    if kv_cache:
        kv_cache.fill(module, k, v, pack)
    return attend(q, k, v, pack, spec)[None], None
