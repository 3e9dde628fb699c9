"""A decoding step: attention over the paged KV cache, and replaying a step's recorded launches.

With one query for each sequence, attention is bound by memory. So a thread reads a token's keys
for many heads in one stretch, and fetches what it needs next while it computes.
"""

from typing import NamedTuple

from tunesmith.cpu_kernels import BF16, FP32, LINE
from tunesmith.cpu_kernels.attention_blocks import MASKED, fill
from tunesmith.cpu_kernels.intrinsics import (
    LANES,
    call_at,
    get,
    if_less,
    indices,
    lane_numbers,
    larger,
    largest_lane,
    prefetch,
    put,
    sum_of_lanes,
    transpose_square,
    vector,
)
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
    power_of_two,
    sigmoid,
    store,
    words_of,
)

STRETCH = 4 * LANES  # values of a head that stay in registers
KEYS = 32  # in a block, whose keys and values stay in the cache for all heads


class Paged(NamedTuple):
    """The arguments of `ops.attention.attend_paged`."""

    query: Array
    key: Array
    value: Array
    keys: Array
    values: Array
    out: Array
    sinks: Array
    table: Int32s
    lanes: Int64s
    positions: Int64s
    table_width: int
    rows: int
    heads: int
    kv_heads: int
    key_dim: int
    value_dim: int
    window: int
    workers: int
    scale: float
    softcap: float  # 0 for none


class Block(NamedTuple):
    """One head's keys or values for some tokens, and those to fetch meanwhile."""

    stored: Array
    starts: Int64s  # the index of each token's first head
    at: int  # the head's offset from there
    dim: int
    tokens: int
    ahead: Array
    ahead_starts: Int64s


@inlined
def _fetch(b: Block, n: int, d: int) -> None:
    line = b.ahead.data + words_of(b.ahead.dtype, b.ahead_starts[n] + b.at + d)
    for word in range(0, words_of(b.stored.dtype, STRETCH), LINE):
        prefetch(line + word)


@inlined
def _add_products(b: Block, d: int, left: int, query: Pointer, sums: Pointer) -> None:
    """`sums` [keys, LANES] += the lanes of each key's product with a stretch of the query."""
    q0, q1, q2, q3 = get(query), get(query + LANES), get(query + 2 * LANES), get(query + 3 * LANES)
    for n in range(b.tokens):
        _fetch(b, n, d)
        at = b.starts[n] + b.at + d
        x = load(b.stored, at, left) * q0 + load(b.stored, at + LANES, left - LANES) * q1
        x += load(b.stored, at + 2 * LANES, left - 2 * LANES) * q2
        x += load(b.stored, at + 3 * LANES, left - 3 * LANES) * q3
        put(sums + n * LANES, get(sums + n * LANES) + x if d else x)


@inlined
def _add_values(b: Block, d: int, left: int, weights: Pointer, sums: Pointer) -> None:
    """A stretch of `sums` += `weights` @ values."""
    s0, s1, s2, s3 = get(sums), get(sums + LANES), get(sums + 2 * LANES), get(sums + 3 * LANES)
    for n in range(b.tokens):
        _fetch(b, n, d)
        at, weight = b.starts[n] + b.at + d, vector(weights[n])
        s0 += load(b.stored, at, left) * weight
        s1 += load(b.stored, at + LANES, left - LANES) * weight
        s2 += load(b.stored, at + 2 * LANES, left - 2 * LANES) * weight
        s3 += load(b.stored, at + 3 * LANES, left - 3 * LANES) * weight
    for n, x in enumerate((s0, s1, s2, s3)):
        put(sums + n * LANES, x)


@inlined
def _stretch(
    b: Block, dtype: int, d: int, left: int, x: Pointer, y: Pointer, of_keys: bool
) -> None:
    typed = Block(Array(b.stored.data, dtype), *b[1:])
    if of_keys:
        _add_products(typed, d, left, x + d, y)
    else:
        _add_values(typed, d, left, x, y + d)


@compiled
def _through(b: Block, x: Pointer, y: Pointer, of_keys: bool) -> None:
    """The usual cases are named as constants, so that they get loops without branches."""
    for d in range(0, b.dim, STRETCH):
        if b.dim - d >= STRETCH and b.stored.dtype == BF16:
            _stretch(b, BF16, d, STRETCH, x, y, of_keys)
        elif b.dim - d >= STRETCH and b.stored.dtype == FP32:
            _stretch(b, FP32, d, STRETCH, x, y, of_keys)
        else:
            _stretch(b, b.stored.dtype, d, b.dim - d, x, y, of_keys)


@compiled
def _softmax(p: Paged, count: int, lanes: Pointer, weights: Pointer, state: Pointer) -> None:
    """Add up each key's `lanes` into its weight, and fade what earlier blocks have added up.

    A head's `state` is its largest score to base 2, its total weight, and its weighted values.
    """
    top = get(state)
    for n in range(0, count, LANES):
        square, x = lanes + n * LANES, vector(0)
        transpose_square(square, LANES, square, LANES)
        for i in range(LANES):
            x += get(square + i * LANES)
        x *= p.scale
        if p.softcap:
            x = (2 * sigmoid(x * (2 / p.softcap)) - 1) * p.softcap
        x = if_less(lane_numbers(), count - n, x * LOG2_E, MASKED)
        put(weights + n, x)
        top = larger(top, x)
    top = largest_lane(top)
    fading = power_of_two(get(state) - top)
    put(state, top)
    for at in range(LANES, 2 * LANES + p.value_dim, LANES):
        put(state + at, get(state + at) * fading)
    for n in range(0, count, LANES):
        put(weights + n, power_of_two(get(weights + n) - top))
        put(state + LANES, get(state + LANES) + get(weights + n))


@compiled
def _copy(source: Array, at: int, to: Array, to_at: int, count: int) -> None:
    for d in range(0, count, LANES):
        store(to, to_at + d, count - d, load(source, at + d, count - d))


@compiled
def _attend_heads(p: Paged, row: int, first: int, last: int, scratch: Pointer) -> None:
    """One row's KV heads from `first` up to `last`."""
    slots, end = p.table + p.lanes[row] * p.table_width, p.positions[row] + 1
    for new, stored, dim in ((p.key, p.keys, p.key_dim), (p.value, p.values, p.value_dim)):
        at, to = (row * p.kv_heads + first) * dim, (slots[end - 1] * p.kv_heads + first) * dim
        _copy(new, at, stored, to, (last - first) * dim)

    group, depth = p.heads // p.kv_heads, ceil_div(p.key_dim, STRETCH) * STRETCH
    size = depth + KEYS + 2 * LANES + ceil_div(p.value_dim, STRETCH) * STRETCH  # for each head
    key_starts, lanes = indices(scratch), scratch + 6 * KEYS
    value_starts, heads = key_starts + 2 * KEYS, lanes + KEYS * LANES
    for head in range(first * group, last * group):
        query = heads + head * size
        fill(query, size, 0.0)
        _copy(p.query, (row * p.heads + head) * p.key_dim, Array(query, FP32), 0, p.key_dim)
        state = query + (depth + KEYS)
        put(state, MASKED)
        if p.sinks.dtype >= 0:
            put(state, load(p.sinks, head, 1)[0] * LOG2_E)
            state[LANES] = 1

    for start in range(max(0, end - p.window), end, KEYS):
        count = min(KEYS, end - start)
        for n in range(2 * KEYS):
            key_starts[n] = slots[min(start + n, end - 1)] * p.kv_heads * p.key_dim
        for n in range(count):
            value_starts[n] = slots[start + n] * p.kv_heads * p.value_dim
        for head in range(first * group, last * group):
            query, at = heads + head * size, head // group * p.key_dim
            keys = Block(p.keys, key_starts, at, p.key_dim, count, p.values, value_starts)
            _through(keys, query, lanes, True)
            _softmax(p, count, lanes, query + depth, query + (depth + KEYS))
        for head in range(first * group, last * group):
            weights, at = heads + (head * size + depth), head // group * p.value_dim
            values = Block(
                p.values, value_starts, at, p.value_dim, count, p.keys, key_starts + KEYS
            )
            _through(values, weights, weights + (KEYS + 2 * LANES), False)

    for head in range(first * group, last * group):
        totals, at = heads + (head * size + depth + KEYS + LANES), row * p.heads + head
        share = 1 / sum_of_lanes(get(totals))
        for d in range(0, p.value_dim, LANES):
            store(p.out, at * p.value_dim + d, p.value_dim - d, get(totals + (LANES + d)) * share)


def attend(begin: int, end: int, scratch: Pointer, p: Paged) -> None:
    """The items are the workers. Each takes a run of KV heads, with as many keys as the others."""
    total = done = 0
    for row in range(p.rows):
        total += min(p.positions[row] + 1, p.window) * p.kv_heads
    low, high = begin * total // p.workers, end * total // p.workers
    for row in range(p.rows):
        keys = min(p.positions[row] + 1, p.window)
        first, last = (
            max(0, ceil_div(low - done, keys)),
            min(p.kv_heads, ceil_div(high - done, keys)),
        )
        if first < last:
            _attend_heads(p, row, first, last, scratch)
        done += keys * p.kv_heads


def add(begin: int, end: int, _: Pointer, x: Array, y: Array, out: Array) -> None:
    """The items are values. In a replay it stands for torch's addition or, with no `y`, a cast."""
    for at in range(begin, end, LANES):
        value = load(x, at, end - at)
        store(out, at, end - at, value + load(y, at, end - at) if y.dtype >= 0 else value)


def replay(begin: int, end: int, _: Pointer, launches: Int64s) -> None:
    """The items are launches, each of which is a function's address and its five arguments."""
    for n in range(6 * begin, 6 * end, 6):
        call_at(launches + n)


KERNELS = (attend, add, replay)
