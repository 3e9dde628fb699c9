"""The files and folders that a run's settings name."""

import os
import re
from collections.abc import Iterable
from pathlib import Path

from tunesmith.config import Settings
from tunesmith.data.chat import templates

_WHOLE, _BEFORE_FUNCTION = r"(?s).+", r"(?s)^.+\.py(?=:[^:]*$)"  # of FILE.py:FUNCTION
# For each option that can name a path: the part of its value that does.
_PATH_IN = {
    **dict.fromkeys(("model", "tokenizer", "initial_adapter", "teacher", "data_root"), _WHOLE),
    **dict.fromkeys(("questions", "other_questions", "passages", "task_folder"), _WHOLE),
    **dict.fromkeys(("metric", "reward", "callbacks", "custom_objective"), _BEFORE_FUNCTION),
    "tasks": r"(?s)(?<==).+",  # TASK=FILE
}


def named(asked: Settings, options: Iterable[str] = _PATH_IN) -> list[str]:
    """The paths in these options, with the Hub ids and URLs that stand in their place."""
    values = [(option, value) for option in options for value in _values(asked, option)]
    return [path for option, value in values for path in re.findall(_PATH_IN[option], value)]


def portable(asked: Settings) -> Settings:
    """The settings with paths that work from any folder."""
    for option, pattern in _PATH_IN.items():
        if values := [re.sub(pattern, _absolute, value) for value in _values(asked, option)]:
            is_a_list = isinstance(asked[option], list)
            asked = asked.replace(**{option: values if is_a_list else values[0]})
    return asked.replace(chat_template=templates.portable(asked.data.chat_template))


def _values(asked: Settings, option: str) -> list[str]:
    value = asked[option]
    if not value or (option == "model" and asked.model.preset):
        return []
    return value if isinstance(value, list) else [value]


def _absolute(name: re.Match[str]) -> str:
    path = Path(name[0]).expanduser()
    return str(path.resolve()) if os.path.exists(path) else name[0]  # noqa: PTH110 (never raises)
