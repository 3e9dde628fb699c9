"""Preference accuracy: how often a model ranks a chosen answer above a rejected one."""

from collections.abc import Callable, Iterator, Mapping, Sequence

from tunesmith import progress
from tunesmith.data.batching.ordering import Subset
from tunesmith.data.batching.packing import Packer
from tunesmith.data.tokenize.examples import Example
from tunesmith.inference import logprobs
from tunesmith.models.forward.base import Forward
from tunesmith.ops.sequence import Role, TokenSequence

_WINDOW = 128  # examples that are packed together

LogProbs = Mapping[int, float]
"""The log-probability of each sequence's trained tokens, by its `key`."""


def windows(examples: Subset) -> Iterator[list[Example]]:
    """The examples of an evaluation set, as they are packed together."""
    return (examples.take(slice(n, n + _WINDOW)) for n in range(0, len(examples), _WINDOW))


def logprobs_of(
    forward: Forward, packer: Packer, examples: Subset, between: Callable[[], None] = lambda: None
) -> LogProbs:
    """The log-probabilities of all the answers in an evaluation set."""
    found: dict[int, float] = {}
    with progress.task("Evaluating", len(examples)) as task:
        for window in windows(examples):
            found |= logprobs.by_key(forward, packer, window, between)
            task.advance(len(window))
    return found


def contests(examples: Sequence[Example]) -> list[tuple[TokenSequence, TokenSequence]]:
    """The pairs. Of labelled answers, each good one meets a bad one, and none takes part twice."""
    sequences = [sequence for example in examples for sequence in example]
    good, bad = ([s for s in sequences if s.role is role] for role in (Role.CHOSEN, Role.REJECTED))
    return list(zip(good, bad, strict=False))


def standing(sequence: TokenSequence, policy: LogProbs, reference: LogProbs | None) -> float:
    """What answers rank by: the log-ratio to a reference, or else the mean log-probability."""
    if reference is None:
        return policy[sequence.key] / sequence.targets
    return policy[sequence.key] - reference[sequence.key]


def wins(
    pairs: Sequence[tuple[TokenSequence, TokenSequence]],
    policy: LogProbs,
    reference: LogProbs | None,
) -> list[float]:
    """For each pair, 1 if the chosen answer ranks higher, 0 if lower, and a half for a tie."""
    ranked = ([standing(side, policy, reference) for side in pair] for pair in pairs)
    return [0.5 if chosen == rejected else float(chosen > rejected) for chosen, rejected in ranked]
