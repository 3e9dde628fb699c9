"""The paged KV cache on the device: a slot for each token, and a lane for each running sequence.

A lane is a row of the table, which lists a sequence's slots, and a row of each mixer's state in a
hybrid. Sequences with a common prefix list the same slots. The host decides who gets which slot.
Slot 0 and lane 0 belong to whatever pads a decoding step or a pack to a fixed shape.
"""

from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from tunesmith.ops.attention import AttentionSpec, PagedKernel, Places
from tunesmith.ops.device import send, traits_of
from tunesmith.ops.pack import Pack
from tunesmith.ops.sequence import TokenSequence


class Prompt(NamedTuple):
    """A sequence to prefill."""

    ids: Sequence[int]
    slots: Sequence[int]  # of each id
    known: int  # its first tokens, which are cached or are computed for an earlier prompt
    lane: int


class KVCache:
    """Each layer's keys and values. A layer's memory is allocated when it is first prefilled.

    On a CPU, slots that were never written take no memory.
    """

    def __init__(
        self, slots: int, lanes: int, longest: int, device: torch.device, kernel: PagedKernel
    ) -> None:
        """There is room for that many `slots` and `lanes`, which count from 1."""
        self.table = torch.zeros(lanes + 1, longest, dtype=torch.int32, device=device)
        self._slots, self._kernel = slots + 1, kernel
        self._layers: dict[Hashable, list[Tensor]] = {}  # each [slots, kv_heads, head_dim]
        self._states: dict[Hashable, Tensor] = {}  # with a row for each lane

    def begin_prefill(self, prompts: Sequence[Prompt]) -> Pack:
        """The pack of the tokens to compute, on the host. Its keys go on with the cached ones."""
        slots = [np.asarray(prompt.slots) for prompt in prompts]
        new = np.concatenate([own[p.known :] for own, p in zip(slots, prompts, strict=True)])
        cached = np.setdiff1d(np.concatenate(slots), new)
        distinct, key_of = np.unique(np.r_[new, cached], return_index=True)
        inherited = [
            key_of[distinct.searchsorted(own[: p.known])]
            for own, p in zip(slots, prompts, strict=True)
        ]
        sequences = [np.array(prompt.ids, np.int32) for prompt in prompts]
        untrained = [TokenSequence(ids, np.zeros(len(ids), bool)) for ids in sequences]
        width = self.table.shape[1]
        places = [p.lane * width + np.arange(len(p.slots)) for p in prompts]
        size = traits_of(self.table.device).padded_size
        lanes = np.array([prompt.lane for prompt in prompts] + [0] * (size(len(new)) > len(new)))
        new, *table = (
            np.pad(x, (0, size(len(x)) - len(x)))
            for x in (new, np.concatenate(places), np.concatenate(slots))
        )
        cached = np.resize(cached, size(len(cached)))  # repeats, since slot 0 may hold NaN
        indices = [new, cached, lanes, *table]
        on_host = [torch.from_numpy(x).long() for x in indices]
        self._new, self._cached, self._lanes, at, listed = send(on_host, self.table.device)
        # Nothing here uses `index_copy_`, which on MPS visits all of the tensor that it writes to.
        self.table.view(-1)[at] = listed.int()
        return Pack.following(untrained, inherited)

    def prefill(self, layer: Hashable, key: Tensor, value: Tensor) -> list[Tensor]:
        """Store the pack's `key` and `value`, and return them with the cached ones behind them."""
        new = (key.to(value.dtype), value)
        if layer not in self._layers:
            self._layers[layer] = [x.new_empty(self._slots, *x.shape[1:]) for x in new]
        extended = []
        for stored, x in zip(self._layers[layer], new, strict=True):
            stored[self._new] = x
            has_more = len(self._cached)
            extended.append(torch.cat([x, stored.index_select(0, self._cached)]) if has_more else x)
        return extended

    def begin_step(self, lanes: Tensor, positions: Tensor, width: int) -> None:
        """Take the lanes of a decoding step, whose new slots are in the table. See `Places`."""
        self.places, self._lanes = Places(self.table, lanes, positions, width), lanes

    def attend(
        self, layer: Hashable, query: Tensor, key: Tensor, value: Tensor, spec: AttentionSpec
    ) -> Tensor:
        """Store the step's token for each row, and return its attention output."""
        keys, values = self._layers[layer]
        return self._kernel(query, key, value, keys, values, self.places, spec)

    def state_of(self, key: Hashable) -> Tensor:
        """A copy of one of a mixer's states, for the rows of this step."""
        return self._states[key].index_select(0, self._lanes)

    def keep_state(self, key: Hashable, state: Tensor) -> None:
        """Store a mixer's state, which has a row for each prompt of the pack or row of the step."""
        if key not in self._states:
            self._states[key] = state.new_zeros(len(self.table), *state.shape[1:])
        self._states[key][self._lanes] = state.to(self._states[key].dtype)

    @contextmanager
    def on_trial(self, lanes: Tensor) -> Iterator[None]:
        """Afterwards, a step on these lanes can run again. Keys it merely writes a second time."""
        tensors = list(self._states.values())
        saved = [x.index_select(0, lanes) for x in tensors]
        try:
            yield
        finally:
            for stored, x in zip(tensors, saved, strict=True):
                stored[lanes] = x
