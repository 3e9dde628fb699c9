"""Launchers: who runs the training loop on a run that is ready. This process is one of them."""

import socket
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from threading import Event
from typing import TYPE_CHECKING

from tunesmith.backends.world import World
from tunesmith.config import RunSettings
from tunesmith.data.sources.streams import Stream
from tunesmith.errors import Interrupted, ModelError, RunError, StorageError, TunesmithError
from tunesmith.evaluation.harness import load_tasks
from tunesmith.models.build import build_skeleton
from tunesmith.models.weights.files import WeightFiles
from tunesmith.runs.folder import RunFolder, Summary
from tunesmith.setup.machine import RemoteMachine
from tunesmith.setup.run_spec import RunSpec
from tunesmith.training import resume
from tunesmith.training.streaming import feeding
from tunesmith.training.trainer import Trainer

if TYPE_CHECKING:
    from tunesmith.evaluation.harness.tasks import Tasks


class Launcher(ABC):
    """Runs the Trainer somewhere. `load` may still refuse the run; `launch` then does it."""

    remote_machine: RemoteMachine | None = None  # where the workers are, if not here

    @abstractmethod
    def load(self, folder: RunFolder, spec: RunSpec, tasks: "Tasks | None") -> None:
        """Load or check the weights, without writing to the folder."""

    @abstractmethod
    def launch(self, folder: RunFolder, spec: RunSpec, stream: Stream | None) -> Summary:
        """Train to the end, from the folder's newest checkpoint if it has one."""


class InProcessLauncher(Launcher):
    """Trains in this process, alone."""

    def load(self, folder: RunFolder, spec: RunSpec, tasks: "Tasks | None") -> None:
        self._trainer = Trainer(folder, spec, tasks)

    def launch(self, folder: RunFolder, spec: RunSpec, stream: Stream | None) -> Summary:
        trainer = self._trainer
        del self._trainer  # so that the model is freed with the run
        with folder.resumable():
            trainer.plan.record_in(folder)
            folder.send(spec.settings.run.keep_checkpoints)
            with _uploading(folder), feeding(folder, spec, stream):
                return trainer.run()


class WorkersLauncher(Launcher):
    """Trains in worker processes, each of which calls `run_worker` on the run folder."""

    def load(self, folder: RunFolder, spec: RunSpec, tasks: "Tasks | None") -> None:
        if not (self.remote_machine or spec.settings.model.from_scratch):
            WeightFiles(spec.base, build_skeleton(spec.base.config))  # downloads and checks them

    def launch(self, folder: RunFolder, spec: RunSpec, stream: Stream | None) -> Summary:
        with folder.resumable():
            folder.write_settings(spec.settings)
            folder.send_and_wait()
            with feeding(folder, spec, stream):
                self.run_workers(folder, spec.settings)
            summary = folder.fetch().read_summary()
        assert summary
        return summary

    @abstractmethod
    def run_workers(self, folder: RunFolder, settings: RunSettings) -> None:
        """Start the workers, and wait until they have finished the run."""


def run_worker(folder: RunFolder, settings: RunSettings, world: World, stop: Event) -> Summary:
    """One worker's part of a run. It always resumes the folder, also at the first step."""
    if world.is_main and folder.fetch().config.exists():
        folder.write_settings(settings)
        folder.send_and_wait()  # after a failure, it may have more than was uploaded
    world.wait()
    with _on_every_worker(world):
        folder.fetch(exactly=True).check_started()
    if summary := folder.read_summary():
        return summary
    settings = settings.replace(devices=world.size)
    with folder.resumable(), folder.tracked():
        with _on_every_worker(world):
            spec, tasks = resume.reopen(folder, settings, None), load_tasks(settings.evaluation)
        trainer = Trainer(folder, spec, tasks, world, stop)
        world.begin_work(spec.compute.device)
        if world.size == 1:  # only a lone worker can change its plan
            trainer.plan.record_in(folder)
        with _uploading(folder) if world.is_main else nullcontext():
            return trainer.run()


@contextmanager
def _on_every_worker(world: World) -> Iterator[None]:
    """If one worker refuses the block, all raise its error, and none is left waiting."""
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
