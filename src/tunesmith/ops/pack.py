"""The Pack: token sequences laid end to end for one forward pass, with no padding."""

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional as F

from tunesmith.ops.device import send, traits_of
from tunesmith.ops.indices import Spans, Targets
from tunesmith.ops.outputs import TopK
from tunesmith.ops.sequence import TokenSequence


@dataclass(frozen=True, slots=True)
class Segment:
    """One sequence in a pack: `inherited` tokens that are there already, then its `own`."""

    inherited: int
    own: int
    trained: int  # its number of targets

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
    owners: Tensor  # [targets] the number of each one's segment; it stays on the host
    spans: Spans  # `lineage` again, as attention kernels take it
    targets: Targets  # `target_rows` and `labels` again, as the fused losses take them
    sequences: tuple[TokenSequence, ...] = ()  # what it was made of, one for each segment
    origin: "Pack | None" = None  # if this is a copy on a device, the pack on the host
    lanes: tuple["Pack", ...] = ()  # the same sequences, in that order, divided among XLA's chips
    # What attention derives from the tree: made by the first layer, and used by all.
    masks: dict[Hashable, Any] = field(default_factory=dict)

    @classmethod
    def of(cls, sequences: Sequence[TokenSequence], longest: float = math.inf) -> Self:
        """Pack sequences. Each inherits what it shares with the one before, so sort them first.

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
            segments.append(Segment(inherited, own, len(trained)))
            lineages.append(lineage)
            rows.append(lineage[trained])
            labels.append(sequence.ids[trained + 1])
            size += own
        target_rows, order = _joined(rows).sort(stable=True)
        ordered_labels = _joined(labels)[order]
        return cls(
            ids=_joined(ids),
            positions=_joined(positions),
            segments=tuple(segments),
            sequences=tuple(sequences),
            lineage=_joined(lineages),
            target_rows=target_rows,
            labels=ordered_labels,
            owners=_joined([np.full(len(part), i) for i, part in enumerate(labels)])[order],
            spans=Spans.of([one.own for one in segments], list(map(torch.from_numpy, lineages))),
            targets=Targets.of(target_rows, ordered_labels),
        )

    @classmethod
    def following(
        cls, sequences: Sequence[TokenSequence], inherited: Sequence[NDArray[np.integer]]
    ) -> Self:
        """A pack of prompts, in which each sequence's first tokens are at the given places.

        A place past the pack's end is that of a key from the KV cache. A prompt's one target is the
        token after it, whose label is not known.
        """
        pairs = list(zip(sequences, map(len, inherited), strict=True))
        own = [len(sequence) - known for sequence, known in pairs]
        places = np.split(np.arange(sum(own)), np.cumsum(own[:-1], dtype=int))
        lineages = [_joined(parts) for parts in zip(inherited, places, strict=True)]
        last, unknown = torch.tensor(own).cumsum(0) - 1, torch.zeros(len(own), dtype=torch.long)
        return cls(
            ids=_joined([sequence.ids[known:] for sequence, known in pairs]),
            positions=_joined([np.arange(known, len(sequence)) for sequence, known in pairs]),
            segments=tuple(Segment(known, len(sequence) - known, 1) for sequence, known in pairs),
            sequences=tuple(sequences),
            lineage=torch.cat(lineages),
            target_rows=last,
            labels=unknown,
            owners=torch.arange(len(own)),
            spans=Spans.of(own, lineages),
            targets=Targets.of(last, unknown),
        )

    @classmethod
    def empty(cls) -> Self:
        """A pack with no targets, for a worker that must run a pass only because the others do."""
        return cls.of([TokenSequence(np.zeros(2, np.int32), np.zeros(2, bool))])

    @property
    def lengths(self) -> list[int]:
        """The length of each sequence, inherited tokens included."""
        return [segment.length for segment in self.segments]

    @property
    def on_host(self) -> "Pack":
        """This pack with its tensors on the host, where reading them waits for no device."""
        return self.origin or self

    def to(self, device: torch.device) -> Self:
        """A copy of a pack on the host, whose tensors go to `device` together.

        If the device pads packs, only the model sees that. An objective's part of the pack stays on
        the host, where its shapes compile nothing: the `labels`, and all that the methods return.
        """
        traits = traits_of(device)
        if traits.has_fixed_shapes:  # it goes as a Grid, which is laid out on the host
            return self
        if not traits.pads_packs:
            return self.sent_to(device)
        padded = self._padded(*map(traits.padded_size, (len(self.ids), len(self.labels))))
        return replace(padded.sent_to(device), labels=self.labels, sequences=self.sequences)

    def _padded(self, tokens: int, targets: int) -> Self:
        """A copy of that size, with a filler as its last sequence, and a row for each target."""
        size, missing = len(self.ids), tokens - len(self.ids)
        # Repeats of the first token at position 0 overflow only if the pack itself does.
        ids = np.full(missing, max(0, int(self.ids[0])), np.int32)
        filler = [TokenSequence(ids, np.zeros(missing, bool))] if missing else []
        segments = (*self.segments, *(Segment(0, missing, 0) for _ in filler))
        is_cached = self.lineage >= size
        lineage = torch.cat([self.lineage + missing * is_cached, torch.arange(size, tokens)])
        lineages = list(lineage.split([segment.length for segment in segments]))
        rows = F.pad(self.target_rows, (0, targets - len(self.labels)), value=tokens - 1)
        labels = F.pad(self.labels, (0, targets - len(self.labels)))
        return replace(
            self,
            ids=_joined([self.ids.numpy(), ids]),
            positions=F.pad(self.positions, (0, missing)),
            segments=segments,
            sequences=(*self.sequences, *filler),
            lineage=lineage,
            target_rows=rows,
            labels=labels,
            spans=Spans.of([segment.own for segment in segments], lineages),
            targets=replace(Targets.one_each(labels), sources=rows),
        )

    def sent_to(self, device: torch.device) -> Self:
        """A copy on `device`, which is never padded."""
        groups = [_tensors_of(x) for x in (self, self.spans, self.targets)]
        del groups[0]["owners"]
        sent = iter(send([tensor for group in groups for tensor in group.values()], device))
        moved: list[dict[str, Any]] = [dict(zip(group, sent, strict=False)) for group in groups]
        own, spans, targets = moved
        derived: dict[str, Any] = {
            "spans": replace(self.spans, **spans),
            "targets": replace(self.targets, **targets),
        }
        return replace(self, **own, **derived, origin=self, masks={})

    def pad(self, values: Tensor) -> Tensor:
        """An objective's `values` [targets, ...] on the model's device, with 0 for any padding."""
        if missing := len(self.target_rows) - len(values):
            values = torch.cat([values, values.new_zeros(missing, *values.shape[1:])])
        return values.to(self.ids.device)

    def unpad(self, values: Tensor) -> Tensor:
        """The inverse of `pad`. A scalar only moves to the objective's device."""
        values = values.to(self.labels.device)
        is_padded = values.ndim and len(values) > len(self.labels)
        return values[: len(self.labels)] if is_padded else values

    def weights(self, own: Tensor | None = None) -> Tensor | None:
        """What each of `target_rows` counts for: its `own` weight or else 1, and padding for 0."""
        if own is None and traits_of(self.ids.device).pads_packs:
            own = torch.ones(len(self.labels))
        return own if own is None else self.pad(own)

    def carrying(self, **values: Sequence[Any]) -> Self:
        """A copy with these fields set on its sequences. Each list has one value for each."""
        sequences = (
            replace(sequence, **{name: column[place] for name, column in values.items()})
            for place, sequence in enumerate(self.sequences)
        )
        return replace(self, sequences=tuple(sequences))

    def tensor(self, values: Sequence[float], dtype: torch.dtype = torch.float32) -> Tensor:
        """The numbers as a tensor on the device of the `labels`."""
        return send([torch.tensor(values, dtype=dtype)], self.labels.device)[0]

    def at_targets(self, values: Sequence[float]) -> Tensor:
        """One number for each sequence, repeated at each of its targets, as [targets]."""
        repeated = torch.tensor(values, dtype=torch.float32)[self.owners]
        return send([repeated], self.labels.device)[0]

    def sum_by_sequence(self, values: Tensor) -> Tensor:
        """Each sequence's sum of `values` [targets]. A GPU's `index_add` is not deterministic."""
        (owners,) = send([self.owners], values.device)
        is_own = owners == torch.arange(len(self.sequences), device=values.device)[:, None]
        return torch.where(is_own, values, 0).sum(1)

    def split(self, values: Tensor) -> list[Tensor]:
        """Each sequence's part of `values` [targets, ...]."""
        (order,) = send([self.owners.argsort(stable=True)], values.device)
        parts = values[order].split([segment.trained for segment in self.segments])
        return list(parts[: len(self.sequences)])

    def join(self, parts: Sequence[Tensor]) -> Tensor:
        """The inverse of `split`."""
        (order,) = send([self.owners.argsort(stable=True).argsort()], parts[0].device)
        return torch.cat(list(parts))[order]

    def teacher(self) -> TopK:
        """The predictions that its sequences carry, at its targets and on its device."""
        parts = [sequence.teacher for sequence in self.sequences if sequence.teacher]
        ids = self.join([part.ids for part in parts])
        logprobs = self.join([part.logprobs for part in parts])
        sent = send([ids.flatten(), logprobs.flatten()], self.labels.device)
        return TopK(sent[0].view(ids.shape), sent[1].view(logprobs.shape), parts[0].vocabulary)


def _joined(arrays: Sequence[NDArray[np.integer]]) -> Tensor:
    return torch.from_numpy(np.concatenate(arrays, dtype=np.int64))


def _tensors_of(record: Any) -> dict[str, Tensor]:
    values = {field.name: getattr(record, field.name) for field in fields(record)}
    return {name: value for name, value in values.items() if isinstance(value, Tensor)}
