"""Choosing a run's objective: a built-in one, or the user's own, whose loss is then checked."""

import copy
import inspect
import math
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import torch
from torch import Tensor

from tunesmith import storage
from tunesmith.config import FROM_PYTHON, Settings
from tunesmith.errors import ConfigError, gist
from tunesmith.evaluation import user_code
from tunesmith.models.forward.base import PlainOutputs
from tunesmith.objectives import traits
from tunesmith.objectives.base import Loss, LossFunction, Objective
from tunesmith.objectives.distill import Distill
from tunesmith.objectives.grpo import GRPO
from tunesmith.objectives.preference import DPO, KTO, ORPO, SimPO
from tunesmith.objectives.scorers import RunContext
from tunesmith.objectives.sft import SFT
from tunesmith.ops.outputs import Outputs
from tunesmith.ops.pack import Pack
from tunesmith.setup.run_spec import RunSpec

_BUILT_IN: dict[str, type[SFT | DPO | ORPO | SimPO | KTO | Distill | GRPO]] = {
    kind.traits.name: kind for kind in (SFT, DPO, ORPO, SimPO, KTO, Distill, GRPO)
}
_HOW = "Subclass `tunesmith.SFT` or another objective, and override `loss(self, outputs, pack)`."
_SUMS = (
    "Return a sum over the pack, as `tunesmith.Loss(losses.sum())`. tunesmith divides it by the "
    "whole step's count, which `normalizer(batch)` gives."
)
_MOCK_VOCABULARY = 64


def objective_for(run: RunContext) -> Objective:
    """The objective of a run."""
    objective = custom_objective(run.settings, run.spec.callables.objective)
    if objective is None:
        options = run.settings.objective
        objective = SFT() if options.teacher_writes else _BUILT_IN[options.name]()
    # A copy, so that the user's object serves another run too, and does not keep this one's model.
    objective = copy.copy(objective)
    vars(objective)["run"] = run  # which works on a frozen dataclass too
    return objective


def options_for(given: object) -> dict[str, str]:
    """The options that stand in a config for an objective that came from Python.

    `objective` names the built-in one that it extends, which decides its rows and its defaults.
    """
    objective = _instance(given)
    if type(objective) in _BUILT_IN.values():
        return {"objective": objective.traits.name}
    _check_overrides(objective)
    return {"objective": objective.traits.name, "custom_objective": _name_of(objective)}


def with_base_objective(settings: Settings) -> Settings:
    """The settings with the built-in objective that a file's class extends. The file is run."""
    if settings.objective.name == "auto" and (objective := custom_objective(settings)):
        return settings.replace(objective=objective.traits.name)
    return settings


def custom_objective(settings: Settings, given: object = None) -> Objective | None:
    """The user's objective that the settings name, if any. Raises unless `given` is that one."""
    options, name = settings.objective, settings.objective.custom_objective
    if given is not None and options_for(given).get("custom_objective") != name:
        trained = (name or settings.traits.title).removeprefix(FROM_PYTHON)
        other = _name_of(_instance(given)).removeprefix(FROM_PYTHON)
        raise ConfigError(
            f"This run trains with {trained}, not with {other}.",
            "Resume with the objective that the run began with, or start a new run.",
        )
    if name is None:
        return None
    if not name.startswith(FROM_PYTHON):
        given = _instance(user_code.from_file(name, "--objective", _HOW))
        _check_overrides(given)
    elif given is None:
        call = name.removeprefix(FROM_PYTHON)
        raise ConfigError(
            f"The objective {call} is an object that came from Python.",
            f"Give it again, as `objective={call}`.",
        )
    objective, title = _instance(given), settings.traits.title
    if options.name not in ("auto", objective.traits.name):
        raise ConfigError(
            f"{title} extends {objective.traits.title}, but the objective is {options.name}.",
            "Name only the class, as --objective FILE.py:CLASS.",
        )
    if options.teacher_writes:
        raise ConfigError(
            f"The teacher writes text, which is trained by SFT and not by {title}.",
            "Use a local teacher, on rows that have answers, without --teacher-writes.",
        )
    return objective


def with_source_hash(spec: RunSpec, config: Path) -> RunSpec:
    """The spec with a hash of the user's objective. A run that has begun must have that hash."""
    options = spec.settings.objective
    name, found = options.custom_objective or "", None
    if objective := custom_objective(spec.settings, spec.callables.objective):
        found = _source_hash(objective, name)
    if spec.has_begun and found and options.custom_objective_hash not in (None, found):
        raise ConfigError(
            f"The code of {name.removeprefix(FROM_PYTHON)} has changed since this run began.",
            "Put it back as it was, or start a new run. To go on with it as it is now, delete "
            f"`custom_objective_hash` from {config}.",
        )
    return replace(spec, settings=spec.settings.replace(custom_objective_hash=found))


@dataclass(slots=True)
class LossChecker:
    """Calls the user's loss, and raises unless it is a sum with a gradient.

    A mean would train with no error, to a result that depends on the hardware.
    """

    title: str  # of the objective
    reserved: frozenset[str]  # the step's own figures, which no metric may replace
    _has_checked_sums: bool = False

    def __call__(self, function: LossFunction, outputs: Outputs, pack: Pack) -> Loss:
        loss = self._checked(function(outputs, pack))
        if not len(pack.labels):  # a filler, for which even a sound loss may divide 0 by 0
            return Loss(loss.total.nan_to_num())
        if not loss.total.requires_grad:
            raise ConfigError(
                f"The loss of {self.title} has no gradient.",
                "Compute it from `outputs.logprobs()` or `outputs.cross_entropy()`, with no "
                "`detach()`, `item()` or `torch.no_grad()` on the way.",
            )
        if not self._has_checked_sums:
            self._check_sums(function, pack)
            self._has_checked_sums = True
        return loss

    def _checked(self, result: object) -> Loss:
        """The result as a Loss of scalar tensors. A bare tensor is a loss with no metrics."""
        loss = Loss(result) if isinstance(result, Tensor) else result
        if not (isinstance(loss, Loss) and isinstance(loss.total, Tensor)):
            kind = type(getattr(loss, "total", loss)).__name__
            raise ConfigError(f"The loss of {self.title} is a {kind}, not a tensor.", _SUMS)
        device, metrics = loss.total.device, {}
        for name, value in loss.metrics.items():
            is_taken = name in self.reserved or name.startswith("eval_")
            metrics[f"logged/{name}" if is_taken else name] = torch.as_tensor(value, device=device)
        for what, value in _named_values(Loss(loss.total, metrics)).items():
            if value.ndim:
                shape = list(value.shape)
                raise ConfigError(f"{what} of {self.title} has the shape {shape}.", _SUMS)
        return Loss(loss.total, metrics)

    def _check_sums(self, function: LossFunction, pack: Pack) -> None:
        """Raise unless the loss and its metrics double when the pack's sequences are doubled."""
        try:
            once, again, twice = (self._on_mock_outputs(function, pack, n) for n in (1, 1, 2))
        except Exception:  # the loss has just run on real outputs, and need not take mock ones
            return
        for what, value in once.items():
            is_repeatable = again.get(what) == value  # a random loss proves nothing
            doubled = twice.get(what, 2 * value)
            if is_repeatable and not math.isclose(doubled, 2 * value, rel_tol=0.01, abs_tol=1e-3):
                raise ConfigError(
                    f"{what} of {self.title} is not a sum: it went from {value:.4g} to "
                    f"{doubled:.4g} when every sequence was given twice. With a mean, the result "
                    "would depend on how a step is divided into packs.",
                    _SUMS,
                )

    def _on_mock_outputs(self, function: LossFunction, pack: Pack, copies: int) -> dict[str, float]:
        """The loss and its metrics on copies of a pack, with logits that follow from the labels."""
        mock = Pack.of(pack.sequences * copies).to(pack.labels.device)
        labels = mock.labels % _MOCK_VOCABULARY
        tokens = torch.arange(_MOCK_VOCABULARY, device=labels.device)
        logits = torch.outer(labels + 1.0, tokens + 1.0).sin()
        loss = self._checked(function(PlainOutputs(logits, labels, 0.0), mock))
        return {what: value.item() for what, value in _named_values(loss).items()}


def _named_values(loss: Loss) -> dict[str, Tensor]:
    metrics = {f"The metric {name!r}": value for name, value in loss.metrics.items()}
    return {"The loss": loss.total, **metrics}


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


def _own_members(objective: Objective) -> dict[str, object]:
    """What the user's classes define, by name, apart from what they inherit from tunesmith."""
    classes = reversed(type(objective).__mro__[:-1])
    own = [kind for kind in classes if not kind.__module__.startswith(("tunesmith.", "abc"))]
    return {name: member for kind in own for name, member in vars(kind).items()}


def _check_overrides(objective: Objective) -> None:
    """Raise if a class would silently train the built-in loss, or ignore an option of the run."""
    base, title = _BUILT_IN[objective.traits.name], type(objective).__name__
    for name in {"beta", "temperature"}.intersection(base.traits.options):
        if not isinstance(inspect.getattr_static(objective, name), cached_property):
            raise ConfigError(
                f"{title} sets `{name}`, which is an option of the run.",
                f"Give it as --{name}, and read it as `self.{name}`. Or call yours something else.",
            )
    names = [name for name in _own_members(objective) if not name.startswith("__")]
    if not any(callable(getattr(base, name, None)) for name in names):
        method = "pair_loss" if hasattr(base, "pair_loss") else "loss"
        raise ConfigError(
            f"{title} overrides no method of {base.__name__}, so it would train as that does.",
            f"Call the method that computes your loss `{method}`.",
        )


def _source_hash(objective: Objective, name: str) -> str | None:
    """A hash of an objective's file. For an object it is of the methods, if they have a source.

    An object's file is often the training script, which is edited in order to resume.
    """
    if not name.startswith(FROM_PYTHON):
        return storage.digest(Path(name.rpartition(":")[0]).read_bytes().splitlines())
    sources = []
    for method in filter(inspect.isfunction, _own_members(objective).values()):
        with suppress(OSError):  # as for a method that `dataclass` has made
            sources.append(inspect.getsource(method).split())
    return storage.digest(sources) if sources else None


def _name_of(objective: Objective) -> str:
    """What stands for an object in a config, as `python:Focal(gamma=2)`.

    It shows the arguments of `__init__` that were kept under their own names, if they are plain.
    """
    names = inspect.signature(type(objective)).parameters
    plain = bool | int | float | str
    kept = {name: vars(objective).get(name) for name in names}
    arguments = [f"{name}={value!r}" for name, value in kept.items() if isinstance(value, plain)]
    return f"{FROM_PYTHON}{type(objective).__name__}({', '.join(arguments)})"
