"""The search for the fastest memory options that fit. None of them changes the result."""

from bisect import bisect_left
from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import product
from typing import Any

from tunesmith.config import MemoryOptions
from tunesmith.errors import ConfigError
from tunesmith.memory import estimate, timing
from tunesmith.memory.job import PlannedJob

# The estimate may be this much too low, and the budget is a promise.
MARGIN = 0.05
_MIN_PACK_TOKENS = 128

PinnedOptions = Mapping[str, Any]
"""The memory options that the user has set, by name. The search leaves them as they are."""


def peak(job: PlannedJob, options: MemoryOptions, keep_pages: bool = False) -> int:
    """The peak device memory, in bytes, over loading, evaluation and training."""
    phases = [estimate.loading(job, options), estimate.evaluation(job, options)]
    if job.method != "inference":
        phases.append(estimate.training(job, options, keep_pages))
    return max(memory.total for memory in phases)


def needed(peak_bytes: int) -> int:
    """The smallest budget that holds `peak_bytes` with the safety margin to spare."""
    return int(peak_bytes * (1 + MARGIN)) + 1


def fits(job: PlannedJob, options: MemoryOptions) -> bool:
    """Whether the job stays within both the device's and the host's budget."""
    return needed(peak(job, options)) <= job.machine.budget and _fits_host(job, options)


def choose(job: PlannedJob, pins: PinnedOptions) -> MemoryOptions:
    """The fastest memory options that fit or, if none do, those that come nearest."""
    _check(job, pins)
    fitting, smallest = [], []
    for ladder in _ladders(job, pins):
        # Each rung needs less of the device than the one before, and more time.
        rung = bisect_left(ladder, True, key=lambda x: needed(peak(job, x)) <= job.machine.budget)
        fitting += [options for options in ladder[rung : rung + 1] if _fits_host(job, options)]
        smallest.append(ladder[-1])
    if fitting:
        return min(fitting, key=lambda options: timing.step_seconds(job, options))
    return min(smallest, key=lambda options: (not _fits_host(job, options), peak(job, options)))


def tighten(job: PlannedJob, options: MemoryOptions, pins: PinnedOptions) -> MemoryOptions | None:
    """The memory options to retry with after an OOM, or None if nothing more can be saved.

    They aim a third of the way from the current peak to the lowest possible one.
    """

    def within(budget: int) -> MemoryOptions:
        return choose(replace(job, machine=replace(job.machine, budget=budget)), pins)

    current, least = peak(job, options), peak(job, within(0))
    if least >= current:
        return None
    tighter = within(needed(least + (current - least) * 2 // 3))
    return tighter if peak(job, tighter) < current else within(0)


def _fits_host(job: PlannedJob, options: MemoryOptions) -> bool:
    is_apart = job.backend.has_own_memory
    return not is_apart or estimate.on_host(job, options).total <= job.machine.host_budget


def _ladders(job: PlannedJob, pins: PinnedOptions) -> Iterator[list[MemoryOptions]]:
    """Lists of candidate options, each ordered from most device memory to least.

    There is one list for each combination of the other options. Along it, ever more layers use
    gradient checkpointing, and then ever more are streamed.
    """
    depth, own_memory = job.shape.depth, job.backend.has_own_memory
    trains, frozen = job.method != "inference", job.method != "full"
    choices: dict[str, list[Any]] = {
        "pack_tokens": _pack_sizes(job),
        "tile_tokens": _tile_sizes(job),
        "narrow_weights": [False, True] if _can_narrow(job) else [False],
        "offload_activations": [False, True] if trains else [False],
        "offload_optimizer": [False, True] if trains and own_memory else [False],
        "stream_from": ["files", "host"] if frozen and own_memory else ["files"],
        "shard": [False, True] if job.workers > 1 and _can_shard(job) else [False],
    }
    if job.machine.matmul == "native":  # it reads any dtype, and fewer bytes are faster
        choices["narrow_weights"] = choices["narrow_weights"][-1:]
    if job.backend.has_fixed_shapes:  # the compiler places everything
        choices = {"pack_tokens": choices["pack_tokens"], "shard": [True]}
    choices |= {name: [pins[name]] for name in choices.keys() & pins.keys()}
    counts = [(count, 0) for count in range(depth + 1 if trains else 1)]
    if frozen and job.quantize != "int8":
        counts += [(depth if trains else 0, count) for count in range(1, depth + 1)]
    for values in product(*choices.values()):
        others = MemoryOptions(**dict(zip(choices, values, strict=True)))
        ladder = []
        for recomputed, streamed in counts:
            streamed = min(depth, pins.get("stream_layers", streamed))
            recomputed = min(depth, pins.get("recompute_layers", recomputed))
            if trains:  # a streamed layer's activations would keep its weights on the device
                recomputed = max(recomputed, streamed)
            if not (streamed and others.shard):
                ladder.append(replace(others, recompute_layers=recomputed, stream_layers=streamed))
        if ladder:
            yield ladder


def _pack_sizes(job: PlannedJob) -> list[int]:
    """The pack sizes to try, largest first. Going below the longest sequence saves nothing."""
    sizes, least = [job.workload.fullest], max(job.workload.longest, _MIN_PACK_TOKENS)
    while sizes[-1] > least:
        sizes.append(max(least, sizes[-1] * 2 // 3))
    return sizes


def _tile_sizes(job: PlannedJob) -> list[int]:
    """The tile sizes to try. Down to the longest sequence, smaller packs save more for less."""
    enough = job.backend.pack_tokens[0]
    sizes = (enough, enough // 8) if job.tuned and job.shape.has_mlps else ()
    return [0, *(size for size in sizes if size < job.workload.longest)]


def _can_narrow(job: PlannedJob) -> bool:
    """Whether frozen weights can stay in a stored dtype that is narrower than the compute dtype.

    Not on the plain path, where a model's own code may read a layer's weight or its dtype.
    """
    return job.method != "full" and job.tuned and job.shape.stored_bytes < job.size


def _can_shard(job: PlannedJob) -> bool:
    """Whether FSDP can be used. Sharding would move the blocks of quantised weights or state."""
    if job.method == "full":
        return job.optimizer == "adamw"
    return not (job.quantize or job.shape.is_quantized)


def _check(job: PlannedJob, pins: PinnedOptions) -> None:
    if pins.get("shard") and job.workers == 1 and not job.machine.chips:
        raise ConfigError("--shard needs more than one worker.", "Add --devices, or drop --shard.")
    if pins.get("shard") and (pins.get("stream_layers") or not _can_shard(job)):
        raise ConfigError(
            "FSDP cannot shard quantised weights, streamed layers or an 8-bit optimizer.",
            "Leave --shard out.",
        )
    needs_frozen_weights = job.quantize or pins.get("stream_layers") or pins.get("narrow_weights")
    if job.method == "full" and needs_frozen_weights:
        raise ConfigError(
            "quantize, stream_layers and narrow_weights act on frozen weights, and --method full "
            "has none.",
            "Leave them out, or use --method lora.",
        )
    if job.quantize == "int8" and pins.get("stream_layers"):
        raise ConfigError("Weights in int8 cannot be streamed.", "Leave out one of the two.")
    if pins.get("narrow_weights") and not job.tuned:
        raise ConfigError(
            "--narrow-weights needs tunesmith's own forward pass, which this run lacks.",
            "Use --stream-layers instead.",
        )
    if pins.get("tile_tokens") and not (job.tuned and job.shape.has_mlps):
        raise ConfigError(
            "--tile-tokens needs a model with MLPs, on tunesmith's own forward pass.",
            "Use --recompute-layers instead.",
        )
