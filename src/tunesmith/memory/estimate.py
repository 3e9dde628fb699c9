"""Estimates of the memory that a job needs under a given set of memory options.

What a layer saves is measured, in `activations`. The other terms are formulas.
`benchmarks/memory_plans.py` checks the sums against measured peaks.
"""

import sys
from dataclasses import astuple, dataclass

from tunesmith.backends.cuda.offloading import PIECE_BYTES, most_visiting
from tunesmith.backends.world import BUCKET_BYTES
from tunesmith.config import MemoryOptions, Precision
from tunesmith.cpu_kernels import MOST_HEAD_DIM
from tunesmith.memory.activations import LayerSetup, Saved
from tunesmith.memory.job import FP32, PlannedJob
from tunesmith.memory.model_shape import Matrices
from tunesmith.ops.attention import LONGEST_TILED
from tunesmith.ops.quantized import INT8_BYTES, NF4_BYTES
from tunesmith.storage import SHARD_BYTES

_QUANTIZED_BYTES = {"nf4": NF4_BYTES, "int8": INT8_BYTES}
_MOMENT_BYTES = {"adamw": 8, "adamw8bit": 2 + 8 / 256}
# What glibc loses when it keeps freed pages, as a share of the short-lived tensors.
_EVEN_FRAGMENTATION, _UNEVEN_FRAGMENTATION = 0.15, 0.38  # with packs of one size, and of many
_KERNEL_CACHE = 0.12 * 2**30  # oneDNN's, once packs of many sizes have filled it


@dataclass(frozen=True, slots=True)
class Memory:
    """Bytes in use on one device or on the host, at the peak of one phase."""

    weights: int = 0
    gradients: int = 0
    optimizer: int = 0
    activations: int = 0
    logits: int = 0
    other: int = 0  # Python and its libraries, working buffers, and fragmentation

    @property
    def total(self) -> int:
        """The sum of all parts, in bytes."""
        return sum(astuple(self))


def training(job: PlannedJob, options: MemoryOptions, keep_pages: bool = False) -> Memory:
    """Peak device memory of a training step. `keep_pages` means that glibc keeps freed memory."""
    shape, tokens, trainable = job.shape, job.full_pack(options), job.own_trainable(options)
    layer = _saved_by_layer(job, tokens)
    scores = _attention_scores(job, tokens)
    backward = tokens * (2 * shape.inner + 2 * shape.width) * job.size + scores
    backward += _dropout_temporaries(job, tokens)
    recomputed = max(options.recompute_layers, options.stream_layers)
    layer_input = tokens * shape.width * job.stream_size  # all that a checkpointed layer keeps
    in_transit = min(recomputed, 1) if job.backend.has_pinned_memory else 0
    inputs = (in_transit if options.offload_activations else recomputed) * layer_input
    if job.trains_vision:
        in_images = min(tokens, max(job.workload.image_tokens, job.workload.image_share * tokens))
        inputs += shape.vision.kept_values(int(in_images)) * job.stream_size
    largest = shape.largest // job.shards(options) if job.method == "full" else 0
    moments = trainable
    if job.offloads_optimizer(options):
        moments = min(trainable, most_visiting(largest))
    kept = (shape.depth - recomputed) * layer + 3 * tokens * shape.width * FP32
    logits = _logits(job, tokens, with_backward=True)

    streamed = _streamed_in_flight(job, options)
    root, gathered, reduced = _distributed_buffers(job, options)
    candidates = [  # the activations, logits and visiting weights at each moment that may peak
        (kept, logits, root),  # the loss
        (kept + backward, 0, gathered),  # a backward pass, once the logits are gone
        (kept, 0, streamed),  # the arrival of a streamed layer
        (0, 0, reduced),  # the sum of the workers' gradients
        (_tower_at_work(job) * (3 if job.trains_vision else 1), 0, 0),
    ]
    if recomputed:
        candidates.append((layer * _measured(job).most + backward, 0, streamed + gathered))
    activations, logits, streamed = max(candidates, key=sum)
    transient = inputs + activations + logits
    overhead = job.machine.baseline + _buffers(job, options) + _attention_mask(job)
    fragmentation = job.backend.fragmentation
    if keep_pages:
        fragmentation = _UNEVEN_FRAGMENTATION if job.workload.uneven else _EVEN_FRAGMENTATION
    return Memory(
        weights=int(_resident_weights(job, options) + streamed),
        gradients=trainable * FP32,
        optimizer=moment_bytes(job, moments),
        activations=int(inputs + activations),
        logits=int(logits),
        other=int(overhead + fragmentation * transient),
    )


def evaluation(job: PlannedJob, options: MemoryOptions) -> Memory:
    """Peak device memory of evaluation or generation.

    During a run, the gradients and the optimizer state stay allocated.
    """
    shape, workload = job.shape, job.workload
    trains = job.method != "inference"
    longest = workload.longest_held_out if trains else workload.longest
    tokens = max(longest, min(options.pack_tokens, workload.fullest))
    scores = _attention_scores(job, tokens, longest)
    layer = tokens * (3 * shape.inner + 4 * shape.width) * job.size + 2 * scores
    if shape.state:  # a mixer holds about as much for one sequence as it would save
        saved = _measured(job)
        layer += saved.most * saved.per_padding * (longest + saved.chunk)
    cache = workload.cached_tokens * job.cached_token_bytes
    trainable = job.own_trainable(options)
    root, _, _ = _distributed_buffers(job, options)
    candidates = [
        (layer, 0, _streamed_in_flight(job, options) + root),
        (2 * tokens * shape.width * FP32, _logits(job, tokens, with_backward=False), root),
        (_tower_at_work(job), 0, 0),
    ]
    activations, logits, streamed = max(candidates, key=sum)
    fragmentation = job.backend.fragmentation * (activations + logits + cache)
    on_device = trainable if trains and not job.offloads_optimizer(options) else 0
    return Memory(
        weights=int(_resident_weights(job, options) + streamed),
        gradients=trainable * FP32 if trains else 0,
        optimizer=moment_bytes(job, on_device),
        activations=int(activations + cache),
        logits=int(logits),
        other=int(job.machine.baseline + _buffers(job, options) + fragmentation),
    )


def cache_room(job: PlannedJob, options: MemoryOptions) -> int:
    """The number of tokens of KV cache that fit between steps, within a training step's peak."""
    spare = training(job, options).total - evaluation(job, options).total
    return max(0, spare) // job.cached_token_bytes


def loading(job: PlannedJob, options: MemoryOptions) -> Memory:
    """Peak device memory while loading, when one parameter is in both its stored and final form."""
    shape = job.shape
    transient = shape.largest * shape.stored_bytes
    if job.quantize or shape.is_quantized:
        transient += shape.largest_linear * 5 * FP32  # the quantiser's temporaries
    if job.is_new and options.shard and job.backend.is_host:
        transient += shape.parameters * FP32  # each worker initialises the whole model
    return Memory(int(_resident_weights(job, options)), other=job.machine.baseline + transient)


def on_host(job: PlannedJob, options: MemoryOptions) -> Memory:
    """Peak host memory while training on a device that has memory of its own."""
    shape = job.shape
    streamed = options.stream_layers * streamed_bytes(job)
    if options.stream_from != "host":  # only the layer that runs, and the next
        streamed = min(streamed, 2 * streamed_bytes(job))
    recomputed = max(options.recompute_layers, options.stream_layers)
    offloaded = recomputed if options.offload_activations else 0
    layer_input = job.full_pack(options) * shape.width * job.stream_size
    moments = moment_bytes(job, job.own_trainable(options)) if options.offload_optimizer else 0
    initialised = max(0, shape.parameters * FP32 - moments) if job.is_new else 0
    return Memory(
        weights=int(streamed + initialised),
        optimizer=moments,
        activations=offloaded * (layer_input + min(layer_input, PIECE_BYTES)),  # packs vary in size
        other=job.machine.host_baseline + SHARD_BYTES + shape.largest * FP32,  # while it saves
    )


def export(job: PlannedJob) -> Memory:
    """Peak host memory of an export: one shard, the tensor being merged, and the adapter."""
    shape = job.shape
    size = FP32 if job.method == "full" else shape.stored_bytes
    shard = min(shape.parameters * size, max(SHARD_BYTES, shape.largest * size))
    adapter = 0 if job.method == "full" else job.trainable * FP32
    return Memory(shard + adapter, other=job.machine.host_baseline + shape.largest_linear * FP32)


def naive(job: PlannedJob) -> Memory:
    """Peak memory of a plain mixed-precision loop at batch size 1, with no memory options."""
    shape, tokens = job.shape, job.workload.longest
    adapter = job.trainable * FP32 if job.method == "lora" else 0
    return Memory(
        weights=shape.parameters * job.stream_size + adapter,
        gradients=job.trainable * FP32,
        optimizer=job.trainable * 2 * FP32,
        activations=int(shape.depth * _saved_by_layer(job, tokens)),
        logits=3 * tokens * shape.vocabulary * FP32,
        other=job.machine.baseline,
    )


def moment_bytes(job: PlannedJob, weights: int) -> int:
    """The size of the optimizer state for `weights` trainable parameters."""
    return int(weights * _MOMENT_BYTES[job.optimizer])


def frozen_itemsize(job: PlannedJob, options: MemoryOptions) -> float:
    """Bytes per weight for the matrices that `narrow_weights` can keep in their stored dtype."""
    return min(job.shape.stored_bytes, job.size) if options.narrow_weights else job.stream_size


def streamed_bytes(job: PlannedJob) -> float:
    """The bytes of a layer on its way to the device."""
    shape = job.shape
    in_nf4 = shape.linears.plain + shape.experts.plain * job.quantize_experts if job.quantize else 0
    return shape.matrices * shape.stored_bytes - in_nf4 * (shape.stored_bytes - NF4_BYTES)


def _layer_weights(job: PlannedJob, options: MemoryOptions) -> float:
    def held(matrices: Matrices, quantize: str | None) -> float:
        size = _QUANTIZED_BYTES[quantize] if quantize else frozen_itemsize(job, options)
        if job.method == "full":
            return matrices.total * size
        return matrices.plain * size + matrices.encoded_bytes

    shape, for_experts = job.shape, job.quantize == "nf4" and job.quantize_experts
    linears = held(shape.linears, job.quantize)
    experts = held(shape.experts, "nf4" if for_experts else None)
    return linears + experts + shape.others * job.stream_size


def gathered_layer(job: PlannedJob, options: MemoryOptions) -> float:
    """The bytes of a layer as FSDP all-gathers it: if it trains, in the compute precision."""
    return job.shape.matrices * job.size if job.method == "full" else _layer_weights(job, options)


def _resident_weights(job: PlannedJob, options: MemoryOptions) -> float:
    shape = job.shape
    rest = shape.parameters - shape.tables - shape.depth * shape.matrices
    layers = (shape.depth - options.stream_layers) * _layer_weights(job, options)
    base = layers + shape.tables * frozen_itemsize(job, options) + rest * job.stream_size
    adapter = 0 if job.method == "full" else job.trainable * FP32
    has_tower = job.workload.image_tokens or job.trains_vision
    tower = shape.vision.parameters * (job.stream_size if job.trains_vision else job.size)
    return base / job.shards(options) + adapter + (tower if has_tower else 0)


def _tower_at_work(job: PlannedJob) -> int:
    """The bytes of the vision tower's activations for the largest image, with no gradient."""
    return job.shape.vision.working_values(job.workload.image_tokens) * job.size


def _distributed_buffers(job: PlannedJob, options: MemoryOptions) -> tuple[float, float, float]:
    """The bytes of communication buffers: at the loss, in a layer's backward pass, and after it.

    FSDP keeps the embeddings and the head gathered throughout. It holds the current layer and the
    next, each beside its all-gather buffer, and a gradient beside its reduce-scatter buffer.
    """
    if not options.shard:
        bucket = min(job.trainable * FP32, BUCKET_BYTES) if job.workers > 1 else 0
        return 0, 0, bucket
    shape = job.shape
    root, layer = shape.tables * frozen_itemsize(job, options), gathered_layer(job, options)
    gradients, root_copies = 0.0, 2
    if job.method == "full":
        reduce_scatter = shape.matrices * FP32
        gradients = shape.head * FP32 + layer + reduce_scatter
        root_copies += 1
    return root + layer, root + 3 * layer + gradients, root_copies * root


def _dropout_temporaries(job: PlannedJob, tokens: int) -> float:
    """The bytes that LoRA dropout adds to a backward pass, beside the masks that a layer saves.

    They are a masked copy of the widest input or of its gradient, and two int32 blocks of hashes.
    """
    if not job.dropout:
        return 0
    values = tokens * job.shape.widest_adapted
    return values * job.size + 2 * 4 * min(values, job.backend.hashed_values)


def _streamed_in_flight(job: PlannedJob, options: MemoryOptions) -> float:
    """The bytes of streamed weights on the device at one time.

    A GPU also holds the prefetched next layer. Elsewhere that one waits in the file cache.
    """
    layers = min(options.stream_layers, 2 if job.backend.has_own_memory else 1)
    if job.quantize or job.shape.is_quantized:  # the layer that runs is decoded whole
        decoded = job.shape.matrices * job.shape.stored_bytes
        return min(1, layers) * decoded + layers * streamed_bytes(job)
    return layers * _layer_weights(job, options)


def _buffers(job: PlannedJob, options: MemoryOptions) -> float:
    """The bytes of scratch space for upcasting, dequantising and oneDNN."""
    shape, backend = job.shape, job.backend
    dequantized = shape.largest_linear * shape.stored_bytes if job.quantize else 0
    dequantized += shape.largest_linear * 3 * FP32 if shape.is_quantized else 0  # as it is decoded
    if job.machine.matmul == "native":  # which takes the weights of gate and up at once
        return 2 * dequantized
    block = min(backend.upcast_values, shape.largest) * job.size
    upcast = block if options.narrow_weights else 0
    onednn_copy = block if backend.is_host else 0
    kernels = _KERNEL_CACHE if backend.is_host and job.workload.uneven else 0
    return upcast + onednn_copy + dequantized + kernels


def _measured(job: PlannedJob) -> Saved:
    """What a layer saves. A layer that cannot be measured gets a generous guess."""
    shape, backend, on_cpu = job.shape, job.backend, job.machine.has_cpu_kernels
    precision: Precision = "fp32" if job.size == FP32 else "bf16"
    fuses_norms = backend.always_fuses_norms or on_cpu
    blocks = sorted(job.blocks) if job.tuned and backend.fuses_blocks else []
    setup = LayerSetup(
        precision, job.method == "full", job.tuned, tuple(blocks), fuses_norms, on_cpu
    )
    return shape.activations.saved(setup) or Saved(0, (6 * shape.inner + 20 * shape.width) * FP32)


def _saved_by_layer(job: PlannedJob, tokens: int) -> float:
    """The bytes of activations that one layer saves for the backward pass."""
    shape, workload, saved = job.shape, job.workload, _measured(job)
    measured = saved.of(tokens, workload.longest, tokens * workload.padding_share(saved.chunk))
    more = _saved_by_attention(job) + (shape.adapted_inputs if job.dropout else 0)  # and the masks
    more += job.rank * shape.adapted_layers * job.size
    if _score_copies(job) and not shape.score_copies:
        measured += (1 + 0.5 * (job.size < FP32)) * _attention_scores(job, tokens)
    cast = 0 if job.method == "full" else job.rank * shape.adapter / shape.depth * job.size
    if job.method == "full" and job.size < FP32 and job.machine.matmul == "native" and job.tuned:
        measured -= shape.linears.total * job.size  # it makes no rounded copy of a weight
    return measured + tokens * more + cast


def _saved_by_attention(job: PlannedJob) -> int:
    """The bytes of one token that the device's attention saves beyond q, k, v and its output."""
    query, key = job.shape.query_width * job.size, job.shape.key_width * job.size
    if job.shape.score_copies:  # no device fuses it, so it was measured as it runs
        return 0
    if _score_copies(job):  # q and k in fp32, with k and v repeated for each head
        return 2 * job.shape.query_width * FP32 - 2 * key
    if job.tuned and job.backend.has_varlen_attention:
        has_flash = job.machine.precision == "bf16" and sys.platform != "win32"
        return 0 if has_flash else 2 * (query - key)  # the other kernel repeats k and v
    is_short = job.workload.longest <= min(LONGEST_TILED, job.shape.window or LONGEST_TILED)
    is_tiled = job.backend.is_host and job.size == FP32 and is_short
    return query if job.tuned and not (_attends_on_cpu_kernel(job) or is_tiled) else 0


def _score_copies(job: PlannedJob) -> int:
    """The number of tensors of attention scores that a layer saves."""
    return max(job.shape.score_copies, not job.backend.has_fused_attention)


def _attends_on_cpu_kernel(job: PlannedJob) -> bool:
    fits = job.shape.query_width <= MOST_HEAD_DIM * job.shape.heads and not job.shape.score_copies
    return job.tuned and job.machine.has_cpu_kernels and fits


def _attention_scores(job: PlannedJob, tokens: int, longest: int | None = None) -> float:
    """The bytes of one tensor of attention scores, or 0 if a fused kernel never materialises it."""
    length = job.workload.longest if longest is None else longest
    if job.backend.has_fixed_shapes:  # attention is dense, over a grid that may be half padding
        return job.shape.heads * (2 * tokens) ** 2 * FP32
    return job.shape.heads * tokens * length * FP32 if _score_copies(job) else 0


def _attention_mask(job: PlannedJob) -> float:
    """The bytes of a sliding-window mask. Flash attention on CUDA needs none."""
    length, window = job.workload.longest, job.shape.window
    needs_no_mask = job.backend.has_varlen_attention or _attends_on_cpu_kernel(job)
    is_masked = window is not None and window < length and not needs_no_mask
    return length * length * job.size if is_masked else 0


def _logits(job: PlannedJob, tokens: int, with_backward: bool) -> float:
    """The bytes of logits, and of their gradients, that are alive at one time."""
    shape, workload = job.shape, job.workload
    rows = min(tokens, workload.trained_share * max(tokens, workload.fullest))
    fp32_copies = 3 if with_backward else 2  # logits, log-probabilities, and their gradient
    if job.backend.has_fixed_shapes:
        return 2 * tokens * shape.vocabulary * FP32 * fp32_copies
    if workload.cached_tokens:  # a replay's logits, their probabilities, sorted and summed too
        return 4 * rows * shape.vocabulary * FP32 + (shape.head * FP32 if job.trained_rows else 0)
    if not job.tuned:
        return shape.vocabulary * (tokens * job.size + rows * FP32 * fp32_copies)
    chunk = min(rows * shape.vocabulary, job.backend.chunk_logits)
    head_gradient = 2 * shape.head * FP32 if with_backward and job.method == "full" else 0
    head_gradient += (3 if with_backward else 1) * shape.head * FP32 if job.trained_rows else 0
    if job.machine.matmul == "native":  # both are made in place, and the gradient is then packed
        is_packed = with_backward and (job.machine.precision != "fp32" or job.method == "full")
        copies = (1 if with_backward else 2) + (0.5 if is_packed else 0)
        return copies * chunk * FP32 + head_gradient / 2
    return 2 * chunk * FP32 + head_gradient
