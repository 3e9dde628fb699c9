"""The Triton kernels for experts: the grouped matmuls, and dequantising a whole stack.

They serve the GPUs on which torch has no grouped kernel. Only `triton_ops` launches them.
"""

import triton
import triton.language as tl


@triton.jit
def _add_product(
    total: tl.tensor,
    x_rows: tl.tensor,  # [tile_rows, 1] pointers
    weight_rows: tl.tensor,  # [1, tile_outputs] pointers
    is_row: tl.tensor,
    is_output: tl.tensor,
    stride: tl.tensor,
    inputs: tl.constexpr,
    block: tl.constexpr,
) -> tl.tensor:
    for start in range(0, inputs, block):
        at = start + tl.arange(0, block)
        x = tl.load(x_rows + at[None, :], is_row & (at < inputs)[None, :], other=0.0)
        w = tl.load(
            weight_rows + at[:, None] * stride, is_output & (at < inputs)[:, None], other=0.0
        )
        total = tl.dot(x, w, total, input_precision="ieee")
    return total


@triton.jit
def grouped_product(
    x: tl.tensor,
    weight: tl.tensor,
    down: tl.tensor,
    b: tl.tensor,
    bias: tl.tensor,
    result: tl.tensor,
    ends: tl.tensor,
    weight_expert_stride: tl.tensor,
    weight_output_stride: tl.tensor,
    weight_input_stride: tl.tensor,
    b_output_stride: tl.tensor,
    b_rank_stride: tl.tensor,
    experts: tl.tensor,
    outputs: tl.constexpr,
    inputs: tl.constexpr,
    rank: tl.constexpr,
    tile_experts: tl.constexpr,
    tile_rows: tl.constexpr,
    tile_outputs: tl.constexpr,
    block: tl.constexpr,
) -> None:
    """One tile of one group's rows. The host does not know the groups, so some programs idle."""
    across = (outputs + tile_outputs - 1) // tile_outputs
    tile, every = tl.program_id(0) // across, tl.arange(0, tile_experts)
    stops = tl.load(ends + every, every < experts, other=0)
    starts = tl.load(ends + every - 1, (every > 0) & (every < experts), other=0)
    tiles = tl.cdiv(stops - starts, tile_rows)
    place = tile - (tl.cumsum(tiles, 0) - tiles)  # of this tile among each group's
    is_own = (place >= 0) & (place < tiles)
    stop = tl.sum(tl.where(is_own, stops, 0), 0)
    if stop > 0:
        expert = tl.sum(tl.where(is_own, every, 0), 0).to(tl.int64)
        first = tl.sum(tl.where(is_own, starts + place * tile_rows, 0), 0).to(tl.int64)
        row = first + tl.arange(0, tile_rows)[:, None]
        output = tl.program_id(0) % across * tile_outputs + tl.arange(0, tile_outputs)[None, :]
        is_row, is_output = row < stop, output < outputs

        total = tl.zeros([tile_rows, tile_outputs], tl.float32)
        own = weight + expert * weight_expert_stride + output * weight_output_stride
        total = _add_product(
            total, x + row * inputs, own, is_row, is_output, weight_input_stride, inputs, block
        )
        if down is not None:
            own_b = b + expert * (outputs * rank) + output * b_output_stride
            total = _add_product(
                total, down + row * rank, own_b, is_row, is_output, b_rank_stride, rank, 16
            )
        if bias is not None:
            total += tl.load(bias + expert * outputs + output, is_output, other=0.0).to(tl.float32)
        rounded = total.to(result.dtype.element_ty)
        tl.store(result + row * outputs + output, rounded, is_row & is_output)


@triton.jit
def grouped_gradient(
    grad: tl.tensor,
    x: tl.tensor,
    result: tl.tensor,
    ends: tl.tensor,
    outputs: tl.constexpr,
    inputs: tl.constexpr,
    tile_outputs: tl.constexpr,
    tile_inputs: tl.constexpr,
    block: tl.constexpr,
) -> None:
    """One tile of one expert's `grad.T @ x`, summed over all of its rows."""
    expert = tl.program_id(2)
    output = tl.program_id(1) * tile_outputs + tl.arange(0, tile_outputs)[:, None]
    column = tl.program_id(0) * tile_inputs + tl.arange(0, tile_inputs)[None, :]
    first, stop = tl.load(ends + expert - 1, expert > 0, other=0), tl.load(ends + expert)
    total = tl.zeros([tile_outputs, tile_inputs], tl.float32)
    for start in range(first, stop, block):
        row = (start + tl.arange(0, block)).to(tl.int64)
        is_left, is_right = (row < stop)[None, :], (row < stop)[:, None]
        left = tl.load(grad + row[None, :] * outputs + output, is_left & (output < outputs), 0.0)
        right = tl.load(x + row[:, None] * inputs + column, is_right & (column < inputs), 0.0)
        total = tl.dot(left, right, total, input_precision="ieee")
    at = (expert.to(tl.int64) * outputs + output) * inputs + column
    tl.store(result + at, total.to(result.dtype.element_ty), (output < outputs) & (column < inputs))


@triton.jit
def dequantize(
    codes: tl.tensor,
    table: tl.tensor,
    scales: tl.tensor,
    result: tl.tensor,
    rows: tl.constexpr,
    columns: tl.constexpr,
    per_byte: tl.constexpr,
    block_rows: tl.constexpr,
    block_columns: tl.constexpr,
    tile: tl.constexpr,
) -> None:
    """Some values of one matrix. Each is looked up by its byte, and scaled as its block is."""
    matrix, at = tl.program_id(1).to(tl.int64), tl.program_id(0) * tile + tl.arange(0, tile)
    size, is_inside = rows * columns, at < rows * columns
    down = (rows + block_rows - 1) // block_rows
    across = (columns + block_columns - 1) // block_columns
    code = tl.load(codes + matrix * (size // per_byte) + at // per_byte, is_inside, other=0)
    value = tl.load(table + code.to(tl.int32) * per_byte + at % per_byte)
    block = at // columns // block_rows * across + at % columns // block_columns
    value *= tl.load(scales + matrix * (down * across) + block, is_inside, other=0.0)
    tl.store(result + matrix * size + at, value.to(result.dtype.element_ty), is_inside)
