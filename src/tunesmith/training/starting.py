"""Starting a run and resuming one. All that can be refused is refused before the weights load."""

import logging
import shutil
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import replace
from pathlib import Path
from typing import Protocol

from tunesmith import storage
from tunesmith.config import MEMORY_OPTIONS, ResumeOptions, RunSettings, Settings, combine
from tunesmith.data import validation
from tunesmith.data.sources.find import (
    Data,
    Source,
    as_given,
    find_eval_sources,
    find_training_sources,
)
from tunesmith.data.sources.objects import MapRecord
from tunesmith.data.sources.streams import Stream
from tunesmith.data.store import TokenStore
from tunesmith.errors import ConfigError, DataError, Interrupted, RunError, StorageError
from tunesmith.evaluation.harness import load_tasks
from tunesmith.hardware import matmul
from tunesmith.hardware.devices import DTYPES, Compute, choose_device
from tunesmith.hardware.memory import CPU
from tunesmith.hardware.world import SINGLE, World
from tunesmith.models.build import build_skeleton
from tunesmith.models.targets import Target, find_target
from tunesmith.models.weights.files import WeightFiles
from tunesmith.runs import answers, checkpoints, run_log
from tunesmith.runs.folder import RunFolder, Summary
from tunesmith.setup import from_scratch
from tunesmith.setup.preprocessing import chat_format, unlearned_markers
from tunesmith.setup.resolve import portable
from tunesmith.setup.run_data import RunData
from tunesmith.setup.run_spec import RemoteMachine, RunSpec, complete, resolve_run
from tunesmith.training import evaluator
from tunesmith.training.announce import announce
from tunesmith.training.streaming import feeding
from tunesmith.training.trainer import Trainer

log = logging.getLogger(__name__)


class Launcher(Protocol):
    """Workers other than this process alone. Each calls `take_part` on a run that is ready."""

    @property
    def remote_machine(self) -> RemoteMachine | None: ...

    def run(self, folder: RunFolder, settings: RunSettings) -> None: ...


Hire = Callable[[Settings], AbstractContextManager[Launcher | None]]


def start(
    sources: list[Source],
    eval_sources: list[Source],
    asked: Settings,
    folder: RunFolder,
    overwrite: bool,
    open_launcher: Hire,
) -> Summary:
    again, stream = "then run the command again", sources[0].stream
    if stream and not asked.max_steps:
        raise ConfigError("A stream has no known end.", "Say how long to train with --max-steps.")
    asked = asked.model_copy(update={"stream": stream is not None})
    with run_log.keeping() as book, storage.explained(folder.name, again):
        folder.check_free(overwrite)
        with (
            folder.requested(_request(sources, eval_sources, asked)),
            open_launcher(asked) as launcher,
        ):
            folder.check_free(overwrite)  # another process may have finished here meanwhile
            tasks, remote_machine = load_tasks(asked), launcher.remote_machine if launcher else None
            spec = resolve_run(sources, eval_sources, asked, remote_machine)
            _check_start(spec, folder)
            if _finds_unlearned_markers(spec):
                spec = resolve_run(sources, eval_sources, asked, remote_machine)
                _check_start(spec, folder)
            questions = evaluator.questions_for(spec)
            announce(spec)
            spec = _with_revision(spec)
            if launcher and not (remote_machine or spec.settings.from_scratch):
                WeightFiles(spec.base, build_skeleton(spec.base.config))  # fetches and checks
            worker = launcher or Trainer(folder, spec, tasks)

            # An earlier run goes only now, when nothing is left that could refuse this one.
            folder.clear()
            book.write_to(folder.log)
            answers.write(folder.answers, questions)
            places = (folder.train_tokens, folder.eval_tokens)
            for store, place in zip(spec.data.stores, places, strict=False):
                with storage.staged(place) as copy:
                    store.copy_to(copy)
            if spec.settings.from_scratch:
                with storage.staged(folder.architecture) as copy:
                    shutil.copytree(spec.base.repository.folder, copy, dirs_exist_ok=True)
            with _resumable(folder):
                return _go(folder, spec, worker, stream)


def resume(
    folder: RunFolder,
    options: ResumeOptions,
    open_launcher: Hire,
    data: Data | None = None,
    map_record: MapRecord | None = None,
) -> Summary:
    """`data` is the stream that the run began with, if that came from Python."""
    if folder.fetch().is_ours and folder.request.exists():  # killed before it began
        asked = combine(folder.request, options.changes)
        sources = find_training_sources(asked.data, asked)
        eval_sources = find_eval_sources(asked.data, asked.eval_data, asked)
        return start(sources, eval_sources, asked, folder, True, open_launcher)
    settings = folder.read_settings()
    if summary := folder.read_summary():
        log.info(f"{folder.name} has already finished.")
        return summary
    changes = {
        name: value for name, value in options.changes.items() if value != getattr(settings, name)
    }
    settings = settings.model_copy(update=changes)
    with (
        run_log.keeping() as book,
        _resumable(folder),
        folder.locked(),
        open_launcher(settings) as launcher,
    ):
        book.write_to(folder.log)
        folder.sweep()
        stream = _stream_again(folder, settings, data, map_record)
        if not options.keep_data:
            _check_unchanged(_data_of(folder), folder)
        remote_machine = launcher.remote_machine if launcher else None
        spec = None if changes else _draft_again(folder, settings, remote_machine)
        # Other levers would change the rounding, so the frozen ones may use up the margin.
        if spec is None or spec.plan.peak_memory_bytes > spec.plan.budget_bytes:
            open_again = settings.model_copy(update=dict.fromkeys(MEMORY_OPTIONS))
            spec = _draft_again(folder, open_again, remote_machine)
            spec.plan.require_fit()
        announce(spec)
        return _go(folder, spec, launcher or _restored(folder, spec, SINGLE), stream)


def run_worker(
    folder: RunFolder, settings: RunSettings, world: World, stop: threading.Event
) -> Summary:
    """One worker's part, from the newest checkpoint. The settings already hold every lever."""
    if world.is_main and folder.fetch().config.exists():
        folder.write_settings(settings)
        folder.send_and_wait()  # after a failure, it may have more than was uploaded
    world.wait()
    if not folder.fetch(exactly=True).config.exists():
        raise RunError(
            f"Worker {world.rank} does not see {folder.name}.",
            "Name a folder that all hosts share with -o, or a URL such as s3://bucket/run.",
        )
    settings = settings.model_copy(update={"devices": world.size})
    if summary := folder.read_summary():
        return summary
    with _resumable(folder):
        session = _restored(folder, _draft_again(folder, settings, None), world)
        with _uploading(folder) if world.is_main else nullcontext():
            return session.run(stop)


def _go(
    folder: RunFolder, spec: RunSpec, worker: Launcher | Trainer, stream: Stream | None
) -> Summary:
    folder.write_settings(worker.settings if isinstance(worker, Trainer) else spec.settings)
    if isinstance(worker, Trainer):
        folder.send(spec.settings.keep_checkpoints)
        with _uploading(folder), feeding(folder, spec, stream):
            return worker.run(threading.Event())
    folder.send_and_wait()
    with feeding(folder, spec, stream):
        worker.run(folder, spec.settings)
    summary = folder.fetch().read_summary()
    assert summary
    return summary


@contextmanager
def _uploading(folder: RunFolder) -> Iterator[None]:
    """However it ends, what has been saved is at the run's URL by then."""
    try:
        yield
    except (Exception, Interrupted):
        with suppress(StorageError):  # it has been warned of, and is not why the run stopped
            folder.send_and_wait()
        raise
    folder.send_and_wait()


def _restored(folder: RunFolder, spec: RunSpec, world: World) -> Trainer:
    session = Trainer(folder, spec, load_tasks(spec.settings), world)
    if checkpoint := checkpoints.newest(folder.checkpoints):
        session.checkpointer.restore(checkpoint)
        log.info(f"Resuming after step {session.train_step.state.step}.")
    return session


def _data_of(folder: RunFolder) -> RunData:
    held_out = TokenStore(folder.eval_tokens) if folder.eval_tokens.exists() else None
    return RunData(TokenStore(folder.train_tokens), held_out)


def _draft_again(
    folder: RunFolder, settings: RunSettings, remote_machine: RemoteMachine | None
) -> RunSpec:
    data, target = _data_of(folder), _start_again(settings, folder)
    if remote_machine:
        compute, machine = Compute(CPU, "fp32"), remote_machine(settings, None)
        place = {"device": machine.kind, "matmul": machine.matmul}
    else:
        compute = _compute_again(settings)
        place = {"device": compute.device.type, "matmul": compute.matmul}
    chat = chat_format(target, data.train.recipe.template)
    return complete(
        settings.model_copy(update=place), target.base, chat, data, compute, remote_machine
    )


def _stream_again(
    folder: RunFolder, settings: RunSettings, data: Data | None, map_record: MapRecord | None
) -> Stream | None:
    if not settings.stream:
        if data is not None:
            raise ConfigError(f"{folder.name} has its own copy of the data.", "Leave `data` out.")
        return None
    if data is None and not settings.data:
        raise DataError(
            f"{folder.name} trains on a stream that came from Python.",
            f"Give the same one again: tunesmith.resume({folder.name!r}, data=stream)",
        )
    given = settings.data if data is None else data
    return find_training_sources(given, settings, map_record)[0].stream


def _with_revision(spec: RunSpec) -> RunSpec:
    if spec.settings.from_scratch:
        return spec
    pinned = spec.settings.model_copy(update={"revision": spec.base.revision()})
    return replace(spec, settings=pinned)


def _start_again(settings: RunSettings, folder: RunFolder) -> Target:
    if settings.from_scratch:
        return from_scratch.open_target(folder.architecture, settings)
    target = find_target(str(settings.model), settings.revision)
    if target.base.revision() != settings.revision:
        raise RunError(
            f"{settings.model} has changed since {folder.name} started.",
            "Restore that model, or start a new run.",
        )
    return target


def _finds_unlearned_markers(spec: RunSpec) -> bool:
    """The draft could not look at weights that it was not to download."""
    if spec.settings.from_scratch or spec.base.is_downloaded or not spec.data.train.has_chats:
        return False
    spec.base.weight_files()
    return bool(unlearned_markers(spec.base, spec.chat))


def _resumable(folder: RunFolder) -> AbstractContextManager[None]:
    return storage.explained(folder.name, f"then go on with `tunesmith resume {folder.name}`")


def _request(sources: list[Source], eval_sources: list[Source], asked: Settings) -> Settings | None:
    """The command, in a form that works from any folder. Records from Python have none."""
    data, eval_data = as_given(sources), as_given(eval_sources)
    if data is None or (eval_sources and eval_data is None):
        return None
    return portable(asked).model_copy(update={"data": data, "eval_data": eval_data})


def _check_start(spec: RunSpec, folder: RunFolder) -> None:
    inputs = [spec.base.name, *(report.path for s in spec.data.stores for report in s.files)]
    inputs += [*(spec.settings.data or ()), *(spec.settings.eval_data or ())]
    if doomed := next((name for name in inputs if name and folder.would_replace(Path(name))), None):
        raise RunError(
            f"{doomed} is inside {folder.name}, and the new run would replace it.",
            "Name another folder with -o.",
        )
    spec.plan.require_fit()
    remedy = "Free some space, name another disk with -o, or use --checkpoint-every 0."
    storage.require_space(folder.path, spec.plan.disk_bytes["run"], "The run", remedy)


def _compute_again(settings: RunSettings) -> Compute:
    """As the run was frozen, but with the default matmul if that one does not work here."""
    place = choose_device(settings.device)
    works = settings.matmul in matmul.rates(place, DTYPES[settings.precision])
    return Compute(place, settings.precision, settings.matmul if works else "torch")


def _check_unchanged(data: RunData, folder: RunFolder) -> None:
    if changed := [name for store in data.stores for name in validation.changed_files(store)]:
        raise DataError(
            f"{', '.join(changed)} has changed since {folder.name} started.",
            "To finish on the data as it was, add --keep-data. To train on it as it is now, "
            "start a new run.",
        )
