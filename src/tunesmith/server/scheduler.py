"""Continuous batching: one thread writes every reply, and new ones join between two tokens.

Adapters of one base model share its weights, and take turns on it.
"""

import logging
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import cast

from tunesmith.config import Precision, ServeOptions
from tunesmith.data.chat.chat_format import ChatFormat
from tunesmith.data.chat.parsing import CallReader
from tunesmith.data.prompting import Prompting
from tunesmith.errors import gist
from tunesmith.inference import batched, generate
from tunesmith.inference.batched import Wave
from tunesmith.inference.engine import LoadedModel
from tunesmith.inference.generate import ReplyStream
from tunesmith.models.forward.base import Forward
from tunesmith.models.forward.packed import PackedForward
from tunesmith.models.layers import Dropout, remove_adapter
from tunesmith.models.sources import Target

log = logging.getLogger(__name__)

_GATHER_SECONDS = 0.02  # an idle server waits this long, so that a burst is prefilled together
_TURN_STEPS = 4  # an adapter keeps the base for this many steps, since a switch costs about one
_IMAGE_TOKENS = 1280  # the largest image that the memory plan leaves room for


@dataclass(eq=False)
class ServedModel:
    """A model under the name that clients ask for."""

    name: str
    target: Target
    chat: ChatFormat
    prompting: Prompting
    precision: Precision | None  # the one that its run was judged in
    max_length: int  # the most tokens in a prompt and its reply
    report: Path | None = None
    parent: str | None = None  # the served model that it was tuned from
    calls: CallReader | None = field(init=False)

    def __post_init__(self) -> None:
        self.calls = CallReader.of(self.chat)


@dataclass(frozen=True, slots=True, eq=False)
class PendingReply:
    """A reply to write. `on_end` is called once, with the reason if the reply has failed."""

    model: ServedModel
    text: ReplyStream
    on_end: Callable[[str | None], object]


class Scheduler:
    """Takes replies from any thread, and writes them in the thread that calls `run`."""

    def __init__(
        self, models: Sequence[ServedModel], options: ServeOptions, stack: ExitStack
    ) -> None:
        """Load the models. Their weights stay in memory until `stack` closes."""
        self._bases = [_SharedBase(group, options, stack) for group in _by_base(models)]
        self._base_of = {model: base for base in self._bases for model in base.adapters}
        self._max_queue, self._is_stopping = options.max_queue, False
        self._changed = threading.Condition()

    def submit(self, replies: Sequence[PendingReply]) -> bool:
        """Queue all of the replies, or none if the queue is full. Returns whether they were."""
        with self._changed:
            waiting = [reply for base in self._bases for reply in list(base.waiting)]
            if sum(not one.text.is_abandoned for one in waiting) + len(replies) > self._max_queue:
                return False
            for reply in replies:
                self._base_of[reply.model].waiting.append(reply)
            self._changed.notify()
        return True

    def stop(self) -> None:
        """Have `run` fail the unfinished replies and return."""
        with self._changed:
            self._is_stopping = True
            self._changed.notify()

    def run(self) -> None:
        """Write replies until `stop`."""
        while not self._is_stopping:
            with self._changed:
                if was_idle := not any(self._bases):
                    self._changed.wait_for(lambda: self._is_stopping or any(self._bases))
            if was_idle:
                time.sleep(_GATHER_SECONDS)
            for base in self._bases:
                base.take_turn()
        for base in self._bases:
            for reply in [*base.begun.values(), *base.waiting]:
                reply.on_end("The server is stopping.")


def _by_base(models: Sequence[ServedModel]) -> list[list[ServedModel]]:
    """The models in groups that share weights. A base joins its adapter's, however quantised."""
    groups: dict[tuple[object, ...], list[ServedModel]] = {}
    for model in sorted(models, key=lambda model: model.target.adapter is None):
        target, base = model.target, model.target.base
        key: tuple[object, ...] = (base.name, base.revision(), base.text_config.vocab_size)
        if target.adapter:
            key += (target.quantize, target.quantize_experts)
        else:
            key = next((other for other in groups if other[: len(key)] == key), key)
        groups.setdefault(key, []).append(model)
    return list(groups.values())


class _SharedBase:
    """One copy of a base model's weights, with the replies of the models that share it."""

    def __init__(self, models: list[ServedModel], options: ServeOptions, stack: ExitStack) -> None:
        first = self._current = models[0]
        self._loaded = LoadedModel(first.target, options, first.precision)
        if first.chat.processor:
            self._loaded.expect_images(min(first.max_length, _IMAGE_TOKENS))
        batches = self._loaded.for_batches(first.max_length - 1, 1, options.max_batch)
        forward, self._packer, self._room = stack.enter_context(batches)
        self._in_waves = batched.in_waves(forward, self._packer, first.max_length) is not None
        self._max_batch = options.max_batch if self._in_waves else 1
        self._state_tokens: int = getattr(forward, "state_tokens", 0)
        self._forwards = {first: forward}
        self._waves: dict[Wave, tuple[ServedModel, int]] = {}  # with the tokens that each reserves
        self.adapters = {model: model.target.adapter for model in models}
        self.waiting: deque[PendingReply] = deque()
        self.begun: dict[ReplyStream, PendingReply] = {}

    def __bool__(self) -> bool:
        return bool(self.waiting or self.begun)

    def take_turn(self) -> None:
        """Begin the replies that fit, and write a few tokens of every reply that has begun."""
        for model, rows in self._admitted().items():
            with self._failing(rows):
                self._begin(model, rows)
        models = dict.fromkeys(model for model, _ in self._waves.values())
        for model in models:
            for _ in range(_TURN_STEPS if len(models) > 1 else 1):
                if own := [w for w, (owner, _) in self._waves.items() if owner is model and w.rows]:
                    with self._failing([row for wave in own for row in wave.rows]):
                        self._end(batched.decode(cast(PackedForward, self._use(model)), own))
        self._waves = {wave: held for wave, held in self._waves.items() if wave.rows}

    def _use(self, model: ServedModel) -> Forward:
        """Put a model's adapter on the base, and return its forward pass."""
        if model is not self._current:
            previous = self._forwards[self._current]
            previous.release()
            remove_adapter(previous.model)
            if adapter := self.adapters[model]:  # once attached, it stays on the device
                compute = self._loaded.compute
                self.adapters[model] = adapter.attach(previous.model, compute, Dropout())
            if model in self._forwards:
                self._forwards[model].engage()
            else:
                self._forwards[model] = self._loaded.new_forward()
            self._current = model
        return self._forwards[model]

    def _admitted(self) -> dict[ServedModel, list[ReplyStream]]:
        """The oldest waiting replies that the KV cache has room for. None may overtake another."""
        room = self._room - sum(tokens for _, tokens in self._waves.values())
        taken: dict[ServedModel, list[ReplyStream]] = {}
        while self.waiting and len(self.begun) < self._max_batch:
            reply = self.waiting[0]
            if not reply.text.is_abandoned:
                more = taken | {reply.model: [*taken.get(reply.model, ()), reply.text]}
                if self.begun and sum(map(self._tokens_for, more.values())) > room:
                    break
                taken, self.begun[reply.text] = more, reply
            self.waiting.popleft()
        return taken

    def _tokens_for(self, rows: list[ReplyStream]) -> int:
        longest = max(len(row.prompt) for row in rows) + max(row.max_new_tokens for row in rows)
        return len(rows) * (longest + self._state_tokens)

    def _begin(self, model: ServedModel, rows: list[ReplyStream]) -> None:
        forward = self._use(model)
        if self._in_waves:
            forward = cast(PackedForward, forward)
            wave = Wave(forward, rows)
            self._waves[wave] = (model, self._tokens_for(rows))
            self._end(wave.prefill(forward, self._packer))
        else:
            forward.release()
            generate.write(forward.model, forward.compute, rows[0])
            self._end(rows)

    def _end(self, rows: list[ReplyStream], failure: str | None = None) -> None:
        for row in rows:
            if reply := self.begun.pop(row, None):
                reply.on_end(failure)

    @contextmanager
    def _failing(self, rows: list[ReplyStream]) -> Iterator[None]:
        """An error in the block, such as an OOM, fails these rows and no others."""
        try:
            yield
        except Exception as error:
            log.warning(f"{len(rows)} replies have failed: {gist(error)}.")
            for wave in self._waves:
                wave.rows = [row for row in wave.rows if row not in rows]
            self._end(rows, f"The model has failed: {gist(error)}.")
