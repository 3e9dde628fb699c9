"""The functions that train: `train`, `teach` and `resume`, and `plan`, which says what it takes."""

import logging
import os
import time
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any, Unpack

import torch

from tunesmith import storage
from tunesmith.api.arguments import (
    model_name,
    settings_of,
    sources_of,
    without_callbacks,
    without_function,
    without_rewards,
)
from tunesmith.api.concluding import conclude
from tunesmith.api.results import Run
from tunesmith.config import (
    DeviceOptions,
    Options,
    ResumeOptions,
    Settings,
    TeachSettings,
    WriteOptions,
    combine,
)
from tunesmith.config.keywords import PlanKeywords, ResumeKeywords, TeachKeywords, TrainKeywords
from tunesmith.data.secrets.removal import with_safe_system
from tunesmith.data.sources.find import Data, PathLike
from tunesmith.data.sources.objects import MapRecord
from tunesmith.distributed import open_launcher, torchrun
from tunesmith.errors import ConfigError, DataError
from tunesmith.evaluation import user_metric
from tunesmith.evaluation.harness import load_tasks
from tunesmith.evaluation.rewards import RewardFunction
from tunesmith.memory.plan import Plan
from tunesmith.reports import live_page, terminal, trackers
from tunesmith.reports.announcement import announce
from tunesmith.runs import run_log, trust
from tunesmith.runs.folder import RunFolder
from tunesmith.setup import run_spec
from tunesmith.setup.machine import NamedHardware
from tunesmith.synthesis import answering, writers
from tunesmith.training import resume as resuming
from tunesmith.training import start, teacher
from tunesmith.training.callbacks import Callback
from tunesmith.training.lengthening import with_new_length
from tunesmith.training.questions import questions_for

log = logging.getLogger(__name__)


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
    given, function = without_function(options)
    given, rewards = without_rewards(given)
    given, callbacks = without_callbacks(given)
    given["output"] = output and os.fspath(output)
    asked = settings_of(model, config, given, trust_config)
    asked = asked.replace(devices=torchrun.count(asked.parallel.devices))
    placement, folder = _placement(asked), _folder(asked)
    if torchrun.follows():
        return Run(*torchrun.follow(), **placement)

    with (
        terminal.showing(),
        torchrun.leading(folder),
        _with_gradients(),
        ExitStack() as until_judged,
    ):
        trackers.require(asked)
        sources, eval_sources, asked = sources_of(data, eval_data, asked, map_record)
        start.check_inputs(
            folder, asked, [*sources, *eval_sources], _if_local(asked.objective.teacher)
        )
        with (
            start.new_run(folder, asked, sources, eval_sources, overwrite) as messages,
            open_launcher(asked) as launcher,
        ):
            # Resolve the run, and refuse it now if it cannot work.
            tasks, remote = load_tasks(asked.evaluation), launcher.remote_machine
            own_metric = user_metric.open_function(function or asked.evaluation.metric)
            allowed = start.permissions(folder, asked, [*sources, *eval_sources])
            if answering.is_needed(asked, sources):
                until_judged.enter_context(folder.protected(allowed))
                found = answering.with_answers(asked, sources, eval_sources, folder.lessons)
                asked, sources, eval_sources = found
            spec = run_spec.resolve_run(sources, eval_sources, asked, remote)
            start.check_room(folder, spec)
            if run_spec.has_unlearned_markers(spec):
                spec = run_spec.resolve_run(sources, eval_sources, asked, remote)
                start.check_room(folder, spec)
            if run_spec.overflows_fp16(spec, asked):
                asked = asked.replace(precision="fp32")
                spec = run_spec.resolve_run(sources, eval_sources, asked, remote)
                start.check_room(folder, spec)
            questions = questions_for(spec, own_metric)
            spec = start.with_callbacks(start.with_rewards(spec, rewards), callbacks)
            announce(spec)
            spec, logits = run_spec.with_revision(spec), teacher.score(spec)
            launcher.load(folder, spec, tasks)

            # An earlier run goes only now, when nothing is left that could refuse this one.
            folder.clear()
            allowed &= start.permissions(folder, asked, [], *spec.data.stores)
            until_judged.enter_context(folder.protected(allowed))
            messages.write_to(folder.log)
            start.fill_folder(folder, spec, questions)
            teacher.store_in(folder.teacher, logits, spec)
            until_judged.enter_context(trackers.reporting(folder, spec.settings))
            with live_page.kept_up(folder, spec):
                summary = launcher.launch(folder, spec, sources[0].stream)
        summary = conclude(folder, summary, own_metric)
    return Run(folder, summary, **placement)


def resume(
    run: PathLike,
    *,
    data: Data | None = None,
    map_record: MapRecord | None = None,
    reward: RewardFunction | Sequence[RewardFunction] = (),
    callbacks: Callback | Sequence[Callback] = (),
    trust_config: bool = False,
    **options: Unpack[ResumeKeywords],
) -> Run:
    """Finish a run that was stopped or killed, with the result that it would have had.

    `options` are those of `tunesmith resume --help`; `epochs` or `max_steps` change its length. A
    run on a stream that came from Python needs that stream again as `data`, with its `map_record`,
    and one whose `reward` was a callable needs that. `callbacks` that were callables are not
    stored. `trust_config` lets a run that you did not make here name code and servers.
    """
    chosen = ResumeOptions.parse(options)
    chosen = chosen.model_copy(update={"devices": torchrun.count(chosen.devices)})
    placement, folder = _placement(chosen), RunFolder(model_name(run))
    if torchrun.follows():
        return Run(*torchrun.follow(), **placement)
    if folder.fetch().is_ours and folder.request.exists():  # it was killed before it began
        given = chosen.model_dump(exclude={"keep_data"}, exclude_none=True)
        given |= {"callbacks": callbacks} if callbacks else {}
        given |= {"overwrite": True, "trust_config": trust_config}
        return train(config=folder.request, output=folder.name, **given)

    with (
        terminal.showing(),
        torchrun.leading(folder),
        _with_gradients(),
        run_log.keeping() as messages,
        ExitStack() as until_judged,
    ):
        stored = folder.read_settings()
        if not trust_config:
            trust.check_config(folder.config, stored.flat(), chosen.changes)
            trust.check_links(folder.path)
        summary, settings = folder.read_summary(), with_new_length(folder, stored, chosen)
        allowed, own_metric = folder.permissions, None
        if summary and settings is stored:
            log.info(f"{folder.name} has already finished.")
            until_judged.enter_context(folder.protected(allowed))
        else:
            changes = {k: v for k, v in chosen.changes.items() if v != settings[k]}
            settings = settings.replace(**changes)
            with folder.resumable(), folder.locked(), open_launcher(settings) as launcher:
                # Make the run ready, and refuse it now if it cannot go on.
                folder.sweep()
                trackers.require(settings)
                own_metric = user_metric.open_function(settings.evaluation.metric)
                stream = resuming.reopen_stream(folder, settings, data, map_record)
                resuming.repair_tokens(folder, settings)
                if not chosen.keep_data:
                    resuming.check_data_unchanged(folder)
                is_moved = bool(changes.keys() & {"device", "devices", "ray", "memory"})
                spec = resuming.replan(folder, settings, launcher.remote_machine, is_moved)
                spec = start.with_rewards(spec, without_rewards({"reward": reward})[1])
                spec = start.with_callbacks(spec, without_callbacks({"callbacks": callbacks})[1])
                announce(spec)
                logits = teacher.score(spec, folder.teacher)
                if summary:
                    folder.fetch_checkpoint()
                launcher.load(folder, spec, load_tasks(settings.evaluation))

                # The run changes only now, when nothing is left that could refuse it.
                messages.write_to(folder.log)
                until_judged.enter_context(folder.protected(allowed))
                if summary := folder.read_summary():
                    log.info(f"Its result so far is kept in {folder.reopen(summary)}.")
                trust.record_named(folder.path, settings, chosen.changes)
                folder.write_pinned(spec.pinned)
                teacher.store_in(folder.teacher, logits, spec)
                until_judged.enter_context(trackers.reporting(folder, spec.settings))
                with live_page.kept_up(folder, spec):
                    summary = launcher.launch(folder, spec, stream)
        summary = conclude(folder, summary, own_metric)
    return Run(folder, summary, **placement)


@terminal.showing()
def teach(
    model: PathLike,
    docs: Data,
    *,
    output: PathLike | None = None,
    config: PathLike | None = None,
    overwrite: bool = False,
    trust_config: bool = False,
    **options: Unpack[TeachKeywords],
) -> Run | Path:
    """Write lessons from `docs`, train on them, and measure recall on wordings that were kept out.

    `docs` may also be the `lessons` folder of an earlier call. With `write_only`, that folder is
    returned and nothing is trained.
    """
    from tunesmith.synthesis import course  # no other command should wait for its libraries

    given, function = without_function(options)
    given, callbacks = without_callbacks(given)
    given |= {"model": model_name(model), "output": output and os.fspath(output)}
    check = None if trust_config else trust.check_config
    values = combine(config, given, TeachSettings, check).given()
    writing = WriteOptions.parse({key: values.pop(key, None) for key in WriteOptions.model_fields})
    settings = with_safe_system(Settings.parse(values))
    if settings.objective.name not in ("auto", "sft") or settings.objective.reward:
        raise ConfigError(
            "teach trains by SFT.", "Leave --objective out, or use `tunesmith train`."
        )
    if torchrun.workers():
        raise ConfigError(
            "teach writes its lessons in one process.", "Use --devices, not torchrun."
        )
    folder = _folder(settings)
    if not (lessons := course.named_lessons(docs)):
        sources = course.find_documents(docs, settings)
        lessons = folder.lessons if folder.is_remote else Path(folder.name, "lessons")
        start.check_inputs(folder, settings, sources, _if_local(writing.teacher))
        with (
            storage.explained(folder.name, "then teach again"),
            folder.claimed(overwrite),
            folder.protected(start.permissions(folder, settings, sources)),
        ):
            course.write_lessons(sources, settings, writing, lessons.expanduser())
    if writing.write_only:
        return lessons
    values = course.settings_for(lessons.expanduser(), settings).given()
    values |= {"output": folder.name} | ({"metric": function} if function else {})
    values["callbacks"] = [*(values.get("callbacks") or ()), *callbacks] or None
    return train(overwrite=overwrite, **values)


@terminal.showing()
def plan(
    model: PathLike | None = None,
    data: Data | None = None,
    *,
    hardware: str | None = None,
    eval_data: Data | None = None,
    config: PathLike | None = None,
    trust_config: bool = False,
    map_record: MapRecord | None = None,
    **options: Unpack[PlanKeywords],
) -> Plan:
    """Work out the memory and time of `train` with these arguments, without downloading weights.

    `hardware` names another machine. With no data, every example is `max_length` tokens.
    """
    given = without_callbacks(without_rewards(without_function(options)[0])[0])[0]
    asked = settings_of(model, config, given, trust_config, trust.READING)
    remote = NamedHardware(hardware) if hardware else None
    if data is None and not asked.data.sources:
        return run_spec.plan_without_data(asked, remote)
    try:
        sources, eval_sources, asked = sources_of(data, eval_data, asked, map_record)
    except DataError as error:
        if data is not None:
            raise
        # A config file may be for another machine, which has the data.
        log.warning(f"{error.problem} So each example is taken to be `max_length` tokens.")
        return run_spec.plan_without_data(asked, remote)
    if answering.is_needed(asked, sources):
        log.warning("The teacher has yet to write the answers, so each takes `max_length` tokens.")
        return run_spec.plan_without_data(asked, remote)
    return run_spec.resolve_run(sources, eval_sources, asked, remote).plan


def _if_local(teacher: str | None) -> str | None:
    return None if teacher and writers.is_a_url(teacher) else teacher


def _with_gradients() -> torch.inference_mode:
    """Turn autograd on, also if the caller is inside `no_grad` or `inference_mode`."""
    return torch.inference_mode(False)


def _placement(options: Options) -> dict[str, Any]:
    """Where the result will be used, which is on this machine wherever it was trained."""
    values = options.select(DeviceOptions).flat()
    DeviceOptions.parse(values)
    return {} if options["ray"] or values["device"] == "xla" else values


def _folder(settings: Settings) -> RunFolder:
    return RunFolder(settings.run.output or Path("runs", time.strftime("%Y-%m-%d-%H%M%S")))
