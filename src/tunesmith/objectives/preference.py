"""DPO, ORPO and SimPO: losses on pairs of a chosen and a rejected answer."""

from abc import abstractmethod
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from tunesmith.data.batching.ordering import Subset
from tunesmith.data.batching.packing import Batch, Packer
from tunesmith.data.tokenize.examples import Example
from tunesmith.evaluation import preferences
from tunesmith.evaluation.preferences import LogProbs
from tunesmith.evaluation.result import Evaluation, Span
from tunesmith.inference import logprobs
from tunesmith.models.forward.base import Forward
from tunesmith.objectives import traits
from tunesmith.objectives.base import Loss, Objective
from tunesmith.objectives.scorers import StoredReference
from tunesmith.ops.outputs import Outputs
from tunesmith.ops.pack import Pack
from tunesmith.ops.sequence import Role, TokenSequence

_MAX_LOGPROB = -1e-6  # the odds of a memorised answer would be infinite


def dpo_loss(chosen: Tensor, rejected: Tensor, beta: float) -> Tensor:
    """DPO (Rafailov et al., 2023), for each pair, from log p(answer) - log p_reference(answer)."""
    return -F.logsigmoid(beta * (chosen - rejected))


def simpo_loss(chosen: Tensor, rejected: Tensor, beta: float, gamma: float) -> Tensor:
    """SimPO (Meng et al., 2024), for each pair, from its answers' mean log-probabilities."""
    return -F.logsigmoid(beta * (chosen - rejected) - gamma)


def odds_ratio_loss(chosen: Tensor, rejected: Tensor, beta: float) -> Tensor:
    """The term that ORPO (Hong et al., 2024) adds to SFT, from the mean log-probabilities."""

    def log_odds(logprob: Tensor) -> Tensor:
        return logprob - (-logprob.clamp(max=_MAX_LOGPROB).expm1()).log()

    return -beta * F.logsigmoid(log_odds(chosen) - log_odds(rejected))


def wins(margins: Tensor) -> Tensor:
    """1 for each margin above 0, 0 for one below, and a half for a tie."""
    return (margins.sign() + 1) / 2


def span_name(chosen: TokenSequence, rejected: TokenSequence) -> str:
    """The name under which two models' results on a held-out pair are matched."""
    return f"{chosen.key ^ rejected.key >> 1:x}"


class Pairs(NamedTuple):
    """The pairs in a pack, by their answers' rewards.

    A reward is log p - log p_reference for DPO, and the mean log-probability for ORPO and SimPO.
    A pair that is too long for one pack appears in two, each time with one reward held constant.
    """

    chosen: Tensor  # [pairs]
    rejected: Tensor  # [pairs]
    shares: Tensor  # [pairs] a half if the pair appears in two packs, and otherwise 1
    logprobs: Tensor  # [sequences] each answer's summed log-probability

    def sum(self, values: Tensor) -> Tensor:
        """The sum of `values` [pairs], in which a pair counts once over all of its packs."""
        return (values - (1 - self.shares) * values.detach()).sum()


class Pairwise(Objective):
    """The mean loss of a step's pairs. Both answers follow one pass over their prompt."""

    @abstractmethod
    def pair_loss(self, chosen: Tensor, rejected: Tensor) -> Tensor:
        """Each pair's loss, from its answers' rewards. Held-out pairs are scored by it too."""

    @cached_property
    def beta(self) -> float:
        return self.run.settings.objective.beta or 0.0

    @cached_property
    def scorer(self) -> StoredReference | None:
        return StoredReference(self.run) if self.traits.has_reference else None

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
        if self.traits.has_reference:
            rewards = sums - pack.tensor([answer.reference for answer in answers])
        else:
            rewards = sums / pack.tensor([max(answer.targets, 1) for answer in answers])

        # An answer from another pack stands in as a constant, after this pack's own.
        rewards = torch.cat([rewards, pack.tensor([answer.baseline or 0.0 for answer in answers])])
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
        losses = self._held_out_losses(pairs, policy)
        spans = {}
        for (chosen, rejected), loss in zip(pairs, losses.tolist(), strict=True):
            margin = self._reward(chosen, policy) - self._reward(rejected, policy)
            spans[span_name(chosen, rejected)] = Span(loss, 1, wins(torch.tensor(margin)).item())
        return Evaluation.of_spans(spans, len(examples))

    def _ranking_loss(self, pairs: Pairs) -> Loss:
        chosen, rejected = pairs.chosen.detach(), pairs.rejected.detach()
        metrics = {
            "preference_accuracy": pairs.sum(wins(chosen - rejected)),
            "margin": self.beta * pairs.sum(chosen - rejected),
            "chosen_reward": self.beta * pairs.sum(chosen),
            "rejected_reward": self.beta * pairs.sum(rejected),
        }
        return Loss(pairs.sum(self.pair_loss(pairs.chosen, pairs.rejected)), metrics)

    def _held_out_losses(self, pairs: list[Example], policy: LogProbs) -> Tensor:
        rewards = torch.tensor([[self._reward(one, policy) for one in pair] for pair in pairs])
        return self.pair_loss(rewards[:, 0], rewards[:, 1])

    def _reward(self, answer: TokenSequence, policy: LogProbs) -> float:
        return preferences.standing(answer, policy, self.scorer.logprobs if self.scorer else None)


class DPO(Pairwise):
    """Direct preference optimization, against the model that the run starts from."""

    traits = traits.DPO

    def pair_loss(self, chosen: Tensor, rejected: Tensor) -> Tensor:
        return dpo_loss(chosen, rejected, self.beta)


class SimPO(Pairwise):
    """Simple preference optimization, which needs no reference model."""

    traits = traits.SIMPO

    def pair_loss(self, chosen: Tensor, rejected: Tensor) -> Tensor:
        return simpo_loss(chosen, rejected, self.beta, self.run.settings.objective.simpo_gamma)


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


def _sft_weight(pairs: list[Example]) -> float:
    """The loss is divided by the pairs, but the SFT term is a mean over the chosen tokens."""
    return len(pairs) / sum(chosen.targets for chosen, _ in pairs)
