"""Estimates of the time that a job takes under a given set of memory options."""

import math

from tunesmith.config import MemoryOptions
from tunesmith.memory import estimate
from tunesmith.memory.job import FP32, PlannedJob
from tunesmith.ops.attention import DEVICE_BLOCK, MOST_KEYS

_INT8_OVERHEAD = 0.5  # of the exact matmul's time, to rotate and round its operands
_CPU_OTHER_WORK = 0.3  # of the matmuls' time in fp32: attention's softmax, norms and rounding
_LAUNCH_SECONDS = 23e-6  # assumed: of Python and dispatch, to launch one kernel
# The launches of a layer's parts with LoRA, forward and backward, counted on the simulated cards.
_FUSED = {"attention": 52, "mlp": 31, "residual": 5}
_UNFUSED = {"attention": 74, "mlp": 45, "residual": 8}
_MIXER, _STOCK_NORMS, _OUTSIDE_LAYERS = 150, 40, 55
_MASK_OR_DECODE = 8  # for each linear layer, with dropout or quantised
_ROUTING, _GROUPED_EXPERTS, _ONE_EXPERT = 30, 60, 24
_ATTENTION_BLOCK = 55  # of `DEVICE_BLOCK` queries and `MOST_KEYS` keys, with no fused kernel
_FORWARD_SHARE, _SHARE_WITHOUT_LORA = 0.37, 0.6  # of those launches


def step_seconds(job: PlannedJob, options: MemoryOptions) -> float:
    """The estimated time of one optimizer step: compute, memory traffic and dispatch."""
    shape, workload, machine, backend = job.shape, job.workload, job.machine, job.backend
    packs, tiles, recomputed_share = _layout(job, options)
    passes = {"inference": 1, "lora": 2, "full": 3}[job.method]  # in forward passes' FLOPs
    layer_passes = passes + recomputed_share
    forward = _forward_flops(job)
    if job.quantize == "int8":
        share = _INT8_OVERHEAD + 1 / (machine.int8_gain or 1)
        matmul_share = _achieved_flops(job) / machine.flops
        forward -= 2 * shape.depth * shape.linears.total * (1 - share) * matmul_share
    flops = workload.step_tokens * (layer_passes * forward + passes * _head_flops(job))
    if tiles > 1 and passes > 1:  # each tile is recomputed
        flops += workload.step_tokens * 2 * shape.depth * shape.mlp_share * shape.active
    if job.trains_vision:  # its layers are all recomputed
        flops += (passes + 1) * shape.vision.flops(workload.image_share * workload.step_tokens)

    # A weight that is upcast or dequantised before its matmul crosses memory twice.
    crossings = 2 if options.narrow_weights or job.quantize == "nf4" else 1
    reads = packs * tiles * (layer_passes + (tiles > 1))
    through_memory = reads * shape.depth * shape.matrices * job.size * crossings
    sweeps = packs * min(passes, 2)
    over_link = sweeps * options.stream_layers * estimate.streamed_bytes(job)
    over_link *= 1 if options.stream_from == "host" else 1.5
    if options.offload_activations:
        offloaded = workload.step_tokens * recomputed_share * shape.depth * shape.width
        over_link += 2 * offloaded * job.stream_size
    if job.offloads_optimizer(options):
        over_link += 2 * estimate.moment_bytes(job, job.own_trainable(options))
    moving = over_link / backend.link_speed
    moving += sweeps * _uncached_bytes(job, options) / machine.disk_speed
    moving += _communication_bytes(job, options, packs) / backend.peer_speed
    computing = flops / _achieved_flops(job) + through_memory / backend.memory_speed
    launching = launches(job, options) * _LAUNCH_SECONDS
    if backend.is_host:
        return moving + computing + launching
    # An accelerator computes while the host launches, but each has to wait for the other at times.
    return moving + math.hypot(computing, launching)


def launches(job: PlannedJob, options: MemoryOptions) -> float:
    """The number of kernels that a step launches."""
    shape, work, backend = job.shape, job.workload, job.backend
    packs, tiles, recomputed_share = _layout(job, options)
    fused = job.blocks if job.tuned and backend.fuses_blocks else ()
    parts = {part: _FUSED[part] if part in fused else count for part, count in _UNFUSED.items()}
    if shape.state:  # most of a hybrid's layers have a mixer in place of attention
        parts["attention"] = _MIXER
    mlp: float = parts.pop("mlp")
    if shape.routed:
        one_by_one = _ONE_EXPERT * shape.expert_count
        mlp = _ROUTING + (_GROUPED_EXPERTS if job.groups_experts else one_by_one)
    rest: float = sum(parts.values()) + (0 if job.tuned else _STOCK_NORMS)
    rest += _MASK_OR_DECODE * shape.adapted_layers * (job.dropout + bool(job.quantize))
    if job.method == "full":
        rest, mlp = rest * _SHARE_WITHOUT_LORA, mlp * _SHARE_WITHOUT_LORA
    if job.tuned and not (backend.has_varlen_attention or backend.is_host):
        blocks = math.ceil(work.step_tokens / packs / DEVICE_BLOCK)
        rest += _ATTENTION_BLOCK * blocks * max(1, work.mean_length / 2 / MOST_KEYS)
    if job.method == "inference":
        return packs * shape.depth * _FORWARD_SHARE * (rest + tiles * mlp)
    passes = 1 + _FORWARD_SHARE * recomputed_share
    mlp_passes = tiles * (passes + _FORWARD_SHARE * (tiles > 1))
    return _OUTSIDE_LAYERS + packs * shape.depth * (passes * rest + mlp_passes * mlp)


def _layout(job: PlannedJob, options: MemoryOptions) -> tuple[int, int, float]:
    """A step's packs, an MLP's tiles in each, and the share of the layers that is checkpointed."""
    work, depth = job.workload, job.shape.depth
    packs = math.ceil(work.step_tokens / max(options.pack_tokens, work.mean_length))
    tokens = math.ceil(work.step_tokens / packs)
    recomputed = options.recomputed(depth, work.step_tokens / packs / job.full_pack(options))
    return packs, math.ceil(tokens / options.tile(tokens)), recomputed / depth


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
