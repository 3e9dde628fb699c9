"""From settings to a RunSpec, in one pass. No weights are loaded, and `plan` downloads none."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial

from tunesmith.backends import is_compiled
from tunesmith.backends.world import SINGLE
from tunesmith.config import RunSettings, Settings
from tunesmith.data import validation
from tunesmith.data.chat.chat_format import ChatFormat
from tunesmith.data.sources.find import as_given
from tunesmith.data.sources.source import Source
from tunesmith.data.tokenize.preprocessor import Preprocessor
from tunesmith.errors import ConfigError, DataError
from tunesmith.memory import workload
from tunesmith.memory.plan import Plan
from tunesmith.models.forward.probe import needs_fp32
from tunesmith.models.sources import ModelSource, Target
from tunesmith.models.targets import find_base, find_target
from tunesmith.runs.folder import RunFolder, fetch_target, find_weights, run_around
from tunesmith.setup import conflicts, continuation, defaults, from_scratch, paths, task
from tunesmith.setup.preprocessing import chat_format, unlearned_markers, with_added_tokens
from tunesmith.setup.run_data import RunData, tokens_to_evaluate, tokens_to_train
from tunesmith.setup.run_spec import Hardware, RemoteMachine, RunSpec, plan_by_length, plan_run


def resolve_run(
    asked: Settings,
    sources: list[Source],
    eval_sources: list[Source],
    remote: RemoteMachine | None = None,
    check_room: Callable[[RunSpec], None] | None = None,
) -> RunSpec:
    """Open the model, tokenise the data, fill in the defaults and plan the memory.

    A run that is to be trained gives `check_room`, which raises if it cannot fit. Only after that
    are the weights downloaded, for the two choices that depend on their values.
    """
    asked, start = open_start(asked, sources)
    if not asked.model.from_scratch:
        asked = asked.replace(**continuation.as_trained(asked.reading, start, sources).given())
    asked = asked.replace(data=as_given(sources), eval_data=as_given(eval_sources))
    asked = asked.replace(stream=sources[0].stream is not None)

    tokenize = partial(_tokenize, asked, start, sources, eval_sources)
    data, preprocessor = tokenize()
    spec = _planned(asked, start, data, preprocessor, remote)
    if check_room:
        check_room(spec)
        if _template_is_unlearned(spec):
            data, preprocessor = tokenize()  # which now sees that, and takes the plain template
            check_room(spec := _planned(asked, start, data, preprocessor, remote))
        if asked.parallel.precision == "auto" and _overflows_fp16(spec):
            asked = asked.replace(precision="fp32")
            check_room(spec := _planned(asked, start, data, preprocessor, remote))
        if not asked.model.from_scratch:  # resuming notices a changed base by its revision
            spec = replace(spec, settings=spec.settings.replace(revision=spec.base.revision()))
    conflicts.warn_of_idle_options(
        asked, spec.settings, spec.batches.steps, len(spec.held_out), bool(data.image_tokens)
    )
    return spec


def reopen_run(
    folder: RunFolder, settings: RunSettings, remote: RemoteMachine | None = None
) -> RunSpec:
    """The spec of a run that has begun, from its frozen settings and its own tokens."""
    data, start = RunData.of_run(folder), starting_model(folder, settings)
    hardware = Hardware.as_frozen(settings, remote)
    chat = chat_format(start, data.train.recipe.template, settings.data.max_image_size)
    settings = settings.replace(**hardware.settings | {"precision": settings.parallel.precision})
    spec = plan_run(settings, start, chat, data, hardware)
    return replace(spec, pinned=folder.read_pinned(), has_begun=True)


def plan_without_data(asked: Settings, remote: RemoteMachine | None = None) -> Plan:
    """The memory plan of a run in which every example is `max_length` tokens long."""
    if asked.model.is_new:
        asked = conflicts.reconciled(asked)
        base = from_scratch.without_tokenizer(asked)
    else:
        asked, start = open_start(asked, [])
        base = start.base
    return plan_by_length(asked, base, Hardware.choose(asked, base, remote))


def open_start(asked: Settings, sources: list[Source]) -> tuple[Settings, Target]:
    """The model that training starts from, and the settings with all that they and it imply."""
    asked = conflicts.reconciled(asked)
    model = asked.model
    if model.from_scratch:
        return asked, from_scratch.new_target(asked, sources)
    name = model.initial_adapter or str(model.name)  # an adapter names its own base
    revision = None if model.initial_adapter else model.revision
    start = find_target(find_weights(fetch_target(name)), revision)
    if start.adapter:
        asked = conflicts.reconciled(continuation.with_adapter(asked, start.adapter))
    elif model.initial_adapter:
        raise ConfigError(f"{model.initial_adapter} is no adapter.", "Name it as `model`.")
    return asked, with_added_tokens(start, asked.model.add_tokens)


def starting_model(folder: RunFolder, settings: RunSettings) -> Target:
    """The model as it was when a run began."""
    model = settings.model
    if model.from_scratch:
        return from_scratch.open_target(folder.architecture, settings)
    if model.initial_adapter:
        start = find_target(str(folder.initial_adapter))
    else:
        start = find_base(str(model.name), model.revision, folder.config)
    return with_added_tokens(start, model.add_tokens)


def _tokenize(
    asked: Settings, start: Target, sources: list[Source], eval_sources: list[Source]
) -> tuple[RunData, Preprocessor]:
    learns_rows = asked.model.method == "full"
    train, preprocessor = tokens_to_train(start, sources, asked, learns_rows)
    data = RunData(validation.checked(train, asked.reading), None)
    if eval_sources:
        data = RunData.with_eval(train, tokens_to_evaluate(eval_sources, preprocessor))
        validation.compare(*data.stores)
    elif start.adapter and (earlier := run_around(start.tokenizer.name)):
        with suppress(DataError):  # the earlier run has lost its tokens
            data = replace(data, seen=RunData.of_run(earlier).trained_on(earlier.read_settings()))
    return data, preprocessor


def _planned(
    asked: Settings,
    start: Target,
    data: RunData,
    preprocessor: Preprocessor,
    remote: RemoteMachine | None,
) -> RunSpec:
    """The spec for these tokens, with each `auto` resolved."""
    hardware = Hardware.choose(asked, start.base, remote)
    asked = asked.replace(objective=preprocessor.traits.name, **hardware.settings)
    conflicts.check_for_objective(asked)
    if is_compiled(asked.parallel.device) and not asked.traits.is_default:
        problem = f"--device xla does only SFT, and not {asked.traits.title}."
        raise ConfigError(problem, "Use another device.")
    conflicts.warn_of_one_label(asked, data.train)
    read_with = preprocessor.options.flat(exclude={"objective"}) | {"max_length": data.max_length}
    asked = paths.portable(asked.replace(**read_with))
    settings = _with_defaults(asked, start.base, preprocessor.chat, data)
    return plan_run(settings, start, preprocessor.chat, data, hardware)


def _with_defaults(
    asked: Settings, base: ModelSource, chat: ChatFormat, data: RunData
) -> RunSettings:
    """Fill in what the user left open: what is held out, how long to train, and how fast."""
    evaluation, optimizer, is_new = asked.evaluation, asked.optimizer, asked.model.from_scratch
    has_task = not is_new and (asked.traits.is_supervised or asked.objective.teacher_writes)
    metric = task.default_metric(data.train, chat) if has_task else "loss"
    lists_facts = task.lists_facts(data.train, chat, metric)
    stratify = False
    if not (is_new or asked.data.stream or data.eval):
        by_data = evaluation.stratify is None and has_task
        stratify = task.has_labels(data.train) if by_data else bool(evaluation.stratify)
    fraction = defaults.eval_fraction(evaluation.fraction, data.train, stratify, lists_facts)
    asked = asked.replace(
        eval_fraction=0.0 if data.eval else fraction,
        stratify=stratify,
        metric=evaluation.metric or metric,
        keep=evaluation.keep or ("last" if is_new else "best"),
    )

    train, held_out = data.divide(asked, chat.tokenizer)
    if optimizer.max_tokens:
        asked = asked.replace(epochs=optimizer.max_tokens / train.tokens)
    if is_new:
        batch, epochs, rate = defaults.for_pretraining(asked, base, train)
    else:
        batch, epochs, rate = defaults.for_tuning(asked, base, train, metric, lists_facts)
    if optimizer.phases:
        rate = max(max(phase.start, phase.end) for phase in optimizer.phases)
    if evaluation.batches:
        held_out = held_out.capped(evaluation.batches * batch, asked.run.seed)
    steps = defaults.total_steps(optimizer.max_steps, epochs, len(train), batch)

    values = defaults.optimizer(is_new)
    values |= {"beta": asked.traits.beta, "max_new_tokens": asked.traits.max_new_tokens}
    values["learning_rate"] = rate
    values["preserve"] = defaults.preserve(asked, chat, metric, data.train)
    values["eval_every"] = defaults.eval_every(steps, batch, train, held_out)
    values |= asked.flat(exclude_none=True)
    values |= {"batch_size": batch, "epochs": None if optimizer.max_steps else epochs}
    settings = RunSettings.parse(values if is_new else values | {"model": base.name})
    if optimizer.final_learning_rate > (peak := settings.optimizer.learning_rate):
        raise ConfigError(
            f"final_learning_rate is above the peak of {peak:g}.",
            "Lower it, or raise --learning-rate.",
        )
    return settings


def _template_is_unlearned(spec: RunSpec) -> bool:
    """Whether the template has tokens with untrained embeddings, which tokenising could not see."""
    was_seen = spec.settings.model.from_scratch or spec.base.is_downloaded or spec.initial_adapter
    if was_seen or not spec.data.train.has_chats:
        return False
    spec.base.weight_files()  # downloads them
    return bool(unlearned_markers(spec.base, spec.chat))


def _overflows_fp16(spec: RunSpec) -> bool:
    """Whether this machine computes in fp16, and the model's first pack is too large for that."""
    model = spec.settings.model
    if spec.compute.precision != "fp16" or model.from_scratch:
        return False
    packer = replace(spec.batches.packer, world=SINGLE).limited_to(spec.plan.levers.pack_tokens)
    pack = packer.pack(workload.as_trained(spec.batches.of_step(1), spec.settings))[0]
    return needs_fp32(spec.base, spec.compute, spec.forward, pack, model.method == "full")
