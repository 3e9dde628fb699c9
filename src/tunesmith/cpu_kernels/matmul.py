"""A sum of matmuls, `out = bias + sum of scale * left @ right.T`, in fp32, bf16 or int16.

`packing` describes the form of the operands.
"""

from typing import Annotated, Any, NamedTuple

from numba import types

from tunesmith.cpu_kernels import BF16, FP32, INT16, LINE, PANEL, PASS_WORDS, TILE_ROWS
from tunesmith.cpu_kernels.intrinsics import LANES, get, pointer_to, put
from tunesmith.cpu_kernels.packing import (
    STAGED,
    Matrix,
    fetch_ahead,
    pack_left,
    pack_panels,
    pack_right,
    pack_side_by_side,
    panel_words,
)
from tunesmith.cpu_kernels.tiles import Ahead, Strip, multiply_strip
from tunesmith.cpu_kernels.vectors import (
    TILE_COLUMNS,
    Array,
    Pointer,
    ceil_div,
    compiled,
    inlined,
    load,
    numba_type,
    store,
    words_of,
)

FEW_ROWS = 128  # up to which the left operand stays in the cache, and the right one is waited for
STREAMED_AHEAD = 2048  # words of a packed weight, between those in use and those prefetched
SUMMED_COLUMNS = 1024  # of a LoRA gradient, that stay in the L2 cache


class Term(NamedTuple):
    left: Pointer
    left_stride: int
    left_block_stride: int
    right: Matrix
    kept: int  # the address of the packed form of `right`, or 0
    scale: float


Terms = Annotated[Any, types.CPointer(numba_type(Term))]


class Sum(NamedTuple):
    kind: int
    out: Array
    rows: int
    columns: int
    start: Array  # what the terms are added to, if anything: a bias, or `out` itself
    start_stride: int
    term_count: int
    terms: Terms


class Pass(NamedTuple):
    """The blocks that are added up at once, from `block` of `term` on."""

    term: int
    block: int
    blocks: int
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
        fetch_ahead(s.out, (row + i) * s.columns + column, 0)
    term, block, is_int = part.term, part.block, s.kind == INT16
    for n in range(part.blocks):
        t = s.terms[term]
        size, stride = panel_words(s.kind, t.right) * PANEL, t.left_stride
        words = words_of(s.kind, min(t.right.block, t.right.depth - block * t.right.block))
        left, right = t.left + (block * t.left_block_stride + row * stride), panel
        ahead = Ahead(left + TILE_ROWS * stride, 1, stride)
        if t.kept:
            blocks = ceil_div(t.right.depth, t.right.block)
            right = pointer_to(t.kept) + (column // PANEL * blocks + block) * size
            if s.rows <= TILE_ROWS and TILE_COLUMNS == PANEL:  # then weights are read just once
                ahead = Ahead(right + STREAMED_AHEAD, PANEL, 0)
            elif s.rows <= FEW_ROWS:  # each tile fetches its share of the next panel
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
        for _ in range(part.blocks):
            right = s.terms[term].right
            if not s.terms[term].kept:
                start = block * right.block
                pack_panels(s.kind, right, first * PANEL, columns, start, to, size, stage)
            to = to + panel_words(s.kind, right) * PANEL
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
    for n in range(s.term_count):
        right = s.terms[n].right
        depth += ceil_div(right.depth, right.block) * panel_words(s.kind, right)
    # If several passes are needed anyway, shallow ones let more panels share each read of `left`.
    most = PASS_WORDS if depth <= PASS_WORDS else PASS_WORDS // 4
    while term < s.term_count:
        first_term, first_block, count, words = term, block, 0, 0
        while term < s.term_count:
            more = panel_words(s.kind, s.terms[term].right)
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
    size = panel_words(kind, wide) * PANEL
    left, panel, sums = scratch + PANEL, scratch + size, scratch + 2 * size
    for first in range(begin * LINE, end * LINE, SUMMED_COLUMNS):
        columns = min(SUMMED_COLUMNS, end * LINE - first)
        stride = columns + LINE
        for start in range(0, wide.depth, wide.block):
            words = words_of(kind, min(wide.block, wide.depth - start))
            pack_side_by_side(kind, thin, 0, thin.rows, start, scratch, size)
            for j in range(0, columns, TILE_COLUMNS):
                count, right = min(TILE_COLUMNS, columns - j), panel + (PANEL + j % PANEL)
                if j % PANEL == 0:
                    pack_side_by_side(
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
