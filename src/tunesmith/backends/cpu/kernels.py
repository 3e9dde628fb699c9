"""The operations of `ops` on the CPU kernels, with the signatures of their references."""

import math
from typing import Any

import torch
from torch import Tensor

from tunesmith.backends.cpu.compiler import as_struct, has_bf16_products, launch
from tunesmith.cpu_kernels import BF16, FP32, LINE, MOST_HEAD_DIM
from tunesmith.ops.attention import AttentionSpec, Places, attend
from tunesmith.ops.indices import Spans, Targets
from tunesmith.ops.loss import Shaping
from tunesmith.ops.pack import Pack
from tunesmith.ops.recurrence import Mixed, normalized, piece_by_piece
from tunesmith.ops.rowwise import GateKernel, NormKernel, NormSpec, run_node

_WORTH_A_THREAD = 2**14  # values
_ROWS_PER_WEIGHT_SUM = 32
_NO_WINDOW = 2**31 - 1


def attention(query: Tensor, key: Tensor, value: Tensor, pack: Pack, spec: AttentionSpec) -> Tensor:
    """`ops.attention.attend`. Layers that the kernel cannot compute go to that reference."""
    if not (spec.is_plain and key.shape[-1] == value.shape[-1] <= MOST_HEAD_DIM):
        return attend(query, key, value, pack, spec)
    inputs = (x.to(value.dtype).contiguous() for x in (query, key, value))
    output: Tensor = run_node(_Attention, *inputs, pack.spans, spec, False)
    return output


def paged_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    keys: Tensor,
    values: Tensor,
    places: Places,
    spec: AttentionSpec,
) -> Tensor:
    """`ops.attention.attend_paged`."""
    (rows, heads, key_dim), (_, kv_heads, value_dim) = query.shape, value.shape
    output, threads = value.new_empty(rows, heads, value_dim), torch.get_num_threads()
    new = [x.to(value.dtype).contiguous() for x in (query, key, value)]
    arguments = as_struct(
        *(*new, keys, values, output, spec.sinks, *map(Tensor.data_ptr, places[:3])),
        *(places.table.shape[1], rows, heads, kv_heads, key_dim, value_dim),
        *(spec.window or _NO_WINDOW, threads, float(spec.scale), float(spec.softcap or 0)),
    )
    launch("decoding.attend", threads, 1, arguments)
    return output


def attend_both_ways(query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
    """Attention with no mask, within each row of [rows, tokens, heads, head_dim]."""
    rows, tokens = query.shape[:2]
    spans = Spans.of([tokens] * rows, list(torch.arange(rows * tokens).split(tokens)))
    inputs = (x.flatten(0, 1).contiguous() for x in (query, key, value))
    output: Tensor = run_node(_Attention, *inputs, spans, AttentionSpec(scale), True)
    return output.view(query.shape)


class _Attention(torch.autograd.Function):
    """Attention that saves its inputs and its output, and recomputes the scores."""

    @staticmethod
    def forward(
        ctx: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        spans: Spans,
        spec: AttentionSpec,
        both_ways: bool,
    ) -> Tensor:
        (tokens, heads, dim), kv_heads, threads = query.shape, key.shape[1], torch.get_num_threads()
        output, logsumexp = torch.empty_like(query), torch.empty(tokens, heads, dtype=torch.float32)
        ctx.workers = threads
        kind = BF16 if query.dtype == torch.bfloat16 and has_bf16_products() else FP32
        ctx.spans, indices = spans, (spans.query_starts, spans.key_starts, spans.key_rows)
        ctx.layout = (
            *(*map(Tensor.data_ptr, indices), len(spans.key_starts) - 1, heads, kv_heads, dim),
            *(spec.window or _NO_WINDOW, threads, both_ways, kind, float(spec.scale)),
        )
        tensors = (query, key, value, output, logsumexp)
        ctx.save_for_backward(*tensors)
        arguments = as_struct(*tensors, *ctx.layout, None, None, None, 0)
        launch("attention.attend", threads, 1, arguments)
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        query, key, *_ = tensors = ctx.saved_tensors
        grad, grad_query = grad.contiguous(), torch.empty_like(query)
        grad_key, grad_value = torch.empty_like(key), torch.empty_like(key)
        keys, kv_heads, dim = key.shape
        sums = key.new_empty(ctx.workers + kv_heads - 1, keys * 2 * dim + LINE, dtype=torch.float32)
        arguments = as_struct(*tensors, *ctx.layout, grad, grad_query, sums, keys)
        launch("attention.attend", ctx.workers, 1, arguments)
        launch("attention.sum_slots", keys, 64, arguments + as_struct(grad_key, grad_value))
        return grad_query, grad_key, grad_value, None, None, None


def delta_rule(*arguments: Any) -> Mixed:
    """`ops.recurrence.delta_rule`."""
    return piece_by_piece(_delta_rule_on_rows, *arguments)


def _delta_rule_on_rows(
    query: Tensor, key: Tensor, value: Tensor, log_decay: Tensor, beta: Tensor, state: Tensor | None
) -> Mixed:
    if max(key.shape[-1], value.shape[-1]) > MOST_HEAD_DIM:
        raise RuntimeError(f"its heads are wider than {MOST_HEAD_DIM}")
    inputs = (*normalized(query, key, value), log_decay, beta, state)
    dense = (None if x is None else x.float().contiguous() for x in inputs)
    output, last = run_node(_DeltaRule, *dense)
    return output.to(value.dtype), last


class _DeltaRule(torch.autograd.Function):
    """The delta rule, saving its inputs, each token's error, and no state but the first."""

    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> tuple[Tensor, Tensor]:
        query, key, value, log_decay, beta, first = inputs
        (rows, tokens, heads, key_dim), value_dim = key.shape, value.shape[-1]
        error, output = torch.empty_like(value), torch.empty_like(value)
        last = value.new_empty(rows, heads, key_dim, value_dim)
        ctx.sizes = (tokens, heads, key_dim, value_dim)
        tensors = (query, key, value, log_decay.exp(), beta, error)
        ctx.save_for_backward(*tensors, first)
        rule = (*map(Tensor.data_ptr, tensors), *ctx.sizes)
        arguments = as_struct(*rule, output.data_ptr(), first, last.data_ptr())
        launch("delta_rule.forward", rows * heads, 1, arguments)
        return output, last

    @staticmethod
    def backward(ctx: Any, grad: Tensor, grad_last: Tensor) -> tuple[Tensor | None, ...]:
        *tensors, first = ctx.saved_tensors
        query, key, value, _, beta, error = tensors
        grad_query, grad_key, grad_update = map(torch.empty_like, (query, key, value))
        grad_first = None if first is None else torch.empty_like(first)
        grad, grad_last, items = grad.contiguous(), grad_last.contiguous(), len(key) * key.shape[2]
        rule = (*map(Tensor.data_ptr, tensors), *ctx.sizes)
        shared = (*rule, grad.data_ptr(), grad_update.data_ptr())
        launch("delta_rule.backward_values", items, 1, as_struct(*shared, grad_last, grad_first))
        transposes = [None if x is None else x.mT.contiguous() for x in (first, grad_last)]
        arguments = as_struct(*shared, *transposes, grad_query.data_ptr(), grad_key.data_ptr())
        launch("delta_rule.backward_keys", items, 1, arguments)
        grad_beta = (grad_update * error).sum(-1)
        grad_value = grad_update.mul_(beta[..., None])
        # A decay scales all that came before it: what was written, less what was already read.
        net = (grad_value * value).sum(-1) - (grad_query * query).sum(-1)
        grad_decay = net.cumsum(1) - net
        if first is not None:
            grad_decay += (first * grad_first).sum((2, 3))[:, None]
        return grad_query, grad_key, grad_value, grad_decay, grad_beta, grad_first


def _rms_norm_forward(
    x: Tensor, residual: Tensor | None, weight: Tensor, spec: NormSpec
) -> tuple[Tensor, Tensor, Tensor]:
    x, (rows, width) = x.contiguous(), x.shape
    total = x if residual is None else x.new_empty(x.shape, dtype=torch.result_type(x, residual))
    normed, scale = torch.empty_like(total), x.new_empty(rows, 1, dtype=torch.float32)
    tensors = (x, residual, weight, normed, total, scale)
    _launch("rms_norm_forward", rows, width, *tensors, width, *map(float, spec))
    return normed, total, scale


def _rms_norm_backward(
    grad: Tensor,
    grad_total: Tensor | None,
    total: Tensor,
    scale: Tensor,
    weight: Tensor,
    spec: NormSpec,
    wants_weight: bool,
) -> tuple[Tensor, Tensor | None]:
    (rows, width), grad_x, size = total.shape, total.new_empty(total.shape), _ROWS_PER_WEIGHT_SUM
    groups = math.ceil(rows / size)
    sums = scale.new_zeros(groups, width) if wants_weight else None
    arguments = (grad, grad_total, total, scale, weight, grad_x, sums, rows, width, size)
    _launch("rms_norm_backward", groups, size * width, *arguments, float(spec.offset))
    return grad_x, None if sums is None else sums.sum(0)


def rope(
    query: Tensor, key: Tensor, cos: Tensor, sin: Tensor, direction: float
) -> tuple[Tensor, Tensor]:
    """`ops.rowwise.rotate`."""

    def turned(x: Tensor) -> Tensor:
        (tokens, heads, dim), output = x.shape, x.new_empty(x.shape)
        if cos.shape != (tokens, dim):
            raise RuntimeError("RoPE turns only a part of each head")
        _launch("rope", tokens, heads * dim, x, cos, sin, output, heads, dim // 2, direction)
        return output

    return turned(query), turned(key)


def _gate_forward(gate: Tensor, up: Tensor, activation: str) -> Tensor:
    (rows, width), product = up.shape, up.new_empty(up.shape)
    _launch("gate", rows, width, gate, up, product, None, None, width, activation == "gelu_tanh")
    return product


def gelu_tanh(x: Tensor) -> Tensor:
    """GELU's tanh approximation, with no gradient."""
    output, width = x.new_empty(x.shape), x.shape[-1]
    _launch("gate", x.numel() // width, width, x, None, output, None, None, width, True)
    return output


def _gate_backward(
    grad: Tensor, gate: Tensor, up: Tensor, activation: str
) -> tuple[Tensor, Tensor, Tensor]:
    grad, product, grad_gate = grad.contiguous(), up.new_empty(up.shape), up.new_empty(up.shape)
    (rows, width), is_gelu = up.shape, activation == "gelu_tanh"
    _launch("gate", rows, width, gate, up, product, grad, grad_gate, width, is_gelu)
    return product, grad_gate, grad


def cross_entropy(
    products: Tensor,
    shaping: Shaping,
    targets: Targets,
    first: int,
    weights: Tensor,
    wants_grad: bool,
) -> tuple[Tensor, Tensor | None]:
    """`ops.loss.chunk_cross_entropy`, in place."""
    products, (rows, vocabulary) = products.contiguous(), products.shape
    span = targets.of_rows(first, rows)
    labels, weights = targets.labels[span], weights[span]
    if rows and not 0 <= labels.min() <= labels.max() < vocabulary:
        raise IndexError(f"a label is outside the vocabulary of {vocabulary}")
    losses, shape = torch.empty_like(weights), (float(shaping.scale), float(shaping.softcap or 0))
    tensors = (products, targets.starts[first:].data_ptr(), labels.data_ptr(), weights, losses)
    _launch("cross_entropy", rows, vocabulary, *tensors, vocabulary, wants_grad, *shape)
    return losses, products if wants_grad else None


rms_norm = NormKernel(_rms_norm_forward, _rms_norm_backward)
gate = GateKernel(_gate_forward, _gate_backward)


def _launch(kernel: str, items: int, values_each: int, *arguments: Any) -> None:
    contiguous = [x.contiguous() if isinstance(x, Tensor) else x for x in arguments]
    launch(f"rowwise.{kernel}", items, _WORTH_A_THREAD // values_each, as_struct(*contiguous))
