"""The `evaluation` group: held-out data, metrics, benchmarks, and which weights are kept."""

from collections.abc import Mapping
from typing import Literal, NamedTuple

from pydantic import Field, field_validator

from tunesmith.config.base import Group, Names, Options, PathText, as_list


class MetricInfo(NamedTuple):
    """A built-in metric. The function of its name in `evaluation/metrics.py` scores a reply."""

    title: str
    beside: tuple[str, ...] = ()  # the metrics that are reported with it
    is_learnable: bool = False  # a model can learn its own rows exactly, and then scores 1 on them


BUILT_IN_METRICS = {
    "exact_match": MetricInfo("Accuracy", is_learnable=True),
    "macro_f1": MetricInfo("Macro F1", beside=("exact_match",), is_learnable=True),
    "json_valid": MetricInfo("Valid JSON", beside=("field_f1", "exact_match"), is_learnable=True),
    "field_f1": MetricInfo("Field F1", beside=("json_valid", "exact_match"), is_learnable=True),
    "tool_name": MetricInfo("Right tool", beside=("tool_call",), is_learnable=True),
    "tool_call": MetricInfo("Right tool and arguments", beside=("tool_name",), is_learnable=True),
    "final_number": MetricInfo("Final number"),
    "fact_recall": MetricInfo("Key terms recalled", is_learnable=True),
    "edit_similarity": MetricInfo("Edit similarity"),
}
METRICS = (*BUILT_IN_METRICS, "loss")
LEARNABLE_METRICS = tuple(name for name, info in BUILT_IN_METRICS.items() if info.is_learnable)


def names_a_file(function: str) -> bool:
    """Whether a metric, a reward or a callback is given as `FILE.py:FUNCTION`."""
    return function.rpartition(":")[0].endswith(".py")


def metric_name(value: str) -> str:
    """A built-in metric under its own name, or the user's function as it was given."""
    if names_a_file(value):
        return value
    name = {"accuracy": "exact_match", "eval_loss": "loss"}.get(value.lower(), value.lower())
    if name not in METRICS:
        raise ValueError("it is no built-in metric, and not of the form FILE.py:FUNCTION")
    return name


class MetricOptions(Options):
    """The options for scoring replies by the task's own metric."""

    title = "Evaluation"

    metric: str | None = Field(
        None,
        description=f"What to judge by: `{'`, `'.join(METRICS)}`, or `FILE.py:FUNCTION`. Default: "
        "by the data.",
    )

    samples: int | None = Field(None, ge=0)
    """The number of rows that the model answers; 0 measures only the loss. Default in training: the
    held-out rows, or as many as are cheap, and 4 of free text. Elsewhere: every row."""

    _is_a_metric = field_validator("metric")(metric_name)


class RecallOptions(Options):
    """The options for measuring recall of facts."""

    title = "Evaluation"

    questions: Names = None
    """Files whose rows have a `question` and a short `answer`, to measure recall of facts on."""


class TaskOptions(Options):
    """The options for benchmarks with lm-eval."""

    title = "Benchmarks (lm-eval)"

    tasks: list[str] | None = None
    """The lm-eval tasks or groups to score, as `winogrande`. `NAME=FILE` takes a task's rows from a
    file, and `none` overrides a config file's tasks."""

    few_shot: int | None = Field(None, ge=0)
    """The number of few-shot examples before each item of a task. Default: the task's own."""

    task_limit: int | None = Field(None, ge=1)
    """Score only this many items of each task."""

    task_folder: PathText = None
    """A folder with the YAML files of your own lm-eval tasks."""

    run_code: bool = False
    """Allow tasks that run code written by the model on this machine, with no sandbox."""

    @field_validator("tasks", mode="before")
    @classmethod
    def _split_tasks(cls, value: object) -> object:
        names = as_list(value)
        if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
            return value
        parts = [part for name in names for part in ([name] if "=" in name else name.split(","))]
        return [part.strip() for part in parts if part.strip() not in ("", "none")]


class EvaluationGroup(Group, TaskOptions, RecallOptions, MetricOptions):
    """How a run is measured while it trains."""

    title = "Evaluation"

    data: list[str] | None = Field(None, alias="eval_data")
    """Validation data, to measure held-out loss on. `NAME=DATA` also reports that set's own
    loss."""

    split: str | None = Field(None, alias="eval_split")
    """The dataset split to measure held-out loss on: of `eval_data` if that is given, or else of
    DATA."""

    fraction: float | None = Field(None, ge=0, lt=1, alias="eval_fraction")
    """The fraction of the data to hold out for validation when there is no `eval_data`; 0 holds
    nothing out. Default: 5 to 10%, up to 200 examples, and for labels up to five of each class. Of
    chats it is at least 8, or else none."""

    stratify: bool | None = None
    """Hold out rows of every class, where each distinct answer is a class. Default: on if the
    answers are labels."""

    every: int | None = Field(None, ge=0, alias="eval_every")
    """Evaluate every this many steps; 0 evaluates only before and after training. Default: up to 10
    times in a run."""

    batches: int | None = Field(None, ge=1, alias="eval_batches")
    """Evaluate on at most this many batches of each held-out set."""

    other_questions: Names = None
    """Files of questions and answers about other subjects. An answer that turns up in a reply is
    counted as a leak."""

    passages: Names = None
    """Files with rows of `text`. Before training, each of `questions` is also asked with the
    passage that suits it best, which shows what retrieval would score."""

    keep: Literal["best", "last"] | None = None
    """Which weights become the result. `best` takes an earlier step's if the held-out rows show
    that the last is worse. Default: best, or from scratch last."""

    patience: int | None = Field(None, ge=1)
    """Early stopping: end the run after this many evaluations with no gain."""

    @field_validator("data", mode="before")
    @classmethod
    def _list_files(cls, value: object) -> object:
        if not isinstance(value, Mapping):
            return as_list(value)
        named = []
        for name, data in value.items():
            if not isinstance(files := as_list(data), list):
                return value
            named += [f"{name}={file}" for file in files]
        return named
