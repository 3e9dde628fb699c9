"""`resume`: going on with a run from its folder, here or elsewhere, to its end or a new one."""

import logging
import math
import stat
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Unpack

from tunesmith import distributed, storage
from tunesmith.api.arguments import placement_of, split_callables
from tunesmith.api.load import Run
from tunesmith.api.train import train
from tunesmith.config import MEMORY_OPTIONS, DataOptions, ResumeOptions, RunSettings, Settings
from tunesmith.config.keywords import ResumeKeywords
from tunesmith.data import store, validation
from tunesmith.data.sources import find
from tunesmith.data.sources.find import Data, PathLike
from tunesmith.data.sources.source import MapRecord, Source
from tunesmith.data.sources.streams import Stream
from tunesmith.data.tokenize.preparing import prepare
from tunesmith.data.tokenize.preprocessor import Preprocessor
from tunesmith.errors import ConfigError, DataError, RunError, shell_word
from tunesmith.evaluation.metrics import Metric
from tunesmith.evaluation.rewards import RewardFunction
from tunesmith.models.sources import model_name
from tunesmith.reports import terminal
from tunesmith.runs import checkpoints, run_log, trust
from tunesmith.runs.folder import RunFolder
from tunesmith.setup.preprocessing import chat_format
from tunesmith.setup.run_data import RunData
from tunesmith.training.lr_schedule import LRSchedule

if TYPE_CHECKING:
    from tunesmith.objectives.base import Objective
    from tunesmith.setup.run_spec import RemoteMachine, RunSpec
    from tunesmith.training.callbacks import Callback

log = logging.getLogger(__name__)

_FEWEST_EVALUATIONS = 4


@terminal.showing()
def resume(
    run: PathLike,
    *,
    data: Data | None = None,
    map_record: MapRecord | None = None,
    objective: "Objective | None" = None,
    reward: RewardFunction | Sequence[RewardFunction] = (),
    callbacks: "Callback | Sequence[Callback]" = (),
    trust_config: bool = False,
    **options: Unpack[ResumeKeywords],
) -> Run:
    """Finish a run that was stopped or killed, with the result that it would have had.

    `options` are those of `tunesmith resume --help`; `epochs` or `max_steps` change its length. A
    run on a stream that came from Python needs that stream again as `data`, with its `map_record`,
    and one whose `objective` or `reward` was a Python object needs that. `callbacks` that were
    callables are not stored. `trust_config` lets a run that you did not make here name code and
    servers.
    """
    _, callables = split_callables({"reward": reward, "callbacks": callbacks})
    callables = replace(callables, objective=objective)
    asked = ResumeOptions.parse(options)
    asked = asked.replace(devices=distributed.count(asked.devices))
    folder = RunFolder(model_name(run))
    if distributed.follows():
        from tunesmith.distributed import torchrun

        return Run(*torchrun.follow(), **placement_of(asked))
    if folder.fetch().is_ours and folder.request.exists():  # it was killed before it began
        given = asked.flat(exclude={"keep_data"}, exclude_none=True)
        given |= {"objective": objective, "callbacks": callbacks or None}
        given |= {"overwrite": True, "trust_config": trust_config}
        return train(config=folder.request, output=folder.name, **given)

    with distributed.leading(folder), run_log.keeping() as messages:
        stored = folder.read_settings()
        if not trust_config:
            trust.check_config(folder.config, stored.flat(), asked.changes)
            trust.check_links(folder.path)
        settings, placement = _with_new_length(folder, stored, asked), placement_of(asked)
        from tunesmith.api.launch import launch
        from tunesmith.reports.run_page import conclude

        if settings is stored and (summary := folder.read_summary()):
            log.info(f"{folder.name} has already finished.")
            with folder.protected(_permissions(folder)):
                return Run(folder, conclude(folder, summary, None), **placement)
        resumed = ResumedRun(folder, settings, asked, _stream(folder, settings, data, map_record))
        return Run(folder, launch(resumed, callables, messages), **placement)


class ResumedRun:
    """A run that goes on from its folder. Its steps are those of `PendingRun`."""

    def __init__(
        self, folder: RunFolder, settings: RunSettings, asked: ResumeOptions, stream: Stream | None
    ) -> None:
        changed = {name for name, value in asked.changes.items() if value != settings[name]}
        self._is_moved = bool(changed & {"device", "devices", "ray", "memory"})
        self._asked, self._frozen = asked, settings.replace(**asked.changes)
        self.settings: Settings = self._frozen
        self.folder, self.stream, self.permissions = folder, stream, _permissions(folder)

    @contextmanager
    def locked(self) -> Iterator[None]:
        with self.folder.resumable(), self.folder.locked():
            self.folder.sweep()
            yield

    def resolve(self, remote: "RemoteMachine | None", own_metric: Metric | None) -> "RunSpec":
        """The run keeps its memory options unless it is moved or cannot fit.

        Other options would change the rounding, so the frozen ones may use up the plan's margin.
        """
        from tunesmith.setup.resolve import reopen_run

        folder, settings = self.folder, self._frozen
        if not self.stream:
            _repair_tokens(folder, settings)
        if not self._asked.keep_data:
            _check_data_unchanged(folder)
        pinned = [] if self._is_moved else folder.read_pinned()
        spec = None if self._is_moved else reopen_run(folder, settings, remote)
        if spec is None or spec.plan.peak_memory_bytes > spec.plan.budget_bytes:
            left_open = dict.fromkeys(MEMORY_OPTIONS.difference(pinned))
            spec = reopen_run(folder, settings.replace(**left_open), remote)
            spec.plan.require_fit()
        if folder.mirror and folder.read_summary():  # `fetch` leaves a finished run's at its URL
            folder.mirror.fetch_checkpoint()
        return replace(spec, pinned=pinned)

    def commit(self, spec: "RunSpec") -> None:
        if summary := self.folder.read_summary():
            log.info(f"The run's result so far is kept in {self.folder.reopen(summary)}.")
        trust.record_named(self.folder.path, self._frozen, self._asked.changes)


def _permissions(folder: RunFolder) -> int:
    """The folder's own permissions, as a limit for the files in it."""
    return stat.S_IRWXU | folder.path.stat().st_mode & storage.UNRESTRICTED


def _stream(
    folder: RunFolder, settings: RunSettings, data: Data | None, map_record: MapRecord | None
) -> Stream | None:
    """The stream that the run trains on, if any. `data` gives one that came from Python again."""
    if not settings.data.stream:
        if data is not None:
            raise ConfigError(f"{folder.name} has its own copy of the data.", "Leave `data` out.")
        return None
    if data is None and not (data := settings.data.sources):
        raise DataError(
            f"{folder.name} trains on a stream that came from Python.",
            f"Give the same one again: tunesmith.resume({folder.name!r}, data=stream)",
        )
    return find.find_training_sources(data, settings, map_record)[0].stream


def _repair_tokens(folder: RunFolder, settings: RunSettings) -> None:
    """Rebuild the run's damaged tokens from its data. Any that stay damaged are refused on use."""

    from tunesmith.setup.resolve import starting_model

    def rebuild(sources: list[Source], recipe: store.StoreRecipe) -> store.TokenStore:
        # Only the settings have been checked for what needs the user's trust.
        trusted = {name: settings[name] for name in trust.READING}
        options = DataOptions.parse({**recipe.options, **trusted})
        start = starting_model(folder, settings)
        chat = chat_format(start, recipe.template, options.max_image_size)
        preprocessor = Preprocessor(chat, recipe.options["max_length"], options)
        return prepare(sources, preprocessor.on(options.template_date))

    data, eval_data = settings.data.sources, settings.evaluation.data
    finders = {
        folder.train_tokens: partial(find.find_sources, data, settings.reading),
        folder.eval_tokens: partial(find.find_eval_sources, data, eval_data, settings),
    }
    for tokens, find_sources in finders.items():
        if tokens.exists() and not store.is_intact(tokens):
            with suppress(DataError):  # the data is gone too
                if (sources := find_sources()) and store.repair(tokens, partial(rebuild, sources)):
                    log.warning(f"{tokens} was damaged, and has been rebuilt from the data.")


def _check_data_unchanged(folder: RunFolder) -> None:
    stores = RunData.of_run(folder).stores
    if changed := [name for tokens in stores for name in validation.changed_files(tokens)]:
        raise DataError(
            f"{', '.join(changed)} has changed since {folder.name} started.",
            "To finish on the data as it was, add --keep-data. To train on it as it is now, "
            "start a new run.",
        )


def _with_new_length(folder: RunFolder, settings: RunSettings, asked: ResumeOptions) -> RunSettings:
    """The run's settings with the length that is asked for. Nothing is written to the run."""
    if not (asked.epochs or asked.max_steps):
        return settings
    if asked.epochs and asked.max_steps:
        raise ConfigError("--epochs and --max-steps both say how long to train.", "Leave one out.")
    if asked.epochs and settings.data.stream:
        raise ConfigError("A stream has no epochs.", "Say how long to train with --max-steps.")
    from tunesmith.setup import defaults
    from tunesmith.setup.resolve import starting_model

    tokenizer = chat_format(starting_model(folder, settings)).tokenizer
    examples = len(RunData.of_run(folder).divide(settings, tokenizer)[0])
    optimizer, batch = settings.optimizer, settings.optimizer.batch_size
    steps = defaults.total_steps(optimizer.max_steps, optimizer.epochs, examples, batch)
    wanted = defaults.total_steps(asked.max_steps, asked.epochs, examples, batch)
    summary = folder.read_summary()
    if wanted == steps or (summary and wanted == summary.steps):
        return settings
    taken = summary.steps if summary else checkpoints.saved_step(folder.checkpoints)
    if wanted < taken:
        raise ConfigError(
            f"{folder.name} has taken {taken:,} steps, and this would end it at {wanted:,}.",
            f"Give the new total, with what the run has already: --max-steps {taken} or more. "
            "For a shorter run, train again.",
        )
    if summary and not folder.has_checkpoint:
        raise RunError(
            f"{folder.name} has no checkpoint, and so no optimizer state to go on with.",
            f"Train its result further: tunesmith train {shell_word(folder.name)} DATA -o NEW",
        )
    if summary and summary.stopped_early:
        settings = settings.replace(patience=None)
    if wanted < steps and settings.evaluation.every > wanted:  # or there would be no best step
        settings = settings.replace(eval_every=math.ceil(wanted / _FEWEST_EVALUATIONS))
    # The schedule is spelled out as `phases`, so that the config still repeats the whole run.
    phases = list(_new_schedule(settings, steps, taken, wanted).phases)
    length = {"epochs": asked.epochs, "max_steps": asked.max_steps, "max_tokens": None}
    return settings.replace(phases=phases, **length)


def _new_schedule(settings: RunSettings, steps: int, taken: int, wanted: int) -> LRSchedule:
    """The schedule for `wanted` steps in place of `steps`. Those `taken` keep their rates."""
    if wanted < steps:
        schedule = LRSchedule.of(settings, steps).shortened(settings, taken, wanted)
        log.info(
            f"The run shrinks from {steps:,} steps to {wanted:,}. The {taken:,} that it has taken "
            f"keep their learning rates, and it ends at {schedule.rate(wanted):.1e}."
        )
        return schedule
    schedule = LRSchedule.of(settings, steps).lengthened(settings, wanted)
    peak = max(map(schedule.rate, range(steps + 1, wanted + 1)))
    log.info(
        f"The run grows from {steps:,} steps to {wanted:,}. The first {steps:,} keep their "
        f"learning rates, which end at {schedule.rate(steps):.1e}. The new steps are a cycle of "
        f"their own, which peaks at {peak:.1e} and ends at {schedule.rate(wanted):.1e}. So the "
        "loss may rise at first, and the result is not quite that of a run which was this long "
        "from the start."
    )
    return schedule
