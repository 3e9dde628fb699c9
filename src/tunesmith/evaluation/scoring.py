"""Scoring a model on a set of examples: its loss, and its replies by the task's metric."""

from collections import Counter
from dataclasses import dataclass, field, replace

from tunesmith.data.batching.ordering import Subset
from tunesmith.data.chat.chat_format import ChatFormat
from tunesmith.data.references import References
from tunesmith.errors import ConfigError
from tunesmith.evaluation import recall
from tunesmith.evaluation.loss import Loss, measure_loss
from tunesmith.evaluation.metrics import Row
from tunesmith.inference.engine import Engine

RowKey = tuple[int, int, int]
"""An example's file, its row, and its place in that row. These are alike under every tokenizer."""


@dataclass(frozen=True, slots=True)
class Measurement:
    """A model's loss on some examples, and its replies to them if it was asked for any."""

    loss: Loss
    rows: dict[RowKey, Row] = field(default_factory=dict)


def measure(
    engine: Engine,
    chat: ChatFormat,
    examples: Subset,
    context: int | None,
    replies: int | None,
) -> Measurement:
    """Measure the loss, and have that many examples answered: all of them if `replies` is None."""
    references = References(chat).sample(examples, len(examples) if replies is None else replies)
    if replies != 0 and not references:
        raise ConfigError(
            "No row has a prompt and a whole answer, so no reply can be scored.",
            "Use --metric loss, or if the answers were cut, a larger --max-length.",
        )
    longest = examples.store.recipe.options["max_length"]
    with engine.for_evaluation(examples.longest, examples.tokens) as (forward, packer):
        loss = measure_loss(forward, replace(packer, longest=longest), examples, chat.tokenizer)
    written = recall.ask(
        engine, chat, recall.from_references("held_out", references, chat), context
    )
    files, rows = (examples.store.column(name).tolist() for name in ("file", "row"))
    found, seen = {}, Counter[tuple[int, int]]()
    for one, reply in zip(references, written, strict=True):
        seen[place := (files[one.number], rows[one.number])] += 1
        found[(*place, seen[place])] = Row(one.prompt, one.answer, reply.text, reply.stopped)
    return Measurement(loss, found)
