"""The memory plan that is in force, and how it tightens when training runs out of memory (OOM)."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, replace
from typing import TypeVar

from tunesmith.backends import memory
from tunesmith.backends.cpu.matmul import give_up_onednn
from tunesmith.backends.world import PeerOOMError
from tunesmith.config import MEMORY_OPTIONS, MemoryOptions, RunSettings
from tunesmith.data.batching.packing import Packer
from tunesmith.errors import FitError
from tunesmith.memory import estimate, search
from tunesmith.memory.plan import Plan, cache_limit
from tunesmith.runs.folder import RunFolder
from tunesmith.setup.run_spec import RunSpec
from tunesmith.shell import as_flag
from tunesmith.training.trainable import TrainableModel

log = logging.getLogger(__name__)

T = TypeVar("T")


class WorkerOOMError(FitError):
    """Memory has run out, and the workers can go on only if they are started under another plan."""

    def __init__(self, *_: str) -> None:
        super().__init__(
            "A worker ran out of memory.",
            "Go on with `tunesmith resume` and a lower --memory, or more --devices.",
        )


class LivePlan:
    """The one owner of a running job's memory plan.

    The weights' placement, the pack size and the saved settings all follow from the plan, so ask
    for them each time and keep no copy. Work that can be repeated goes through `fitted`.
    Every worker has one, and they all tighten together.
    """

    def __init__(self, spec: RunSpec, trainable: TrainableModel, packer: Packer) -> None:
        """Load the weights and make the optimizer's state."""
        self.current = spec.plan
        self._spec, self._trainable, self._packer = spec, trainable, packer
        self._world = packer.world
        self._record: tuple[RunFolder, RunSettings] | None = None
        self._put_in_force()

    @property
    def packer(self) -> Packer:
        """The packer for the pack size in force."""
        return self._packer.limited_to(self.current.levers.pack_tokens)

    def breakdown(self) -> dict[str, int]:
        """The bytes planned for weights, gradients, activations and the rest in a step."""
        plan = self.current
        return asdict(estimate.training(self._spec.job, plan.levers, plan.keep_pages))

    def record_in(self, folder: RunFolder, settings: RunSettings) -> None:
        """Write the settings with the plan into the run folder, now and whenever it changes."""
        self._record = folder, settings
        folder.write_settings(settings.replace(**asdict(self.current.levers)))

    def fitted(self, work: Callable[[Packer], T]) -> T:
        """The result of `work`, under a tighter plan for as long as any worker runs out."""
        while True:
            with self.catching_oom():
                result = work(self.packer)
                self._world.barrier()  # another worker may yet run out
                return result
            self.recover()

    def recover(self) -> None:
        """Put a tighter plan in force. Leave `catching_oom` first, to free the failed work."""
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
                self._world.barrier()
                break
            self._tighten()
        if self._record:
            self.record_in(*self._record)

    @contextmanager
    def catching_oom(self) -> Iterator[None]:
        """Swallow any worker's OOM error in the block, which must end with a barrier."""
        try:
            yield
        except PeerOOMError:
            pass
        except Exception as error:
            if not memory.is_out_of_memory(error):
                raise
            if self._spec.job.workers > 1 and self.current.levers.shard:
                raise WorkerOOMError from None  # FSDP's collectives have no roll call
            self._world.report_oom()
            if give_up_onednn(error):
                log.warning("oneDNN is now off, which is slower. Resuming turns it on again.")

    def _tighten(self) -> None:
        spec, options = self._spec, self.current.levers
        spec.compute.backend.release(after_failure=True)
        # Weights that have been loaded cannot be sharded.
        own = search.tighten(spec.job, options, _pins(spec, options) | {"shard": options.shard})
        # Each worker has measured its own machine, and might choose otherwise.
        if not (tighter := self._world.broadcast(own and asdict(own))):
            raise WorkerOOMError if self._world.size > 1 else _cannot_fit(spec, options)
        self.current = _changed_plan(spec, MemoryOptions(**tighter), "Going on")


def after_worker_oom(spec: RunSpec, settings: RunSettings) -> RunSettings:
    """The settings with which to start the workers again, after they ran out under these."""
    options = MemoryOptions(**settings.memory.model_dump(include=MEMORY_OPTIONS))
    if not (tighter := search.tighten(spec.job, options, _pins(spec, options))):
        raise _cannot_fit(spec, options)
    plan = _changed_plan(spec, tighter, "Starting the workers again from the last checkpoint")
    return settings.replace(**asdict(plan.levers))


def _pins(spec: RunSpec, options: MemoryOptions) -> dict[str, object]:
    return {name: getattr(options, name) for name in spec.pinned}


def _changed_plan(spec: RunSpec, options: MemoryOptions, action: str) -> Plan:
    """The run's plan with other options, of which the user is told."""
    peak = search.peak(spec.job, options)
    plan = replace(spec.plan, levers=options, keep_pages=False, peak_memory_bytes=peak)
    log.warning(f"Out of memory. {action}, to the same result, with {plan.describe_levers()}.")
    return plan


def _cannot_fit(spec: RunSpec, options: MemoryOptions) -> FitError:
    if search.tighten(spec.job, options, {}):
        flags = ", ".join(map(as_flag, spec.pinned))
        return FitError(
            f"Training ran out of memory, and what would help is fixed by {flags}.",
            "Train again without that, or go on with `tunesmith resume` and a lower --memory, "
            "which plans every memory option anew.",
        )
    return FitError(
        "Training ran out of memory, with every option in use that leaves the result alone.",
        "Close other programs and resume, or train with a smaller --max-length.",
    )
