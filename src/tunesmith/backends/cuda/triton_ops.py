"""The operations of `ops` on Triton kernels, with the signatures of their references."""

from typing import Any

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from tunesmith.backends.cuda import triton_experts
from tunesmith.backends.cuda import triton_kernels as kernels
from tunesmith.ops.attention import AttentionSpec, Places
from tunesmith.ops.experts import Branch, Grouped, Groups
from tunesmith.ops.indices import Targets
from tunesmith.ops.loss import Shaping
from tunesmith.ops.rowwise import HASH_MULTIPLIER, GateKernel, NormKernel, NormSpec, hash_words

_TILE_VALUES = 4096  # that one program works on at a time, unless a row is longer
_VALUES_PER_WARP = 512  # sixteen a thread
_TILES_PER_WEIGHT_SUM = 16  # so that the partial sums are far smaller than the activations
_BUSY_PROGRAMS = 2048  # a few waves of them on an H100
_MOST_SPLITS = 32
_DOT_SIZE = 16  # the least that `tl.dot` sums over, and the rows of a tensor core
_KEY_BLOCK_BYTES = 2**13  # small enough for a T4's registers and shared memory
_MATMUL_TILE = 128  # rows and columns
_MATMUL_BLOCK_BYTES = 128  # of a row, summed at a time; three stages fit an RTX card's 99 KiB


def _rms_norm_forward(
    x: Tensor, residual: Tensor | None, weight: Tensor, spec: NormSpec
) -> tuple[Tensor, Tensor, Tensor]:
    x, (rows, width) = x.contiguous(), x.shape
    total = x if residual is None else x.new_empty(x.shape, dtype=torch.result_type(x, residual))
    normed, scale = torch.empty_like(total), x.new_empty(rows, 1, dtype=torch.float32)
    tiling = _tiling(width)
    kernels.rms_norm_forward[(cdiv(rows, tiling["tile_rows"]),)](
        x, _contiguous(residual), weight, normed, total, scale, rows, *spec, **tiling
    )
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
    (rows, width), grad_x = total.shape, torch.empty_like(total)
    tiling, tiles = _tiling(width), _TILES_PER_WEIGHT_SUM if wants_weight else 1
    programs = cdiv(rows, tiling["tile_rows"] * tiles)
    sums = scale.new_empty(programs, width) if wants_weight else None
    inputs = (grad.contiguous(), _contiguous(grad_total), total, scale, weight)
    kernels.rms_norm_backward[(programs,)](
        *inputs, grad_x, sums, rows, spec.offset, tiles, **tiling
    )
    return grad_x, None if sums is None else sums.sum(0)


def rope(
    query: Tensor, key: Tensor, cos: Tensor, sin: Tensor, direction: float
) -> tuple[Tensor, Tensor]:
    """`ops.rowwise.rotate`, on queries and keys in one launch."""
    inputs = [x.contiguous() for x in (query, key, cos, sin)]
    turned = torch.empty_like(inputs[0]), torch.empty_like(inputs[1])
    tokens, sizes = len(query), (query.shape[2] // 2, query.shape[1], key.shape[1])
    pairs, query_heads, key_heads = map(next_power_of_2, sizes)
    tile_tokens = max(1, _TILE_VALUES // (2 * pairs * query_heads))
    tiling = (tile_tokens, query_heads, key_heads, pairs)
    warps = _warps(tile_tokens * query_heads * 2 * pairs)
    kernels.rope[(cdiv(tokens, tile_tokens),)](
        *inputs, *turned, tokens, direction, *sizes, *tiling, num_warps=warps
    )
    return turned


def _gate_forward(gate: Tensor, up: Tensor, activation: str) -> Tensor:
    product = up.new_empty(up.shape)
    _elementwise(kernels.gate_forward, activation, gate, up, product)
    return product


def _gate_backward(
    grad: Tensor, gate: Tensor, up: Tensor, activation: str
) -> tuple[Tensor, Tensor, Tensor]:
    grad, product, grad_gate = grad.contiguous(), up.new_empty(up.shape), up.new_empty(up.shape)
    _elementwise(kernels.gate_backward, activation, grad, gate, up, product, grad_gate)
    return product, grad_gate, grad


def cross_entropy(
    products: Tensor,
    shaping: Shaping,
    targets: Targets,
    first: int,
    weights: Tensor,
    wants_grad: bool,
) -> tuple[Tensor, Tensor | None]:
    """`ops.loss.chunk_cross_entropy`, with no fp32 copy of the logits."""
    products, (rows, vocabulary) = products.contiguous(), products.shape
    losses, block = torch.empty_like(weights), min(2 * _TILE_VALUES, next_power_of_2(vocabulary))
    tensors = (products, targets.starts, targets.labels, weights, losses)
    kernels.cross_entropy[(rows,)](
        *tensors, first, *shaping, wants_grad, vocabulary, block, num_warps=_warps(block)
    )
    return losses[targets.of_rows(first, rows)], products if wants_grad else None


def keep_mask(key: int, positions: Tensor, width: int, rate: float) -> Tensor:
    """`ops.rowwise.keep_mask`, with no temporaries."""
    rows, tiling = len(positions), _tiling(width)
    mask = positions.new_empty(rows, width, dtype=torch.bool)
    kernels.keep_mask[(cdiv(rows, tiling["tile_rows"]),)](
        positions.contiguous(), mask, rows, *hash_words(key, rate), HASH_MULTIPLIER, **tiling
    )
    return mask


def paged_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    keys: Tensor,
    values: Tensor,
    places: Places,
    spec: AttentionSpec,
) -> Tensor:
    """`ops.attention.attend_paged`. Each row's keys are split until the GPU has enough programs."""
    (rows, heads, key_dim), (_, kv_heads, value_dim) = query.shape, value.shape
    group, table_width = heads // kv_heads, places.table.shape[1]
    window = min(spec.window or table_width, table_width)
    tile_heads = min(_DOT_SIZE, next_power_of_2(group))
    tiles = kv_heads * cdiv(group, tile_heads)
    splits = min(cdiv(_BUSY_PROGRAMS, rows * tiles), cdiv(window, _DOT_SIZE), _MOST_SPLITS)
    head_bytes = next_power_of_2(max(key_dim, value_dim)) * keys.element_size()
    block = min(4 * _DOT_SIZE, max(_DOT_SIZE, _KEY_BLOCK_BYTES // head_bytes))

    parts = query.new_empty(rows, heads, splits, value_dim, dtype=torch.float32)
    log_totals = parts.new_empty(rows, heads, splits)
    output = values.new_empty(rows, heads, value_dim)
    tensors = (query, key, value, keys, values, places.table, places.lanes, places.positions)
    options = (table_width, window, spec.scale, spec.softcap)
    sizes = (kv_heads, group, key_dim, value_dim, tile_heads, block)
    kernels.attend_split[rows, tiles, splits](
        *map(_contiguous, tensors), parts, log_totals, *options, *sizes, num_stages=2
    )
    kernels.join_splits[(rows * heads,)](
        parts, log_totals, spec.sinks, output, splits, heads, value_dim, _MOST_SPLITS
    )
    return output


def _grouped_product(
    x: Tensor, weight: Tensor, groups: Groups, branch: Branch | None, bias: Tensor | None
) -> Tensor:
    (count, outputs, inputs), rows = weight.shape, len(x)
    down, b = branch or (None, None)
    b_strides, rank = ((0, 0), 0) if b is None else (b.stride()[1:], b.shape[2])
    # Only two heights, since each is compiled. The lower one is for decoding.
    tile_rows = _MATMUL_TILE if rows > 2 * _DOT_SIZE * count else _DOT_SIZE
    tile_outputs = _dot_size(outputs, _MATMUL_TILE if tile_rows > _DOT_SIZE else _MATMUL_TILE // 2)
    block = _dot_size(inputs, _MATMUL_BLOCK_BYTES // x.element_size())
    tiles = rows // tile_rows + min(rows, count)  # each group's last may be short
    result = x.new_empty(rows, outputs)
    tensors = (x.contiguous(), weight, down, b, _contiguous(bias), result, groups.ends)
    sizes = (count, outputs, inputs, rank, next_power_of_2(count), tile_rows, tile_outputs, block)
    triton_experts.grouped_product[(tiles * cdiv(outputs, tile_outputs),)](
        *tensors, *weight.stride(), *b_strides, *sizes, **_pipeline(tile_rows, tile_outputs)
    )
    return result


def _grouped_gradient(grad: Tensor, x: Tensor, groups: Groups) -> Tensor:
    sizes = grad.shape[1], x.shape[1]
    tile, result = [_dot_size(n, _MATMUL_TILE) for n in sizes], x.new_empty(groups.count, *sizes)
    tensors = (grad.contiguous(), x.contiguous(), result, groups.ends)
    triton_experts.grouped_gradient[cdiv(sizes[1], tile[1]), cdiv(sizes[0], tile[0]), groups.count](
        *tensors, *sizes, *tile, _MATMUL_BLOCK_BYTES // x.element_size(), **_pipeline(*tile)
    )
    return result


def dequantize(
    codes: Tensor, table: Tensor, scales: Tensor, block: tuple[int, int], dtype: torch.dtype
) -> Tensor:
    """`ops.quantized.dequantize`, with no temporaries."""
    rows, columns = codes.shape[-2], codes.shape[-1] * table.shape[1]
    result = codes.new_empty(*codes.shape[:-1], columns, dtype=dtype)
    tensors = (codes.contiguous(), table, scales.contiguous(), result)
    triton_experts.dequantize[cdiv(rows * columns, _TILE_VALUES), codes.shape[:-2].numel()](
        *tensors,
        rows,
        columns,
        table.shape[1],
        *block,
        _TILE_VALUES,
        num_warps=_warps(_TILE_VALUES),
    )
    return result


experts = Grouped(_grouped_product, _grouped_gradient)
rms_norm = NormKernel(_rms_norm_forward, _rms_norm_backward)
gate = GateKernel(_gate_forward, _gate_backward)


def _elementwise(kernel: Any, activation: str, *tensors: Tensor) -> None:
    size, is_gelu = tensors[0].numel(), activation == "gelu_tanh"
    kernel[(cdiv(size, _TILE_VALUES),)](
        *map(_contiguous, tensors), size, is_gelu, _TILE_VALUES, num_warps=_warps(_TILE_VALUES)
    )


def _tiling(width: int) -> dict[str, int]:
    """The arguments of a kernel whose programs each take a tile of whole rows."""
    columns = next_power_of_2(width)
    rows = max(1, _TILE_VALUES // columns)
    warps = _warps(rows * columns)
    return {"width": width, "tile_rows": rows, "tile_columns": columns, "num_warps": warps}


def _dot_size(size: int, most: int) -> int:
    return int(min(most, max(_DOT_SIZE, next_power_of_2(size))))


def _pipeline(rows: int, columns: int) -> dict[str, int]:
    """The launch options of a matmul with tiles of this size."""
    return {"num_warps": 8 if rows == columns == _MATMUL_TILE else 4, "num_stages": 3}


def _warps(values: int) -> int:
    return min(16, max(1, values // _VALUES_PER_WARP))


def _contiguous(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else tensor.contiguous()
