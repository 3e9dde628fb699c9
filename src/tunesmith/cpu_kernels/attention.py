"""Causal attention over a pack, forwards and backwards, as in FlashAttention-2 (Dao, 2023).

A tile is 64 queries of one sequence that share a KV head: consecutive tokens, each with all the
heads of its group. Keys are gathered a block at a time through `key_rows`, once for a band of
several tiles, so a shared prefix is read where it is. Scores are to base 2.
"""

import math
from typing import NamedTuple

from numba import int64

from tunesmith.cpu_kernels import FP32, LINE, TILE_ROWS
from tunesmith.cpu_kernels import attention_blocks as blocks
from tunesmith.cpu_kernels.attention_blocks import KEYS, MASKED, QUERIES, Block, fill
from tunesmith.cpu_kernels.intrinsics import (
    LANES,
    get,
    indices,
    prefetch,
    put,
    sum_of_lanes,
    vector,
)
from tunesmith.cpu_kernels.tiles import transpose
from tunesmith.cpu_kernels.vectors import (
    LOG2_E,
    Array,
    Int32s,
    Int64s,
    Pointer,
    ceil_div,
    compiled,
    inlined,
    load,
    store,
    words_of,
)

BAND = 6 * QUERIES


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
    workers: int
    both_ways: bool  # for a vision tower
    kind: int
    scale: float
    grad_out: Array  # the rest is for the backward pass
    grad_query: Array
    key_sums: Array  # [slots, keys, 2, dim] in fp32: the gradients of keys and of values
    keys: int


class Band(NamedTuple):
    """Consecutive queries of one KV head and one sequence."""

    kv_head: int
    size: int
    queries: Int64s  # the index of each into [tokens * heads]
    positions: Pointer  # of each among the sequence's keys
    key_rows: Int64s  # the sequence's
    width: int  # the head's dimension, in whole vectors
    room: Pointer  # scratch


@inlined
def _key_at(a: Attention, band: Band, n: int) -> int:
    return band.key_rows[n] * a.kv_heads + band.kv_head


@compiled
def _gather(
    a: Attention, band: Band, source: Array, are_keys: bool, first: int, count: int, to: Pointer
) -> None:
    """Copy heads to `to` [count, width] in fp32, and follow them by a row of zeros."""
    for n in range(count):
        ahead = first + min(n + 8, count - 1)
        head = _key_at(a, band, first + n) if are_keys else band.queries[first + n]
        later = _key_at(a, band, ahead) if are_keys else band.queries[ahead]
        for d in range(0, words_of(source.dtype, a.dim), LINE):
            prefetch(source.data + (words_of(source.dtype, later * a.dim) + d))
        for d in range(0, a.dim, LANES):
            put(to + (n * band.width + d), load(source, head * a.dim + d, a.dim - d))
    fill(to + count * band.width, band.width, 0.0)


@compiled
def _write_tile(
    a: Attention, band: Band, start: int, sums: Pointer, factors: Pointer, to: Array
) -> None:
    """Write `sums` [dim, queries], each query times its factor."""
    count = min(QUERIES, band.size - start)
    transpose(sums, QUERIES, band.room, band.width, a.dim, count)
    for n in range(count):
        at = band.queries[start + n] * a.dim
        for d in range(0, a.dim, LANES):
            store(to, at + d, a.dim - d, get(band.room + (n * band.width + d)) * factors[n])


@inlined
def _key_range(a: Attention, band: Band) -> tuple[int, int]:
    return max(0, int(band.positions[0]) + 1 - a.window), int(band.positions[band.size - 1]) + 1


@inlined
def _block(a: Attention, band: Band, start: int, first_key: int, keys: int) -> Block:
    """The tile at `start`, with as many of these keys as it must see, in whole tiles of rows."""
    queries = min(QUERIES, band.size - start)
    nearest, farthest = int(band.positions[start]), int(band.positions[start + queries - 1])
    seen = min(keys, ceil_div(farthest + 1 - first_key, TILE_ROWS) * TILE_ROWS)
    is_past = first_key + keys + a.window <= nearest + 1
    return Block(a.kind, a.dim, band.width, queries, 0 if is_past else seen)


@inlined
def _parts(start: Pointer, size: int) -> tuple[Pointer, Pointer, Pointer, Pointer, Pointer]:
    """Four stretches of scratch, and where the rest begins."""
    return start, start + size, start + 2 * size, start + 3 * size, start + 4 * size


@compiled
def _forward(a: Attention, band: Band) -> None:
    depth = band.width + LINE  # of scratch, for each query
    rows, keys, values, scores, rest = _parts(band.room, (KEYS + LINE) * max(band.width, QUERIES))
    largest, totals, _, _, queries = _parts(rest, BAND)
    sums = queries + BAND * depth
    fill(largest, BAND, MASKED)
    fill(totals, BAND, 0.0)
    for start in range(0, band.size, QUERIES):
        b = _block(a, band, start, 0, 0)
        _gather(a, band, a.query, False, start, b.queries, rows)
        blocks.transpose_queries(b, rows, queries + start * depth)
        blocks.clear_sums(b, sums + start * depth)

    first_key, end_key = _key_range(a, band)
    for first in range(first_key, end_key, KEYS):
        count = min(KEYS, end_key - first)
        _gather(a, band, a.key, True, first, count, keys)
        _gather(a, band, a.value, True, first, count, values)
        if a.kind != FP32:
            blocks.pair_along_rows(b, keys, count)
            blocks.pair_along_columns(b, values, count, values)
        for start in range(0, band.size, QUERIES):
            b, at = _block(a, band, start, first, count), start * depth
            if b.keys > 0:
                blocks.sum_over_dim(b, keys, queries + at, a.scale * LOG2_E, scores)
                blocks.mask(b, scores, band.positions + start, first, a.window)
                blocks.softmax(b, scores, largest + start, totals + start, sums + at)
                blocks.sum_over_keys(b, values, scores, sums + at)

    for n in range(band.size):
        a.logsumexp.data[band.queries[n]] = largest[n] + math.log(totals[n]) * LOG2_E
        totals[n] = 1 / totals[n]
    for start in range(0, band.size, QUERIES):
        _write_tile(a, band, start, sums + start * depth, totals + start, a.out)


@compiled
def _add_to_keys(
    a: Attention, band: Band, first: int, count: int, sums: Pointer, scale: float, slot: Pointer
) -> None:
    for n in range(count):
        head = Array(slot + band.key_rows[first + n] * 2 * a.dim, FP32)
        for d in range(0, a.dim, LANES):
            added = get(sums + (n * band.width + d)) * scale
            store(head, d, a.dim - d, load(head, d, a.dim - d) + added)


@compiled
def _backward(a: Attention, band: Band, slot: Pointer) -> None:
    width, depth = band.width, band.width + LINE
    size = (KEYS + LINE) * max(width, QUERIES)
    rows, keys, key_columns, values, rest = _parts(band.room, size)
    scores, grad_scores, grad_keys, grad_values, rest = _parts(rest, size)
    logsumexp, means, scales, _, rest = _parts(rest, BAND)
    queries, query_columns, grads, grad_columns, sums = _parts(rest, BAND * depth)
    fill(logsumexp, BAND, 0.0)
    fill(means, BAND, 0.0)
    fill(scales, BAND, a.scale)
    for start in range(0, band.size, QUERIES):
        b, at = _block(a, band, start, 0, 0), start * depth
        _gather(a, band, a.query, False, start, b.queries, rows)
        blocks.pair_along_columns(b, rows, b.queries, query_columns + at)
        blocks.transpose_queries(b, rows, queries + at)
        _gather(a, band, a.grad_out, False, start, b.queries, rows)
        _gather(a, band, a.out, False, start, b.queries, values)
        for n in range(b.queries):
            mean = vector(0)  # of the weights' gradients
            for d in range(n * width, (n + 1) * width, LANES):
                mean += get(rows + d) * get(values + d)
            means[start + n] = sum_of_lanes(mean)[0]
            logsumexp[start + n] = a.logsumexp.data[band.queries[start + n]]
        blocks.pair_along_columns(b, rows, b.queries, grad_columns + at)
        blocks.transpose_queries(b, rows, grads + at)
        blocks.clear_sums(b, sums + at)

    first_key, end_key = _key_range(a, band)
    pairs = grad_scores if a.kind == FP32 else rows
    for first in range(first_key, end_key, KEYS):
        count = min(KEYS, end_key - first)
        _gather(a, band, a.key, True, first, count, keys)
        _gather(a, band, a.value, True, first, count, values)
        blocks.pair_along_columns(b, keys, count, key_columns)
        blocks.pair_along_rows(b, keys, count)
        blocks.pair_along_rows(b, values, count)
        fill(grad_keys, count * width, 0.0)
        fill(grad_values, count * width, 0.0)
        for start in range(0, band.size, QUERIES):
            b, at = _block(a, band, start, first, count), start * depth
            if b.keys > 0:
                blocks.sum_over_dim(b, keys, queries + at, a.scale * LOG2_E, scores)
                blocks.mask(b, scores, band.positions + start, first, a.window)
                blocks.sum_over_dim(b, values, grads + at, 1.0, grad_scores)
                blocks.softmax_backward(
                    b, scores, grad_scores, logsumexp + start, means + start, pairs
                )
                blocks.sum_over_keys(b, key_columns, pairs, sums + at)
                blocks.sum_over_queries(b, scores, grad_columns + at, grad_values)
                blocks.sum_over_queries(b, grad_scores, query_columns + at, grad_keys)
        _add_to_keys(a, band, first, count, grad_values, 1.0, slot + a.dim)
        _add_to_keys(a, band, first, count, grad_keys, a.scale, slot)
    for start in range(0, band.size, QUERIES):
        _write_tile(a, band, start, sums + start * depth, scales, a.grad_query)


@inlined
def _slot(a: Attention, worker: int, kv_head: int) -> Pointer:
    """A worker's own sums for a KV head. Workers take heads in order, so no two pairs share one."""
    return a.key_sums.data + (worker + kv_head) * ceil_div(a.keys * 2 * a.dim, LINE) * LINE


@inlined
def _attend_share(a: Attention, kv_head: int, share: int, slot: Pointer, scratch: Pointer) -> None:
    """One of a KV head's shares, to which its bands are dealt in turn."""
    group, width = a.heads // a.kv_heads, ceil_div(a.dim, LANES) * LANES
    positions, queries, room, turn = scratch, indices(scratch + BAND), scratch + 3 * BAND, kv_head
    for s in range(a.sequences):
        first_token, key_rows = int64(a.query_starts[s]), a.key_rows + a.key_starts[s]
        own = a.query_starts[s + 1] - first_token
        inherited = a.key_starts[s + 1] - a.key_starts[s] - own
        for first in range(0, own * group, BAND):
            turn += 1
            if turn % a.workers != share:
                continue
            count, token, member = min(BAND, own * group - first), first // group, first % group
            for n in range(count):
                queries[n] = (first_token + token) * a.heads + kv_head * group + member
                positions[n] = inherited + (own - 1 if a.both_ways else token)
                token, member = (token, member + 1) if member + 1 < group else (token + 1, 0)
            band = Band(kv_head, count, queries, positions, key_rows, width, room)
            if a.grad_out.dtype < 0:
                _forward(a, band)
            else:
                _backward(a, band, slot)


def attend(begin: int, end: int, scratch: Pointer, a: Attention) -> None:
    """The items are the workers. Each KV head has as many shares, and a worker takes a run of them.

    So no two threads add to the same gradient, and the result does not depend on which is faster.
    """
    for n in range(begin * a.kv_heads, end * a.kv_heads):
        kv_head, share = n // a.workers, n % a.workers
        slot = _slot(a, n // a.kv_heads, kv_head)
        if a.grad_out.dtype >= 0 and (share == 0 or n % a.kv_heads == 0):
            fill(slot, a.keys * 2 * a.dim, 0.0)
        _attend_share(a, kv_head, share, slot, scratch)


def sum_slots(begin: int, end: int, _: Pointer, a: Attention, grads: tuple[Array, Array]) -> None:
    """Add up the workers' gradients of the keys and of the values. The items are keys."""
    for kv_head in range(a.kv_heads):
        first = kv_head * a.workers // a.kv_heads
        last = ((kv_head + 1) * a.workers - 1) // a.kv_heads
        for row in range(2 * begin, 2 * end):
            at = ((row >> 1) * a.kv_heads + kv_head) * a.dim
            for d in range(0, a.dim, LANES):
                total = vector(0)
                for worker in range(first, last + 1):
                    total += load(
                        Array(_slot(a, worker, kv_head), FP32), row * a.dim + d, a.dim - d
                    )
                store(grads[row & 1], at + d, a.dim - d, total)


KERNELS = (attend, sum_slots)
