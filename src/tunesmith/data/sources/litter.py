"""What gathers in a folder without being data: backups, logs, system files and our own output."""

import filecmp
import os
import re
from collections import defaultdict
from pathlib import Path, PurePosixPath

from tunesmith.data import store

_SYSTEM = re.compile(
    r"(?i)(eh)?thumbs\.db|desktop\.ini|icon\r|~\$.*|__macosx|\$recycle\.bin|lost\+found|@eadir"
    r"|system volume information|.*:zone\.identifier"
)
_TOOLS = {"__pycache__", "node_modules", "wandb", "mlruns", "lightning_logs"}
_LOG = re.compile(
    r"(?i).*\.log([.-][\d.-]+)?(\.(gz|bz2|xz|zst))?|nohup\.out|slurm-[\d_]+\.(out|err)"
)
_BACKUP = re.compile(
    r"(?i).*(~|\.(bak\d*|backup|bkp|old|orig|rej|save|sw[op]|te?mp|crdownload|partial))|#.*#"
)
# What editors, file managers and people add to the name of a copy, or the folder they keep it in.
_COPY = re.compile(
    r"(?i)([ ._-]+(copy( \(?\d+\)?)?|backup|bak|old|orig)| \(copy\))(?=(\.\w+)*$)"
    r"|(?<![^/])(copy of |(backups?|bak|old)/)"
)
_NUMBERED_COPY = re.compile(r" ?\(\d+\)(?=(\.\w+)*$)")
_MOST_NAMED = 20

LOG, BACKUP = "a log", "a backup"


def reason_for(path: Path, root: Path) -> str | None:
    """Return why a file or folder below `root` is litter, or None if it may be data."""
    if path.name.startswith("."):
        return "hidden"
    if _SYSTEM.fullmatch(path.name):
        return "the system's"
    if os.path.isdir(path):  # noqa: PTH112 (Path's own test raises without permission)
        if is_our_output(path):
            return "tunesmith's own"
        return "a tool's" if path.name in _TOOLS or _has(path, "pyvenv.cfg") else None
    if _LOG.fullmatch(path.name):
        return LOG
    return BACKUP if is_a_backup(path.name) or _is_a_copy(path, root) else None


def is_a_backup(name: str) -> bool:
    """Return whether a file's name marks it as a backup or as temporary."""
    return bool(_BACKUP.fullmatch(name))


def is_our_output(folder: Path) -> bool:
    """Return whether a folder is a run, an export, an adapter or prepared data."""
    # A run that was copied without its hidden files is known by its tokens.
    marks = (".tunesmith-run", f"tokens/train/{store.INDEX}", "tunesmith-export.json")
    is_marked = any(_has(folder, mark) for mark in (*marks, "adapter_config.json"))
    return is_marked or (_has(folder, store.INDEX) and store.is_a_store(folder))


def listed(names: list[str]) -> str:
    """Return paths as one line. Many files of one type in a folder are given as a count."""
    groups = defaultdict(list)
    for name in names:
        path = PurePosixPath(name)
        folder = f"{path.parts[0]}/**/" if len(path.parts) > 1 else ""
        groups[f"{folder}*{'/' if name.endswith('/') else path.suffix}"].append(name)
    return ", ".join(
        f"{pattern} ({len(group):,})" if len(group) > _MOST_NAMED else ", ".join(group)
        for pattern, group in groups.items()
    )


def _is_a_copy(path: Path, root: Path) -> bool:
    """Return whether a file is named as a copy of another that is there too."""
    name = path.relative_to(root).as_posix()
    if (original := _COPY.sub("", name)) != name and _has(root, original):
        return True
    original = _NUMBERED_COPY.sub("", name)  # `faq (1).csv` may as well be the next part
    are_files = original != name and path.is_file() and (root / original).is_file()
    return are_files and filecmp.cmp(path, root / original, shallow=False)


def _has(folder: Path, name: str) -> bool:
    return os.path.exists(folder / name)  # noqa: PTH110
