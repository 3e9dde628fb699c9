"""Held-out loss."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch

from tunesmith import progress
from tunesmith.data.batching.ordering import Subset
from tunesmith.data.batching.packing import Packer
from tunesmith.data.tokenize.tokenizer import Tokenizer
from tunesmith.evaluation.next_line import Lines
from tunesmith.models.forward.base import Forward


@dataclass(frozen=True, slots=True)
class Loss:
    """A model's cross-entropy on a set of examples."""

    loss: float  # the mean over trained tokens, however the examples were packed
    perplexity: float
    examples: int
    tokens: int  # those that the loss is on
    next_line: float | None = None  # of code: the share of lines that would be written exactly
    lines: int | None = None


@torch.no_grad()
def measure_loss(
    forward: Forward,
    packer: Packer,
    examples: Subset,
    tokenizer: Tokenizer,
    between: Callable[[], None] = lambda: None,
) -> Loss:
    """The mean loss over trained tokens. `between` is called before each pack, and may raise."""
    total, targets, lines = 0.0, 0, Lines(tokenizer)
    is_code = examples.store.is_code
    with progress.task("Evaluating", examples.tokens // packer.world.size) as task:
        for pack in packer.pack_all(examples):
            between()
            if is_code:
                log_probs, likeliest = forward.scores(pack.to(forward.compute.device))
                total -= log_probs.sum().item()
                lines.add(pack, likeliest.cpu())
            else:
                total += forward(pack.to(forward.compute.device)).cross_entropy().item()
            targets += len(pack.labels)
            task.advance(len(pack.lineage))
    total, *counts = packer.world.total(total, targets, lines.right, lines.counted)
    targets, right, counted = map(int, counts)
    of_lines = (right / counted, counted) if counted else (None, None)
    return Loss(total / targets, perplexity(total / targets), len(examples), targets, *of_lines)


def perplexity(loss: float) -> float:
    """The perplexity of a mean loss, capped where it would overflow."""
    return math.exp(min(loss, 700))
