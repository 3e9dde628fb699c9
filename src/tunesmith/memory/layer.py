"""The memory of one decoder layer: what it saves, and what its backward pass adds to that."""

import math
import sys

from tunesmith.backends.cuda import attention as varlen
from tunesmith.config import MemoryOptions, Precision
from tunesmith.cpu_kernels import MOST_HEAD_DIM
from tunesmith.memory.activations import LayerSetup, Saved
from tunesmith.memory.job import FP32, PlannedJob
from tunesmith.ops.attention import DEVICE_BLOCK, HOST_BLOCK, MOST_KEYS

_FLASH_PADDING, _EFFICIENT_PADDING = 128, 64  # rows of a kernel's workspace, for each sequence


def measured(job: PlannedJob) -> Saved:
    """What a layer saves. A layer that cannot be measured gets a generous guess."""
    shape, backend, on_cpu = job.shape, job.backend, job.machine.has_cpu_kernels
    precision: Precision = "fp32" if job.size == FP32 else "bf16"
    fuses_norms = backend.always_fuses_norms or on_cpu
    blocks = sorted(job.blocks) if job.tuned and backend.fuses_blocks else []
    fuses_delta_rule = on_cpu or (backend.has_varlen_attention and job.size < FP32)
    setup = LayerSetup(
        precision, job.method == "full", job.tuned, tuple(blocks), fuses_norms, fuses_delta_rule
    )
    return shape.activations.saved(setup) or Saved(0, (6 * shape.inner + 20 * shape.width) * FP32)


def saved(job: PlannedJob, tokens: int, tile: int = 0) -> float:
    """The bytes that a layer saves for the backward pass, with its MLPs in tiles if given one."""
    shape, workload, fit = job.shape, job.workload, measured(job)
    total = fit.of(tokens, workload.longest, tokens * workload.padding_share(fit.chunk))
    more = _saved_by_attention(job) + (shape.adapted_inputs if job.dropout else 0)  # and the masks
    more += job.rank * shape.adapted_layers * job.size + shape.heads * FP32  # each softmax's sum
    if _score_copies(job) and not shape.score_copies:
        total += (1 + 0.5 * (job.size < FP32)) * attention_scores(job, tokens)
    cast = 0 if job.method == "full" else job.rank * shape.adapter / shape.depth * job.size
    if job.method == "full" and job.size < FP32:
        if job.machine.matmul == "native" and job.tuned:
            total -= shape.linears.total * job.size  # it makes no rounded copy of a weight
        elif not job.groups_experts:  # only grouped experts, as were measured, make none
            total += shape.experts.total * job.size
    if 0 < tile < tokens:  # a tile keeps only its input
        more += shape.width * job.stream_size - fit.in_mlps
    return total + tokens * more + cast


def backward(job: PlannedJob, options: MemoryOptions) -> float:
    """The most bytes that a layer's backward pass adds: in its MLPs, or later in its attention."""
    shape, tokens, fit = job.shape, job.full_pack(options), measured(job)
    tile, stream = options.tile(tokens), tokens * shape.width * job.stream_size
    gradients = 3 * shape.inner
    if shape.routed:  # each expert has a copy of its tokens, too
        gradients = shape.inner + 3 * max(shape.inner, shape.routed * shape.width)
    in_mlps = (tile * gradients + 2 * tokens * shape.width) * job.size
    in_mlps += _dropout_temporaries(job, tile) + attention_scores(job, tokens)
    if job.method == "full":  # two weights' gradients on their way to fp32, and the tiles' sums
        in_mlps += min(shape.matrices, 2 * shape.largest_stack) * (job.size + FP32)
        in_mlps += (shape.matrices + shape.largest_stack) * FP32 * (tile < tokens)
    freed = tokens * fit.in_mlps
    if tile < tokens:
        in_mlps, freed = in_mlps + tile * fit.in_mlps * fit.most, stream
    # By then the MLPs' activations and their norm's have gone, but for the stream's gradient.
    in_mixing = max(_attention_gradients(job, options), tokens * shape.delta_rule_work * job.size)
    return max(in_mlps, in_mixing - freed)


def without_gradient(job: PlannedJob, tokens: int, tile: int, longest: int) -> float:
    """The most bytes that a layer holds in evaluation or generation."""
    shape = job.shape
    in_mlps = tile * (3 * shape.inner + shape.routed * shape.width) + 4 * tokens * shape.width
    in_attention = tokens * (2 * shape.width + 3 * shape.query_width + 2 * shape.key_width)
    total = max(in_mlps, in_attention) * job.size + 2 * attention_scores(job, tokens, longest)
    if shape.state:  # a mixer holds about as much for one sequence as it would save
        fit = measured(job)
        total += fit.most * fit.per_padding * (longest + fit.chunk)
    return total


def inherited_share(job: PlannedJob) -> float:
    """The memory of a token in a shared prefix, as a share of one that is computed.

    A variable-length kernel is given a copy of its key and value for each sequence that has it.
    """
    if not (job.tuned and job.backend.has_varlen_attention):
        return 0
    copies = 2 * (job.shape.key_width if _has_flash(job) else job.shape.query_width) * job.size
    if job.method == "inference":
        return min(1, 1.5 * copies / without_gradient(job, 1, 1, 1))
    return min(1, copies / (measured(job).per_token + _saved_by_attention(job)))


def attention_scores(job: PlannedJob, tokens: int, longest: int | None = None) -> float:
    """The bytes of one tensor of attention scores, or 0 if a fused kernel never materialises it."""
    length = job.workload.longest if longest is None else longest
    if job.backend.has_fixed_shapes:  # attention is dense, over a grid that may be half padding
        return job.shape.heads * (2 * tokens) ** 2 * FP32
    return job.shape.heads * tokens * length * FP32 if _score_copies(job) else 0


def attention_mask(job: PlannedJob) -> float:
    """The bytes of a sliding-window mask, which only the plain path makes."""
    length, window = job.workload.longest, job.shape.window
    return length * length * job.size if window and window < length and not job.tuned else 0


def _attention_gradients(job: PlannedJob, options: MemoryOptions) -> float:
    """The bytes of the gradients of attention's output, q, k and v, and the kernel's workspace."""
    shape, work, tokens = job.shape, job.workload, job.full_pack(options)
    query, key = shape.query_width * job.size, shape.key_width * job.size
    if not (job.tuned and job.backend.has_varlen_attention):
        block = HOST_BLOCK if job.backend.is_host else DEVICE_BLOCK
        scores = 4 * shape.heads * min(tokens, block) * min(tokens, MOST_KEYS) * FP32
        return 2 * tokens * (query + shape.key_width * FP32) + scores
    fullness = min(1, options.pack_tokens / work.fullest)
    keys, sequences = tokens + work.inherited * fullness, math.ceil(work.sequences * fullness)
    if not _has_flash(job):  # its sums, of softmax and in fp32 of dq, pad all sequences alike
        longest = min(work.longest, job.backend.pack_tokens[0]) + _EFFICIENT_PADDING
        sums = shape.heads + (shape.query_width if job.size < FP32 else 0)
        return 2 * (tokens + keys) * query + max(tokens, sequences * longest) * sums * FP32
    # Flash sums dq in fp32, and with grouped heads makes dk and dv for each query head.
    workspace: float = (tokens + _FLASH_PADDING * sequences) * shape.query_width * FP32
    workspace += 2 * keys * query if key < query else 0
    gradients = 2 * (tokens * query + keys * key)
    if keys > varlen.LONG_PACK:  # then it takes one KV head at a time, with copies of its parts
        workspace = (workspace + gradients + tokens * query) / shape.kv_heads
    return gradients + workspace


def _saved_by_attention(job: PlannedJob) -> int:
    """The bytes of one token that the device's attention saves beyond q, k, v and its output."""
    shape = job.shape
    query, key = shape.query_width * job.size, shape.key_width * job.size
    if not job.tuned:  # SDPA with no fused kernel has q and k in fp32, and repeats k and v
        is_unfused = _score_copies(job) and not shape.score_copies
        return 2 * shape.query_width * FP32 - 2 * key if is_unfused else 0
    if job.backend.has_varlen_attention:
        return 0 if _has_flash(job) else 2 * (query - key)  # the other kernel repeats k and v
    has_kernel = job.machine.has_cpu_kernels and shape.query_width <= MOST_HEAD_DIM * shape.heads
    takes_sdpa = job.backend.is_host and not has_kernel and job.workload.longest > MOST_KEYS
    return query if takes_sdpa else 0


def _has_flash(job: PlannedJob) -> bool:
    has_dtype = job.size < FP32 and not job.machine.lacks_bf16  # which came with Ampere, as it did
    return has_dtype and (sys.platform != "win32" or not job.machine.measured)


def _score_copies(job: PlannedJob) -> int:
    """The number of tensors of attention scores that a layer saves."""
    return 0 if job.tuned else max(job.shape.score_copies, not job.backend.has_fused_attention)


def _dropout_temporaries(job: PlannedJob, tokens: int) -> float:
    """The bytes that LoRA dropout adds to a backward pass, beside the masks that a layer saves.

    They are a masked copy of the widest input or of its gradient, and two int32 blocks of hashes.
    """
    if not job.dropout:
        return 0
    values = tokens * job.shape.widest_adapted
    return values * job.size + 2 * 4 * min(values, job.backend.hashed_values)
