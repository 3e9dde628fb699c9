"""Packing the operands of a matmul.

Both operands are packed into words of 32 bits, which hold one fp32 or two neighbours in 16 bits.
The depth, which is the dimension that is summed over, is cut into blocks:

    left    [block][row][words, then the step]          packed once, and read by all threads
    right   [panel][block][the steps, then words][64]   a panel is 64 of its rows, transposed

A thread packs each panel as it comes to it, from any dtype and into its L2 cache, unless the caller
has kept the packed form. A left operand whose rows already are such words is read as it is.

In int16, each row of a block is divided by its own step and rounded, so that its L2 norm is at most
46,000. By Cauchy-Schwarz no dot product of two such rows passes 2**31, so a block adds up in int32.
"""

from typing import NamedTuple

from tunesmith.cpu_kernels import BF16, BLOCK, FP32, GROUP, INT16, LINE, PANEL
from tunesmith.cpu_kernels.intrinsics import (
    LANES,
    get,
    larger,
    largest_lane,
    paired,
    prefetch,
    put,
    root,
    sum_of_lanes,
    vector,
)
from tunesmith.cpu_kernels.tiles import transpose
from tunesmith.cpu_kernels.vectors import (
    Array,
    Pointer,
    Vector,
    ceil_div,
    compiled,
    inlined,
    load,
    store,
    words_of,
)

STAGED = BLOCK + LINE  # words between rows that wait to be transposed
STAGED_AHEAD = 4  # rows between the one that is staged and the one that is prefetched
ROWS_AT_ONCE = 8  # of a transposed operand, that are measured side by side
ROWS_AHEAD = 48  # of such an operand, that are prefetched


class Matrix(NamedTuple):
    """A view of [rows, depth] in which one stride is 1."""

    values: Array
    rows: int
    depth: int
    row_stride: int
    depth_stride: int
    block: int  # values in a row of each block but the last


@inlined
def _step(squares: Vector, largest_square: Vector) -> Vector:
    """The floor is for values so small that their squares vanish."""
    return larger(larger(1e-20, root(largest_square) / 32767), root(squares) / 46000)


@compiled
def _pack_row(kind: int, values: Array, at: int, count: int, words: Pointer) -> float:
    """Pack values that are neighbours in memory, and return their step."""
    step = vector(1)
    if kind == values.dtype:
        source = values.data + (at if kind == FP32 else at >> 1)
        if (at | count) & (2 * LANES - 1) == 0:
            for k in range(0, words_of(kind, count), LANES):
                put(words + k, get(source + k))
            return step[0]
    elif kind == INT16:
        squares = largest = vector(0)
        for k in range(0, count, LANES):
            x = load(values, at + k, count - k)
            squares, largest = squares + x * x, larger(largest, x * x)
        step = _step(sum_of_lanes(squares), largest_lane(largest))
    per_step = 1 / step
    for k in range(0, count, LANES):
        store(Array(words, kind), k, LANES, load(values, at + k, count - k) * per_step)
    return step[0]


@inlined
def fetch_ahead(values: Array, at: int, stride: int) -> None:
    """Prefetch a panel's worth of the row that lies ROWS_AHEAD below."""
    for j in range(0, words_of(values.dtype, PANEL), LINE):
        prefetch(values.data + (words_of(values.dtype, at + ROWS_AHEAD * stride) + j))


@inlined
def _pair_rows(
    kind: int,
    values: Array,
    at: int,
    stride: int,
    rows: int,
    has_high: bool,
    steps: Pointer,
    to: Pointer,
) -> None:
    """One word of each of a panel's rows. `steps` are still the reciprocals of int16's steps."""
    fetch_ahead(values, at, stride)
    if kind != FP32:
        fetch_ahead(values, at + stride, stride)
    for j in range(0, rows, LANES):
        x = load(values, at + j, rows - j)
        if kind != FP32:
            y = load(values, at + stride + j, rows - j) if has_high else vector(0)
            if kind == INT16:
                x, y = x * get(steps + j), y * get(steps + j)
            x = paired(kind, x, y)
        put(to + j, x)


@inlined
def _measure_panels(
    m: Matrix, at: int, rows: int, count: int, to: Pointer, panel_stride: int
) -> None:
    """Leave the reciprocals of int16's steps in the panels."""
    for k in range(0, count, ROWS_AT_ONCE):
        for j in range(0, rows, LANES):
            sums = to + (j // PANEL * panel_stride + j % PANEL)
            squares, largest = (get(sums), get(sums + PANEL)) if k else (vector(0), vector(0))
            for n in range(k, min(k + ROWS_AT_ONCE, count)):
                index = at + n * m.depth_stride + j
                prefetch(
                    m.values.data + words_of(m.values.dtype, index + ROWS_AHEAD * m.depth_stride)
                )
                x = load(m.values, index, rows - j)
                squares, largest = squares + x * x, larger(largest, x * x)
            put(sums, squares if k + ROWS_AT_ONCE < count else 1 / _step(squares, largest))
            put(sums + PANEL, largest)


@compiled
def pack_side_by_side(
    kind: int, m: Matrix, first: int, rows: int, start: int, to: Pointer, panel_stride: int
) -> None:
    """Pack a block of rows that lie side by side into panels. Memory is read in order."""
    count, stride, data = min(m.block, m.depth - start), m.depth_stride, m.values.data
    if kind == INT16:
        _measure_panels(m, start * stride + first, rows, count, to, panel_stride)
    for word in range(words_of(kind, count)):
        k = word if kind == FP32 else 2 * word
        for j in range(0, rows, PANEL):
            at, steps = (start + k) * stride + first + j, to + j // PANEL * panel_stride
            words, is_whole = steps + (word + 1) * PANEL, rows - j >= PANEL and k + 1 < count
            # The usual cases are named as constants, so that they get loops without branches.
            if is_whole and kind == BF16 and m.values.dtype == BF16:
                _pair_rows(BF16, Array(data, BF16), at, stride, PANEL, True, steps, words)
            elif is_whole and kind == FP32 and m.values.dtype == FP32:
                _pair_rows(FP32, Array(data, FP32), at, stride, PANEL, True, steps, words)
            else:
                _pair_rows(
                    kind, m.values, at, stride, min(PANEL, rows - j), k + 1 < count, steps, words
                )
    for j in range(0, rows if kind == INT16 else 0, LANES):
        steps = to + (j // PANEL * panel_stride + j % PANEL)
        put(steps, 1 / get(steps))


@compiled
def pack_panels(
    kind: int,
    m: Matrix,
    first: int,
    rows: int,
    start: int,
    to: Pointer,
    stride: int,
    stage: Pointer,
) -> None:
    """Pack the block at `start` of some rows of a right operand, into panels `stride` apart."""
    if m.depth_stride != 1:
        pack_side_by_side(kind, m, first, rows, start, to, stride)
        return
    count = min(m.block, m.depth - start)
    for j in range(0, rows, LANES):
        steps = to + (j // PANEL * stride + j % PANEL)
        for i in range(min(LANES, rows - j)):
            at = (first + j + i) * m.row_stride + start
            for k in range(0, count, LINE if m.values.dtype == FP32 else 2 * LINE):
                prefetch(
                    m.values.data + words_of(m.values.dtype, at + STAGED_AHEAD * m.row_stride + k)
                )
            steps[i] = _pack_row(kind, m.values, at, count, stage + i * STAGED)
        transpose(stage, STAGED, steps + PANEL, PANEL, LANES, words_of(kind, count))


@inlined
def panel_words(kind: int, m: Matrix) -> int:
    """The depth of one packed block of a panel, with its steps."""
    return words_of(kind, m.block) + 1


def pack_left(
    begin: int, end: int, scratch: Pointer, kind: int, m: Matrix, packed: Pointer
) -> None:
    """The items are the groups of rows of each block."""
    blocks, stride = ceil_div(m.depth, m.block), words_of(kind, m.block) + LINE
    for item in range(begin, end):
        first, block = item // blocks * GROUP, item % blocks
        rows, start = min(GROUP, m.rows - first), block * m.block
        count = min(m.block, m.depth - start)
        words = packed + (block * ceil_div(m.rows, GROUP) * GROUP + first) * stride
        if m.depth_stride != 1:
            pack_side_by_side(kind, m, first, rows, start, scratch, rows)
            transpose(scratch + PANEL, PANEL, words, stride, words_of(kind, count), rows)
        for i in range(rows):
            if m.depth_stride == 1:
                at = (first + i) * m.row_stride + start
                scratch[i] = _pack_row(kind, m.values, at, count, words + i * stride)
            words[(i + 1) * stride - 1] = scratch[i]


def pack_right(
    begin: int, end: int, scratch: Pointer, kind: int, m: Matrix, packed: Pointer
) -> None:
    """The items are the panels."""
    blocks, size = ceil_div(m.depth, m.block), panel_words(kind, m) * PANEL
    for panel in range(begin, end):
        first, rows = panel * PANEL, min(PANEL, m.rows - panel * PANEL)
        for block in range(blocks):
            to = packed + (panel * blocks + block) * size
            pack_panels(kind, m, first, rows, block * m.block, to, size, scratch)
