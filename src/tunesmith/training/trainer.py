"""The training loop: step, log, evaluate, checkpoint, stop. Every worker of any run runs this."""

import logging
import math
import time
from contextlib import nullcontext
from dataclasses import asdict, replace
from functools import partial
from threading import Event

from tunesmith import progress, storage
from tunesmith.backends.world import SINGLE, World
from tunesmith.data.batching.packing import Batch
from tunesmith.errors import DataError, Interrupted, RewardError
from tunesmith.evaluation.harness import OptionalTasks
from tunesmith.memory import timing
from tunesmith.objectives.choice import LossChecker, objective_for
from tunesmith.objectives.preserve import Anchors
from tunesmith.objectives.scorers import RunContext
from tunesmith.runs import checkpoints
from tunesmith.runs.folder import RunFolder
from tunesmith.runs.layout import RESULTS
from tunesmith.runs.metrics import Figures, Metrics, recording
from tunesmith.runs.summary import Summary
from tunesmith.setup.run_spec import RunSpec
from tunesmith.training import signals, streaming
from tunesmith.training.callbacks import CallbackError, Callbacks
from tunesmith.training.checkpointer import Checkpointer
from tunesmith.training.evaluator import Evaluator, TrainingEngine
from tunesmith.training.lr_schedule import LRSchedule
from tunesmith.training.oom import LivePlan
from tunesmith.training.step import FIRST_FP16_SCALE, OWN_FIGURES, StepRecord, TrainState, TrainStep
from tunesmith.training.trainable import TrainableModel

log = logging.getLogger(__name__)


class Trainer:
    """One process's part of a run, from the start or from the newest checkpoint to the end."""

    def __init__(
        self,
        folder: RunFolder,
        spec: RunSpec,
        tasks: OptionalTasks,
        world: World = SINGLE,
        stop: Event | None = None,
    ) -> None:
        """Load the weights. Nothing is written to `folder` until `run`."""
        self.folder, self.spec, self.world = folder, spec, world
        settings, chips = spec.settings, spec.job.machine.chips
        peers = SINGLE if chips else world  # XLA's hosts each trace the whole step
        packer = replace(
            spec.batches.packer, world=peers, lanes=chips, in_step=spec.plan.levers.shard
        )
        self.stop = signals.StopSignal(world, stop or Event())
        is_fp16 = settings.parallel.precision == "fp16"
        self.state = TrainState(loss_scale=FIRST_FP16_SCALE if is_fp16 else 1.0)
        self._checkpoint = checkpoints.newest(folder.checkpoints, world) if spec.has_begun else None
        saved = self._checkpoint and self._checkpoint / RESULTS[settings.model.method]
        self.trainable = TrainableModel(spec, peers, saved)
        self.forward = spec.forward(self.trainable.model, spec.compute)  # it swaps modules first
        self.plan = LivePlan(spec, self.trainable, packer)
        engine = TrainingEngine(self.forward, self.plan, spec.job)
        self._context = RunContext(
            spec=spec,
            folder=folder,
            world=peers,
            model=self.forward,
            engine=engine,
            is_resumed=self._checkpoint is not None,
            between=self.stop.check,
            fitted=self.plan.fitted,
            starting_weights=partial(self.trainable.as_at_the_start, folder),
        )
        self.objective = objective_for(self._context)
        self.train_step = TrainStep(
            self.forward,
            self.objective,
            self.trainable.dropout,
            self.trainable.optimizer,
            LRSchedule.of(settings, spec.batches.steps),
            settings.optimizer.max_grad_norm,
            self.state,
            peers,
            self.stop,
            LossChecker(settings.traits.title, OWN_FIGURES) if settings.traits.is_custom else None,
        )
        self.checkpointer = Checkpointer(folder, spec, self.trainable, self.state, world)
        self.evaluator = Evaluator(engine, self.objective, tasks, self.checkpointer, self.stop)
        self.callbacks = Callbacks(spec, world)
        self._windows: streaming.Windows | None = None

    def run(self) -> Summary:
        """Train to the last step and save the result. On a signal, save and raise Interrupted."""
        state = self.state
        # Frozen models score first, since a checkpoint may then replace the starting weights.
        if self.spec.settings.objective.preserve:
            self.train_step.anchors = Anchors(self._context)
        scoring_seconds = self.objective.scorer.prepare() if self.objective.scorer else 0.0
        if self._checkpoint:
            self.checkpointer.restore(self._checkpoint)
        state.seconds += scoring_seconds
        if self.spec.settings.data.stream:
            self._windows = streaming.Windows(self.folder, self.spec, state, self.stop)
        with signals.deferred(self.stop.event):
            try:
                if not state.step:
                    self.evaluator.measure_start()
                before = {"step": 0, **state.scores_before}
                if state.scores_before and not state.step:
                    self.callbacks.tell(before)
                writing = recording(self.folder.path, state.step, before)
                with writing if self.world.is_main else nullcontext() as metrics:
                    self._train(metrics)
                return self._finish()
            except (DataError, CallbackError) as error:  # between two updates
                if self.world.size == 1 or isinstance(error, RewardError):  # all workers raise that
                    self.checkpointer.save_checkpoint()
                raise
            except Interrupted:
                self.trainable.optimizer.clear_gradients()
                self.checkpointer.save_checkpoint()
                raise Interrupted(
                    f"Stopped and saved after step {state.step} of {self.spec.batches.steps}.\n"
                    f"Go on with: {self.folder.resume_command}"
                ) from None

    def _train(self, metrics: Metrics | None) -> None:
        """Take the remaining steps."""
        state, steps = self.state, self.spec.batches.steps
        every = self.spec.settings.evaluation.every
        began = time.monotonic() - state.seconds
        with progress.task("Training", steps, state.step) as task:
            for step in range(state.step + 1, steps + 1):
                if self.evaluator.is_out_of_patience():
                    break
                step_began = time.perf_counter()
                record = self._step(step)
                row = self._row(record, time.perf_counter() - step_began)
                state.seconds = time.monotonic() - began
                self._after_step(record)
                task.advance(detail=self._describe(row))

                try:
                    if (every and step % every == 0) or step == steps:
                        row |= self.evaluator.evaluate(step)
                finally:  # the step is logged even if its evaluation is interrupted
                    if metrics:
                        metrics.add(row)
                self.callbacks.tell(row)

                # Weights that have just given a NaN must not push out the last good ones.
                has_ended = self.evaluator.is_out_of_patience() or self.callbacks.have_stopped
                is_last = step == steps or has_ended
                if self.checkpointer.is_due(is_last) and not record.skipped:
                    if metrics:
                        metrics.sync()
                    self.checkpointer.save_checkpoint()
                self.stop.check_together()
                if is_last:
                    break

    def _step(self, step: int) -> StepRecord:
        """Take one optimizer step, again under a tighter plan for as long as memory runs out."""
        examples_of = self._windows.examples if self._windows else self.spec.batches.of_step
        examples = examples_of(step)
        while True:
            with self.plan.catching_oom():
                record = self.train_step.run(Batch.of(step, examples, self.plan.packer))
                self.world.barrier()  # another worker may yet run out
                return record
            self.plan.recover()

    def _after_step(self, record: StepRecord) -> None:
        self.plan.trim_allocator()
        if self._windows:
            self.state.stream = self._windows.bookmark()
        if record.step == 1 and (idle := self.trainable.layers_without_gradient()):
            log.warning(
                f"{len(idle)} adapted layers, such as {idle[0]}, got no gradient: the model "
                "did not call them. Leave them out of --target-modules."
            )

    def _finish(self) -> Summary:
        """Save the result, and then the summary that marks the run as finished."""
        state, traits = self.state, self.spec.settings.traits
        is_finite = math.isfinite(self.evaluator.final().loss or 0)
        if not (self.checkpointer.weights_are_finite() and is_finite):
            raise self.train_step.diverged("the weights or the held-out loss are not finite")
        results = self.evaluator.conclude()
        self.checkpointer.save_result()
        summary = Summary(
            objective=traits.title if traits.is_custom else traits.name,
            steps=state.step,
            tokens=state.tokens,
            train_seconds=state.seconds,
            peak_memory_bytes=self.checkpointer.peak_memory(),
            planned_memory_bytes=self.plan.current.peak_memory_bytes,
            state_bytes=int(self.world.max(self.trainable.state_bytes())[0]),
            skipped_steps=state.skipped,
            path=self.forward.name,
            memory_plan=self.plan.breakdown(),
            stopped_early=state.step < self.spec.batches.steps,
            stopped_by_callback=self.callbacks.have_stopped,
            **results,
        )
        if self.world.is_main:
            self.folder.write_summary(summary)
        return summary

    def _row(self, record: StepRecord, seconds: float) -> Figures:
        """A step's line of `metrics.jsonl`."""
        row, job = asdict(record), self.spec.job
        flops = timing.needed_flops(job, row.pop("computed_tokens"), record.trained_tokens)
        if not record.skipped:
            del row["skipped"]
        row |= row.pop("metrics")
        row["tokens_per_second"] = record.tokens / seconds
        row["matmul_share"] = flops / seconds / job.machine.flops / job.workers
        return row

    def _describe(self, row: Figures) -> str:
        """A step's figures for the progress bar."""
        traits = self.spec.settings.traits
        text = "reward {reward:.3f}  " if traits.samples else "loss {loss:.3f}  "
        if "preference_accuracy" in row:
            text += "accuracy {preference_accuracy:.0%}  "
        text += "lr {learning_rate:.1e}  grad norm {grad_norm:.2f}  "
        if self.spec.settings.parallel.precision == "fp16":
            text += "loss scale {loss_scale:g}  "
        text += "{tokens_per_second:,.0f} tokens/s  {matmul_share:.0%} of peak speed  "
        peak = self.spec.compute.backend.peak_bytes()
        return text.format_map(row) + storage.format_bytes(peak)
