"""Held-out loss: its mean, and each sequence's own, by which two models are compared in pairs."""

import hashlib
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from tunesmith import progress
from tunesmith.data.batching.ordering import Subset
from tunesmith.data.batching.packing import Packer
from tunesmith.data.tokenize.tokenizer import Tokenizer
from tunesmith.evaluation.next_line import Lines
from tunesmith.evaluation.statistics import Difference, paired
from tunesmith.models.forward.base import Forward
from tunesmith.ops.pack import Pack

# A longer sequence counts as several spans, or two documents could prove nothing.
_SPAN_TOKENS = 256
_MAX_SPANS = 2000  # enough for any paired test, and small enough for a checkpoint's manifest


class Span(NamedTuple):
    """The scores of one sequence's trained tokens, or of up to 256 of them."""

    loss: float  # the sum over its tokens
    tokens: int
    score: float  # by the objective's measure; in SFT, whether greedy decoding writes just these


Spans = dict[str, Span]
"""By a hash of each one's tokens, so that neither packing nor workers change its name."""


@dataclass(frozen=True, slots=True)
class Loss:
    """A model's cross-entropy on a set of examples."""

    loss: float  # the mean over trained tokens, however the examples were packed
    perplexity: float
    examples: int
    tokens: int  # those that the loss is on
    next_line: float | None = None  # of code: the share of lines that would be written exactly
    lines: int | None = None
    spans: Spans = field(default_factory=dict)

    @classmethod
    def of(cls, spans: Spans, examples: int) -> "Loss":
        """The mean loss of these spans."""
        tokens = sum(span.tokens for span in spans.values())
        mean = sum(span.loss for span in spans.values()) / max(1, tokens)
        return cls(mean, perplexity(mean), examples, tokens, spans=merged([spans]))


@torch.no_grad()
def measure_loss(
    forward: Forward,
    packer: Packer,
    examples: Subset,
    tokenizer: Tokenizer,
    between: Callable[[], None] = lambda: None,
) -> Loss:
    """The mean loss over trained tokens. `between` is called before each pack, and may raise."""
    total, targets, lines, is_code = 0.0, 0, Lines(tokenizer), examples.store.is_code
    spans: Spans = {}
    with progress.task("Evaluating", examples.tokens // packer.world.size) as task:
        for pack in packer.pack_all(examples):
            between()
            log_probs, likeliest = (
                x.cpu() for x in forward.scores(pack.to(forward.compute.device))
            )
            total -= log_probs.sum().item()
            targets += len(pack.labels)
            if is_code:
                lines.add(pack, likeliest)
            spans.update(_spans_of(pack, log_probs, likeliest))
            if len(spans) > 2 * _MAX_SPANS:
                spans = merged([spans])
            task.advance(len(pack.lineage))
    total, *counts = packer.world.total(total, targets, lines.right, lines.counted)
    targets, right, counted = map(int, counts)
    next_line = right / counted if counted else None
    mean, spans = total / targets, merged(packer.world.gather(spans))
    return Loss(mean, perplexity(mean), len(examples), targets, next_line, counted or None, spans)


def merged(parts: list[Spans]) -> Spans:
    """The spans of several parts, which may have been through JSON. Past 2,000, a fixed sample."""
    spans = {name: Span(*span) for part in parts for name, span in part.items()}
    return {name: spans[name] for name in sorted(spans)[:_MAX_SPANS]}


def compare(first: Spans, second: Spans, by_score: bool = False) -> Difference | None:
    """The paired difference in loss, or in score. None if they have no span in common."""
    if not (pairs := [(span, second[name]) for name, span in first.items() if name in second]):
        return None
    if by_score:
        return paired([a.score for a, _ in pairs], [b.score for _, b in pairs])
    losses = ([a.loss for a, _ in pairs], [b.loss for _, b in pairs])
    return paired(*losses, sizes=[a.tokens for a, _ in pairs])


def perplexity(loss: float) -> float:
    """The perplexity of a mean loss, capped where it would overflow."""
    return math.exp(min(loss, 700))


def _spans_of(pack: Pack, log_probs: Tensor, likeliest: Tensor) -> Iterator[tuple[str, Span]]:
    order = pack.owners.argsort(stable=True)
    ends = np.cumsum([segment.trained for segment in pack.segments])[:-1]
    columns = (pack.labels, -log_probs.double(), likeliest == pack.labels)
    by_sequence = zip(*(np.split(x[order].numpy(), ends) for x in columns), strict=True)
    inputs = pack.ids[pack.lineage].split(pack.lengths)
    for ids, (labels, losses, hits) in zip(inputs, by_sequence, strict=True):
        name = hashlib.blake2b(ids.numpy().tobytes() + labels.tobytes(), digest_size=6).hexdigest()
        for start in range(0, len(labels), _SPAN_TOKENS):
            part = slice(start, start + _SPAN_TOKENS)
            span = Span(float(losses[part].sum()), len(losses[part]), bool(hits[part].all()))
            yield f"{name}.{start}", span
