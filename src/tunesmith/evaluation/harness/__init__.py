"""Benchmarks through EleutherAI's lm-eval, an extra that is imported only when needed."""

from typing import TYPE_CHECKING, TypeAlias

from tunesmith import extras
from tunesmith.config import TaskOptions

if TYPE_CHECKING:
    from tunesmith.evaluation.harness.tasks import Tasks

OptionalTasks: TypeAlias = "Tasks | None"


def load_tasks(options: TaskOptions) -> OptionalTasks:
    """Load the tasks that `options` name, with their data, or return None if there are none.

    Call this before loading the model, so that a bad task fails early.
    """
    if not options.tasks:
        return None
    extras.require("lm_eval.evaluator", "lm-eval", "--tasks")
    from tunesmith.evaluation.harness.tasks import Tasks

    return Tasks(options)


def with_errors(metrics: dict[str, float]) -> dict[str, str]:
    """Each metric formatted as text, with its standard error if it has one."""
    shown = {}
    for key, value in metrics.items():
        name, comma, filter_ = key.partition(",")
        if not name.endswith("_stderr"):
            error = metrics.get(f"{name}_stderr{comma}{filter_}")
            shown[key] = f"{value:.4f}" + ("" if error is None else f" ± {error:.4f}")
    return shown
