"""Saving a run: when a checkpoint is due, and what goes into it and into the result."""

import logging
import time
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import asdict, dataclass
from pathlib import Path

import torch

from tunesmith import storage
from tunesmith.backends.world import World
from tunesmith.runs import checkpoints
from tunesmith.runs.folder import RunFolder
from tunesmith.runs.layout import BEST, CHECKPOINTS, RESULTS
from tunesmith.setup.run_spec import RunSpec
from tunesmith.training.step import TrainState
from tunesmith.training.trainable import TrainableModel
from tunesmith.training.writers import Writers, reached

log = logging.getLogger(__name__)

_SAVE_SECONDS = 120
_SAVE_SHARE = 0.05  # of the run's time, at most, when `checkpoint_every` is left open


@dataclass(slots=True)
class Checkpointer:
    """Writes and restores checkpoints. All workers call it alike."""

    folder: RunFolder
    spec: RunSpec
    trainable: TrainableModel
    state: TrainState
    world: World
    _saved_step: int = 0
    _save_at: float | None = None

    def restore(self, checkpoint: Path) -> None:
        """Go on from a checkpoint."""
        if not self.trainable.adapter:  # which was read when the model was built
            self.trainable.restore(checkpoint / self._weights)
        if self.world.is_main and (checkpoint / BEST).exists():
            with storage.staged(self.folder.best) as copy:
                storage.link_all(checkpoint / BEST, copy)
        self.trainable.optimizer.restore(checkpoint)
        for name, value in checkpoints.read_state(checkpoint).items():
            setattr(self.state, name, value)
        self._saved_step = self.state.step
        self.spec.compute.backend.flush()
        log.info(f"Resuming after step {self.state.step}.")

    def is_due(self, is_last: bool) -> bool:
        """Whether to save after this step: by `checkpoint_every`, or else by the clock."""
        step, every = self.state.step, self.spec.settings.run.checkpoint_every
        if every is not None:
            return every > 0 and step % every == 0
        self._save_at = self._save_at or time.monotonic() + _SAVE_SECONDS
        return self.world.any(time.monotonic() >= self._save_at) or is_last

    def save_checkpoint(self) -> None:
        """Save the weights, the optimizer and the state, unless they are saved or not finite."""
        state, began = self.state, time.monotonic()
        if state.step == self._saved_step or not self.weights_are_finite():
            return
        state.peak_memory_bytes = self.peak_memory()
        self._write(self._write_checkpoint)
        if self.world.is_main:
            self.folder.send(self.spec.settings.run.keep_checkpoints)
        self._saved_step, now = state.step, time.monotonic()
        self._save_at = now + max(_SAVE_SECONDS, (now - began) / _SAVE_SHARE)

    def save_best(self) -> None:
        """Save the weights as the best so far. Each later checkpoint links to these files."""
        self._write(lambda run: self._write_weights(run and run / CHECKPOINTS / BEST))

    def go_back_to_best(self) -> bool:
        """Load the best weights, if they still exist, after saving the last as a checkpoint."""
        if not self.world.any(self.world.is_main and self.folder.best.exists()):
            return False
        self.save_checkpoint()
        best = reached(self.folder.best if self.world.is_main else None, self.world)
        if self.world.any(best is None):
            self.trainable.restore(self.folder.best, through=self.world)
        elif best:
            self.trainable.restore(best)
        self.world.barrier()  # rank 0 will delete the files
        self.spec.compute.backend.flush()
        return True

    def save_result(self) -> None:
        """Save the weights as the run's `adapter` or `model`."""
        self._write(lambda run: self._write_weights(run and run / self._weights))
        if self.world.is_main:
            storage.remove(self.folder.best)

    def weights_are_finite(self) -> bool:
        """Whether no trainable weight on any worker is NaN or infinite."""
        sums = (p.detach().sum() for p in self.trainable.optimizer.parameters.values())
        return not self.world.any(not torch.stack(list(sums)).isfinite().all())

    def peak_memory(self) -> int:
        """The most bytes that any worker has held, before a resume too."""
        (now,) = self.world.max(self.spec.compute.backend.peak_bytes())
        return max(int(now), self.state.peak_memory_bytes)

    @property
    def _weights(self) -> str:
        return RESULTS[self.spec.settings.model.method]

    def _write(self, write: Callable[[Path | None], None]) -> None:
        """Write into the run folder, and again if the folder was moved or deleted meanwhile."""
        where = self.folder.path if self.world.is_main else None
        try:
            write(where)
        except Exception:
            # Shards would have to be gathered again, and the other workers have gone on.
            if where is None or where == self.folder.path or self.spec.plan.levers.shard:
                raise
            write(self.folder.path)

    def _write_checkpoint(self, run: Path | None) -> None:
        step, keep = self.state.step, self.spec.settings.run.keep_checkpoints
        with checkpoints.saving(run / CHECKPOINTS, step, keep) if run else nullcontext() as staged:
            writers = self._writers(staged)
            self.trainable.save(writers.under(self._weights))
            self.trainable.optimizer.save(writers)
            if run and staged:
                storage.link_all(run / CHECKPOINTS / BEST, staged / BEST)
            checksums = writers.checksums()
            if staged:
                checkpoints.write_manifest(staged, asdict(self.state), checksums)

    def _write_weights(self, folder: Path | None) -> None:
        with storage.staged(folder) if folder else nullcontext() as staged:
            self.trainable.save(self._writers(staged))

    def _writers(self, staged: Path | None) -> Writers:
        """All workers if the trainable weights are sharded. Otherwise rank 0 has all it needs."""
        if largest := self.trainable.largest_sharded():
            # A step holds that weight whole, so a file of its size does not raise the peak.
            return Writers.sharing(staged, self.world, min(largest, storage.SHARD_BYTES))
        return Writers(staged)
