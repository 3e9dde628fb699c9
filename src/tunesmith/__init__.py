"""Fine-tune language models with one command.

Each command of the command line is a function of the same name here. To train with a loss of your
own, subclass `SFT` or another `Objective`.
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
    from tunesmith.data.batching.packing import Batch
    from tunesmith.objectives.base import Loss, Objective
    from tunesmith.objectives.distill import Distill
    from tunesmith.objectives.grpo import GRPO
    from tunesmith.objectives.preference import DPO, KTO, ORPO, SimPO
    from tunesmith.objectives.sft import SFT
    from tunesmith.ops.outputs import Outputs
    from tunesmith.ops.pack import Pack
    from tunesmith.ops.sequence import Role

__all__ = [
    "DPO",
    "GRPO",
    "KTO",
    "ORPO",
    "SFT",
    "Batch",
    "Distill",
    "Interrupted",
    "Loss",
    "Model",
    "Objective",
    "Outputs",
    "Pack",
    "Role",
    "Run",
    "SimPO",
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

# The module of each name that `api` does not have.
_MODULES = {
    "Batch": "data.batching.packing",
    **dict.fromkeys(("Loss", "Objective"), "objectives.base"),
    **dict.fromkeys(("DPO", "KTO", "ORPO", "SimPO"), "objectives.preference"),
    "Distill": "objectives.distill",
    "GRPO": "objectives.grpo",
    "SFT": "objectives.sft",
    "Outputs": "ops.outputs",
    "Pack": "ops.pack",
    "Role": "ops.sequence",
}


def __getattr__(name: str) -> object:
    # The API imports torch, which takes seconds; `tunesmith --help` must not wait for it.
    if name in __all__:
        return getattr(import_module(f"tunesmith.{_MODULES.get(name, 'api')}"), name)
    raise AttributeError(f"module 'tunesmith' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
