"""The path for XLA: every shape is fixed, and the compiler does its own fusing."""

from dataclasses import dataclass, replace
from typing import Any, Self

import torch
import transformers
from torch import Tensor

from tunesmith.backends import backend_of
from tunesmith.backends.devices import Compute
from tunesmith.backends.xla import Grid
from tunesmith.models.build import quietly
from tunesmith.models.forward.base import Forward, attention_spec, kl_of
from tunesmith.ops.outputs import TopK, top_k_of
from tunesmith.ops.pack import Pack

_ATTENTION = "tunesmith-grid"


class XlaForward(Forward):
    """Runs a pack as a padded Grid, with one lane on each chip."""

    name = "grid"

    def __init__(self, model: Any, compute: Compute) -> None:
        super().__init__(model, compute)
        transformers.AttentionInterface.register(_ATTENTION, _grid_attention)
        with quietly():
            self.decoder.set_attn_implementation(_ATTENTION)

    def _outputs(self, pack: Pack) -> "XlaOutputs":
        device, backend = self.compute.device, self.compute.backend
        layout = Grid.of(pack, backend.chips() or max(1, len(pack.lanes)))
        grid = layout.placed(lambda x: backend.shard(x.to(device)))
        scale, softcap = self.head.shaping
        hidden = self.decoder(
            input_ids=grid.ids, position_ids=grid.positions, use_cache=False, grid=grid
        ).last_hidden_state
        rows = hidden.gather(1, grid.target_rows[..., None].expand_as(hidden))
        logits = self.model.get_output_embeddings()(rows).float() * scale
        if softcap is not None:
            logits = torch.tanh(logits / softcap) * softcap
        return XlaOutputs(logits.log_softmax(-1), grid.labels, layout.targets)


@dataclass(frozen=True, slots=True)
class XlaOutputs:
    """Outputs on a Grid. Targets are chosen by weights of 0 and 1, which changes no shape."""

    log_probs: Tensor  # [lanes, size, vocabulary]
    labels: Tensor  # [lanes, size]
    targets: Tensor  # [lanes, size] on the host: as in the Grid

    def cross_entropy(self, weights: Tensor | None = None) -> Tensor:
        return -(self._picked() * self._on_grid(weights)).sum()

    def logprobs(self) -> Tensor:
        """On the host, where a shape that differs from pack to pack compiles nothing."""
        return self._in_pack_order(self._picked().cpu())

    def kl(self, other: Self | TopK, symmetric: bool = False) -> Tensor:
        if isinstance(other, TopK):
            return other.kl_to(top_k_of(self._on_host(), other.ids, other.vocabulary)).sum()
        divergences = kl_of(self.log_probs, other.log_probs, symmetric)
        return (divergences * self._on_grid()).sum()

    def tempered(self, temperature: float) -> Self:
        return replace(self, log_probs=(self.log_probs / temperature).log_softmax(-1))

    def top_k(self, k: int | Tensor, vocabulary: int) -> TopK:
        return top_k_of(self._on_host().detach(), k, vocabulary)

    def scores(self) -> tuple[Tensor, Tensor]:
        found = (self._picked(), self.log_probs.argmax(-1))
        backend = backend_of(self.labels.device)
        backend.flush()
        chances, likeliest = (self._in_pack_order(backend.to_host(x)) for x in found)
        return chances, likeliest

    def router_loss(self) -> float:
        return 0.0  # the probe keeps experts off this path

    def _on_host(self) -> Tensor:
        return self._in_pack_order(self.log_probs.cpu())

    def _picked(self) -> Tensor:
        return self.log_probs.gather(-1, self.labels[..., None])[..., 0]

    def _on_grid(self, weights: Tensor | None = None) -> Tensor:
        """Each target's weight, which is 1 by default, and 0 for the padding."""
        if weights is None:
            weights = torch.ones(int((self.targets >= 0).sum()))
        padded = torch.cat([weights.detach().cpu().float(), torch.zeros(1)])  # padding is at -1
        return backend_of(self.labels.device).shard(padded[self.targets].to(self.labels.device))

    def _in_pack_order(self, values: Tensor) -> Tensor:
        is_target = self.targets >= 0
        return values[is_target][self.targets[is_target].argsort()]


def _grid_attention(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    grid: Grid,
    **options: Any,
) -> tuple[Tensor, None]:
    return grid.attend(query, key, value, attention_spec(query, options)).transpose(1, 2), None
