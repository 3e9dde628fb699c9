"""Which files data may name, by an image's path or by a link. Data can come from anyone."""

import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from tunesmith.errors import ConfigError, shell_word

_HUB_SNAPSHOT = re.compile(r"(datasets|models|spaces)--.+/snapshots")


@dataclass(frozen=True, slots=True)
class Reach:
    """The folder that a source's paths count from, and the folders that they may lead into."""

    folder: Path
    roots: tuple[Path, ...] = ()  # with their links resolved

    @classmethod
    def of(cls, folder: Path, data_root: str | None) -> Self:
        """Return the reach of data in `folder`: that folder, and any `--data-root`."""
        return cls(folder.absolute()).with_roots(folder, *named_roots(data_root))

    def with_roots(self, *roots: Path) -> Self:
        real = list(map(_real, roots))
        blobs = [folder for root in real for folder in _hub_blobs(root)]
        return type(self)(self.folder, (*self.roots, *real, *blobs))

    def allows(self, path: Path) -> bool:
        """Return whether a path is under a root, once `..` and every link are followed."""
        return any(map(_real(path).is_relative_to, self.roots))

    def remedy_for(self, *paths: Path) -> str:
        """Name a root that takes in these paths, and with them others of the same collection."""
        own, real = _real(self.folder), Path(os.path.commonpath(list(map(_real, paths))))
        apart = [folder for folder in (real, *real.parents) if not own.is_relative_to(folder)]
        root = apart[-1] if apart else real
        root = root if os.path.isdir(root) else root.parent  # noqa: PTH112
        return f"If the data may read the files there, add --data-root {shell_word(str(root))}"


def named_roots(data_root: str | None) -> list[Path]:
    """Return the folder that `--data-root` names, if it was given."""
    if data_root is None:
        return []
    root = os.path.expanduser(data_root)  # noqa: PTH111
    if not os.path.isdir(root):  # noqa: PTH112
        raise ConfigError(f"--data-root {data_root}: no such folder.", "Check the path.")
    return [Path(root)]


def _real(path: Path) -> Path:
    return Path(os.path.realpath(str(path).replace("\0", "")))  # a NUL would raise


def _hub_blobs(folder: Path) -> list[Path]:
    """Return where the links lead, if `folder` is a snapshot in the Hub's cache."""
    for parent in folder.parents:
        if _HUB_SNAPSHOT.fullmatch(f"{parent.parent.name}/{parent.name}"):
            return [parent.parent / "blobs", parent.parent.parent / "blobs"]
    return []
