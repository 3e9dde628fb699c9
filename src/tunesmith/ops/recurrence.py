"""A hybrid's recurrences, on a whole pack at once."""

import importlib
import inspect
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from tunesmith.ops.device import send
from tunesmith.ops.pack import Pack

STRIDE = 16  # the shortest prefix that is handed on. A state costs about as much as so many tokens.
STATE_BYTES = 6  # for each value of a state in decoding: fp32, and room for the next step's
SHARED_WAVES = 2  # enough for a system prompt, and then a prompt with several replies
_LEAST_SAVING = 1 / 16  # of the tokens that are left, for which another wave is worth its launches


class Pieces(NamedTuple):
    """Stretches of sequences that lie end to end, for one call of a recurrence."""

    lengths: tuple[int, ...]
    states: Tensor | None = None  # [pieces, ...] before each piece; None is zeros
    keeps_states: bool = True  # whether those after each piece are wanted


Mixed = tuple[Tensor, Tensor | None]
Recurrence = Callable[..., Mixed]
"""Takes inputs [tokens, ...] and then `Pieces`. Returns the outputs, and the states afterwards."""


class Waves(NamedTuple):
    """A pack cut into pieces for a recurrence, which runs once for each wave of pieces.

    The last wave has one piece for each sequence, up to its end. Any earlier wave has shared
    prefixes, whose states later pieces start from. What no wave hands on is computed again.
    """

    lengths: list[tuple[int, ...]]  # of each wave's pieces
    # For each wave but the first, the piece that each piece follows, counted from 1. 0 is none.
    follows: list[Tensor]
    rows: Tensor | None  # the pack's rows that the pieces have, unless that is each row in turn
    firsts: Tensor | None  # where in `rows` each of the pack's rows is

    @classmethod
    def of(cls, pack: Pack) -> "Waves":
        rests = [lineage.numpy() for lineage in pack.on_host.lineage.split(pack.lengths)]
        before = [0] * len(rests)
        waves: list[list[tuple[int, Any]]] = []  # each piece as the one that it follows, and rows
        for _ in range(SHARED_WAVES):
            sharers = np.bincount(np.concatenate(rests)) - 1
            cuts = [_best_cut(sharers[rest[:-1]]) for rest in rests]
            # A prefix is known by the row of its last token.
            prefixes = {
                rest[cut - 1]: (piece, rest[:cut])
                for rest, cut, piece in zip(rests, cuts, before, strict=True)
                if cut
            }
            saving = sum(cuts) - sum(len(rows) for _, rows in prefixes.values())
            if saving < _LEAST_SAVING * sum(map(len, rests)):
                break
            numbers = {last: n for n, last in enumerate(prefixes, 1 + sum(map(len, waves)))}
            waves.append(list(prefixes.values()))
            for n in np.flatnonzero(cuts):
                before[n], rests[n] = numbers[rests[n][cuts[n] - 1]], rests[n][cuts[n] :]
        waves.append(list(zip(before, rests, strict=True)))

        rows = np.concatenate([rows for wave in waves for _, rows in wave])
        indices = [rows, np.unique(rows, return_index=True)[1]]
        indices += [np.array([piece for piece, _ in wave]) for wave in waves[1:]]
        gathered, firsts, *follows = send(list(map(torch.from_numpy, indices)), pack.ids.device)
        lengths = [tuple(len(rows) for _, rows in wave) for wave in waves]
        is_plain = np.array_equal(rows, np.arange(len(rows)))
        return cls(lengths, follows, *((None, None) if is_plain else (gathered, firsts)))

    def run(self, recurrence: Recurrence, inputs: Sequence[Tensor], keeps_states: bool) -> Mixed:
        """The outputs for `inputs` [tokens, ...], and if kept the state after each sequence."""
        if self.rows is not None:
            inputs = [x.index_select(0, self.rows) for x in inputs]
        outputs, known, last = [], list[Any](), None
        for wave, own in enumerate(_split(inputs, list(map(sum, self.lengths)))):
            states = None
            if last is not None:
                known += [last] if known else [torch.zeros_like(last[:1]), last]
                states = torch.cat(known).index_select(0, self.follows[wave - 1])
            keeps = keeps_states or wave < len(self.follows)
            output, last = recurrence(*own, Pieces(self.lengths[wave], states, keeps))
            outputs.append(output)
        output = _joined(outputs)
        return output if self.firsts is None else output.index_select(0, self.firsts), last


def _best_cut(sharers: Any) -> int:
    """The length of the prefix that saves most, given how many others have each token, or 0."""
    savings = (sharers * np.arange(1, len(sharers) + 1))[STRIDE - 1 :]
    return int(savings.argmax()) + STRIDE if savings.any() else 0


def piece_by_piece(batched: Recurrence, *arguments: Any) -> Mixed:
    """A `Recurrence` by a function of inputs [rows, tokens, ...] and their states [rows, ...].

    Pieces that all have one length, as in decoding, are the rows of one call.
    """
    *inputs, (lengths, firsts, keeps_states) = arguments
    rows = len(lengths) if len(set(lengths)) == 1 else 1
    calls = _split(inputs, [rows * length for length in lengths[::rows]])
    states = [None] * len(calls) if firsts is None else firsts.split(rows)
    outputs, lasts = [], list[Any]()
    for own, state in zip(calls, states, strict=True):
        output, last = batched(*(x.unflatten(0, (rows, -1)) for x in own), state)
        outputs.append(output.flatten(0, 1))
        lasts += [last] if keeps_states else []
    return _joined(outputs), _joined(lasts) if lasts else None


def _split(inputs: Sequence[Tensor], sizes: list[int]) -> list[Sequence[Tensor]]:
    """Each part of all the inputs. Even a split into one part would copy the gradients."""
    return list(zip(*(x.split(sizes) for x in inputs), strict=True)) if sizes[1:] else [inputs]


def _joined(parts: list[Tensor]) -> Tensor:
    return torch.cat(parts) if parts[1:] else parts[0]


def delta_rule(
    query: Tensor,  # [tokens, key heads, key_dim], not yet normalised
    key: Tensor,
    value: Tensor,  # [tokens, heads, value_dim]
    log_decay: Tensor,  # [tokens, heads]
    beta: Tensor,
    pieces: Pieces,  # whose states are [pieces, heads, key_dim, value_dim], in fp32
) -> Mixed:
    """The gated delta rule (Yang et al., 2024), as in Qwen3.5. It is a `Recurrence`."""
    family = importlib.import_module("transformers.models.qwen3_next.modeling_qwen3_next")
    query, key = _for_each_head(query, value), _for_each_head(key, value)
    return by_chunks(
        family.torch_chunk_gated_delta_rule, query, key, value, log_decay, beta, pieces
    )


def unwrapped(function: Any) -> Any:
    """One of transformers' functions in plain torch. Its wrappers take any library's kernel."""
    if isinstance(function, torch.nn.Module):  # as it is wherever `kernels` is installed
        function = inspect.getclosurevars(type(function).forward).nonlocals["func"]
    return inspect.unwrap(function)


def by_chunks(function: Any, *arguments: Any) -> Mixed:
    """A delta rule by one of transformers' functions, which pad each row to whole chunks."""
    chunked: Recurrence = unwrapped(function)

    def batched(*inputs: Any) -> Mixed:
        size = min(64, inputs[0].shape[1])
        options = {"output_final_state": True, "use_qk_l2norm_in_kernel": True}
        return chunked(*inputs[:-1], chunk_size=size, initial_state=inputs[-1], **options)

    return piece_by_piece(batched, *arguments)


def normalized(query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The inputs in fp32, with a key of length 1 and a query of `key_dim ** -0.5` in each head."""

    def of_length(x: Tensor, length: float) -> Tensor:
        x = x.float()
        squares = torch.linalg.vector_norm(x, dim=-1, keepdim=True).square()
        return _for_each_head(x * (length * torch.rsqrt(squares + 1e-6)), value)

    return of_length(query, key.shape[-1] ** -0.5), of_length(key, 1), value.float()


def _for_each_head(x: Tensor, value: Tensor) -> Tensor:
    group = value.shape[-2] // x.shape[-2]
    return x if group == 1 else x.repeat_interleave(group, -2)
