"""Finding the model that a run or an adapter was trained on, by the revision that it recorded."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from tunesmith.errors import ModelError
from tunesmith.models.sources import LOCAL, ModelSource, Repository, find_repository, open_model

log = logging.getLogger(__name__)

# Where a run keeps its result, its result from before it was lengthened, and its checkpoints.
_IN_A_RUN: tuple[str, ...] = ("model", "checkpoints/*", "checkpoints/*/model")
# Where a model is after it has been renamed, or moved together with what was trained on it.
_NEARBY = ("*", "*/*", *(f"*/{place}" for place in _IN_A_RUN[1:]))


def locate(
    name: str, commit: str | None, revisions: Sequence[str], near: Path | None
) -> ModelSource:
    """The model `name` if it has one of `revisions`, or else another folder that has one.

    The search takes in the run that `name` was a part of. With `near`, it also takes in the
    folders around `name` and around `near`. Raises if the model is in none of them.
    """
    try:
        named = open_model(find_repository(name, commit))
        # A folder does not say which of the Hub's commits it is a copy of.
        known = [one for one in revisions if one.startswith(LOCAL) or named.repository.commit]
        if not known or any(map(named.has_revision, known)):
            return named
        refusal = ModelError(f"{name} has changed since.", "Put it back as it was.")
    except ModelError as error:
        refusal = error
    local = [one for one in revisions if one.startswith(LOCAL)]
    for folder in _places(Path(name), near) if local else ():
        with suppress(ModelError, OSError):
            if (model := open_model(Repository(str(folder), folder))).has_revision(local[0]):
                log.info(f"The base model that was at {name} is now at {folder}.")
                return model
    raise refusal


def _places(folder: Path, near: Path | None) -> Iterator[Path]:
    searches = [(run, _IN_A_RUN) for run in folder.parents[:3] if folder.is_absolute()]
    if near:
        beside = folder.absolute().parents[: 2 if folder.name == "model" else 1]  # or its run
        around = dict.fromkeys([*beside, *near.absolute().parents[:2]])
        searches += [(root, _NEARBY) for root in around if root != root.parent]
    for root, patterns in searches:
        for pattern in patterns:
            with suppress(OSError):
                configs = sorted(root.glob(f"{pattern}/config.json"))
                yield from (config.parent.resolve() for config in configs)
