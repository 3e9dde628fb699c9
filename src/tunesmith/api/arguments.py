"""From the arguments of a public function to settings and sources."""

import os
from collections.abc import Callable, Collection, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from tunesmith.config import FROM_PYTHON, Settings, combine
from tunesmith.data.secrets.removal import with_safe_system
from tunesmith.data.sources.find import Data, PathLike, Source, find_run_sources
from tunesmith.data.sources.objects import MapRecord
from tunesmith.errors import ConfigError, ModelError
from tunesmith.reports import terminal
from tunesmith.runs import trust
from tunesmith.training import start


@terminal.showing()  # for the notices about other trainers' options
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
    settings = combine(config, {**options, "model": name}, check=check)
    if settings.model.name is None and settings.model.architecture is None:
        raise ConfigError("No model was named.", "Name it first, or as `model` in a config file.")
    settings = with_safe_system(settings)
    return start.with_the_same_start(settings, Path(config).expanduser()) if config else settings


def sources_of(
    data: Data | None, eval_data: Data | None, settings: Settings, map_record: MapRecord | None
) -> tuple[list[Source], list[Source], Settings]:
    """The sources to train on and to evaluate on: the arguments, or else the config file's."""
    data = settings.data.sources if data is None else data
    eval_data = settings.evaluation.data if eval_data is None else eval_data
    return find_run_sources(data, eval_data, settings, map_record)


def without_function(
    options: Mapping[str, Any],
) -> tuple[dict[str, Any], Callable[..., Any] | None]:
    """The keywords without a `metric` that is a callable, which no config can hold, and that."""
    rest = dict(options)
    return rest, rest.pop("metric") if callable(rest.get("metric")) else None


def without_rewards(options: Mapping[str, Any]) -> tuple[dict[str, Any], list[Callable[..., Any]]]:
    """The keywords with a name in place of each `reward` that is a callable, and those."""
    given = options.get("reward")
    rewards = [given] if callable(given) else given if isinstance(given, list | tuple) else []
    if not (functions := [one for one in rewards if callable(one)]):
        return dict(options), []
    names = [
        FROM_PYTHON + getattr(one, "__name__", "reward").strip("<>") if callable(one) else one
        for one in rewards
    ]
    return {**options, "reward": names}, functions


def without_callbacks(
    options: Mapping[str, Any],
) -> tuple[dict[str, Any], list[Callable[..., Any]]]:
    """The keywords without the `callbacks` that are callables, and those."""
    given = options.get("callbacks")
    every = [given] if callable(given) else given if isinstance(given, list | tuple) else []
    if not (functions := [one for one in every if callable(one)]):
        return dict(options), []
    return {**options, "callbacks": [one for one in every if not callable(one)] or None}, functions


def model_name(model: PathLike) -> str:
    """A MODEL or TARGET argument as text. A `Model` or `Run` of ours stands for its folder."""
    if isinstance(model, str | os.PathLike):
        return os.fspath(model)
    raise ModelError(
        f"The model is an object of the type {type(model).__name__}, and tunesmith loads the "
        "weights itself, so that they fit in memory.",
        "Give its Hub id, or the folder of `save_pretrained`, with its tokenizer saved there too.",
    )
