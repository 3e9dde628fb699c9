"""Preference objectives: DPO, ORPO and SimPO on pairs of answers, and KTO on labelled ones."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional as F

from tunesmith.data.batching.ordering import Subset
from tunesmith.data.batching.packing import Batch, Packer
from tunesmith.data.tokenize.examples import Example
from tunesmith.errors import ConfigError
from tunesmith.evaluation import preferences
from tunesmith.evaluation.preferences import LogProbs
from tunesmith.evaluation.result import Evaluation, Span, Spans
from tunesmith.inference import logprobs
from tunesmith.models.forward.base import Forward
from tunesmith.objectives import traits
from tunesmith.objectives.base import Loss, Objective
from tunesmith.objectives.scorers import StoredReference
from tunesmith.ops.outputs import Outputs
from tunesmith.ops.pack import Pack
from tunesmith.ops.sequence import Role, TokenSequence

_MAX_LOGPROB = -1e-6  # the odds of a memorised answer would be infinite
_BALANCED = 4 / 3  # KTO's limit on the ratio of the two labels' total weights
_MOST_SKIPPED = 64  # neighbours with the same prompt, in KTO's search for another


def odds_ratio_loss(chosen: Tensor, rejected: Tensor, beta: float) -> Tensor:
    """The term that ORPO (Hong et al., 2024) adds to SFT, from the mean log-probabilities."""

    def log_odds(logprob: Tensor) -> Tensor:
        return logprob - (-logprob.clamp(max=_MAX_LOGPROB).expm1()).log()

    return -beta * F.logsigmoid(log_odds(chosen) - log_odds(rejected))


def kto_loss(margins: Tensor, beta: float) -> Tensor:
    """KTO (Ethayarajh et al., 2024), for each answer.

    A good answer's margin is log p - log p_reference - baseline, and a bad one's the negative.
    """
    return torch.sigmoid(-beta * margins)


class Pairs(NamedTuple):
    """The pairs in a pack, by their answers' rewards.

    A pair that is too long for one pack appears in two, each time with one reward held constant.
    """

    chosen: Tensor  # [pairs]
    rejected: Tensor  # [pairs]
    shares: Tensor  # [pairs] a half if the pair appears in two packs, and otherwise 1
    logprobs: Tensor  # [sequences] each answer's summed log-probability

    def sum(self, values: Tensor) -> Tensor:
        """The sum of `values` [pairs], in which a pair counts once over all of its packs."""
        return (values - (1 - self.shares) * values.detach()).sum()


class Preference(Objective):
    """An objective that raises the rewards of chosen answers, and lowers those of rejected ones.

    A reward is log p - log p_reference for DPO and KTO, and the mean log p for ORPO and SimPO.
    """

    @cached_property
    def scorer(self) -> StoredReference | None:
        return StoredReference(self.run) if self.traits.has_reference else None

    def normalizer(self, batch: Batch) -> float:
        return len(batch.examples)

    def rewards(self, logprobs: Tensor, pack: Pack) -> Tensor:
        """The reward of each answer in a pack, from its summed log-probability."""
        if self.traits.has_reference:
            return logprobs - pack.tensor([answer.reference for answer in pack.sequences])
        return logprobs / pack.tensor([max(answer.targets, 1) for answer in pack.sequences])

    def _reward(self, answer: TokenSequence, policy: LogProbs) -> float:
        """The same for one answer, from the result of a scoring pass."""
        return preferences.standing(answer, policy, self.scorer.logprobs if self.scorer else None)

    def _spans(
        self, pairs: Sequence[Example], losses: list[float], policy: LogProbs, rows: int
    ) -> Spans:
        """A span for each pair of so many `rows`, whose score says if it is ranked rightly."""
        spans = {}
        for (chosen, rejected), loss in zip(pairs, losses, strict=True):
            margin = torch.tensor(self._reward(chosen, policy) - self._reward(rejected, policy))
            spans[f"{chosen.key ^ rejected.key >> 1:x}"] = Span(loss, rows, _wins(margin).item())
        return spans


class Pairwise(Preference):
    """The mean loss of a step's pairs. Both answers follow one pass over their prompt."""

    @abstractmethod
    def pair_loss(self, chosen: Tensor, rejected: Tensor) -> Tensor:
        """Each pair's loss, from its answers' rewards. Held-out pairs are scored by it too."""

    def prepare(self, batch: Batch, model: Forward) -> Batch:
        """Where a pair fits no pack, give each answer the other's reward as its `baseline`."""
        too_long = [pair for pair in batch.examples if not batch.packer.keeps_together(pair)]
        if not too_long:
            return batch
        policy = logprobs.by_key(model, batch.packer, too_long, self.run.between)

        def with_baselines(pair: Example) -> Example:
            if batch.packer.keeps_together(pair):
                return pair
            chosen, rejected = pair
            return (
                replace(chosen, baseline=self._reward(rejected, policy)),
                replace(rejected, baseline=self._reward(chosen, policy)),
            )

        return replace(batch, examples=[with_baselines(pair) for pair in batch.examples])

    def loss(self, outputs: Outputs, pack: Pack) -> Loss:
        return self._ranking_loss(self.pairs(outputs, pack))

    def pairs(self, outputs: Outputs, pack: Pack) -> Pairs:
        """The rewards of each pair that has an answer in the pack."""
        answers = pack.sequences
        sums = pack.sum_by_sequence(outputs.logprobs())
        # An answer from another pack stands in as a constant, after this pack's own.
        baselines = pack.tensor([answer.baseline or 0.0 for answer in answers])
        rewards = torch.cat([self.rewards(sums, pack), baselines])
        chosen, rejected, shares = [], [], []
        for own, answer in enumerate(answers):
            is_split = answer.baseline is not None
            other = len(answers) + own if is_split else own + 1
            if answer.role is Role.CHOSEN or is_split:
                chosen.append(own if answer.role is Role.CHOSEN else other)
                rejected.append(other if answer.role is Role.CHOSEN else own)
                shares.append(0.5 if is_split else 1.0)
        return Pairs(
            chosen=rewards[pack.tensor(chosen, torch.long)],
            rejected=rewards[pack.tensor(rejected, torch.long)],
            shares=pack.tensor(shares),
            logprobs=sums,
        )

    def evaluate(self, examples: Subset, model: Forward, packer: Packer) -> Evaluation:
        policy = preferences.logprobs_of(model, packer, examples, self.run.between)
        pairs = examples.take(slice(None))
        losses = self._held_out_losses(pairs, policy).tolist()
        return Evaluation.of_spans(self._spans(pairs, losses, policy, rows=1), len(examples))

    def _ranking_loss(self, pairs: Pairs) -> Loss:
        chosen, rejected = pairs.chosen.detach(), pairs.rejected.detach()
        metrics = {
            "preference_accuracy": pairs.sum(_wins(chosen - rejected)),
            "margin": self.beta * pairs.sum(chosen - rejected),
            "chosen_reward": self.beta * pairs.sum(chosen),
            "rejected_reward": self.beta * pairs.sum(rejected),
        }
        return Loss(pairs.sum(self._pair_losses(pairs.chosen, pairs.rejected)), metrics)

    def _held_out_losses(self, pairs: list[Example], policy: LogProbs) -> Tensor:
        rewards = torch.tensor([[self._reward(one, policy) for one in pair] for pair in pairs])
        return self._pair_losses(rewards[:, 0], rewards[:, 1])

    def _pair_losses(self, chosen: Tensor, rejected: Tensor) -> Tensor:
        losses = self.pair_loss(chosen, rejected)
        if getattr(losses, "shape", None) != chosen.shape:
            raise ConfigError(
                f"{type(self).__name__}.pair_loss does not return one loss for each pair.",
                "Return a tensor of the shape of `chosen`, and take no sum or mean.",
            )
        return losses


class DPO(Pairwise):
    """Direct preference optimization, against the model that the run starts from."""

    traits = traits.DPO

    def pair_loss(self, chosen: Tensor, rejected: Tensor) -> Tensor:
        return -F.logsigmoid(self.beta * (chosen - rejected))  # Rafailov et al., 2023


class SimPO(Pairwise):
    """Simple preference optimization, which needs no reference model."""

    traits = traits.SIMPO

    def pair_loss(self, chosen: Tensor, rejected: Tensor) -> Tensor:
        gamma = self.run.settings.objective.simpo_gamma
        return -F.logsigmoid(self.beta * (chosen - rejected) - gamma)  # Meng et al., 2024


class ORPO(Pairwise):
    """Odds ratio preference optimization: SFT on the chosen answers, plus a term for each pair."""

    traits = traits.ORPO

    def pair_loss(self, chosen: Tensor, rejected: Tensor) -> Tensor:
        return odds_ratio_loss(chosen, rejected, self.beta)

    def prepare(self, batch: Batch, model: Forward) -> Batch:
        """Set each answer's `weight` in the SFT term."""
        weight = _sft_weight(list(batch.examples))
        weighted = [(replace(chosen, weight=weight), other) for chosen, other in batch.examples]
        return super().prepare(replace(batch, examples=weighted), model)

    def loss(self, outputs: Outputs, pack: Pack) -> Loss:
        pairs = self.pairs(outputs, pack)
        ranking = self._ranking_loss(pairs)
        weights = [one.weight if one.role is Role.CHOSEN else 0.0 for one in pack.sequences]
        cross_entropy = -(pack.tensor(weights) * pairs.logprobs).sum()
        return Loss(ranking.total + cross_entropy, ranking.metrics)

    def _held_out_losses(self, pairs: list[Example], policy: LogProbs) -> Tensor:
        cross_entropies = -torch.tensor([policy[chosen.key] for chosen, _ in pairs])
        return super()._held_out_losses(pairs, policy) + _sft_weight(pairs) * cross_entropies


class KTO(Preference):
    """The mean loss of a step's answers, with the rarer label weighted up to match the other.

    The baseline is the step's mean log-ratio on answers that follow the wrong prompt, if that is
    above 0. Each row's wrong answer is fixed by the data, so the reference scores it only once.
    """

    traits = traits.KTO

    @cached_property
    def scorer(self) -> StoredReference:
        return StoredReference(self.run, extra=self._mismatched)

    def prepare(self, batch: Batch, model: Forward) -> Batch:
        """Set each answer's `baseline`, and the `weight` of its label."""
        baseline = 0.0
        if wrong := self._mismatched(batch.examples):
            policy = logprobs.by_key(model, batch.packer, wrong, self.run.between)
            ratios = [self._reward(one, policy) for (one,) in wrong]
            baseline = max(0.0, float(np.mean(ratios)))
        examples = [
            (replace(answer, baseline=baseline, weight=self._weights[answer.role]),)
            for (answer,) in batch.examples
        ]
        return replace(batch, examples=examples, metrics={"kl": baseline})

    def loss(self, outputs: Outputs, pack: Pack) -> Loss:
        answers = pack.sequences
        rewards = self.rewards(pack.sum_by_sequence(outputs.logprobs()), pack)
        baselines = pack.tensor([answer.baseline or 0.0 for answer in answers])
        signs = pack.tensor([_sign(answer) for answer in answers])
        weights = pack.tensor([answer.weight for answer in answers]) * signs.abs()
        margins = signs * (rewards - baselines)
        metrics = {
            "preference_accuracy": (_wins(margins) * signs.abs()).sum(),
            "margin": self.beta * margins.sum(),
        }
        return Loss((weights * kto_loss(margins, self.beta)).sum(), metrics)

    def evaluate(self, examples: Subset, model: Forward, packer: Packer) -> Evaluation:
        """The loss at a baseline of 0. Each span is a good answer and a bad one."""
        policy = preferences.logprobs_of(model, packer, examples, self.run.between)

        def loss_of(answer: TokenSequence) -> float:
            margin = _sign(answer) * self._reward(answer, policy)
            return self._weights[answer.role] * kto_loss(torch.tensor(margin), self.beta).item()

        rows = examples.take(slice(None))
        pairs = preferences.contests(rows)
        losses = [loss_of(good) + loss_of(bad) for good, bad in pairs]
        spans = self._spans(pairs, losses, policy, rows=2)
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


def _wins(margins: Tensor) -> Tensor:
    """1 for each margin above 0, 0 for one below, and a half for a tie."""
    return (margins.sign() + 1) / 2


def _sft_weight(pairs: list[Example]) -> float:
    """The loss is divided by the pairs, but the SFT term is a mean over the chosen tokens."""
    return len(pairs) / sum(chosen.targets for chosen, _ in pairs)
