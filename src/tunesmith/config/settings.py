"""`Settings`: all that defines a run, in groups. A config file holds them under flat keys."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from pydantic import Field, field_validator

from tunesmith.config.base import Group, Names, Options, PathText, as_words
from tunesmith.config.commands import PrepareOptions, WriteOptions
from tunesmith.config.data import DataGroup
from tunesmith.config.evaluation import EvaluationGroup, names_a_file
from tunesmith.config.machine import DeviceOptions, MemoryGroup, ParallelGroup, Precision
from tunesmith.config.model import LoraGroup, ModelGroup
from tunesmith.config.objective import Objective, ObjectiveGroup
from tunesmith.config.optimizer import OptimizerGroup, Schedule
from tunesmith.objectives import traits
from tunesmith.objectives.traits import Traits

FORMAT = 1


class RunGroup(Group):
    """A run's seed, its folder, and who hears of its progress."""

    title = "Seed, checkpoints and trackers"

    output: PathText = None
    """The run folder."""

    seed: int = Field(0, ge=0, lt=2**63)
    """The random seed for the held-out split, the order of the examples and new weights."""

    checkpoint_every: int | None = Field(None, ge=0)
    """Save a checkpoint every this many steps; 0 saves one only when the run is stopped. Default:
    every two minutes, or less often if saving is slow."""

    keep_checkpoints: int = Field(2, ge=1)
    """How many of the newest checkpoints to keep."""

    report_to: list[str] | None = None
    """The trackers that get the config, the metrics and the verdict: `wandb`, `mlflow` or
    `trackio`. TensorBoard's files are always written."""

    project: str | None = Field(None, min_length=1)
    """The trackers' project, or MLflow's experiment. Default: $WANDB_PROJECT or
    $MLFLOW_EXPERIMENT_NAME, or else `tunesmith`."""

    callbacks: Names = None
    """Functions, as `FILE.py:FUNCTION`, that get each step's record with its evaluation. One that
    returns True ends the run there, with a result."""

    @field_validator("report_to", mode="before")
    @classmethod
    def _split_trackers(cls, value: object) -> object:
        if not isinstance(words := as_words(value), list):
            return value
        names = dict.fromkeys(str(word).lower() for word in words)
        trackers = [name for name in names if name not in ("none", "no", "tensorboard")]
        if not set(trackers) <= {"wandb", "mlflow", "trackio"}:
            raise ValueError("the trackers are wandb, mlflow and trackio")
        return trackers or None

    @field_validator("callbacks")
    @classmethod
    def _are_functions(cls, value: list[str]) -> list[str]:
        if not all(map(names_a_file, value)):
            raise ValueError("each should be of the form FILE.py:FUNCTION")
        return value


class Settings(Options):
    """What the user asked of a run, by flags, keywords or a config file."""

    model: ModelGroup
    data: DataGroup
    lora: LoraGroup
    objective: ObjectiveGroup
    optimizer: OptimizerGroup
    evaluation: EvaluationGroup
    run: RunGroup
    parallel: ParallelGroup
    memory: MemoryGroup

    @property
    def traits(self) -> Traits:
        """The objective's rows, defaults and measure."""
        return traits.named(self.objective.name, self.objective.custom_objective)

    @property
    def reading(self) -> PrepareOptions:
        """The options that decide which tokens the data becomes."""
        return self.select(PrepareOptions)

    @property
    def placement(self) -> DeviceOptions:
        """The options that say where a model is loaded."""
        return self.select(DeviceOptions)

    def to_yaml(self) -> str:
        """These settings as the text of a config file."""
        import yaml  # late, like every import that `--help` can do without

        values = {"format": FORMAT, "model": None, "revision": None, "data": None}
        values |= self.flat(exclude=["output"])
        if self.model.method == "lora" and "method" not in self.given():
            del values["method"]  # left open, for the architecture may yet imply another
        return yaml.safe_dump(values, sort_keys=False, allow_unicode=True)


class _LessonGroup(Group, WriteOptions):
    pass


class TeachSettings(Settings):
    """What the user asked of `teach`. Its teacher belongs to the lessons, not to the objective."""

    lessons: _LessonGroup


# In a resolved run, these options have values. Where one has a default here, it is for runs that
# were stored before the option existed, which go on as they began.
class _ResolvedData(DataGroup):
    max_length: int


class _ResolvedObjective(ObjectiveGroup):
    name: Objective = Field("sft", alias="objective")
    preserve: float = 0.0


class _ResolvedOptimizer(OptimizerGroup):
    batch_size: int
    learning_rate: float
    schedule: Schedule
    weight_decay: float
    betas: list[float]


class _ResolvedEvaluation(EvaluationGroup):
    fraction: float = Field(alias="eval_fraction")
    every: int = Field(alias="eval_every")
    metric: str = "loss"
    stratify: bool = False
    keep: Literal["best", "last"] = "last"


class _ResolvedParallel(ParallelGroup):
    precision: Precision
    devices: int = 1


class RunSettings(Settings):
    """Settings with each `auto` resolved. They are frozen in the run, so that resume repeats."""

    data: _ResolvedData
    objective: _ResolvedObjective
    optimizer: _ResolvedOptimizer
    evaluation: _ResolvedEvaluation
    parallel: _ResolvedParallel


@dataclass(frozen=True, slots=True)
class Callables:
    """The Python objects among a call's options, which no config can hold."""

    metric: Callable[..., Any] | None = None
    rewards: Sequence[Callable[..., Any]] = ()
    callbacks: Sequence[Callable[..., Any]] = ()
    objective: Any = None
