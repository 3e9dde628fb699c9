"""Saving a run: when a checkpoint is due, and what goes into it and into the result."""

import time
from contextlib import nullcontext
from dataclasses import asdict, dataclass
from pathlib import Path

import torch

from tunesmith import storage
from tunesmith.config import RunSettings
from tunesmith.hardware import memory, xla
from tunesmith.hardware.world import Team
from tunesmith.models.weights import sharding
from tunesmith.runs import checkpoints
from tunesmith.runs.folder import RunFolder
from tunesmith.runs.layout import RESULTS
from tunesmith.training.step import Learner, State
from tunesmith.training.trainable import Trainee

_SAVE_SECONDS = 120
_SAVE_SHARE = 0.05  # of the run's time, at most, when `checkpoint_every` is left open


@dataclass(slots=True)
class Keeper:
    """All workers call it alike. The leader writes, and the others hand in their shares."""

    folder: RunFolder
    settings: RunSettings
    trainee: Trainee
    learner: Learner
    team: Team
    _saved_step: int = 0
    _save_at: float | None = None

    def restore(self, checkpoint: Path) -> None:
        self.trainee.restore(checkpoint / RESULTS[self.settings.method])
        self.learner.optimizer.restore(checkpoint)
        self.learner.state = State(**checkpoints.read_state(checkpoint))
        self._saved_step = self.learner.state.step
        xla.settle(self.learner.path.compute.device)

    def is_due(self) -> bool:
        step, every = self.learner.state.step, self.settings.checkpoint_every
        if every is not None:
            return every > 0 and step % every == 0
        self._save_at = self._save_at or time.monotonic() + _SAVE_SECONDS
        is_time = self.team.any(time.monotonic() >= self._save_at)
        return is_time or step == self.learner.schedule.steps

    def save_checkpoint(self) -> None:
        state, began = self.learner.state, time.monotonic()
        if state.step == self._saved_step or not self.weights_are_finite():
            return
        state.peak_memory_bytes = self.peak_memory()
        root, keep = self.folder.checkpoints, self.settings.keep_checkpoints
        saving = checkpoints.saving(root, state.step, asdict(state), keep)
        with saving if self.team.leads else nullcontext() as checkpoint:
            self.trainee.save(checkpoint and checkpoint / RESULTS[self.settings.method])
            self.learner.optimizer.save(checkpoint)
        if self.team.leads:
            self.folder.send(keep)
        self._saved_step, now = state.step, time.monotonic()
        self._save_at = now + max(_SAVE_SECONDS, (now - began) / _SAVE_SHARE)

    def save_result(self) -> None:
        saving = storage.staged(self.folder.path / RESULTS[self.settings.method])
        with saving if self.team.leads else nullcontext() as result:
            self.trainee.save(result)

    def weights_are_finite(self) -> bool:
        sums = (p.detach().sum() for p in self.learner.optimizer.parameters.values())
        return not self.team.any(not torch.stack(list(sums)).isfinite().all())

    def peak_memory(self) -> int:
        """Of the worker that has held the most."""
        (now,) = self.team.most(memory.peak_bytes(self.learner.path.compute.device))
        return max(int(now), self.learner.state.peak_memory_bytes)

    def state_bytes(self) -> int:
        weights = map(sharding.local, self.trainee.all_parameters().values())
        held = sum(weight.nbytes for weight in weights if not weight.is_meta)
        return int(self.team.most(held + self.learner.optimizer.state_bytes())[0])
