"""A paged KV cache for the CPU's attention kernel, which reads keys through a table of slots."""

from collections.abc import Hashable

import torch
from torch import Tensor

from tunesmith.backends.cpu import kernels as cpu_ops
from tunesmith.ops.attention import AttentionSpec
from tunesmith.ops.indices import Spans


class SlotCache:
    """Keys and values with one slot for each token, which all the rows that share it point to.

    Decoding is bound by memory, so the replies to one prompt, or the questions on one passage,
    should read the same keys. Slots that no row points to are never touched, and take no memory.
    """

    def __init__(self, rows: int, common: int, capacity: int) -> None:
        places = torch.arange(common + capacity)
        self._table = places + (places >= common) * torch.arange(rows)[:, None] * capacity
        self._count = common + rows * capacity
        self._layers: dict[Hashable, list[Tensor]] = {}  # each [slots, kv_heads, head_dim]

    def __contains__(self, layer: Hashable) -> bool:
        return layer in self._layers

    def begin_prefill(self, first_row: int, lineages: list[Tensor]) -> None:
        """Take a pack's prompts, each as its tokens' places in the pack, from `first_row` on."""
        rows = [self._table[row, : len(own)] for row, own in enumerate(lineages, first_row)]
        tokens = torch.cat(lineages)
        self._targets = torch.zeros(int(tokens.max()) + 1, dtype=torch.long)
        self._targets.scatter_reduce_(0, tokens, torch.cat(rows), "amin", include_self=False)
        for slots, own in zip(rows, lineages, strict=True):
            slots.copy_(self._targets[own])

    def fill(self, layer: Hashable, key: Tensor, value: Tensor) -> None:
        """Prefill one layer with the pack's `key` and `value`, [tokens, kv_heads, head_dim]."""
        if layer not in self._layers:
            self._layers[layer] = [value.new_empty(self._count, *value.shape[1:]) for _ in "kv"]
        self._store(layer, key[: len(self._targets)], value[: len(self._targets)])

    def begin_step(self, positions: Tensor) -> None:
        """Take one more token for each row, at its place in `positions`."""
        self._targets = self._table.gather(1, positions[:, None])[:, 0]
        is_seen = torch.arange(self._table.shape[1]) <= positions[:, None]
        seen = self._table[is_seen].split((positions + 1).tolist())
        self._spans = Spans.of([1] * len(seen), list(seen))

    def attend(
        self, layer: Hashable, query: Tensor, key: Tensor, value: Tensor, spec: AttentionSpec
    ) -> Tensor:
        """Store the step's token for each row, and return its attention output."""
        self._store(layer, key, value)
        keys, values = self._layers[layer]
        return cpu_ops.attend_spans(query, keys, values, self._spans, spec)

    def keep(self, rows: list[int]) -> None:
        """Go on with only these rows, in this order."""
        self._table = self._table[rows]

    def _store(self, layer: Hashable, key: Tensor, value: Tensor) -> None:
        for slots, x in zip(self._layers[layer], (key, value), strict=True):
            slots.index_copy_(0, self._targets, x.to(slots.dtype))
