"""A sum of matmuls, `out = bias + sum of scale * left @ right.T`, in fp32, bf16 or int16.

Both operands are packed into words of 32 bits, which hold one fp32 or two neighbours in 16 bits.
The depth, which is the dimension that is summed over, is cut into blocks:

    left    [block][row][words, then the step]          packed once, and read by all threads
    right   [panel][block][the steps, then words][64]   a panel is 64 of its rows, transposed

A thread packs each panel as it comes to it, from any dtype and into its L2 cache, unless the caller
has kept the packed form. A left operand whose rows already are such words is read as it is.

In int16, each row of a block is divided by its own step and rounded, so that its L2 norm is at most
46,000. By Cauchy-Schwarz no dot product of two such rows passes 2**31, so a block adds up in int32.
"""

from typing import Annotated, Any, NamedTuple

from numba import types

from tunesmith.cpu_kernels import BF16, BLOCK, FP32, GROUP, INT16, PANEL, PASS_WORDS, TILE_ROWS
from tunesmith.cpu_kernels.intrinsics import (
    LANES,
    get,
    larger,
    largest_lane,
    paired,
    pointer_to,
    prefetch,
    put,
    root,
    sum_of_lanes,
    vector,
)
from tunesmith.cpu_kernels.tiles import Ahead, Strip, multiply_strip, transpose
from tunesmith.cpu_kernels.vectors import (
    LINE,
    TILE_COLUMNS,
    Array,
    Pointer,
    Vector,
    ceil_div,
    compiled,
    inlined,
    load,
    numba_type,
    store,
    words_of,
)

FEW_ROWS = 128  # up to which the left operand stays in the cache, and the right one is waited for
STAGED = BLOCK + LINE  # words between rows that wait to be transposed
ROWS_AT_ONCE = 8  # of a transposed operand, that are measured side by side
SUMMED_COLUMNS = 1024  # of a LoRA gradient, that stay in the L2 cache
ROWS_AHEAD = 48  # of a transposed operand, that are prefetched


class Matrix(NamedTuple):
    """A view of [rows, depth] in which one stride is 1."""

    values: Array
    rows: int
    depth: int
    row_stride: int
    depth_stride: int
    block: int  # values in a row of each block but the last


class Term(NamedTuple):
    left: Pointer
    left_stride: int
    left_block_stride: int
    right: Matrix
    kept: int  # the address of the packed form of `right`, or 0
    scale: float


Terms = Annotated[Any, types.CPointer(numba_type(Term))]


# Packing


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
def _fetch_ahead(values: Array, at: int, stride: int) -> None:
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
    _fetch_ahead(values, at, stride)
    if kind != FP32:
        _fetch_ahead(values, at + stride, stride)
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
def _pack_side_by_side(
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
def _pack_panels(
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
        _pack_side_by_side(kind, m, first, rows, start, to, stride)
        return
    count = min(m.block, m.depth - start)
    for j in range(0, rows, LANES):
        steps = to + (j // PANEL * stride + j % PANEL)
        for i in range(min(LANES, rows - j)):
            at = (first + j + i) * m.row_stride + start
            steps[i] = _pack_row(kind, m.values, at, count, stage + i * STAGED)
        transpose(stage, STAGED, steps + PANEL, PANEL, LANES, words_of(kind, count))


@inlined
def _panel_words(kind: int, m: Matrix) -> int:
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
            _pack_side_by_side(kind, m, first, rows, start, scratch, rows)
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
    blocks, size = ceil_div(m.depth, m.block), _panel_words(kind, m) * PANEL
    for panel in range(begin, end):
        first, rows = panel * PANEL, min(PANEL, m.rows - panel * PANEL)
        for block in range(blocks):
            to = packed + (panel * blocks + block) * size
            _pack_panels(kind, m, first, rows, block * m.block, to, size, scratch)


# Multiplying


class Sum(NamedTuple):
    kind: int
    out: Array
    rows: int
    columns: int
    start: Array  # what the terms are added to, if anything: a bias, or `out` itself
    start_stride: int
    count: int
    terms: Terms


class Pass(NamedTuple):
    """The blocks that are added up at once: `count` of them, from `block` of `term` on."""

    term: int
    block: int
    count: int
    words: int  # of a panel's depth


@inlined
def _after(s: Sum, term: int, block: int) -> tuple[int, int]:
    """The term and the block that come next."""
    right = s.terms[term].right
    return (term, block + 1) if (block + 1) * right.block < right.depth else (term + 1, 0)


@compiled
def _multiply_strip(kind: int, columns: int, strip: Strip, ahead: Ahead) -> None:
    if kind == FP32:
        multiply_strip(FP32, columns, strip, ahead)
    elif kind == BF16:
        multiply_strip(BF16, columns, strip, ahead)
    else:
        multiply_strip(INT16, columns, strip, ahead)


@inlined
def _multiply_tile(
    s: Sum, part: Pass, row: int, column: int, panel: Pointer, sums: Pointer
) -> None:
    """One tile of one pass. `panel` has the pass's blocks in turn, but for those that are kept."""
    rows, columns = min(TILE_ROWS, s.rows - row), min(TILE_COLUMNS, s.columns - column)
    for i in range(TILE_ROWS):
        _fetch_ahead(s.out, (row + i) * s.columns + column, 0)
    term, block, is_int = part.term, part.block, s.kind == INT16
    for n in range(part.count):
        t = s.terms[term]
        size, stride = _panel_words(s.kind, t.right) * PANEL, t.left_stride
        words = words_of(s.kind, min(t.right.block, t.right.depth - block * t.right.block))
        left, right = t.left + (block * t.left_block_stride + row * stride), panel
        ahead = Ahead(left + TILE_ROWS * stride, 1, stride)
        if t.kept:
            blocks = ceil_div(t.right.depth, t.right.block)
            right = pointer_to(t.kept) + (column // PANEL * blocks + block) * size
            if s.rows <= FEW_ROWS:  # as in decoding: each tile fetches its share of the next panel
                across = PANEL // TILE_COLUMNS
                turn = row // TILE_ROWS * across + column % PANEL // TILE_COLUMNS
                share = min(LINE, ceil_div(PANEL, ceil_div(s.rows, TILE_ROWS) * across))
                ahead = Ahead(right + (blocks * size + turn * share * words), share, 0)
        steps = right + column % PANEL
        to, adds = (sums + TILE_ROWS * PANEL, 0) if is_int else (sums, n)
        strip = Strip(left, stride, 1, steps + PANEL, PANEL, to, PANEL, rows, words, t.scale, adds)
        _multiply_strip(s.kind, columns, strip, ahead)
        for i in range(rows if is_int else 0):
            for j in range(0, TILE_COLUMNS, LANES):
                at = i * PANEL + j
                x = get(to + at) * get(steps + j) * left[(i + 1) * stride - 1]
                put(sums + at, get(sums + at) + x if n else x)
        panel = panel + size
        term, block = _after(s, term, block)

    start, stride = (s.out, s.columns) if part.term or part.block else (s.start, s.start_stride)
    is_plain = start.dtype < 0 and columns == TILE_COLUMNS
    for i in range(rows):
        at, own = (row + i) * s.columns + column, sums + i * PANEL
        if is_plain and s.out.dtype == BF16:
            for j in range(0, TILE_COLUMNS, LANES):
                store(Array(s.out.data, BF16), at + j, LANES, get(own + j))
            continue
        for j in range(0, columns, LANES):
            x = get(own + j)
            if start.dtype >= 0:
                x += load(start, (row + i) * stride + column + j, columns - j)
            store(s.out, at + j, columns - j, x)


@inlined
def _multiply_pass(begin: int, end: int, scratch: Pointer, s: Sum, part: Pass) -> None:
    """A thread's share of one pass, as many panels at a time as its L2 cache holds."""
    sums, stage = scratch, scratch + 2 * TILE_ROWS * PANEL
    panels, size = stage + LANES * STAGED, part.words * PANEL
    tiles = ceil_div(s.rows, TILE_ROWS)
    first, last = begin // tiles, ceil_div(end, tiles)
    is_decoding = s.rows <= FEW_ROWS and s.terms[0].right.depth_stride == 1
    span = 1 if is_decoding else PASS_WORDS // part.words
    while first < last:
        held = ceil_div(last - first, ceil_div(last - first, span))
        columns = min(held * PANEL, s.columns - first * PANEL)
        term, block, to = part.term, part.block, panels
        for _ in range(part.count):
            right = s.terms[term].right
            if not s.terms[term].kept:
                start = block * right.block
                _pack_panels(s.kind, right, first * PANEL, columns, start, to, size, stage)
            to = to + _panel_words(s.kind, right) * PANEL
            term, block = _after(s, term, block)
        for tile in range(tiles):
            for column in range(0, columns, TILE_COLUMNS):
                place = column // PANEL
                if begin <= (first + place) * tiles + tile < end:
                    row, panel = tile * TILE_ROWS, panels + place * size
                    _multiply_tile(s, part, row, first * PANEL + column, panel, sums)
        first += held


def multiply(begin: int, end: int, scratch: Pointer, s: Sum) -> None:
    """The items are the tiles of each panel. Sums run in one order on any number of threads."""
    term = block = depth = 0
    for n in range(s.count):
        right = s.terms[n].right
        depth += ceil_div(right.depth, right.block) * _panel_words(s.kind, right)
    # If several passes are needed anyway, shallow ones let more panels share each read of `left`.
    most = PASS_WORDS if depth <= PASS_WORDS else PASS_WORDS // 4
    while term < s.count:
        first_term, first_block, count, words = term, block, 0, 0
        while term < s.count:
            more = _panel_words(s.kind, s.terms[term].right)
            if count and words + more > most:
                break
            count, words = count + 1, words + more
            term, block = _after(s, term, block)
        _multiply_pass(begin, end, scratch, s, Pass(first_term, first_block, count, words))


def reduce_tokens(
    begin: int,
    end: int,
    scratch: Pointer,
    kind: int,
    thin: Matrix,
    wide: Matrix,
    out: Pointer,
    scale: float,
) -> None:
    """LoRA's gradients: `out = scale * thin @ wide.T`, where the depth is tokens.

    `wide` is used too few times to repay a long pass, so it is read once in the order of memory.
    `thin` is one panel. The items are LINE columns each. Sums are kept in scratch until the end,
    since threads that add to one row take its cache lines from each other.
    """
    size = _panel_words(kind, wide) * PANEL
    left, panel, sums = scratch + PANEL, scratch + size, scratch + 2 * size
    for first in range(begin * LINE, end * LINE, SUMMED_COLUMNS):
        columns = min(SUMMED_COLUMNS, end * LINE - first)
        stride = columns + LINE
        for start in range(0, wide.depth, wide.block):
            words = words_of(kind, min(wide.block, wide.depth - start))
            _pack_side_by_side(kind, thin, 0, thin.rows, start, scratch, size)
            for j in range(0, columns, TILE_COLUMNS):
                count, right = min(TILE_COLUMNS, columns - j), panel + (PANEL + j % PANEL)
                if j % PANEL == 0:
                    _pack_side_by_side(
                        kind, wide, first + j, min(PANEL, columns - j), start, panel, size
                    )
                strip = Strip(
                    left, 1, PANEL, right, PANEL, sums + j, stride, thin.rows, words, scale, start
                )
                _multiply_strip(kind, count, strip, Ahead(left, 0, 0))
        for i in range(thin.rows):
            for j in range(0, columns, LANES):
                put(out + (i * wide.rows + first + j), get(sums + (i * stride + j)))


KERNELS = (pack_left, pack_right, multiply, reduce_tokens)
