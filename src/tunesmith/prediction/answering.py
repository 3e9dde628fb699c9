"""From rows' requests to their outcomes, in this process or divided among workers."""

import base64
import json
import os
from collections.abc import Callable, Generator, Iterable
from dataclasses import dataclass, fields, replace
from functools import cache

from tunesmith.backends.devices import choose_backend
from tunesmith.config import DeviceOptions, PredictOptions, ReplyOptions
from tunesmith.data.chat.parsing import Parser
from tunesmith.data.formats.content import Json
from tunesmith.distributed import pool
from tunesmith.inference import batched
from tunesmith.inference.grammar import Choices, after_reasoning
from tunesmith.inference.prompts import Reply
from tunesmith.inference.request import Request
from tunesmith.prediction.journal import Outcome
from tunesmith.setup.saved_model import SavedModel
from tunesmith.vision.pictures import Picture

Batch = dict[int, Request]  # by the row's number
Outcomes = Generator[tuple[int, Outcome], None, None]


@dataclass(frozen=True, slots=True)
class Answerer:
    """A model, and the schema or the labels that its replies are kept to."""

    model: SavedModel
    schema: Json | None
    choices: Choices | None

    def here(self, batches: Iterable[Batch], between: Callable[[], None]) -> Outcomes:
        """Yield each row's number and outcome. `between` is called between steps."""
        model = self.model
        for batch in batches:
            numbers, asked = list(batch), list(map(self._constrained, batch.values()))
            for n, reply in batched.as_finished(model.loaded, model.chat.tokenizer, asked, between):
                yield numbers[n], _outcome(reply, bool(asked[n].grammar))

    def on_workers(
        self, batches: Iterable[Batch], between: Callable[[], None], asked: PredictOptions
    ) -> Outcomes:
        """The same, with each batch on a worker, which needs the model but none of the data."""
        model = json.dumps([self.model.address, self.model.placement.given()])
        job = {
            "model": model,
            "schema": self.schema,
            "labels": self.choices and self.choices.tokens,
        }
        tasks = (job | {"rows": [(n, _as_json(batch[n])) for n in batch]} for batch in batches)
        asked = asked.replace(device=self.model.placement.device)
        with pool.started(f"{__name__}:work", asked) as workers:
            for results in pool.spread(workers, tasks):
                yield from ((number, Outcome(*outcome)) for number, outcome in results)
                between()

    def _constrained(self, request: Request) -> Request:
        if not self.choices:
            return self.model.kept_to(self.schema, request)
        model, options = self.model, request.options
        grammar = after_reasoning(self.choices, model.chat, request.ids, model.prompting.reasons)
        if grammar is self.choices:  # no room is needed for reasoning
            options = options.replace(
                max_new_tokens=min(options.max_new_tokens, self.choices.longest)
            )
        return replace(request, grammar=grammar, options=options)


def _outcome(reply: Reply, is_constrained: bool) -> Outcome:
    if reply.tool_calls:
        return Outcome(reply.text, is_cut=not reply.stopped)
    content = reply.content.lstrip() if is_constrained else reply.content
    probability = reply.probability if reply.stopped else None
    return Outcome(content, probability, None, not reply.stopped, reply.reasoning or None)


def work(task: Json) -> Outcomes:
    """A worker's side of `on_workers`."""
    model, labels = _opened(task["model"]), task["labels"]
    batch = {number: _from_json(values, model.chat.parser) for number, values in task["rows"]}
    return Answerer(model, task["schema"], labels and Choices(labels)).here([batch], lambda: None)


@cache
def _opened(model: str) -> SavedModel:
    """The model on this worker's device, within its share of any memory that workers share."""
    address, given = json.loads(model)
    backend = choose_backend(given.get("device", "auto"))
    backend.select(int(os.environ["LOCAL_RANK"]))
    share = f"{backend.budget(int(os.environ['LOCAL_WORLD_SIZE']))}B"
    return SavedModel(address, DeviceOptions.parse({"memory": share} | given))


def _as_json(request: Request) -> Json:
    values = {field.name: getattr(request, field.name) for field in fields(request)}
    images = [base64.b64encode(picture.record).decode() for picture in values["images"]]
    options = request.options.select(ReplyOptions).flat()
    return values | {"options": options, "images": images, "parser": bool(request.parser)}


def _from_json(values: Json, parser: Parser) -> Request:
    images = [Picture(base64.b64decode(record)).held() for record in values["images"]]
    options, own = ReplyOptions.parse(values["options"]), parser if values["parser"] else None
    return replace(Request(**values), options=options, images=images, parser=own)
