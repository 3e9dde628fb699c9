"""Choosing a run's objective: a built-in one, or the user's own subclass of one."""

import copy
import inspect

from tunesmith.config import FROM_PYTHON, Settings
from tunesmith.errors import ConfigError, gist
from tunesmith.evaluation import user_code
from tunesmith.objectives import traits
from tunesmith.objectives.base import Objective
from tunesmith.objectives.distill import Distill
from tunesmith.objectives.grpo import GRPO
from tunesmith.objectives.kto import KTO
from tunesmith.objectives.preference import DPO, ORPO, SimPO
from tunesmith.objectives.scorers import RunContext
from tunesmith.objectives.sft import SFT

_BUILT_IN: dict[str, type[SFT | DPO | ORPO | SimPO | KTO | Distill | GRPO]] = {
    kind.traits.name: kind for kind in (SFT, DPO, ORPO, SimPO, KTO, Distill, GRPO)
}
_HOW = "Subclass `tunesmith.SFT` or another objective, and override `loss(self, outputs, pack)`."


def objective_for(run: RunContext, given: object = None) -> Objective:
    """The objective of a run. `given` is the user's own, if that came from Python."""
    objective = custom_objective(run.settings, given)
    if objective is None:
        options = run.settings.objective
        objective = SFT() if options.teacher_writes else _BUILT_IN[options.name]()
    # A copy, so that the user's object serves another run too, and does not keep this one's model.
    objective = copy.copy(objective)
    vars(objective)["run"] = run  # which works on a frozen dataclass too
    return objective


def with_custom_objective(settings: Settings, given: object = None) -> Settings:
    """The settings of a new run, with the user's objective and the built-in one that it extends.

    Only the built-in one's name decides how rows are read, and what the defaults are.
    """
    name = settings.objective.custom_objective
    if given is None:
        objective = custom_objective(settings)
    else:
        objective = _instance(given)
        name = None if type(objective) in _BUILT_IN.values() else _name_of(objective)
    if objective is None:
        return settings
    return settings.replace(objective=objective.traits.name, custom_objective=name)


def custom_objective(settings: Settings, given: object = None) -> Objective | None:
    """The user's objective that the settings name, if any. A file's code is run."""
    name = settings.objective.custom_objective
    if name is None:
        return None
    if settings.objective.teacher_writes:
        raise ConfigError(
            f"The teacher writes text, which is trained by SFT and not by {settings.traits.title}.",
            "Use a local teacher, on rows that have answers, without --teacher-writes.",
        )
    if not name.startswith(FROM_PYTHON):
        return _instance(user_code.from_file(name, "--objective", _HOW))

    call = name.removeprefix(FROM_PYTHON)
    if given is None:
        raise ConfigError(
            f"The objective {call} is an object that came from Python.",
            f"Give it again as `objective={call}`. One that is named as FILE.py:CLASS is found "
            "without that.",
        )
    objective = _instance(given)
    if (other := _name_of(objective)) != name:
        raise ConfigError(
            f"This run trains with {call}, not with {other.removeprefix(FROM_PYTHON)}.",
            f"Give `objective={call}`, or start a new run.",
        )
    if (settings.parallel.devices or 1) > 1 or settings.parallel.ray:
        raise ConfigError(
            "An objective that is an object cannot reach other workers.",
            "Put its class in a file, and name it as objective='FILE.py:CLASS'.",
        )
    return objective


def _instance(given: object) -> Objective:
    """An objective, or its class, as an objective."""
    if isinstance(given, Objective):
        return given
    name = getattr(given, "__name__", type(given).__name__)
    if not (isinstance(given, type) and issubclass(given, Objective)):
        names = ", ".join(objective.name for objective in traits.ALL)
        raise ConfigError(f"{name} is not an objective.", f"{_HOW} The built-in ones are {names}.")
    try:
        return given()
    except TypeError as error:
        raise ConfigError(
            f"The objective {name} cannot be made: {gist(error)}.",
            f"{_HOW} Give each argument of `__init__` a default.",
        ) from error


def _name_of(objective: Objective) -> str:
    """What stands for an object in a config, as `python:Focal(gamma=2)`.

    It shows the arguments of `__init__` that were kept under their own names, if they are plain.
    """
    names = inspect.signature(type(objective)).parameters
    plain = bool | int | float | str
    kept = {name: vars(objective).get(name) for name in names}
    arguments = [f"{name}={value!r}" for name, value in kept.items() if isinstance(value, plain)]
    return f"{FROM_PYTHON}{type(objective).__name__}({', '.join(arguments)})"
