"""DPO, ORPO and SimPO: losses on pairs of a chosen and a rejected answer."""

from functools import partial

import torch
from torch import Tensor
from torch.nn import functional as F

from tunesmith.data.batching.ordering import Subset
from tunesmith.data.batching.packing import Batch, Packer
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

_SUREST = -1e-6  # mean log-probability. The odds of a memorised answer would be infinite.


def dpo_loss(chosen: Tensor, rejected: Tensor, beta: float) -> Tensor:
    """DPO (Rafailov et al., 2023), for each pair, from log p(answer) - log p_reference(answer)."""
    return -F.logsigmoid(beta * (chosen - rejected))


def simpo_loss(chosen: Tensor, rejected: Tensor, beta: float, gamma: float) -> Tensor:
    """SimPO (Meng et al., 2024), for each pair, from its answers' mean log-probabilities."""
    return -F.logsigmoid(beta * (chosen - rejected) - gamma)


def odds_ratio_loss(chosen: Tensor, rejected: Tensor, beta: float) -> Tensor:
    """The term that ORPO (Hong et al., 2024) adds to SFT, from the mean log-probabilities."""

    def log_odds(logprob: Tensor) -> Tensor:
        return logprob - (-logprob.clamp(max=_SUREST).expm1()).log()

    return -beta * F.logsigmoid(log_odds(chosen) - log_odds(rejected))


class Pairwise:
    """The mean loss of a step's pairs. Both answers follow one pass over their prompt.

    Each answer takes the gradient of its pair's loss with the other answer held constant. So where
    a pair fits no pack, all that one pack needs of the other is a number, from a scoring pass.
    """

    measure: str | None = "preference_accuracy"

    def __init__(self, run: RunContext) -> None:
        settings = run.spec.settings
        self._run, self._beta = run, settings.objective.beta or 0.0
        self._pair_loss = {
            "dpo": partial(dpo_loss, beta=self._beta),
            "orpo": partial(odds_ratio_loss, beta=self._beta),
            "simpo": partial(simpo_loss, beta=self._beta, gamma=settings.objective.simpo_gamma),
        }[settings.objective.name]
        self.reference = Reference(run) if settings.objective.name == "dpo" else None
        self._has_sft_term = settings.objective.name == "orpo"
        self._apart: dict[tuple[int, Role], float] = {}  # the standings from the scoring pass
        self._sft_weight = 0.0

    def prepare(self, batch: Batch, model: Forward) -> Batch:
        apart = [pair for pair in batch.examples if not batch.packer.keeps_together(pair)]
        scored = logprobs.by_key(model, batch.packer, apart, self._run.between) if apart else {}
        self._apart = {
            (side.example, side.role): preferences.standing(side, scored, self._reference)
            for pair in apart
            for side in pair
        }
        if self._has_sft_term:  # which is a mean over the chosen tokens, and not over the pairs
            self._sft_weight = len(batch.examples) / sum(pair[0].targets for pair in batch.examples)
        return batch

    def normalizer(self, batch: Batch) -> float:
        return len(batch.examples)

    def loss(self, outputs: Outputs, pack: Pack) -> Loss:
        sums = pack.sum_by_sequence(outputs.logprobs())
        if not len(pack.labels):
            return Loss(sums.sum())
        columns = zip(*(self._constants(pack, n) for n in range(len(sums))), strict=True)
        offset, divisor, is_chosen, place, apart = send([*map(torch.tensor, columns)], sums.device)
        own = (sums - offset) / divisor
        other = torch.where(place < 0, apart, own.detach()[place])
        chosen, rejected = torch.where(is_chosen, own, other), torch.where(is_chosen, other, own)
        losses = self._pair_loss(chosen, rejected)
        total = (losses - losses.detach() / 2).sum()  # each pair is here twice
        margins = (chosen - rejected).detach()
        return Loss(
            total - self._sft_weight * (sums * is_chosen).sum(),
            {
                "preference_accuracy": ((margins.sign() + 1) / 2).sum() / 2,
                "margin": self._beta * margins.sum() / 2,
                "chosen_reward": self._beta * (own * is_chosen).sum(),
                "rejected_reward": self._beta * (own * ~is_chosen).sum(),
            },
        )

    def evaluate(self, examples: Subset, model: Forward, packer: Packer) -> HeldOutLoss:
        policy = preferences.logprobs_of(model, packer, examples, self._run.between)
        pairs, reference = preferences.contests(examples.take(slice(None))), self._reference
        standings = [[preferences.standing(s, policy, reference) for s in pair] for pair in pairs]
        losses = self._pair_loss(*torch.tensor(standings).T)
        if self._has_sft_term:
            sums = torch.tensor([policy[chosen.key] for chosen, _ in pairs])
            losses -= sums * len(pairs) / sum(chosen.targets for chosen, _ in pairs)
        rows = zip(pairs, losses.tolist(), preferences.wins(pairs, policy, reference), strict=True)
        spans = {f"{a.key ^ b.key >> 1:x}": Span(loss, 1, win) for (a, b), loss, win in rows}
        return HeldOutLoss.of(spans, len(examples))

    @property
    def _reference(self) -> preferences.LogProbs | None:
        return self.reference.logprobs if self.reference else None

    def _constants(self, pack: Pack, place: int) -> tuple[float, int, bool, int, float]:
        """What makes a sequence's log-probability its standing, and where the other answer's is."""
        sequence: TokenSequence = pack.sequences[place]
        is_chosen, reference = sequence.role is Role.CHOSEN, self._reference
        offset, divisor = (
            (0.0, sequence.targets) if reference is None else (reference[sequence.key], 1)
        )
        apart = self._apart.get((sequence.example, Role.REJECTED if is_chosen else Role.CHOSEN))
        beside = place + 1 if is_chosen else place - 1
        return offset, divisor, is_chosen, beside if apart is None else -1, apart or 0.0
