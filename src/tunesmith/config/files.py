"""Reading config files, and overriding them with flags."""

import os
from collections.abc import Callable, Collection, Iterable, Mapping
from pathlib import Path
from typing import Any

from tunesmith.config.aliases import ACCUMULATION
from tunesmith.config.base import in_file
from tunesmith.config.machine import MEMORY_OPTIONS
from tunesmith.config.settings import FORMAT, Settings
from tunesmith.config.translating import brief, translate
from tunesmith.errors import ConfigError, gist, shell_word

MAX_CONFIG_BYTES = 2**20
_MAX_EXPANDED = 8 * MAX_CONFIG_BYTES  # characters, with YAML's aliases written out
_VALUE_COST = 80  # characters that each value counts for, so that about 100,000 values fit

# A flag also overrides the options in the file that say the same thing in another way.
_OVERRIDES: dict[str, Iterable[str]] = {
    "epochs": {"max_steps", "max_tokens"},
    "max_tokens": {"max_steps"},
    "eval_fraction": {"eval_data", "eval_split"},
    "tokenizer": {"vocab_size"},
    "vocab_size": {"tokenizer"},
    "objective": {"custom_objective"},
    "custom_objective": {"objective"},
    **dict.fromkeys(("memory", "device", "devices"), MEMORY_OPTIONS),
    "batch_size": {"per_device_batch_size", ACCUMULATION},
    "per_device_batch_size": {"batch_size"},
    **dict.fromkeys(("learning_rate", "final_learning_rate", "schedule", "warmup"), ("phases",)),
}
_EXAMPLE = "Write one option to a line, as `rank: 16`."


def combine(
    file: str | os.PathLike[str] | None,
    flags: Mapping[str, Any],
    kind: type[Settings] = Settings,
    check: Callable[[Path, Mapping[str, Any], Collection[str]], None] | None = None,
) -> Settings:
    """The settings of a config file, overridden by the flags that are not None.

    `check` may refuse the file. It gets its path, its values, and the names that flags override.
    """
    saved = read_config(Path(file).expanduser(), kind) if file else {}
    typed = {name: value for name, value in flags.items() if value is not None}
    given = translate(typed, kind.fields(), beneath=saved)
    if file and check:
        check(Path(file).expanduser(), saved, given)
    overridden = {other for name in given for other in _OVERRIDES.get(name, ())}
    saved = {name: value for name, value in saved.items() if name not in overridden}
    if "model" in given and "model" in saved and given["model"] != saved["model"]:
        saved.pop("revision", None)
        saved.pop("initial_adapter", None)
    return kind.parse(saved | given)


def read_config(path: Path, kind: type[Settings] = Settings) -> dict[str, Any]:
    """The checked options in a YAML or JSON file."""
    values = {str(key).strip().lower().replace("-", "_"): v for key, v in read_yaml(path).items()}
    if tool := _other_tool(values):
        raise ConfigError(
            f"{path}: this is a config of {tool}.",
            f"Convert it with `tunesmith import-config {shell_word(str(path))} -o config.yaml`.",
        )
    if "format" in values:  # a stored config names every option, so without this one it had none
        values.setdefault("preserve", 0)
    if (version := values.pop("format", FORMAT)) != FORMAT:
        raise ConfigError(
            f"{path}: its format is {brief(version)}, and this tunesmith reads format {FORMAT}.",
            "Upgrade tunesmith.",
        )
    with in_file(str(path)):
        values = translate(values, kind.fields())
        # A flag may yet give the batch size that this multiplies.
        factor = {ACCUMULATION: values.pop(ACCUMULATION)} if ACCUMULATION in values else {}
        return kind.parse(values).given() | factor


def read_yaml(path: Path) -> dict[Any, Any]:
    """The mapping in a YAML file, which is refused if it is or expands to more than a config."""
    import yaml

    from tunesmith.yaml_text import FastLoader, YamlTooLargeError, bounded_events

    try:
        with path.open("rb") as file:
            content = file.read(MAX_CONFIG_BYTES + 1)
        if len(content) > MAX_CONFIG_BYTES:
            raise ConfigError(f"{path}: too large for a config file (over 1 MiB).", _EXAMPLE)
        for _ in bounded_events(content, _MAX_EXPANDED, _VALUE_COST):
            pass  # loading would expand the aliases with no limit
        loaded = yaml.load(content, FastLoader)
        repr(loaded)  # raises for an integer too long to be shown in a message
    except OSError as error:
        raise ConfigError(f"{path}: {error.strerror}.", "Check the config file's path.") from None
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        if isinstance(error, YamlTooLargeError):
            raise ConfigError(
                f"{path}{line}: too large for a config file, with its aliases written out "
                "(over 100,000 values or 8 MiB).",
                "Remove the aliases (`*name`) that repeat other aliases, or shorten its lists.",
            ) from None
        raise ConfigError(f"{path}{line}: not valid YAML: {error.problem}.", _EXAMPLE) from None
    except (yaml.YAMLError, ValueError, LookupError, AttributeError) as error:  # as from `!!int ''`
        raise ConfigError(f"{path}: not valid YAML: {gist(error)}.", _EXAMPLE) from None
    if not isinstance(loaded, dict | None):
        raise ConfigError(f"{path}: this is not a mapping of options.", _EXAMPLE)
    return loaded or {}


def _other_tool(values: Mapping[str, Any]) -> str | None:
    """The tool whose config this is, unless its keys can all be taken as aliases."""
    if values.keys() & {"trainer", "setup", "runconfig"}:
        return "Cerebras Model Zoo"
    if "base_model" in values and values.keys() & {"datasets", "pretraining_dataset"}:
        return "Axolotl"
    is_its_own = "template" in values or ("stage" in values and "finetuning_type" in values)
    return "LLaMA-Factory" if "model_name_or_path" in values and is_its_own else None
