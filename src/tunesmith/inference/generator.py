"""The Generator, which writes every reply: with continuous batching on one paged KV cache.

Each reply is the one that its request would get alone, but for rounding.
"""

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any, NamedTuple, cast

import torch
import transformers
from torch import Tensor

from tunesmith.data.batching.packing import Packer
from tunesmith.errors import ModelError
from tunesmith.inference.decoding import Decoder, GetForward, Row
from tunesmith.inference.sampling import advance
from tunesmith.inference.slots import Slots
from tunesmith.inference.ticket import Ticket, Token
from tunesmith.models.build import quietly
from tunesmith.models.forward.base import Forward
from tunesmith.models.forward.packed import PackedForward
from tunesmith.ops.kv_cache import Prompt
from tunesmith.ops.sequence import images_in

_HEADROOM = 64  # tokens that every reply must have room to write, for another to be admitted
_REFILL = 1 / 8  # of the lanes: a pass for fewer prompts waits, if more are queued behind them
_TURN_STEPS = 4  # an adapter keeps the base for this many steps, since a switch costs about one
_MOST_IDLE = 2**14  # tokens that a CPU keeps for later requests: there, unused slots cost nothing


class Room(NamedTuple):
    """What the memory plan allows a Generator."""

    tokens: int  # in the KV cache
    rows: int  # replies at once
    longest: int  # tokens in a prompt and its reply
    is_resident: bool  # whether the weights stay where they are, unlike streamed or sharded ones


@dataclass(slots=True, eq=False)
class _Sequence:
    ticket: Ticket
    forward: Callable[[], Any]
    slots: list[int] = field(default_factory=list)  # of all its tokens but the newest
    lane: int = 0
    rope_offset: int = 0  # as after images, which M-RoPE counts by their side

    @property
    def headroom(self) -> int:
        return min(_HEADROOM, self.ticket.request.options.max_new_tokens - len(self.ticket.ids) - 1)


class Generator(ABC):
    """Replies join and leave at any step. It is true while any reply is unfinished."""

    def __init__(self, forward: Forward) -> None:
        self.forward, self._own = forward, lambda: forward
        self._waiting: deque[_Sequence] = deque()
        self._running: list[_Sequence] = []
        self._held = ExitStack()

    @staticmethod
    def of(forward: Forward, packer: Packer, room: Room) -> "Generator":
        """The fastest kind of Generator that is right for this forward pass."""
        # Past a threshold RoPE changes for a whole pass, so the rows could not be kept apart.
        is_steady = all(room.longest <= threshold for threshold in packer.thresholds)
        if is_steady and isinstance(forward, PackedForward) and forward.fusion.has_kv_cache:
            return PagedGenerator(forward, packer, room)
        return StockGenerator(forward)

    def __bool__(self) -> bool:
        return bool(self._waiting or self._running)

    def close(self) -> None:
        """Give up what depends on the weights, which may then change."""
        self._held.close()

    def add(self, ticket: Ticket, forward: Callable[[], Forward] | None = None) -> None:
        """Queue a reply. Where adapters share a base, `forward` readies and gives this one's pass.

        Pass the same function for each of an adapter's replies, since only those are batched.
        """
        self._waiting.append(_Sequence(ticket, forward or self._own))

    @abstractmethod
    def step(self) -> list[Token]:
        """Write a token of some replies. If that raises, their tickets have failed, and no more."""

    def cancel(self, tickets: Sequence[Ticket]) -> None:
        """End these replies now. Another thread sets `is_cancelled` instead."""
        for ticket in tickets:
            ticket.is_cancelled = True
        self._waiting = deque(one for one in self._waiting if not one.ticket.is_cancelled)
        self._retire()

    @contextmanager
    def _failing(self, batch: list[_Sequence]) -> Iterator[None]:
        """An error in the block fails the replies that are in `batch` by then."""
        try:
            yield
        except BaseException:
            self._fail(batch)
            raise
        finally:
            self._retire()

    def _fail(self, batch: list[_Sequence]) -> None:
        for sequence in batch:
            sequence.ticket.has_ended = sequence.ticket.has_failed = True

    def _retire(self) -> None:
        while self._waiting and self._waiting[0].ticket.is_cancelled:
            self._waiting.popleft()
        for one in [s for s in self._running if s.ticket.has_ended or s.ticket.is_cancelled]:
            self._remove(one)

    def _remove(self, sequence: _Sequence) -> None:
        self._running.remove(sequence)


class PagedGenerator(Generator):
    """A step prefills the prompts that have room, or else decodes every running reply.

    No room is reserved for a reply's whole length. If the cache runs out, the newest reply goes
    back to the front of the queue, and is prefilled again when there is room.
    """

    def __init__(self, forward: PackedForward, packer: Packer, room: Room) -> None:
        super().__init__(forward)
        compute, self._packer, self._room = forward.compute, packer, room
        longest = compute.backend.padded_size(room.longest)  # attention may read all of a lane
        self._cache = forward.new_cache(room.tokens, room.rows, longest)
        most_idle = max(_MOST_IDLE, room.longest) if compute.backend.is_host else room.tokens
        self._slots, self._lanes = Slots(room.tokens, most_idle), list(range(room.rows, 0, -1))
        is_paged = "paged_attention" in forward.kernels.names
        self._decoder = Decoder(self._cache, compute, is_paged, room.is_resident)
        self._is_hybrid, self._steps = forward.is_hybrid, 0
        self._ready: set[PackedForward] = set()

    def step(self) -> list[Token]:
        self._retire()
        batch: list[_Sequence] = []
        with self._failing(batch):
            if prompts := self._admit(batch):
                logits, offsets = self._readied(batch[0]).prefill(prompts, self._cache)
                for sequence, offset in zip(batch, offsets, strict=False):
                    sequence.rope_offset = offset
            elif self._running:
                batch += self._take_turn()
                logits = self._decoder.logits(batch[0].forward, list(map(self._grown, batch)))
            return advance([sequence.ticket for sequence in batch], logits) if batch else []

    def _readied(self, sequence: _Sequence) -> PackedForward:
        forward: PackedForward = sequence.forward()
        if forward not in self._ready:
            self._held.enter_context(forward.generating())
            self._ready.add(forward)
        return forward

    def _fail(self, batch: list[_Sequence]) -> None:
        super()._fail(batch)
        self._slots.forget()

    def _admit(self, batch: list[_Sequence]) -> list[Prompt]:
        """Move the oldest waiting replies to `batch`, as far as a pack and the cache have room."""
        if len(self._lanes) < min(len(self._waiting), _REFILL * self._room.rows):
            return []
        prompts, size = [], 0.0
        reserved = sum(sequence.headroom for sequence in self._running) if self._waiting else 0
        # A mixer's state after a cached prefix is gone, so a hybrid shares only within a pack.
        only_now = object()
        while self._waiting and self._lanes:
            sequence = self._waiting[0]
            ids = [*sequence.ticket.request.ids, *sequence.ticket.ids]
            keys, root = _keys(ids), only_now if self._is_hybrid else sequence.forward
            found = self._slots.find(root, keys)
            known = _whole_images(ids, min(len(found), len(ids) - 1))
            needed = len(ids) - len(found) + self._slots.count_idle(found)
            reserved += sequence.headroom
            if self._running and needed + reserved > self._slots.free:
                break
            size, fits = self._packer.with_another(size, len(ids), known)
            if batch and not (fits and sequence.forward is batch[0].forward):
                break
            batch.append(self._waiting.popleft())
            self._begin(sequence, root, keys)
            if not sequence.ticket.ids:
                sequence.ticket.cached_tokens = known
            prompts.append(Prompt(ids, sequence.slots, known, sequence.lane))
        return prompts

    def _begin(self, sequence: _Sequence, root: Hashable, keys: list[int]) -> None:
        sequence.lane = self._lanes.pop()
        self._running.append(sequence)
        _, *slots = accumulate(keys, self._slots.take, initial=root)
        sequence.slots = cast(list[int], slots)

    def _take_turn(self) -> list[_Sequence]:
        """The replies of the adapter whose turn it is, once there is a slot for each."""
        while len(self._running) > max(1, self._slots.free):
            self._waiting.appendleft(self._running[-1])
            self._remove(self._running[-1])
        forwards: list[GetForward] = sorted({s.forward for s in self._running}, key=id)
        self._steps += 1
        chosen = forwards[self._steps // _TURN_STEPS % len(forwards)]
        return [sequence for sequence in self._running if sequence.forward is chosen]

    def _grown(self, sequence: _Sequence) -> Row:
        """Give a reply's newest token a slot."""
        token, position = sequence.ticket.ids[-1], len(sequence.slots)
        sequence.slots.append(slot := self._slots.take(sequence.slots[-1], token))
        return Row(token, position + sequence.rope_offset, sequence.lane, position, slot)

    def _remove(self, sequence: _Sequence) -> None:
        super()._remove(sequence)
        self._slots.release(sequence.slots)
        self._lanes.append(sequence.lane)


def _keys(ids: list[int]) -> list[int]:
    """The ids, but an image begins with the whole of its key, of which an id holds only half."""
    keys = list(ids)
    for image in images_in(ids) if min(ids) < 0 else ():
        keys[image.start] = -image.key - 2**32
    return keys


def _whole_images(ids: list[int], known: int) -> int:
    """`known`, or the start of the image that it would cut."""
    images = images_in(ids) if ids[known] < 0 else []
    return next((image.start for image in images if image.start < known < image.stop), known)


class StockGenerator(Generator):
    """For a model that cannot use our KV cache. A step is one reply, by transformers' `generate`.

    The tokens are still chosen here, so every option and every seed means the same.
    """

    @torch.no_grad()
    def step(self) -> list[Token]:
        self._retire()
        if not self._waiting:
            return []
        sequence = self._waiting.popleft()
        with self._failing([sequence]):
            return _written(sequence.forward(), sequence.ticket)


def _written(forward: Forward, ticket: Ticket) -> list[Token]:
    if ticket.request.image_tokens:
        raise ModelError(
            "Images need batched generation, which this model does not have here.",
            "Try another --device or --precision.",
        )
    tokens: list[Token] = []

    def choose(_: Tensor, logits: Tensor) -> Tensor:
        tokens.extend(advance([ticket], logits))
        only = torch.full_like(logits, -torch.inf)
        only[0, ticket.ids[-1]] = 0
        return only

    ids = torch.tensor([ticket.request.ids], device=forward.compute.device)
    model, own = forward.model, forward.model.generation_config
    # In place of the model's own, whose penalties and sampling nobody asked for.
    model.generation_config = transformers.GenerationConfig(
        max_new_tokens=ticket.request.options.max_new_tokens, pad_token_id=0, use_cache=True
    )
    forward.release()
    try:
        with quietly(), forward.compute.autocast():
            model.generate(
                ids,
                attention_mask=torch.ones_like(ids),
                logits_processor=[choose],
                stopping_criteria=[lambda *_, **__: ticket.has_ended or ticket.is_cancelled],
            )
    finally:
        model.generation_config = own
        forward.engage()
    return tokens
