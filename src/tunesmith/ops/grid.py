"""The Grid: a few packs side by side, padded to one of a few sizes, for a compiler."""

from collections.abc import Callable
from dataclasses import dataclass, fields
from typing import Self

import torch
from torch import Tensor
from torch.nn import functional as F

from tunesmith.ops.attention import AttentionSpec, attend_by_hand
from tunesmith.ops.pack import Pack

_SMALLEST = 128


@dataclass(frozen=True, slots=True)
class Grid:
    """Padded packs, one to a chip. A tensor is [lanes, size], and `visible` [lanes, size, size]."""

    ids: Tensor
    positions: Tensor
    visible: Tensor  # whether a query may see a key; padding sees itself alone
    target_rows: Tensor
    labels: Tensor
    targets: Tensor  # each one's number in the pack that the lanes divide, or -1 for padding

    @classmethod
    def of(cls, whole: Pack, lanes: int) -> Self:
        """Lay out a pack's lanes. The size is a power of two, so that a run compiles only a few."""
        packs = whole.lanes or (whole,)
        needed = max(max(len(pack.ids), len(pack.labels)) for pack in packs)
        size = max(_SMALLEST, 1 << (needed - 1).bit_length())

        def padded(rows: list[Tensor], value: int = 0) -> Tensor:
            block = torch.stack([F.pad(row, (0, size - len(row)), value=value) for row in rows])
            return F.pad(block, (0, 0, 0, lanes - len(rows)), value=value)

        # The lanes and the whole pack list their targets in one order when that is by sequence.
        by_sequence = whole.owners.argsort(stable=True).split([len(p.labels) for p in packs])
        targets = [
            numbers[pack.owners.argsort(stable=True).argsort()]
            for numbers, pack in zip(by_sequence, packs, strict=True)
        ]

        visible = torch.eye(size, dtype=torch.bool).repeat(lanes, 1, 1)
        for lane, pack in zip(visible, packs, strict=False):
            for rows in pack.lineage.split(pack.lengths):
                lane[rows[:, None], rows] = torch.ones(
                    len(rows), len(rows), dtype=torch.bool
                ).tril()
        return cls(
            ids=padded([pack.ids for pack in packs]),
            positions=padded([pack.positions for pack in packs]),
            visible=visible,
            target_rows=padded([pack.target_rows for pack in packs]),
            labels=padded([pack.labels for pack in packs]),
            targets=padded(targets, -1),
        )

    def placed(self, place: Callable[[Tensor], Tensor]) -> Self:
        """A copy with `place` applied to each tensor."""
        return type(self)(*(place(getattr(self, field.name)) for field in fields(self)))

    def attend(self, query: Tensor, key: Tensor, value: Tensor, spec: AttentionSpec) -> Tensor:
        """Causal attention within each sequence. All tensors are [lanes, heads, size, width]."""
        seen = self.visible
        if spec.window is not None:
            seen = seen & (self.positions[:, :, None] - self.positions[:, None] < spec.window)
        mask = torch.zeros_like(seen, dtype=value.dtype).masked_fill(~seen, -torch.inf)
        return attend_by_hand(
            query.to(value.dtype), key.to(value.dtype), value, mask[:, None], spec
        )
