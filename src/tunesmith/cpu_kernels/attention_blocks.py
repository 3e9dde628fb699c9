"""Attention's arithmetic on one block: a tile of queries against some keys, all in scratch.

Scores are held as [keys, queries]. The queries thus lie across the lanes of the vectors, and the
softmax over keys never has to reduce a vector. Products are in fp32 or bf16, with sums in fp32. In
bf16 a word holds two neighbours along the dimension that is summed over.
"""

from typing import NamedTuple

from tunesmith.cpu_kernels import BF16, FP32, TILE_ROWS
from tunesmith.cpu_kernels.intrinsics import LANES, get, if_less, larger, paired, put, vector
from tunesmith.cpu_kernels.tiles import Ahead, Strip, multiply_strip, transpose
from tunesmith.cpu_kernels.vectors import (
    TILE_COLUMNS,
    Array,
    Pointer,
    Vector,
    ceil_div,
    compiled,
    inlined,
    power_of_two,
    store,
    words_of,
)

QUERIES, KEYS = 64, 96  # the most in a block
MASKED = -1e30


class Block(NamedTuple):
    kind: int
    dim: int  # of a head
    width: int  # the same, in whole vectors
    queries: int
    keys: int


@compiled
def fill(to: Pointer, words: int, value: float) -> None:
    for n in range(0, words, LANES):
        put(to + n, value)


@compiled
def pair_along_rows(b: Block, rows: Pointer, count: int) -> None:
    """Turn fp32 [count, width] into words, in place, for a sum over the head's dimension."""
    for n in range(0, count * b.width if b.kind == BF16 else 0, LANES):
        store(Array(rows, BF16), n, LANES, get(rows + n))


@compiled
def pair_along_columns(b: Block, rows: Pointer, count: int, to: Pointer) -> None:
    """Turn fp32 [count, width] into words for a sum over tokens. A row of zeros must follow."""
    for n in range(words_of(b.kind, count)):
        for at in range(n * b.width, (n + 1) * b.width, LANES):
            low = rows + (n * b.width + at)
            x = get(rows + at) if b.kind == FP32 else paired(BF16, get(low), get(low + b.width))
            put(to + at, x)


@compiled
def transpose_queries(b: Block, rows: Pointer, to: Pointer) -> None:
    """Turn fp32 [queries, width] into words [dim, queries], with zeros in the unused lanes."""
    padded, words = ceil_div(b.queries, LANES) * LANES, words_of(b.kind, b.width)
    fill(rows + b.queries * b.width, (padded - b.queries) * b.width, 0.0)
    pair_along_rows(b, rows, padded)
    transpose(rows, words, to, QUERIES, b.queries, words)


@compiled
def clear_sums(b: Block, sums: Pointer) -> None:
    """Zero [dim, queries], up to a whole tile of rows."""
    for d in range(b.dim + TILE_ROWS):
        for j in range(0, b.queries, LANES):
            put(sums + (d * QUERIES + j), 0)


@compiled
def _product(kind: int, columns: int, s: Strip) -> None:
    for j in range(0, columns, TILE_COLUMNS):
        left, sizes = s[:3], s[6:]
        strip = Strip(*left, s.right + j, s.right_stride, s.out + j, *sizes)  # type: ignore[arg-type]
        if kind == FP32:
            multiply_strip(FP32, columns - j, strip, Ahead(s.left, 0, 0))
        else:
            multiply_strip(BF16, columns - j, strip, Ahead(s.left, 0, 0))


@inlined
def sum_over_dim(b: Block, keys: Pointer, queries: Pointer, scale: float, to: Pointer) -> None:
    """`to` [keys, queries] = `scale * keys @ queries`, where `queries` is [dim, queries]."""
    stride, words = words_of(b.kind, b.width), words_of(b.kind, b.dim)
    strip = Strip(keys, stride, 1, queries, QUERIES, to, QUERIES, b.keys, words, scale, 0)
    _product(b.kind, b.queries, strip)


@inlined
def sum_over_keys(b: Block, keys: Pointer, weights: Pointer, to: Pointer) -> None:
    """`to` [dim, queries] += `keys.T @ weights`, where `keys` is [keys, dim]."""
    words = words_of(b.kind, b.keys)
    strip = Strip(keys, 1, b.width, weights, QUERIES, to, QUERIES, b.dim, words, 1.0, 1)
    _product(b.kind, b.queries, strip)


@inlined
def sum_over_queries(b: Block, weights: Pointer, queries: Pointer, to: Pointer) -> None:
    """`to` [keys, dim] += `weights @ queries`, where `queries` is [queries, dim]."""
    words = words_of(b.kind, b.queries)
    strip = Strip(weights, QUERIES, 1, queries, b.width, to, b.width, b.keys, words, 1.0, 1)
    _product(b.kind, b.dim, strip)


@compiled
def mask(b: Block, scores: Pointer, positions: Pointer, first_key: int, window: int) -> None:
    """Hide the keys that are ahead of a query or past its window, and one more row."""
    fill(scores + b.keys * QUERIES, QUERIES, MASKED)
    nearest, farthest = int(positions[0]), int(positions[b.queries - 1])
    for key in range(first_key, first_key + b.keys):
        if key > nearest or farthest - key >= window:
            for j in range(0, b.queries, LANES):
                at, distance = scores + ((key - first_key) * QUERIES + j), get(positions + j) - key
                put(at, if_less(distance, 0, MASKED, if_less(distance, window, get(at), MASKED)))


@compiled
def softmax(b: Block, scores: Pointer, largest: Pointer, totals: Pointer, sums: Pointer) -> None:
    """Turn scores into weights, paired by keys, and fade what earlier blocks have added up."""
    for j in range(0, b.queries, LANES):
        column, total = scores + j, vector(0)
        top = other = get(largest + j)
        for n in range(0, b.keys, 2):  # two at a time, since each maximum waits for the last
            top = larger(top, get(column + n * QUERIES))
            other = larger(other, get(column + (n + 1) * QUERIES))
        top = larger(top, other)
        for n in range(0, b.keys, 2):
            low = power_of_two(get(column + n * QUERIES) - top)
            high = power_of_two(get(column + (n + 1) * QUERIES) - top)
            total += low + high
            if b.kind == FP32:
                put(column + n * QUERIES, low)
                put(column + (n + 1) * QUERIES, high)
            else:
                put(column + n * (QUERIES // 2), paired(BF16, low, high))
        fading = power_of_two(get(largest + j) - top)
        put(largest + j, top)
        put(totals + j, get(totals + j) * fading + total)
        for at in range(j, b.dim * QUERIES, QUERIES):
            put(sums + at, get(sums + at) * fading)


@inlined
def _weigh(b: Block, score: Pointer, grad: Pointer, j: int, top: Vector, mean: Vector) -> Vector:
    weight = power_of_two(get(score + j) - top)
    grad_score = weight * (get(grad + j) - mean)
    for row, x in ((score, weight), (grad, grad_score)):
        store(Array(row, FP32 if b.kind == FP32 else BF16), j, LANES, x)
    return grad_score


@compiled
def softmax_backward(
    b: Block, scores: Pointer, grads: Pointer, logsumexp: Pointer, means: Pointer, pairs: Pointer
) -> None:
    """Turn scores into weights, and the weights' gradients into the scores', paired by queries.

    In bf16, `pairs` gets the scores' gradients again, paired by keys.
    """
    fill(grads + b.keys * QUERIES, QUERIES, 0.0)
    for at in range(0, b.keys * QUERIES, 2 * QUERIES):
        for j in range(0, b.queries, LANES):
            top, mean = get(logsumexp + j), get(means + j)
            low = _weigh(b, scores + at, grads + at, j, top, mean)
            high = _weigh(b, scores + (at + QUERIES), grads + (at + QUERIES), j, top, mean)
            if b.kind == BF16:
                put(pairs + ((at >> 1) + j), paired(BF16, low, high))
