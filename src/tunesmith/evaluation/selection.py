"""Measuring a model on data of any kind: answers, judged answers, or prompts with a reward."""

from collections.abc import Sequence
from dataclasses import dataclass

from tunesmith.config import FROM_PYTHON, METRICS, MeasureOptions, RunSettings
from tunesmith.data.batching.ordering import Subset
from tunesmith.data.chat.chat_format import ChatFormat
from tunesmith.errors import ConfigError
from tunesmith.evaluation import scoring
from tunesmith.evaluation.rewards import RewardFunction, Rewards
from tunesmith.evaluation.rollouts import Sampler
from tunesmith.inference.loaded import LoadedModel
from tunesmith.setup import defaults


def with_the_runs_reward(options: MeasureOptions, run: RunSettings | None) -> MeasureOptions:
    """The options for reading rows as prompts, if a reward is named or is the run's own.

    A run's own Python file is never run unasked.
    """
    is_open = options.objective in ("auto", "grpo") and not (options.reward or options.metric)
    if is_open and run and run.objective.reward:
        if own := [name for name in run.objective.reward if name not in METRICS]:
            how = (
                "`reward=`"
                if own[0].startswith(FROM_PYTHON)
                else f"--reward {' '.join(run.objective.reward)}"
            )
            raise ConfigError(
                "This run was rewarded by Python code, which is run only if you name it.",
                f"Add {how}, or to score rows that have answers, --objective sft.",
            )
        options = options.model_copy(update={"reward": run.objective.reward})
    if not options.reward:
        return options
    limit = (
        options.max_new_tokens or (run and run.objective.max_new_tokens) or defaults.REPLY_TOKENS
    )
    return options.model_copy(update={"objective": "grpo", "max_new_tokens": limit})


@dataclass(frozen=True, slots=True)
class Measuring:
    """How to measure. `replies` is the number of rows to have answered, or None for all."""

    options: MeasureOptions
    reward_functions: Sequence[RewardFunction]
    replies: int | None

    def of(
        self,
        model: LoadedModel,
        chat: ChatFormat,
        examples: Subset,
        context: int | None,
        reference: LoadedModel | None = None,
    ) -> scoring.Measurement:
        """Measure one model by what suits the examples."""
        options, store = self.options, examples.store
        for engine in filter(None, (model, reference)):
            engine.expect_images(store.pictures.most_tokens)
        if has_answers_alone(examples):
            return scoring.measure(model, chat, examples, context, self.replies)
        if store.objective != "grpo":
            return scoring.measure_preferences(model, examples, reference)
        if not (options.reward and options.max_new_tokens):
            raise ConfigError("Prompts alone are scored by a reward.", "Name one with --reward.")
        rewards = Rewards(options.reward, self.reward_functions, chat, options.reward_timeout)
        rewards.check(examples)
        longest = store.recipe.options["max_length"]
        sampler = Sampler(model, chat, rewards, options.max_new_tokens, longest)
        return scoring.measure_rewards(sampler, examples, options.samples)


def has_answers_alone(examples: Subset) -> bool:
    """Whether the examples are of the kind that SFT trains on."""
    return examples.store.objective in ("sft", "distill")
