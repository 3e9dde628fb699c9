"""The memory plan: what a job will need, whether it fits, and what to change if it does not."""

import math
from bisect import bisect_left
from dataclasses import dataclass, replace

from tunesmith.backends.machines import GIB
from tunesmith.config import MemoryOptions
from tunesmith.config.hardware import data_sheet
from tunesmith.errors import FitError
from tunesmith.memory import estimate, search, timing
from tunesmith.memory.estimate import Memory
from tunesmith.memory.job import FP32, PlannedJob
from tunesmith.memory.search import PinnedOptions
from tunesmith.storage import format_bytes

_KEPT_PAGES_HEADROOM = 1.25  # fragmentation is harder to predict than tensors
_WORTH_SUGGESTING = 0.85  # suggest a change only if a step would take less than this share
_LENGTH_STEP = 64
_DRIFT = 1.15  # past the planned peak; emptying the allocator after each step costs a third


@dataclass(frozen=True, slots=True)
class Plan:
    """The estimated memory, disk and time of a job, with the memory options chosen for it."""

    fits: bool
    peak_memory_bytes: int  # on one device; on a CPU or a Mac, of a worker's whole process
    budget_bytes: int
    parameters: int
    trainable_parameters: int
    levers: MemoryOptions  # the memory options
    keep_pages: bool  # glibc holds freed memory for reuse: faster, and it needs more
    device_memory: dict[str, Memory]  # by phase
    host_memory: dict[str, Memory]
    host_budget_bytes: int
    naive_memory: Memory
    disk_bytes: dict[str, int]
    step_seconds: float
    steps: int | None
    seconds: float | None
    longest: int  # tokens in the longest sequence
    layers: int
    hardware: str
    devices: int
    precision: str
    measured: bool  # false for hardware that is known only from its data sheet
    suggestions: list[str]

    def require_fit(self) -> None:
        """Raise `FitError`, with the changes that would help, if the job does not fit."""
        if not self.fits:
            raise FitError(
                f"This does not fit in {format_bytes(self.budget_bytes)} on {self.hardware}: "
                f"at best it takes {format_bytes(self.peak_memory_bytes)}, and a plan keeps "
                f"{search.MARGIN:.0%} to spare.",
                "\n".join(self.suggestions),
            )

    def describe_levers(self) -> str:
        """The memory options in use, as a comma-separated phrase."""
        options, layers = self.levers, f"of {self.layers} layers"
        checkpointed = options.recompute_layers
        replicated = self.devices > 1 and not options.shard
        source = "host memory" if options.stream_from == "host" else "disk"
        phrases = {
            f"weights sharded over {self.devices} workers": options.shard,
            f"all weights on each of {self.devices} workers": replicated,
            f"sample packing up to {options.pack_tokens:,} tokens": True,
            "frozen weights kept in their stored dtype": options.narrow_weights,
            f"gradient checkpointing on {checkpointed} {layers}": checkpointed,
            f"MLPs tiled by {options.tile_tokens:,} tokens": options.tile_tokens,
            "activation offloading": options.offload_activations,
            "optimizer state offloaded to the host": options.offload_optimizer,
            f"{options.stream_layers} {layers} streamed from {source}": options.stream_layers,
        }
        return ", ".join(phrase for phrase, used in phrases.items() if used)


def cache_limit(plan: Plan) -> int:
    """The size of the process, in bytes, past which the allocators' caches are emptied."""
    return min(plan.budget_bytes, int(_DRIFT * plan.peak_memory_bytes))


def make_plan(
    job: PlannedJob, pins: PinnedOptions, checkpoints: int = 0, keeps_best: bool = False
) -> Plan:
    """Choose the fastest memory options that fit, and estimate the job under them.

    `pins` are the options that the user set, and `checkpoints` is how many can be on disk at once.
    If the run `keeps_best`, each of them may hold other weights as the best so far.
    """
    options, shape, machine = search.choose(job, pins), job.shape, job.machine
    fits, trains = search.fits(job, options), job.method != "inference"
    roomy = search.peak(job, options, keep_pages=True) * _KEPT_PAGES_HEADROOM <= machine.budget
    # FSDP's short-lived buffers fragment the heap: with kept pages it measured a quarter larger.
    keep_pages = job.backend.is_host and roomy and not options.shard

    device = {"training": estimate.training(job, options, keep_pages)} if trains else {}
    device["evaluation"] = estimate.evaluation(job, options)
    host = {"training": estimate.on_host(job, options)} if machine.backend.has_own_memory else {}
    host["export"] = estimate.export(job)
    result = job.trainable * FP32
    checkpoint = result + estimate.moment_bytes(job, job.trainable)
    run = result * (1 + keeps_best * max(1, checkpoints)) + checkpoints * checkpoint
    merged = (shape.parameters + shape.towers) * shape.stored_bytes
    export = result if job.method == "full" else merged
    step, steps = timing.step_seconds(job, options), job.workload.steps
    suggestions = _speed_suggestions(job, options) if fits else _fit_suggestions(job, options, pins)
    return Plan(
        fits=fits,
        peak_memory_bytes=search.peak(job, options, keep_pages),
        budget_bytes=machine.budget,
        parameters=shape.parameters,
        trainable_parameters=job.trainable,
        levers=options,
        keep_pages=keep_pages,
        device_memory=device,
        host_memory=host,
        host_budget_bytes=machine.host_budget,
        naive_memory=estimate.naive(job),
        disk_bytes={"model": shape.checkpoint_bytes, "run": run, "export": export},
        step_seconds=step,
        steps=steps,
        seconds=steps and steps * step + timing.evaluation_seconds(job),
        longest=job.workload.longest,
        layers=shape.depth,
        hardware=machine.name,
        devices=job.workers,
        precision=machine.precision,
        measured=machine.measured,
        suggestions=suggestions,
    )


def _lossy_variants(job: PlannedJob) -> dict[str, PlannedJob]:
    """Variants of the job that save memory or time but change the result, by their flag."""
    variants = {}
    if job.method == "lora" and not job.quantize and job.backend.supports("quantize"):
        variants["--quantize nf4 (QLoRA: 4-bit frozen weights)"] = replace(job, quantize="nf4")
        if job.machine.int8_gain > 1:
            variants["--quantize int8 (8-bit arithmetic)"] = replace(job, quantize="int8")
    has_adamw = job.method == "full" and job.optimizer == "adamw"
    if has_adamw and job.backend.supports("optimizer adamw8bit"):
        eight_bit = replace(job, optimizer="adamw8bit")
        variants["--optimizer adamw8bit (8-bit optimizer state)"] = eight_bit
    return variants


def _speed_suggestions(job: PlannedJob, options: MemoryOptions) -> list[str]:
    now, suggestions = timing.step_seconds(job, options), []
    if job.quantize == "int8" and job.machine.measured and job.machine.int8_gain < 1:
        return ["This machine has no fast 8-bit matmul, so --quantize int8 will slow it down."]
    for change, variant in _lossy_variants(job).items():
        its_options = search.choose(variant, {})
        share = timing.step_seconds(variant, its_options) / now
        if search.fits(variant, its_options) and share < _WORTH_SUGGESTING:
            suggestions.append(
                f"{change} would take about {share:.0%} of the time, but changes the result."
            )
    return suggestions


def _fit_suggestions(job: PlannedJob, nearest: MemoryOptions, pins: PinnedOptions) -> list[str]:
    """Changes that each make the job fit on their own, the least intrusive first."""
    changes = []
    if pins and _can_fit(job):
        changes.append(f"leave {' and '.join(pins)} for the plan to choose")
    changes += [
        f"use {change}" for change, variant in _lossy_variants(job).items() if _can_fit(variant)
    ]
    half = replace(job, machine=replace(job.machine, precision="bf16"))
    if job.size == FP32 and _can_fit(half):
        changes.append("use --precision bf16")
    if length := _longest_that_fits(job):
        changes.append(f"use --max-length {length}")
    ranks = (rank for rank in (64, 32, 16, 8, 4) if job.method == "lora" and rank < job.rank)
    if rank := next((rank for rank in ranks if _can_fit(replace(job, rank=rank))), None):
        changes.append(f"use --rank {rank}")
    if job.method == "full" and _can_fit(replace(job, method="lora")):
        changes.append("use --method lora")
    least = math.ceil(10 * search.needed(search.peak(job, nearest)) / GIB) / 10
    if least * GIB > job.machine.budget:
        here = f"give it {least:g} GiB (--memory {least:g}GiB), if that much is free"
        may_have = job.machine.measured or least <= data_sheet(job.machine.name).gib
        changes.append(here if may_have else f"use a device with {least:g} GiB free")
    if job.backend.has_own_memory and not changes:
        changes.append(f"give the host {format_bytes(estimate.on_host(job, nearest).total)}")
    return [f"{'Or' if index else 'To fit,'} {change}." for index, change in enumerate(changes)]


def _longest_that_fits(job: PlannedJob) -> int | None:
    def is_too_long(length: int) -> bool:
        work = job.workload
        held_out = min(length, work.longest_held_out)
        shorter = replace(work, longest=length, longest_held_out=held_out, trained_share=1)
        return not _can_fit(replace(job, workload=shorter))

    lengths = range(_LENGTH_STEP, job.workload.longest, _LENGTH_STEP)
    fitting = 0 if job.workload.cached_tokens else bisect_left(lengths, True, key=is_too_long)
    return lengths[fitting - 1] if fitting else None


def _can_fit(job: PlannedJob) -> bool:
    return search.fits(job, search.choose(job, {}))
