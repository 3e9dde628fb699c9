"""Evaluation in mid-run: the loss on each held-out set, benchmarks, and answers to questions."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from typing import TYPE_CHECKING, Any, Literal

from torch import nn

from tunesmith.backends.devices import Compute
from tunesmith.backends.world import SINGLE
from tunesmith.data.batching.packing import Packer
from tunesmith.evaluation import forgetting, loss, recall
from tunesmith.evaluation.harness import with_errors
from tunesmith.evaluation.loss import Spans
from tunesmith.evaluation.metrics import Scores
from tunesmith.inference.generate import Reply
from tunesmith.models.forward.base import Forward
from tunesmith.models.layers import packed_for_decoding
from tunesmith.objectives.base import Objective
from tunesmith.runs import answers
from tunesmith.runs.answers import Answer
from tunesmith.runs.folder import RunFolder
from tunesmith.runs.metrics import Figures, named_losses, task_scores
from tunesmith.setup.run_spec import RunSpec
from tunesmith.training.best import Measured
from tunesmith.training.oom import LivePlan
from tunesmith.training.signals import StopSignal

if TYPE_CHECKING:
    from tunesmith.evaluation.harness.tasks import Tasks

log = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class TrainingEngine:
    """The model in training as an Engine. Without gradients, its work fits where a step does."""

    forward: Forward
    plan: LivePlan

    @property
    def compute(self) -> Compute:
        return self.forward.compute

    def expect_images(self, tokens: int) -> None:
        """The run's plan has room for all of its images."""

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
    objective: Objective

    def evaluate(self, step: int) -> Measured:
        """Measure the held-out losses and benchmark scores, and log them."""
        figures, spans = self.engine.plan.fitted(self._losses)
        figures |= self.engine.plan.fitted(lambda _: self._scores())
        _log(figures, step)
        return Measured(step, figures, spans)

    def chat_loss(self) -> float | None:
        """The loss on ordinary chats, if the model could chat before and checks are wanted."""
        spec, engine = self.spec, self.engine
        could_chat = spec.chat.tokenizer.chat_template and not spec.settings.model.from_scratch
        if not could_chat or spec.settings.evaluation.samples == 0 or spec.job.machine.chips:
            return None
        length, system = spec.settings.data.max_length, spec.prompting.system
        return engine.plan.fitted(
            lambda packer: forgetting.chat_loss(engine.forward, packer, spec.chat, length, system)
        )

    def answer(self, when: Literal["before", "after"]) -> list[Answer]:
        """Have the model answer the run's questions, and note its replies in `answers.json`."""
        # XLA cannot generate, though a run that began elsewhere may have questions.
        asked = [] if self.spec.job.machine.chips else answers.read(self.folder.answers)
        left_out = "trained" if when == "before" else "open_book"
        places = [n for n, one in enumerate(asked) if one.kind != left_out]
        for place, reply in zip(places, self._replies([asked[n] for n in places]), strict=True):
            changes: dict[str, Any] = {when: reply.text, f"stopped_{when}": reply.stopped}
            asked[place] = replace(asked[place], **changes)
        if self.stop.world.is_main:
            answers.write(self.folder.answers, asked)
        return asked

    def results(self, before: Measured, after: Measured) -> dict[str, Any]:
        """The fields of a run's Summary that say what it learned. The model answers once more."""
        asked = self.answer("after")
        change = loss.compare(before.spans, after.spans) if "eval_loss" in after.figures else None
        recalled, leaked = (recall.shares(asked, kind) for kind in ("question", "other"))
        first, last = before.figures, after.figures
        return self._own_results(before.spans, after.spans) | {
            "result_step": after.step,
            "eval_loss_before": first.get("eval_loss"),
            "eval_loss_after": last.get("eval_loss"),
            "eval_loss_change": change and asdict(change),
            "eval_losses": named_losses(last),
            "tasks": task_scores(last),
            "scores_before": first,
            "recall_before": recalled[0],
            "recall_after": recalled[1],
            "recall_open_book": recall.shares(asked, "open_book")[0],
            "leaks_before": leaked[0],
            "leaks_after": leaked[1],
            "next_line_before": first.get("eval_next_line"),
            "next_line_after": last.get("eval_next_line"),
            "chat_loss_after": self.chat_loss(),
        }

    def _own_results(self, before: Spans, after: Spans) -> dict[str, Any]:
        """The Summary's fields for the objective's own measure."""
        change = loss.compare(before, after, by_score=True)
        if not ((name := self.objective.traits.measure) and change):
            return {}
        first, last = (Scores.of({name: [s.score for s in x.values()]}) for x in (before, after))
        return {
            "metrics_before": first.metrics,
            "metrics": last.metrics,
            "intervals": {name: list(last.intervals[name])},
            "metric_change": asdict(change),
        }

    def _replies(self, asked: list[Answer]) -> list[Reply]:
        """Each worker answers its share, unless sharding makes them all take every pass."""
        spec, world = self.spec, SINGLE if self.engine.forward.is_sharded else self.stop.world
        share = asked[world.rank :: world.size]
        own = self.engine.plan.fitted(
            lambda _: recall.ask(self.engine, spec.chat, share, spec.base.context, self.stop.check)
        )
        shares = world.gather([[reply.text, reply.stopped] for reply in own])
        return [Reply(*shares[n % world.size][n // world.size]) for n in range(len(asked))]

    def _losses(self, packer: Packer) -> tuple[Figures, Spans]:
        sets = self.spec.held_out.by_label()
        forward = self.engine.forward
        losses = {name: self.objective.evaluate(one, forward, packer) for name, one in sets.items()}
        figures, spans = {}, loss.merged([one.spans for one in losses.values()])
        if tokens := sum(one.tokens for one in losses.values()):
            figures["eval_loss"] = sum(one.loss * one.tokens for one in losses.values()) / tokens
        if spans and (measure := self.objective.measure):
            figures[f"eval_{measure}"] = sum(one.score for one in spans.values()) / len(spans)
        figures |= {f"eval_loss/{n}": one.loss for n, one in losses.items() if n and one.tokens}
        if lines := sum(one.lines or 0 for one in losses.values()):
            right = sum((one.next_line or 0) * (one.lines or 0) for one in losses.values())
            figures |= {"eval_next_line": right / lines, "eval_lines": lines}
        return figures, spans

    def _scores(self) -> Figures:
        if not self.tasks:
            return {}
        spec = self.spec
        scores = self.tasks.run(self.engine, spec.chat, spec.base.context, self.stop.check)
        return {f"tasks/{t}/{m}": v for t, metrics in scores.items() for m, v in metrics.items()}


def _log(figures: Figures, step: int) -> None:
    when = f"at step {step}" if step else "before training"
    if "eval_loss" in figures:
        more = [f"{name} {value:.4f}" for name, value in named_losses(figures).items()]
        shares = (
            name for name in ("exact_match", "preference_accuracy") if f"eval_{name}" in figures
        )
        more += [f"{name.replace('_', ' ')} {figures[f'eval_{name}']:.1%}" for name in shares]
        aside = f" ({', '.join(more)})" if more else ""
        log.info(f"Held-out loss {when}: {figures['eval_loss']:.4f}{aside}")
    if "eval_reward" in figures:
        log.info(f"Held-out reward {when}: {figures['eval_reward']:.4f}")
    for task, metrics in task_scores(figures).items():
        log.info(
            f"{task} {when}: " + ", ".join(f"{m} {v}" for m, v in with_errors(metrics).items())
        )
