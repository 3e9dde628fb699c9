"""The server's one thread for models, which takes replies from any other.

Adapters of one base model share its weights and its Generator.
"""

import logging
import threading
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from tunesmith.backends.cpu.compiler import dismiss_workers
from tunesmith.config import Precision, ServeOptions
from tunesmith.data.chat.chat_format import ChatFormat
from tunesmith.data.prompting import Prompting
from tunesmith.errors import gist
from tunesmith.inference.engine import LoadedModel
from tunesmith.inference.ticket import Ticket
from tunesmith.models.forward.base import Forward
from tunesmith.models.layers import Dropout, remove_adapter
from tunesmith.models.sources import Target

log = logging.getLogger(__name__)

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


@dataclass(frozen=True, slots=True, eq=False)
class PendingReply:
    """A reply to write. `on_end` is called once, with the reason if the reply has failed."""

    model: ServedModel
    ticket: Ticket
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
        dismiss_workers()

    def submit(self, replies: Sequence[PendingReply]) -> bool:
        """Queue all of the replies, or none if the queue is full. Returns whether they were."""
        with self._changed:
            waiting = sum(base.count_waiting() for base in self._bases)
            if waiting + len(replies) > self._max_queue:
                return False
            for reply in replies:
                self._base_of[reply.model].arrived.append(reply)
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
                self._changed.wait_for(lambda: self._is_stopping or any(self._bases))
                for base in self._bases:
                    base.take_arrivals()
            for base in self._bases:
                base.step()
        for base in self._bases:
            for reply in [*base.taken.values(), *base.arrived]:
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
        # The base is loaded for its first model, and DoRA needs more of it than any other does.
        doras = [model for model in models if model.target.adapter and model.target.adapter.is_dora]
        first = self._current = (doras or models)[0]
        self._loaded = LoadedModel(first.target, options, first.precision)
        if first.chat.processor:
            self._loaded.expect_images(min(first.max_length, _IMAGE_TOKENS))
        stack.callback(self._loaded.unload)
        self._generator = self._loaded.generator(first.max_length - 1, 1, options.max_batch)
        self._forwards = {first: self._generator.forward}
        self._users = {model: partial(self._use, model) for model in models}
        self.adapters = {model: model.target.adapter for model in models}
        self.arrived: list[PendingReply] = []  # which other threads add to, under the lock
        self.taken: dict[Ticket, PendingReply] = {}

    def __bool__(self) -> bool:
        return bool(self.arrived or self.taken)

    def count_waiting(self) -> int:
        """The replies that have not begun, and are still wanted."""
        tickets = [*list(self.taken), *(reply.ticket for reply in self.arrived)]
        return sum(not (ticket.ids or ticket.is_cancelled) for ticket in tickets)

    def take_arrivals(self) -> None:
        for reply in self.arrived:
            self.taken[reply.ticket] = reply
            self._generator.add(reply.ticket, self._users[reply.model])
        self.arrived.clear()

    def step(self) -> None:
        """An error, such as an OOM, fails the replies of this step and no others."""
        failure = None
        try:
            self._generator.step()
        except Exception as error:
            failed = sum(ticket.has_failed for ticket in self.taken)
            log.warning(f"{failed} replies have failed: {gist(error)}.")
            failure = f"The model has failed: {gist(error)}."
        over = [ticket for ticket in self.taken if ticket.has_ended or ticket.is_cancelled]
        if cancelled := [ticket for ticket in over if ticket.is_cancelled]:
            self._generator.cancel(cancelled)
        for ticket in over:
            self.taken.pop(ticket).on_end(failure if ticket.has_failed else None)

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
