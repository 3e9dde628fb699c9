"""Estimates of the time that a job takes under a given set of memory options."""

import math

from tunesmith.config import MemoryOptions
from tunesmith.memory import estimate
from tunesmith.memory.job import FP32, PlannedJob

_INT8_OVERHEAD = 0.5  # of the exact matmul's time, to rotate and round its operands
_LAYER_SECONDS = 1.5e-3  # of Python and dispatch, in one pass through one layer
_CPU_OTHER_WORK = 0.3  # of the matmuls' time in fp32: attention's softmax, norms and rounding


def step_seconds(job: PlannedJob, options: MemoryOptions) -> float:
    """The estimated time of one optimizer step: compute, memory traffic and dispatch."""
    shape, workload, machine, backend = job.shape, job.workload, job.machine, job.backend
    packs = math.ceil(workload.step_tokens / max(options.pack_tokens, workload.mean_length))
    fullness = workload.step_tokens / packs / job.full_pack(options)
    recomputed_share = options.recomputed(shape.depth, fullness) / shape.depth
    passes = {"inference": 1, "lora": 2, "full": 3}[job.method]  # in forward passes' FLOPs
    layer_passes = passes + recomputed_share
    forward = _forward_flops(job)
    if job.quantize == "int8":
        share = _INT8_OVERHEAD + 1 / (machine.int8_gain or 1)
        matmul_share = _achieved_flops(job) / machine.flops
        forward -= 2 * shape.depth * shape.linears.total * (1 - share) * matmul_share
    flops = workload.step_tokens * (layer_passes * forward + passes * _head_flops(job))
    if job.trains_vision:  # its layers are all recomputed
        flops += (passes + 1) * shape.vision.flops(workload.image_share * workload.step_tokens)

    # A weight that is upcast or dequantised before its matmul crosses memory twice.
    crossings = 2 if options.narrow_weights or job.quantize == "nf4" else 1
    through_memory = packs * layer_passes * shape.depth * shape.matrices * job.size * crossings
    sweeps = packs * min(passes, 2)
    over_link = sweeps * options.stream_layers * estimate.streamed_bytes(job)
    over_link *= 1 if options.stream_from == "host" else 1.5
    if options.offload_activations:
        offloaded = workload.step_tokens * recomputed_share * shape.depth * shape.width
        over_link += 2 * offloaded * job.stream_size
    if job.offloads_optimizer(options):
        over_link += 2 * estimate.moment_bytes(job, job.own_trainable(options))
    moving = through_memory / backend.memory_speed + over_link / backend.link_speed
    moving += sweeps * _uncached_bytes(job, options) / machine.disk_speed
    moving += _communication_bytes(job, options, packs) / backend.peer_speed
    dispatch = packs * layer_passes * shape.depth * _LAYER_SECONDS
    return flops / _achieved_flops(job) + moving + dispatch


def needed_flops(job: PlannedJob, computed: int, trained: int) -> float:
    """The FLOPs of a step for MFU, which leave out what gradient checkpointing recomputes.

    `computed` counts the tokens that go through the layers, and `trained` those that get logits.
    """
    passes = 3 if job.method == "full" else 2
    return passes * (computed * _forward_flops(job) + trained * 2 * job.shape.head)


def evaluation_seconds(job: PlannedJob) -> float:
    """The estimated time of all of a run's held-out evaluations, and of a frozen tower."""
    work, vision = job.workload, job.shape.vision
    flops = work.held_out_tokens * (_forward_flops(job) + _head_flops(job))
    seen = work.images / job.workers  # a frozen tower sees each image once
    if job.trains_vision:
        seen = work.held_out_tokens * work.image_share
    flops += vision.flops(seen)
    return flops / _achieved_flops(job)


def _communication_bytes(job: PlannedJob, options: MemoryOptions, packs: int) -> float:
    """The bytes that one worker sends in a step. FSDP all-gathers the weights twice a pack."""
    shape, others = job.shape, 1 - 1 / job.workers
    if not options.shard:
        return 2 * others * job.trainable * FP32
    gradients = job.trainable * FP32 * (packs if job.method == "full" else 2)
    gathered = shape.tables * estimate.frozen_itemsize(job, options)
    gathered += shape.depth * estimate.gathered_layer(job, options)
    return others * (2 * packs * gathered + gradients)


def _uncached_bytes(job: PlannedJob, options: MemoryOptions) -> float:
    """The bytes of streamed files for which the host's file cache has no room."""
    if not options.stream_layers or options.stream_from == "host":
        return 0
    phase = estimate.evaluation if job.method == "inference" else estimate.training
    held = estimate.on_host(job, options) if job.backend.has_own_memory else phase(job, options)
    streamed = options.stream_layers * estimate.streamed_bytes(job)
    return max(0, streamed - max(0, job.machine.host_budget - held.total))


def _achieved_flops(job: PlannedJob) -> float:
    machine = job.machine
    other = _CPU_OTHER_WORK / machine.fp32_flops if machine.fp32_flops else 0
    return 1 / (1 / (machine.flops * job.backend.utilization) + other)


def _forward_flops(job: PlannedJob) -> float:
    """The FLOPs per token of a forward pass through the layers, without the LM head."""
    shape = job.shape
    adapter = 0 if job.method == "full" else 1.5 * job.rank * shape.adapter
    attention = 2 * shape.query_width * job.workload.mean_length
    return 2 * (shape.depth * (shape.active + attention) + adapter)


def _head_flops(job: PlannedJob) -> float:
    """The LM head's FLOPs per token. The fast path computes logits only for trained tokens."""
    return 2 * job.shape.head * (job.workload.mean_trained_share if job.tuned else 1)
