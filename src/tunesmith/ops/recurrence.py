"""Packs for recurrent and convolution layers: pieces of sequences, and the state between them."""

from collections.abc import Sequence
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

    Unlike that cache it changes no tensor in place, so gradients flow through it, and several
    sequences can go on from one state.
    """

    convolution: dict[int, Tensor] = field(default_factory=dict)  # [rows, channels, kernel]
    recurrent: dict[int, Tensor] = field(default_factory=dict)  # [rows, ...]

    def copy(self) -> "State":
        return State(dict(self.convolution), dict(self.recurrent))

    @classmethod
    def joined(cls, states: Sequence["State"]) -> "State":
        """One state with the rows of all."""
        first = states[0]
        return cls(
            {n: torch.cat([state.convolution[n] for state in states]) for n in first.convolution},
            {n: torch.cat([state.recurrent[n] for state in states]) for n in first.recurrent},
        )

    def of_rows(self, rows: Tensor) -> "State":
        parts = (self.convolution, self.recurrent)
        return State(*({n: x[rows] for n, x in part.items()} for part in parts))

    def get_conv_state(self, layer: int, state_idx: int = 0) -> None:
        """Nothing, or the mixer would update it in place."""

    def update_conv_state(
        self, inputs: Tensor, layer: int, state_idx: int = 0, *, conv_kernel_size: int
    ) -> Tensor:
        """The inputs after those that came just before them."""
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
            stops = [
                stop
                for stop in range(start + STRIDE, len(rows), STRIDE)
                if rows[stop - 1] in wanted
            ]
            done = segment.inherited
            for stop, next_start in zip([*stops, len(rows)], [*stops, 0], strict=True):
                leaves = int(rows[stop - 1]) if rows[stop - 1] in wanted else None
                follows = int(rows[start - 1]) if start else None
                pieces.append(
                    Piece(stop - start, max(0, stop - done), follows, leaves, not next_start)
                )
                spans.append(rows[start:stop])
                wanted.discard(leaves)
                done, start = max(done, stop), start if next_start == len(rows) - 1 else stop
        gathered = torch.from_numpy(np.concatenate(spans))
        is_plain = len(gathered) == len(pack.ids)
        return cls(pieces, None if is_plain else send([gathered], pack.ids.device)[0])
