"""Fine-tune language models with one command.

Each command of the command line is a function of the same name here.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from tunesmith.errors import Interrupted, TunesmithError
from tunesmith.version import __version__

if TYPE_CHECKING:
    from tunesmith.api import (
        Model,
        Run,
        chat,
        compare,
        doctor,
        evaluate,
        export,
        generate,
        import_config,
        inspect,
        load,
        plan,
        predict,
        prepare,
        resume,
        serve,
        teach,
        train,
    )

__all__ = [
    "Interrupted",
    "Model",
    "Run",
    "TunesmithError",
    "__version__",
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


def __getattr__(name: str) -> object:
    # The API imports torch, which takes seconds; `tunesmith --help` must not wait for it.
    if name in __all__:
        return getattr(import_module("tunesmith.api"), name)
    raise AttributeError(f"module 'tunesmith' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
