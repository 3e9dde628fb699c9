"""Fine-tune language models with one command.

Each command of the command line is a function of the same name here. To train with a loss of your
own, subclass `SFT` or another `Objective`.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from tunesmith.errors import Interrupted as Interrupted
from tunesmith.errors import TunesmithError as TunesmithError
from tunesmith.version import __version__ as __version__

if TYPE_CHECKING:
    from tunesmith.api.chat import chat as chat
    from tunesmith.api.compare import compare as compare
    from tunesmith.api.doctor import doctor as doctor
    from tunesmith.api.evaluate import evaluate as evaluate
    from tunesmith.api.export import export as export
    from tunesmith.api.generate import generate as generate
    from tunesmith.api.import_config import import_config as import_config
    from tunesmith.api.inspect import inspect as inspect
    from tunesmith.api.load import Model as Model
    from tunesmith.api.load import Run as Run
    from tunesmith.api.load import load as load
    from tunesmith.api.plan import plan as plan
    from tunesmith.api.predict import predict as predict
    from tunesmith.api.prepare import prepare as prepare
    from tunesmith.api.resume import resume as resume
    from tunesmith.api.serve import serve as serve
    from tunesmith.api.teach import teach as teach
    from tunesmith.api.train import train as train
    from tunesmith.data.batching.packing import Batch as Batch
    from tunesmith.objectives.base import Loss as Loss
    from tunesmith.objectives.base import Objective as Objective
    from tunesmith.objectives.distill import Distill as Distill
    from tunesmith.objectives.grpo import GRPO as GRPO
    from tunesmith.objectives.preference import DPO as DPO
    from tunesmith.objectives.preference import KTO as KTO
    from tunesmith.objectives.preference import ORPO as ORPO
    from tunesmith.objectives.preference import SimPO as SimPO
    from tunesmith.objectives.sft import SFT as SFT
    from tunesmith.ops.outputs import Outputs as Outputs
    from tunesmith.ops.pack import Pack as Pack
    from tunesmith.ops.sequence import Role as Role

_FUNCTIONS = (
    "train teach resume plan inspect prepare load evaluate compare generate chat predict "
    "serve export import_config doctor"
)
# These modules import torch, which takes seconds, so each is imported when its name is first used.
_MODULES = {
    **{name: f"api.{name}" for name in _FUNCTIONS.split()},
    **dict.fromkeys(("Model", "Run"), "api.load"),
    "Batch": "data.batching.packing",
    **dict.fromkeys(("Loss", "Objective"), "objectives.base"),
    "Distill": "objectives.distill",
    "GRPO": "objectives.grpo",
    **dict.fromkeys(("DPO", "KTO", "ORPO", "SimPO"), "objectives.preference"),
    "SFT": "objectives.sft",
    "Outputs": "ops.outputs",
    "Pack": "ops.pack",
    "Role": "ops.sequence",
}

__all__ = ["Interrupted", "TunesmithError", "__version__", *_MODULES]


def __getattr__(name: str) -> object:
    if name in _MODULES:
        return getattr(import_module(f"tunesmith.{_MODULES[name]}"), name)
    raise AttributeError(f"module 'tunesmith' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
