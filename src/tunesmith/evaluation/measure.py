"""`measure`: the one way in which a run, `evaluate` and `compare` measure a model on examples."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Self

from tunesmith.backends.world import SINGLE, World
from tunesmith.config import MeasureOptions, ReplyOptions
from tunesmith.data.batching.ordering import Subset
from tunesmith.data.batching.packing import Packer
from tunesmith.data.chat.chat_format import ChatFormat
from tunesmith.data.references import Reference, References
from tunesmith.errors import ConfigError, DataError
from tunesmith.evaluation import preferences, questions
from tunesmith.evaluation.loss import measure_loss
from tunesmith.evaluation.metrics import Response
from tunesmith.evaluation.result import Evaluation, Span
from tunesmith.evaluation.rollouts import Sampler
from tunesmith.inference import batched
from tunesmith.inference.engine import Engine, LoadedModel
from tunesmith.inference.prompts import Reply
from tunesmith.inference.request import Request
from tunesmith.models.forward.base import Forward
from tunesmith.ops.sequence import Role
from tunesmith.runs.answers import Answer

_REASONING_TOKENS = 4096


@dataclass(frozen=True, slots=True)
class EvaluatedModel:
    """A model to measure, whether it is in training or was loaded from a folder."""

    engine: Engine
    chat: ChatFormat
    context: int | None  # its context length
    between: Callable[[], None] = lambda: None  # called between forward passes, and may raise
    world: World = SINGLE  # the workers that share the questions
    max_new_tokens: int | None = None  # in place of each question's own limit
    reasoning_tokens: int = 0  # that are added to that limit for a reply that reasons

    @classmethod
    def saved(
        cls, engine: Engine, chat: ChatFormat, context: int | None, options: MeasureOptions
    ) -> Self:
        """A model outside a run. No run's budget limits it, so it has room to reason."""
        limit = options.max_new_tokens
        return cls(engine, chat, context, max_new_tokens=limit, reasoning_tokens=_REASONING_TOKENS)

    def ask(self, asked: Sequence[Answer]) -> list[Reply]:
        """The greedy reply to each question."""
        world, parse = self.world, self.chat.parser.parse
        mine = asked[world.rank :: world.size]
        own = self._replies(mine, 0)
        if self.reasoning_tokens and not self.max_new_tokens:
            cut = [n for n, reply in enumerate(own) if reply.reasoning and not reply.stopped]
            longer = self._replies([mine[n] for n in cut], self.reasoning_tokens)
            for n, reply in zip(cut, longer, strict=True):
                own[n] = reply
        shares = world.gather([[reply.text, reply.stopped] for reply in own])
        written = (shares[n % world.size][n // world.size] for n in range(len(asked)))
        return [
            Reply(text, stopped, parsed=parse(text, one.ids))
            for one, (text, stopped) in zip(asked, written, strict=True)
        ]

    def _replies(self, asked: Sequence[Answer], more: int) -> list[Reply]:
        requests = []
        for one in asked:
            limit = self.max_new_tokens or one.limit + more
            room = min(limit, self.context - len(one.ids)) if self.context else limit
            options = ReplyOptions.parse({"max_new_tokens": max(1, room)})
            requests.append(Request(one.ids, one.stops, options, parser=self.chat.parser))
        return batched.write_all(self.engine, self.chat.tokenizer, requests, self.between)


def measure(
    model: EvaluatedModel,
    examples: Subset,
    *,
    replies: int | None = 0,
    own_loss: Callable[[Subset, Forward, Packer], Evaluation] | None = None,
    reference: LoadedModel | None = None,
    sampler: Sampler | None = None,
) -> Evaluation:
    """Measure the loss on `examples`, and have `replies` of them answered: all, if that is None.

    A run passes its objective's `own_loss`. Otherwise text gets the cross-entropy, and judged
    answers are ranked, against the `reference` model if there is one. Prompts alone have no loss,
    and are answered and rewarded by `sampler`. `Evaluation.scored_by` then scores the replies.
    """
    model.engine.expect_images(examples.store.pictures.most_tokens)
    if sampler:
        return _reward(sampler, examples, replies or len(examples))
    if examples.store.traits.ranks_answers and not own_loss:
        return _rank(model.engine, examples, reference)

    rows = References(model.chat).sample(examples, len(examples) if replies is None else replies)
    if replies != 0 and not rows:
        raise ConfigError(
            "No row has a prompt and a whole answer, so no reply can be scored.",
            "Use --metric loss, or if the answers were cut, a larger --max-length.",
        )
    with model.engine.for_evaluation(examples.longest, examples.tokens) as (forward, packer):
        if own_loss:
            result = own_loss(examples, forward, packer)
        else:
            packer = replace(packer, longest=examples.store.recipe.options["max_length"])
            result = measure_loss(forward, packer, examples, model.chat.tokenizer)
    if not rows:
        return result
    written = model.ask(questions.from_references("held_out", rows, model.chat))
    return replace(result, responses=_responses(examples, rows, written))


def _rank(engine: Engine, examples: Subset, reference: LoadedModel | None) -> Evaluation:
    """How often the chosen answer ranks higher, and the loss on the chosen answers."""

    def logprobs(model: Engine) -> preferences.LogProbs:
        model.expect_images(examples.store.pictures.most_tokens)
        with model.for_evaluation(examples.longest, examples.tokens) as (forward, packer):
            return preferences.logprobs_of(forward, packer, examples)

    rows = examples.take(slice(None))
    if not (pairs := preferences.contests(rows)):
        raise DataError("Every answer has the same label.", "Give both good answers and bad ones.")
    before = None
    if reference:
        before = logprobs(reference)
        reference.unload()  # both need not fit at once
    policy = logprobs(engine)
    wins = {
        "preference_accuracy": preferences.wins(pairs, policy, before),
        "likelihood_accuracy": preferences.wins(pairs, policy, None),
    }
    chosen = [answer for row in rows for answer in row if answer.role is Role.CHOSEN]
    spans = {f"{answer.key:x}": Span(-policy[answer.key], answer.targets, 0) for answer in chosen}
    return Evaluation.of_spans(spans, len(examples)).with_scores(wins)


def _reward(sampler: Sampler, examples: Subset, count: int) -> Evaluation:
    """The reward of the greedy replies to that many prompts."""
    rows = References(sampler.chat).sample(examples, count)
    prompts = [examples.store[row.number][0] for row in rows]
    rollouts = [rollout for (rollout,) in sampler.roll_out(examples.store, prompts).groups]
    if all(math.isnan(rollout.reward) for rollout in rollouts):
        raise DataError("The reward is None for every reply.", "Name a --reward that scores them.")
    responses = _responses(examples, rows, [rollout.reply for rollout in rollouts])
    result = Evaluation(examples=len(rows), responses=responses)
    return result.with_scores({"reward": [rollout.reward for rollout in rollouts]})


def _responses(
    examples: Subset, rows: list[Reference], replies: list[Reply]
) -> dict[str, Response]:
    """The replies by their file, row and place in that row, which are alike in every tokenizer."""
    files, numbers = examples.store.column("file"), examples.store.column("row")
    responses, seen = {}, Counter[str]()
    for row, reply in zip(rows, replies, strict=True):
        origin = f"{files[row.number]}.{numbers[row.number]}"
        seen[origin] += 1
        response = Response(row.prompt, row.parsed.said, reply.said, reply.stopped)
        responses[f"{origin}.{seen[origin]}"] = response
    return responses
