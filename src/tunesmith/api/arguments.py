"""From the arguments of a public function to settings, sources and callables."""

from collections.abc import Collection, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from tunesmith.config import (
    FROM_PYTHON,
    DataOptions,
    DeviceOptions,
    Options,
    PrepareOptions,
    Settings,
    combine,
)
from tunesmith.config.evaluation import names_a_file
from tunesmith.config.settings import Callables
from tunesmith.data.chat import templates
from tunesmith.data.secrets.removal import with_safe_system
from tunesmith.data.sources.find import Data, PathLike, find_run_sources, require_sources
from tunesmith.data.sources.source import MapRecord, Source
from tunesmith.errors import ConfigError
from tunesmith.evaluation import user_code
from tunesmith.models.sources import model_name
from tunesmith.runs import trust
from tunesmith.setup import conflicts
from tunesmith.shell import as_flag


def split_callables(options: Mapping[str, Any]) -> tuple[dict[str, Any], Callables]:
    """Divide keywords into those that a config can hold, and the Python objects among them.

    A reward or an objective leaves its name behind, so that the config says what was trained.
    """
    rest = dict(options)
    metric = rest.pop("metric") if callable(rest.get("metric")) else None
    objective = None if isinstance(rest.get("objective"), str) else rest.pop("objective", None)
    if objective is not None:
        from tunesmith.objectives import choice

        rest |= choice.options_for(objective)
    rewards, callbacks = _as_list(rest.get("reward")), _as_list(rest.get("callbacks"))
    if own_rewards := [one for one in rewards if callable(one)]:
        rest["reward"] = [_name_of_reward(one) if callable(one) else one for one in rewards]
    if own_callbacks := [one for one in callbacks if callable(one)]:
        rest["callbacks"] = [one for one in callbacks if not callable(one)] or None
    return rest, Callables(metric, own_rewards, own_callbacks, objective)


def settings_of(
    model: PathLike | None,
    config: PathLike | None,
    options: Mapping[str, Any],
    trust_config: bool,
    acted_on: Collection[str] = trust.ALL,
) -> Settings:
    """The keywords over the config file. A YAML file that names an architecture is a MODEL too.

    Without `trust_config`, the file is refused if a setting among `acted_on` needs trust.
    """
    name = None if model is None else model_name(model)
    if config is None and name and name.lower().endswith((".yaml", ".yml")):
        name, config = None, name
    check = None if trust_config else partial(trust.check_config, names=acted_on)
    settings = with_safe_system(combine(config, {**options, "model": name}, check=check))
    if settings.model.name is None and settings.model.architecture is None:
        raise ConfigError("No model was named.", "Name it first, or as `model` in a config file.")
    if "custom_objective" in acted_on and (custom := settings.objective.custom_objective):
        if names_a_file(custom):
            user_code.file_of(custom, "--objective")
        from tunesmith.objectives import choice

        settings = choice.with_base_objective(settings)
    if config and settings.model.initial_adapter:
        from tunesmith.setup import continuation

        settings = continuation.with_same_start(settings, Path(config).expanduser())
    return settings


def data_settings(model: PathLike, options: Mapping[str, Any], trust_config: bool) -> Settings:
    """The settings of a command that only reads and tokenises data."""
    chosen = PrepareOptions.parse(options)
    from_scratch = True if chosen.tokenizer or chosen.vocab_size else None
    given = {**options, "from_scratch": from_scratch}
    check_named_files(chosen)
    return conflicts.reconciled(settings_of(model, None, given, trust_config, trust.READING))


def sources_of(
    data: Data | None, eval_data: Data | None, settings: Settings, map_record: MapRecord | None
) -> tuple[list[Source], list[Source], Settings]:
    """The sources to train and to evaluate on, as given or in the config. Raises on a conflict."""
    data = settings.data.sources if data is None else data
    eval_data = settings.evaluation.data if eval_data is None else eval_data
    sources, eval_sources, settings = find_run_sources(data, eval_data, settings, map_record)
    conflicts.check_weights(settings.data.weights, parts=sources[-1].part + 1)
    if (implied := conflicts.reconciled(settings)).objective.name != "auto":
        conflicts.check_for_objective(implied)
    return sources, eval_sources, settings


def check_named_files(options: Options) -> None:
    """Raise if an option names code, questions or a chat template that is not there."""
    given = options.given()
    for option in ("metric", "reward", "callbacks"):
        for named in filter(names_a_file, _as_list(given.get(option) or [])):
            user_code.file_of(named, as_flag(option))
    for files in filter(None, map(given.get, ("questions", "other_questions"))):
        require_sources(files, DataOptions.parse({}))
    templates.check_named(given.get("chat_template"))


def placement_of(options: Options) -> dict[str, Any]:
    """The keywords that load a run's result, which is used on this machine wherever it trained."""
    from tunesmith.backends import is_compiled

    values = options.select(DeviceOptions).flat()
    DeviceOptions.parse(values)
    return {} if options["ray"] or is_compiled(values["device"]) else values


def _as_list(value: object) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [value]


def _name_of_reward(function: object) -> str:
    return FROM_PYTHON + getattr(function, "__name__", "reward").strip("<>")
