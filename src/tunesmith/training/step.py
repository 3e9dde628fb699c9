"""What one step does to a model: gradients from packs, then one update."""

import logging
import math
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from tunesmith.data.batching.packing import Batch
from tunesmith.errors import TrainingError
from tunesmith.hardware import xla
from tunesmith.hardware.memory import is_out_of_memory
from tunesmith.hardware.world import SINGLE, World
from tunesmith.models.forward.paths import Forward
from tunesmith.models.layers import Dropout
from tunesmith.ops.pack import Pack
from tunesmith.training.lr_schedule import LRSchedule
from tunesmith.training.optimizer import Optimizer

log = logging.getLogger(__name__)

FIRST_FP16_SCALE = 2.0**16
_SCALE_GROWS_EVERY = 200
_MOST_SKIPPED_IN_A_ROW = 5


@dataclass(slots=True)
class TrainState:
    """What a checkpoint holds beside the weights and the optimizer."""

    step: int = 0
    tokens: int = 0
    seconds: float = 0.0
    loss_scale: float = 1.0
    steps_at_scale: int = 0
    skipped: int = 0
    skipped_in_a_row: int = 0
    scores_before: dict[str, float] = field(default_factory=dict)
    peak_memory_bytes: int = 0
    stream: dict[str, Any] | None = None  # where in it the next step begins


@dataclass(frozen=True, slots=True)
class StepRecord:
    step: int
    loss: float
    learning_rate: float
    grad_norm: float
    param_norm: float  # of the weights that train, after the step
    loss_scale: float
    tokens: int
    trained_tokens: int
    computed_tokens: int  # a shared prefix only once
    skipped: bool


@dataclass(slots=True)
class TrainStep:
    path: Forward
    dropout: Dropout
    optimizer: Optimizer
    schedule: LRSchedule
    max_grad_norm: float
    state: TrainState
    has_adapter: bool = False
    world: World = SINGLE
    _first_scale: float | None = None  # of a step that is being taken again

    def accumulate(self, pack: Pack, batch: Batch) -> Tensor:
        """Add the pack's share of the step's gradient, and return its share of the loss."""
        pack = pack.to(self.path.compute.device)
        self.dropout.step, self.dropout.positions = batch.step, pack.positions
        try:
            losses = self.path.losses(pack, self.has_adapter)
            # Divide by the whole step's tokens, so that how it was packed cannot matter.
            loss = (losses.tokens + losses.balance) / batch.trained_tokens
            (loss * self.state.loss_scale).backward()
        finally:
            self.dropout.positions = None
        loss = loss.detach()
        xla.settle(self.path.compute.device)
        return loss

    def update(self, batch: Batch, loss: float) -> StepRecord | None:
        """None if the gradient overflowed fp16, and the step should be taken again."""
        state, rate = self.state, self.schedule.rate(batch.step)
        self.optimizer.collect_gradients()
        loss, computed = self.world.total(loss, sum(len(pack.ids) for pack in batch.packs))
        norm = self.optimizer.gradient_norm() / state.loss_scale
        finite = math.isfinite(loss) and math.isfinite(norm)
        if finite:
            clip = min(1.0, self.max_grad_norm / (norm + 1e-6)) if self.max_grad_norm else 1.0
            self._step(rate, clip / state.loss_scale)
        self.optimizer.clear_gradients()
        xla.settle(self.path.compute.device)

        if math.isfinite(loss) and not finite and state.loss_scale > 1:
            self._first_scale = self._first_scale or state.loss_scale
            state.loss_scale, state.steps_at_scale = state.loss_scale / 2, 0
            return None
        if not finite and self._first_scale:  # no scale helped, so the scale was not at fault
            state.loss_scale = self._first_scale
        self._first_scale = None
        self._count(batch, finite)
        norms = (norm, self.optimizer.parameter_norm())
        tokens = (batch.tokens, batch.trained_tokens, int(computed))
        return StepRecord(batch.step, loss, rate, *norms, state.loss_scale, *tokens, not finite)

    def _step(self, rate: float, gradient_factor: float) -> None:
        try:
            self.optimizer.step(rate, gradient_factor)
        except Exception as error:
            if not is_out_of_memory(error):
                raise
            raise TrainingError(
                "Training ran out of memory in the middle of an update, which cannot be undone.",
                "Go on from the last checkpoint with `tunesmith resume` and a lower --memory.",
            ) from error

    def _count(self, batch: Batch, applied: bool) -> None:
        state = self.state
        state.step, state.tokens = batch.step, state.tokens + batch.tokens
        state.skipped += not applied
        state.skipped_in_a_row = 0 if applied else state.skipped_in_a_row + 1
        if not applied:
            log.warning(f"Step {batch.step} was skipped: its loss or gradient is not finite.")
        elif self.path.compute.precision == "fp16":
            state.steps_at_scale += 1
            if state.steps_at_scale == _SCALE_GROWS_EVERY:
                state.loss_scale, state.steps_at_scale = state.loss_scale * 2, 0
        if state.skipped_in_a_row >= min(_MOST_SKIPPED_IN_A_ROW, self.schedule.steps):
            raise self.diverged(f"{state.skipped_in_a_row} steps in a row were not finite")

    def diverged(self, sign: str) -> TrainingError:
        remedy = "Train again with a lower --learning-rate."
        if self.path.compute.precision == "fp16":
            remedy = "This model overflows fp16. Train again with --precision bf16 or fp32."
        return TrainingError(
            f"Training stopped at step {self.state.step}: {sign}. Earlier checkpoints are kept.",
            remedy,
        )
