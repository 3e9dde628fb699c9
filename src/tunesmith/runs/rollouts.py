"""`rollouts.json`: some of the groups that GRPO has sampled, with their rewards."""

import json
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from tunesmith import storage
from tunesmith.config import FORMAT


class RolloutGroup(NamedTuple):
    """One prompt's sampled replies, each with its reward and whether it stopped."""

    step: int
    prompt: str
    replies: list[tuple[str, float, bool]]


def add(path: Path, group: RolloutGroup) -> None:
    """Add a group, in place of any from that step on, which a resumed run takes again."""
    groups = [*(one for one in read(path) if one.step < group.step), group]
    storage.write_json(path, {"format": FORMAT, "groups": [one._asdict() for one in groups]})


def read(path: Path) -> list[RolloutGroup]:
    """The groups in the file. They are only for show, so a damaged file has none."""
    with suppress(FileNotFoundError, ValueError, KeyError, TypeError):
        return [RolloutGroup(**values) for values in json.loads(path.read_bytes())["groups"]]
    return []
