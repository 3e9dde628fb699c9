"""The indices that attention and the loss take from a Pack. They are all made on the host."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor


@dataclass(frozen=True, slots=True)
class Spans:
    """Where each sequence's queries and keys are, as variable-length attention kernels take them.

    A sequence that lies wholly inside another has no queries, and is left out.
    """

    query_starts: Tensor  # [sequences + 1] int32: flash attention's `cu_seqlens_q`
    key_starts: Tensor  # [sequences + 1] int32, into `key_rows`
    key_rows: Tensor  # [keys] each sequence's tokens in turn, so a shared prefix is repeated
    query_rows: Tensor  # [tokens] where in `key_rows` each token is as a query
    most_queries: int
    most_keys: int

    @classmethod
    def of(cls, own: list[int], lineages: list[Tensor]) -> Self:
        """The spans of sequences whose last `own` tokens are queries."""
        keys = [lineage for count, lineage in zip(own, lineages, strict=True) if count]
        queries, lengths = [count for count in own if count], [len(lineage) for lineage in keys]
        query_starts = torch.tensor([0, *queries]).cumsum(0, dtype=torch.int32)
        key_starts = torch.tensor([0, *lengths]).cumsum(0, dtype=torch.int32)
        repeated = (key_starts - query_starts)[1:].repeat_interleave(torch.tensor(queries))
        key_rows, query_rows = torch.cat(keys), torch.arange(len(repeated)) + repeated
        return cls(query_starts, key_starts, key_rows, query_rows, max(queries), max(lengths))


class Tree(NamedTuple):
    """A pack's keys as a tree, in which a query sees its own key and that key's ancestors.

    Query `i` belongs to key `i`. Unlike `Spans`, this repeats no shared prefix.
    """

    order: Tensor  # [keys] int32: each one's number in a depth-first walk
    ends: Tensor  # [keys] int32: the first number after those of its descendants
    depths: Tensor  # [keys] int32: how many ancestors it has

    @classmethod
    def of(cls, spans: Spans, keys: int) -> Self:
        """The tree of spans that are on the host."""
        lineages = np.split(spans.key_rows.numpy(), spans.key_starts[1:-1].tolist())
        order, ends, depths = np.zeros((3, keys), np.int32)
        order[:], count = keys, 0  # a key that is only padding comes last
        for lineage in sorted(lineages, key=lambda rows: rows.astype(">i8").tobytes()):
            new = lineage[ends[lineage] == 0]
            order[new] = np.arange(count, count + len(new))
            count += len(new)
            ends[lineage], depths[lineage] = count, np.arange(len(lineage))
        return cls(*map(torch.from_numpy, (order, ends, depths)))

    def sees(self, queries: Any, keys: Any, window: Tensor | int) -> Tensor:
        """Whether each query sees each key. Both are indices, whose results must broadcast."""
        place = self.order[queries]
        is_ancestor = (self.order[keys] <= place) & (place < self.ends[keys])
        return is_ancestor & (self.depths[queries] - window < self.depths[keys])

    def seen_by(
        self, queries: Iterable[slice], size: int, window: int
    ) -> Iterator[tuple[NDArray[np.bool_], NDArray[np.bool_]]]:
        """For each block of `queries`, the blocks of `size` keys that any sees, and that all see.

        The first may have a block too many, and the second a block too few.
        """
        order, ends, depths = (x.numpy() for x in self)
        starts = np.arange(0, len(order), size)
        first, earliest_end, shallowest = np.minimum.reduceat([order, ends, depths], starts, 1)
        last, latest_end, deepest = np.maximum.reduceat([order, ends, depths], starts, 1)
        for rows in queries:
            low, high, reach = order[rows].min(), order[rows].max(), depths[rows] - window
            yield (
                (first <= high) & (low < latest_end) & (reach.min() < deepest),
                (last <= low) & (high < earliest_end) & (reach.max() < shallowest),
            )


@dataclass(frozen=True, slots=True)
class Targets:
    """What a hidden state should predict, row by row. A shared prefix gives one row several."""

    sources: Tensor  # [rows] the tokens whose output has a target, ascending
    starts: Tensor  # [rows + 1] where each of those rows' targets begin
    rows: Tensor  # [targets] the index into `sources`
    labels: Tensor  # [targets]
    host_starts: NDArray[np.int64]  # `starts`, to be read without waiting for the device

    @classmethod
    def of(cls, tokens: Tensor, labels: Tensor) -> Self:
        """Targets in which the output at each of `tokens` (ascending) predicts its label."""
        sources, rows, counts = tokens.unique_consecutive(return_inverse=True, return_counts=True)
        starts = torch.cat([counts.new_zeros(1), counts.cumsum(0)])
        return cls(sources, starts, rows, labels, starts.numpy())

    @classmethod
    def one_each(cls, labels: Tensor) -> Self:
        """Targets in which each row predicts one label. The host does not wait for the device."""
        starts = torch.arange(len(labels) + 1, device=labels.device)
        return cls(starts[:-1], starts, starts[:-1], labels, np.arange(len(starts)))

    def of_rows(self, first: int, count: int) -> slice:
        """The stretch of targets that belong to `count` rows, from `first` on."""
        return slice(int(self.host_starts[first]), int(self.host_starts[first + count]))
