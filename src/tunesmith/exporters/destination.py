"""An export's folder. It is written atomically, and never replaces files that are not ours."""

import json
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

from tunesmith import storage
from tunesmith.data.prompting import Prompting
from tunesmith.errors import ExportError
from tunesmith.exporters.job import ExportJob
from tunesmith.models.adapters import lora
from tunesmith.version import __version__

FORMAT = 1
RECORD = "tunesmith-export.json"
CARD_MARK = "<!-- Written by tunesmith export. -->"
FREE_SPACE = "Free some space, or name another disk with -o."

_NAME_THE_BASE = (RECORD, lora.CONFIG, "config.json")
_PATH_KEYS = ("base", "name", "base_model_name_or_path", "_name_or_path", "name_or_path")


def check_free(folder: Path, overwrite: bool) -> None:
    """Raise unless `folder` is new or empty, or holds an earlier export that may be replaced."""
    if not folder.exists():
        return
    if not folder.is_dir():
        raise ExportError(f"{folder} is a file.", "Name a new or empty folder with -o.")
    ours = set[str]()
    with suppress(KeyError, TypeError):
        ours = {RECORD, *read_record(folder)["files"]}
    check_names(str(folder), storage.contents(folder), ours, overwrite)


def check_names(folder: str, present: set[str], ours: Iterable[str], overwrite: bool) -> None:
    """Raise if `present` has a name that is not `ours`, or an export that may not be replaced."""
    if foreign := present.difference(ours):
        raise ExportError(
            f"{folder} holds {min(foreign)}, which no tunesmith export wrote.",
            "Name a new or empty folder with -o.",
        )
    if RECORD in present and not overwrite:
        raise ExportError(
            f"{folder} holds an earlier export.",
            "Name another folder with -o, or replace it with --overwrite.",
        )


@contextmanager
def writing(job: ExportJob) -> Iterator[Path]:
    """Yield a staging folder, which gets its record and becomes the export on success."""
    target = job.target
    check_free(job.to, job.options.overwrite)
    if target.adapter and job.to.resolve() == target.base.repository.folder:
        raise ExportError(
            f"{job.to} is the adapter's base model, which it needs as it is.",
            "Name another folder with -o.",
        )
    with storage.staged(job.to) as partial:
        yield partial
        record: dict[str, object] = {
            "format": FORMAT,
            "tunesmith": __version__,
            "base": target.base.name,
            "revision": target.base.revision(),
            "base_rounded_to": target.quantize,
            "tuned_from": job.origin and asdict(job.origin),
            "verdict": job.verdict,
            "files": sorted(entry.name for entry in partial.iterdir()),
        }
        storage.write_json(partial / RECORD, record)


def read_record(folder: Path) -> dict[str, Any]:
    """An export's record, or an empty dict if the folder has none."""
    with suppress(OSError, ValueError, TypeError):
        return dict(json.loads((folder / RECORD).read_bytes()))
    return {}


def hide_private(folder: Path) -> None:
    """Before an upload, cut local paths down to their last part, and drop the data's columns."""

    def hidden(values: dict[str, Any]) -> dict[str, Any]:
        paths = {key: Path(values[key]) for key in _PATH_KEYS if isinstance(values.get(key), str)}
        return values | {key: path.name for key, path in paths.items() if path.is_absolute()}

    for file in filter(Path.exists, (folder / name for name in _NAME_THE_BASE)):
        storage.write_json(file, json.loads(file.read_bytes(), object_hook=hidden))
    if trained := Prompting.read(folder):
        trained.without_columns().write(folder)


def plain_name(name: str) -> str:
    """A name that is safe as a file's, with a hyphen for each run of other characters."""
    return re.sub(r"[^\w.-]+", "-", name)
