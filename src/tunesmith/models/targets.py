"""Resolving a command's TARGET: a model, with or without an adapter on top."""

import logging
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import product
from pathlib import Path

from tunesmith.errors import ModelError
from tunesmith.models.adapters import lora, reading
from tunesmith.models.build import build_skeleton, open_model
from tunesmith.models.sources import LOCAL, ModelSource, Repository, Target, find_repository

log = logging.getLogger(__name__)

# Where a run keeps its checkpoints, and its result from before it was lengthened.
_CHECKPOINTS = ("checkpoints/*", "checkpoints/*/model")
# Where a model is after it has been renamed, or moved together with what was trained on it.
_NEARBY = ("*", "*/*", *(f"*/{place}" for place in _CHECKPOINTS))


def find_target(name: str, revision: str | None = None) -> Target:
    """Open a model or an adapter, by its folder or its name on the Hub."""
    if revision and revision.startswith(LOCAL):
        return find_base(name, revision, None)
    repository = find_repository(name, revision)
    if not reading.is_adapter(repository):
        return Target(open_model(repository), None, repository)

    saved = reading.read_adapter(repository)
    base = _base_of(saved, repository.folder).with_rows(saved.table_rows)
    adapter = saved.fitted(build_skeleton(base.config))
    adapter = replace(adapter, config=adapter.config | {"base_model_name_or_path": base.name})
    tokenizer = repository if _has_tokenizer(repository.folder) else base.repository
    return Target(base, adapter, tokenizer)


def find_base(name: str, revision: str | None, record: Path | None) -> Target:
    """A run's base model at its recorded revision, even if it has moved. `record` names it."""
    if not (revision and revision.startswith(LOCAL)):
        return find_target(name, revision)
    try:
        base = _locate(name, None, [revision], record)
    except ModelError as error:
        otherwise = "To train on it as it is now, delete `revision` from the config."
        if record:
            otherwise = f"If you have a copy, name it in {record}."
        problem = f"The base model that a run began from was not found. {error.problem}"
        raise ModelError(problem, f"{error.remedy} {otherwise}") from None
    return Target(base, None, base.repository)


def _base_of(saved: reading.SavedAdapter, folder: Path) -> ModelSource:
    setting = f"`base_model_name_or_path` in {folder / lora.CONFIG}"
    if not (name := saved.config.get("base_model_name_or_path")):
        raise ModelError(f"{saved.name}: the adapter names no base model.", f"Set {setting}.")
    revision, base_hash = saved.notes.get("base_revision"), saved.notes.get("base_hash")
    revisions = [revision, base_hash or revision] if revision else []
    try:
        return _locate(name, saved.config.get("revision"), revisions, folder)
    except ModelError as error:
        remedy = f"{error.remedy} If it has moved, or you have a copy, set {setting}."
        if revisions:
            remedy += (
                " To use the adapter on another model all the same, also set base_revision to "
                f"null in {lora.NOTES} there."
            )
        problem = f"The base model that {saved.name} was trained on cannot be opened."
        raise ModelError(f"{problem} {error.problem}", remedy) from None


def _has_tokenizer(folder: Path) -> bool:
    """Whether a folder defines a tokenizer with no help from a model's config."""
    has_older = any((folder / name).exists() for name in ("tokenizer.model", "merges.txt"))
    is_configured = (folder / "tokenizer_config.json").exists()
    return (folder / "tokenizer.json").exists() or (has_older and is_configured)


def _locate(name: str, commit: str | None, revisions: list[str], near: Path | None) -> ModelSource:
    """The model `name` if it has one of `revisions`, or else a folder nearby that has one."""
    hashes = [revision for revision in revisions if revision.startswith(LOCAL)]
    try:
        named = open_model(find_repository(name, commit))
        # A folder does not say which of the Hub's commits it is a copy of.
        comparable = revisions if named.repository.commit else hashes
        if not comparable or any(map(named.has_revision, comparable)):
            return named
        refusal = ModelError(f"{name} has changed since.", "Put it back as it was.")
    except ModelError as error:
        refusal = error
    for folder in _models_around(Path(name), near) if hashes else ():
        with suppress(ModelError, OSError):
            if (model := open_model(Repository(str(folder), folder))).has_revision(hashes[0]):
                log.info(f"The base model that was at {name} is now at {folder}.")
                return model
    raise refusal


def _models_around(folder: Path, near: Path | None) -> Iterator[Path]:
    """The models in the run that `folder` was a part of, and with `near`, those around either."""
    runs = folder.parents[:3] if folder.is_absolute() else ()
    searches = list(product(runs, ["model", *_CHECKPOINTS]))
    if near:
        beside = folder.absolute().parents[: 2 if folder.name == "model" else 1]  # or its run
        around = dict.fromkeys([*beside, *near.absolute().parents[:2]])
        searches += product([root for root in around if root != root.parent], _NEARBY)
    for root, pattern in searches:
        with suppress(OSError):
            configs = sorted(root.glob(f"{pattern}/config.json"))
            yield from (config.parent.resolve() for config in configs)
