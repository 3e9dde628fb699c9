"""The public functions. Each command of the command line calls the one of its name."""

import os
from collections.abc import Iterable
from pathlib import Path

from tunesmith import storage
from tunesmith.api.comparing import compare
from tunesmith.api.inspect import inspect, prepare
from tunesmith.api.models import chat, evaluate, export, generate, load, predict
from tunesmith.api.results import Model, Run
from tunesmith.api.serving import serve
from tunesmith.api.train import plan, resume, teach, train
from tunesmith.compat import importing
from tunesmith.compat.importing import Imported
from tunesmith.data.sources.find import PathLike
from tunesmith.reports.doctor import Diagnosis, diagnose

__all__ = [
    "Model",
    "Run",
    "chat",
    "compare",
    "doctor",
    "evaluate",
    "export",
    "generate",
    "import_config",
    "inspect",
    "load",
    "plan",
    "predict",
    "prepare",
    "resume",
    "serve",
    "teach",
    "train",
]


def doctor() -> Diagnosis:
    """Check the installation, the devices, memory, disk and the Hub, and name each remedy."""
    return diagnose()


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
    return importing.import_files(
        [Path(n).expanduser() for n in names], storage.local_path(output), overwrite, as_is
    )
