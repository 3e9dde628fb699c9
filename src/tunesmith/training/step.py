"""One optimizer step: gradient accumulation over a batch's packs, then one update."""

import logging
import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from tunesmith.backends.memory import is_out_of_memory
from tunesmith.backends.world import World
from tunesmith.data.batching.packing import Batch
from tunesmith.errors import TrainingError
from tunesmith.models.forward.base import Forward
from tunesmith.models.layers import Dropout
from tunesmith.objectives.base import LossFunction, Objective
from tunesmith.objectives.choice import LossChecker
from tunesmith.objectives.preserve import Anchors
from tunesmith.ops.pack import Pack
from tunesmith.training.lr_schedule import LRSchedule
from tunesmith.training.optimizer import Optimizer
from tunesmith.training.signals import StopSignal

log = logging.getLogger(__name__)

FIRST_FP16_SCALE = 2.0**16
_SCALE_GROWS_EVERY = 200
_MOST_SKIPPED_IN_A_ROW = 5


@dataclass(slots=True)
class TrainState:
    """How far training has come. A checkpoint holds it beside the weights and the optimizer."""

    step: int = 0
    tokens: int = 0
    seconds: float = 0.0
    loss_scale: float = 1.0
    steps_at_scale: int = 0
    skipped: int = 0
    skipped_in_a_row: int = 0
    scores_before: dict[str, float] = field(default_factory=dict)
    spans_before: dict[str, Any] = field(default_factory=dict)  # each held-out row's loss
    chat_loss_before: float | None = None
    best: dict[str, Any] | None = None  # the best evaluation so far
    check_seconds: float = 0.0
    peak_memory_bytes: int = 0
    stream: dict[str, Any] | None = None  # where in a stream the next step begins


@dataclass(frozen=True, slots=True)
class StepRecord:
    """What one optimizer step did, over all workers."""

    step: int
    loss: float
    learning_rate: float
    grad_norm: float
    param_norm: float  # of the trainable weights, after the step
    loss_scale: float
    tokens: int
    trained_tokens: int
    computed_tokens: int  # a shared prefix only once
    skipped: bool
    metrics: dict[str, float]  # the objective's own


# The names in a line of `metrics.jsonl` that no objective's metric may take.
OWN_FIGURES = frozenset(
    [*StepRecord.__annotations__, "preserve_kl", "tokens_per_second", "matmul_share"]
)


@dataclass(slots=True)
class TrainStep:
    """Takes optimizer steps on an objective, with loss scaling for fp16.

    The host waits for the device twice in a step, however many packs it has: for the loss and the
    gradients' norm, which decide on the update, and for the weights' norm after it.
    """

    forward: Forward
    objective: Objective
    dropout: Dropout
    optimizer: Optimizer
    schedule: LRSchedule
    max_grad_norm: float
    state: TrainState
    world: World
    stop: StopSignal
    checker: LossChecker | None = None  # for an objective of the user's own
    anchors: Anchors | None = None

    def run(self, batch: Batch) -> StepRecord:
        """Train on one batch. If it raises before the update, the weights are as they were."""
        state, first_scale = self.state, self.state.loss_scale
        while True:
            prepared = self.objective.prepare(batch, self.forward)
            sums, norm = self._gradients(prepared)
            overflowed = math.isfinite(sums["loss"]) and not math.isfinite(norm)
            if not (overflowed and state.loss_scale > 1):
                break
            # fp16: the same batch again at half the loss scale, so that no data is lost.
            state.loss_scale, state.steps_at_scale = state.loss_scale / 2, 0
            self._clear_gradients()

        batch, rate = prepared, self.schedule.rate(batch.step)
        if is_finite := math.isfinite(sums["loss"]) and math.isfinite(norm):
            self._update(rate, norm)
        else:
            state.loss_scale = first_scale  # no scale helped, so the scale was not at fault
        self._clear_gradients()
        self._count(batch, is_finite)
        return StepRecord(
            step=batch.step,
            loss=sums.pop("loss"),
            learning_rate=rate,
            grad_norm=norm,
            param_norm=float(self.optimizer.parameter_norm()),
            loss_scale=state.loss_scale,
            tokens=batch.tokens,
            trained_tokens=batch.trained_tokens,
            computed_tokens=int(sums.pop("computed_tokens")),
            skipped=not is_finite,
            metrics={**batch.metrics, **sums},
        )

    def accumulate(self, pack: Pack, batch: Batch, loss_of: LossFunction) -> dict[str, Tensor]:
        """Add one pack's share of the gradient, and return its share of the loss and metrics."""
        pack, normalizer = pack.to(self.forward.compute.device), self.objective.normalizer(batch)
        self.dropout.step, self.dropout.positions = batch.step, pack.positions
        try:
            outputs = self.forward(pack)
            loss = self.checker(loss_of, outputs, pack) if self.checker else loss_of(outputs, pack)
            # Divide by the whole step's count, so that how it was split into packs cannot matter.
            total = loss.total / normalizer + outputs.router_loss() / batch.trained_tokens
            del outputs  # on the plain path it holds logits that the backward pass does not need
            (total * self.state.loss_scale).backward()
        finally:
            self.dropout.positions = None
        shares = {name: value.detach() / normalizer for name, value in loss.metrics.items()}
        shares["loss"] = total.detach()
        self.forward.compute.backend.flush()
        return shares

    def diverged(self, sign: str) -> TrainingError:
        """The error that ends a run which has diverged, with the remedy for its precision."""
        remedy = "Train again with a lower --learning-rate."
        if self.forward.compute.precision == "fp16":
            remedy = "This model overflows fp16. Train again with --precision bf16 or fp32."
        return TrainingError(
            f"Training stopped at step {self.state.step}: {sign}. Earlier checkpoints are kept.",
            remedy,
        )

    def _gradients(self, batch: Batch) -> tuple[dict[str, float], float]:
        """Make the step's gradients. Returns its loss and metrics, and the gradients' norm."""
        shares: dict[str, list[Tensor]] = defaultdict(list)
        computed = 0
        for pack, own_shares in self._passes(batch):
            for name, share in own_shares.items():
                shares[name].append(share)
            computed += len(pack.ids)
        self.optimizer.collect_gradients()
        totals = [sum(values[1:], values[0]) for values in shares.values()]
        gradient_norm = self.optimizer.gradient_norm()
        if self.forward.compute.backend.pads_packs:  # then the losses are on the host
            gradient_norm = gradient_norm.cpu()
        norm, *read = torch.stack([gradient_norm, *totals]).tolist()
        sums = {"loss": 0.0, "computed_tokens": computed} | dict(zip(shares, read, strict=True))
        return self.world.sum_by_name(sums), norm / self.state.loss_scale

    def _passes(self, batch: Batch) -> Iterator[tuple[Pack, dict[str, Tensor]]]:
        """Add the gradient of each of the step's packs, and then of its anchors' packs."""
        for pack, loss_of in self.objective.passes(batch):
            self.stop.check()
            yield pack, self.accumulate(pack, batch, loss_of)
        if self.anchors and (held := self.anchors.batch(batch.step, batch.packer)):
            for pack in held.packs:
                self.stop.check()
                share = self.anchors.divergence(pack) / held.trained_tokens
                (share * self.anchors.weight(batch.step) * self.state.loss_scale).backward()
                yield pack, {"preserve_kl": share.detach()}

    def _update(self, rate: float, norm: float) -> None:
        clip = min(1.0, self.max_grad_norm / (norm + 1e-6)) if self.max_grad_norm else 1.0
        try:
            self.optimizer.step(rate, clip / self.state.loss_scale)
        except Exception as error:
            if not is_out_of_memory(error):
                raise
            raise TrainingError(
                "Training ran out of memory in the middle of an update, which cannot be undone.",
                "Go on from the last checkpoint with `tunesmith resume` and a lower --memory.",
            ) from error

    def _clear_gradients(self) -> None:
        self.optimizer.clear_gradients()
        self.forward.compute.backend.flush()

    def _count(self, batch: Batch, applied: bool) -> None:
        state = self.state
        state.step, state.tokens = batch.step, state.tokens + batch.tokens
        state.skipped += not applied
        state.skipped_in_a_row = 0 if applied else state.skipped_in_a_row + 1
        if not applied:
            log.warning(f"Step {batch.step} was skipped: its loss or gradient is not finite.")
        elif self.forward.compute.precision == "fp16":
            state.steps_at_scale += 1
            if state.steps_at_scale == _SCALE_GROWS_EVERY:
                state.loss_scale, state.steps_at_scale = state.loss_scale * 2, 0
        if state.skipped_in_a_row >= min(_MOST_SKIPPED_IN_A_ROW, self.schedule.steps):
            raise self.diverged(f"{state.skipped_in_a_row} steps in a row were not finite")
