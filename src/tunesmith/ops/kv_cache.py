"""The KV cache for batched generation, with the prompts' common prefix stored once."""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from itertools import islice
from typing import NamedTuple

import torch
from torch import Tensor

from tunesmith.ops.attention import (
    AttentionKernel,
    AttentionSpec,
    PagedAttention,
    attention_weights,
)
from tunesmith.ops.device import send
from tunesmith.ops.indices import Spans
from tunesmith.ops.pack import Pack
from tunesmith.ops.recurrence import State


class _LayerCache(NamedTuple):
    """One layer's cached keys, or its cached values."""

    common: Tensor  # [kv_heads, common, head_dim] the shared prefix
    own: Tensor  # [rows, kv_heads, capacity, head_dim] what follows it


class KVCache:
    """The keys and values of a batch of sequences, one to a row, that decode in step.

    `lengths` are the prompts' lengths, `common` is the length of the prefix that all of them share,
    and `new` is the most tokens to generate. The prefix is stored once, and read once for all rows.
    Each pass's indices are made on the host and sent in one copy, so nothing here waits for a GPU.
    If the attention `kernel` is paged, the layers that it takes store every shared prefix once.
    """

    def __init__(
        self,
        lengths: Sequence[int],
        common: int,
        new: int,
        device: torch.device,
        kernel: AttentionKernel,
    ) -> None:
        self._common, self._capacity, self._device = common, max(lengths) - common + new, device
        self._paged = None
        if isinstance(kernel, PagedAttention):
            self._paged = _PagedCache(kernel, len(lengths), common, self._capacity)
        self._lengths = torch.tensor(lengths)  # [rows] also each active row's next position
        self._offsets = torch.zeros_like(self._lengths)  # from that position to RoPE's
        self._layers: dict[Hashable, list[_LayerCache]] = {}
        self._masks: dict[int | None, Tensor] = {}
        self._states: dict[Hashable, list[State]] = defaultdict(list)  # of a hybrid's mixers
        self._filled = 0

    @property
    def rows(self) -> int:
        """The number of rows that are still being written."""
        return len(self._lengths)

    def begin_prefill(self, pack: Pack, offsets: Sequence[int] = ()) -> Tensor:
        """Take a pack of the next rows' prompts. Returns the place of each one's last token.

        `offsets` move each row's later positions, as after images that M-RoPE counts by their side.
        """
        self._offsets[self._filled :][: len(offsets)] = torch.tensor(offsets)
        lineages = pack.on_host.lineage.split(pack.lengths)
        own = [lineage[self._common :] for lineage in lineages]
        counts = torch.tensor([len(tokens) for tokens in own])
        indices = [
            torch.stack([lineage[-1] for lineage in lineages]),
            lineages[0][: self._common],
            torch.cat(own),
            torch.arange(self._filled, self._filled + len(own)).repeat_interleave(counts),
            torch.cat([torch.arange(len(tokens)) for tokens in own]),
        ]
        last, self._prefix, self._sources, self._rows, self._slots = send(indices, self._device)
        if self._paged:
            self._paged.begin_prefill(self._filled, list(lineages))
        self._filled += len(own)
        return last

    def fill(self, layer: Hashable, key: Tensor, value: Tensor, spec: AttentionSpec) -> None:
        """Prefill one layer with the pack's `key` and `value`, [tokens, kv_heads, head_dim]."""
        if self._paged and self._paged.kernel.takes(key, value, spec):
            self._paged.fill(layer, key, value)
            return
        tensors = (key.to(value.dtype), value)
        if layer not in self._layers:
            self._layers[layer] = [self._allocate(x[self._prefix]) for x in tensors]
        for cached, x in zip(self._layers[layer], tensors, strict=True):
            cached.own[self._rows, :, self._slots] = x[self._sources]

    def add_state(self, mixer: Hashable, state: State) -> None:
        """Take a mixer's state after the next row's prompt."""
        self._states[mixer].append(state)

    def state_of(self, mixer: Hashable) -> State:
        """A mixer's state for all rows, which it moves on by a step."""
        if len(states := self._states[mixer]) > 1:
            states[:] = [State.joined(states)]
        return states[0]

    def begin_step(self, ids: Sequence[int]) -> tuple[Tensor, Tensor]:
        """Take one more token for each row. Returns the tokens and positions, on the device."""
        lengths, self._lengths = self._lengths, self._lengths + 1
        indices = [torch.tensor(ids), lengths, torch.arange(len(ids)), lengths - self._common]
        indices.append(lengths + self._offsets)
        tokens, self._positions, self._rows, self._slots, for_rope = send(indices, self._device)
        self._masks = {}
        if self._paged:
            self._paged.begin_step(lengths)
        return tokens, for_rope

    def attend(
        self, layer: Hashable, query: Tensor, key: Tensor, value: Tensor, spec: AttentionSpec
    ) -> Tensor:
        """Append the step's token to each row, and return its attention output.

        `query` and the result are [rows, heads, head_dim]. `key` and `value` are [rows, kv_heads,
        head_dim].
        """
        if self._paged and layer in self._paged.layers:
            return self._paged.attend(layer, query, key, value, spec)
        (keys, values), (rows, heads, _) = self._layers[layer], key.shape
        place = (self._rows, slice(None), self._slots)
        keys.own[place], values.own[place] = key.to(value.dtype), value

        mask = self._mask(spec.window)
        used = mask.shape[-1] - self._common
        q = query.float().reshape(rows, heads, -1, query.shape[-1])  # grouped by key head
        with torch.autocast(q.device.type, enabled=False):
            on_common = torch.einsum("rhgw,hcw->rhgc", q, keys.common.float())
            products = torch.cat([on_common, q @ keys.own[:rows, :, :used].float().mT], -1)
        weights = attention_weights(products.flatten(1, 2)[:, :, None], mask, spec)
        weights = weights.to(value.dtype).reshape(*q.shape[:3], -1)
        on_common, on_own = weights.split([self._common, used], -1)
        output: Tensor = torch.einsum("rhgc,hcw->rhgw", on_common, values.common)
        output += on_own @ values.own[:rows, :, :used]
        return output.flatten(1, 2)

    def keep(self, going: Sequence[bool]) -> list[int]:
        """Drop the rows for which `going` is false, and return each remaining row's old index.

        The last rows move into the gaps, so that few are copied.
        """
        count = sum(going)
        gaps = [row for row in range(count) if not going[row]]
        movers = [row for row in range(count, len(going)) if going[row]]
        if gaps:
            into, out_of = send([torch.tensor(gaps), torch.tensor(movers)], self._device)
            for cached in (cached for pair in self._layers.values() for cached in pair):
                cached.own[into] = cached.own[out_of]
        moved = dict(zip(gaps, movers, strict=True))
        order = [moved.get(row, row) for row in range(count)]
        self._lengths, self._offsets = self._lengths[order], self._offsets[order]
        if self._paged:
            self._paged.keep(order)
        if self._states and count < len(going):
            (rows,) = send([torch.tensor(order)], self._device)
            for mixer, states in self._states.items():
                states[:] = [self.state_of(mixer).of_rows(rows)]
        return order

    def _allocate(self, prefix: Tensor) -> _LayerCache:
        """A layer's cache with `prefix` [common, kv_heads, head_dim] in it."""
        rows, (_, heads, dim) = len(self._lengths), prefix.shape
        own = prefix.new_zeros(rows, heads, self._capacity, dim)
        return _LayerCache(prefix.transpose(0, 1).contiguous(), own)

    def _mask(self, window: int | None) -> Tensor:
        """The additive mask for the current decoding step, [rows, 1, 1, keys]."""
        if window not in self._masks:
            keys = torch.arange(int(self._lengths.max()), device=self._device)
            distance = self._positions[:, None, None, None] - keys
            masked = (distance < 0) | (distance >= (window or len(keys)))
            zeros = torch.zeros_like(masked, dtype=torch.float32)
            self._masks[window] = zeros.masked_fill_(masked, -torch.inf)
        return self._masks[window]


class _PagedCache:
    """Keys and values with one slot for each token, which all the rows that share it point to.

    Decoding is bound by memory, so the replies to one prompt, or the questions on one passage,
    should read the same keys. Slots that no row points to are never touched, and take no memory.
    """

    def __init__(self, kernel: PagedAttention, rows: int, common: int, capacity: int) -> None:
        self.kernel = kernel
        places = torch.arange(common + capacity)
        self._table = places + (places >= common) * torch.arange(rows)[:, None] * capacity
        self._count = common + rows * capacity
        self.layers: dict[Hashable, list[Tensor]] = {}  # each [slots, kv_heads, head_dim]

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
        if layer not in self.layers:
            self.layers[layer] = [value.new_empty(self._count, *value.shape[1:]) for _ in "kv"]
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
        keys, values = self.layers[layer]
        return self.kernel.attend_spans(query, keys, values, self._spans, spec)

    def keep(self, rows: list[int]) -> None:
        """Go on with only these rows, in this order."""
        self._table = self._table[rows]

    def _store(self, layer: Hashable, key: Tensor, value: Tensor) -> None:
        for slots, x in zip(self.layers[layer], (key, value), strict=True):
            slots.index_copy_(0, self._targets, x.to(slots.dtype))


class JoinedCaches:
    """Several caches as one, for a step of decoding: their rows share each read of the weights."""

    def __init__(self, caches: Sequence[KVCache]) -> None:
        self._caches, self._rows = caches, [cache.rows for cache in caches]

    def begin_step(self, ids: Sequence[int]) -> tuple[Tensor, Tensor]:
        """As `KVCache.begin_step`, for the rows of one cache after those of another."""
        left = iter(ids)
        begun = [cache.begin_step(list(islice(left, cache.rows))) for cache in self._caches]
        return torch.cat([tokens for tokens, _ in begun]), torch.cat([at for _, at in begun])

    def attend(
        self, layer: Hashable, query: Tensor, key: Tensor, value: Tensor, spec: AttentionSpec
    ) -> Tensor:
        """As `KVCache.attend`."""
        parts = zip(self._caches, *(x.split(self._rows) for x in (query, key, value)), strict=True)
        return torch.cat([cache.attend(layer, q, k, v, spec) for cache, q, k, v in parts])
