"""What goes on around the loop: evaluation, metrics, checkpoints and the result."""

import logging
import math
import time
from collections.abc import Callable, Iterator
from dataclasses import asdict, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tunesmith import progress, storage
from tunesmith.errors import Interrupted
from tunesmith.evaluation import recall
from tunesmith.exporting.metadata import Metadata
from tunesmith.hardware import memory
from tunesmith.planning import estimate
from tunesmith.planning.drafting import Draft
from tunesmith.runs import answers, checkpoints
from tunesmith.runs.folder import RESULTS, RunFolder, Summary
from tunesmith.runs.metrics import Metrics, recording
from tunesmith.training import examining, signals
from tunesmith.training.examining import Figures
from tunesmith.training.learner import FIRST_FP16_SCALE, Learner, State, StepRecord
from tunesmith.training.loop import train_steps
from tunesmith.training.optimizer import Optimizer
from tunesmith.training.recovery import Recovery
from tunesmith.training.schedule import Schedule
from tunesmith.training.trainee import new_trainee

if TYPE_CHECKING:
    from tunesmith.evaluation.harness.tasks import Tasks

log = logging.getLogger(__name__)

_OPTIMIZER = "optimizer.safetensors"
_DRIFT = 1.15  # past the planned peak; emptying the allocator after each step costs a third
_SAVE_SECONDS = 120
_SAVE_SHARE = 0.05  # of the run's time, at most, when `checkpoint_every` is left open


class Session:
    """One process's part of a run, from the start or from a checkpoint to the end."""

    def __init__(self, folder: RunFolder, draft: Draft, tasks: "Tasks | None") -> None:
        """Loads the weights."""
        self.folder, self.draft, self.tasks = folder, draft, tasks
        self.batches, self.settings = draft.batches, draft.settings
        is_new = self.settings.from_scratch
        if not is_new:
            self.settings = self.settings.model_copy(update={"revision": draft.base.revision()})
        chats = draft.data.train.has_chats or not (draft.chat.is_plain or is_new)
        if chats and draft.chat.is_plain:
            log.info("The model has no chat template. It gets a plain one, saved with the result.")
        self.trainee = new_trainee(
            self.settings, Metadata(draft.base, draft.chat, chats), draft.compute
        )
        self._saved_step, self._save_at = 0, 0.0
        self._figures: Figures | None = None  # of the weights as they are now
        self._recovery = Recovery(draft.job, draft.plan, draft.compute.device)
        self._recovery.attempt(self._place_weights)
        self.learner = self._new_learner()
        self._recovery.attempt(self._follow_plan)

    def _place_weights(self) -> None:
        levers = self._recovery.plan.levers
        memory.keep_freed_pages(False)
        self.trainee.placement.apply(levers, self.draft.job.full_pack(levers))

    def _follow_plan(self) -> None:
        plan = self._recovery.plan
        self._place_weights()
        self.learner.optimizer.place(plan.levers.offload_optimizer)
        self.learner.optimizer.clear_gradients()
        self.batches = self.batches.limited_to(plan.levers.pack_tokens)
        self.settings = self.settings.model_copy(update=asdict(plan.levers))
        memory.keep_freed_pages(plan.keep_pages)

    def _change_plan(self) -> None:
        self._follow_plan()
        self.folder.write_settings(self.settings)

    def _new_learner(self) -> Learner:
        settings, compute = self.settings, self.draft.compute
        return Learner(
            self.draft.path(self.trainee.model, compute),
            self.trainee.dropout,
            Optimizer(
                self.trainee.parameters,
                settings.weight_decay,
                settings.optimizer,
                settings.betas,
                settings.epsilon,
            ),
            Schedule.of(settings, self.batches.steps),
            settings.max_grad_norm,
            State(loss_scale=FIRST_FP16_SCALE if compute.precision == "fp16" else 1.0),
            has_adapter=self.trainee.adapter is not None,
        )

    def restore(self, checkpoint: Path) -> None:
        self.trainee.restore(checkpoint / RESULTS[self.settings.method])
        self.learner.optimizer.restore(checkpoint / _OPTIMIZER)
        self.learner.state = State(**checkpoints.read_state(checkpoint))
        self._saved_step = self.learner.state.step

    def run(self) -> Summary:
        self.folder.write_settings(self.settings)
        state = self.learner.state
        with signals.deferred() as check:
            try:
                if not state.step:
                    state.scores_before = self._evaluate(check)
                    self._answer("before", check)
                before = {"step": 0, **state.scores_before}
                with recording(self.folder.path, state.step, before) as metrics:
                    self._recovery.attempt(lambda: self._train(metrics, check), self._change_plan)
                return self._finish(check)
            except Interrupted:
                self.learner.optimizer.clear_gradients()
                self._save()
                raise Interrupted(
                    f"Stopped and saved after step {state.step} of {self.batches.steps}.\n"
                    f"Go on with: tunesmith resume {self.folder.name}"
                ) from None

    def _train(self, metrics: Metrics, check: Callable[[], None]) -> None:
        state, steps = self.learner.state, self.batches.steps
        began = time.monotonic() - state.seconds
        self._save_at = time.monotonic() + _SAVE_SECONDS
        with progress.task("Training", steps, state.step) as task:
            for record, seconds in _timed(train_steps(self.learner, self.batches, check)):
                state.seconds = time.monotonic() - began
                self._figures, row = None, self._row(record, seconds)
                self._after_step(record)
                task.advance(detail=self._describe(row))
                try:
                    if _is_due(record.step, self.settings.eval_every) or record.step == steps:
                        self._figures = self._evaluate(check)
                finally:
                    metrics.add(row | (self._figures or {}))
                # Weights that have just given a NaN must not push out the last good ones.
                if self._save_is_due(record.step) and not record.skipped:
                    metrics.sync()
                    self._save()

    def _after_step(self, record: StepRecord) -> None:
        plan = self._recovery.plan
        limit = min(plan.budget_bytes, int(_DRIFT * plan.peak_memory_bytes))
        memory.keep_below(self.draft.compute.device, limit)
        if record.step == 1 and self.trainee.adapter:
            branches = self.trainee.adapter.branches.items()
            if idle := [name for name, branch in branches if branch.b.grad is None]:
                log.warning(
                    f"{len(idle)} adapted layers, such as {idle[0]}, got no gradient: the model "
                    "did not call them. Leave them out of --target-modules."
                )

    def _finish(self, check: Callable[[], None]) -> Summary:
        state = self.learner.state
        figures = self._evaluate(check) if self._figures is None else self._figures
        after = figures.get("eval_loss")
        if not self._weights_are_finite() or not math.isfinite(after or 0):
            raise self.learner.diverged("the weights or the held-out loss are not finite")
        asked = self._answer("after", check)
        recalled, leaked = (recall.shares(asked, kind) for kind in ("question", "other"))
        with storage.staged(self.folder.path / RESULTS[self.settings.method]) as result:
            self.trainee.save(result)
        plan = self._recovery.plan
        summary = Summary(
            steps=state.step,
            tokens=state.tokens,
            train_seconds=state.seconds,
            peak_memory_bytes=self._peak_memory(),
            planned_memory_bytes=plan.peak_memory_bytes,
            eval_loss_before=state.scores_before.get("eval_loss"),
            eval_loss_after=after,
            skipped_steps=state.skipped,
            path=self.learner.path.name,
            eval_losses=examining.named_losses(figures),
            tasks=examining.task_scores(figures),
            scores_before=state.scores_before,
            recall_before=recalled[0],
            recall_after=recalled[1],
            leaks_before=leaked[0],
            leaks_after=leaked[1],
            next_line_before=state.scores_before.get("eval_next_line"),
            next_line_after=figures.get("eval_next_line"),
            memory_plan=asdict(estimate.training(self.draft.job, plan.levers, plan.keep_pages)),
        )
        self.folder.write_summary(summary)
        return summary

    def _evaluate(self, check: Callable[[], None]) -> Figures:
        figures = self._recovery.attempt(
            lambda: examining.examine(self.draft, self.tasks, self._engine(), check),
            self._change_plan,
        )
        examining.tell(figures, self.learner.state.step)
        return figures

    def _answer(self, when: str, check: Callable[[], None]) -> list[answers.Answer]:
        draft, asked = self.draft, answers.read(self.folder.answers)
        replies = self._recovery.attempt(
            lambda: recall.ask(self._engine(), draft.chat, asked, draft.base.context, check),
            self._change_plan,
        )
        changes: list[dict[str, Any]] = [{when: reply} for reply in replies]
        asked = [replace(one, **change) for one, change in zip(asked, changes, strict=True)]
        answers.write(self.folder.answers, asked)
        return asked

    def _engine(self) -> examining.InTraining:
        room = estimate.cache_room(self.draft.job, self._recovery.plan.levers)
        return examining.InTraining(self.learner.path, self.batches.packer, room)

    def _save_is_due(self, step: int) -> bool:
        if self.settings.checkpoint_every is None:
            return step == self.batches.steps or time.monotonic() >= self._save_at
        return _is_due(step, self.settings.checkpoint_every)

    def _save(self) -> None:
        state, began = self.learner.state, time.monotonic()
        if state.step == self._saved_step or not self._weights_are_finite():
            return
        state.peak_memory_bytes = self._peak_memory()
        root, keep = self.folder.checkpoints, self.settings.keep_checkpoints
        with checkpoints.saving(root, state.step, asdict(state), keep) as checkpoint:
            self.trainee.save(checkpoint / RESULTS[self.settings.method])
            self.learner.optimizer.save(checkpoint / _OPTIMIZER)
        self._saved_step, now = state.step, time.monotonic()
        self._save_at = now + max(_SAVE_SECONDS, (now - began) / _SAVE_SHARE)

    def _weights_are_finite(self) -> bool:
        return all(p.detach().sum().isfinite() for p in self.trainee.parameters.values())

    def _peak_memory(self) -> int:
        now = memory.peak_bytes(self.learner.path.compute.device)
        return max(now, self.learner.state.peak_memory_bytes)

    def _row(self, record: StepRecord, seconds: float) -> Figures:
        row, job = asdict(record), self.draft.job
        flops = estimate.needed_flops(job, row.pop("computed_tokens"), record.trained_tokens)
        if not record.skipped:
            del row["skipped"]
        row["tokens_per_second"] = record.tokens / seconds
        return row | {"matmul_share": flops / seconds / job.machine.flops}

    def _describe(self, row: Figures) -> str:
        scale = "  scale {loss_scale:g}" if self.settings.precision == "fp16" else ""
        text = "loss {loss:.3f}  rate {learning_rate:.1e}  grad {grad_norm:.2f}  "
        text += "weights {param_norm:.1f}" + scale
        text += "  {tokens_per_second:,.0f} tokens/s  {matmul_share:.0%} of peak  "
        return text.format_map(row) + storage.format_bytes(self._peak_memory())


def _timed(records: Iterator[StepRecord]) -> Iterator[tuple[StepRecord, float]]:
    """With the seconds of each step alone."""
    began = time.perf_counter()
    for record in records:
        yield record, time.perf_counter() - began
        began = time.perf_counter()


def _is_due(step: int, every: int) -> bool:
    return every > 0 and step % every == 0
