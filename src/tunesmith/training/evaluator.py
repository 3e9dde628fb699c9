"""What is measured in mid-run: the loss on each held-out set, benchmarks, and answers."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING

from torch import nn

from tunesmith.data.batching.ordering import Subset
from tunesmith.data.batching.packing import Packer
from tunesmith.evaluation import recall
from tunesmith.evaluation.harness import Scores, with_errors
from tunesmith.evaluation.loss import measure_loss
from tunesmith.hardware.devices import Compute
from tunesmith.models.forward.paths import Forward
from tunesmith.runs.answers import Answer
from tunesmith.setup.run_spec import RunSpec

if TYPE_CHECKING:
    from tunesmith.evaluation.harness.tasks import Tasks

log = logging.getLogger(__name__)

_SAMPLES = 4

Figures = dict[str, float]
"""As `metrics.jsonl` names them: `eval_loss`, `eval_loss/SET` and `tasks/TASK/METRIC`."""


@dataclass(frozen=True, slots=True)
class TrainingEngine:
    """An Engine. Without gradients, any of its work takes less memory than a step."""

    path: Forward
    packer: Packer
    room: int  # tokens whose keys and values fit where a step has its activations

    @property
    def compute(self) -> Compute:
        return self.path.compute

    @contextmanager
    def for_evaluation(self, longest: int, tokens: int) -> Iterator[tuple[Forward, Packer]]:
        yield self.path, self.packer

    @contextmanager
    def for_batches(
        self, prompt: int, new: int, count: int
    ) -> Iterator[tuple[Forward, Packer, int]]:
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


def questions_for(spec: RunSpec) -> list[Answer]:
    """What the model is asked before and after."""
    settings, chat, context = spec.settings, spec.chat, spec.base.context
    usual = 0 if spec.plan.levers.stream_layers or spec.plan.levers.shard else _SAMPLES
    examples = spec.held_out if len(spec.held_out) else Subset.whole(spec.data.train)
    return [
        *recall.from_examples(
            examples, usual if settings.samples is None else settings.samples, chat
        ),
        *recall.from_files("question", settings.questions, chat, settings, context),
        *recall.from_files("other", settings.other_questions, chat, settings, context),
    ]


def examine(
    spec: RunSpec, tasks: "Tasks | None", engine: TrainingEngine, between: Callable[[], None]
) -> Figures:
    losses = {
        name: measure_loss(engine.path, engine.packer, examples, spec.chat.tokenizer, between)
        for name, examples in spec.held_out.by_label().items()
    }
    figures = {}
    if tokens := sum(one.tokens for one in losses.values()):
        figures["eval_loss"] = sum(one.loss * one.tokens for one in losses.values()) / tokens
    figures |= {f"eval_loss/{name}": one.loss for name, one in losses.items() if name}
    if lines := sum(one.lines or 0 for one in losses.values()):
        right = sum((one.next_line or 0) * (one.lines or 0) for one in losses.values())
        figures |= {"eval_next_line": right / lines, "eval_lines": lines}
    if tasks:
        scores = tasks.run(engine, spec.chat, spec.base.context, between)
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
