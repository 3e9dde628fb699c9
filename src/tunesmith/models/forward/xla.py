"""The path for XLA: every shape is fixed, and the compiler does its own fusing."""

from typing import Any

import torch
import transformers
from torch import Tensor

from tunesmith.hardware import xla
from tunesmith.hardware.devices import Compute
from tunesmith.models.build import quietly
from tunesmith.models.forward.paths import Forward, Losses, attention_spec, head_of
from tunesmith.models.layers import adapter_disabled
from tunesmith.ops.grid import Grid
from tunesmith.ops.pack import Pack

_ATTENTION = "tunesmith-grid"


class XlaForward(Forward):
    name = "grid"

    def __init__(self, model: Any, compute: Compute) -> None:
        super().__init__(model, compute)
        transformers.AttentionInterface.register(_ATTENTION, _grid_attention)
        with quietly():
            model.set_attn_implementation(_ATTENTION)

    def _losses(self, pack: Pack) -> Losses:
        grid = self._grid(pack)
        log_probs = self._log_probs(grid)
        losses = -log_probs.gather(-1, grid.labels[..., None])[..., 0]
        if pack.anchors:
            with adapter_disabled(self.model):
                base = self._log_probs(grid)
            divergence = ((log_probs.exp() - base.exp()) * (log_probs - base)).sum(-1)
            losses = torch.where(grid.is_anchored, divergence, losses)
        return Losses((losses * grid.is_target).sum())

    def _scores(self, pack: Pack) -> tuple[Tensor, Tensor]:
        grid = self._grid(pack)
        log_probs = self._log_probs(grid)
        found = (log_probs.gather(-1, grid.labels[..., None])[..., 0], log_probs.argmax(-1))
        xla.settle(self.compute.device)
        # The lanes and the pack have their targets in one order when it is by sequence.
        own_order = pack.owners.argsort(stable=True).argsort()
        orders = [lane.owners.argsort(stable=True) for lane in pack.lanes or [pack]]
        chances, likeliest = (
            torch.cat([row[order] for row, order in zip(xla.to_host(x), orders, strict=False)])
            for x in found
        )
        return chances[own_order], likeliest[own_order]

    def _grid(self, pack: Pack) -> Grid:
        device = self.compute.device
        lanes = xla.chips() if device.type == "xla" else max(1, len(pack.lanes))
        return Grid.of(pack.lanes or [pack], lanes).placed(lambda x: xla.divide(x.to(device)))

    def _log_probs(self, grid: Grid) -> Tensor:
        hidden = self.model.base_model(
            input_ids=grid.ids, position_ids=grid.positions, use_cache=False, grid=grid
        ).last_hidden_state
        rows = hidden.gather(1, grid.target_rows[..., None].expand_as(hidden))
        head = head_of(self.model)
        logits = self.model.get_output_embeddings()(rows).float() * head.scale
        if head.softcap is not None:
            logits = torch.tanh(logits / head.softcap) * head.softcap
        log_probs: Tensor = logits.log_softmax(-1)
        return log_probs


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
