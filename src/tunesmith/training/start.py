"""Starting a new run in its folder. All that can be refused is refused before the weights load."""

import os
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from tunesmith import remote, storage
from tunesmith.config import Settings, read_yaml
from tunesmith.data.batching.ordering import Subset
from tunesmith.data.sources.find import Source, as_given
from tunesmith.data.store import TokenStore
from tunesmith.data.tokenize.preparing import permissions_for
from tunesmith.errors import ConfigError, RunError
from tunesmith.evaluation.rewards import RewardFunction, Rewards
from tunesmith.exporters.metadata import Metadata
from tunesmith.models.adapters import lora
from tunesmith.models.sources import ModelSource
from tunesmith.models.targets import find_target
from tunesmith.runs import answers, run_log, trust
from tunesmith.runs.answers import Answer
from tunesmith.runs.folder import RunFolder, require_finished
from tunesmith.runs.layout import EARLIER, OURS
from tunesmith.setup import from_scratch
from tunesmith.setup.resolve import portable
from tunesmith.setup.run_spec import RunSpec
from tunesmith.training import callbacks, teacher


@contextmanager
def new_run(
    folder: RunFolder,
    asked: Settings,
    sources: list[Source],
    eval_sources: list[Source],
    overwrite: bool,
) -> Iterator[run_log.RunLog]:
    """Lock the folder for a new run, and note the request so that `resume` can repeat it."""
    if sources[0].stream and not asked.optimizer.max_steps:
        raise ConfigError("A stream has no known end.", "Say how long to train with --max-steps.")
    with run_log.keeping() as log, storage.explained(folder.name, "then run the command again"):
        folder.check_free(overwrite)
        with folder.requested(_request(asked, sources, eval_sources)):
            folder.check_free(overwrite)  # another process may have finished here meanwhile
            yield log


def with_the_same_start(asked: Settings, config: Path) -> Settings:
    """The settings of a run's config, with the very adapter that the run began from.

    The run that this adapter came from may since have been lengthened, replaced or deleted.
    """
    copy, named = RunFolder(config.parent).initial_adapter, Path(asked.model.initial_adapter or "")
    is_local_start = copy.is_dir() and named.is_absolute()
    if not (is_local_start and str(named) == read_yaml(config).get("initial_adapter")):
        return asked
    wanted = find_target(str(copy)).identity
    for path in (named, *named.parent.glob(f"{EARLIER}*")):
        if (path / lora.CONFIG).exists() and find_target(str(path)).identity == wanted:
            return asked.replace(initial_adapter=str(path))
    return asked.replace(initial_adapter=str(copy))


def check_inputs(
    folder: RunFolder, asked: Settings, sources: list[Source], local_teacher: str | None
) -> None:
    """Raise if a model that the run needs is unfinished, or the run would replace what it needs."""
    model = None if from_scratch.named_size(asked) else asked.model.name
    models = [name for name in (model, asked.model.initial_adapter, local_teacher) if name]
    functions = [
        asked.evaluation.metric,
        *(asked.objective.reward or ()),
        *(asked.run.callbacks or ()),
    ]
    files = [asked.data.chat_template, asked.evaluation.task_folder, *_question_files(asked)]
    files += [function.rpartition(":")[0] for function in functions if function]
    files += [task.partition("=")[2] for task in asked.evaluation.tasks or ()]
    files += [name for source in sources for name in (source.name, source.path)]
    _refuse_to_replace(folder, [*models, asked.model.tokenizer, *files])
    if own := next(filter(folder.is_named, filter(None, [*models, asked.model.tokenizer])), None):
        raise _replaced(own, folder)
    if asked.objective.teacher and (
        asked.objective.teacher_writes or not local_teacher
    ):  # its answers go to `lessons`
        for path in filter(None, (source.path for source in sources)):
            if Path(path).resolve().parent == folder.lessons.resolve():
                raise _replaced(path, folder)
    for name in models:
        require_finished(name)
    if local_teacher and folder.config.exists():
        _refuse_to_replace(folder, _files_of(teacher.open_teacher(local_teacher).base))


def check_room(folder: RunFolder, spec: RunSpec) -> None:
    """Raise unless the run fits in memory and on the disk, and would leave its base and images."""
    reports = [report for store in spec.data.stores for report in store.files]
    images = [path for report in reports for path in report.image_files]
    _refuse_to_replace(folder, [*_files_of(spec.base), *images])
    spec.plan.require_fit()
    remedy = "Free some space, name another disk with -o, or use --checkpoint-every 0."
    storage.require_space(folder.path, spec.plan.disk_bytes["run"], "The run", remedy)


def permissions(
    folder: RunFolder, asked: Settings, sources: list[Source], *stores: TokenStore
) -> int:
    """The most permissions that the run may have, to be no more open than what it quotes."""
    of_data = permissions_for(sources, folder.path, *stores)
    return of_data & storage.permissions_of(_question_files(asked), folder.path)


def with_rewards(spec: RunSpec, functions: Sequence[RewardFunction]) -> RunSpec:
    """The spec with the rewards that came from Python. Raises if a reward cannot score the data."""
    if not (settings := spec.settings).objective.reward:
        return spec
    if functions and (settings.parallel.devices > 1 or settings.parallel.ray):
        raise ConfigError(
            "A reward that is a callable cannot reach other workers.",
            "Put it in a file, and name it as reward='FILE.py:FUNCTION'.",
        )
    rewards = Rewards(
        settings.objective.reward, functions, spec.chat, settings.objective.reward_timeout
    )
    for store in spec.data.stores:
        rewards.check(Subset.whole(store))
    if settings.objective.check_reward and not spec.has_begun:
        rewards.check_direction(Subset.whole(spec.data.train), spec.batches.steps)
    return replace(spec, reward_functions=functions)


def with_callbacks(spec: RunSpec, functions: Sequence[callbacks.Callback]) -> RunSpec:
    """The spec with the callbacks that came from Python. Raises if one cannot be called."""
    if functions and (spec.settings.parallel.devices > 1 or spec.settings.parallel.ray):
        raise ConfigError(
            "A callback that is a callable cannot reach other workers.",
            "Put it in a file, and name it as callbacks='FILE.py:FUNCTION'.",
        )
    callbacks.functions_of(spec := replace(spec, callbacks=functions))
    return spec


def fill_folder(folder: RunFolder, spec: RunSpec, questions: list[Answer]) -> None:
    """Write all that resuming will need, so that the run depends on neither data nor cache."""
    trust.record_own(folder.path, spec.settings)
    answers.write(folder.answers, questions)
    places = (folder.train_tokens, folder.eval_tokens)
    for store, place in zip(spec.data.stores, places, strict=False):
        with storage.staged(place) as copy:
            store.copy_to(copy)
    if len(spec.data.seen):
        folder.seen.write_bytes(spec.data.seen.astype("<u8").tobytes())
    if spec.settings.model.from_scratch:
        with storage.staged(folder.architecture) as copy:
            shutil.copytree(spec.base.repository.folder, copy, dirs_exist_ok=True)
    if spec.initial_adapter:
        with storage.staged(folder.initial_adapter) as copy:
            lora.continued(spec.initial_adapter, spec.base, spec.settings).save(copy)
            Metadata(spec.base, spec.chat, spec.is_a_chat_model).write_for_adapter(copy)
    folder.write_pinned(spec.pinned)


def _question_files(asked: Settings) -> list[str]:
    return [
        *(asked.evaluation.questions or ()),
        *(asked.evaluation.other_questions or ()),
        *(asked.evaluation.passages or ()),
    ]


def _files_of(model: ModelSource) -> list[str]:
    """A model's folder, and the files in it, since those may be links to another."""
    folder = model.repository.folder
    return [str(path) for path in (folder, *folder.iterdir())]


def _refuse_to_replace(folder: RunFolder, names: Sequence[str | None]) -> None:
    if not (folder.is_remote or storage.contents(folder.path).intersection(OURS)):
        return
    for name in filter(None, names):
        is_there = remote.is_url(name) or os.path.exists(Path(name).expanduser())  # noqa: PTH110
        if is_there and folder.would_replace(name):
            raise _replaced(name, folder)


def _replaced(name: str, folder: RunFolder) -> RunError:
    return RunError(
        f"The new run needs {name}, and would replace it by writing to {folder.name}.",
        "Name another folder with -o.",
    )


def _request(asked: Settings, sources: list[Source], eval_sources: list[Source]) -> Settings | None:
    """The command, in a form that works from any folder. Records from Python have none."""
    data, eval_data = as_given(sources), as_given(eval_sources)
    if data is None or (eval_sources and eval_data is None):
        return None
    return portable(asked).replace(data=data, eval_data=eval_data)
