"""Choosing the fastest exact levers that fit."""

from bisect import bisect_left
from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import product
from typing import Any

from tunesmith.config import MemoryOptions
from tunesmith.errors import ConfigError
from tunesmith.memory import estimate
from tunesmith.memory.estimate import Job

# The estimate may be this much too low, and the budget is a promise.
MARGIN = 0.05
_FEWEST_TOKENS = 128

PinnedOptions = Mapping[str, Any]
"""The levers that the user has set."""


def peak(job: Job, levers: MemoryOptions, keep_pages: bool = False) -> int:
    phases = [estimate.loading(job, levers), estimate.evaluation(job, levers)]
    if job.method != "inference":
        phases.append(estimate.training(job, levers, keep_pages))
    return max(memory.total for memory in phases)


def needed(peak_bytes: int) -> int:
    """The smallest budget that a peak fits in."""
    return int(peak_bytes * (1 + MARGIN)) + 1


def fits(job: Job, levers: MemoryOptions) -> bool:
    return needed(peak(job, levers)) <= job.machine.budget and _fits_host(job, levers)


def choose(job: Job, pins: PinnedOptions) -> MemoryOptions:
    """The fastest that fit, or if none do, those that come nearest."""
    _check(job, pins)
    fitting, smallest = [], []
    for ladder in _ladders(job, pins):
        # Each rung needs less of the device than the one before, and more time.
        rung = bisect_left(ladder, True, key=lambda x: needed(peak(job, x)) <= job.machine.budget)
        fitting += [levers for levers in ladder[rung : rung + 1] if _fits_host(job, levers)]
        smallest.append(ladder[-1])
    if fitting:
        return min(fitting, key=lambda levers: estimate.step_seconds(job, levers))
    return min(smallest, key=lambda levers: (not _fits_host(job, levers), peak(job, levers)))


def tighten(job: Job, levers: MemoryOptions) -> MemoryOptions | None:
    """After `levers` ran out of memory: those a third of the way to the least, if there are any."""

    def within(budget: int) -> MemoryOptions:
        return choose(replace(job, machine=replace(job.machine, budget=budget)), {})

    held, least = peak(job, levers), peak(job, within(0))
    if least >= held:
        return None
    tighter = within(needed(least + (held - least) * 2 // 3))
    return tighter if peak(job, tighter) < held else within(0)


def _fits_host(job: Job, levers: MemoryOptions) -> bool:
    machine = job.machine
    return not machine.has_own_memory or estimate.on_host(job, levers).total <= machine.host_budget


def _ladders(job: Job, pins: PinnedOptions) -> Iterator[list[MemoryOptions]]:
    """For each way of setting the other levers, more and more layers recomputed, then streamed."""
    depth, own_memory = job.shape.depth, job.machine.has_own_memory
    trains, frozen = job.method != "inference", job.method != "full"
    choices: dict[str, list[Any]] = {
        "pack_tokens": _pack_sizes(job),
        "narrow_weights": [False, True] if _can_narrow(job) else [False],
        "offload_activations": [False, True] if trains else [False],
        "offload_optimizer": [False, True] if trains and own_memory else [False],
        "stream_from": ["files", "host"] if frozen and own_memory else ["files"],
        "shard": [False, True] if job.workers > 1 and _can_shard(job) else [False],
    }
    if job.machine.chips:  # the compiler places everything
        choices = {"pack_tokens": choices["pack_tokens"], "shard": [True]}
    choices |= {name: [pins[name]] for name in choices.keys() & pins.keys()}
    counts = [(count, 0) for count in range(depth + 1 if trains else 1)]
    if frozen and not job.quantize:
        counts += [(depth * trains, count) for count in range(1, depth + 1)]
    counts = [
        (
            min(depth, pins.get("recompute_layers", again)),
            min(depth, pins.get("stream_layers", out)),
        )
        for again, out in counts
    ]
    for values in product(*choices.values()):
        others = dict(zip(choices, values, strict=True))
        if ladder := [
            MemoryOptions(**others, recompute_layers=max(again, out * trains), stream_layers=out)
            for again, out in counts
            if not (out and others["shard"])
        ]:
            yield ladder


def _pack_sizes(job: Job) -> list[int]:
    """A pack smaller than the longest sequence saves nothing at the peak."""
    sizes, least = [job.workload.fullest], max(job.workload.longest, _FEWEST_TOKENS)
    while sizes[-1] > least:
        sizes.append(max(least, sizes[-1] * 2 // 3))
    return sizes


def _can_narrow(job: Job) -> bool:
    """A model on the plain path may read a layer's weight, or its type, for itself."""
    return job.method != "full" and job.tuned and job.shape.stored_bytes < job.size


def _can_shard(job: Job) -> bool:
    """Both kinds of quantising work in blocks, which would fall elsewhere in a share."""
    return not job.quantize and not (job.method == "full" and job.optimizer != "adamw")


def _check(job: Job, pins: PinnedOptions) -> None:
    if pins.get("shard") and job.workers == 1 and not job.machine.chips:
        raise ConfigError("One worker has none to shard with.", "Add --devices, or drop --shard.")
    if pins.get("shard") and (pins.get("stream_layers") or not _can_shard(job)):
        raise ConfigError(
            "Weights that are quantised or streamed, or whose optimizer has 8 bits, cannot be "
            "sharded.",
            "Leave --shard out.",
        )
    if job.method == "full" and (
        job.quantize or pins.get("stream_layers") or pins.get("narrow_weights")
    ):
        raise ConfigError(
            "quantize, stream_layers and narrow_weights act on frozen weights, and --method full "
            "has none.",
            "Leave them out, or use --method lora.",
        )
    if job.quantize and pins.get("stream_layers"):
        raise ConfigError("Quantised weights cannot be streamed.", "Leave out one of the two.")
    if pins.get("narrow_weights") and not job.tuned:
        raise ConfigError("narrow_weights needs the tuned path.", "Use --stream-layers instead.")
