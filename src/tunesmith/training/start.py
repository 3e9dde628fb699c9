"""Starting a new run in its folder. All that can be refused is refused before the weights load."""

import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from tunesmith import storage
from tunesmith.config import Settings
from tunesmith.data.batching.ordering import Subset
from tunesmith.data.sources.find import Source, as_given
from tunesmith.errors import ConfigError, RunError
from tunesmith.evaluation.rewards import RewardFunction, Rewards
from tunesmith.export.metadata import Metadata
from tunesmith.models.adapters import lora
from tunesmith.runs import answers, run_log
from tunesmith.runs.answers import Answer
from tunesmith.runs.folder import RunFolder
from tunesmith.setup.resolve import portable
from tunesmith.setup.run_spec import RunSpec
from tunesmith.training import callbacks


@contextmanager
def new_run(
    folder: RunFolder,
    asked: Settings,
    sources: list[Source],
    eval_sources: list[Source],
    overwrite: bool,
) -> Iterator[run_log.RunLog]:
    """Lock the folder for a new run, and note the request so that `resume` can repeat it."""
    if sources[0].stream and not asked.max_steps:
        raise ConfigError("A stream has no known end.", "Say how long to train with --max-steps.")
    with run_log.keeping() as log, storage.explained(folder.name, "then run the command again"):
        folder.check_free(overwrite)
        with folder.requested(_request(asked, sources, eval_sources)):
            folder.check_free(overwrite)  # another process may have finished here meanwhile
            yield log


def check_room(folder: RunFolder, spec: RunSpec) -> None:
    """Raise unless the run fits in memory and on the disk, and would replace none of its inputs."""
    inputs = [spec.base.name, *(report.path for s in spec.data.stores for report in s.files)]
    inputs += [*(spec.settings.data or ()), *(spec.settings.eval_data or ())]
    inputs += [spec.settings.initial_adapter]
    if doomed := next((name for name in inputs if name and folder.would_replace(Path(name))), None):
        raise RunError(
            f"{doomed} is inside {folder.name}, and the new run would replace it.",
            "Name another folder with -o.",
        )
    spec.plan.require_fit()
    remedy = "Free some space, name another disk with -o, or use --checkpoint-every 0."
    storage.require_space(folder.path, spec.plan.disk_bytes["run"], "The run", remedy)


def with_rewards(spec: RunSpec, functions: Sequence[RewardFunction]) -> RunSpec:
    """The spec with the rewards that came from Python. Raises if a reward cannot score the data."""
    if not (settings := spec.settings).reward:
        return spec
    if functions and (settings.devices > 1 or settings.ray):
        raise ConfigError(
            "A reward that is a callable cannot reach other workers.",
            "Put it in a file, and name it as reward='FILE.py:FUNCTION'.",
        )
    rewards = Rewards(settings.reward or (), functions, spec.chat)
    for store in spec.data.stores:
        rewards.check(Subset.whole(store))
    return replace(spec, reward_functions=functions)


def with_callbacks(spec: RunSpec, functions: Sequence[callbacks.Callback]) -> RunSpec:
    """The spec with the callbacks that came from Python. Raises if one cannot be called."""
    if functions and (spec.settings.devices > 1 or spec.settings.ray):
        raise ConfigError(
            "A callback that is a callable cannot reach other workers.",
            "Put it in a file, and name it as callbacks='FILE.py:FUNCTION'.",
        )
    callbacks.functions_of(spec := replace(spec, callbacks=functions))
    return spec


def fill_folder(folder: RunFolder, spec: RunSpec, questions: list[Answer]) -> None:
    """Write all that resuming will need, so that the run depends on neither data nor cache."""
    answers.write(folder.answers, questions)
    places = (folder.train_tokens, folder.eval_tokens)
    for store, place in zip(spec.data.stores, places, strict=False):
        with storage.staged(place) as copy:
            store.copy_to(copy)
    if len(spec.data.seen):
        folder.seen.write_bytes(spec.data.seen.astype("<u8").tobytes())
    if spec.settings.from_scratch:
        with storage.staged(folder.architecture) as copy:
            shutil.copytree(spec.base.repository.folder, copy, dirs_exist_ok=True)
    if spec.initial_adapter:
        with storage.staged(folder.initial_adapter) as copy:
            lora.continued(spec.initial_adapter, spec.base, spec.settings).save(copy)
            Metadata(spec.base, spec.chat, spec.is_a_chat_model).write_for_adapter(copy)
    folder.write_pinned(spec.pinned)


def _request(asked: Settings, sources: list[Source], eval_sources: list[Source]) -> Settings | None:
    """The command, in a form that works from any folder. Records from Python have none."""
    data, eval_data = as_given(sources), as_given(eval_sources)
    if data is None or (eval_sources and eval_data is None):
        return None
    return portable(asked).model_copy(update={"data": data, "eval_data": eval_data})
