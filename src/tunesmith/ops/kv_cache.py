"""The keys and values of many sequences that are being continued, a token at a time."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from tunesmith.ops.attention import AttentionSpec, weights_of
from tunesmith.ops.pack import Pack


@dataclass(frozen=True, slots=True)
class _Held:
    """One layer's keys, or its values."""

    common: Tensor  # [heads, common, width]
    own: Tensor  # [rows, heads, room, width]


class KVCache:
    """The tokens that all rows start with are held once, and read once for all of them."""

    def __init__(self, lengths: Sequence[int], common: int, new: int) -> None:
        self._common, self._room = common, max(lengths) - common + new
        self._layers: dict[Hashable, list[_Held]] = {}
        self._masks: dict[int | None, Tensor] = {}
        self._filled = 0
        self.lengths = torch.tensor(lengths)  # of the rows that go on, and so their next positions

    def fill(self, layer: Hashable, key: Tensor, value: Tensor, pack: Pack) -> None:
        """From a pack of the next rows' prompts. Both are [tokens, heads, width]."""
        lineages, tensors = pack.lineage.split(pack.lengths), (key.to(value.dtype), value)
        if layer not in self._layers:
            self._layers[layer] = [
                _Held(
                    x[lineages[0][: self._common]].transpose(0, 1).contiguous(),
                    x.new_zeros(len(self.lengths), x.shape[1], self._room, x.shape[2]),
                )
                for x in tensors
            ]
        for row, lineage in enumerate(lineages, self._filled):
            own = lineage[self._common :]
            for held, x in zip(self._layers[layer], tensors, strict=True):
                held.own[row, :, : len(own)] = x[own].transpose(0, 1)

    def filled(self, pack: Pack) -> None:
        self._filled += len(pack.segments)

    def attend(
        self, layer: Hashable, query: Tensor, key: Tensor, value: Tensor, spec: AttentionSpec
    ) -> Tensor:
        """Add one token to each row. All tensors are [rows, heads, width]."""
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
        self.lengths, self._masks = self.lengths + 1, {}

    def keep(self, going: Sequence[bool]) -> list[int]:
        """The last rows move into the gaps. Returns where each row was before."""
        count = sum(going)
        gaps = [row for row in range(count) if not going[row]]
        movers = [row for row in range(count, len(going)) if going[row]]
        for held in (held for pair in self._layers.values() for held in pair) if gaps else ():
            held.own[gaps] = held.own[movers]
        moved = dict(zip(gaps, movers, strict=True))
        order = [moved.get(row, row) for row in range(count)]
        self.lengths = self.lengths[order]
        return order

    def _mask(self, window: int | None, device: torch.device) -> Tensor:
        """[rows, 1, 1, keys]"""
        if window not in self._masks:
            keys = torch.arange(int(self.lengths.max()) + 1)
            distance = self.lengths[:, None, None, None] - keys
            hidden = (distance < 0) | (distance >= (window or len(keys)))
            self._masks[window] = torch.where(hidden, -torch.inf, 0.0).to(device)
        return self._masks[window]
