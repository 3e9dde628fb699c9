"""The KV cache for batched generation, with the prompts' common prefix stored once."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from tunesmith.ops.attention import AttentionSpec, weights_of
from tunesmith.ops.pack import Pack


@dataclass(frozen=True, slots=True)
class _LayerCache:
    """One layer's cached keys, or its cached values."""

    common: Tensor  # [kv_heads, common, head_dim] the shared prefix
    own: Tensor  # [rows, kv_heads, capacity, head_dim] what follows it


class KVCache:
    """The keys and values of a batch of sequences, one to a row, that decode in step.

    `lengths` are the prompts' lengths, `common` is the length of the prefix that all of them share,
    and `new` is the most tokens to generate. The prefix is stored once, and read once for all rows.
    """

    def __init__(self, lengths: Sequence[int], common: int, new: int) -> None:
        self._common, self._capacity = common, max(lengths) - common + new
        self._layers: dict[Hashable, list[_LayerCache]] = {}
        self._masks: dict[int | None, Tensor] = {}
        self._filled = 0
        self.lengths = torch.tensor(lengths)  # [rows] also each active row's next position

    def fill(self, layer: Hashable, key: Tensor, value: Tensor, pack: Pack) -> None:
        """Prefill one layer from a pack of the next rows' prompts.

        `key` and `value` are [tokens, kv_heads, head_dim].
        """
        lineages, tensors = pack.lineage.split(pack.lengths), (key.to(value.dtype), value)
        if layer not in self._layers:
            self._layers[layer] = [
                _LayerCache(
                    x[lineages[0][: self._common]].transpose(0, 1).contiguous(),
                    x.new_zeros(len(self.lengths), x.shape[1], self._capacity, x.shape[2]),
                )
                for x in tensors
            ]
        for row, lineage in enumerate(lineages, self._filled):
            own = lineage[self._common :]
            for cached, x in zip(self._layers[layer], tensors, strict=True):
                cached.own[row, :, : len(own)] = x[own].transpose(0, 1)

    def filled(self, pack: Pack) -> None:
        """Move on to the next rows, once every layer has been prefilled from `pack`."""
        self._filled += len(pack.segments)

    def attend(
        self, layer: Hashable, query: Tensor, key: Tensor, value: Tensor, spec: AttentionSpec
    ) -> Tensor:
        """Append one token to each row, and return its attention output.

        `query` and the result are [rows, heads, head_dim]. `key` and `value` are [rows, kv_heads,
        head_dim].
        """
        (keys, values), (rows, heads, _) = self._layers[layer], key.shape
        mask = self._mask(spec.window, query.device)
        used = mask.shape[-1] - self._common
        place = (torch.arange(rows), slice(None), self.lengths - self._common)
        keys.own[place], values.own[place] = key.to(value.dtype), value

        q = query.to(value.dtype).reshape(rows, heads, -1, query.shape[-1])  # grouped by key head
        scores = [torch.einsum("rhgw,hcw->rhgc", q, keys.common), q @ keys.own[:rows, :, :used].mT]
        weights = weights_of(torch.cat(scores, -1).flatten(1, 2)[:, :, None], mask, spec)
        weights = weights.to(value.dtype).reshape(*q.shape[:3], -1)
        on_common, on_own = weights.split([self._common, used], -1)
        output: Tensor = torch.einsum("rhgc,hcw->rhgw", on_common, values.common)
        output += on_own @ values.own[:rows, :, :used]
        return output.flatten(1, 2)

    def stepped(self) -> None:
        """Advance every row by one position, once every layer has attended."""
        self.lengths, self._masks = self.lengths + 1, {}

    def keep(self, going: Sequence[bool]) -> list[int]:
        """Drop the rows for which `going` is false, and return each remaining row's old index.

        The last rows move into the gaps, so that few are copied.
        """
        count = sum(going)
        gaps = [row for row in range(count) if not going[row]]
        movers = [row for row in range(count, len(going)) if going[row]]
        for cached in (cached for pair in self._layers.values() for cached in pair) if gaps else ():
            cached.own[gaps] = cached.own[movers]
        moved = dict(zip(gaps, movers, strict=True))
        order = [moved.get(row, row) for row in range(count)]
        self.lengths = self.lengths[order]
        return order

    def _mask(self, window: int | None, device: torch.device) -> Tensor:
        """The additive mask for the current decoding step, [rows, 1, 1, keys]."""
        if window not in self._masks:
            keys = torch.arange(int(self.lengths.max()) + 1)
            distance = self.lengths[:, None, None, None] - keys
            masked = (distance < 0) | (distance >= (window or len(keys)))
            self._masks[window] = torch.where(masked, -torch.inf, 0.0).to(device)
        return self._masks[window]
