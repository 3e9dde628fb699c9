"""`RunSpec`, which is all that a run needs except its weights, and planning one for a machine."""

import logging
import math
import os
from collections.abc import Callable
from dataclasses import asdict, dataclass, field, replace
from typing import Self

import torch

from tunesmith.backends import BACKENDS, machines
from tunesmith.backends.devices import Compute, choose_backend, choose_compute
from tunesmith.backends.machines import Machine
from tunesmith.backends.memory import CPU
from tunesmith.backends.world import World
from tunesmith.config import MEMORY_OPTIONS, RunSettings, Settings
from tunesmith.config.settings import Callables
from tunesmith.data.batching.ordering import Subset
from tunesmith.data.batching.packing import Batches
from tunesmith.data.chat.chat_format import ChatFormat
from tunesmith.data.prompting import Prompting
from tunesmith.errors import ConfigError
from tunesmith.memory import layer, model_shape, workload
from tunesmith.memory.job import PlannedJob
from tunesmith.memory.plan import Plan, make_plan
from tunesmith.models.adapters.lora import Adapter
from tunesmith.models.forward.base import PlainForward, rope_thresholds
from tunesmith.models.forward.packed import PackedForward
from tunesmith.models.forward.probe import ForwardChoice, choose_forward
from tunesmith.models.forward.rehearsal import Recipe
from tunesmith.models.sources import ModelSource, Target
from tunesmith.ops.quantized import bitsandbytes
from tunesmith.setup import conflicts, defaults, preprocessing
from tunesmith.setup.prompting import of_tokens
from tunesmith.setup.run_data import RunData
from tunesmith.shell import as_flag

log = logging.getLogger(__name__)

RemoteMachine = Callable[[Settings, torch.dtype | None], Machine]
"""Describes one worker's share of another machine, for weights that are stored in a dtype."""


@dataclass(frozen=True, slots=True)
class RunSpec:
    """Everything that a run needs except the weights."""

    settings: RunSettings
    base: ModelSource
    initial_adapter: Adapter | None  # that is trained further, in place of a new one
    chat: ChatFormat
    data: RunData
    batches: Batches
    held_out: Subset
    compute: Compute
    forward: ForwardChoice
    job: PlannedJob
    plan: Plan  # to start with; in mid-run, ask the trainer's LivePlan
    pinned: list[str]  # the memory options that the user has set
    callables: Callables = field(default_factory=Callables)
    has_begun: bool = False  # until it has, its folder may still hold a run that it overwrites

    @property
    def prompting(self) -> Prompting:
        """How its rows became prompts, which is how the result is prompted in use."""
        return of_tokens(self.data.train, self.chat)

    @property
    def is_a_chat_model(self) -> bool:
        """Whether the result is saved with a chat template."""
        has_own_template = not (self.chat.is_plain or self.settings.model.from_scratch)
        return self.data.train.has_chats or has_own_template


def compute_for(asked: Settings, device: str, stored: torch.dtype | None) -> Compute:
    """The precision and matmul that a new run gets on a device of this machine."""
    is_full = asked.model.method == "full" and not asked.model.from_scratch
    return choose_compute(device, asked.parallel.precision, stored, asked.parallel.matmul, is_full)


@dataclass(frozen=True, slots=True)
class Hardware:
    """What a run is planned for: this machine, a cluster's worker, or a data sheet's device."""

    compute: Compute  # in this process, which for a remote run only runs the probe
    remote: Machine | None = None

    @classmethod
    def choose(cls, asked: Settings, base: ModelSource, remote: RemoteMachine | None) -> Self:
        """Resolve `auto` for the device, the precision and the matmul."""
        stored = torch.bfloat16 if asked.model.from_scratch else base.stored_dtype
        if remote:
            return cls(Compute(CPU, "fp32"), remote(asked, stored))
        return cls(compute_for(asked, asked.parallel.device, stored))

    @classmethod
    def as_frozen(cls, settings: RunSettings, remote: RemoteMachine | None) -> Self:
        """A run's own device and precision, with the default matmul if its own fails here."""
        if remote:
            return cls(Compute(CPU, "fp32"), remote(settings, None))
        backend, precision = choose_backend(settings.parallel.device), settings.parallel.precision
        if settings.parallel.matmul in backend.working_matmuls(precision):
            return cls(Compute(backend.device, precision, settings.parallel.matmul))
        # int16 only stands in for fp32, so a run goes on where its kernels cannot be compiled.
        return cls(Compute(backend.device, "fp32" if precision == "int16" else precision))

    @property
    def settings(self) -> dict[str, str]:
        """The values of `device`, `precision` and `matmul` that a run freezes."""
        device = self.remote.kind if self.remote else self.compute.device.type
        chosen = self.remote or self.compute
        return {"device": device, "precision": chosen.precision, "matmul": chosen.matmul}

    def measure(self, asked: Settings) -> Machine:
        """The memory and speed that one worker of the run will have."""
        if self.remote:
            return self.remote
        if asked.model.quantize == "nf4" or asked.optimizer.name != "adamw":
            bitsandbytes()  # fails now if it is missing, and counts in the baseline if not
        # torchrun and Ray tell each worker how many share its host.
        workers = min(asked.parallel.devices or 1, int(os.environ.get("LOCAL_WORLD_SIZE", 2**16)))
        kind, present = self.compute.backend.name, self.compute.backend.count()
        if workers > present:
            raise ConfigError(
                f"There are {workers} workers for {present} {kind} device on this machine.",
                f"Use --devices {present}, or name a cluster with --ray.",
            )
        return machines.this_machine(self.compute, asked.placement.memory_bytes, workers)


def named_hardware(name: str, asked: Settings, stored: torch.dtype | None) -> Machine:
    """Hardware that is known from its data sheet. `devices` counts its GPUs or its chips."""
    precision = None if asked.parallel.precision == "auto" else asked.parallel.precision
    budget, stored_bytes = asked.placement.memory_bytes, (stored or torch.float32).itemsize
    one = machines.other_machine(name, precision, budget, stored_bytes)
    return replace(one, chips=one.chips * (asked.parallel.devices or 1))


def plan_run(
    settings: RunSettings, start: Target, chat: ChatFormat, data: RunData, hardware: Hardware
) -> RunSpec:
    """Lay out the batches, and choose the memory options that `settings` leave open."""
    base, optimizer, longest = start.base, settings.optimizer, settings.data.max_length
    planner = _Planner(settings, base, hardware)
    is_packed = planner.forward.kind is PackedForward
    conflicts.check_for_images(settings, bool(data.image_tokens), is_packed)

    train, held_out = data.divide(settings, chat.tokenizer)
    batch = optimizer.batch_size
    steps = defaults.total_steps(optimizer.max_steps, optimizer.epochs, len(train), batch)
    world = World(0, planner.workers)
    packer = replace(planner.packer, longest=longest, world=world)
    seed = settings.run.seed if settings.data.shuffle else None
    batches = Batches(train, packer, batch, steps, seed)

    evaluations = 2 + (settings.evaluation.every and (steps - 1) // settings.evaluation.every)
    work = workload.of_run(batches, held_out, evaluations, settings)
    images = sum(int(store.pictures.index["tokens"].sum()) for store in data.stores)
    work = replace(work, image_tokens=data.image_tokens, images=images)
    if settings.data.stream:  # what comes later may be longer than its start
        work = replace(work, longest=longest, trained_share=1)
    job, plan = planner.plan(work)
    return RunSpec(
        settings=settings.replace(**asdict(plan.levers)),
        base=base,
        initial_adapter=start.adapter,
        chat=chat,
        data=data,
        batches=batches,
        held_out=held_out,
        compute=hardware.compute,
        forward=planner.forward,
        job=job,
        plan=plan,
        pinned=sorted(planner.pins),
    )


def plan_by_length(asked: Settings, base: ModelSource, hardware: Hardware) -> Plan:
    """The memory plan of a run in which every example is `max_length` tokens long."""
    planner = _Planner(asked, base, hardware)
    length = preprocessing.max_length(asked.data.max_length, base)
    batch = asked.optimizer.batch_size or defaults.batch_size(0)
    on_a_worker = math.ceil(batch / (asked.parallel.devices or 1))
    work = workload.of_length(length, on_a_worker, asked.optimizer.max_steps, planner.packer)
    return planner.plan(work)[1]


class _Planner:
    """The part of a memory plan that the data has no say in: the model, on this hardware."""

    def __init__(self, asked: Settings, base: ModelSource, hardware: Hardware) -> None:
        _check_for_device(hardware.settings["device"], asked)
        recipe = Recipe()
        if asked.model.method == "lora":
            quantize = None if hardware.remote else asked.model.quantize  # it rehearses that itself
            recipe = Recipe(lora=True, dropout=asked.lora.dropout > 0, quantize=quantize)
        self.forward = choose_forward(base.config, hardware.compute, asked.parallel.path, recipe)
        self._asked, shape = asked, model_shape.ModelShape(base, asked.lora.target_modules)
        machine = hardware.measure(asked)  # last, to count all that is loaded
        _warn_of_emulation(machine)
        self.workers = machine.chips or asked.parallel.devices or 1
        self.pins = asked.memory.model_dump(include=MEMORY_OPTIONS, exclude_none=True)
        added_rows = len(base.trained_ids) * shape.width * 2
        self._job = PlannedJob(
            shape,
            workload.Workload(1, 1),
            machine,
            asked.model.method,
            tuned=self.forward.kind is PackedForward,
            rank=asked.lora.rank,
            dropout=asked.lora.dropout > 0,
            quantize=asked.model.quantize,
            optimizer=asked.optimizer.name,
            is_new=asked.model.from_scratch,
            workers=self.workers,
            blocks=self.forward.fusion.blocks,
            trains_vision=asked.model.train_vision,
            trained_rows=shape.tables if asked.lora.train_embeddings else added_rows,
        )
        thresholds, tokens = rope_thresholds(base.text_config), asked.memory.pack_tokens
        can_pack, share = self.forward.kind is not PlainForward, layer.inherited_share(self._job)
        self.packer = workload.packer(machine.backend, thresholds, can_pack, tokens, share)

    def plan(self, work: workload.Workload) -> tuple[PlannedJob, Plan]:
        asked, job = self._asked, replace(self._job, workload=work)
        # A checkpoint is written before an older one goes.
        every, at_once = asked.run.checkpoint_every, asked.run.keep_checkpoints + 1
        if every == 0:
            at_once = 0
        elif every and work.steps:
            at_once = min(at_once, work.steps // every)
        return job, make_plan(job, self.pins, at_once, keeps_best=asked.evaluation.keep == "best")


def _check_for_device(device: str, asked: Settings) -> None:
    """Refuse the options that do not work on this kind of device."""
    for option, reason in BACKENDS[device].unsupported.items():
        name, _, value = option.partition(" ")
        is_asked = asked[name] == value if value else asked[name]
        if is_asked:
            raise ConfigError(
                f"{as_flag(option)} does not work with --device {device}: {reason}.",
                "Leave it out, or use another --device.",
            )


def _warn_of_emulation(machine: Machine) -> None:
    """Warn if bf16 was asked for on a GPU that lacks it."""
    if machine.precision == "bf16" and machine.lacks_bf16:
        log.warning(
            f"The {machine.name} only emulates bf16, which is several times slower than fp16. "
            "Use --precision auto."
        )
