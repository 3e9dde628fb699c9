"""`import_config`: converting another trainer's config."""

import os
from collections.abc import Iterable
from pathlib import Path

from tunesmith import storage
from tunesmith.compat.importing import Imported, import_files
from tunesmith.data.sources.find import PathLike


def import_config(
    files: PathLike | Iterable[PathLike],
    output: PathLike,
    *,
    overwrite: bool = False,
    as_is: bool = False,
) -> Imported:
    """Convert a config of Axolotl, LLaMA-Factory or Model Zoo, and list what was left out.

    A key that decides what is learned and cannot be honoured raises ConfigError, unless `as_is`.
    """
    names = [files] if isinstance(files, str | os.PathLike) else list(files)
    paths = [Path(name).expanduser() for name in names]
    return import_files(paths, storage.local_path(output), overwrite, as_is)
