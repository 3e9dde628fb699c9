"""Launchers run the training loop on a run that is ready: in this process, or in workers.

Each has `load`, which may still refuse the run and writes nothing, and `launch`, which trains to
the end, from the folder's newest checkpoint if it has one.
"""

import socket
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from threading import Event

from tunesmith import storage
from tunesmith.backends.world import World
from tunesmith.config import RunSettings
from tunesmith.errors import Interrupted, ModelError, RunError, StorageError, TunesmithError
from tunesmith.evaluation.harness import OptionalTasks, load_tasks
from tunesmith.models.build import build_skeleton
from tunesmith.models.weights.files import WeightFiles
from tunesmith.runs.folder import RunFolder
from tunesmith.setup.resolve import reopen_run
from tunesmith.setup.run_spec import RemoteMachine, RunSpec
from tunesmith.training.oom import WorkerOOMError, after_worker_oom
from tunesmith.training.trainer import Trainer


class InProcessLauncher:
    """Trains in this process, alone."""

    remote_machine = None

    def load(self, folder: RunFolder, spec: RunSpec, tasks: OptionalTasks) -> None:
        self._trainer = Trainer(folder, spec, tasks)

    def launch(self, folder: RunFolder, spec: RunSpec) -> None:
        trainer = self._trainer
        del self._trainer  # so that the model is freed with the run
        trainer.plan.record_in(folder, spec.settings)
        folder.send(spec.settings.run.keep_checkpoints)
        with _uploading(folder):
            trainer.run()


class WorkersLauncher(ABC):
    """Trains in worker processes, each of which calls `run_worker` on the run folder."""

    remote_machine: RemoteMachine | None = None  # describes the workers' machine, if not this one
    can_restart = True

    def load(self, folder: RunFolder, spec: RunSpec, tasks: OptionalTasks) -> None:
        if not (self.remote_machine or spec.settings.model.from_scratch):
            WeightFiles(spec.base, build_skeleton(spec.base.config))  # downloads and checks them

    def launch(self, folder: RunFolder, spec: RunSpec) -> None:
        settings = spec.settings
        while True:
            folder.write_settings(settings)
            folder.send_and_wait()
            try:
                self.run_workers(folder, settings)
                break
            except WorkerOOMError:
                if not self.can_restart:
                    raise
            settings = after_worker_oom(spec, folder.fetch().read_settings())
        folder.fetch()

    @abstractmethod
    def run_workers(self, folder: RunFolder, settings: RunSettings) -> None:
        """Start the workers, and wait until they have finished the run."""


def run_worker(folder: RunFolder, settings: RunSettings, world: World, stop: Event) -> None:
    """One worker's part of a run. It always resumes the folder, also at the first step."""
    if world.is_main and folder.fetch().config.exists():
        storage.remove_partial(folder.checkpoints)  # what workers before these were writing
        folder.write_settings(settings)
        folder.send_and_wait()  # after a failure, it may have more than was uploaded
    world.barrier()
    with _failing_together(world):
        folder.fetch(exactly=True).read_settings()
    if folder.read_summary():
        return
    with folder.resumable(), folder.tracked():
        with _failing_together(world):
            spec = reopen_run(folder, settings.replace(devices=world.size))
            tasks = load_tasks(settings.evaluation)
        trainer = Trainer(folder, spec, tasks, world, stop)
        if world.is_main:
            trainer.plan.record_in(folder, settings)
        with _uploading(folder) if world.is_main else nullcontext():
            trainer.run()


@contextmanager
def _failing_together(world: World) -> Iterator[None]:
    """If the block raises on one worker, all raise its error, so that none is left waiting."""
    try:
        yield
    except TunesmithError as error:
        problem = f"Worker {world.rank} on {socket.gethostname()}: {error.problem}"
        remedy = error.remedy
        if isinstance(error, ModelError):
            remedy += " A local model must be at the same path on every host."
        world.gather([problem, remedy])
        raise type(error)(problem, remedy) from None
    if refusal := next(filter(None, world.gather(None)), None):
        raise RunError(*refusal)


@contextmanager
def _uploading(folder: RunFolder) -> Iterator[None]:
    """However the block ends, what has been saved is at the run's URL by then."""
    try:
        yield
    except (Exception, Interrupted):
        with suppress(StorageError):  # it has been warned of, and is not why the run stopped
            folder.send_and_wait()
        raise
    folder.send_and_wait()
