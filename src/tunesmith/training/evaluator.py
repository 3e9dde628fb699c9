"""Evaluating the model in training: before, every so many steps, and after. It keeps the best."""

import logging
import math
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import asdict, dataclass, replace
from typing import Any

from tunesmith.backends.devices import Compute
from tunesmith.backends.world import SINGLE
from tunesmith.data.batching.packing import Packer
from tunesmith.evaluation import loss, metrics
from tunesmith.evaluation.harness import OptionalTasks, with_errors
from tunesmith.evaluation.measure import EvaluatedModel, measure
from tunesmith.evaluation.questions import without_reasoning
from tunesmith.evaluation.result import Answered, Evaluation, merged, span_difference
from tunesmith.inference.generator import Generator, Room
from tunesmith.memory.estimate import cache_room
from tunesmith.memory.job import PlannedJob
from tunesmith.models.forward.base import Forward
from tunesmith.models.layers import packed_for_decoding
from tunesmith.objectives.base import Objective
from tunesmith.runs import answers
from tunesmith.runs.metrics import Figures, named_losses, task_scores
from tunesmith.training.checkpointer import Checkpointer
from tunesmith.training.oom import LivePlan
from tunesmith.training.signals import StopSignal

log = logging.getLogger(__name__)

_FEWEST_SPANS = 10  # fewer held-out rows cannot show that a later step is worse


@dataclass(frozen=True, slots=True)
class TrainingEngine:
    """The model in training as an Engine. Without gradients, its work fits where a step does."""

    forward: Forward
    plan: LivePlan
    job: PlannedJob

    @property
    def compute(self) -> Compute:
        return self.forward.compute

    def expect_images(self, tokens: int) -> None:
        """The run's plan has room for all of its images."""

    @contextmanager
    def for_evaluation(self, longest: int, tokens: int) -> Iterator[tuple[Forward, Packer]]:
        yield self.forward, self.plan.packer

    @contextmanager
    def for_generation(self, prompt: int, new: int, count: int) -> Iterator[Generator]:
        job, levers, longest = self.job, self.plan.current.levers, prompt + new
        tokens, each = cache_room(job, levers), job.state_tokens
        # A reply that is begun should have room for a part of its length, and its whole state.
        rows = max(1, min(count, job.backend.most_rows, tokens // (new // 4 + 1 + 2 * each)))
        cached = max(longest, min(rows * longest, tokens - rows * each))
        spare = (tokens - cached - rows * each) * job.cached_token_bytes
        room = Room(cached, rows, longest, not (levers.stream_layers or levers.shard))
        with (
            packed_for_decoding(self.forward.model, self.compute.multiply, spare),
            closing(Generator.of(self.forward, self.plan.packer, room)) as generator,
        ):
            yield generator


class Evaluator:
    """Measures the model in training, and notes the results in its state. All workers call it."""

    def __init__(
        self,
        engine: TrainingEngine,
        objective: Objective,
        tasks: OptionalTasks,
        checkpointer: Checkpointer,
        stop: StopSignal,
    ) -> None:
        self._engine, self._objective, self._tasks = engine, objective, tasks
        self._checkpointer, self._is_main = checkpointer, stop.world.is_main
        self._spec, self._state = checkpointer.spec, checkpointer.state
        self._options = self._spec.settings.evaluation
        # With sharded weights every worker must take every pass, so none can take only a share.
        world = SINGLE if engine.forward.is_sharded else stop.world
        spec = self._spec
        self._model = EvaluatedModel(engine, spec.chat, spec.base.context, stop.check, world)
        self._latest_step, self._latest = 0, Evaluation()

    def measure_start(self) -> None:
        """Measure the model before its first step."""
        state = self._state
        with self._timed():
            result = self._measure(0)
            state.scores_before, state.spans_before = _figures(result), result.spans
            state.chat_loss_before = self._chat_loss()
            self._answer("before")

    def evaluate(self, step: int) -> Figures:
        """Measure the model, and save its weights if they are the best so far and may be kept."""
        with self._timed():
            result = self._measure(step)
        self._latest_step, self._latest = step, result
        best, is_sound = self._best(), result.spans and math.isfinite(result.loss or 0)
        if is_sound and (best is None or _rank(result) > _rank(best)):
            if self._options.keep == "best" and len(result.spans) >= _FEWEST_SPANS:
                self._checkpointer.save_best()
            self._state.best = {"step": step, "figures": _figures(result), "spans": result.spans}
        return _figures(result)

    def is_out_of_patience(self) -> bool:
        """Whether `patience` evaluations have passed since the best one."""
        patience, every, best = self._options.patience, self._options.every, self._state.best
        return bool(
            patience and every and best and self._state.step >= best["step"] + patience * every
        )

    def final(self) -> Evaluation:
        """The last step's result. It is measured now if a callback or a resume skipped it."""
        if self._latest_step != self._state.step:
            self.evaluate(self._state.step)
        return self._latest

    def conclude(self) -> dict[str, Any]:
        """Go back to the best step if it is clearly better. Returns the `Summary`'s results."""
        state, after, best = self._state, self.final(), self._best()
        step, best_step = state.step, None
        if state.best and best and is_proved_better(best, after):
            best_step = state.best["step"]
            if self._options.keep == "best" and self._checkpointer.go_back_to_best():
                log.info(f"Step {best_step:,} did better on the held-out rows, and is the result.")
                step, after = best_step, best
        with self._timed():
            asked, chat_loss = answers.by_kind(self._answer("after")), self._chat_loss()

        before = self._restored(state.scores_before, state.spans_before)
        loss_change = None if after.loss is None else span_difference(before, after)
        results = {
            "result_step": step,
            "best_step": best_step,
            "scores_before": state.scores_before,
            "eval_loss_before": before.loss,
            "eval_loss_after": after.loss,
            "eval_loss_change": loss_change and asdict(loss_change),
            "eval_losses": after.set_losses,
            "tasks": after.tasks,
            "recall_before": _recall(asked["question"], "before"),
            "recall_after": _recall(asked["question"], "after"),
            "recall_open_book": _recall(asked["open_book"], "before"),
            "leaks_before": _recall(asked["other"], "before"),
            "leaks_after": _recall(asked["other"], "after"),
            "next_line_before": before.next_line,
            "next_line_after": after.next_line,
            "chat_loss_before": state.chat_loss_before,
            "chat_loss_after": chat_loss,
            "check_seconds": state.check_seconds,
        }
        if self._spec.settings.traits.measure and (change := span_difference(before, after, True)):
            results |= {
                "metrics_before": before.metrics,
                "metrics": after.metrics,
                "intervals": {name: list(ends) for name, ends in after.intervals.items()},
                "metric_change": asdict(change),
            }
        return results

    def _measure(self, step: int) -> Evaluation:
        """The result on all held-out sets together, and on the benchmarks. It is logged too."""
        fitted, model, tasks = self._engine.plan.fitted, self._model, self._tasks
        sets, own_loss = self._spec.held_out.by_label(), self._objective.evaluate
        parts = fitted(lambda _: {n: measure(model, sets[n], own_loss=own_loss) for n in sets})
        result = replace(
            _weighted_mean(list(parts.values())),
            set_losses={name: one.loss or 0 for name, one in parts.items() if name and one.tokens},
            tasks=fitted(lambda _: tasks.run(model)) if tasks else {},
        )
        result = self._with_span_scores(result)
        _log(result, f"at step {step}" if step else "before training")
        return result

    def _best(self) -> Evaluation | None:
        best = self._state.best
        return self._restored(best["figures"], best["spans"]) if best else None

    def _restored(self, figures: Figures, spans: dict[str, Any]) -> Evaluation:
        """A result from the form that a checkpoint holds it in."""
        result = Evaluation(
            loss=figures.get("eval_loss"),
            next_line=figures.get("eval_next_line"),
            tasks=task_scores(figures),
            set_losses=named_losses(figures),
            spans=merged([spans]),
        )
        return self._with_span_scores(result)

    def _with_span_scores(self, result: Evaluation) -> Evaluation:
        """The result with the objective's measure, which the pass for the loss gives for free."""
        name, scores = self._objective.measure, [span.score for span in result.spans.values()]
        return result.with_scores({name: scores}) if name and scores else result

    def _chat_loss(self) -> float | None:
        """The loss on ordinary chats, if the model could chat before and checks are wanted."""
        spec, engine = self._spec, self._engine
        could_chat = spec.chat.tokenizer.chat_template and not spec.settings.model.from_scratch
        if not could_chat or self._options.samples == 0 or spec.job.machine.chips:
            return None
        length, system = spec.settings.data.max_length, spec.prompting.system
        if not (chats := loss.encode_chats(loss.ordinary_chats(), spec.chat, length, system)):
            return None
        return engine.plan.fitted(lambda packer: loss.chat_loss(engine.forward, packer, chats))

    def _answer(self, when: answers.When) -> list[answers.Answer]:
        """Have the model answer the run's questions, and note its replies in `answers.json`."""
        path = self._checkpointer.folder.answers
        # XLA cannot generate, though a run that began elsewhere may have questions.
        stored = [] if self._spec.job.machine.chips else answers.read(path)
        left_out = "trained" if when == "before" else "open_book"
        places = [place for place, one in enumerate(stored) if one.kind != left_out]
        replies = self._engine.plan.fitted(lambda _: self._model.ask([stored[n] for n in places]))
        for place, reply in zip(places, replies, strict=True):
            changes: dict[str, Any] = {when: reply.text, f"stopped_{when}": reply.stopped}
            stored[place] = replace(stored[place], **changes)
        if self._is_main:
            answers.write(self._checkpointer.folder.answers, stored)
        return without_reasoning(stored, self._spec.chat)

    @contextmanager
    def _timed(self) -> Iterator[None]:
        began = time.monotonic()
        yield
        self._state.check_seconds += time.monotonic() - began


def is_proved_better(best: Evaluation, last: Evaluation) -> bool:
    """Whether a paired test shows that an earlier step beats the last, as chance often makes it.

    A classifier's loss rises as it grows surer of its few mistakes, while its accuracy holds. So
    where answers can be exactly right, and some are, the loss is not asked.
    """
    if len(best.spans) < _FEWEST_SPANS or _rank(best) <= _rank(last):
        return False
    if best.metrics.get(best.metric) or best.loss is None:
        change = span_difference(last, best, by_score=True)
    else:
        change = span_difference(best, last)
    return bool(change and change.is_higher)


def _rank(result: Evaluation) -> tuple[float, float]:
    """Steps rank by their accuracy or reward, and then by their loss."""
    return result.metrics.get(result.metric, 0), -(result.loss or 0)


def _weighted_mean(parts: list[Evaluation]) -> Evaluation:
    """One result for several held-out sets."""
    result = Evaluation(spans=merged(part.spans for part in parts))
    if tokens := sum(part.tokens or 0 for part in parts):
        total = sum((part.loss or 0) * (part.tokens or 0) for part in parts)
        result = replace(result, loss=total / tokens)
    if lines := sum(part.lines or 0 for part in parts):
        right = sum((part.next_line or 0) * (part.lines or 0) for part in parts)
        result = replace(result, next_line=right / lines, lines=lines)
    return result


def _recall(asked: list[answers.Answer], when: answers.When) -> float | None:
    return Evaluation().with_answers([Answered.of(one, one.reply(when)) for one in asked]).recall


def _figures(result: Evaluation) -> Figures:
    """A result under the names that `metrics.jsonl` gives its figures."""
    figures = {"eval_loss": result.loss}
    figures |= {f"eval_{name}": value for name, value in result.metrics.items()}
    figures |= {f"eval_loss/{name}": value for name, value in result.set_losses.items()}
    figures |= {"eval_next_line": result.next_line, "eval_lines": result.lines}
    for task, scores in result.tasks.items():
        figures |= {f"tasks/{task}/{name}": value for name, value in scores.items()}
    return {name: value for name, value in figures.items() if value is not None}


def _log(result: Evaluation, when: str) -> None:
    scores = [f"{n.replace('_', ' ')} {metrics.shown(n, x)}" for n, x in result.metrics.items()]
    if result.loss is not None:
        more = [f"{name} {value:.4f}" for name, value in result.set_losses.items()] + scores
        aside = f" ({', '.join(more)})" if more else ""
        log.info(f"Held-out loss {when}: {result.loss:.4f}{aside}")
    elif result.metrics:
        log.info(f"Held-out {result.metric} {when}: {result.metrics[result.metric]:.4f}")
    for task, values in result.tasks.items():
        shown = ", ".join(f"{name} {value}" for name, value in with_errors(values).items())
        log.info(f"{task} {when}: {shown}")
