"""Released import paths of the types that the public functions return."""

from importlib import import_module
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType

# Each released module: its types, and the modules that define them now.
_MOVED: dict[str, dict[str, str]] = {
    "tunesmith.evaluation.generation": {"Reply": "tunesmith.inference.generate"},
    "tunesmith.importing": {},
    "tunesmith.importing.modelzoo": {
        "Imported": "tunesmith.compat.importing",
        "Dropped": "tunesmith.compat.conversion",
    },
    "tunesmith.planning": {},
    "tunesmith.planning.estimate": {"Memory": "tunesmith.memory.estimate"},
    "tunesmith.planning.plans": {"Plan": "tunesmith.memory.plan"},
}


class MovedModules(MetaPathFinder, Loader):
    """Imports a module that has moved as one that holds only its public types."""

    def find_spec(self, name: str, path: object, target: object = None) -> ModuleSpec | None:
        return ModuleSpec(name, self, is_package=not _MOVED[name]) if name in _MOVED else None

    def exec_module(self, module: ModuleType) -> None:
        for name, home in _MOVED[module.__name__].items():
            setattr(module, name, getattr(import_module(home), name))
