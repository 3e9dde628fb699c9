"""An export's folder. It is written atomically, and never replaces files that are not ours."""

import json
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict
from pathlib import Path

from tunesmith import storage
from tunesmith.errors import ExportError
from tunesmith.export.job import ExportJob, Origin
from tunesmith.version import __version__

FORMAT = 1
RECORD = "tunesmith-export.json"
CARD_MARK = "<!-- Written by tunesmith export. -->"
FREE_SPACE = "Free some space, or name another disk with -o."


def check_free(folder: Path, overwrite: bool) -> None:
    """Raise unless `folder` is new or empty, or holds an earlier export that may be replaced."""
    if not folder.exists():
        return
    if not folder.is_dir():
        raise ExportError(f"{folder} is a file.", "Name a new or empty folder with -o.")
    present, ours = storage.contents(folder), set[str]()
    with suppress(OSError, ValueError, KeyError, TypeError):
        ours |= {RECORD, *json.loads((folder / RECORD).read_bytes())["files"]}
    check_names(str(folder), present, ours, overwrite)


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
            "files": sorted(entry.name for entry in partial.iterdir()),
        }
        storage.write_json(partial / RECORD, record)


def origin_of(folder: Path) -> Origin | None:
    """The base model that an export's record names, or None if it has none."""
    with suppress(OSError, ValueError, KeyError, TypeError):
        return Origin(**json.loads((folder / RECORD).read_bytes())["tuned_from"])
    return None


def hide_paths(folder: Path) -> None:
    """Cut local paths in an export's record down to their last part, before it is uploaded."""
    record = json.loads((folder / RECORD).read_bytes())
    for holder, key in [(record, "base"), (record["tuned_from"] or {}, "name")]:
        if key in holder and Path(holder[key]).is_absolute():
            holder[key] = Path(holder[key]).name
    storage.write_json(folder / RECORD, record)


def plain_name(name: str) -> str:
    """A name that is safe as a file's, with a hyphen for each run of other characters."""
    return re.sub(r"[^\w.-]+", "-", name)
