"""KTO: a loss on single answers that are labelled as good or bad."""

from bisect import bisect_left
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
from tunesmith.evaluation.loss import Loss as HeldOutLoss
from tunesmith.evaluation.loss import Span
from tunesmith.inference import logprobs
from tunesmith.models.forward.base import Forward
from tunesmith.objectives.base import Loss, RunContext
from tunesmith.objectives.reference import Reference
from tunesmith.ops.device import send
from tunesmith.ops.outputs import Outputs
from tunesmith.ops.pack import Pack
from tunesmith.ops.sequence import Role, TokenSequence

_BALANCED = 4 / 3  # the paper's limit on the ratio of the two labels' total weights
_MOST_SKIPPED = 64  # neighbours with the same prompt


def kto_loss(log_ratio: Tensor, is_good: Tensor, baseline: float, beta: float) -> Tensor:
    """KTO (Ethayarajh et al., 2024), for each answer, from log p - log p_reference."""
    return torch.sigmoid(beta * torch.where(is_good, baseline - log_ratio, log_ratio - baseline))


class KTO:
    """The mean loss of a step's answers, with the rarer label weighted up to match the other.

    The baseline is the step's mean log-ratio on answers that follow the wrong prompt, if that is
    above 0. Each row's wrong answer is fixed by the data, so the reference scores it only once.
    """

    measure: str | None = "preference_accuracy"

    def __init__(self, run: RunContext) -> None:
        self._run, self._beta = run, run.spec.settings.objective.beta or 0.0
        self.reference = Reference(run, self._mismatched)
        self._baseline = 0.0

    def prepare(self, batch: Batch, model: Forward) -> Batch:
        wrong, reference = self._mismatched(batch.examples), self.reference.logprobs
        policy = logprobs.by_key(model, batch.packer, wrong, self._run.between) if wrong else {}
        ratios = [preferences.standing(sequence, policy, reference) for (sequence,) in wrong]
        self._baseline = max(0.0, float(np.mean(ratios or 0)))
        return replace(batch, metrics={"kl": self._baseline})

    def normalizer(self, batch: Batch) -> float:
        return len(batch.examples)

    def loss(self, outputs: Outputs, pack: Pack) -> Loss:
        sums = pack.sum_by_sequence(outputs.logprobs())
        if not len(pack.labels):
            return Loss(sums.sum())
        reference, is_good, weights = send(self._constants(pack.sequences), sums.device)
        ratios = sums - reference
        margins = torch.where(is_good, 1, -1) * (ratios.detach() - self._baseline)
        return Loss(
            (weights * kto_loss(ratios, is_good, self._baseline, self._beta)).sum(),
            {
                "preference_accuracy": ((margins.sign() + 1) / 2).sum(),
                "margin": self._beta * margins.sum(),
            },
        )

    def evaluate(self, examples: Subset, model: Forward, packer: Packer) -> HeldOutLoss:
        """The loss at a baseline of 0. Each span is a good answer and a bad one."""
        policy = preferences.logprobs_of(model, packer, examples, self._run.between)
        rows = examples.take(slice(None))
        answers = [sequence for (sequence,) in rows]
        reference, is_good, weights = self._constants(answers)
        ratios = torch.tensor([policy[answer.key] for answer in answers]) - reference
        losses = (weights * kto_loss(ratios, is_good, 0.0, self._beta)).tolist()
        of = {id(answer): loss for answer, loss in zip(answers, losses, strict=True)}
        pairs = preferences.contests(rows)
        wins = preferences.wins(pairs, policy, self.reference.logprobs)
        spans = {
            f"{good.key ^ bad.key >> 1:x}": Span(of[id(good)] + of[id(bad)], 2, win)
            for (good, bad), win in zip(pairs, wins, strict=True)
        }
        found = HeldOutLoss.of(spans, len(rows))
        return replace(found, loss=float(np.mean(losses)), tokens=len(rows))

    def _constants(self, answers: Sequence[TokenSequence]) -> list[Tensor]:
        """Each answer's reference score, whether it is good, and its weight."""
        return [
            torch.tensor([self.reference.logprobs[answer.key] for answer in answers]),
            torch.tensor([answer.role is Role.CHOSEN for answer in answers]),
            torch.tensor([self._weights[answer.role] for answer in answers]),
        ]

    @cached_property
    def _weights(self) -> dict[Role, float]:
        examples = self._run.examples
        roles = examples.store.column("role")[examples.numbers]
        counts = {role: int((roles == role).sum()) for role in (Role.CHOSEN, Role.REJECTED)}
        ratios = {role: max(counts.values()) / n if n else 1.0 for role, n in counts.items()}
        return {role: ratio if ratio > _BALANCED else 1.0 for role, ratio in ratios.items()}

    @cached_property
    def _numbers(self) -> list[int]:
        return list(np.unique(self._run.examples.numbers).tolist())

    def _mismatched(self, examples: Sequence[Example]) -> list[Example]:
        """Each prompt, with the answer of the nearest row before it that has another prompt."""
        found: list[Example] = []
        for (own,) in examples:
            prompt, place = _prompt_of(own), bisect_left(self._numbers, own.example)
            before = range(place - 1, place - 1 - _MOST_SKIPPED, -1)
            others = (
                self._run.examples.store[self._numbers[n % len(self._numbers)]][0] for n in before
            )
            if other := next(
                (s for s in others if not np.array_equal(_prompt_of(s), prompt)), None
            ):
                start, limit = len(_prompt_of(other)), self._run.spec.settings.data.max_length
                ids = np.concatenate([prompt, other.ids[start:]])
                trained = np.concatenate([own.trained[: len(prompt)], other.trained[start:]])
                found.append((TokenSequence(ids[:limit], trained[:limit]),))
        return found


def _prompt_of(sequence: TokenSequence) -> NDArray[np.int32]:
    return sequence.ids[: sequence.trained.argmax()]
