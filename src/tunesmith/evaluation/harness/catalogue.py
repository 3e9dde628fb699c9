"""Finding lm-eval's tasks by name, and pointing one at a local file."""

from collections.abc import Iterator
from importlib import metadata
from pathlib import Path
from typing import Any

import lm_eval.tasks
import yaml
from lm_eval.tasks import TaskManager

from tunesmith import storage
from tunesmith.config import suggest
from tunesmith.data.readers.files import suffix_of
from tunesmith.errors import ConfigError, DataError

_STOCK = Path(lm_eval.tasks.__file__).parent
_LOADERS = {".csv": "csv", ".parquet": "parquet"}
_SPLITS = ("training_split", "validation_split", "test_split", "fewshot_split")


def find_manager(names: list[str], folder: str | None) -> Any:
    """It knows at least these names."""
    folders = [Path(folder).expanduser()] if folder else []
    if folders and not folders[0].is_dir():
        raise ConfigError(f"{folder}: no such folder.", "Check --task-folder.")
    own = TaskManager(include_path=folders, include_defaults=False)
    if all(name in own.all_subtasks for name in names):
        return own
    # Reading all of the stock YAML files takes many seconds, and a task needs only its folder.
    places = storage.remembered("tasks", storage.digest(metadata.version("lm-eval")), _places)
    for name in names:
        if name not in places and name not in own.all_tasks:
            guess = suggest(name, [*places, *own.all_tasks])
            remedy = "`lm-eval ls tasks` lists them, and --task-folder adds your own."
            raise ConfigError(
                f"lm-eval has no task {name!r}.", guess if guess.startswith("Did") else remedy
            )
    stock = {places.get(name, "") for name in names if name not in own.all_subtasks}
    roots = [_STOCK] if "" in stock else [_STOCK / place for place in stock]
    return TaskManager(include_path=roots + folders, include_defaults=False)


def runs_code(manager: Any, name: str) -> bool:
    """From the YAML alone, for loading such a task already runs some."""
    return any(config.get("unsafe_code") for config in _configs(manager, name, set()))


def with_local_rows(manager: Any, name: str, file: str, scratch: Path) -> str:
    """A task file that takes every split from `file`. Its few-shot items come from there too."""
    entry, rows = manager.task_index[name], Path(file).expanduser()
    if name not in manager.all_subtasks:
        raise ConfigError(f"{name} is a group, and a file holds one task's rows.", "Name a task.")
    if not rows.is_file():
        raise DataError(f"{file}: no such file.", f"Name the file that holds the rows of {name}.")
    split = entry.cfg.get("test_split") or entry.cfg.get("validation_split")
    config = {
        "include": str(entry.yaml_path),
        "dataset_path": _LOADERS.get(suffix_of(file), "json"),
        "dataset_name": None,
        "dataset_kwargs": {"data_files": {split: str(rows.absolute())}},
        **{key: split for key in _SPLITS if entry.cfg.get(key)},
        "fewshot_split": None if entry.cfg.get("fewshot_config", {}).get("samples") else split,
        "test_split": split,  # lm-eval keeps an item out of its own shots only if these agree
    }
    path = scratch / f"{storage.digest(name)}.yaml"
    path.write_text(yaml.safe_dump(config), "utf-8")
    return str(path)


def _places() -> dict[str, str]:
    """Each stock task's folder. A group or a tag may reach into any."""
    manager = TaskManager()
    tasks = ((name, manager.task_index[name].yaml_path) for name in manager.all_subtasks)
    folders = {name: path.parent.relative_to(_STOCK).as_posix() for name, path in tasks}
    return dict.fromkeys(manager.all_tasks, "") | folders


def _configs(manager: Any, member: Any, seen: set[str]) -> Iterator[dict[str, Any]]:
    """Of a task, or of all in a group or a tag."""
    if isinstance(member, str):
        if member in seen or not (entry := manager.task_index.get(member)):
            return
        seen.add(member)
        member = entry.cfg or {"task": sorted(entry.tags)}
    yield member
    inner = member.get("task") or member.get("group") or []
    for one in inner if isinstance(inner, list) else [inner]:
        yield from _configs(manager, one, seen)
