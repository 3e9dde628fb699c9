"""What is measured in mid-run: the loss on each held-out set, and the benchmarks."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING

from torch import nn

from tunesmith.data.packing import Packer
from tunesmith.evaluation.harness import Scores, with_errors
from tunesmith.evaluation.loss import measure_loss
from tunesmith.hardware.devices import Compute
from tunesmith.models.paths import Path
from tunesmith.planning.drafting import Draft

if TYPE_CHECKING:
    from tunesmith.evaluation.harness.tasks import Tasks

log = logging.getLogger(__name__)

Figures = dict[str, float]
"""As `metrics.jsonl` names them: `eval_loss`, `eval_loss/SET` and `tasks/TASK/METRIC`."""


@dataclass(frozen=True, slots=True)
class _InTraining:
    """An Engine. Without gradients, any of its work takes less memory than a step."""

    path: Path
    packer: Packer
    room: int

    @property
    def compute(self) -> Compute:
        return self.path.compute

    @contextmanager
    def for_evaluation(self, longest: int, tokens: int) -> Iterator[tuple[Path, Packer]]:
        yield self.path, self.packer

    @contextmanager
    def for_batches(self, prompt: int, new: int, count: int) -> Iterator[tuple[Path, Packer, int]]:
        yield self.path, self.packer, self.room

    @contextmanager
    def for_generation(self, prompt: int, new: int) -> Iterator[nn.Module]:
        model, own = self.path.model, self.path.model.generation_config
        self.path.release()
        try:
            yield model
        finally:
            model.generation_config = own
            self.path.engage()


def examine(
    draft: Draft, tasks: "Tasks | None", path: Path, packer: Packer, between: Callable[[], None]
) -> Figures:
    sets = draft.held_out.by_label().items()
    losses = {name: measure_loss(path, packer, examples, between) for name, examples in sets}
    figures = {}
    if tokens := sum(one.tokens for one in losses.values()):
        figures["eval_loss"] = sum(one.loss * one.tokens for one in losses.values()) / tokens
    figures |= {f"eval_loss/{name}": one.loss for name, one in losses.items() if name}
    if tasks:
        scores = tasks.run(_InTraining(path, packer, packer.budget), draft.chat, draft.base.context, between)
        figures |= {
            f"tasks/{t}/{m}": v for t, metrics in scores.items() for m, v in metrics.items()
        }
    return figures


def named_losses(figures: Figures) -> dict[str, float]:
    return {key.partition("/")[2]: v for key, v in figures.items() if key.startswith("eval_loss/")}


def task_scores(figures: Figures) -> Scores:
    scores: Scores = {}
    for key, value in figures.items():
        if key.startswith("tasks/"):
            _, task, metric = key.split("/", 2)
            scores.setdefault(task, {})[metric] = value
    return scores


def tell(figures: Figures, step: int) -> None:
    when = f"at step {step}" if step else "before training"
    if "eval_loss" in figures:
        named = ", ".join(f"{name} {loss:.4f}" for name, loss in named_losses(figures).items())
        log.info(f"Held-out loss {when}: {figures['eval_loss']:.4f}" + (named and f" ({named})"))
    for task, metrics in task_scores(figures).items():
        log.info(
            f"{task} {when}: " + ", ".join(f"{m} {v}" for m, v in with_errors(metrics).items())
        )
