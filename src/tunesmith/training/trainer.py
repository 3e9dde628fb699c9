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
from tunesmith.hardware.world import SINGLE, World
from tunesmith.memory import estimate
from tunesmith.models.forward.paths import Forward
from tunesmith.runs import answers
from tunesmith.runs.folder import RunFolder, Summary
from tunesmith.runs.metrics import Metrics, recording
from tunesmith.setup.run_spec import RunSpec
from tunesmith.training import evaluator, signals, streaming
from tunesmith.training.checkpointer import Checkpointer
from tunesmith.training.evaluator import Figures
from tunesmith.training.loop import train_steps
from tunesmith.training.lr_schedule import LRSchedule
from tunesmith.training.oom import OomRecovery
from tunesmith.training.optimizer import Optimizer
from tunesmith.training.step import FIRST_FP16_SCALE, StepRecord, TrainState, TrainStep
from tunesmith.training.trainable import new_trainable

if TYPE_CHECKING:
    from tunesmith.evaluation.harness.tasks import Tasks

log = logging.getLogger(__name__)

_DRIFT = 1.15  # past the planned peak; emptying the allocator after each step costs a third


class Trainer:
    """One process's part of a run, from the start or from a checkpoint to the end."""

    def __init__(
        self, folder: RunFolder, spec: RunSpec, tasks: "Tasks | None", world: World = SINGLE
    ) -> None:
        """Loads the weights."""
        self.folder, self.spec, self.tasks, self.world = folder, spec, tasks, world
        # XLA's hosts each trace the whole step, and its compiler divides the work.
        chips = spec.job.machine.chips
        self._peers = SINGLE if chips else world
        packer = replace(spec.batches.packer, world=self._peers, lanes=chips)
        packer = replace(packer, in_step=spec.plan.levers.shard)
        self.batches, self.settings = replace(spec.batches, packer=packer), spec.settings
        is_new = self.settings.from_scratch
        chats = spec.data.train.has_chats or not (spec.chat.is_plain or is_new)
        if chats and spec.chat.is_plain:
            log.info("The model has no chat template. It gets a plain one, saved with the result.")
        self.trainable = new_trainable(
            self.settings, Metadata(spec.base, spec.chat, chats), spec.compute
        )
        self._stop = threading.Event()
        self._windows: Windows | None = None
        self._figures: Figures | None = None  # of the weights as they are now
        self._recovery = OomRecovery(spec.job, spec.plan, spec.compute.device)
        path = spec.path(self.trainable.model, spec.compute)  # it swaps modules, so it comes first
        self._recovery.attempt(self._place_weights)
        self.train_step = self._new_learner(path)
        self.checkpointer = Checkpointer(
            folder, self.settings, self.trainable, self.train_step, world
        )
        self._recovery.attempt(self._follow_plan)

    def _place_weights(self) -> None:
        levers = self._recovery.plan.levers
        memory.keep_freed_pages(False)
        self.trainable.placement.apply(levers, self.spec.job.full_pack(levers))

    def _follow_plan(self) -> None:
        plan = self._recovery.plan
        self._place_weights()
        self.train_step.optimizer.place(plan.levers.offload_optimizer)
        self.train_step.optimizer.clear_gradients()
        self.batches = self.batches.limited_to(plan.levers.pack_tokens)
        self.settings = self.settings.model_copy(update=asdict(plan.levers))
        memory.keep_freed_pages(plan.keep_pages)
        xla.settle(self.spec.compute.device)

    def _change_plan(self) -> None:
        self._follow_plan()
        self.folder.write_settings(self.settings)

    def _new_learner(self, path: Forward) -> TrainStep:
        settings, compute = self.settings, self.spec.compute
        return TrainStep(
            path,
            self.trainable.dropout,
            Optimizer(
                self.trainable.parameters,
                settings.weight_decay,
                settings.optimizer,
                settings.betas,
                settings.epsilon,
                self._peers,
            ),
            LRSchedule.of(settings, self.batches.steps),
            settings.max_grad_norm,
            TrainState(loss_scale=FIRST_FP16_SCALE if compute.precision == "fp16" else 1.0),
            has_adapter=self.trainable.adapter is not None,
            world=self._peers,
        )

    def run(self, stop: threading.Event) -> Summary:
        """Once `stop` is set, it saves and raises Interrupted."""
        self._stop, state = stop, self.train_step.state
        if self.settings.stream:
            self._windows = streaming.windows_for(
                self.folder, self.spec, state, self.world, self._check
            )
            self.batches = replace(self.batches, feed=self._windows.examples)
        with signals.deferred(stop):
            try:
                if not state.step:
                    state.scores_before = self._evaluate()
                    self._answer("before")
                before = {"step": 0, **state.scores_before}
                writing = recording(self.folder.path, state.step, before)
                with writing if self.world.is_main else nullcontext() as metrics:
                    self._recovery.attempt(lambda: self._train(metrics), self._change_plan)
                return self._finish()
            except DataError:  # a stream has failed, between two steps
                if self.world.size == 1:
                    self.checkpointer.save_checkpoint()
                raise
            except Interrupted:
                self.train_step.optimizer.clear_gradients()
                self.checkpointer.save_checkpoint()
                raise Interrupted(
                    f"Stopped and saved after step {state.step} of {self.batches.steps}.\n"
                    f"Go on with: tunesmith resume {self.folder.name}"
                ) from None

    def _train(self, metrics: Metrics | None) -> None:
        state, steps, every = self.train_step.state, self.batches.steps, self.settings.eval_every
        began = time.monotonic() - state.seconds
        with progress.task("Training", steps, state.step) as task:
            for record, seconds in _timed(train_steps(self.train_step, self.batches, self._check)):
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
                if self.checkpointer.is_due() and not record.skipped:
                    if metrics:
                        metrics.sync()
                    self.checkpointer.save_checkpoint()
                if self.world.size > 1 and self.world.any(self._stop.is_set()):
                    raise Interrupted

    def _check(self) -> None:
        """Before any pack. Several workers can agree to stop only between steps."""
        if self._stop.is_set() and self.world.size == 1:
            raise Interrupted

    def _after_step(self, record: StepRecord) -> None:
        plan = self._recovery.plan
        limit = min(plan.budget_bytes, int(_DRIFT * plan.peak_memory_bytes))
        memory.keep_below(self.spec.compute.device, limit)
        if self._windows:
            self.train_step.state.stream = self._windows.bookmark()
        if record.step == 1 and self.trainable.adapter:
            branches = self.trainable.adapter.branches.items()
            if idle := [name for name, branch in branches if branch.b.grad is None]:
                log.warning(
                    f"{len(idle)} adapted layers, such as {idle[0]}, got no gradient: the model "
                    "did not call them. Leave them out of --target-modules."
                )

    def _finish(self) -> Summary:
        state = self.train_step.state
        figures = self._evaluate() if self._figures is None else self._figures
        after = figures.get("eval_loss")
        if not self.checkpointer.weights_are_finite() or not math.isfinite(after or 0):
            raise self.train_step.diverged("the weights or the held-out loss are not finite")
        asked = self._answer("after")
        recalled, leaked = (recall.shares(asked, kind) for kind in ("question", "other"))
        self.checkpointer.save_result()
        plan = self._recovery.plan
        summary = Summary(
            steps=state.step,
            tokens=state.tokens,
            train_seconds=state.seconds,
            peak_memory_bytes=self.checkpointer.peak_memory(),
            planned_memory_bytes=plan.peak_memory_bytes,
            state_bytes=self.checkpointer.state_bytes(),
            eval_loss_before=state.scores_before.get("eval_loss"),
            eval_loss_after=after,
            skipped_steps=state.skipped,
            path=self.train_step.path.name,
            eval_losses=evaluator.named_losses(figures),
            tasks=evaluator.task_scores(figures),
            scores_before=state.scores_before,
            recall_before=recalled[0],
            recall_after=recalled[1],
            leaks_before=leaked[0],
            leaks_after=leaked[1],
            next_line_before=state.scores_before.get("eval_next_line"),
            next_line_after=figures.get("eval_next_line"),
            memory_plan=asdict(estimate.training(self.spec.job, plan.levers, plan.keep_pages)),
        )
        if self.world.is_main:
            self.folder.write_summary(summary)
        return summary

    def _evaluate(self) -> Figures:
        figures = self._recovery.attempt(
            lambda: evaluator.examine(self.spec, self.tasks, self._engine(), self._check),
            self._change_plan,
        )
        evaluator.tell(figures, self.train_step.state.step)
        return figures

    def _answer(self, when: str) -> list[answers.Answer]:
        spec, asked = self.spec, answers.read(self.folder.answers)
        if spec.job.machine.chips:  # a run that began elsewhere may have some, but XLA writes none
            asked = []
        replies = self._recovery.attempt(
            lambda: recall.ask(self._engine(), spec.chat, asked, spec.base.context, self._check),
            self._change_plan,
        )
        changes: list[dict[str, Any]] = [{when: reply} for reply in replies]
        asked = [replace(one, **change) for one, change in zip(asked, changes, strict=True)]
        if self.world.is_main:
            answers.write(self.folder.answers, asked)
        return asked

    def _engine(self) -> evaluator.TrainingEngine:
        room = estimate.cache_room(self.spec.job, self._recovery.plan.levers)
        return evaluator.TrainingEngine(self.train_step.path, self.batches.packer, room)

    def _row(self, record: StepRecord, seconds: float) -> Figures:
        row, job = asdict(record), self.spec.job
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
        peak = memory.peak_bytes(self.spec.compute.device)
        return text.format_map(row) + storage.format_bytes(peak)


def _timed(records: Iterator[StepRecord]) -> Iterator[tuple[StepRecord, float]]:
    """With the seconds of each step alone."""
    began = time.perf_counter()
    for record in records:
        yield record, time.perf_counter() - began
        began = time.perf_counter()
