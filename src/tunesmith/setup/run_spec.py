"""From what the user asked for to a RunSpec: frozen settings, tokens and a memory plan.

No weights are loaded here.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from tunesmith.backends.devices import Compute
from tunesmith.backends.machines import Machine
from tunesmith.backends.world import SINGLE, World
from tunesmith.config import MEMORY_OPTIONS, RunSettings, Settings
from tunesmith.data import validation
from tunesmith.data.batching.ordering import Subset
from tunesmith.data.batching.packing import Batches, Packer
from tunesmith.data.chat.chat_format import ChatFormat
from tunesmith.data.prompting import Prompting
from tunesmith.data.sources.find import Source, as_given
from tunesmith.errors import ConfigError, DataError
from tunesmith.memory import model_shape, workload
from tunesmith.memory.inputs import Job
from tunesmith.memory.plan import Plan, make_plan
from tunesmith.models.adapters.lora import Adapter
from tunesmith.models.forward.base import rope_thresholds
from tunesmith.models.forward.overflow import needs_fp32
from tunesmith.models.forward.packed import PackedForward
from tunesmith.models.forward.plain import PlainForward
from tunesmith.models.forward.probe import ForwardChoice, choose_forward
from tunesmith.models.forward.rehearsal import Recipe
from tunesmith.models.sources import ModelSource
from tunesmith.models.targets import Target, find_target
from tunesmith.runs.folder import fetch_target, find_weights, run_around
from tunesmith.setup import conflicts, continuation, defaults, from_scratch, objective
from tunesmith.setup.machine import RemoteMachine, compute_for, frozen_place, machine_for
from tunesmith.setup.preprocessing import unlearned_markers, with_added_tokens
from tunesmith.setup.prompting import of_tokens
from tunesmith.setup.resolve import resolve
from tunesmith.setup.run_data import (
    RunData,
    check_weights,
    resolved_objective,
    tokens_to_evaluate,
    tokens_to_train,
)


@dataclass(frozen=True, slots=True)
class RunSpec:
    """Everything that a run needs except the weights."""

    settings: RunSettings
    base: ModelSource
    chat: ChatFormat
    data: RunData
    batches: Batches
    held_out: Subset
    compute: Compute
    forward: ForwardChoice
    job: Job
    plan: Plan  # to start with; in mid-run, ask the trainer's LivePlan
    pinned: list[str] = field(default_factory=list)  # the memory options that the user has set
    initial_adapter: Adapter | None = None  # that is trained further, in place of a new one
    reward_functions: Sequence[Callable[..., Any]] = ()  # those that came from Python
    callbacks: Sequence[Callable[..., Any]] = ()  # the same
    has_begun: bool = False  # until it has, its folder may still hold a run that it overwrites

    @property
    def prompting(self) -> Prompting:
        """How its rows became prompts, which is how the result is prompted in use."""
        return of_tokens(self.data.train, self.chat)

    @property
    def is_a_chat_model(self) -> bool:
        """Whether the result is saved with a chat template."""
        return self.data.train.has_chats or not (
            self.chat.is_plain or self.settings.model.from_scratch
        )


def open_start(asked: Settings, sources: list[Source]) -> Target:
    """The model that training starts from."""
    asked = conflicts.reconciled(asked)
    if asked.model.from_scratch:
        return from_scratch.new_target(asked, sources)
    if asked.model.initial_adapter:  # which names its own base
        target = find_target(find_weights(fetch_target(asked.model.initial_adapter)))
        if target.adapter is None:
            raise ConfigError(
                f"{asked.model.initial_adapter} is no adapter.", "Name it as `model`."
            )
        return target
    target = find_target(find_weights(fetch_target(str(asked.model.name))), asked.model.revision)
    return target if target.adapter else with_added_tokens(target, asked.model.add_tokens)


def resolve_run(
    sources: list[Source],
    eval_sources: list[Source],
    asked: Settings,
    remote: RemoteMachine | None = None,
) -> RunSpec:
    """Tokenise the data, settle every setting that was left open, and plan the memory."""
    check_weights(asked.data.weights, sources)
    asked = conflicts.reconciled(asked)
    target = open_start(asked, sources)
    asked = conflicts.reconciled(continuation.with_adapter(asked, target))
    run = None if asked.model.from_scratch else run_around(target.tokenizer.name)
    if not asked.model.from_scratch:
        asked = asked.replace(**continuation.as_trained(asked.reading, target, sources).given())
    train, preprocessor = tokens_to_train(
        target, sources, asked, learns_rows=asked.model.method == "full"
    )
    base, data = target.base, RunData(validation.checked(train, asked.reading), None)
    if eval_sources:
        data = RunData.with_eval(train, tokens_to_evaluate(eval_sources, preprocessor))
        validation.compare(*data.stores)
    elif run and target.adapter:
        with suppress(DataError):  # it has lost its tokens
            data = replace(data, seen=RunData.of_run(run).trained_on(run.read_settings()))
    compute = compute_for(asked, base, remote)
    given = {"data": as_given(sources), "eval_data": as_given(eval_sources)}
    given_here = given | frozen_place(asked, base, compute, remote)
    found = {"stream": sources[0].stream is not None, "objective": resolved_objective(preprocessor)}
    asked = asked.replace(**given_here | found)
    objective.check(asked, train)
    settings = resolve(asked, base, preprocessor, data)
    spec = plan_run(settings, base, preprocessor.chat, data, compute, remote)
    conflicts.warn_of_idle_options(
        asked, spec.settings, spec.batches.steps, len(spec.held_out), bool(data.image_tokens)
    )
    return replace(spec, pinned=sorted(_pins(asked)), initial_adapter=target.adapter)


def has_unlearned_markers(spec: RunSpec) -> bool:
    """Download the weights if resolving could not look at them, and check the template's tokens.

    If this is true, the run must be resolved again, and then takes a template that it can learn.
    """
    is_known = spec.settings.model.from_scratch or spec.base.is_downloaded or spec.initial_adapter
    if is_known or not spec.data.train.has_chats:
        return False
    spec.base.weight_files()
    return bool(unlearned_markers(spec.base, spec.chat))


def overflows_fp16(spec: RunSpec, asked: Settings) -> bool:
    """If `auto` has taken fp16 on this machine, download the weights and try the first pack.

    If this is true, the run must be resolved again in fp32.
    """
    if (
        asked.parallel.precision != "auto"
        or spec.compute.precision != "fp16"
        or spec.settings.model.from_scratch
    ):
        return False
    packer = replace(spec.batches.packer, world=SINGLE).limited_to(spec.plan.levers.pack_tokens)
    pack = packer.pack(workload.as_trained(spec.batches.of_step(1), spec.settings))[0]
    return needs_fp32(
        spec.base, spec.compute, spec.forward, pack, spec.settings.model.method == "full"
    )


def with_revision(spec: RunSpec) -> RunSpec:
    """The spec with the base model's exact revision, by which resuming notices a change."""
    if spec.settings.model.from_scratch:
        return spec
    return replace(spec, settings=spec.settings.replace(revision=spec.base.revision()))


def plan_run(
    settings: RunSettings,
    base: ModelSource,
    chat: ChatFormat,
    data: RunData,
    compute: Compute,
    remote: RemoteMachine | None = None,
) -> RunSpec:
    """Lay out the batches, and choose the memory options that `settings` leave open."""
    train, held_out = data.divide(settings, chat.tokenizer)
    steps = defaults.total_steps(
        settings.optimizer.max_steps,
        settings.optimizer.epochs,
        len(train),
        settings.optimizer.batch_size,
    )
    conflicts.check_for_device(settings.parallel.device, settings)
    recipe = Recipe()
    if settings.model.method == "lora":
        quantize = (
            None if remote else settings.model.quantize
        )  # the other machine rehearses that itself
        recipe = Recipe(lora=True, dropout=settings.lora.dropout > 0, quantize=quantize)
    forward = choose_forward(base.config, compute, settings.parallel.path, recipe)
    conflicts.check_for_images(settings, bool(data.image_tokens), forward.kind is PackedForward)
    shape = model_shape.measure(base, settings.lora.target_modules)
    machine = machine_for(settings, base, compute, remote)
    packer = replace(
        _packer(base, machine, forward, settings.memory.pack_tokens),
        longest=settings.data.max_length,
        world=World(0, machine.chips or settings.parallel.devices),
    )
    seed = settings.run.seed if settings.data.shuffle else None
    batches = Batches(train, packer, settings.optimizer.batch_size, steps, seed)

    evaluations = 2 + (settings.evaluation.every and (steps - 1) // settings.evaluation.every)
    work = workload.of_run(batches, held_out, evaluations, settings)
    images = sum(int(store.pictures.index["tokens"].sum()) for store in data.stores)
    work = replace(work, image_tokens=data.image_tokens, images=images)
    if settings.data.stream:  # what comes later may be longer than its start
        work = replace(work, longest=settings.data.max_length, trained_share=1)
    job, plan = _plan(settings, base, shape, work, machine, forward)
    settings = settings.replace(**asdict(plan.levers))
    return RunSpec(settings, base, chat, data, batches, held_out, compute, forward, job, plan)


def plan_without_data(asked: Settings, remote: RemoteMachine | None) -> Plan:
    """The memory plan of a run in which every example is `max_length` tokens long."""
    asked = conflicts.reconciled(asked)
    if asked.model.from_scratch:
        base = from_scratch.without_tokenizer(asked)
    else:
        target = open_start(asked, [])
        base, asked = target.base, continuation.with_adapter(asked, target)
    compute = compute_for(asked, base, remote)
    forward = choose_forward(
        base.config, compute, asked.parallel.path, Recipe(asked.model.method == "lora")
    )
    shape = model_shape.measure(base, asked.lora.target_modules)
    machine = machine_for(asked, base, compute, remote)
    conflicts.check_for_device(machine.kind, asked)
    work = workload.of_length(
        defaults.max_length(asked.data.max_length, base),
        -(-(asked.optimizer.batch_size or defaults.batch_size(0)) // (asked.parallel.devices or 1)),
        asked.optimizer.max_steps,
        _packer(base, machine, forward, asked.memory.pack_tokens),
    )
    return _plan(asked, base, shape, work, machine, forward)[1]


def _packer(
    base: ModelSource, machine: Machine, forward: ForwardChoice, budget: int | None
) -> Packer:
    thresholds = rope_thresholds(base.text_config)
    return workload.packer(machine.kind, thresholds, forward.kind is not PlainForward, budget)


def _pins(asked: Settings) -> dict[str, object]:
    return asked.memory.model_dump(include=MEMORY_OPTIONS, exclude_none=True)


def _plan(
    asked: Settings,
    base: ModelSource,
    shape: model_shape.ModelShape,
    work: workload.Workload,
    machine: Machine,
    forward: ForwardChoice,
) -> tuple[Job, Plan]:
    conflicts.warn_of_emulation(machine)
    job = Job(
        shape,
        work,
        machine,
        asked.model.method,
        tuned=forward.kind is PackedForward,
        rank=asked.lora.rank,
        dropout=asked.lora.dropout > 0,
        quantize=asked.model.quantize,
        optimizer=asked.optimizer.name,
        is_new=asked.model.from_scratch,
        workers=machine.chips or asked.parallel.devices or 1,
        blocks=forward.fusion.blocks,
        trains_vision=asked.model.train_vision,
        trained_rows=shape.tables
        if asked.lora.train_embeddings
        else len(base.trained_ids) * shape.width * 2,
    )
    # A checkpoint is written before an older one goes.
    every, at_once = asked.run.checkpoint_every, asked.run.keep_checkpoints + 1
    if every is not None:
        at_once = every and min(at_once, (work.steps or every * at_once) // every)
    return job, make_plan(job, _pins(asked), at_once, keeps_best=asked.evaluation.keep == "best")
