"""KTO: a loss on single answers that are labelled as good or bad."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tunesmith.data.batching.ordering import Subset
from tunesmith.data.batching.packing import Batch, Packer
from tunesmith.data.tokenize.examples import Example
from tunesmith.evaluation import preferences
from tunesmith.evaluation.result import Evaluation, Span
from tunesmith.inference import logprobs
from tunesmith.models.forward.base import Forward
from tunesmith.objectives import traits
from tunesmith.objectives.base import Loss, Objective
from tunesmith.objectives.preference import span_name, wins
from tunesmith.objectives.scorers import StoredReference
from tunesmith.ops.outputs import Outputs
from tunesmith.ops.pack import Pack
from tunesmith.ops.sequence import Role, TokenSequence

_BALANCED = 4 / 3  # the paper's limit on the ratio of the two labels' total weights
_MOST_SKIPPED = 64  # neighbours with the same prompt


def kto_loss(margins: Tensor, beta: float) -> Tensor:
    """KTO (Ethayarajh et al., 2024), for each answer.

    A good answer's margin is log p - log p_reference - baseline, and a bad one's the negative.
    """
    return torch.sigmoid(-beta * margins)


class KTO(Objective):
    """The mean loss of a step's answers, with the rarer label weighted up to match the other.

    The baseline is the step's mean log-ratio on answers that follow the wrong prompt, if that is
    above 0. Each row's wrong answer is fixed by the data, so the reference scores it only once.
    """

    traits = traits.KTO

    @cached_property
    def beta(self) -> float:
        return self.run.settings.objective.beta or 0.0

    @cached_property
    def scorer(self) -> StoredReference:
        return StoredReference(self.run, extra=self._mismatched)

    def prepare(self, batch: Batch, model: Forward) -> Batch:
        """Set each answer's `baseline`, and the `weight` of its label."""
        baseline = 0.0
        if wrong := self._mismatched(batch.examples):
            policy = logprobs.by_key(model, batch.packer, wrong, self.run.between)
            ratios = [preferences.standing(one, policy, self.scorer.logprobs) for (one,) in wrong]
            baseline = max(0.0, float(np.mean(ratios)))
        examples = [
            (replace(answer, baseline=baseline, weight=self._weights[answer.role]),)
            for (answer,) in batch.examples
        ]
        return replace(batch, examples=examples, metrics={"kl": baseline})

    def loss(self, outputs: Outputs, pack: Pack) -> Loss:
        answers = pack.sequences
        references = pack.tensor([answer.reference for answer in answers])
        baselines = pack.tensor([answer.baseline or 0.0 for answer in answers])
        signs = pack.tensor([_sign(answer) for answer in answers])
        weights = pack.tensor([answer.weight for answer in answers]) * signs.abs()
        margins = signs * (pack.sum_by_sequence(outputs.logprobs()) - references - baselines)
        metrics = {
            "preference_accuracy": (wins(margins) * signs.abs()).sum(),
            "margin": self.beta * margins.sum(),
        }
        return Loss((weights * kto_loss(margins, self.beta)).sum(), metrics)

    def evaluate(self, examples: Subset, model: Forward, packer: Packer) -> Evaluation:
        """The loss at a baseline of 0. Each span is a good answer and a bad one."""
        policy = preferences.logprobs_of(model, packer, examples, self.run.between)
        reference = self.scorer.logprobs

        def loss_of(answer: TokenSequence) -> float:
            margin = _sign(answer) * preferences.standing(answer, policy, reference)
            return self._weights[answer.role] * kto_loss(torch.tensor(margin), self.beta).item()

        rows = examples.take(slice(None))
        pairs = preferences.contests(rows)
        spans = {}
        for (good, bad), win in zip(pairs, preferences.wins(pairs, policy, reference), strict=True):
            spans[span_name(good, bad)] = Span(loss_of(good) + loss_of(bad), 2, win)
        mean = float(np.mean([loss_of(answer) for (answer,) in rows]))
        return replace(Evaluation.of_spans(spans, len(rows)), loss=mean, tokens=len(rows))

    @cached_property
    def _weights(self) -> dict[Role, float]:
        examples = self.run.examples
        roles = examples.store.column("role")[examples.numbers]
        counts = {role: int((roles == role).sum()) for role in (Role.CHOSEN, Role.REJECTED)}
        ratios = {role: max(counts.values()) / n if n else 1.0 for role, n in counts.items()}
        return {role: ratio if ratio > _BALANCED else 1.0 for role, ratio in ratios.items()}

    @cached_property
    def _numbers(self) -> NDArray[np.int64]:
        return np.unique(self.run.examples.numbers)

    def _mismatched(self, examples: Sequence[Example]) -> list[Example]:
        """Each example's prompt, followed by an answer to another prompt."""
        limit = self.run.settings.data.max_length
        found: list[Example] = []
        for (own,) in examples:
            if other := self._neighbour(own):
                end, start = own.prompt_length, other.prompt_length
                ids = np.concatenate([own.ids[:end], other.ids[start:]])
                trained = np.concatenate([own.trained[:end], other.trained[start:]])
                found.append((TokenSequence(ids[:limit], trained[:limit]),))
        return found

    def _neighbour(self, own: TokenSequence) -> TokenSequence | None:
        """The nearest training row before this one that has another prompt."""
        place = int(self._numbers.searchsorted(own.example))
        for distance in range(1, _MOST_SKIPPED + 1):
            number = int(self._numbers[(place - distance) % len(self._numbers)])
            (other,) = self.run.examples.store[number]
            if not np.array_equal(other.ids[: other.prompt_length], own.ids[: own.prompt_length]):
                return other
        return None


def _sign(answer: TokenSequence) -> int:
    """1 for a good answer, -1 for a bad one, and 0 for the filler in an empty pack."""
    return {Role.CHOSEN: 1, Role.REJECTED: -1}.get(answer.role, 0)
