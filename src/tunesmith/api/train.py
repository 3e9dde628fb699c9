"""`train`: a new run, from the arguments to a folder that holds all that resuming needs."""

import os
import shutil
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Unpack

from tunesmith import distributed, remote, storage
from tunesmith.api.arguments import (
    check_named_files,
    placement_of,
    settings_of,
    sources_of,
    split_callables,
)
from tunesmith.api.load import Run
from tunesmith.config import Settings
from tunesmith.config.keywords import TrainKeywords
from tunesmith.config.objective import is_a_url
from tunesmith.data.sources.find import Data, PathLike, as_given
from tunesmith.data.sources.source import MapRecord, Source
from tunesmith.data.tokenize.preparing import permissions_for
from tunesmith.errors import ConfigError, RunError
from tunesmith.evaluation.metrics import Metric
from tunesmith.models.sources import ModelSource
from tunesmith.reports import terminal
from tunesmith.runs import answers, run_log, trust
from tunesmith.runs.folder import RunFolder, require_finished
from tunesmith.runs.layout import OURS
from tunesmith.setup import paths

if TYPE_CHECKING:
    from tunesmith.setup.run_spec import RemoteMachine, RunSpec


@terminal.showing()
def train(
    model: PathLike | None = None,
    data: Data | None = None,
    *,
    output: PathLike | None = None,
    eval_data: Data | None = None,
    config: PathLike | None = None,
    overwrite: bool = False,
    trust_config: bool = False,
    map_record: MapRecord | None = None,
    **options: Unpack[TrainKeywords],
) -> Run:
    """Fine-tune `model` on `data`: files, folders, a dataset, a data frame or records.

    `options` are those of `tunesmith train --help`, and beat the `config` file's. `map_record`
    turns each record into one or more of a known format, or into None to leave it out.
    `trust_config` lets a config file name code to run, and servers to send data to.
    """
    given, callables = split_callables({**options, "output": output})
    asked = settings_of(model, config, given, trust_config)
    asked = asked.replace(devices=distributed.count(asked.parallel.devices))
    folder = output_folder(asked)
    if distributed.follows():
        from tunesmith.distributed import torchrun

        return Run(*torchrun.follow(), **placement_of(asked))
    with distributed.leading(folder), run_log.keeping() as messages:
        sources, eval_sources, asked = sources_of(data, eval_data, asked, map_record)
        run = NewRun(folder, asked, sources, eval_sources, overwrite)
        from tunesmith.api.launch import launch

        placement = placement_of(asked)
        return Run(folder, launch(run, callables, messages), **placement)


class NewRun:
    """A run that has yet to begin. Its steps are those of `PendingRun`."""

    def __init__(
        self,
        folder: RunFolder,
        settings: Settings,
        sources: list[Source],
        eval_sources: list[Source],
        overwrite: bool,
    ) -> None:
        check_inputs(folder, settings, [*sources, *eval_sources])
        check_named_files(settings)
        with storage.explained(folder.name, "then run the command again"):
            folder.check_free(overwrite)
        self.folder, self.settings, self.stream = folder, settings, sources[0].stream
        self.permissions = permissions(folder, settings, [*sources, *eval_sources])
        self._sources, self._eval_sources, self._overwrite = sources, eval_sources, overwrite
        if self.stream and not settings.optimizer.max_steps:
            raise ConfigError(
                "A stream has no known end.", "Say how long to train with --max-steps."
            )

    @contextmanager
    def locked(self) -> Iterator[None]:
        data, eval_data = as_given(self._sources), as_given(self._eval_sources)
        request = None  # records from Python cannot be named in a file
        if data and (eval_data or not self._eval_sources):
            request = paths.portable(self.settings).replace(data=data, eval_data=eval_data)
        with (
            storage.explained(self.folder.name, "then run the command again"),
            self.folder.claimed(self._overwrite, request),
        ):
            yield

    def resolve(self, remote: "RemoteMachine | None", own_metric: Metric | None) -> "RunSpec":
        from tunesmith.evaluation.questions import questions_for
        from tunesmith.setup.resolve import resolve_run
        from tunesmith.synthesis import answering

        folder, inputs = self.folder, (self.settings, self._sources, self._eval_sources)
        if answering.is_needed(self.settings, self._sources):
            with folder.protected(self.permissions):
                inputs = answering.with_answers(*inputs, folder.lessons)
        spec = resolve_run(*inputs, remote, self._check_room)
        self.permissions &= permissions_for([], folder.path, *spec.data.stores)
        self._questions = questions_for(spec, own_metric)
        return spec

    def commit(self, spec: "RunSpec") -> None:
        """Replace any earlier run with a folder that depends on neither the data nor the cache."""
        from tunesmith.exporters.metadata import Metadata
        from tunesmith.models.adapters import lora

        folder = self.folder
        folder.clear()
        trust.record_own(folder.path, spec.settings)
        answers.write(folder.answers, self._questions)
        spec.data.save(folder)
        if spec.settings.model.from_scratch:
            with storage.staged(folder.architecture) as copy:
                shutil.copytree(spec.base.repository.folder, copy, dirs_exist_ok=True)
        if spec.initial_adapter:
            with storage.staged(folder.initial_adapter) as copy:
                lora.continued(spec.initial_adapter, spec.base, spec.settings).save(copy)
                Metadata(spec.base, spec.chat, spec.is_a_chat_model).write_for_adapter(copy)

    def _check_room(self, spec: "RunSpec") -> None:
        """Raise unless the run fits in memory and on the disk, and spares its base and images."""
        reports = [report for store in spec.data.stores for report in store.files]
        images = [path for report in reports for path in report.image_files]
        _refuse_to_replace(self.folder, [*_files_of(spec.base), *images])
        spec.plan.require_fit()
        remedy = "Free some space, name another disk with -o, or use --checkpoint-every 0."
        storage.require_space(self.folder.path, spec.plan.disk_bytes["run"], "The run", remedy)


def output_folder(asked: Settings) -> RunFolder:
    """The folder that `output` names, or else a new one under `runs`."""
    return RunFolder(asked.run.output or Path("runs", time.strftime("%Y-%m-%d-%H%M%S")))


def permissions(folder: RunFolder, asked: Settings, sources: list[Source]) -> int:
    """The most permissions that the run may have, to be no more open than what it quotes."""
    questions = paths.named(asked, ("questions", "other_questions", "passages"))
    return permissions_for(sources, folder.path) & storage.permissions_of(questions, folder.path)


def check_inputs(folder: RunFolder, asked: Settings, sources: list[Source]) -> None:
    """Raise if a model that the run needs is unfinished, or the run would replace what it needs."""
    teacher = asked.objective.teacher
    is_a_server = bool(teacher and is_a_url(teacher))
    models = paths.named(asked, ("model", "initial_adapter", *([] if is_a_server else ["teacher"])))
    data = [name for source in sources for name in (source.name, source.path)]
    _refuse_to_replace(folder, [*paths.named(asked), asked.data.chat_template, *data])
    for name in filter(folder.is_named, [*models, *paths.named(asked, ["tokenizer"])]):
        raise _would_replace(name, folder)
    if is_a_server or (teacher and asked.objective.teacher_writes):  # into `lessons`
        for source in sources:
            if source.path and Path(source.path).resolve().parent == folder.lessons.resolve():
                raise _would_replace(source.path, folder)
    for name in models:
        require_finished(name)
    if teacher and not is_a_server and folder.config.exists():
        from tunesmith.training.teacher import open_teacher

        _refuse_to_replace(folder, _files_of(open_teacher(teacher).base))


def _files_of(model: ModelSource) -> list[str]:
    """A model's folder, and the files in it, since those may be links to another."""
    folder = model.repository.folder
    return [str(path) for path in (folder, *folder.iterdir())]


def _refuse_to_replace(folder: RunFolder, names: Iterable[str | None]) -> None:
    if folder.is_remote or storage.contents(folder.path).intersection(OURS):
        for name in filter(None, names):
            exists = remote.is_url(name) or os.path.exists(Path(name).expanduser())  # noqa: PTH110
            if exists and folder.would_replace(name):
                raise _would_replace(name, folder)


def _would_replace(name: str, folder: RunFolder) -> RunError:
    return RunError(
        f"The new run needs {name}, and would replace it by writing to {folder.name}.",
        "Name another folder with -o.",
    )
