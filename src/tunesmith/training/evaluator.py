"""Evaluation in mid-run: the loss on each held-out set, benchmarks, and answers to questions."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Literal

from torch import nn

from tunesmith.data.batching.ordering import Subset
from tunesmith.data.batching.packing import Packer
from tunesmith.evaluation import recall
from tunesmith.evaluation.harness import with_errors
from tunesmith.evaluation.loss import measure_loss
from tunesmith.hardware.devices import Compute
from tunesmith.models.forward.base import Forward
from tunesmith.models.layers import packed_for_decoding
from tunesmith.runs import answers
from tunesmith.runs.answers import Answer
from tunesmith.runs.folder import RunFolder
from tunesmith.runs.metrics import Figures, named_losses, task_scores
from tunesmith.setup.run_spec import RunSpec
from tunesmith.training.oom import LivePlan
from tunesmith.training.signals import StopSignal

if TYPE_CHECKING:
    from tunesmith.evaluation.harness.tasks import Tasks

log = logging.getLogger(__name__)

_SAMPLES = 4


@dataclass(frozen=True, slots=True)
class TrainingEngine:
    """The model in training as an Engine. Without gradients, its work fits where a step does."""

    forward: Forward
    plan: LivePlan

    @property
    def compute(self) -> Compute:
        return self.forward.compute

    @contextmanager
    def for_evaluation(self, longest: int, tokens: int) -> Iterator[tuple[Forward, Packer]]:
        yield self.forward, self.plan.packer

    @contextmanager
    def for_batches(
        self, prompt: int, new: int, count: int
    ) -> Iterator[tuple[Forward, Packer, int]]:
        room, job = self.plan.kv_cache_tokens, self.plan.job
        spare = (room - count * (prompt + new + job.state_tokens)) * job.cached_token_bytes
        with packed_for_decoding(self.forward.model, self.compute.multiply, spare):
            yield self.forward, self.plan.packer, room

    @contextmanager
    def for_generation(self, prompt: int, new: int) -> Iterator[nn.Module]:
        model, own = self.forward.model, self.forward.model.generation_config
        self.forward.release()
        try:
            yield model
        finally:
            model.generation_config = own
            self.forward.engage()


@dataclass(frozen=True, slots=True)
class Evaluator:
    """Measures the model in training. All workers call it alike."""

    folder: RunFolder
    spec: RunSpec
    tasks: "Tasks | None"
    engine: TrainingEngine
    stop: StopSignal

    def evaluate(self, step: int) -> Figures:
        """Measure the held-out losses and benchmark scores, and log them."""
        while True:
            with self.engine.plan.attempt():
                figures = self._losses() | self._scores()
                _log(figures, step)
                return figures

    def answer(self, when: Literal["before", "after"]) -> list[Answer]:
        """Have the model answer the run's questions, and note its replies in `answers.json`."""
        spec = self.spec
        # XLA cannot generate, though a run that began elsewhere may have questions.
        asked = [] if spec.job.machine.chips else answers.read(self.folder.answers)
        while True:
            with self.engine.plan.attempt():
                replies = recall.ask(
                    self.engine, spec.chat, asked, spec.base.context, self.stop.check
                )
                break
        changes: list[dict[str, Any]] = [{when: reply} for reply in replies]
        asked = [replace(one, **change) for one, change in zip(asked, changes, strict=True)]
        if self.stop.world.is_main:
            answers.write(self.folder.answers, asked)
        return asked

    def results(self, before: Figures, after: Figures) -> dict[str, Any]:
        """The fields of a run's Summary that say what it learned. The model answers once more."""
        asked = self.answer("after")
        recalled, leaked = (recall.shares(asked, kind) for kind in ("question", "other"))
        return {
            "eval_loss_before": before.get("eval_loss"),
            "eval_loss_after": after.get("eval_loss"),
            "eval_losses": named_losses(after),
            "tasks": task_scores(after),
            "scores_before": before,
            "recall_before": recalled[0],
            "recall_after": recalled[1],
            "leaks_before": leaked[0],
            "leaks_after": leaked[1],
            "next_line_before": before.get("eval_next_line"),
            "next_line_after": after.get("eval_next_line"),
        }

    def _losses(self) -> Figures:
        forward, packer = self.engine.forward, self.engine.plan.packer
        losses = {
            name: measure_loss(forward, packer, examples, self.spec.chat.tokenizer, self.stop.check)
            for name, examples in self.spec.held_out.by_label().items()
        }
        figures = {}
        if tokens := sum(one.tokens for one in losses.values()):
            figures["eval_loss"] = sum(one.loss * one.tokens for one in losses.values()) / tokens
        figures |= {f"eval_loss/{name}": one.loss for name, one in losses.items() if name}
        if lines := sum(one.lines or 0 for one in losses.values()):
            right = sum((one.next_line or 0) * (one.lines or 0) for one in losses.values())
            figures |= {"eval_next_line": right / lines, "eval_lines": lines}
        return figures

    def _scores(self) -> Figures:
        if not self.tasks:
            return {}
        spec = self.spec
        scores = self.tasks.run(self.engine, spec.chat, spec.base.context, self.stop.check)
        return {f"tasks/{t}/{m}": v for t, metrics in scores.items() for m, v in metrics.items()}


def questions_for(spec: RunSpec) -> list[Answer]:
    """What the model is asked before and after training: samples, and the user's questions."""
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


def _log(figures: Figures, step: int) -> None:
    when = f"at step {step}" if step else "before training"
    if "eval_loss" in figures:
        named = ", ".join(f"{name} {loss:.4f}" for name, loss in named_losses(figures).items())
        log.info(f"Held-out loss {when}: {figures['eval_loss']:.4f}" + (named and f" ({named})"))
    for task, metrics in task_scores(figures).items():
        log.info(
            f"{task} {when}: " + ", ".join(f"{m} {v}" for m, v in with_errors(metrics).items())
        )
