"""Resuming: rebuilding a run's RunSpec from its folder, for this machine or for another."""

import logging
from contextlib import suppress
from dataclasses import replace
from functools import partial

from tunesmith.backends import matmul
from tunesmith.backends.devices import DTYPES, Compute, choose_device
from tunesmith.backends.memory import CPU
from tunesmith.config import MEMORY_OPTIONS, DataOptions, RunSettings
from tunesmith.data import store, validation
from tunesmith.data.sources.find import (
    Data,
    Source,
    find_eval_sources,
    find_sources,
    find_training_sources,
)
from tunesmith.data.sources.objects import MapRecord
from tunesmith.data.sources.streams import Stream
from tunesmith.data.store import Recipe, TokenStore
from tunesmith.data.tokenize.preparing import prepare
from tunesmith.data.tokenize.preprocessor import Preprocessor
from tunesmith.errors import ConfigError, DataError
from tunesmith.models.targets import Target, find_base, find_target
from tunesmith.runs import trust
from tunesmith.runs.folder import RunFolder
from tunesmith.setup import from_scratch
from tunesmith.setup.machine import RemoteMachine
from tunesmith.setup.preprocessing import chat_format, with_added_tokens
from tunesmith.setup.run_data import RunData
from tunesmith.setup.run_spec import RunSpec, plan_run

log = logging.getLogger(__name__)


def replan(
    folder: RunFolder, settings: RunSettings, remote: RemoteMachine | None, is_moved: bool
) -> RunSpec:
    """The spec to resume with. Its memory options stay unless the run `is_moved` or cannot fit.

    Other options would change the rounding, so the frozen ones may use up the plan's margin.
    """
    pinned = [] if is_moved else folder.read_pinned()  # a move sets the user's own aside too
    spec = None if is_moved else reopen(folder, settings, remote)
    if spec is None or spec.plan.peak_memory_bytes > spec.plan.budget_bytes:
        left_open = dict.fromkeys(MEMORY_OPTIONS.difference(pinned))
        spec = reopen(folder, settings.replace(**left_open), remote)
        spec.plan.require_fit()
    return replace(spec, pinned=pinned)


def reopen(folder: RunFolder, settings: RunSettings, remote: RemoteMachine | None) -> RunSpec:
    """The spec of a run that has started, from its own tokens."""
    data, target = RunData.of_run(folder), starting_model(folder, settings)
    if remote:
        compute, machine = Compute(CPU, "fp32"), remote.describe(settings, None)
        place = {"device": machine.kind, "matmul": machine.matmul}
    else:
        compute = _compute(settings)
        place = {"device": compute.device.type, "matmul": compute.matmul}
    chat = chat_format(target, data.train.recipe.template, settings.data.max_image_size)
    spec = plan_run(settings.replace(**place), target.base, chat, data, compute, remote)
    return replace(
        spec, pinned=folder.read_pinned(), initial_adapter=target.adapter, has_begun=True
    )


def count_examples(folder: RunFolder, settings: RunSettings) -> int:
    """The number of examples in one of the run's epochs."""
    tokenizer = chat_format(starting_model(folder, settings)).tokenizer
    return len(RunData.of_run(folder).divide(settings, tokenizer)[0])


def reopen_stream(
    folder: RunFolder, settings: RunSettings, data: Data | None, map_record: MapRecord | None
) -> Stream | None:
    """The stream that the run trains on, if any. `data` gives one that came from Python again."""
    if not settings.data.stream:
        if data is not None:
            raise ConfigError(f"{folder.name} has its own copy of the data.", "Leave `data` out.")
        return None
    if data is None and not settings.data.sources:
        raise DataError(
            f"{folder.name} trains on a stream that came from Python.",
            f"Give the same one again: tunesmith.resume({folder.name!r}, data=stream)",
        )
    given = settings.data.sources if data is None else data
    return find_training_sources(given, settings, map_record)[0].stream


def repair_tokens(folder: RunFolder, settings: RunSettings) -> None:
    """Rebuild the run's damaged tokens from its data. Any that stay damaged are refused on use."""

    def rebuild(sources: list[Source], recipe: Recipe) -> TokenStore:
        # Only the settings have been checked for what needs the user's trust.
        reading = settings.data.model_dump(include=set(trust.READING))
        options = DataOptions.parse({**recipe.options, **reading})
        chat = chat_format(
            starting_model(folder, settings), recipe.template, options.max_image_size
        )
        preprocessor = Preprocessor(chat, recipe.options["max_length"], options)
        return prepare(sources, preprocessor.on(options.template_date))

    finders = {
        folder.train_tokens: partial(find_sources, settings.data.sources, settings.reading),
        folder.eval_tokens: partial(
            find_eval_sources, settings.data.sources, settings.evaluation.data, settings
        ),
    }
    for tokens, find in finders.items():
        if tokens.exists() and not settings.data.stream and not store.is_intact(tokens):
            with suppress(DataError):  # the data is gone too
                if (sources := find()) and store.repair(tokens, partial(rebuild, sources)):
                    log.warning(f"{tokens} was damaged, and has been rebuilt from the data.")


def check_data_unchanged(folder: RunFolder) -> None:
    """Raise if a data file no longer holds what the run tokenised."""
    stores = RunData.of_run(folder).stores
    if changed := [name for tokens in stores for name in validation.changed_files(tokens)]:
        raise DataError(
            f"{', '.join(changed)} has changed since {folder.name} started.",
            "To finish on the data as it was, add --keep-data. To train on it as it is now, "
            "start a new run.",
        )


def starting_model(folder: RunFolder, settings: RunSettings) -> Target:
    """The model as it was when the run began."""
    if settings.model.from_scratch:
        return from_scratch.open_target(folder.architecture, settings)
    if settings.model.initial_adapter:
        target = find_target(str(folder.initial_adapter))
    else:
        target = find_base(str(settings.model.name), settings.model.revision, folder.config)
    return with_added_tokens(target, settings.model.add_tokens)


def _compute(settings: RunSettings) -> Compute:
    """The run's frozen device and precision, with the default matmul if its own fails here."""
    place = choose_device(settings.parallel.device)
    if settings.parallel.matmul in matmul.rates(place, DTYPES[settings.parallel.precision]):
        return Compute(place, settings.parallel.precision, settings.parallel.matmul)
    # int16 only stands in for fp32, so a run goes on where its kernels cannot be compiled.
    return Compute(
        place, "fp32" if settings.parallel.precision == "int16" else settings.parallel.precision
    )
