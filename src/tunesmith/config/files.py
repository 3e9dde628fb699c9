"""Config files, and how flags combine with them."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from tunesmith.config.parsing import brief
from tunesmith.config.training import FORMAT, MEMORY_OPTIONS, Settings
from tunesmith.errors import ConfigError, gist

MAX_CONFIG_BYTES = 2**20

_SAYS_THE_SAME: dict[str, Iterable[str]] = {
    "epochs": {"max_steps", "max_tokens"},
    "max_tokens": {"max_steps"},
    "eval_fraction": {"eval_data", "eval_split"},
    "tokenizer": {"vocab_size"},
    "vocab_size": {"tokenizer"},
    **dict.fromkeys(("memory", "device", "devices"), MEMORY_OPTIONS),
    "batch_size": {"per_device_batch_size"},
    "per_device_batch_size": {"batch_size"},
    **dict.fromkeys(("learning_rate", "final_learning_rate", "schedule", "warmup"), ("phases",)),
}
_EXAMPLE = "Write one option to a line, as `rank: 16`."


def combine(
    file: str | os.PathLike[str] | None, flags: Mapping[str, Any], kind: type[Settings] = Settings
) -> Settings:
    """Flags beat the file, also where the file says the same thing by another option."""
    given = {name: value for name, value in flags.items() if value is not None}
    saved = read_config(Path(file).expanduser(), kind) if file else {}
    outdone = {other for name in given for other in _SAYS_THE_SAME.get(name, ())}
    saved = {name: value for name, value in saved.items() if name not in outdone}
    if given.get("model", saved.get("model")) != saved.get("model", given.get("model")):
        saved.pop("revision", None)
    return kind.parse(saved | given)


def read_yaml(path: Path) -> dict[Any, Any]:
    import yaml

    try:
        if path.stat().st_size > MAX_CONFIG_BYTES:
            raise ConfigError(f"{path}: too large for a config file (over 1 MiB).", _EXAMPLE)
        loaded = yaml.safe_load(path.read_bytes())
    except OSError as error:
        raise ConfigError(f"{path}: {error.strerror}.", "Check the config file's path.") from None
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise ConfigError(f"{path}{line}: not valid YAML: {error.problem}.", _EXAMPLE) from None
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise ConfigError(f"{path}: not valid YAML: {gist(error)}.", _EXAMPLE) from None
    if not isinstance(loaded, dict | None):
        raise ConfigError(f"{path}: this is not a mapping of options.", _EXAMPLE)
    return loaded or {}


def read_config(path: Path, kind: type[Settings] = Settings) -> dict[str, Any]:
    """The checked options in a YAML or JSON file."""
    values = {str(key).strip().lower().replace("-", "_"): v for key, v in read_yaml(path).items()}
    if values.keys() & {"trainer", "setup", "runconfig"}:
        raise ConfigError(
            f"{path}: this is a config of Cerebras Model Zoo.",
            f"Convert it with `tunesmith import-config {path} -o config.yaml`.",
        )
    if (version := values.pop("format", FORMAT)) != FORMAT:
        raise ConfigError(
            f"{path}: its format is {brief(version)}, and this tunesmith reads format {FORMAT}.",
            "Upgrade tunesmith.",
        )
    return kind.parse(values, where=str(path)).model_dump(exclude_unset=True)
