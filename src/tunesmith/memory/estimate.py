"""Estimates of the memory that a job needs under a given set of memory options.

What a layer saves is measured, in `activations`. The other terms are formulas.
`benchmarks/memory_plans.py` checks the sums against measured peaks.
"""

from dataclasses import astuple, dataclass

from tunesmith.backends.cuda.offloading import PIECE_BYTES, most_visiting
from tunesmith.backends.world import BUCKET_BYTES
from tunesmith.config import MemoryOptions
from tunesmith.memory import layer
from tunesmith.memory.job import FP32, PlannedJob
from tunesmith.memory.model_shape import Matrices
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
    saved, backward = layer.saved(job, tokens, options.tile(tokens)), layer.backward(job, options)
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
    kept = (shape.depth - recomputed) * saved + 3 * tokens * shape.width * FP32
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
        candidates.append((saved * layer.measured(job).most + backward, 0, streamed + gathered))
    activations, logits, streamed = max(candidates, key=sum)
    transient = inputs + activations + logits
    overhead = job.machine.baseline + _buffers(job, options) + layer.attention_mask(job)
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
    tokens = job.backend.padded_size(max(longest, min(options.pack_tokens, workload.fullest)))
    working = layer.without_gradient(job, tokens, options.tile(tokens), longest)
    cache = workload.cached_tokens * job.cached_token_bytes
    trainable = job.own_trainable(options)
    root, _, _ = _distributed_buffers(job, options)
    candidates = [
        (working, 0, _streamed_in_flight(job, options) + root),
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
        other=job.machine.host_baseline + _saving(job, options),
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
        activations=int(shape.depth * layer.saved(job, tokens)),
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


def _saving(job: PlannedJob, options: MemoryOptions) -> int:
    """The host bytes of a worker that saves: a file, and the module that did not fit into it.

    A module is there twice if experts are split into their matrices, or if rows wait to be sent.
    """
    shape, is_full = job.shape, job.method == "full"
    module = int(max(shape.largest, shape.experts.total if is_full else 0)) * FP32
    return SHARD_BYTES + module * (2 if is_full and (options.shard or shape.experts.total) else 1)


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
    root, one = shape.tables * frozen_itemsize(job, options), gathered_layer(job, options)
    gradients, root_copies = 0.0, 2
    if job.method == "full":
        reduce_scatter = shape.matrices * FP32
        gradients = shape.head * FP32 + one + reduce_scatter
        root_copies += 1
    return root + one, root + 3 * one + gradients, root_copies * root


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
    if backend.has_own_memory:  # a GPU decodes all of a layer's experts, with no temporaries
        dequantized = shape.largest_stack * job.size if job.quantize or shape.is_quantized else 0
    else:
        dequantized = shape.largest_linear * shape.stored_bytes if job.quantize else 0
        dequantized += shape.largest_linear * 3 * FP32 if shape.is_quantized else 0
    if job.machine.matmul == "native":  # which takes the weights of gate and up at once
        return 2 * dequantized
    block = min(backend.upcast_values, shape.largest) * job.size
    upcast = block if options.narrow_weights else 0
    onednn_copy = block if backend.is_host else 0
    kernels = _KERNEL_CACHE if backend.is_host and job.workload.uneven else 0
    return upcast + onednn_copy + dequantized + kernels


def _sampling(job: PlannedJob, rows: float) -> float:
    """The bytes of a decoding step's logits, and of their probabilities, sorted for top-p.

    A GPU's sort also makes int64 indices. Its scratch is 20 bytes a value, or under 128 rows 32.
    """
    copies = max(10 * rows, 13 * min(rows, 127)) if job.backend.has_own_memory else 4 * rows
    return copies * job.shape.vocabulary * FP32


def _logits(job: PlannedJob, tokens: int, with_backward: bool) -> float:
    """The bytes of logits, and of their gradients, that are alive at one time."""
    shape, workload = job.shape, job.workload
    rows = min(tokens, workload.trained_share * max(tokens, workload.fullest))
    fp32_copies = 3 if with_backward else 2  # logits, log-probabilities, and their gradient
    if job.backend.has_fixed_shapes:
        return 2 * tokens * shape.vocabulary * FP32 * fp32_copies
    if workload.cached_tokens:
        return _sampling(job, rows) + (shape.head * FP32 if job.trained_rows else 0)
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
