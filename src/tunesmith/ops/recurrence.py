"""Recurrent and convolution layers (mixers): their state, their packs, and the delta rule."""

import importlib
import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from tunesmith.ops.device import send
from tunesmith.ops.pack import Pack

# A shared prefix is resumed at a multiple of this, so that sequences which part at nearly the same
# token share one state. The few tokens between go through the mixer again.
STRIDE = 16
STATE_BYTES = 6  # for each value of a state in decoding: fp32, and room for the next step's


@dataclass(slots=True)
class State:
    """One mixer's state, with the methods that a mixer calls on transformers' `Cache`.

    Unlike `Cache` it changes no tensor in place, so gradients flow through it, and several
    sequences can go on from one state.
    """

    convolution: dict[int, Tensor] = field(default_factory=dict)  # [rows, channels, kernel]
    recurrent: dict[int, Tensor] = field(default_factory=dict)  # [rows, ...]

    def copy(self) -> "State":
        return State(dict(self.convolution), dict(self.recurrent))

    @classmethod
    def joined(cls, states: Sequence["State"]) -> "State":
        """One state with the rows of all the `states`."""
        first = states[0]
        return cls(
            {n: torch.cat([state.convolution[n] for state in states]) for n in first.convolution},
            {n: torch.cat([state.recurrent[n] for state in states]) for n in first.recurrent},
        )

    @property
    def tensors(self) -> list[Tensor]:
        return [*self.convolution.values(), *self.recurrent.values()]

    def map(self, change: Callable[[Tensor], Tensor]) -> "State":
        parts = (self.convolution, self.recurrent)
        return State(*({n: change(x) for n, x in part.items()} for part in parts))

    def get_conv_state(self, layer: int, state_idx: int = 0) -> None:
        """Return nothing, or the mixer would update the state in place."""

    def update_conv_state(
        self, inputs: Tensor, layer: int, state_idx: int = 0, *, conv_kernel_size: int
    ) -> Tensor:
        """The inputs, with the last few of the piece before in front of them."""
        if (before := self.convolution.get(state_idx)) is not None:
            inputs = torch.cat([before, inputs], -1)
        self.convolution[state_idx] = F.pad(inputs, (conv_kernel_size - inputs.shape[-1], 0))
        return inputs

    def get_recurrent_state(self, layer: int, state_idx: int = 0) -> Tensor | None:
        return self.recurrent.get(state_idx)

    def update_recurrent_state(
        self, state: Tensor, layer: int, state_idx: int = 0, **_: Any
    ) -> None:
        self.recurrent[state_idx] = state

    def get_recurrent_states_to_keep(self, layer: int) -> int:
        return 0


class Piece(NamedTuple):
    """A stretch of one sequence. A state is known by the pack's row of the token before it."""

    length: int
    new: int  # how many of its last tokens no earlier piece has given an output for
    follows: int | None  # the state that it starts from
    leaves: int | None  # the state after it, if a later piece follows that
    is_last: bool  # of its sequence


class Pieces(NamedTuple):
    """A pack cut for its mixers. The pieces' new tokens are the pack's, in order."""

    each: list[Piece]
    rows: Tensor | None  # the pack's rows that the pieces have, unless that is each row once

    @classmethod
    def of(cls, pack: Pack, carries_state: bool) -> "Pieces":
        """Without `carries_state`, each sequence is one piece, with all that it inherits."""
        lineages = [lineage.numpy() for lineage in pack.on_host.lineage.split(pack.lengths)]
        # No piece is of one token: that takes a mixer's decoding step, which may have no gradient.
        starts = [
            max(0, min(s.inherited, s.length - 2)) // STRIDE * STRIDE * carries_state
            for s in pack.segments
        ]
        wanted = {
            int(rows[start - 1]) for rows, start in zip(lineages, starts, strict=True) if start
        }
        pieces, spans = [], []
        for segment, rows, start in zip(pack.segments, lineages, starts, strict=True):
            boundaries = range(start + STRIDE, len(rows), STRIDE)
            stops = [stop for stop in boundaries if rows[stop - 1] in wanted]
            done = segment.inherited
            for stop, next_start in zip([*stops, len(rows)], [*stops, 0], strict=True):
                leaves = int(rows[stop - 1]) if rows[stop - 1] in wanted else None
                follows = int(rows[start - 1]) if start else None
                new = max(0, stop - done)
                pieces.append(Piece(stop - start, new, follows, leaves, is_last=not next_start))
                spans.append(rows[start:stop])
                wanted.discard(leaves)
                done, start = max(done, stop), start if next_start == len(rows) - 1 else stop
        gathered = torch.from_numpy(np.concatenate(spans))
        is_plain = len(gathered) == len(pack.ids)
        return cls(pieces, None if is_plain else send([gathered], pack.ids.device)[0])


DeltaRuleKernel = Callable[..., tuple[Tensor, Tensor]]
"""An implementation of `delta_rule`."""


def delta_rule(
    query: Tensor,  # [rows, tokens, key heads, key_dim], not yet normalised
    key: Tensor,
    value: Tensor,  # [rows, tokens, heads, value_dim]
    log_decay: Tensor,  # [rows, tokens, heads]
    beta: Tensor,
    state: Tensor | None,  # [rows, heads, key_dim, value_dim], in fp32
) -> tuple[Tensor, Tensor]:
    """The gated delta rule (Yang et al., 2024), as in Qwen3.5: the outputs, and the last state."""
    family = importlib.import_module("transformers.models.qwen3_next.modeling_qwen3_next")
    # transformers' wrapper would take flash-linear-attention wherever that is installed, unchecked.
    chunked = inspect.unwrap(family.torch_chunk_gated_delta_rule)
    return call_chunked(chunked, query, key, value, log_decay, beta, state)


def normalized(query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The inputs in fp32, with a key of length 1 and a query of `key_dim ** -0.5` in each head."""

    def of_length(x: Tensor, length: float) -> Tensor:
        x = x.float()
        squares = torch.linalg.vector_norm(x, dim=-1, keepdim=True).square()
        return _for_each_head(x * (length * torch.rsqrt(squares + 1e-6)), value)

    return of_length(query, key.shape[-1] ** -0.5), of_length(key, 1), value.float()


def _for_each_head(x: Tensor, value: Tensor) -> Tensor:
    group = value.shape[2] // x.shape[2]
    return x if group == 1 else x.repeat_interleave(group, 2)


def call_chunked(function: Callable[..., Any], *arguments: Any) -> tuple[Tensor, Tensor]:
    """`delta_rule(*arguments)` by a function that has flash-linear-attention's signature."""
    query, key, value, log_decay, beta, state = arguments
    query, key = _for_each_head(query, value), _for_each_head(key, value)
    options = {"initial_state": state, "output_final_state": True, "use_qk_l2norm_in_kernel": True}
    output, last = function(query, key, value, g=log_decay, beta=beta, **options)
    return output, last
