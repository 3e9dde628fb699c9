"""The memory plan that is in force, and how it tightens when training runs out of memory (OOM)."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, replace
from typing import TypeVar

from tunesmith.backends import memory
from tunesmith.backends.cpu.matmul import give_up_onednn
from tunesmith.data.batching.packing import Packer
from tunesmith.errors import FitError
from tunesmith.memory import estimate, search
from tunesmith.memory.plan import cache_limit
from tunesmith.runs.folder import RunFolder
from tunesmith.setup.run_spec import RunSpec
from tunesmith.shell import as_flag
from tunesmith.training.trainable import TrainableModel

log = logging.getLogger(__name__)

T = TypeVar("T")


class LivePlan:
    """The one owner of a running job's memory plan.

    The weights' placement, the pack size and the saved settings all follow from the plan, so ask
    for them each time and keep no copy. Work that can be repeated goes through `fitted`.
    """

    def __init__(self, spec: RunSpec, trainable: TrainableModel, packer: Packer) -> None:
        """Load the weights and make the optimizer's state."""
        self.current = spec.plan
        self._spec, self._trainable, self._packer = spec, trainable, packer
        self._folder: RunFolder | None = None
        self._put_in_force()

    @property
    def packer(self) -> Packer:
        """The packer for the pack size in force."""
        return self._packer.limited_to(self.current.levers.pack_tokens)

    def breakdown(self) -> dict[str, int]:
        """The bytes planned for weights, gradients, activations and the rest in a step."""
        plan = self.current
        return asdict(estimate.training(self._spec.job, plan.levers, plan.keep_pages))

    def record_in(self, folder: RunFolder) -> None:
        """Write the settings into the run folder, now and whenever the plan changes."""
        self._folder = folder
        folder.write_settings(self._spec.settings.replace(**asdict(self.current.levers)))

    def fitted(self, work: Callable[[Packer], T]) -> T:
        """The result of `work`, under a tighter plan for as long as memory runs out."""
        while True:
            with self.catching_oom():
                return work(self.packer)
            self.recover()

    def recover(self) -> None:
        """Go on under a tighter plan. Call it after `catching_oom`, which frees the failed work."""
        self._tighten()
        self._put_in_force()

    def trim_allocator(self) -> None:
        """Hand cached memory back, if the process has drifted well past the plan."""
        backend = self._spec.compute.backend
        # Packs of many sizes make glibc's heap grow slowly.
        if backend.is_host and backend.held_bytes() > cache_limit(self.current):
            backend.empty_cache()

    def _put_in_force(self) -> None:
        while True:
            with self.catching_oom():
                options = self.current.levers
                memory.keep_freed_pages(False)
                self._trainable.place(options, self._spec.job.full_pack(options))
                self._trainable.placement.cache_limit = cache_limit(self.current)
                memory.keep_freed_pages(self.current.keep_pages)
                self._spec.compute.backend.flush()
                break
            self._tighten()
        if self._folder:
            self.record_in(self._folder)

    @contextmanager
    def catching_oom(self) -> Iterator[None]:
        """Swallow an OOM error in the block, so that the code after it can try again."""
        try:
            yield
        except Exception as error:
            if not memory.is_out_of_memory(error):
                raise
            if self._spec.job.workers > 1:  # the others are halfway through a step
                raise FitError(
                    "A worker ran out of memory.",
                    "Go on with `tunesmith resume` and a lower --memory, or more --devices.",
                ) from None
            if give_up_onednn(error):
                log.warning("oneDNN is now off, which is slower. Resuming turns it on again.")

    def _tighten(self) -> None:
        self._spec.compute.backend.release(after_failure=True)
        job, options = self._spec.job, self.current.levers
        pinned = {name: getattr(options, name) for name in self._spec.pinned}
        if (tighter := search.tighten(job, options, pinned)) is None:
            raise self._cannot_fit(is_pinned=search.tighten(job, options, {}) is not None)
        peak = search.peak(job, tighter)
        self.current = replace(
            self.current, levers=tighter, keep_pages=False, peak_memory_bytes=peak
        )
        log.warning(
            f"Out of memory. Going on, to the same result, with {self.current.describe_levers()}."
        )

    def _cannot_fit(self, is_pinned: bool) -> FitError:
        if is_pinned:
            flags = ", ".join(map(as_flag, self._spec.pinned))
            return FitError(
                f"Training ran out of memory, and what would help is fixed by {flags}.",
                "Train again without that, or go on with `tunesmith resume` and a lower --memory, "
                "which plans every memory option anew.",
            )
        return FitError(
            "Training ran out of memory, with every option in use that leaves the result alone.",
            "Close other programs and resume, or train with a smaller --max-length.",
        )
