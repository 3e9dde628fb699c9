"""Who writes the lessons. Each reply is kept as it arrives, so that a second try goes on."""

import gc
import json
import logging
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Protocol

from tunesmith import storage
from tunesmith.config import DeviceOptions, ReplyOptions
from tunesmith.data.formats.content import Conversation
from tunesmith.data.validation import count
from tunesmith.hardware import memory
from tunesmith.inference import batched, generate
from tunesmith.inference.generate import Reply
from tunesmith.inference.loaded import LoadedModel
from tunesmith.models.targets import Target
from tunesmith.setup.preprocessing import chat_format
from tunesmith.teach.prompts import Prompt

log = logging.getLogger(__name__)

TOP_P = 0.95


@dataclass(frozen=True, slots=True)
class Order:
    prompt: Prompt
    tokens: int
    temperature: float = 0.0
    seed: int = 0

    def seeded(self, *seeds: int) -> "Order":
        """With a seed of its own, so that two prompts do not draw the same numbers."""
        return replace(self, seed=int(storage.digest(self.key, seeds)[:7], 16))

    @property
    def key(self) -> str:
        texts = [(turn.role, turn.content) for turn in self.prompt]
        return storage.digest(texts, self.tokens, self.temperature, self.seed)


class Writer(Protocol):
    @property
    def name(self) -> str: ...

    @property
    def identity(self) -> object:
        """Changes when its replies might."""

    def write(self, orders: Sequence[Order], task: str) -> Iterator[tuple[int, Reply]]:
        """Each reply, after the number of its order."""


class LocalWriter:
    """Its weights load only if there is something to write."""

    def __init__(self, target: Target, options: DeviceOptions, template: str | None = None) -> None:
        self.name, self.chat = target.base.name, chat_format(target, template)
        self._target, self._options = target, options

    @property
    def identity(self) -> object:
        adapter = self._target.adapter
        sums = [float(branch.b.sum()) for branch in adapter.branches.values()] if adapter else []
        return [self.name, self._target.base.revision(), sums, self.chat.template]

    def write(self, orders: Sequence[Order], task: str) -> Iterator[tuple[int, Reply]]:
        requests = list(map(self._request, orders))
        return batched.as_finished(self._loaded, self.chat.tokenizer, requests, lambda: None, task)

    def unload(self) -> None:
        vars(self).pop("_loaded", None)
        gc.collect()
        memory.keep_freed_pages(False)

    def _request(self, order: Order) -> batched.Request:
        context = self._target.base.context
        ids = generate.prompt_ids(self.chat, Conversation(order.prompt), context)
        new = min(order.tokens, context - len(ids)) if context else order.tokens
        sampling = {"temperature": order.temperature, "top_p": TOP_P, "seed": order.seed}
        options = ReplyOptions.parse({"max_new_tokens": new, **sampling})
        return batched.Request(ids, self.chat.stop_ids, options)

    @cached_property
    def _loaded(self) -> LoadedModel:
        return LoadedModel(self._target, self._options)


def written(writer: Writer, orders: Sequence[Order], task: str) -> list[Reply]:
    path = storage.cache_folder() / "writing" / f"{storage.digest(writer.identity)}.jsonl"
    known: dict[str, Reply] = {}
    keys = [order.key for order in orders]
    with storage.explained(path.parent, "or point TUNESMITH_CACHE at another folder"):
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("a+b", buffering=0) as file:
            for line in path.read_bytes().splitlines():
                with suppress(ValueError, TypeError):  # a line that a killed process left
                    key, text, stopped = json.loads(line)
                    known[key] = Reply(text, stopped)
            missing = [o for k, o in dict(zip(keys, orders, strict=True)).items() if k not in known]
            if kept := len(known.keys() & keys):
                log.info(f"{task}: {count(kept, 'answer')} of an earlier try taken over.")
            for index, reply in writer.write(missing, task) if missing else ():
                key = missing[index].key
                known[key] = reply
                if reply.strip():  # an empty one may come of a setting of the server's
                    file.write(b"\n" + json.dumps([key, reply.text, reply.stopped]).encode())
    return [known[key] for key in keys]
