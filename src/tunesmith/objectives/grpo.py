"""GRPO: a policy gradient on groups of replies that are sampled from the model in training."""

import logging
import math
from dataclasses import replace

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tunesmith import progress, storage
from tunesmith.data.batching.ordering import Subset
from tunesmith.data.batching.packing import Batch, Packer
from tunesmith.data.tokenize.examples import Example
from tunesmith.evaluation.loss import Loss as HeldOutLoss
from tunesmith.evaluation.loss import Span
from tunesmith.evaluation.rewards import Rewards
from tunesmith.evaluation.rollouts import Rollout, Sampler
from tunesmith.models.forward.base import Forward
from tunesmith.models.layers import adapter_disabled
from tunesmith.objectives.base import Loss, RunContext
from tunesmith.ops.device import send
from tunesmith.ops.outputs import Outputs
from tunesmith.ops.pack import Pack
from tunesmith.ops.sequence import TokenSequence
from tunesmith.runs import rollouts

log = logging.getLogger(__name__)

_FLAT_STEPS = 5  # in a row, before a warning
_SHOWN_STEPS = 8  # of which one group is kept for the report


def advantages_of(rewards: NDArray[np.float64]) -> NDArray[np.float64]:
    """GRPO (Shao et al., 2024): `rewards` [groups, replies], normalised within each group.

    As in TRL, a reply with no reward (NaN) has no advantage, and is outside its group's mean.
    """
    advantages = np.zeros_like(rewards)
    for group, out in zip(rewards, advantages, strict=True):
        scored = group[is_scored := ~np.isnan(group)]
        if len(scored) and np.ptp(scored):  # a flat group's mean may be off by a rounding
            out[is_scored] = (scored - scored.mean()) / (scored.std(ddof=1) + 1e-4)
    return advantages


def kl_estimate(logprobs: Tensor, reference: Tensor) -> Tensor:
    """KL(policy || reference) at each sampled token, by Schulman's estimator k3."""
    return (reference - logprobs).expm1() - (reference - logprobs)


class GRPO:
    """One update for each batch of samples, as the mean over all their tokens (as in DAPO).

    The samples come from the very weights that are updated, so the probability ratio is 1 and needs
    no clipping. The gradient is then a cross-entropy's, weighted by the advantages.
    """

    measure: str | None = "reward"

    def __init__(self, run: RunContext) -> None:
        spec, settings = run.spec, run.spec.settings
        assert settings.objective.reward
        assert settings.objective.max_new_tokens
        self._run, self._settings = run, settings
        self._sampler = Sampler(
            run.engine,
            spec.chat,
            Rewards(
                settings.objective.reward,
                spec.reward_functions,
                spec.chat,
                settings.objective.reward_timeout,
            ),
            settings.objective.max_new_tokens,
            settings.data.max_length,
            run.world,
            spec.plan.levers.shard,
            run.between,
        )
        self._advantages: dict[int, float] = {}  # by `id` of each sampled sequence
        self._last_signal: int | None = None  # the last step at which some group's rewards differed

    def prepare(self, batch: Batch, model: Forward) -> Batch:
        settings, store = self._settings, self._run.examples.store
        prompts, steps = [prompt for (prompt,) in batch.examples], self._run.spec.batches.steps
        seeds = [self._seeds(batch.step, prompt) for prompt in prompts]
        with progress.hidden():
            groups, figures = self._sampler.roll_out(
                store, prompts, settings.objective.temperature, seeds, (batch.step - 1, steps)
            )
        rewards = np.array([[one.reward for one in group] for group in groups])
        advantages, scored = advantages_of(rewards), rewards[~np.isnan(rewards)]
        sampled = [_sequences(*pair) for pair in zip(prompts, groups, strict=True)]
        sequences = [sequence for group in sampled for sequence in group]
        self._advantages = dict(zip(map(id, sequences), advantages.flatten().tolist(), strict=True))

        # A flat group has no gradient. One reply stays if all are flat, so that AdamW still steps.
        has_signal = np.asarray(advantages.any(1))
        kept = [
            g
            for g, signal in zip(sampled, has_signal, strict=True)
            if signal or settings.objective.beta
        ]
        packs = batch.packer.pack(kept or [sampled[0][:1]])
        self._note(batch.step, prompts, groups, has_signal)
        return replace(
            batch,
            examples=sampled,
            packs=(_with_reference(pack, model) for pack in packs)
            if settings.objective.beta
            else packs,
            tokens=sum(map(len, sequences)),
            trained_tokens=sum(sequence.targets for sequence in sequences),
            metrics=figures
            | {
                "reward": float(scored.mean()) if len(scored) else math.nan,
                "unscored": 1 - len(scored) / rewards.size,
                "flat_groups": float(1 - has_signal.mean()),
                "reply_tokens": float(np.mean([sequence.targets for sequence in sequences])),
                "unstopped": float(np.mean([not one.reply.stopped for g in groups for one in g])),
            },
        )

    def normalizer(self, batch: Batch) -> float:
        return batch.trained_tokens

    def loss(self, outputs: Outputs, pack: Pack) -> Loss:
        temperature = (
            self._settings.objective.temperature
        )  # replies are scored as they were sampled
        of_sequences = torch.tensor([self._advantages.get(id(s), 0.0) for s in pack.sequences])
        (advantages,) = send([of_sequences[pack.owners]], pack.ids.device)
        # The loss is -advantage x ratio, whose value is -advantage.
        if pack.reference is None:
            weighted = outputs.tempered(temperature).cross_entropy(advantages)
            return Loss(weighted - weighted.detach() - advantages.sum())
        with torch.no_grad():
            reference = pack.reference.tempered(temperature).logprobs()
        logprobs = outputs.tempered(temperature).logprobs()
        ratios, divergence = (logprobs - logprobs.detach()).exp(), kl_estimate(logprobs, reference)
        losses = ratios * ((self._settings.objective.beta or 0) * divergence - advantages)
        return Loss(losses.sum(), {"kl": divergence.sum()})

    def evaluate(self, examples: Subset, model: Forward, packer: Packer) -> HeldOutLoss:
        """The reward of the greedy reply to each prompt, as a span's score. There is no loss."""
        prompts = [prompt for (prompt,) in examples.take(slice(None))]
        groups = self._sampler.roll_out(examples.store, prompts).groups
        spans = {
            f"{prompt.key ^ prompt.example:x}": Span(0, 0, one.reward)
            for prompt, (one,) in zip(prompts, groups, strict=True)
            if not math.isnan(one.reward)
        }
        return HeldOutLoss.of(spans, len(examples))

    def _seeds(self, step: int, prompt: TokenSequence) -> list[int]:
        """A seed for each reply, from nothing but the run's seed, the step and the row."""
        draws = range(self._settings.objective.generations)
        return [
            int(storage.digest(self._settings.run.seed, step, prompt.example, n)[:15], 16)
            for n in draws
        ]

    def _note(
        self,
        step: int,
        prompts: list[TokenSequence],
        groups: list[list[Rollout]],
        has_signal: NDArray[np.bool_],
    ) -> None:
        """Keep a group for the report now and then, and warn if no group has anything to teach."""
        run, steps = self._run, self._run.spec.batches.steps
        if run.world.is_main and (step in (1, steps) or step % -(-steps // _SHOWN_STEPS) == 0):
            place = int(has_signal.argmax())
            asked = run.examples.store.extras(prompts[place].example)["messages"][-1]["content"]
            scored = (one for one in groups[place] if not math.isnan(one.reward))
            replies = [(one.reply.text, one.reward, one.reply.stopped) for one in scored]
            rollouts.add(run.folder.rollouts, rollouts.Group(step, asked, replies))
        if has_signal.any() or self._last_signal is None:
            self._last_signal = step - (not has_signal.any())
        if step - self._last_signal == min(_FLAT_STEPS, steps):
            reply, reward = groups[0][0]
            shown = "None" if math.isnan(reward) else f"{reward:g}"
            log.warning(
                f"For {step - self._last_signal} steps, all replies to each prompt got the same "
                f"reward, which teaches nothing. The last was {shown}, for "
                f"{reply.text[:200]!r}. Check the reward, --max-new-tokens and "
                "--temperature, or first train on some answers."
            )


def _sequences(prompt: TokenSequence, group: list[Rollout]) -> Example:
    joined = (np.concatenate([prompt.ids, np.array(one.reply.ids, np.int32)]) for one in group)
    return tuple(TokenSequence(ids, np.arange(len(ids)) >= len(prompt)) for ids in joined)


def _with_reference(pack: Pack, model: Forward) -> Pack:
    with adapter_disabled(model.model):
        return replace(pack, reference=model(pack.to(model.compute.device)))
