"""Writers, the models that generate lessons, and the cache that lets an interrupted job resume."""

import gc
import json
import logging
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Protocol, Self

from tunesmith import storage
from tunesmith.backends import memory
from tunesmith.config import DeviceOptions, ReplyOptions
from tunesmith.data.formats.content import Conversation
from tunesmith.data.tally import count
from tunesmith.inference import batched
from tunesmith.inference.engine import LoadedModel
from tunesmith.inference.prompts import Reply
from tunesmith.inference.request import Request, prompt_ids
from tunesmith.models.sources import Target
from tunesmith.setup.preprocessing import chat_format
from tunesmith.synthesis.prompts import Prompt

log = logging.getLogger(__name__)

TOP_P = 0.95
DECLINED = "the teacher declined to answer"
_COMMON_TOKENS = 10_000


@dataclass(frozen=True, slots=True)
class Order:
    """A request to a writer: a prompt, with its token limit and sampling settings."""

    prompt: Prompt
    tokens: int
    temperature: float = 0.0
    seed: int = 0

    def seeded(self, *seeds: int) -> "Order":
        """A copy whose seed depends on `seeds` and the prompt, so no two prompts share one."""
        return replace(self, seed=int(storage.digest(self.key, seeds)[:7], 16))

    @property
    def key(self) -> str:
        """The hash under which the reply is cached."""
        texts = [(turn.role, turn.content) for turn in self.prompt]
        return storage.digest(texts, self.tokens, self.temperature, self.seed)


class NoReply(Reply):
    """An empty reply, in place of one that a server refused, filtered or failed to finish."""

    reason: str

    @classmethod
    def because(cls, reason: str) -> Self:
        reply = cls("", stopped=True)
        reply.reason = reason
        return reply


class Writer(Protocol):
    """A model that generates lessons, either locally or behind an API."""

    @property
    def name(self) -> str:
        """The name to record in each row's `written_by`."""

    @property
    def identity(self) -> object:
        """A cache key that changes whenever the writer's replies might."""

    def write(self, orders: Sequence[Order], task: str) -> Iterator[tuple[int, Reply]]:
        """Yield (index in `orders`, reply) as replies arrive. `task` labels the progress bar."""


class LocalWriter:
    """A writer that runs on this machine. Its weights load only when a reply is needed."""

    def __init__(self, target: Target, options: DeviceOptions, template: str | None = None) -> None:
        self.name, self.chat = target.base.name, chat_format(target, template)
        self._target, self._options = target, options

    @property
    def identity(self) -> object:
        """A cache key made from the model, its revision, its adapter and its chat template."""
        return [*self._target.identity, self.chat.template]

    def write(self, orders: Sequence[Order], task: str) -> Iterator[tuple[int, Reply]]:
        """Generate in batches, and yield (index in `orders`, reply) as each one finishes."""
        requests = list(map(self._request, orders))
        replies = batched.as_finished(self._loaded, self.chat.tokenizer, requests, name=task)
        return ((index, Reply(reply.said, reply.stopped)) for index, reply in replies)

    def common_words(self) -> list[str]:
        """Whole, lower-case words among the early tokens, which a tokenizer orders by frequency."""
        tokenizer = self.chat.tokenizer
        doubled = (tokenizer.decode([n, n]).split() for n in range(tokenizer.size))
        starts = [two[0] if len(two) == 2 else "" for two in doubled]  # a space parts only these
        fragments = {word[:n] for word in starts for n in range(len(word)) if word[n:] != "s"}
        early = starts[:_COMMON_TOKENS]
        return [
            word for word in early if len(word) > 3 and word.islower() and word not in fragments
        ]

    def unload(self) -> None:
        """Free the weights. They load again if another reply is needed."""
        vars(self).pop("_loaded", None)
        gc.collect()
        memory.keep_freed_pages(False)

    def _request(self, order: Order) -> Request:
        context = self._target.base.context
        ids = prompt_ids(self.chat, Conversation(order.prompt), context)
        new = min(order.tokens, context - len(ids)) if context else order.tokens
        sampling = {"temperature": order.temperature, "top_p": TOP_P, "seed": order.seed}
        options = ReplyOptions.parse({"max_new_tokens": new, **sampling})
        return Request(ids, self.chat.stop_ids, options, parser=self.chat.parser)

    @cached_property
    def _loaded(self) -> LoadedModel:
        return LoadedModel(self._target, self._options)


def written(writer: Writer, orders: Sequence[Order], task: str) -> list[Reply]:
    """The replies to `orders`, in order. Each is cached as it arrives, for later runs to reuse."""
    path = storage.private_cache("writing") / f"{storage.digest(writer.identity)}.jsonl"
    cached: dict[str, Reply] = {}
    keys = [order.key for order in orders]
    with storage.explained(path.parent, storage.OTHER_CACHE):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch(0o600)
        with path.open("a+b", buffering=0) as file:
            for line in path.read_bytes().splitlines():
                with suppress(ValueError, TypeError):  # a line that a killed process left
                    key, text, stopped = json.loads(line)
                    cached[key] = Reply(text, stopped)
            distinct = dict(zip(keys, orders, strict=True))
            missing = [order for key, order in distinct.items() if key not in cached]
            if reused := len(cached.keys() & keys):
                log.info(f"{task}: {count(reused, 'answer')} reused from the cache.")
            for index, reply in writer.write(missing, task) if missing else ():
                key = missing[index].key
                cached[key] = reply
                if reply.strip():  # an empty reply may be due to a server setting
                    file.write(b"\n" + json.dumps([key, reply.text, reply.stopped]).encode())
    return [cached[key] for key in keys]
