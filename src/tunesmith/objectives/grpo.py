"""GRPO: a policy gradient on groups of replies that are sampled from the model in training."""

import logging
import math
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from tunesmith import progress, storage
from tunesmith.data.batching.ordering import Subset
from tunesmith.data.batching.packing import Batch, Packer
from tunesmith.data.tokenize.examples import Example
from tunesmith.evaluation.result import Evaluation, Span
from tunesmith.evaluation.rewards import Rewards
from tunesmith.evaluation.rollouts import Rollout, Sampler
from tunesmith.models.forward.base import Forward
from tunesmith.objectives import traits
from tunesmith.objectives.base import Loss, Objective, Pass
from tunesmith.objectives.scorers import FrozenBase
from tunesmith.ops.outputs import Outputs
from tunesmith.ops.pack import Pack
from tunesmith.ops.sequence import TokenSequence
from tunesmith.runs import rollouts

log = logging.getLogger(__name__)

_FLAT_STEPS = 5  # in a row, before a warning
_SHOWN_STEPS = 8  # of which one group is kept for the report


def advantages_of(rewards: NDArray[np.float64]) -> NDArray[np.float64]:
    """GRPO (Shao et al., 2024): one group's rewards, normalised.

    As in TRL, a reply with no reward (NaN) has no advantage, and is outside the group's mean.
    """
    scored = rewards[~np.isnan(rewards)]
    if not (len(scored) and np.ptp(scored)):  # a flat group's mean may be off by a rounding
        return np.zeros_like(rewards)
    spread = float(scored.std(ddof=1)) + 1e-4
    return np.nan_to_num((rewards - float(scored.mean())) / spread)


def kl_estimate(logprobs: Tensor, reference: Tensor) -> Tensor:
    """KL(policy || reference) at each sampled token, by the estimator k3 (Schulman, 2020)."""
    return (reference - logprobs).expm1() - (reference - logprobs)


class GRPO(Objective):
    """One update for each batch of samples, as the mean over all their tokens (as in DAPO).

    The samples come from the very weights that are updated, so the probability ratio is 1 and needs
    no clipping. The gradient is then a cross-entropy's, weighted by the advantages.
    """

    traits = traits.GRPO

    @cached_property
    def scorer(self) -> FrozenBase | None:
        return FrozenBase(self.run.model, self.temperature) if self.beta else None

    def prepare(self, batch: Batch, model: Forward) -> Batch:
        """Sample a group of replies to each prompt, and set each reply's `advantage`."""
        run = self.run
        prompts = [prompt for (prompt,) in batch.examples]
        seeds = [self._seeds(batch.step, prompt) for prompt in prompts]
        steps = (batch.step - 1, run.spec.batches.steps)
        with progress.hidden():
            groups, logged = self._sampler.roll_out(
                run.examples.store, prompts, self.temperature, seeds, steps
            )
        examples = [_example(*pair) for pair in zip(prompts, groups, strict=True)]
        has_signal = [_has_signal(example) for example in examples]
        shown = int(np.argmax(has_signal))
        self._keep_for_the_report(batch.step, prompts[shown], groups[shown])
        self._warn_if_flat(batch.step, any(has_signal), groups[0][0])
        metrics = logged | _metrics(groups) | {"flat_groups": 1 - float(np.mean(has_signal))}
        return replace(Batch.of(batch.step, examples, batch.packer), metrics=metrics)

    def passes(self, batch: Batch) -> Iterator[Pass]:
        """Leave out the flat groups, which have no gradient unless there is a KL penalty.

        If all are flat, one reply stays, so that AdamW still steps.
        """
        if not self.beta:
            kept = [group for group in batch.examples if _has_signal(group)]
            batch = replace(batch, examples=kept or [batch.examples[0][:1]])
        return super().passes(batch)

    def loss(self, outputs: Outputs, pack: Pack) -> Loss:
        """The loss is -advantage x ratio. Its value is -advantage, since the ratio is 1."""
        outputs = outputs.tempered(self.temperature)  # replies are scored as they were sampled
        advantages = pack.at_targets([reply.advantage for reply in pack.sequences])
        if not self.beta:
            weighted = outputs.cross_entropy(advantages)
            return Loss(weighted - weighted.detach() - advantages.sum())
        logprobs = outputs.logprobs()
        ratios = (logprobs - logprobs.detach()).exp()
        parts = [reply.reference_logprobs for reply in pack.sequences]
        reference = pack.join([part for part in parts if part is not None])
        divergences = kl_estimate(logprobs, reference)
        losses = ratios * (self.beta * divergences - advantages)
        return Loss(losses.sum(), {"kl": divergences.sum()})

    def evaluate(self, examples: Subset, model: Forward, packer: Packer) -> Evaluation:
        """The reward of the greedy reply to each prompt, as a span's score. There is no loss."""
        prompts = [prompt for (prompt,) in examples.take(slice(None))]
        groups = self._sampler.roll_out(examples.store, prompts).groups
        spans = {
            f"{prompt.key ^ prompt.example:x}": Span(0, 0, rollout.reward)
            for prompt, (rollout,) in zip(prompts, groups, strict=True)
            if not math.isnan(rollout.reward)
        }
        return Evaluation.of_spans(spans, len(examples))

    @cached_property
    def _sampler(self) -> Sampler:
        spec, options = self.run.spec, self.run.settings.objective
        assert options.reward
        assert options.max_new_tokens
        return Sampler(
            self.run.engine,
            spec.chat,
            Rewards(options.reward, spec.callables.rewards, spec.chat, options.reward_timeout),
            options.max_new_tokens,
            spec.settings.data.max_length,
            self.run.world,
            self.run.model.is_sharded,
            self.run.between,
        )

    @cached_property
    def _flat_steps(self) -> set[int]:
        """The steps in which no group's rewards differed, since the last in which some did."""
        return set()

    def _seeds(self, step: int, prompt: TokenSequence) -> list[int]:
        """A seed for each reply, from nothing but the run's seed, the step and the row."""
        settings = self.run.settings
        draws = range(settings.objective.generations)
        digests = [storage.digest(settings.run.seed, step, prompt.example, n) for n in draws]
        return [int(digest[:15], 16) for digest in digests]

    def _keep_for_the_report(self, step: int, prompt: TokenSequence, group: list[Rollout]) -> None:
        run, steps = self.run, self.run.spec.batches.steps
        is_shown = step in (1, steps) or step % math.ceil(steps / _SHOWN_STEPS) == 0
        if run.world.is_main and is_shown:
            asked = run.examples.store.extras(prompt.example)["messages"][-1]["content"]
            scored = [one for one in group if not math.isnan(one.reward)]
            replies = [(one.reply.text, one.reward, one.reply.stopped) for one in scored]
            rollouts.add(run.folder.rollouts, rollouts.RolloutGroup(step, asked, replies))

    def _warn_if_flat(self, step: int, has_signal: bool, example: Rollout) -> None:
        if has_signal:
            self._flat_steps.clear()
            return
        self._flat_steps.add(step)
        if len(self._flat_steps) == min(_FLAT_STEPS, self.run.spec.batches.steps):
            reward = "None" if math.isnan(example.reward) else f"{example.reward:g}"
            log.warning(
                f"For {len(self._flat_steps)} steps, all replies to each prompt got the same "
                f"reward, which teaches nothing. The last was {reward}, for "
                f"{example.reply.text[:200]!r}. Check the reward, --max-new-tokens and "
                "--temperature, or first train on some answers."
            )


def _example(prompt: TokenSequence, group: list[Rollout]) -> Example:
    """The prompt followed by each of its replies, which alone are trained."""
    advantages = advantages_of(np.array([rollout.reward for rollout in group]))
    sequences = []
    for rollout, advantage in zip(group, advantages.tolist(), strict=True):
        ids = np.concatenate([prompt.ids, np.array(rollout.reply.ids, np.int32)])
        trained = np.arange(len(ids)) >= len(prompt)
        sequences.append(TokenSequence(ids, trained, advantage=advantage))
    return tuple(sequences)


def _has_signal(group: Example) -> bool:
    return any(reply.advantage for reply in group)


def _metrics(groups: list[list[Rollout]]) -> dict[str, float]:
    sampled = [rollout for group in groups for rollout in group]
    rewards = [rollout.reward for rollout in sampled if not math.isnan(rollout.reward)]
    return {
        "reward": float(np.mean(rewards)) if rewards else math.nan,
        "unscored": 1 - len(rewards) / len(sampled),
        "reply_tokens": float(np.mean([len(rollout.reply.ids) for rollout in sampled])),
        "unstopped": float(np.mean([not rollout.reply.stopped for rollout in sampled])),
    }
