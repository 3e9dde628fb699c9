"""Causal attention over a pack, forwards and backwards, as in FlashAttention-2 (Dao, 2023).

A tile is 64 queries of one sequence that share a KV head: consecutive tokens, each with all the
heads of its group. The queries lie across the lanes of the vectors, so the softmax over keys never
has to reduce a vector. Keys are gathered a block at a time through `key_rows`, once for a band of
several tiles, so a shared prefix is read where it is. Products are in fp32 or bf16, with fp32 sums.
"""

import math
from typing import NamedTuple

from numba import int64

from tunesmith.cpu_kernels import BF16, FP32, TILE_ROWS
from tunesmith.cpu_kernels.intrinsics import (
    LANES,
    get,
    if_less,
    indices,
    larger,
    paired,
    prefetch,
    put,
    sum_of_lanes,
    vector,
)
from tunesmith.cpu_kernels.tiles import Ahead, Strip, multiply_strip, transpose
from tunesmith.cpu_kernels.vectors import (
    LINE,
    LOG2_E,
    TILE_COLUMNS,
    Array,
    Int32s,
    Int64s,
    Pointer,
    ceil_div,
    compiled,
    inlined,
    load,
    power_of_two,
    store,
    words_of,
)

QUERIES, KEYS = 64, 96
BAND = 6 * QUERIES
MASKED = -1e30


class Attention(NamedTuple):
    query: Array  # [tokens, heads, dim], as `out` is
    key: Array  # [keys, kv_heads, dim], as `value` is
    value: Array
    out: Array
    logsumexp: Array  # [tokens, heads] in fp32, to base 2
    query_starts: Int32s  # these three are as in `Spans`
    key_starts: Int32s
    key_rows: Int64s
    sequences: int
    heads: int
    kv_heads: int
    dim: int
    window: int
    slices: int
    both_ways: bool  # for a vision tower
    kind: int
    scale: float
    grad_out: Array  # the rest is for the backward pass
    grad_query: Array
    grad_key: Array  # [slices, keys, kv_heads, dim] in fp32, to be added to, as `grad_value` is
    grad_value: Array
    keys: int


class Band(NamedTuple):
    """`count` queries of one KV head and one sequence."""

    kv_head: int
    count: int
    queries: Int64s  # the index of each into [tokens * heads]
    positions: Pointer  # of each among the sequence's keys
    key_rows: Int64s  # the sequence's
    width: int  # the head's dimension, in whole vectors
    room: Pointer  # scratch


@inlined
def _key_at(a: Attention, band: Band, n: int) -> int:
    return band.key_rows[n] * a.kv_heads + band.kv_head


@compiled
def _fill(to: Pointer, words: int, value: float) -> None:
    for n in range(0, words, LANES):
        put(to + n, value)


@compiled
def _gather(
    a: Attention, band: Band, source: Array, are_keys: bool, first: int, count: int, to: Pointer
) -> None:
    """Copy heads to `to` [count, width], in fp32. An odd count is followed by a row of zeros."""
    for n in range(count):
        ahead = first + min(n + 8, count - 1)
        head = _key_at(a, band, first + n) if are_keys else band.queries[first + n]
        later = _key_at(a, band, ahead) if are_keys else band.queries[ahead]
        for d in range(0, words_of(source.dtype, a.dim), LINE):
            prefetch(source.data + (words_of(source.dtype, later * a.dim) + d))
        for d in range(0, a.dim, LANES):
            put(to + (n * band.width + d), load(source, head * a.dim + d, a.dim - d))
    _fill(to + count * band.width, band.width, 0.0)


@compiled
def _by_rows(kind: int, rows: Pointer, count: int, width: int, to: Pointer) -> None:
    """Words [count, width] that pair the values of a row: for a sum over the head's dimension."""
    for n in range(0, count * width, LANES):
        store(Array(to, kind), n, LANES, get(rows + n))


@compiled
def _by_columns(kind: int, rows: Pointer, count: int, width: int, to: Pointer) -> None:
    """Words [count, width] that pair the values of a column: for a sum over tokens."""
    for n in range(words_of(kind, count)):
        for d in range(0, width, LANES):
            at = n * width + d
            low = rows + (n * width + at)
            put(
                to + at,
                get(rows + at) if kind == FP32 else paired(BF16, get(low), get(low + width)),
            )


@compiled
def _product(kind: int, columns: int, s: Strip) -> None:
    """As many strips as `columns` needs."""
    for j in range(0, columns, TILE_COLUMNS):
        strip = Strip(*s[:3], s.right + j, s.right_stride, s.out + j, *s[6:])
        if kind == FP32:
            multiply_strip(FP32, columns - j, strip, Ahead(s.left, 0, 0))
        else:
            multiply_strip(BF16, columns - j, strip, Ahead(s.left, 0, 0))


@compiled
def _across_dim(
    a: Attention,
    width: int,
    keys: Pointer,
    tile: Pointer,
    seen: int,
    own: int,
    scale: float,
    to: Pointer,
) -> None:
    """`to` [keys, queries] = `scale * keys @ tile`, where `tile` is [dim, queries]."""
    stride, words = words_of(a.kind, width), words_of(a.kind, a.dim)
    _product(a.kind, own, Strip(keys, stride, 1, tile, QUERIES, to, QUERIES, seen, words, scale, 0))


@compiled
def _across_keys(
    a: Attention, width: int, keys: Pointer, weights: Pointer, seen: int, own: int, to: Pointer
) -> None:
    """`to` [dim, queries] += `keys.T @ weights`, where `weights` is [keys, queries]."""
    words = words_of(a.kind, seen)
    _product(
        a.kind, own, Strip(keys, 1, width, weights, QUERIES, to, QUERIES, a.dim, words, 1.0, 1)
    )


@compiled
def _across_queries(
    a: Attention, width: int, weights: Pointer, tile: Pointer, seen: int, own: int, to: Pointer
) -> None:
    """`to` [keys, dim] += `weights @ tile`, where `tile` is [queries, dim]."""
    words = words_of(a.kind, own)
    _product(a.kind, a.dim, Strip(weights, QUERIES, 1, tile, width, to, width, seen, words, 1.0, 1))


@compiled
def _transposed(kind: int, rows: Pointer, count: int, width: int, to: Pointer) -> None:
    """A tile's rows as words [dim, queries], with zeros in the unused lanes. `rows` is spoiled."""
    _fill(rows + count * width, (QUERIES - count) * width, 0.0)
    _by_rows(kind, rows, QUERIES, width, rows)
    transpose(rows, words_of(kind, width), to, QUERIES, count, words_of(kind, width))


@compiled
def _write_tile(
    a: Attention, band: Band, start: int, sums: Pointer, factors: Pointer, to: Array
) -> None:
    """Write `sums` [dim, queries], each query times its factor."""
    own = min(QUERIES, band.count - start)
    transpose(sums, QUERIES, band.room, band.width, a.dim, own)
    for n in range(own):
        at = band.queries[start + n] * a.dim
        for d in range(0, a.dim, LANES):
            store(to, at + d, a.dim - d, get(band.room + (n * band.width + d)) * factors[n])


@inlined
def _keys_seen(a: Attention, band: Band, start: int, first: int, count: int) -> int:
    """How many keys of a block the tile at `start` must look at, in whole tiles of rows."""
    last = band.positions[min(start + QUERIES, band.count) - 1]
    if first > last or first + count + a.window <= band.positions[start] + 1:
        return 0
    return min(count, ceil_div(int(last) + 1 - first, TILE_ROWS) * TILE_ROWS)


@compiled
def _mask(
    a: Attention, positions: Pointer, own: int, first: int, seen: int, scores: Pointer
) -> None:
    """Hide the keys that are ahead of a query or past its window, and one more row."""
    _fill(scores + seen * QUERIES, QUERIES, MASKED)
    nearest, farthest, window = int(positions[0]), int(positions[own - 1]), a.window
    for key in range(first, first + seen):
        if key > nearest or farthest - key >= window:
            for j in range(0, own, LANES):
                at, distance = scores + ((key - first) * QUERIES + j), get(positions + j) - key
                put(at, if_less(distance, 0, MASKED, if_less(distance, window, get(at), MASKED)))


@inlined
def _parts(start: Pointer, size: int) -> tuple[Pointer, Pointer, Pointer, Pointer, Pointer]:
    """Four stretches of scratch, and where the rest begins."""
    return start, start + size, start + 2 * size, start + 3 * size, start + 4 * size


@compiled
def _softmax(
    a: Attention,
    scores: Pointer,
    seen: int,
    own: int,
    largest: Pointer,
    sums: Pointer,
    out: Pointer,
) -> None:
    """Turn scores into weights, paired by keys, and fade what earlier blocks have added up."""
    for j in range(0, own, LANES):
        column, total = scores + j, vector(0)
        top = other = get(largest + j)
        for n in range(0, seen, 2):  # two at a time, since each maximum waits for the last
            top = larger(top, get(column + n * QUERIES))
            other = larger(other, get(column + (n + 1) * QUERIES))
        top = larger(top, other)
        for n in range(0, seen, 2):
            low = power_of_two(get(column + n * QUERIES) - top)
            high = power_of_two(get(column + (n + 1) * QUERIES) - top)
            total += low + high
            if a.kind == FP32:
                put(column + n * QUERIES, low)
                put(column + (n + 1) * QUERIES, high)
            else:
                put(column + n * (QUERIES // 2), paired(BF16, low, high))
        fading = power_of_two(get(largest + j) - top)
        put(largest + j, top)
        put(sums + j, get(sums + j) * fading + total)
        for d in range(a.dim):
            put(out + (d * QUERIES + j), get(out + (d * QUERIES + j)) * fading)


@compiled
def _forward(a: Attention, band: Band) -> None:
    kind, width, depth = a.kind, band.width, band.width + LANES
    rows, keys, values, scores, rest = _parts(band.room, (KEYS + LANES) * max(width, QUERIES))
    largest, sums, _, _, rest = _parts(rest, BAND)
    queries, results = rest, rest + BAND * depth
    _fill(largest, BAND, MASKED)
    _fill(sums, BAND, 0.0)
    for start in range(0, band.count, QUERIES):
        own = min(QUERIES, band.count - start)
        _gather(a, band, a.query, False, start, own, rows)
        _transposed(kind, rows, own, width, queries + start * depth)
        _fill(results + start * depth, QUERIES * depth, 0.0)

    end = int(band.positions[band.count - 1]) + 1
    for first in range(max(0, int(band.positions[0]) + 1 - a.window), end, KEYS):
        count = min(KEYS, end - first)
        _gather(a, band, a.key, True, first, count, keys)
        _gather(a, band, a.value, True, first, count, values)
        if kind != FP32:
            _by_rows(kind, keys, count, width, keys)
            _by_columns(kind, values, count, width, values)
        for start in range(0, band.count, QUERIES):
            own, seen = min(QUERIES, band.count - start), _keys_seen(a, band, start, first, count)
            if seen:
                tile, result = queries + start * depth, results + start * depth
                _across_dim(a, width, keys, tile, seen, own, a.scale * LOG2_E, scores)
                _mask(a, band.positions + start, own, first, seen, scores)
                _softmax(a, scores, seen, own, largest + start, sums + start, result)
                _across_keys(a, width, values, scores, seen, own, result)

    for n in range(band.count):
        a.logsumexp.data[band.queries[n]] = largest[n] + math.log(sums[n]) * LOG2_E
        sums[n] = 1 / sums[n]
    for start in range(0, band.count, QUERIES):
        _write_tile(a, band, start, results + start * depth, sums + start, a.out)


@compiled
def _softmax_backward(
    kind: int,
    scores: Pointer,
    grads: Pointer,
    seen: int,
    own: int,
    logsumexp: Pointer,
    means: Pointer,
    pairs: Pointer,
) -> None:
    """Turn scores into weights, and the weights' gradients into the scores', both by rows.

    In bf16, `pairs` gets the scores' gradients again, paired by keys.
    """
    _fill(grads + seen * QUERIES, QUERIES, 0.0)
    for n in range(0, seen, 2):
        row, grad_row = scores + n * QUERIES, grads + n * QUERIES
        for j in range(0, own, LANES):
            top, mean = get(logsumexp + j), get(means + j)
            low, high = (
                power_of_two(get(row + j) - top),
                power_of_two(get(row + (QUERIES + j)) - top),
            )
            grad_low = low * (get(grad_row + j) - mean)
            grad_high = high * (get(grad_row + (QUERIES + j)) - mean)
            for to, x in (
                (row, low),
                (row + QUERIES, high),
                (grad_row, grad_low),
                (grad_row + QUERIES, grad_high),
            ):
                if kind == FP32:
                    put(to + j, x)
                else:
                    store(Array(to, BF16), j, LANES, x)
            if kind != FP32:
                put(pairs + (n * (QUERIES // 2) + j), paired(BF16, grad_low, grad_high))


@compiled
def _add_to_keys(
    a: Attention, band: Band, first: int, count: int, sums: Pointer, scale: float, to: Pointer
) -> None:
    for n in range(count):
        head = Array(to + _key_at(a, band, first + n) * a.dim, FP32)
        for d in range(0, a.dim, LANES):
            added = get(sums + (n * band.width + d)) * scale
            store(head, d, a.dim - d, load(head, d, a.dim - d) + added)


@compiled
def _backward(a: Attention, band: Band, part: int) -> None:
    kind, width, depth = a.kind, band.width, band.width + LANES
    size = (KEYS + LANES) * max(width, QUERIES)
    rows, keys, key_columns, values, rest = _parts(band.room, size)
    scores, grad_scores, grad_keys, grad_values, rest = _parts(rest, size)
    logsumexp, means, scales, _, rest = _parts(rest, BAND)
    queries, query_columns, grads, grad_columns, results = _parts(rest, BAND * depth)
    _fill(logsumexp, 2 * BAND, 0.0)
    _fill(scales, BAND, a.scale)
    for start in range(0, band.count, QUERIES):
        own, at = min(QUERIES, band.count - start), start * depth
        _gather(a, band, a.query, False, start, own, rows)
        _by_columns(kind, rows, own, width, query_columns + at)
        _transposed(kind, rows, own, width, queries + at)
        _gather(a, band, a.grad_out, False, start, own, rows)
        _gather(a, band, a.out, False, start, own, keys)
        for n in range(own):
            mean = vector(0)  # of the weights' gradients
            for d in range(n * width, (n + 1) * width, LANES):
                mean += get(rows + d) * get(keys + d)
            means[start + n] = sum_of_lanes(mean)[0]
            logsumexp[start + n] = a.logsumexp.data[band.queries[start + n]]
        _by_columns(kind, rows, own, width, grad_columns + at)
        _transposed(kind, rows, own, width, grads + at)
        _fill(results + at, QUERIES * depth, 0.0)

    end, offset = int(band.positions[band.count - 1]) + 1, part * a.keys * a.kv_heads * a.dim
    pairs = grad_scores if kind == FP32 else rows
    for first in range(max(0, int(band.positions[0]) + 1 - a.window), end, KEYS):
        count = min(KEYS, end - first)
        _gather(a, band, a.key, True, first, count, keys)
        _gather(a, band, a.value, True, first, count, values)
        _by_columns(kind, keys, count, width, key_columns)
        if kind != FP32:
            _by_rows(kind, keys, count, width, keys)
            _by_rows(kind, values, count, width, values)
        _fill(grad_keys, count * width, 0.0)
        _fill(grad_values, count * width, 0.0)
        for start in range(0, band.count, QUERIES):
            own, seen = min(QUERIES, band.count - start), _keys_seen(a, band, start, first, count)
            if seen:
                at = start * depth
                _across_dim(a, width, keys, queries + at, seen, own, a.scale * LOG2_E, scores)
                _mask(a, band.positions + start, own, first, seen, scores)
                _across_dim(a, width, values, grads + at, seen, own, 1.0, grad_scores)
                _softmax_backward(
                    kind, scores, grad_scores, seen, own, logsumexp + start, means + start, pairs
                )
                _across_keys(a, width, key_columns, pairs, seen, own, results + at)
                _across_queries(a, width, scores, grad_columns + at, seen, own, grad_values)
                _across_queries(a, width, grad_scores, query_columns + at, seen, own, grad_keys)
        _add_to_keys(a, band, first, count, grad_values, 1.0, a.grad_value.data + offset)
        _add_to_keys(a, band, first, count, grad_keys, a.scale, a.grad_key.data + offset)
    for start in range(0, band.count, QUERIES):
        _write_tile(a, band, start, results + start * depth, scales, a.grad_query)


def attend(begin: int, end: int, scratch: Pointer, a: Attention) -> None:
    """An item is one KV head and one slice of its bands, which are dealt to the slices in turn.

    So no two threads add to the same gradient, and the result does not depend on which is faster.
    """
    group, width = a.heads // a.kv_heads, ceil_div(a.dim, LANES) * LANES
    queries = indices(scratch + BAND)
    for item in range(begin, end):
        kv_head, part = item // a.slices, item % a.slices
        turn = kv_head
        for s in range(a.sequences):
            first_token = int64(a.query_starts[s])
            own = a.query_starts[s + 1] - first_token
            inherited = a.key_starts[s + 1] - a.key_starts[s] - own
            key_rows = a.key_rows + a.key_starts[s]
            for first in range(0, own * group, BAND):
                turn += 1
                if turn % a.slices != part:
                    continue
                count = min(BAND, own * group - first)
                token, member = first // group, first % group
                for n in range(count):
                    queries[n] = (first_token + token) * a.heads + kv_head * group + member
                    scratch[n] = inherited + (own - 1 if a.both_ways else token)
                    token, member = (token, member + 1) if member + 1 < group else (token + 1, 0)
                band = Band(kv_head, count, queries, scratch, key_rows, width, scratch + 3 * BAND)
                if a.grad_out.dtype < 0:
                    _forward(a, band)
                else:
                    _backward(a, band, part)


KERNELS = (attend,)
