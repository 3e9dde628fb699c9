"""The indices that attention and the loss take from a Pack. They are all made on the host."""

from dataclasses import dataclass
from typing import Self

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
