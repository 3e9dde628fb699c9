"""`Evaluation`, the one result of measuring a model: in a run, in `evaluate` and in `compare`."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple, Self

import numpy as np

from tunesmith.data.replies import states
from tunesmith.evaluation import metrics, statistics
from tunesmith.evaluation.metrics import Confusion, Metric, Response
from tunesmith.evaluation.statistics import Difference, Interval
from tunesmith.runs.answers import Answer

MAX_SPANS = 2000  # enough for any paired test, and small enough for a checkpoint's manifest

TaskScores = dict[str, dict[str, float]]
"""The metrics of each benchmark task. The standard error of `acc` is `acc_stderr`."""


class Span(NamedTuple):
    """One row of a paired test: a sequence's trained tokens, up to 256 of them, or a pair."""

    loss: float  # the sum over its tokens
    tokens: int
    score: float  # by the objective's measure; in SFT, whether greedy decoding writes these tokens


Spans = dict[str, Span]
"""Spans by a hash of their tokens, which neither packing nor the number of workers changes."""


@dataclass(frozen=True, slots=True)
class Answered:
    """One recall question, with the expected answer and the model's reply."""

    question: str
    answer: str
    reply: str
    right: bool

    @classmethod
    def of(cls, asked: Answer, reply: str | None) -> Self:
        """A reply is right if it states one of the expected answers in whole words."""
        text = str(reply or "")
        is_right = any(states(text, expected) for expected in asked.expected)
        return cls(asked.prompt, " / ".join(asked.expected), text, is_right)


@dataclass(frozen=True, slots=True)
class Evaluation:
    """A model's scores. A measure that was not requested is None, or empty."""

    loss: float | None = None  # the mean over trained tokens, however the examples were packed
    perplexity: float | None = None
    examples: int | None = None
    tokens: int | None = None  # trained tokens, over which the loss is taken
    next_line: float | None = None  # of code: the share of lines that would be written exactly
    lines: int | None = None
    recall: float | None = None
    answers: list[Answered] = field(default_factory=list)
    tasks: TaskScores = field(default_factory=dict)
    base: str | None = None  # the model that this one was tuned from, if it was scored too
    base_tasks: TaskScores = field(default_factory=dict)
    metrics: dict[str, float] = field(default_factory=dict)  # the task's own; the first is the main
    intervals: dict[str, Interval] = field(default_factory=dict)  # of the metrics, at 95%
    replies: int = 0  # the number that were scored
    unstopped: int = 0  # the number that were cut off at their limit
    confusions: list[Confusion] = field(default_factory=list)

    # What runs and comparisons work with. These are left out of `--json` and the reference page.
    set_losses: dict[str, float] = field(default_factory=dict, repr=False)  # of `NAME=DATA` sets
    spans: Spans = field(default_factory=dict, repr=False)
    responses: dict[str, Response] = field(default_factory=dict, repr=False)  # by their rows
    row_scores: list[float] = field(default_factory=list, repr=False)  # by the main metric

    @property
    def metric(self) -> str:
        """The name of the main metric, which is `loss` if there is no other."""
        return next(iter(self.metrics), "loss")

    @classmethod
    def of_loss(cls, total: float, tokens: int, examples: int, spans: Spans) -> Self:
        """The result of a loss that adds up to `total` over that many tokens."""
        mean = total / max(1, tokens)
        return cls(mean, perplexity(mean), examples, tokens, spans=merged([spans]))

    @classmethod
    def of_spans(cls, spans: Spans, examples: int) -> Self:
        """The result of a loss that `spans` cover in full."""
        total = sum(span.loss for span in spans.values())
        return cls.of_loss(total, sum(span.tokens for span in spans.values()), examples, spans)

    def with_scores(self, scores: Mapping[str, list[float]]) -> Self:
        """A copy with the mean of each metric's row scores, leaving out those that are NaN."""
        valid = {name: [x for x in rows if not math.isnan(x)] for name, rows in scores.items()}
        return replace(
            self,
            metrics={name: float(np.mean(rows)) for name, rows in valid.items()},
            intervals={name: statistics.interval(rows) for name, rows in valid.items()},
            row_scores=next(iter(scores.values())),
            replies=len(self.responses),
            unstopped=sum(not response.stopped for response in self.responses.values()),
        )

    def scored_by(self, metric: Metric | None) -> Self:
        """A copy with the responses scored by `metric`, and by the metrics reported beside it."""
        responses = list(self.responses.values())
        if not (metric and responses):
            return self
        result = self.with_scores(metrics.score_rows(metric, responses))
        is_classifier = metric.name == "macro_f1" or metrics.are_labels(responses)
        if "exact_match" not in result.metrics or not is_classifier:
            return result
        f1, interval = metrics.f1_of_classes(responses)
        return replace(
            result,
            metrics=result.metrics | {"macro_f1": f1},
            intervals=result.intervals | {"macro_f1": interval},
            confusions=metrics.commonest_confusions(responses),
        )

    def with_answers(self, answers: list[Answered]) -> Self:
        """A copy with the answers to the recall questions, and the share that are right."""
        recall = sum(answer.right for answer in answers) / len(answers) if answers else None
        return replace(self, recall=recall, answers=answers)


def merged(parts: Iterable[Mapping[str, Sequence[float]]]) -> Spans:
    """The spans of several parts, which may have been through JSON. Past 2,000, a fixed sample."""
    spans = {name: Span._make(span) for part in parts for name, span in part.items()}
    return {name: spans[name] for name in sorted(spans)[:MAX_SPANS]}


def span_difference(
    first: Evaluation, second: Evaluation, by_score: bool = False
) -> Difference | None:
    """The paired test of two models' losses, or of their spans' scores, if they share any span."""
    shared = [name for name in first.spans if name in second.spans]
    if not shared:
        return None
    first_losses, tokens, first_scores = zip(*(first.spans[name] for name in shared), strict=True)
    second_losses, _, second_scores = zip(*(second.spans[name] for name in shared), strict=True)
    if by_score:
        return statistics.paired(first_scores, second_scores)
    return statistics.paired(first_losses, second_losses, tokens)


def perplexity(loss: float) -> float:
    """The perplexity of a mean loss, capped where it would overflow."""
    return math.exp(min(loss, 700))
