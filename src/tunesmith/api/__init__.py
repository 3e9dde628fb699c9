"""The public functions. Each command of the command line calls the one of its name."""

import logging
import os
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from tunesmith import storage
from tunesmith.api.results import Model, Prompt, Run
from tunesmith.compat import modelzoo
from tunesmith.compat.modelzoo import Imported
from tunesmith.config import (
    DeviceOptions,
    EvaluateOptions,
    GenerateOptions,
    Options,
    PrepareOptions,
    ResumeOptions,
    Settings,
    TeachSettings,
    WriteOptions,
    combine,
)
from tunesmith.data import validation
from tunesmith.data.sources.find import (
    Data,
    PathLike,
    Source,
    find_eval_sources,
    find_training_sources,
    require_sources,
)
from tunesmith.data.sources.objects import MapRecord
from tunesmith.data.tokenize import preparing
from tunesmith.distributed import open_launcher, torchrun
from tunesmith.errors import ConfigError, DataError
from tunesmith.inference.generate import OnText, Reply
from tunesmith.memory.plan import Plan
from tunesmith.reports import chatting, data_page, pages, run_page, terminal
from tunesmith.reports.doctor import Diagnosis, diagnose
from tunesmith.reports.evaluating import Evaluation
from tunesmith.reports.inspection import Inspection, inspect_store
from tunesmith.runs.folder import RunFolder, Summary
from tunesmith.setup import run_spec
from tunesmith.setup.run_data import tokens_to_train
from tunesmith.training import starting

log = logging.getLogger(__name__)

__all__ = [
    "Model",
    "Run",
    "chat",
    "doctor",
    "evaluate",
    "export",
    "generate",
    "import_config",
    "inspect",
    "load",
    "plan",
    "prepare",
    "resume",
    "teach",
    "train",
]


@terminal.showing()
def train(
    model: PathLike | None = None,
    data: Data | None = None,
    *,
    output: PathLike | None = None,
    eval_data: Data | None = None,
    config: PathLike | None = None,
    overwrite: bool = False,
    map_record: MapRecord | None = None,
    **options: Any,
) -> Run:
    """Fine-tune `model` on `data`: files, folders, a dataset, a data frame or records.

    `options` are those of `tunesmith train --help`, and beat the `config` file's. `map_record`
    turns each record into one of a known shape, or into None to leave it out.
    """
    settings = _settings(model, config, options | {"output": _text(output)})
    return _run(
        lambda: _train(
            *_sources(data, eval_data, settings, map_record), settings, _folder(settings), overwrite
        ),
        **_placement(settings),
    )


@terminal.showing()
def teach(
    model: PathLike,
    docs: Data,
    *,
    output: PathLike | None = None,
    config: PathLike | None = None,
    overwrite: bool = False,
    **options: Any,
) -> Run | Path:
    """Write lessons from `docs`, train on them, and measure recall on wordings that were kept out.

    `docs` may also be the `lessons` folder of an earlier call. With `write_only`, that folder is
    returned and nothing is trained.
    """
    from tunesmith.teach import course  # no other command should wait for its libraries

    given = options | {"model": _text(model), "output": _text(output)}
    values = combine(config, given, TeachSettings).model_dump(exclude_unset=True)
    writing = WriteOptions.parse({key: values.pop(key, None) for key in WriteOptions.model_fields})
    settings = Settings.parse(values)
    if torchrun.workers():
        raise ConfigError(
            "teach writes its lessons in one process.", "Use --devices, not torchrun."
        )
    folder = _folder(settings)
    if not (lessons := course.named_lessons(docs)):
        sources = course.find_documents(docs, settings)
        lessons = folder.lessons if folder.is_remote else Path(folder.name, "lessons")
        with storage.explained(folder.name, "then teach again"), folder.claimed(overwrite):
            course.write_lessons(sources, settings, writing, lessons.expanduser())
    if writing.write_only:
        return lessons
    settings = course.settings_for(lessons.expanduser(), settings)
    outcome = _train(*_sources(None, None, settings, None), settings, folder, overwrite)
    return Run(*outcome, **_placement(settings))


@terminal.showing()
def resume(
    run: PathLike, *, data: Data | None = None, map_record: MapRecord | None = None, **options: Any
) -> Run:
    """Finish a run that was stopped or killed, with the result that it would have had.

    `options` are those of `tunesmith resume --help`. A run on a stream that came from Python needs
    that stream again as `data`, with its `map_record`.
    """
    chosen = ResumeOptions.parse(options | {"devices": torchrun.count(options.get("devices"))})
    placement, folder = _placement(chosen), RunFolder(run)
    return _run(
        lambda: _reported(folder, starting.resume(folder, chosen, open_launcher, data, map_record)),
        **placement,
    )


@terminal.showing()
def plan(
    model: PathLike | None = None,
    data: Data | None = None,
    *,
    hardware: str | None = None,
    eval_data: Data | None = None,
    config: PathLike | None = None,
    map_record: MapRecord | None = None,
    **options: Any,
) -> Plan:
    """The memory, time and levers of `train` with these arguments. No weights are downloaded.

    `hardware` names another machine. With no data, every example is `max_length` tokens.
    """
    settings = _settings(model, config, options)
    remote_machine = run_spec.from_data_sheet(hardware) if hardware else None
    if data is None and not settings.data:
        return run_spec.plan_without_data(settings, remote_machine)
    try:
        sources, eval_sources = _sources(data, eval_data, settings, map_record)
    except DataError as error:
        if data is not None:
            raise
        # A config file may be for another machine, which has the data.
        log.warning(f"{error.problem} So each example is taken to be `max_length` tokens.")
        return run_spec.plan_without_data(settings, remote_machine)
    settings = settings.model_copy(update={"stream": sources[0].stream is not None})
    return run_spec.resolve_run(sources, eval_sources, settings, remote_machine).plan


def doctor() -> Diagnosis:
    """Check the installation, the devices, memory, disk and the Hub, and name each remedy."""
    return diagnose()


@terminal.showing()
def inspect(
    model: PathLike,
    data: Data,
    *,
    limit: int = 3,
    html: PathLike | None = None,
    map_record: MapRecord | None = None,
    **options: Any,
) -> Inspection:
    """What becomes of the rows, and the tokens of the first `limit` examples (0 for all).

    `html` names a page to write, which shows a sample of all of them.
    """
    if limit < 0:
        raise ConfigError(f"limit cannot be {limit}.", "Give a count of examples, or 0 for all.")
    chosen = _data_settings(model, options)
    page = None if html is None else pages.check_free(storage.local_path(html))
    sources = find_training_sources(data, chosen, map_record)
    target = run_spec.open_start(chosen, sources)
    tokens, rules = tokens_to_train(target, sources, chosen)
    validation.shown(tokens, chosen)
    if page:
        data_page.write(page, tokens, rules, target.base)
    return inspect_store(tokens, rules.chat.tokenizer, limit)


@terminal.showing()
def prepare(
    model: PathLike,
    data: Data,
    output: PathLike,
    *,
    overwrite: bool = False,
    map_record: MapRecord | None = None,
    **options: Any,
) -> Path:
    """Tokenise `data` once. The folder is then DATA for any model with that tokenizer."""
    chosen, folder = _data_settings(model, options), storage.local_path(output)
    with storage.explained(folder, "then prepare again"):
        preparing.check_free(folder, overwrite)
        sources = require_sources(data, chosen, map_record)
        tokens, rules = tokens_to_train(run_spec.open_start(chosen, sources), sources, chosen)
        preparing.save(validation.checked(tokens, chosen), rules.chat.tokenizer, folder, overwrite)
    return folder


def load(target: PathLike, **options: Any) -> Model:
    """Open a run, a checkpoint, a PEFT adapter or a model. `options` say where it runs."""
    return Model(target, **options)


def evaluate(
    target: PathLike,
    data: Data | None = None,
    *,
    map_record: MapRecord | None = None,
    **options: Any,
) -> Evaluation:
    """The loss on `data` as training would learn it, recall of `questions`, and `tasks`."""
    placement, rest = _divide(options, EvaluateOptions)
    return load(target, **placement).evaluate(data, map_record=map_record, **rest)


def generate(
    target: PathLike,
    prompt: Prompt,
    *,
    tools: Sequence[Mapping[str, Any]] = (),
    on_text: OnText | None = None,
    **options: Any,
) -> Reply:
    """A reply to a question or a list of messages. `on_text` gets each piece as it is written."""
    placement, rest = _divide(options, GenerateOptions)
    return load(target, **placement).generate(prompt, tools=tools, on_text=on_text, **rest)


@terminal.showing()
def chat(target: PathLike, **options: Any) -> chatting.Turns:
    """Talk to `target` on standard input and output. Returns the conversation."""
    placement, rest = _divide(options, GenerateOptions)
    return load(target, **placement).chat(**rest)


def export(target: PathLike, output: PathLike, **options: Any) -> Path | str:
    """Write `target` for transformers, PEFT or llama.cpp: to a folder, a URL or `hf://user/repo`."""
    return load(target).export(output, **options)


def import_config(
    files: PathLike | Iterable[PathLike], output: PathLike, *, overwrite: bool = False
) -> Imported:
    """Turn Cerebras Model Zoo's YAML files into one config, and list what was left out."""
    names = [files] if isinstance(files, str | os.PathLike) else list(files)
    return modelzoo.import_files(
        [Path(n).expanduser() for n in names], storage.local_path(output), overwrite
    )


def _train(
    sources: list[Source],
    eval_sources: list[Source],
    settings: Settings,
    folder: RunFolder,
    overwrite: bool,
) -> torchrun.Outcome:
    asked = settings.model_copy(update={"devices": torchrun.count(settings.devices)})
    return _reported(
        folder, starting.start(sources, eval_sources, asked, folder, overwrite, open_launcher)
    )


def _reported(folder: RunFolder, summary: Summary) -> torchrun.Outcome:
    if is_new := not folder.report.exists():
        run_page.write(folder, summary)
    if is_new or folder.has_unsent:
        folder.send_and_wait()
    return folder, summary


def _run(lead: Callable[[], torchrun.Outcome], **placement: Any) -> Run:
    return Run(*torchrun.together(lead), **placement)


def _placement(options: Options) -> dict[str, Any]:
    """Where the result is used, which is here, wherever it was trained."""
    values = options.model_dump(include=set(DeviceOptions.model_fields))
    DeviceOptions.parse(values)
    return {} if getattr(options, "ray", None) or values["device"] == "xla" else values


def _folder(settings: Settings) -> RunFolder:
    return RunFolder(settings.output or Path("runs", time.strftime("%Y-%m-%d-%H%M%S")))


def _settings(model: PathLike | None, config: PathLike | None, options: dict[str, Any]) -> Settings:
    """A YAML file that spells out an architecture is a MODEL too."""
    name = _text(model)
    if config is None and name and name.lower().endswith((".yaml", ".yml")):
        name, config = None, name
    settings = combine(config, options | {"model": name})
    if settings.model is None and settings.architecture is None:
        raise ConfigError("No model was named.", "Name it first, or as `model` in a config file.")
    return settings


def _data_settings(model: PathLike, options: dict[str, Any]) -> Settings:
    chosen = PrepareOptions.parse(options)
    is_new = True if chosen.tokenizer or chosen.vocab_size else None
    return _settings(model, None, options | {"from_scratch": is_new})


def _sources(
    data: Data | None, eval_data: Data | None, settings: Settings, map_record: MapRecord | None
) -> tuple[list[Source], list[Source]]:
    data = settings.data if data is None else data
    eval_data = settings.eval_data if eval_data is None else eval_data
    sources = find_training_sources(data, settings, map_record)
    return sources, find_eval_sources(data, eval_data, settings, map_record)


def _divide(options: dict[str, Any], kind: type[Options]) -> tuple[dict[str, Any], dict[str, Any]]:
    kind.parse(options)
    placement = {k: v for k, v in options.items() if k in DeviceOptions.model_fields}
    return placement, {k: v for k, v in options.items() if k not in placement}


def _text(path: PathLike | None) -> str | None:
    return None if path is None else os.fspath(path)
