"""The decoding step. It has fixed shapes and buffers, so a back end can record and replay it."""

import logging
import math
from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from tunesmith.backends.base import NotRecordableError, Step
from tunesmith.backends.devices import Compute
from tunesmith.errors import gist
from tunesmith.models.forward.packed import PackedForward
from tunesmith.ops.device import power_of_two, send
from tunesmith.ops.kv_cache import KVCache

log = logging.getLogger(__name__)

GetForward = Callable[[], PackedForward]
"""Gives a forward pass that is ready to run. It may first put its adapter on a shared base."""

_STEPS_BEFORE_RECORDING = 2  # of one shape. Recording takes about as long as that many.
_NARROWEST = 64  # keys that the reference form of attention reads
_TOLERANCE = 1e-2  # a replay runs the same kernels, but a GPU's sums need not run in one order


class Row(NamedTuple):
    """One sequence in a step. The defaults pad the step."""

    token: int = 0
    rope_position: int = 0
    lane: int = 0
    position: int = 0
    slot: int = 0


class _Recording(NamedTuple):
    inputs: Tensor  # [fields of Row, rows]
    replay: Step
    held: list[object]  # what it has addresses in, also while another adapter is on the base


class Decoder:
    """Runs decoding steps on one KV cache. A shape that keeps coming is recorded, and checked."""

    def __init__(self, cache: KVCache, compute: Compute, is_paged: bool, may_record: bool) -> None:
        """`is_paged` says that the attention kernel reads each row's own keys and no others."""
        self._cache, self._backend, self._is_paged = cache, compute.backend, is_paged
        self._record = compute.backend.recorder() if may_record else None
        self._recordings: dict[tuple[GetForward, int, int], _Recording] = {}
        self._uses = Counter[tuple[GetForward, int, int]]()
        self._checked: set[GetForward] = set()
        self._refused: dict[GetForward, int] = {}  # the fewest rows that could not be recorded

    @torch.no_grad()
    def logits(self, forward: GetForward, rows: Sequence[Row]) -> Tensor:
        """The logits [rows, vocabulary] after each row's token. The next step overwrites them."""
        size = next((n for n in self._backend.row_buckets if n >= len(rows)), 0)
        width = self._cache.table.shape[1]
        if not self._is_paged:
            longest = max(_NARROWEST, *(row.position + 1 for row in rows))
            width = min(width, power_of_two(longest))
        shape = (forward, size, width)
        self._uses[shape] += 1
        if size and self._uses[shape] == _STEPS_BEFORE_RECORDING + 1:
            self._try_recording(*shape)
        recording = self._recordings.get(shape)
        padding = size - len(rows) if recording or not self._backend.is_host else 0
        on_host = torch.tensor([*rows, *[Row()] * padding]).T.flatten()
        inputs = send([on_host], self._backend.device)[0].view(len(Row._fields), -1)
        _, _, lanes, positions, slots = inputs.unbind()
        self._cache.table[lanes, positions] = slots.int()
        if not recording:
            return self._run(forward, inputs, width)[: len(rows)]
        recording.inputs.copy_(inputs)
        if forward in self._checked:
            return recording.replay()[: len(rows)]
        with self._cache.on_trial(lanes):
            replayed = recording.replay()[: len(rows)].clone()
        expected = self._run(forward, inputs, width)[: len(rows)]
        self._checked.add(forward)
        if (replayed - expected).nan_to_num(math.inf).norm() > _TOLERANCE * expected.norm():
            self._give_up("a replayed step gave another result")
        return expected

    def _run(self, forward: GetForward, inputs: Tensor, width: int) -> Tensor:
        tokens, rope_positions, lanes, positions, _ = inputs.unbind()
        self._cache.begin_step(lanes, positions, width)
        return forward().decode(tokens, rope_positions, self._cache)

    def _try_recording(self, forward: GetForward, size: int, width: int) -> None:
        """Record a step of nothing but padding, which changes no sequence."""
        if not self._record or size >= self._refused.get(forward, math.inf):
            return
        inputs = torch.zeros(len(Row._fields), size, dtype=torch.long, device=self._backend.device)
        model = forward().model
        held = [*model.parameters(), *model.modules()]
        try:
            replay = self._record(partial(self._run, forward, inputs, width))
        except NotRecordableError as error:
            log.debug(f"A decoding step of {size} rows is not recorded: {error}.")
            self._refused[forward] = size
        except Exception as error:  # of the driver, or for want of memory
            self._give_up(gist(error))
        else:
            self._recordings[forward, size, width] = _Recording(inputs, replay, held)

    def _give_up(self, reason: str) -> None:
        log.warning(f"Replies are written more slowly, without recorded steps: {reason}.")
        self._record = None
        self._recordings.clear()
