"""Saving a run: when a checkpoint is due, and what goes into it and into the result."""

import time
from contextlib import nullcontext
from dataclasses import asdict, dataclass
from pathlib import Path

import torch

from tunesmith import storage
from tunesmith.config import RunSettings
from tunesmith.hardware import memory, xla
from tunesmith.hardware.world import World
from tunesmith.models.weights import sharding
from tunesmith.runs import checkpoints
from tunesmith.runs.folder import RunFolder
from tunesmith.runs.layout import RESULTS
from tunesmith.training.step import TrainState, TrainStep
from tunesmith.training.trainable import TrainableModel

_SAVE_SECONDS = 120
_SAVE_SHARE = 0.05  # of the run's time, at most, when `checkpoint_every` is left open


@dataclass(slots=True)
class Checkpointer:
    """All workers call it alike. The leader writes, and the others hand in their shares."""

    folder: RunFolder
    settings: RunSettings
    trainable: TrainableModel
    train_step: TrainStep
    world: World
    _saved_step: int = 0
    _save_at: float | None = None

    def restore(self, checkpoint: Path) -> None:
        self.trainable.restore(checkpoint / RESULTS[self.settings.method])
        self.train_step.optimizer.restore(checkpoint)
        self.train_step.state = TrainState(**checkpoints.read_state(checkpoint))
        self._saved_step = self.train_step.state.step
        xla.settle(self.train_step.path.compute.device)

    def is_due(self) -> bool:
        step, every = self.train_step.state.step, self.settings.checkpoint_every
        if every is not None:
            return every > 0 and step % every == 0
        self._save_at = self._save_at or time.monotonic() + _SAVE_SECONDS
        is_time = self.world.any(time.monotonic() >= self._save_at)
        return is_time or step == self.train_step.schedule.steps

    def save_checkpoint(self) -> None:
        state, began = self.train_step.state, time.monotonic()
        if state.step == self._saved_step or not self.weights_are_finite():
            return
        state.peak_memory_bytes = self.peak_memory()
        root, keep = self.folder.checkpoints, self.settings.keep_checkpoints
        saving = checkpoints.saving(root, state.step, asdict(state), keep)
        with saving if self.world.is_main else nullcontext() as checkpoint:
            self.trainable.save(checkpoint and checkpoint / RESULTS[self.settings.method])
            self.train_step.optimizer.save(checkpoint)
        if self.world.is_main:
            self.folder.send(keep)
        self._saved_step, now = state.step, time.monotonic()
        self._save_at = now + max(_SAVE_SECONDS, (now - began) / _SAVE_SHARE)

    def save_result(self) -> None:
        saving = storage.staged(self.folder.path / RESULTS[self.settings.method])
        with saving if self.world.is_main else nullcontext() as result:
            self.trainable.save(result)

    def weights_are_finite(self) -> bool:
        sums = (p.detach().sum() for p in self.train_step.optimizer.parameters.values())
        return not self.world.any(not torch.stack(list(sums)).isfinite().all())

    def peak_memory(self) -> int:
        """Of the worker that has held the most."""
        (now,) = self.world.most(memory.peak_bytes(self.train_step.path.compute.device))
        return max(int(now), self.train_step.state.peak_memory_bytes)

    def state_bytes(self) -> int:
        weights = map(sharding.local, self.trainable.all_parameters().values())
        held = sum(weight.nbytes for weight in weights if not weight.is_meta)
        return int(self.world.most(held + self.train_step.optimizer.state_bytes())[0])
