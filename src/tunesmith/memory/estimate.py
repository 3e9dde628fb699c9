"""The memory and the time that a job needs under some levers.

The terms follow the tensors that the code in `ops/` and `models/` really holds.
`benchmarks/memory_plans.py` checks the sums against measured peaks.
"""

import math
from dataclasses import astuple, dataclass
from typing import Literal

from tunesmith.config import MemoryOptions
from tunesmith.hardware.devices import DTYPES
from tunesmith.hardware.machines import Machine
from tunesmith.hardware.world import BUCKET_VALUES
from tunesmith.memory.model_shape import ModelShape
from tunesmith.memory.workload import Workload
from tunesmith.ops.int8 import INT8_BYTES
from tunesmith.ops.loss import CHUNK_LOGITS
from tunesmith.ops.nf4 import NF4_BYTES
from tunesmith.ops.tiles import LONGEST_TILED
from tunesmith.ops.widening import BLOCK_VALUES
from tunesmith.storage import SHARD_BYTES

FP32 = 4
_QUANTIZED_BYTES = {"nf4": NF4_BYTES, "int8": INT8_BYTES}
_INT8_EXTRA = 0.25  # of the exact matmul's time, for turning and rounding its factors
_MOMENT_BYTES = {"adamw": 8, "adamw8bit": 2 + 8 / 256}
# What an allocator loses in gaps, as a share of the tensors that come and go.
_GAPS = {"cpu": 0.0, "mps": 0.25, "cuda": 0.15, "xla": 0.25}
_GAPS_WITH_KEPT_PAGES = {"even": 0.25, "uneven": 0.38}  # by whether packs differ in size
_KERNEL_CACHE = 0.12 * 2**30  # oneDNN's, once packs of many sizes have filled it
_LAYER_SECONDS = 1.5e-3  # of Python and dispatch, in one pass through one layer
_SHARE_OF_PEAK = {
    "cpu": 0.65,
    "mps": 0.5,
    "cuda": 0.4,
    "xla": 0.4,
}  # that a step reaches of the matmul's rate


@dataclass(frozen=True, slots=True)
class Memory:
    """Bytes in one place, at the peak of one phase."""

    weights: int = 0
    gradients: int = 0
    optimizer: int = 0
    activations: int = 0
    logits: int = 0
    other: int = 0  # Python and its libraries, working buffers, and the allocator's gaps

    @property
    def total(self) -> int:
        return sum(astuple(self))


@dataclass(frozen=True, slots=True)
class Job:
    shape: ModelShape
    workload: Workload
    machine: Machine
    method: Literal["lora", "full", "inference"]
    tuned: bool
    rank: int = 0
    dropout: bool = False
    quantize: str | None = None
    optimizer: str = "adamw"
    is_new: bool = False  # its weights are made on the host, all at once
    workers: int = 1  # all figures are for one of them

    @property
    def learning(self) -> int:
        """The count of weights that train, or in inference that an adapter has."""
        return self.shape.parameters if self.method == "full" else self.rank * self.shape.adapter

    @property
    def size(self) -> int:
        """Bytes of one value in the arithmetic."""
        return DTYPES[self.machine.precision].itemsize

    @property
    def stream_size(self) -> int:
        """Bytes of one value between layers, and of a weight that is held wide."""
        return FP32 if self.method == "full" else self.size

    def parts(self, levers: MemoryOptions) -> int:
        """That the model's own weights are divided into."""
        return self.workers if levers.shard else 1

    def own_learning(self, levers: MemoryOptions) -> int:
        """An adapter is never divided."""
        return self.learning // (self.parts(levers) if self.method == "full" else 1)

    def full_pack(self, levers: MemoryOptions) -> int:
        return max(self.workload.longest, min(levers.pack_tokens, self.workload.fullest))


def training(job: Job, levers: MemoryOptions, keep_pages: bool = False) -> Memory:
    a, tokens, own = job.shape, job.full_pack(levers), job.own_learning(levers)
    layer = _saved_by_layer(job, tokens)
    backward = tokens * (2 * a.inner + 2 * a.width) * job.size + _scores(job, tokens)
    recomputed = max(levers.recompute_layers, levers.stream_layers)
    inputs = 0 if levers.offload_activations else recomputed * tokens * a.width * job.stream_size
    kept = (a.depth - recomputed) * layer + 3 * tokens * a.width * FP32
    logits = _logits(job, tokens, learning=True)

    # The peak comes at the loss, or in a backward pass once the logits are gone.
    streamed, (root, gathered, reduced) = _layer_in_flight(job, levers), _gathered(job, levers)
    moments = [
        (kept, logits, root),
        (kept + backward, 0, gathered),
        (kept, 0, streamed),
        (0, 0, reduced),
    ]
    if recomputed:
        moments.append((layer + backward, 0, streamed + gathered))
    activations, logits, streamed = max(moments, key=sum)
    passing = inputs + activations + logits
    gaps = _GAPS[job.machine.kind]
    if keep_pages:
        gaps = _GAPS_WITH_KEPT_PAGES["uneven" if job.workload.uneven else "even"]
    return Memory(
        weights=int(_resident_weights(job, levers) + streamed),
        gradients=own * FP32,
        optimizer=moment_bytes(job, a.largest if levers.offload_optimizer else own),
        activations=int(inputs + activations),
        logits=int(logits),
        other=int(job.machine.baseline + _buffers(job, levers) + _masks(job) + gaps * passing),
    )


def evaluation(job: Job, levers: MemoryOptions) -> Memory:
    """Within a run, the gradients and the optimizer stay where they are."""
    a, work = job.shape, job.workload
    trains = job.method != "inference"
    longest = work.longest_held_out if trains else work.longest
    tokens = max(longest, min(levers.pack_tokens, work.fullest))
    layer = tokens * (3 * a.inner + 4 * a.width) * job.size + 2 * _scores(job, tokens, longest)
    cache = work.cached_tokens * 2 * a.key_width * a.depth * job.size
    own, (root, _, _) = job.own_learning(levers), _gathered(job, levers)
    moments = [
        (layer, 0, _layer_in_flight(job, levers) + root),
        (2 * tokens * a.width * FP32, _logits(job, tokens, learning=False), root),
    ]
    activations, logits, streamed = max(moments, key=sum)
    gaps = _GAPS[job.machine.kind] * (activations + logits + cache)
    return Memory(
        weights=int(_resident_weights(job, levers) + streamed),
        gradients=trains * own * FP32,
        optimizer=trains * moment_bytes(job, 0 if levers.offload_optimizer else own),
        activations=int(activations + cache),
        logits=int(logits),
        other=int(job.machine.baseline + _buffers(job, levers) + gaps),
    )


def cache_room(job: Job, levers: MemoryOptions) -> int:
    """How many tokens' keys and values fit between steps, within what a step takes."""
    spare = training(job, levers).total - evaluation(job, levers).total
    return max(0, spare) // (2 * job.shape.key_width * job.shape.depth * job.size)


def loading(job: Job, levers: MemoryOptions) -> Memory:
    """One parameter is in its stored form and its held form at once."""
    a = job.shape
    passing = a.largest * a.stored_bytes + (job.quantize is not None) * a.largest_linear * 5 * FP32
    passing += (job.is_new and levers.shard and job.machine.kind == "cpu") * a.parameters * FP32
    return Memory(int(_resident_weights(job, levers)), other=job.machine.baseline + passing)


def on_host(job: Job, levers: MemoryOptions) -> Memory:
    """Beside a device that has memory of its own."""
    a = job.shape
    streamed = (
        levers.stream_layers if levers.stream_from == "host" else min(2, levers.stream_layers)
    )
    recomputed = max(levers.recompute_layers, levers.stream_layers) * levers.offload_activations
    moments = moment_bytes(job, job.own_learning(levers)) if levers.offload_optimizer else 0
    fresh = job.is_new * max(0, a.parameters * FP32 - moments)
    return Memory(
        weights=int(streamed * (a.linears + a.experts) * a.stored_bytes + fresh),
        optimizer=moments,
        activations=recomputed * job.full_pack(levers) * a.width * job.stream_size,
        other=job.machine.host_baseline + SHARD_BYTES + a.largest * FP32,  # while it saves
    )


def export(job: Job) -> Memory:
    """Always on the host: one shard, one tensor that is being merged, and the adapter."""
    a = job.shape
    size = FP32 if job.method == "full" else a.stored_bytes
    shard = min(a.parameters * size, max(SHARD_BYTES, a.largest * size))
    adapter = 0 if job.method == "full" else job.learning * FP32
    return Memory(shard + adapter, other=job.machine.host_baseline + a.largest_linear * FP32)


def naive(job: Job) -> Memory:
    """The usual way: one example at a time in mixed precision, all of it kept on the device."""
    a, tokens = job.shape, job.workload.longest
    weights = a.parameters * job.stream_size + (job.method == "lora") * job.learning * FP32
    return Memory(
        weights=weights,
        gradients=job.learning * FP32,
        optimizer=job.learning * 2 * FP32,
        activations=int(a.depth * _saved_by_layer(job, tokens)),
        logits=3 * tokens * a.vocabulary * FP32,
        other=job.machine.baseline,
    )


def step_seconds(job: Job, levers: MemoryOptions) -> float:
    a, work, machine = job.shape, job.workload, job.machine
    packs = math.ceil(work.step_tokens / max(levers.pack_tokens, work.mean_length))
    fullness = work.step_tokens / packs / job.full_pack(levers)
    again = levers.recomputed(a.depth, fullness) / a.depth
    passes = {"inference": 1, "lora": 2, "full": 3}[job.method]
    forward = _forward_flops(job)
    if job.quantize == "int8":
        share = _INT8_EXTRA + 1 / (machine.int8_gain or 1)
        forward -= 2 * a.depth * a.linears * (1 - share) * _SHARE_OF_PEAK[machine.kind]
    flops = work.step_tokens * ((passes + again) * forward + passes * _head_flops(job))

    matrices = a.linears + a.experts
    converted = levers.narrow_weights or job.quantize == "nf4"
    through_memory = packs * (passes + again) * a.depth * matrices * job.size * (1 + converted)
    over_link = packs * min(passes, 2) * levers.stream_layers * matrices * a.stored_bytes
    over_link *= 1 if levers.stream_from == "host" else 1.5
    if levers.offload_activations:
        over_link += 2 * work.step_tokens * again * a.depth * a.width * job.stream_size
    over_link += 2 * moment_bytes(job, job.own_learning(levers)) * levers.offload_optimizer
    moving = through_memory / machine.memory_speed + over_link / machine.link_speed
    moving += _between_workers(job, levers, packs) / machine.peer_speed
    return flops / _rate(job) + moving + packs * (passes + again) * a.depth * _LAYER_SECONDS


def needed_flops(job: Job, computed: int, trained: int) -> float:
    """Of a step's matmuls, without any that a lever repeats."""
    passes = 3 if job.method == "full" else 2
    return passes * (computed * _forward_flops(job) + trained * 2 * job.shape.head)


def evaluation_seconds(job: Job) -> float:
    return job.workload.held_out_tokens * (_forward_flops(job) + _head_flops(job)) / _rate(job)


def _between_workers(job: Job, levers: MemoryOptions, packs: int) -> float:
    """Bytes that one sends in a step. Sharded, each pack gathers the weights in each direction."""
    a, others = job.shape, 1 - 1 / job.workers
    if not levers.shard:
        return 2 * others * job.learning * FP32
    gradients = job.learning * FP32 * (packs if job.method == "full" else 2)
    return others * (2 * packs * a.parameters * _held_size(job, levers) + gradients)


def _rate(job: Job) -> float:
    return job.machine.flops * _SHARE_OF_PEAK[job.machine.kind]


def _forward_flops(job: Job) -> float:
    a = job.shape
    adapter = 1.5 * job.learning * (job.method != "full")
    return 2 * (a.depth * (a.active + 2 * a.query_width * job.workload.mean_length) + adapter)


def _head_flops(job: Job) -> float:
    return 2 * job.shape.head * (job.workload.mean_trained_share if job.tuned else 1)


def moment_bytes(job: Job, weights: int) -> int:
    return int(weights * _MOMENT_BYTES[job.optimizer])


def _held_size(job: Job, levers: MemoryOptions) -> float:
    """Bytes of a weight that can be held narrow."""
    return min(job.shape.stored_bytes, job.size) if levers.narrow_weights else job.stream_size


def _layer_weights(job: Job, levers: MemoryOptions) -> float:
    a = job.shape
    size = _QUANTIZED_BYTES[job.quantize] if job.quantize else _held_size(job, levers)
    return a.linears * size + a.experts * job.stream_size


def _resident_weights(job: Job, levers: MemoryOptions) -> float:
    a = job.shape
    rest = a.parameters - a.tables - a.depth * (a.linears + a.experts)
    base = (
        (a.depth - levers.stream_layers) * _layer_weights(job, levers)
        + a.tables * _held_size(job, levers)
        + rest * job.stream_size
    )
    return base / job.parts(levers) + (job.method != "full") * job.learning * FP32


def _gathered(job: Job, levers: MemoryOptions) -> tuple[float, float, float]:
    """Beyond a worker's share: at the loss, in a layer's backward pass, and once that is over.

    FSDP keeps the tables whole throughout. It holds a layer and the next, each beside the buffer
    that it came in, and a gradient beside the buffer that it leaves in.
    """
    if not levers.shard:
        return 0, 0, (job.workers > 1) * min(job.learning, BUCKET_VALUES) * FP32
    a, learns = job.shape, job.method == "full"
    root, layer = a.tables * _held_size(job, levers), _layer_weights(job, levers)
    in_backward = root + learns * a.head * FP32 + (3 + 2 * learns) * layer
    return root + layer, in_backward, (2 + learns) * root


def _layer_in_flight(job: Job, levers: MemoryOptions) -> float:
    """A GPU holds the next layer too. Elsewhere that waits in the file cache."""
    layers = min(levers.stream_layers, 2 if job.machine.has_own_memory else 1)
    return layers * _layer_weights(job, levers)


def _buffers(job: Job, levers: MemoryOptions) -> float:
    a, kind = job.shape, job.machine.kind
    blocks = levers.narrow_weights + (kind == "cpu")  # the widened one, and oneDNN's copy
    dense = (job.quantize is not None) * a.largest_linear * a.stored_bytes
    kernels = _KERNEL_CACHE * (kind == "cpu" and job.workload.uneven)
    return blocks * min(BLOCK_VALUES[kind], a.largest) * job.size + dense + kernels


def _saved_by_layer(job: Job, tokens: int) -> float:
    """What one layer keeps from the forward pass for the backward pass."""
    a, size, full = job.shape, job.size, job.method == "full"
    is_fused = a.fuses_norms and job.tuned and size == FP32
    norms = a.normed * (FP32 * (1 + (full and not is_fused)) if a.has_rms_norm else job.stream_size)
    attention = ((1 if _is_tiled(job) else 2) * a.query_width + 2 * a.key_width) * size
    mlp_size = job.stream_size if a.routed else size  # autocast leaves experts in their own type
    mlp = (a.inner_copies * a.inner + 3 * a.routed * a.width) * mlp_size
    # Layers that read the same tensor keep it once, unless each casts its own copy.
    shared = 2 * a.width + a.query_width + a.inner
    if full:
        inputs = (shared if size == FP32 else max(shared, a.linear_inputs)) * size
    else:
        inputs = min(shared, a.adapted_inputs) * size + job.dropout * a.adapted_inputs
    cast_weights = (size < FP32) * (a.linears if full else job.learning / a.depth) * size
    return (
        tokens * (norms + attention + mlp + inputs)
        + max(a.score_copies, bool(job.machine.chips)) * _scores(job, tokens)
        + cast_weights
    )


def _is_tiled(job: Job) -> bool:
    a = job.shape
    suits = job.tuned and job.machine.kind == "cpu" and job.size == FP32 and not a.score_copies
    return suits and job.workload.longest <= min(LONGEST_TILED, a.window or LONGEST_TILED)


def _scores(job: Job, tokens: int, longest: int | None = None) -> float:
    """One tensor of attention scores, where they have to be held."""
    length = job.workload.longest if longest is None else longest
    if job.machine.chips:  # a Grid's are of every token with every other, and may be half padding
        return job.shape.heads * (2 * tokens) ** 2 * FP32
    return bool(job.shape.score_copies) * job.shape.heads * tokens * length * FP32


def _masks(job: Job) -> float:
    length, window = job.workload.longest, job.shape.window
    is_masked = window is not None and window < length and job.machine.kind != "cuda"
    return is_masked * length * length * job.size


def _logits(job: Job, tokens: int, learning: bool) -> float:
    a, work = job.shape, job.workload
    rows = min(tokens, work.trained_share * max(tokens, work.fullest))
    if job.machine.chips:
        return 2 * tokens * a.vocabulary * FP32 * (2 + learning)
    if not job.tuned and not work.cached_tokens:
        return a.vocabulary * (tokens * job.size + rows * FP32 * (2 + learning))
    chunk = min(rows * a.vocabulary, CHUNK_LOGITS[job.machine.kind])
    head_gradient = 2 * a.head * FP32 * (learning and job.method == "full")
    return 2 * chunk * FP32 + head_gradient
