"""The public functions. Each command of the command line calls the one of its name."""

from tunesmith.api.chat import chat
from tunesmith.api.compare import compare
from tunesmith.api.doctor import doctor
from tunesmith.api.evaluate import evaluate
from tunesmith.api.export import export
from tunesmith.api.generate import generate
from tunesmith.api.import_config import import_config
from tunesmith.api.inspect import inspect
from tunesmith.api.load import Model, Run, load
from tunesmith.api.plan import plan
from tunesmith.api.predict import predict
from tunesmith.api.prepare import prepare
from tunesmith.api.resume import resume
from tunesmith.api.serve import serve
from tunesmith.api.teach import teach
from tunesmith.api.train import train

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
