"""Scoring a model on a set of examples: its loss, and its replies by the task's metric."""

import math
from collections import Counter
from dataclasses import dataclass, field, replace

from tunesmith.data.batching.ordering import Subset
from tunesmith.data.chat.chat_format import ChatFormat
from tunesmith.data.references import Reference, References
from tunesmith.errors import ConfigError, DataError
from tunesmith.evaluation import preferences, recall
from tunesmith.evaluation.loss import Loss, Span, measure_loss
from tunesmith.evaluation.metrics import Row, Scores
from tunesmith.evaluation.rollouts import Sampler
from tunesmith.inference.engine import Engine
from tunesmith.inference.generate import Reply
from tunesmith.inference.loaded import LoadedModel
from tunesmith.ops.sequence import Role

RowKey = tuple[int, int, int]
"""An example's file, its row, and its place in that row. These are alike under every tokenizer."""


@dataclass(frozen=True, slots=True)
class Measurement:
    """A model's loss on some examples, and its replies to them if it was asked for any."""

    loss: Loss | None  # prompts alone have none
    rows: dict[RowKey, Row] = field(default_factory=dict)
    scores: Scores | None = None  # of pairs, or of rewarded replies: by the data's own measure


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
    return Measurement(loss, _by_row(examples, references, written))


def measure_preferences(
    engine: Engine, examples: Subset, reference: LoadedModel | None
) -> Measurement:
    """Measure how often the chosen answer ranks higher, and the loss on the chosen answers.

    `reference` is the model that DPO or KTO started from. It is scored first, and then unloaded.
    """

    def logprobs(model: Engine) -> preferences.LogProbs:
        with model.for_evaluation(examples.longest, examples.tokens) as (forward, packer):
            return preferences.logprobs_of(forward, packer, examples)

    rows = examples.take(slice(None))
    if not (pairs := preferences.contests(rows)):
        raise DataError("Every answer has the same label.", "Give both good answers and bad ones.")
    before = logprobs(reference) if reference else None
    if reference:
        reference.unload()
    policy = logprobs(engine)
    wins = {
        "preference_accuracy": preferences.wins(pairs, policy, before),
        "likelihood_accuracy": preferences.wins(pairs, policy, None),
    }
    chosen = (s for example in rows for s in example if s.role is Role.CHOSEN)
    spans = {f"{s.key:x}": Span(-policy[s.key], s.targets, 0) for s in chosen}
    return Measurement(Loss.of(spans, len(examples)), scores=Scores.of(wins))


def measure_rewards(sampler: Sampler, examples: Subset, replies: int | None) -> Measurement:
    """Reward the greedy replies to that many prompts: to all of them if `replies` is None."""
    references = References(sampler.chat).sample(examples, replies or len(examples))
    prompts = [examples.store[one.number][0] for one in references]
    rollouts = [one for (one,) in sampler.roll_out(examples.store, prompts).groups]
    if all(math.isnan(one.reward) for one in rollouts):
        raise DataError("The reward is None for every reply.", "Name a --reward that scores them.")
    cut = sum(not one.reply.stopped for one in rollouts)
    scores = Scores.of({"reward": [one.reward for one in rollouts]}, cut)
    return Measurement(None, _by_row(examples, references, [one.reply for one in rollouts]), scores)


def _by_row(
    examples: Subset, references: list[Reference], written: list[Reply]
) -> dict[RowKey, Row]:
    files, rows = (examples.store.column(name).tolist() for name in ("file", "row"))
    found, seen = {}, Counter[tuple[int, int]]()
    for one, reply in zip(references, written, strict=True):
        seen[place := (files[one.number], rows[one.number])] += 1
        found[(*place, seen[place])] = Row(one.prompt, one.answer, reply.text, reply.stopped)
    return found
