"""`summary.json`: a finished run's figures, and its verdict."""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import Any, Literal, Self

Status = Literal["learned", "unproven", "worse", "diverged"]


@dataclass(frozen=True, slots=True)
class Verdict:
    """Whether a run worked, why, and the one command to run next."""

    status: Status
    reasons: list[str]
    next: str
    causes: list[str]  # a word for each thing that held the run back, such as `undertrained`


@dataclass(frozen=True, slots=True)
class Summary:
    """A finished run's figures, as in `summary.json`. That file marks the run's end."""

    steps: int
    tokens: int
    train_seconds: float
    peak_memory_bytes: int
    planned_memory_bytes: int
    state_bytes: int  # of weights and optimizer state, on the worker that holds the most
    eval_loss_before: float | None
    eval_loss_after: float | None
    skipped_steps: int
    path: str  # `tuned` for tunesmith's own forward pass, or `plain` for transformers'
    eval_losses: dict[str, float]  # of each named held-out set, after training
    tasks: dict[str, dict[str, float]]  # each benchmark's metrics, after training
    scores_before: dict[str, float]  # before training, under their names in `metrics.jsonl`
    recall_before: float | None
    recall_after: float | None
    leaks_before: float | None  # the share of other subjects' questions that get a taught answer
    leaks_after: float | None
    next_line_before: float | None
    next_line_after: float | None
    memory_plan: dict[str, int]
    objective: str = "sft"
    result_step: int | None = None  # the step whose weights are the result, measured as "after"
    best_step: int | None = None  # an earlier step that the held-out rows show to beat the last
    stopped_early: bool = False  # by `patience` or a callback
    stopped_by_callback: bool = False
    recall_open_book: float | None = None  # before training, with a passage in the prompt
    eval_loss_change: dict[str, float] | None = None  # `change`, `low`, `high`, `p` and `rows`
    chat_loss_before: float | None = None  # on ordinary chats
    chat_loss_after: float | None = None
    check_seconds: float = 0.0  # spent on evaluation and on the verdict's checks
    metrics_before: dict[str, float] = field(default_factory=dict)  # on held-out rows
    metrics: dict[str, float] = field(default_factory=dict)
    intervals: dict[str, list[float]] = field(default_factory=dict)  # of `metrics`, at 95%
    metric_change: dict[str, float] | None = None  # the paired test of the objective's own measure
    verdict: Verdict | None = None

    @classmethod
    def from_json(cls, values: Mapping[str, Any]) -> Self:
        """The summary that `asdict` gave these values, in this version or in an earlier one."""
        known = {one.name: values[one.name] for one in fields(cls) if one.name in values}
        verdict = known.pop("verdict", None)
        return cls(**known, verdict=verdict and Verdict(**verdict))
