"""Choosing a run's objective, by its options or its data, and refusing what it cannot do."""

import logging

from tunesmith.backends import is_compiled
from tunesmith.config import Settings
from tunesmith.data import objections
from tunesmith.data.sources.source import Source
from tunesmith.data.store import TokenStore
from tunesmith.data.tokenize.preparing import prepare
from tunesmith.data.tokenize.preprocessor import Preprocessor
from tunesmith.errors import ConfigError, DataError, shell_word
from tunesmith.objectives import traits
from tunesmith.objectives.traits import RowKind
from tunesmith.ops.sequence import Role

log = logging.getLogger(__name__)


def by_options(asked: Settings) -> Settings:
    """The settings with the objective that a reward or a teacher implies. Raises on a conflict."""
    for implied in reversed(traits.ALL):
        if not (implied.chosen_by and asked[implied.chosen_by]):
            continue
        if asked.objective.name == "auto":
            asked = asked.replace(objective=implied.name)
        elif asked.traits.chosen_by != implied.chosen_by:
            raise ConfigError(
                f"--{implied.chosen_by} belongs to {implied.title}, not to {asked.traits.title}.",
                "Leave one of them out.",
            )
    return asked


def by_data(sources: list[Source], preprocessor: Preprocessor) -> tuple[TokenStore, Preprocessor]:
    """Tokenise the data. With `auto`, pairs and labelled answers are read again as such."""
    if preprocessor.options.objective != "auto":
        return prepare(sources, preprocessor), preprocessor
    try:
        tokens = prepare(sources, preprocessor)
        objections.require_no_judgements(tokens)
    except objections.OtherTaskError as error:
        if error.rows is None:
            raise
        preprocessor = preprocessor.reading_for(traits.default_for(error.rows).name)
        tokens = prepare(sources, preprocessor)
    return tokens, preprocessor


def of_prepared(name: str, tokens: TokenStore, asked: str) -> str:
    """The objective for prepared data. Raises if its rows were read for another kind."""
    prepared, wanted = tokens.traits, traits.named(asked)
    if asked == "auto":
        return asked if prepared.learns_text else prepared.name
    if prepared.rows is not wanted.rows:
        raise DataError(
            f"{name} was prepared for {prepared.title}, not for {wanted.title}.",
            f"Prepare it again with --objective {asked}.",
        )
    return asked


def check(asked: Settings, tokens: TokenStore) -> None:
    """Raise if the objective lacks something that it needs, or cannot work with an option."""
    objective, title = asked.traits, asked.traits.title
    if (needed := objective.chosen_by) and not asked[needed]:
        raise ConfigError(f"A {needed} is needed for {title}.", f"Name one with --{needed}.")
    for option in objective.unsuited:
        if asked[option]:
            flag = f"--{option.replace('_', '-')}"
            raise ConfigError(f"{flag} does not work with {title}.", "Leave it out.")
    if is_compiled(asked.parallel.device) and not objective.is_default:
        raise ConfigError(f"--device xla does only SFT, and not {title}.", "Use another device.")
    if objective.needs_beta and asked.objective.beta == 0:
        raise ConfigError(f"With a beta of 0, {title} has no gradient.", "Leave --beta out.")
    if objective.samples and asked.objective.beta:
        _require_new_adapter(asked)
    if objective.rows is RowKind.LABELLED:
        roles = set(tokens.column("role").tolist())
        if len(roles) == 1:
            label = "good" if Role.CHOSEN in roles else "bad"
            log.warning(f"Every answer is labelled as {label}, so no preference can be measured.")


def _require_new_adapter(asked: Settings) -> None:
    problem = (
        f"{asked.traits.title}'s KL penalty needs the starting model at every step, which is "
        "available only under a new adapter."
    )
    if adapter := asked.model.initial_adapter:
        merge = f"`tunesmith export {shell_word(adapter)} -o DIR`"
        remedy = f"Leave --beta out, or train a new adapter on the result of {merge}."
        raise ConfigError(problem, remedy)
    if asked.model.method == "full":
        raise ConfigError(problem, "Leave --beta out, or use --method lora.")
