"""The Pack: token sequences laid end to end for one forward pass, with no padding."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tunesmith.ops.sequence import Role, TokenSequence


@dataclass(frozen=True, slots=True)
class Segment:
    """One sequence in a pack: `inherited` tokens that are there already, then its `own`."""

    inherited: int
    own: int
    trained: int
    is_anchor: bool = False

    @property
    def length(self) -> int:
        return self.inherited + self.own


@dataclass(frozen=True, slots=True)
class Pack:
    """A tree of segments, each of which attends to its ancestors and to itself.

    Packing `abcd`, `abxy` and `pq` computes `ab` once:

        ids        a b c d x y p q
        positions  0 1 2 3 2 3 0 1
        lineage    0 1 2 3 | 0 1 4 5 | 6 7

    so the output at `b` has two targets, `c` and `x`.
    """

    ids: Tensor  # [tokens]
    positions: Tensor  # [tokens]
    segments: tuple[Segment, ...]
    lineage: Tensor  # [sum of lengths] where in `ids` each sequence's tokens are
    target_rows: Tensor  # [targets] the output at this index of `ids`, ascending, ...
    labels: Tensor  # [targets] ... should predict this id
    owners: Tensor  # [targets] the number of each one's segment
    anchors: "Pack | None" = None  # those of its sequences, packed alone for the base model
    lanes: tuple["Pack", ...] = ()  # the same sequences, in that order, divided among chips
    # What attention derives from the tree: made by the first layer, and used by all.
    masks: dict[tuple[int, int, int | None], Tensor] = field(default_factory=dict)

    @classmethod
    def of(cls, sequences: Sequence[TokenSequence], longest: float = math.inf) -> Self:
        """Each sequence inherits what it shares with the one before it, so sort them first.

        In one that is longer than `longest`, the last token is only a label and is not computed.
        """
        ids, positions, segments, lineages, rows, labels = [], [], [], [], [], []
        lineage, size = np.empty(0, np.int64), 0
        for index, sequence in enumerate(sequences):
            length = len(sequence) - (len(sequence) > longest)
            shared = sequence.shared_with(sequences[index - 1]) if index else 0
            inherited = min(shared, length, len(lineage))
            own = length - inherited
            lineage = np.concatenate([lineage[:inherited], np.arange(size, size + own)])
            trained = np.flatnonzero(sequence.trained[1:])
            ids.append(sequence.ids[inherited:length])
            positions.append(np.arange(inherited, length))
            segments.append(Segment(inherited, own, len(trained), bool(sequence.role)))
            lineages.append(lineage)
            rows.append(lineage[trained])
            labels.append(sequence.ids[trained + 1])
            size += own
        target_rows, order = _joined(rows).sort(stable=True)
        anchors = [replace(s, role=Role.TARGET) for s in sequences if s.role]
        return cls(
            anchors=cls.of(anchors, longest) if anchors else None,
            ids=_joined(ids),
            positions=_joined(positions),
            segments=tuple(segments),
            lineage=_joined(lineages),
            target_rows=target_rows,
            labels=_joined(labels)[order],
            owners=_joined([np.full(len(part), i) for i, part in enumerate(labels)])[order],
        )

    @property
    def lengths(self) -> list[int]:
        return [segment.length for segment in self.segments]

    def to(self, device: torch.device) -> Self:
        if device.type == "xla":  # it goes there as a Grid, which is laid out on the host
            return self
        return replace(
            self,
            ids=self.ids.to(device),
            positions=self.positions.to(device),
            lineage=self.lineage.to(device),
            target_rows=self.target_rows.to(device),
            labels=self.labels.to(device),
            anchors=self.anchors and self.anchors.to(device),
            masks={},
        )

    def rows_by_sequence(self, anchored: bool) -> Tensor:
        """The target rows of the anchors or of the others, one sequence after another."""
        order = self.owners.argsort(stable=True)
        return self.target_rows[order[self.are_anchored[order] == anchored]]

    def without_anchors(self) -> Self:
        """The same tokens, with only the other sequences' targets."""
        own = ~self.are_anchored
        targets = {name: getattr(self, name)[own] for name in ("target_rows", "labels", "owners")}
        return replace(self, anchors=None, **targets)

    @property
    def are_anchored(self) -> Tensor:
        return torch.tensor([segment.is_anchor for segment in self.segments])[self.owners]


def _joined(arrays: Sequence[NDArray[np.integer]]) -> Tensor:
    return torch.from_numpy(np.concatenate(arrays, dtype=np.int64))
