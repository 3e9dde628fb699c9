"""Choosing a run's objective, by its options or its data, and refusing what it cannot do."""

import logging

from tunesmith.config import PAIRWISE, Settings
from tunesmith.data import objections
from tunesmith.data.sources.find import Source
from tunesmith.data.store import TokenStore
from tunesmith.data.tokenize.preparing import prepare
from tunesmith.data.tokenize.preprocessor import Preprocessor
from tunesmith.errors import ConfigError, DataError, shell_word
from tunesmith.objectives import traits
from tunesmith.ops.sequence import Role

log = logging.getLogger(__name__)

NAMES = {"sft": "SFT", "dpo": "DPO", "orpo": "ORPO", "simpo": "SimPO", "kto": "KTO"}
NAMES |= {"distill": "distillation", "grpo": "GRPO"}
EXAMPLE_NOUNS = dict.fromkeys(PAIRWISE, "pair") | {"kto": "labelled answer", "grpo": "prompt"}
# These compare one pass's log-probabilities with another's, and sum them over whole answers.
_SCORING = (*PAIRWISE, "kto", "grpo")


def by_options(asked: Settings) -> Settings:
    """The settings with the objective that a reward or a teacher implies. Raises on a conflict."""
    for option, objective in (("reward", "grpo"), ("teacher", "distill")):
        if asked[option] and asked.objective.name == "auto":
            asked = asked.replace(objective=objective)
        if asked[option] and asked.objective.name != objective:
            raise ConfigError(
                f"--{option} belongs to {NAMES[objective]}, not to {NAMES[asked.objective.name]}.",
                "Leave one of them out.",
            )
    return asked


def by_data(sources: list[Source], preprocessor: Preprocessor) -> tuple[TokenStore, Preprocessor]:
    """Tokenise the data. With `auto`, pairs and labelled answers are read again as such."""
    if preprocessor.options.objective != "auto":
        return prepare(sources, preprocessor), preprocessor
    try:
        objections.require_no_judgements(tokens := prepare(sources, preprocessor))
    except objections.OtherTaskError as error:
        if error.rows is None:
            raise
        preprocessor = preprocessor.reading_for(traits.default_for(error.rows).name)
        tokens = prepare(sources, preprocessor)
    return tokens, preprocessor


def of_prepared(name: str, tokens: TokenStore, asked: str) -> str:
    """The objective for prepared data. Raises if its rows were read for another kind."""
    made_for = tokens.objective
    if asked == "auto":
        return "auto" if made_for in ("sft", "distill") else made_for
    if not any({asked, made_for} <= {*kind} for kind in (PAIRWISE, ("sft", "distill"), [asked])):
        raise DataError(
            f"{name} was prepared for {NAMES[made_for]}, not for {NAMES[asked]}.",
            f"Prepare it again with --objective {asked}.",
        )
    return asked


def check(asked: Settings, tokens: TokenStore) -> None:
    """Raise if the objective lacks something that it needs, or cannot work with an option."""
    objective, name = asked.objective.name, NAMES[asked.objective.name]
    for option, needed_by in (("reward", "grpo"), ("teacher", "distill")):
        if objective == needed_by and not asked[option]:
            raise ConfigError(f"A {option} is needed for {name}.", f"Name one with --{option}.")
    unsuited = ["from_scratch", "stream"] if objective != "sft" else []
    unsuited += ["dropout", "train_on_prompt"] if objective in _SCORING else []
    if given := next((option for option in unsuited if asked[option]), None):
        flag = f"--{given.replace('_', '-')}"
        raise ConfigError(f"{flag} does not work with {name}.", "Leave it out.")
    if objective != "sft" and asked.parallel.device == "xla":
        raise ConfigError(f"--device xla does only SFT, and not {name}.", "Use another device.")
    if asked.objective.beta == 0 and objective in ("dpo", "simpo", "kto"):
        raise ConfigError(f"With a beta of 0, {name} has no gradient.", "Leave --beta out.")
    if (
        objective == "grpo"
        and asked.objective.beta
        and (asked.model.method == "full" or asked.model.initial_adapter)
    ):
        merged = f"`tunesmith export {shell_word(asked.model.initial_adapter or '')} -o DIR`"
        raise ConfigError(
            "GRPO's KL penalty needs the starting model at every step, which only a new adapter "
            "leaves at hand.",
            f"Leave --beta out, or train a new adapter on the result of {merged}."
            if asked.model.initial_adapter
            else "Leave --beta out, or use --method lora.",
        )
    if objective == "kto" and len(roles := set(tokens.column("role").tolist())) == 1:
        label = "good" if Role.CHOSEN in roles else "bad"
        log.warning(f"Every answer is labelled as {label}, so no preference can be measured.")
