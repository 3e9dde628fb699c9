"""The two ways from a pack to its loss: the tuned path, and stock transformers."""

import sys
from abc import ABC, abstractmethod
from dataclasses import replace
from typing import Any, ClassVar, NamedTuple

import torch
import transformers
from torch import Tensor
from torch.nn import functional as F

from tunesmith.hardware.devices import Compute
from tunesmith.hardware.matmul import BACKENDS
from tunesmith.models.build import quietly
from tunesmith.models.layers import adapter_disabled, fuse_norms, linear_layers, swap_linear
from tunesmith.models.weights.sharding import inside
from tunesmith.ops.attention import AttentionSpec, attend
from tunesmith.ops.kv_cache import KVCache
from tunesmith.ops.loss import (
    Head,
    logits_of,
    picked,
    summed_divergence,
    summed_loss,
    target_scores,
)
from tunesmith.ops.pack import Pack

_ATTENTION = "tunesmith"


class Losses(NamedTuple):
    """Sums over a pack's targets."""

    tokens: Tensor
    balance: Tensor | float = 0.0  # each sequence's expert-balancing loss, once for each target


class Forward(ABC):
    name: ClassVar[str]

    def __init__(self, model: Any, compute: Compute) -> None:
        self.model, self.compute = model, compute
        self.config = model.config.get_text_config(decoder=True)

    def losses(self, pack: Pack, anchoring: bool = False) -> Losses:
        """`pack` is on the model's device. Only an adapter has a base for `anchoring` to."""
        with quietly(), self.compute.autocast():
            return self._losses(pack if anchoring else replace(pack, anchors=None))

    @torch.no_grad()
    def scores(self, pack: Pack) -> tuple[Tensor, Tensor]:
        """Each target's log-probability, and what greedy decoding would write in its place."""
        with quietly(), self.compute.autocast():
            return self._scores(pack)

    def engage(self) -> None:  # noqa: B027
        """Undo `release`."""

    def release(self) -> None:  # noqa: B027
        """Leave the model fit for `generate` again."""

    @abstractmethod
    def _losses(self, pack: Pack) -> Losses: ...

    @abstractmethod
    def _scores(self, pack: Pack) -> tuple[Tensor, Tensor]: ...

    @property
    def _balance_weight(self) -> float:
        return getattr(self.config, "router_aux_loss_coef", None) or 0.0


class PlainForward(Forward):
    """The model's own forward pass. It cannot keep sequences apart, so a pack holds one."""

    name = "plain"

    def _losses(self, pack: Pack) -> Losses:
        (segment,) = pack.segments
        output = self.model(input_ids=pack.ids[None], use_cache=False)
        logits = output.logits[0, pack.target_rows].float()
        if pack.anchors:
            with adapter_disabled(self.model):
                base = self.model(input_ids=pack.ids[None], use_cache=False).logits
        if pack.anchors and segment.is_anchor:
            p, q = (x.float().log_softmax(-1) for x in (logits, base[0, pack.target_rows]))
            tokens = ((p.exp() - q.exp()) * (p - q)).sum()
        else:
            tokens = F.cross_entropy(logits, pack.labels, reduction="sum")
        if (balance := getattr(output, "aux_loss", None)) is None:
            return Losses(tokens)
        return Losses(tokens, self._balance_weight * segment.trained * balance)

    def _scores(self, pack: Pack) -> tuple[Tensor, Tensor]:
        output = self.model(input_ids=pack.ids[None], use_cache=False)
        logits = output.logits[0, pack.target_rows].float()
        return picked(logits, torch.arange(len(logits), device=logits.device), pack.labels)


class PackedForward(Forward):
    """No padding, shared prefixes computed once, and logits only where there is a target."""

    name = "tuned"

    def __init__(self, model: Any, compute: Compute) -> None:
        super().__init__(model, compute)
        self._matmul = BACKENDS[compute.matmul]
        if compute.matmul != "torch":
            for name in linear_layers(model):
                swap_linear(model, name, self._matmul)
        if compute.precision == "fp32":
            fuse_norms(model)
        self._family = sys.modules[type(model).__module__]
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
        """The logits that follow each sequence."""
        last = pack.lineage[torch.tensor(pack.lengths).cumsum(0) - 1]
        logits = inside(self.model, lambda: self._read(pack.ids, pack.positions, pack, cache, last))
        cache.filled(pack)
        return logits

    @torch.no_grad()
    def read_next(self, ids: Tensor, cache: KVCache) -> Tensor:
        """The logits that follow one more token in each of the cache's rows."""
        ids, positions = ids.to(self.compute.device), cache.lengths.to(self.compute.device)
        logits = inside(self.model, lambda: self._read(ids, positions, None, cache, slice(None)))
        cache.stepped()
        return logits

    def _read(
        self,
        ids: Tensor,
        positions: Tensor,
        pack: Pack | None,
        cache: KVCache,
        rows: Tensor | slice,
    ) -> Tensor:
        with quietly(), self.compute.autocast():
            hidden = self._forward(ids, positions, pack, cache).last_hidden_state[0]
        return logits_of(hidden[rows], head_of(self.model), self._matmul, self.compute.dtype)

    def _losses(self, pack: Pack) -> Losses:
        return inside(self.model, lambda: self._packed_losses(pack))

    def _scores(self, pack: Pack) -> tuple[Tensor, Tensor]:
        return inside(self.model, lambda: self._packed_scores(pack))

    def _packed_losses(self, pack: Pack) -> Losses:
        head, how = head_of(self.model), (self._matmul, self.compute.dtype)
        if anchors := pack.anchors:  # first, while no activations are held
            with adapter_disabled(self.model):
                base = self._forward(anchors.ids, anchors.positions, anchors).last_hidden_state[0]
        output = self._forward(pack.ids, pack.positions, pack)
        hidden = output.last_hidden_state[0]
        tokens = summed_loss(hidden, head, pack.without_anchors() if anchors else pack, *how)
        if anchors:
            ours, theirs = (
                hidden[pack.rows_by_sequence(True)],
                base[anchors.rows_by_sequence(False)],
            )
            tokens = tokens + summed_divergence(ours, theirs, head, *how)
        if not (routers := getattr(output, "router_logits", None)):
            return Losses(tokens)
        return Losses(tokens, self._balance_weight * self._balance(routers, pack))

    def _packed_scores(self, pack: Pack) -> tuple[Tensor, Tensor]:
        hidden = self._forward(pack.ids, pack.positions, pack).last_hidden_state[0]
        return target_scores(hidden, head_of(self.model), pack, self._matmul, self.compute.dtype)

    def _forward(
        self, ids: Tensor, positions: Tensor, pack: Pack | None, cache: KVCache | None = None
    ) -> Any:
        return self.model.base_model(
            input_ids=ids[None],
            position_ids=positions[None],
            use_cache=False,
            pack=pack,
            rows=cache,
        )

    def _balance(self, routers: tuple[Tensor, ...], pack: Pack) -> Tensor:
        """The family's own formula, on each sequence alone, so that packing cannot matter."""
        formula = self._family.load_balancing_loss_func
        experts, chosen = routers[0].shape[-1], self.config.num_experts_per_tok
        losses = [
            segment.trained * formula(tuple(layer[rows] for layer in routers), experts, chosen)
            for segment, rows in zip(pack.segments, pack.lineage.split(pack.lengths), strict=True)
        ]
        return torch.stack(losses).sum()


def head_of(model: Any) -> Head:
    layer, config = model.get_output_embeddings(), model.config.get_text_config(decoder=True)
    multiplier = getattr(config, "logit_scale", None) or 1.0  # Cohere
    divisor = getattr(config, "logits_scaling", None) or 1.0  # Granite
    softcap = getattr(config, "final_logit_softcapping", None)  # Gemma
    return Head(layer.weight, layer.bias, multiplier / divisor, softcap)


def attention_spec(query: Tensor, options: dict[str, Any]) -> AttentionSpec:
    """transformers makes no mask for a function that it does not know, so the window is ours."""
    scaling = options.get("scaling")
    return AttentionSpec(
        scale=query.shape[-1] ** -0.5 if scaling is None else scaling,
        window=options.get("sliding_window"),
        softcap=options.get("softcap"),
        sinks=options.get("s_aux"),
    )


def rope_thresholds(config: transformers.PreTrainedConfig) -> tuple[int, ...]:
    """Lengths past which RoPE changes for every token in a forward pass."""
    rope = getattr(config, "rope_parameters", None) or {}
    kinds = [rope, *(value for value in rope.values() if isinstance(value, dict))]
    long = (kind for kind in kinds if kind.get("rope_type") == "longrope")
    return tuple(sorted({kind["original_max_position_embeddings"] for kind in long}))


def _packed_attention(
    module: Any,
    query: Tensor,  # [1, heads, tokens, width]
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    pack: Pack | None,
    rows: KVCache | None,
    **options: Any,
) -> tuple[Tensor, None]:
    spec = attention_spec(query, options)
    q, k, v = (x.squeeze(0).transpose(0, 1) for x in (query, key, value))
    if pack is None:
        assert rows
        return rows.attend(module, q, k, v, spec)[None], None
    if rows:
        rows.fill(module, k, v, pack)
    return attend(q, k, v, pack, spec)[None], None
