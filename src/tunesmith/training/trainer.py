"""What goes on around the loop: evaluation, metrics, checkpoints and the result."""

import logging
import math
import threading
import time
from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import asdict, replace
from typing import TYPE_CHECKING, Any

from tunesmith import progress, storage
from tunesmith.data.batching.windows import Windows
from tunesmith.errors import DataError, Interrupted
from tunesmith.evaluation import recall
from tunesmith.export.metadata import Metadata
from tunesmith.hardware import memory, xla
from tunesmith.hardware.world import ALONE, Team
from tunesmith.memory import estimate
from tunesmith.models.forward.paths import Path
from tunesmith.runs import answers
from tunesmith.runs.folder import RunFolder, Summary
from tunesmith.runs.metrics import Metrics, recording
from tunesmith.setup.run_spec import Draft
from tunesmith.training import evaluator, signals, streaming
from tunesmith.training.checkpointer import Keeper
from tunesmith.training.evaluator import Figures
from tunesmith.training.loop import train_steps
from tunesmith.training.lr_schedule import Schedule
from tunesmith.training.oom import Recovery
from tunesmith.training.optimizer import Optimizer
from tunesmith.training.step import FIRST_FP16_SCALE, Learner, State, StepRecord
from tunesmith.training.trainable import new_trainee

if TYPE_CHECKING:
    from tunesmith.evaluation.harness.tasks import Tasks

log = logging.getLogger(__name__)

_DRIFT = 1.15  # past the planned peak; emptying the allocator after each step costs a third


class Session:
    """One process's part of a run, from the start or from a checkpoint to the end."""

    def __init__(
        self, folder: RunFolder, draft: Draft, tasks: "Tasks | None", team: Team = ALONE
    ) -> None:
        """Loads the weights."""
        self.folder, self.draft, self.tasks, self.team = folder, draft, tasks, team
        # XLA's hosts each trace the whole step, and its compiler divides the work.
        chips = draft.job.machine.chips
        self._peers = ALONE if chips else team
        packer = replace(draft.batches.packer, team=self._peers, lanes=chips)
        packer = replace(packer, in_step=draft.plan.levers.shard)
        self.batches, self.settings = replace(draft.batches, packer=packer), draft.settings
        is_new = self.settings.from_scratch
        chats = draft.data.train.has_chats or not (draft.chat.is_plain or is_new)
        if chats and draft.chat.is_plain:
            log.info("The model has no chat template. It gets a plain one, saved with the result.")
        self.trainee = new_trainee(
            self.settings, Metadata(draft.base, draft.chat, chats), draft.compute
        )
        self._stop = threading.Event()
        self._windows: Windows | None = None
        self._figures: Figures | None = None  # of the weights as they are now
        self._recovery = Recovery(draft.job, draft.plan, draft.compute.device)
        path = draft.path(self.trainee.model, draft.compute)  # it swaps modules, so it comes first
        self._recovery.attempt(self._place_weights)
        self.learner = self._new_learner(path)
        self.keeper = Keeper(folder, self.settings, self.trainee, self.learner, team)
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
        xla.settle(self.draft.compute.device)

    def _change_plan(self) -> None:
        self._follow_plan()
        self.folder.write_settings(self.settings)

    def _new_learner(self, path: Path) -> Learner:
        settings, compute = self.settings, self.draft.compute
        return Learner(
            path,
            self.trainee.dropout,
            Optimizer(
                self.trainee.parameters,
                settings.weight_decay,
                settings.optimizer,
                settings.betas,
                settings.epsilon,
                self._peers,
            ),
            Schedule.of(settings, self.batches.steps),
            settings.max_grad_norm,
            State(loss_scale=FIRST_FP16_SCALE if compute.precision == "fp16" else 1.0),
            has_adapter=self.trainee.adapter is not None,
            team=self._peers,
        )

    def run(self, stop: threading.Event) -> Summary:
        """Once `stop` is set, it saves and raises Interrupted."""
        self._stop, state = stop, self.learner.state
        if self.settings.stream:
            self._windows = streaming.windows_for(
                self.folder, self.draft, state, self.team, self._check
            )
            self.batches = replace(self.batches, feed=self._windows.examples)
        with signals.deferred(stop):
            try:
                if not state.step:
                    state.scores_before = self._evaluate()
                    self._answer("before")
                before = {"step": 0, **state.scores_before}
                writing = recording(self.folder.path, state.step, before)
                with writing if self.team.leads else nullcontext() as metrics:
                    self._recovery.attempt(lambda: self._train(metrics), self._change_plan)
                return self._finish()
            except DataError:  # a stream has failed, between two steps
                if self.team.size == 1:
                    self.keeper.save_checkpoint()
                raise
            except Interrupted:
                self.learner.optimizer.clear_gradients()
                self.keeper.save_checkpoint()
                raise Interrupted(
                    f"Stopped and saved after step {state.step} of {self.batches.steps}.\n"
                    f"Go on with: tunesmith resume {self.folder.name}"
                ) from None

    def _train(self, metrics: Metrics | None) -> None:
        state, steps, every = self.learner.state, self.batches.steps, self.settings.eval_every
        began = time.monotonic() - state.seconds
        with progress.task("Training", steps, state.step) as task:
            for record, seconds in _timed(train_steps(self.learner, self.batches, self._check)):
                state.seconds = time.monotonic() - began
                self._figures, row = None, self._row(record, seconds)
                self._after_step(record)
                task.advance(detail=self._describe(row))
                try:
                    if (every and record.step % every == 0) or record.step == steps:
                        self._figures = self._evaluate()
                finally:
                    if metrics:
                        metrics.add(row | (self._figures or {}))
                # Weights that have just given a NaN must not push out the last good ones.
                if self.keeper.is_due() and not record.skipped:
                    if metrics:
                        metrics.sync()
                    self.keeper.save_checkpoint()
                if self.team.size > 1 and self.team.any(self._stop.is_set()):
                    raise Interrupted

    def _check(self) -> None:
        """Before any pack. Several workers can agree to stop only between steps."""
        if self._stop.is_set() and self.team.size == 1:
            raise Interrupted

    def _after_step(self, record: StepRecord) -> None:
        plan = self._recovery.plan
        limit = min(plan.budget_bytes, int(_DRIFT * plan.peak_memory_bytes))
        memory.keep_below(self.draft.compute.device, limit)
        if self._windows:
            self.learner.state.stream = self._windows.bookmark()
        if record.step == 1 and self.trainee.adapter:
            branches = self.trainee.adapter.branches.items()
            if idle := [name for name, branch in branches if branch.b.grad is None]:
                log.warning(
                    f"{len(idle)} adapted layers, such as {idle[0]}, got no gradient: the model "
                    "did not call them. Leave them out of --target-modules."
                )

    def _finish(self) -> Summary:
        state = self.learner.state
        figures = self._evaluate() if self._figures is None else self._figures
        after = figures.get("eval_loss")
        if not self.keeper.weights_are_finite() or not math.isfinite(after or 0):
            raise self.learner.diverged("the weights or the held-out loss are not finite")
        asked = self._answer("after")
        recalled, leaked = (recall.shares(asked, kind) for kind in ("question", "other"))
        self.keeper.save_result()
        plan = self._recovery.plan
        summary = Summary(
            steps=state.step,
            tokens=state.tokens,
            train_seconds=state.seconds,
            peak_memory_bytes=self.keeper.peak_memory(),
            planned_memory_bytes=plan.peak_memory_bytes,
            state_bytes=self.keeper.state_bytes(),
            eval_loss_before=state.scores_before.get("eval_loss"),
            eval_loss_after=after,
            skipped_steps=state.skipped,
            path=self.learner.path.name,
            eval_losses=evaluator.named_losses(figures),
            tasks=evaluator.task_scores(figures),
            scores_before=state.scores_before,
            recall_before=recalled[0],
            recall_after=recalled[1],
            leaks_before=leaked[0],
            leaks_after=leaked[1],
            next_line_before=state.scores_before.get("eval_next_line"),
            next_line_after=figures.get("eval_next_line"),
            memory_plan=asdict(estimate.training(self.draft.job, plan.levers, plan.keep_pages)),
        )
        if self.team.leads:
            self.folder.write_summary(summary)
        return summary

    def _evaluate(self) -> Figures:
        figures = self._recovery.attempt(
            lambda: evaluator.examine(self.draft, self.tasks, self._engine(), self._check),
            self._change_plan,
        )
        evaluator.tell(figures, self.learner.state.step)
        return figures

    def _answer(self, when: str) -> list[answers.Answer]:
        draft, asked = self.draft, answers.read(self.folder.answers)
        if draft.job.machine.chips:  # a run that began elsewhere may have some, but XLA writes none
            asked = []
        replies = self._recovery.attempt(
            lambda: recall.ask(self._engine(), draft.chat, asked, draft.base.context, self._check),
            self._change_plan,
        )
        changes: list[dict[str, Any]] = [{when: reply} for reply in replies]
        asked = [replace(one, **change) for one, change in zip(asked, changes, strict=True)]
        if self.team.leads:
            answers.write(self.folder.answers, asked)
        return asked

    def _engine(self) -> evaluator.InTraining:
        room = estimate.cache_room(self.draft.job, self._recovery.plan.levers)
        return evaluator.InTraining(self.learner.path, self.batches.packer, room)

    def _row(self, record: StepRecord, seconds: float) -> Figures:
        row, job = asdict(record), self.draft.job
        flops = estimate.needed_flops(job, row.pop("computed_tokens"), record.trained_tokens)
        if not record.skipped:
            del row["skipped"]
        row["tokens_per_second"] = record.tokens / seconds
        return row | {"matmul_share": flops / seconds / job.machine.flops / job.workers}

    def _describe(self, row: Figures) -> str:
        scale = "  scale {loss_scale:g}" if self.settings.precision == "fp16" else ""
        text = "loss {loss:.3f}  rate {learning_rate:.1e}  grad {grad_norm:.2f}  "
        text += "weights {param_norm:.1f}" + scale
        text += "  {tokens_per_second:,.0f} tokens/s  {matmul_share:.0%} of peak  "
        peak = memory.peak_bytes(self.draft.compute.device)
        return text.format_map(row) + storage.format_bytes(peak)


def _timed(records: Iterator[StepRecord]) -> Iterator[tuple[StepRecord, float]]:
    """With the seconds of each step alone."""
    began = time.perf_counter()
    for record in records:
        yield record, time.perf_counter() - began
        began = time.perf_counter()
