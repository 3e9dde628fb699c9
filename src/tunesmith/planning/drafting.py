"""From what the user asked for to a run's settings and plan. No weights are read."""

from dataclasses import asdict, dataclass, replace

import torch

from tunesmith.config import LEVERS, RunSettings, Settings
from tunesmith.data import health
from tunesmith.data.chat_format import ChatFormat
from tunesmith.data.ordering import Subset
from tunesmith.data.packing import Batches, Packer
from tunesmith.data.sources import Source, as_given
from tunesmith.errors import ConfigError, ModelError
from tunesmith.hardware import machines, memory
from tunesmith.hardware.devices import Compute, choose_compute
from tunesmith.hardware.machines import Machine
from tunesmith.models.paths import Path, TunedPath, rope_thresholds
from tunesmith.models.probe import choose_path
from tunesmith.models.sources import ModelSource
from tunesmith.models.targets import Target, find_target
from tunesmith.ops.quantizing import bitsandbytes
from tunesmith.planning import anatomy, defaults, scratch, workload
from tunesmith.planning.estimate import Job
from tunesmith.planning.plans import Plan, make_plan
from tunesmith.planning.resolving import resolve
from tunesmith.planning.tokens import RunData, check_weights, tokens_to_evaluate, tokens_to_train
from tunesmith.runs.folder import find_weights


@dataclass(frozen=True, slots=True)
class Draft:
    """All that a run needs, but for the weights."""

    settings: RunSettings
    base: ModelSource
    chat: ChatFormat
    data: RunData
    batches: Batches
    held_out: Subset
    compute: Compute
    path: type[Path]
    job: Job
    plan: Plan


def open_start(asked: Settings, sources: list[Source]) -> Target:
    """The model that training starts from."""
    asked = _with_method(asked)
    if asked.from_scratch:
        return scratch.new_target(asked, sources)
    return find_target(find_weights(str(asked.model)), asked.revision)


def draft_run(
    sources: list[Source], eval_sources: list[Source], asked: Settings, hardware: str | None = None
) -> Draft:
    check_weights(asked.weights, sources)
    target, asked = _whole(open_start(asked, sources)), _with_method(asked)
    train, rules = tokens_to_train(target, sources, asked, learns_rows=asked.method == "full")
    base, data = target.base, RunData(health.checked(train, asked), None)
    if eval_sources:
        data = RunData(train, tokens_to_evaluate(eval_sources, rules))
        health.compare(*data.stores)
    compute = _compute(asked, base, hardware)
    given = {"data": as_given(sources), "eval_data": as_given(eval_sources)}
    settings = resolve(asked.model_copy(update=given), base, rules, data, compute)
    if hardware:  # `auto` is that machine's to decide
        precision = _machine(asked, compute, hardware).precision
        settings = settings.model_copy(update={"precision": precision})
    return complete(settings, base, rules.chat, data, compute, hardware)


def complete(
    settings: RunSettings,
    base: ModelSource,
    chat: ChatFormat,
    data: RunData,
    compute: Compute,
    hardware: str | None = None,
) -> Draft:
    """Choose the levers that `settings` leave open."""
    train, held_out = data.divide(settings, chat.tokenizer)
    steps = defaults.total_steps(
        settings.max_steps, settings.epochs, len(train), settings.batch_size
    )
    path = choose_path(base.config, compute, settings.path)
    sizes = anatomy.measure(base, settings.target_modules)
    machine = _machine(settings, compute, hardware)
    packer = replace(
        _packer(base, machine, path, settings.pack_tokens), longest=settings.max_length
    )
    seed = settings.seed if settings.shuffle else None
    batches = Batches(train, packer, settings.batch_size, steps, seed)

    evaluations = 2 + (settings.eval_every and (steps - 1) // settings.eval_every)
    work = workload.of_run(batches, held_out, evaluations)
    job, plan = _plan(settings, sizes, work, machine, path)
    settings = settings.model_copy(update=asdict(plan.levers))
    batches = batches.limited_to(plan.levers.pack_tokens)
    return Draft(settings, base, chat, data, batches, held_out, compute, path, job, plan)


def plan_without_data(asked: Settings, hardware: str | None) -> Plan:
    """As if every example were `max_length` tokens long."""
    asked = _with_method(asked)
    is_new = asked.from_scratch
    base = scratch.without_tokenizer(asked) if is_new else _whole(open_start(asked, [])).base
    compute = _compute(asked, base, hardware)
    path = choose_path(base.config, compute, asked.path)
    sizes = anatomy.measure(base, asked.target_modules)
    machine = _machine(asked, compute, hardware)
    work = workload.of_length(
        defaults.max_length(asked.max_length, base),
        asked.batch_size or defaults.batch_size(0),
        asked.max_steps,
        _packer(base, machine, path, asked.pack_tokens),
    )
    return _plan(asked, sizes, work, machine, path)[1]


def _with_method(asked: Settings) -> Settings:
    """Refuses options that do not go together."""
    if scratch.is_asked(asked):
        if asked.method == "lora" and "method" in asked.model_fields_set:
            raise ConfigError("A model from scratch trains every weight.", "Leave --method out.")
        asked = asked.model_copy(update={"from_scratch": True, "method": "full"})
    elif asked.tokenizer or asked.vocab_size:
        raise ConfigError(
            "A model that has been trained needs its own tokenizer.",
            "Add --from-scratch, or leave --tokenizer and --vocab-size out.",
        )
    if asked.method == "full" and (asked.target_modules or asked.dropout):
        raise ConfigError(
            "target_modules and dropout belong to LoRA, and --method full trains every weight.",
            "Leave them out, or use --method lora.",
        )
    return asked


def _whole(target: Target) -> Target:
    if target.adapter:
        raise ModelError(
            f"{target.adapter.name} is an adapter, and training starts from a whole model.",
            f"Merge it with `tunesmith export {target.adapter.name} -o DIR`, and train DIR.",
        )
    return target


def _compute(asked: Settings, base: ModelSource, hardware: str | None) -> Compute:
    if hardware:  # the probe still has to run somewhere
        return Compute(memory.CPU, "fp32")
    stored = torch.bfloat16 if asked.from_scratch else base.stored_dtype  # nothing to round yet
    return choose_compute(asked.device, asked.precision, stored, asked.matmul)


def _machine(asked: Settings, compute: Compute, hardware: str | None) -> Machine:
    if hardware:
        precision = None if asked.precision == "auto" else asked.precision
        return machines.other_machine(hardware, precision, asked.memory_bytes)
    if asked.quantize or asked.optimizer != "adamw":
        bitsandbytes()  # fails now if it is missing, and counts in the baseline if not
    return machines.this_machine(compute, asked.memory_bytes)


def _packer(base: ModelSource, machine: Machine, path: type[Path], budget: int | None) -> Packer:
    thresholds = rope_thresholds(base.text_config)
    return workload.packer(machine.kind, thresholds, path is TunedPath, budget)


def _plan(
    asked: Settings,
    sizes: anatomy.Anatomy,
    work: workload.Workload,
    machine: Machine,
    path: type[Path],
) -> tuple[Job, Plan]:
    job = Job(
        sizes,
        work,
        machine,
        asked.method,
        tuned=path is TunedPath,
        rank=asked.rank,
        dropout=asked.dropout > 0,
        quantize=asked.quantize,
        optimizer=asked.optimizer,
        is_new=asked.from_scratch,
    )
    # A checkpoint is written before an older one goes.
    every, at_once = asked.checkpoint_every, asked.keep_checkpoints + 1
    if every is not None:
        at_once = every and min(at_once, (work.steps or every * at_once) // every)
    return job, make_plan(job, asked.model_dump(include=LEVERS, exclude_none=True), at_once)
