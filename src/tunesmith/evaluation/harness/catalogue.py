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

_BUILT_IN = Path(lm_eval.tasks.__file__).parent
_LOADERS = {".csv": "csv", ".parquet": "parquet"}
_SPLITS = ("training_split", "validation_split", "test_split", "fewshot_split")


def find_manager(names: list[str], folder: str | None) -> Any:
    """An lm-eval `TaskManager` that has indexed at least the tasks in `names`."""
    folders = [Path(folder).expanduser()] if folder else []
    if folders and not folders[0].is_dir():
        raise ConfigError(f"{folder}: no such folder.", "Check --task-folder.")
    custom = TaskManager(include_path=folders, include_defaults=False)
    if all(name in custom.all_subtasks for name in names):
        return custom
    # Reading all built-in YAML files takes many seconds, and a task needs only its folder.
    task_folders = storage.remembered(
        "tasks", storage.digest(metadata.version("lm-eval")), _task_folders
    )
    for name in names:
        if name not in task_folders and name not in custom.all_tasks:
            guess = suggest(name, [*task_folders, *custom.all_tasks])
            remedy = "`lm-eval ls tasks` lists them, and --task-folder adds your own."
            raise ConfigError(
                f"lm-eval has no task {name!r}.", guess if guess.startswith("Did") else remedy
            )
    built_in = {task_folders.get(name, "") for name in names if name not in custom.all_subtasks}
    roots = [_BUILT_IN] if "" in built_in else [_BUILT_IN / place for place in built_in]
    return TaskManager(include_path=roots + folders, include_defaults=False)


def runs_code(manager: Any, name: str) -> bool:
    """Whether a task executes generated code. Only its YAML is read, as loading it runs code."""
    return any(config.get("unsafe_code") for config in _configs(manager, name, set()))


def with_local_rows(manager: Any, name: str, file: str, scratch: Path) -> str:
    """Write a task YAML that reads every split from `file`, and return its path.

    The few-shot examples come from that file too.
    """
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


def _task_folders() -> dict[str, str]:
    """The folder of each built-in task, or "" for a group or a tag, which may span folders."""
    manager = TaskManager()
    tasks = ((name, manager.task_index[name].yaml_path) for name in manager.all_subtasks)
    folders = {name: path.parent.relative_to(_BUILT_IN).as_posix() for name, path in tasks}
    return dict.fromkeys(manager.all_tasks, "") | folders


def _configs(manager: Any, member: Any, seen: set[str]) -> Iterator[dict[str, Any]]:
    """Yield the config of a task, or of every member of a group or a tag."""
    if isinstance(member, str):
        if member in seen or not (entry := manager.task_index.get(member)):
            return
        seen.add(member)
        member = entry.cfg or {"task": sorted(entry.tags)}
    yield member
    inner = member.get("task") or member.get("group") or []
    for one in inner if isinstance(inner, list) else [inner]:
        yield from _configs(manager, one, seen)
