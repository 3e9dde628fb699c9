"""From what the user asked for to a run's settings and plan. No weights are read."""

import os
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace

import torch

from tunesmith.config import MEMORY_OPTIONS, RunSettings, Settings
from tunesmith.data import validation
from tunesmith.data.batching.ordering import Subset
from tunesmith.data.batching.packing import Batches, Packer
from tunesmith.data.chat.chat_format import ChatFormat
from tunesmith.data.sources.find import Source, as_given
from tunesmith.errors import ConfigError, ModelError
from tunesmith.hardware import machines, memory
from tunesmith.hardware.devices import Compute, check_count, choose_compute
from tunesmith.hardware.machines import Machine
from tunesmith.hardware.world import World
from tunesmith.memory import model_shape, workload
from tunesmith.memory.estimate import Job
from tunesmith.memory.plan import Plan, make_plan
from tunesmith.models.forward.paths import Forward, PackedForward, PlainForward, rope_thresholds
from tunesmith.models.forward.probe import choose_forward
from tunesmith.models.sources import ModelSource
from tunesmith.models.targets import Target, find_target
from tunesmith.ops.nf4 import bitsandbytes
from tunesmith.runs.folder import find_weights
from tunesmith.setup import defaults, from_scratch
from tunesmith.setup.resolve import resolve
from tunesmith.setup.run_data import RunData, check_weights, tokens_to_evaluate, tokens_to_train

RemoteMachine = Callable[[Settings, torch.dtype | None], Machine]
"""The machine of a job that runs on another than this one, for weights stored in that type."""


@dataclass(frozen=True, slots=True)
class RunSpec:
    """All that a run needs, but for the weights."""

    settings: RunSettings
    base: ModelSource
    chat: ChatFormat
    data: RunData
    batches: Batches
    held_out: Subset
    compute: Compute
    path: type[Forward]
    job: Job
    plan: Plan


def open_start(asked: Settings, sources: list[Source]) -> Target:
    """The model that training starts from."""
    asked = _with_method(asked)
    if asked.from_scratch:
        return from_scratch.new_target(asked, sources)
    return find_target(find_weights(str(asked.model)), asked.revision)


def resolve_run(
    sources: list[Source],
    eval_sources: list[Source],
    asked: Settings,
    remote_machine: RemoteMachine | None = None,
) -> RunSpec:
    check_weights(asked.weights, sources)
    target, asked = _whole(open_start(asked, sources)), _with_method(asked)
    train, rules = tokens_to_train(target, sources, asked, learns_rows=asked.method == "full")
    base, data = target.base, RunData(validation.checked(train, asked), None)
    if eval_sources:
        data = RunData(train, tokens_to_evaluate(eval_sources, rules))
        validation.compare(*data.stores)
    compute = _compute(asked, base, remote_machine)
    given = {"data": as_given(sources), "eval_data": as_given(eval_sources)}
    place = _place(compute, remote_machine and remote_machine(asked, _stored(asked, base)))
    settings = resolve(asked.model_copy(update=given | place), base, rules, data)
    return complete(settings, base, rules.chat, data, compute, remote_machine)


def complete(
    settings: RunSettings,
    base: ModelSource,
    chat: ChatFormat,
    data: RunData,
    compute: Compute,
    remote_machine: RemoteMachine | None = None,
) -> RunSpec:
    """Choose the levers that `settings` leave open."""
    train, held_out = data.divide(settings, chat.tokenizer)
    steps = defaults.total_steps(
        settings.max_steps, settings.epochs, len(train), settings.batch_size
    )
    path = choose_forward(base.config, compute, settings.path)
    sizes = model_shape.measure(base, settings.target_modules)
    machine = _machine(settings, base, compute, remote_machine)
    packer = replace(
        _packer(base, machine, path, settings.pack_tokens),
        longest=settings.max_length,
        world=World(0, machine.chips or settings.devices),
    )
    seed = settings.seed if settings.shuffle else None
    batches = Batches(train, packer, settings.batch_size, steps, seed)

    evaluations = 2 + (settings.eval_every and (steps - 1) // settings.eval_every)
    work = workload.of_run(batches, held_out, evaluations)
    if settings.stream:  # what comes later may be longer than its start
        work = replace(work, longest=settings.max_length, trained_share=1)
    job, plan = _plan(settings, sizes, work, machine, path)
    settings = settings.model_copy(update=asdict(plan.levers))
    batches = batches.limited_to(plan.levers.pack_tokens)
    return RunSpec(settings, base, chat, data, batches, held_out, compute, path, job, plan)


def plan_without_data(asked: Settings, remote_machine: RemoteMachine | None) -> Plan:
    """As if every example were `max_length` tokens long."""
    asked = _with_method(asked)
    is_new = asked.from_scratch
    base = from_scratch.without_tokenizer(asked) if is_new else _whole(open_start(asked, [])).base
    compute = _compute(asked, base, remote_machine)
    path = choose_forward(base.config, compute, asked.path)
    sizes = model_shape.measure(base, asked.target_modules)
    machine = _machine(asked, base, compute, remote_machine)
    work = workload.of_length(
        defaults.max_length(asked.max_length, base),
        -(-(asked.batch_size or defaults.batch_size(0)) // (asked.devices or 1)),
        asked.max_steps,
        _packer(base, machine, path, asked.pack_tokens),
    )
    return _plan(asked, sizes, work, machine, path)[1]


def _with_method(asked: Settings) -> Settings:
    """Refuses options that do not go together."""
    if each := asked.per_device_batch_size:
        if asked.batch_size not in (None, batch := each * (asked.devices or 1)):
            raise ConfigError(
                f"per_device_batch_size makes a batch of {batch}, and batch_size is "
                f"{asked.batch_size}.",
                "Leave one of them out.",
            )
        asked = asked.model_copy(update={"batch_size": batch, "per_device_batch_size": None})
    if from_scratch.is_asked(asked):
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


def _compute(asked: Settings, base: ModelSource, remote_machine: RemoteMachine | None) -> Compute:
    if remote_machine:  # the probe still has to run somewhere
        return Compute(memory.CPU, "fp32")
    return choose_compute(asked.device, asked.precision, _stored(asked, base), asked.matmul)


def _stored(asked: Settings, base: ModelSource) -> torch.dtype | None:
    return torch.bfloat16 if asked.from_scratch else base.stored_dtype  # nothing to round yet


def _place(compute: Compute, other: Machine | None) -> dict[str, object]:
    chosen = other or compute
    kind = other.kind if other else compute.device.type
    return {"device": kind, "precision": chosen.precision, "matmul": chosen.matmul}


def _machine(
    asked: Settings, base: ModelSource, compute: Compute, remote_machine: RemoteMachine | None
) -> Machine:
    if remote_machine:
        return remote_machine(asked, _stored(asked, base))
    if asked.quantize == "int8" and compute.device.type == "mps":
        raise ConfigError("MPS has no 8-bit matmul.", "Leave --quantize int8 out.")
    if asked.quantize == "nf4" or asked.optimizer != "adamw":
        bitsandbytes()  # fails now if it is missing, and counts in the baseline if not
    check_count(compute.device, workers := neighbours(asked))
    return machines.this_machine(compute, asked.memory_bytes, workers)


def neighbours(asked: Settings) -> int:
    """How many of the workers are on this machine. torchrun and Ray tell them."""
    return min(asked.devices or 1, int(os.environ.get("LOCAL_WORLD_SIZE", 2**16)))


def from_data_sheet(name: str) -> RemoteMachine:
    """`devices` counts its GPUs or its chips."""

    def machine(asked: Settings, _: object) -> Machine:
        precision = None if asked.precision == "auto" else asked.precision
        one = machines.other_machine(name, precision, asked.memory_bytes)
        return replace(one, chips=one.chips * (asked.devices or 1))

    return machine


def _packer(base: ModelSource, machine: Machine, path: type[Forward], budget: int | None) -> Packer:
    thresholds = rope_thresholds(base.text_config)
    return workload.packer(machine.kind, thresholds, path is not PlainForward, budget)


def _check_for_xla(asked: Settings) -> None:
    """Each of these needs shapes that change, or a kernel that is not XLA's."""
    unsuited = ["dropout", "questions", "other_questions", "tasks", "samples", "quantize"]
    unsuited += sorted(MEMORY_OPTIONS - {"pack_tokens", "recompute_layers", "shard", "stream_from"})
    others = {"optimizer": "adamw8bit", "precision": "fp16", "path": "plain"}
    given = [name for name in unsuited if getattr(asked, name)]
    if given := given + [f"{n} {v}" for n, v in others.items() if getattr(asked, n) == v]:
        raise ConfigError(
            f"--{given[0].replace('_', '-')} does not work with --device xla.",
            "Leave it out. Ask and score the result afterwards, with `tunesmith evaluate`.",
        )


def _plan(
    asked: Settings,
    sizes: model_shape.ModelShape,
    work: workload.Workload,
    machine: Machine,
    path: type[Forward],
) -> tuple[Job, Plan]:
    if machine.chips:
        _check_for_xla(asked)
    job = Job(
        sizes,
        work,
        machine,
        asked.method,
        tuned=path is PackedForward,
        rank=asked.rank,
        dropout=asked.dropout > 0,
        quantize=asked.quantize,
        optimizer=asked.optimizer,
        is_new=asked.from_scratch,
        workers=machine.chips or asked.devices or 1,
    )
    # A checkpoint is written before an older one goes.
    every, at_once = asked.checkpoint_every, asked.keep_checkpoints + 1
    if every is not None:
        at_once = every and min(at_once, (work.steps or every * at_once) // every)
    return job, make_plan(job, asked.model_dump(include=MEMORY_OPTIONS, exclude_none=True), at_once)
