"""The gated delta rule, a token at a time. For one head, with a state S of [key_dim, value_dim]:

    error = v - decay * k.S      S = decay * S + beta * outer(k, error)      output = q.S

S's columns are independent, so a few at a time stay in the L1 cache for a whole sequence. The
backward pass keeps no state for each token: it runs the recurrence again from the saved errors.

An item is one head of one row. `t` counts its tokens among those of all heads.
"""

from typing import NamedTuple

from tunesmith.cpu_kernels.intrinsics import load_wide, store_wide, wide
from tunesmith.cpu_kernels.vectors import TILE_COLUMNS, Array, Pointer, Wide, inlined


class Rule(NamedTuple):
    """Arrays of fp32 [rows, tokens, heads, ...]. States are [rows, heads, ...]."""

    query: Pointer
    key: Pointer
    value: Pointer
    decay: Pointer
    beta: Pointer
    error: Pointer
    tokens: int
    heads: int
    key_dim: int
    value_dim: int


class Columns(NamedTuple):
    """The columns in hand, of arrays that are `width` wide, and the state [rows, those columns]."""

    first: int
    width: int
    state: Pointer
    rows: int


@inlined
def _row(c: Columns, array: Pointer, row: int) -> Wide:
    return load_wide(array, row * c.width + c.first, c.width - c.first)


@inlined
def _set_row(c: Columns, array: Pointer, row: int, x: Wide) -> None:
    store_wide(array, row * c.width + c.first, c.width - c.first, x)


@inlined
def _state(c: Columns, i: int) -> Wide:
    return load_wide(c.state, i * TILE_COLUMNS, TILE_COLUMNS)


@inlined
def _start(c: Columns, source: Array, item: int, reader: Pointer) -> Wide:
    """Take up a head's state, which is zeros if there is none, and return `reader`.S."""
    read = wide(0)
    for i in range(c.rows):
        s = _row(c, source.data, item * c.rows + i) if source.dtype >= 0 else wide(0)
        store_wide(c.state, i * TILE_COLUMNS, TILE_COLUMNS, s)
        read += reader[i] * s
    return read


@inlined
def _add_and_read_twice(
    c: Columns, decay: float, x: tuple[Pointer, Wide], first: Pointer, second: Pointer
) -> tuple[Wide, Wide]:
    """S = decay * S + outer(*x). Returns first.S and second.S."""
    by_first = by_second = wide(0)
    for i in range(c.rows):
        s = decay * _state(c, i) + x[0][i] * x[1]
        store_wide(c.state, i * TILE_COLUMNS, TILE_COLUMNS, s)
        by_first, by_second = by_first + first[i] * s, by_second + second[i] * s
    return by_first, by_second


@inlined
def _add_twice_and_read(
    c: Columns, decay: float, x: tuple[Pointer, Wide], y: tuple[Pointer, Wide], reader: Pointer
) -> Wide:
    """S = decay * S + outer(*x) + outer(*y). Returns reader.S."""
    read = wide(0)
    for i in range(c.rows):
        s = decay * _state(c, i) + x[0][i] * x[1] + y[0][i] * y[1]
        store_wide(c.state, i * TILE_COLUMNS, TILE_COLUMNS, s)
        read += reader[i] * s
    return read


@inlined
def _first_and_last(r: Rule, item: int) -> tuple[int, int]:
    first = item // r.heads * r.tokens * r.heads + item % r.heads
    return first, first + (r.tokens - 1) * r.heads


def forward(
    begin: int, end: int, state: Pointer, r: Rule, out: Pointer, before: Array, after: Pointer
) -> None:
    """`before` and `after` are the states."""
    dim = r.key_dim
    for item in range(begin, end):
        first, last = _first_and_last(r, item)
        for column in range(0, r.value_dim, TILE_COLUMNS):
            c = Columns(column, r.value_dim, state, dim)
            recalled = _start(c, before, item, r.key + first * dim)
            for n in range(r.tokens):
                t = first + n * r.heads
                error = _row(c, r.value, t) - r.decay[t] * recalled
                update = (r.key + t * dim, r.beta[t] * error)
                query, next_key = r.query + t * dim, r.key + min(t + r.heads, last) * dim
                read, recalled = _add_and_read_twice(c, r.decay[t], update, query, next_key)
                _set_row(c, r.error, t, error)
                _set_row(c, out, t, read)
            for i in range(dim):
                _set_row(c, after, item * dim + i, _state(c, i))


def backward_values(
    begin: int,
    end: int,
    state: Pointer,
    r: Rule,
    grad_out: Pointer,
    grad_update: Pointer,  # of beta * error. Those of v, beta and the decay follow from it.
    grad_after: Array,
    grad_before: Array,
) -> None:
    """The state's gradient, from the last token to the first."""
    dim = r.key_dim
    for item in range(begin, end):
        _, last = _first_and_last(r, item)
        for column in range(0, r.value_dim, TILE_COLUMNS):
            c = Columns(column, r.value_dim, state, dim)
            _start(c, grad_after, item, r.key)
            recall, kept = (r.key, wide(0)), 1.0
            for n in range(r.tokens):
                t = last - n * r.heads
                key, read = r.key + t * dim, (r.query + t * dim, _row(c, grad_out, t))
                grad = _add_twice_and_read(c, kept, recall, read, key)
                _set_row(c, grad_update, t, grad)
                recall, kept = (key, -r.decay[t] * r.beta[t] * grad), r.decay[t]
            for i in range(dim if grad_before.dtype >= 0 else 0):
                grad = kept * _state(c, i) + recall[0][i] * recall[1]
                _set_row(c, grad_before.data, item * dim + i, grad)


def backward_keys(
    begin: int,
    end: int,
    state: Pointer,
    r: Rule,
    grad_out: Pointer,
    grad_update: Pointer,
    before: Array,  # transposed, as `grad_after` is
    grad_after: Array,
    grad_query: Pointer,
    grad_key: Pointer,
) -> None:
    """Sums over the value's dimension: on the state's gradient, and then on the state."""
    dim = r.value_dim
    for item in range(begin, end):
        first, last = _first_and_last(r, item)
        for column in range(0, r.key_dim, TILE_COLUMNS):
            c = Columns(column, r.key_dim, state, dim)
            _start(c, grad_after, item, r.error)
            recall, kept = (r.error, wide(0)), 1.0
            for n in range(r.tokens):
                t = last - n * r.heads
                read = (grad_out + t * dim, _row(c, r.query, t))
                grad = _add_twice_and_read(c, kept, recall, read, r.error + t * dim)
                _set_row(c, grad_key, t, r.beta[t] * grad)
                kept = r.decay[t]
                recall = (grad_update + t * dim, -r.decay[t] * r.beta[t] * _row(c, r.key, t))

            recalled = _start(c, before, item, grad_update + first * dim)
            for n in range(r.tokens):
                t = first + n * r.heads
                _set_row(c, grad_key, t, _row(c, grad_key, t) - r.decay[t] * r.beta[t] * recalled)
                update = (r.error + t * dim, r.beta[t] * _row(c, r.key, t))
                given, following = grad_out + t * dim, grad_update + min(t + r.heads, last) * dim
                grad, recalled = _add_and_read_twice(c, r.decay[t], update, given, following)
                _set_row(c, grad_query, t, grad)


KERNELS = (forward, backward_values, backward_keys)
