"""The inner loop of every matrix product, and the transposition that prepares its operands."""

from typing import NamedTuple

from tunesmith.cpu_kernels import INT16, TILE_ROWS
from tunesmith.cpu_kernels.intrinsics import (
    ACROSS,
    LANES,
    add_outer_product,
    prefetch,
    put_tile,
    transpose_square,
    zero_tile,
)
from tunesmith.cpu_kernels.vectors import TILE_COLUMNS, Pointer, compiled, inlined


@compiled
def transpose(
    source: Pointer, stride: int, to: Pointer, to_stride: int, rows: int, columns: int
) -> None:
    """Transpose `rows` by `columns` words. Both are rounded up to whole vectors."""
    for i in range(0, rows, LANES):
        for j in range(0, columns, LANES):
            transpose_square(source + (i * stride + j), stride, to + (j * to_stride + i), to_stride)


class Strip(NamedTuple):
    """Up to TILE_COLUMNS columns of `out = scale * left @ right`, whose operands are in words."""

    left: Pointer  # [rows, words]
    row_stride: int
    word_stride: int
    right: Pointer  # [words, columns]
    right_stride: int
    out: Pointer  # fp32. Rows are written up to a whole tile, and columns up to a whole vector.
    out_stride: int
    rows: int
    words: int
    scale: float
    adds: int  # whether to add to what `out` holds


class Ahead(NamedTuple):
    """Memory to prefetch during a product. Each word moves on by `stride`, in 8 rows by turns."""

    start: Pointer
    stride: int
    row_stride: int


@inlined
def _multiply(kind: int, vectors: int, s: Strip, ahead: Ahead) -> None:
    for row in range(0, s.rows, TILE_ROWS):
        tile = zero_tile()
        for k in range(s.words):
            prefetch(ahead.start + (k * ahead.stride + (k & 7) * ahead.row_stride))
            left = s.left + (row * s.row_stride + k * s.word_stride)
            right = s.right + k * s.right_stride
            tile = add_outer_product(kind, tile, left, s.row_stride, s.rows - row, right)
        out = s.out + row * s.out_stride
        put_tile(tile, vectors, kind == INT16, out, s.out_stride, s.adds, s.scale)


@inlined
def multiply_strip(kind: int, columns: int, strip: Strip, ahead: Ahead) -> None:
    """Each width is named as a constant, so that it gets a loop of its own. So must `kind` be."""
    if columns > TILE_COLUMNS - LANES:
        _multiply(kind, ACROSS, strip, ahead)
    elif columns <= LANES:
        _multiply(kind, 1, strip, ahead)
    elif columns <= 2 * LANES:
        _multiply(kind, 2, strip, ahead)
    else:
        _multiply(kind, 3, strip, ahead)
