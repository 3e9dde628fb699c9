"""Where a tuned model came from: the base that it began from, and the verdict of its run."""

import logging
import re
from contextlib import suppress
from pathlib import Path

from tunesmith.errors import ModelError
from tunesmith.exporters import destination
from tunesmith.exporters.job import Origin
from tunesmith.models.sources import Repository
from tunesmith.models.targets import Target, find_base
from tunesmith.runs.folder import RunFolder

log = logging.getLogger(__name__)

_FRONT_MATTER = re.compile(r"\A\s*---\n(.*?\n)---", re.DOTALL)
_LICENCE = re.compile(r"^license:\s*(?:-\s*)?[\"']?([\w.+-]+)", re.MULTILINE)


def base_of(target: Target, run: RunFolder | None) -> Target | None:
    """The model that `target` was tuned from, if it is still to be had as it was then."""
    try:
        return find_base(*start) if (start := _start(target, run)) else None
    except ModelError as error:
        log.warning(f"The base model is left out. {error.problem}")
        return None


def origin_of(target: Target, run: RunFolder | None) -> Origin | None:
    """The base model that an export credits: `target` itself, if tunesmith did not train it."""
    own = target.base.repository
    if not (start := _start(target, run)):
        is_new = run or destination.read_record(own.folder)
        return None if is_new else Origin(own.name, own.commit, _licence_of(own))
    name, revision, _ = start
    try:
        return Origin(name, revision, _licence_of(find_base(*start).base.repository))
    except ModelError:
        return Origin(name, revision, _licence_of(own))


def verdict_of(target: Target, run: RunFolder | None) -> str | None:
    """The status that the run was given. An export remembers it."""
    if run and (summary := run.read_summary()) and summary.verdict:
        return summary.verdict.status
    return destination.read_record(Path((target.adapter or target.base).name)).get("verdict")


def _start(target: Target, run: RunFolder | None) -> tuple[str, str | None, Path | None] | None:
    """The base model's name and revision, and the file that records them."""
    if target.adapter:
        return target.base.name, target.base.revision(), None
    if run:
        settings = run.read_settings()
        is_tuned = settings.model.name and not settings.model.from_scratch
        return (str(settings.model.name), settings.model.revision, run.config) if is_tuned else None
    folder = target.base.repository.folder
    record = destination.read_record(folder)
    if not (name := (origin := record.get("tuned_from") or {}).get("name")):
        return None
    of_the_merge = record.get("revision") if record.get("base") == name else None
    return name, origin.get("revision") or of_the_merge, folder / destination.RECORD


def _licence_of(repository: Repository) -> str | None:
    """The licence that a model's card names, if any."""
    with suppress(ModelError, OSError):
        text = repository.fetch("README.md")[0].read_text("utf-8-sig", "replace")
        if (front := _FRONT_MATTER.match(text)) and (found := _LICENCE.search(front[1])):
            return found[1]
    return None
