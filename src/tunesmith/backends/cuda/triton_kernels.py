"""The Triton kernels. Each reads and writes its tensors once, and computes in fp32.

Only `triton_ops` launches them. Sizes that change with the pack are not specialised on, so that no
new pack compiles a kernel again.
"""

import triton
import triton.language as tl


@triton.jit
def _tile(
    tile: tl.tensor,
    rows: tl.tensor,
    width: tl.constexpr,
    tile_rows: tl.constexpr,
    tile_columns: tl.constexpr,
) -> tl.tensor:
    """The rows, columns, offsets and mask of one tile of whole rows."""
    row = tile.to(tl.int64) * tile_rows + tl.arange(0, tile_rows)[:, None]
    column = tl.arange(0, tile_columns)[None, :]
    return row, column, row * width + column, (row < rows) & (column < width)


@triton.jit
def _load(pointers: tl.tensor, mask: tl.tensor) -> tl.tensor:
    return tl.load(pointers, mask, other=0.0).to(tl.float32)


@triton.jit
def _store(pointers: tl.tensor, values: tl.tensor, mask: tl.tensor) -> None:
    tl.store(pointers, values.to(pointers.dtype.element_ty), mask)


@triton.jit(do_not_specialize=["rows"])
def rms_norm_forward(
    x: tl.tensor,
    residual: tl.tensor,
    weight: tl.tensor,
    normed: tl.tensor,
    total: tl.tensor,
    scale: tl.tensor,
    rows: tl.tensor,
    epsilon: tl.constexpr,
    offset: tl.constexpr,
    width: tl.constexpr,
    tile_rows: tl.constexpr,
    tile_columns: tl.constexpr,
) -> None:
    row, column, at, mask = _tile(tl.program_id(0), rows, width, tile_rows, tile_columns)
    values = _load(x + at, mask)
    if residual is not None:
        rounded = (values + _load(residual + at, mask)).to(total.dtype.element_ty)
        tl.store(total + at, rounded, mask)
        values = rounded.to(tl.float32)  # what the backward pass will read
    inverse = tl.rsqrt(tl.sum(values * values, 1)[:, None] / width + epsilon)
    tl.store(scale + row, inverse, row < rows)
    _store(normed + at, values * inverse * (_load(weight + column, column < width) + offset), mask)


@triton.jit(do_not_specialize=["rows"])
def rms_norm_backward(
    grad: tl.tensor,
    grad_total: tl.tensor,
    total: tl.tensor,
    scale: tl.tensor,
    weight: tl.tensor,
    grad_x: tl.tensor,
    weight_sums: tl.tensor,  # [programs, width] each program's share of the weight's gradient
    rows: tl.tensor,
    offset: tl.constexpr,
    tiles: tl.constexpr,
    width: tl.constexpr,
    tile_rows: tl.constexpr,
    tile_columns: tl.constexpr,
) -> None:
    columns = tl.arange(0, tile_columns)
    gain = _load(weight + columns, columns < width)[None, :] + offset
    weight_sum = tl.zeros([tile_columns], tl.float32)
    for step in range(tiles):
        tile = tl.program_id(0) * tiles + step
        row, _, at, mask = _tile(tile, rows, width, tile_rows, tile_columns)
        inverse = _load(scale + row, row < rows)
        unit, incoming = _load(total + at, mask) * inverse, _load(grad + at, mask)
        if weight_sums is not None:
            weight_sum += tl.sum(incoming * unit, 0)
        incoming *= gain
        result = (incoming - unit * tl.sum(incoming * unit, 1)[:, None] / width) * inverse
        if grad_total is not None:
            result += _load(grad_total + at, mask)
        _store(grad_x + at, result, mask)
    if weight_sums is not None:
        start = tl.program_id(0).to(tl.int64) * width
        tl.store(weight_sums + start + columns, weight_sum, columns < width)


@triton.jit
def _rotate_heads(
    source: tl.tensor,
    result: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    token: tl.tensor,
    pair: tl.tensor,
    is_inside: tl.tensor,
    half: tl.constexpr,
    heads: tl.constexpr,
    tile_heads: tl.constexpr,
) -> None:
    head = tl.arange(0, tile_heads)[None, :, None]
    at, mask = (token * heads + head) * (2 * half) + pair, is_inside & (head < heads)
    first, second = _load(source + at, mask), _load(source + at + half, mask)
    _store(result + at, first * cos - second * sin, mask)
    _store(result + at + half, second * cos + first * sin, mask)


@triton.jit(do_not_specialize=["tokens"])
def rope(
    query: tl.tensor,
    key: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    turned_query: tl.tensor,
    turned_key: tl.tensor,
    tokens: tl.tensor,
    direction: tl.tensor,
    half: tl.constexpr,
    query_heads: tl.constexpr,
    key_heads: tl.constexpr,
    tile_tokens: tl.constexpr,
    tile_query_heads: tl.constexpr,
    tile_key_heads: tl.constexpr,
    tile_pairs: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64) * tile_tokens + tl.arange(0, tile_tokens)[:, None, None]
    pair = tl.arange(0, tile_pairs)[None, None, :]
    at, mask = token * (2 * half) + pair, (token < tokens) & (pair < half)
    c, s = _load(cos + at, mask), _load(sin + at, mask) * direction
    _rotate_heads(query, turned_query, c, s, token, pair, mask, half, query_heads, tile_query_heads)
    _rotate_heads(key, turned_key, c, s, token, pair, mask, half, key_heads, tile_key_heads)


@triton.jit
def _activate(x: tl.tensor, is_gelu: tl.constexpr) -> tl.tensor:
    """The activation and its derivative. Both SiLU and tanh-GELU are `x * sigmoid(inner(x))`."""
    if is_gelu:
        factor = 1.5957691216057308  # 2 * sqrt(2 / pi)
        sigmoid = tl.sigmoid(factor * x * (1 + 0.044715 * x * x))
        inner_slope = factor * (1 + 3 * 0.044715 * x * x)
    else:
        sigmoid, inner_slope = tl.sigmoid(x), 1.0
    return x * sigmoid, sigmoid * (1 + x * (1 - sigmoid) * inner_slope)


@triton.jit
def gate_forward(
    gate: tl.tensor,
    up: tl.tensor,
    product: tl.tensor,
    size: tl.tensor,  # a multiple of 16 in every real model, which lets loads be vectorised
    is_gelu: tl.constexpr,
    block: tl.constexpr,
) -> None:
    at = tl.program_id(0).to(tl.int64) * block + tl.arange(0, block)
    activated, _ = _activate(_load(gate + at, at < size), is_gelu)
    _store(product + at, activated * _load(up + at, at < size), at < size)


@triton.jit
def gate_backward(
    grad: tl.tensor,  # it becomes the gradient of `up`
    gate: tl.tensor,
    up: tl.tensor,
    product: tl.tensor,
    grad_gate: tl.tensor,
    size: tl.tensor,
    is_gelu: tl.constexpr,
    block: tl.constexpr,
) -> None:
    at = tl.program_id(0).to(tl.int64) * block + tl.arange(0, block)
    mask = at < size
    incoming, ups = _load(grad + at, mask), _load(up + at, mask)
    activated, slope = _activate(_load(gate + at, mask), is_gelu)
    _store(product + at, activated * ups, mask)
    _store(grad_gate + at, incoming * ups * slope, mask)
    _store(grad + at, incoming * activated, mask)


@triton.jit
def _shaped(products: tl.tensor, scale: tl.constexpr, softcap: tl.constexpr) -> tl.tensor:
    logits = products * scale
    if softcap is not None:
        logits = softcap * (2 * tl.sigmoid(2 * logits / softcap) - 1)  # that is tanh
    return logits


@triton.jit(do_not_specialize=["first"])
def cross_entropy(
    products: tl.tensor,  # they become their own gradient
    starts: tl.tensor,
    labels: tl.tensor,
    weights: tl.tensor,
    losses: tl.tensor,
    first: tl.tensor,
    scale: tl.constexpr,
    softcap: tl.constexpr,
    wants_grad: tl.constexpr,
    vocabulary: tl.constexpr,
    block: tl.constexpr,
) -> None:
    """One row's losses, by an online softmax (Milakov and Gimelshein, 2018), and its gradient."""
    row = tl.program_id(0).to(tl.int64)
    products += row * vocabulary
    begin, end = tl.load(starts + first + row), tl.load(starts + first + row + 1)

    largest, total = float("-inf"), 0.0
    for start in range(0, vocabulary, block):
        column = start + tl.arange(0, block)
        logits = _shaped(_load(products + column, column < vocabulary), scale, softcap)
        logits = tl.where(column < vocabulary, logits, float("-inf"))
        larger = tl.maximum(largest, tl.max(logits, 0))
        total = total * tl.exp(largest - larger) + tl.sum(tl.exp(logits - larger), 0)
        largest = larger
    log_total = largest + tl.log(total)
    row_weight, target = 0.0, begin
    while target < end:
        product = tl.load(products + tl.load(labels + target)).to(tl.float32)
        tl.store(losses + target, log_total - _shaped(product, scale, softcap))
        row_weight += tl.load(weights + target)
        target += 1

    if wants_grad:
        tl.debug_barrier()  # every thread has read the labels' products before any is overwritten
        for start in range(0, vocabulary, block):
            column = start + tl.arange(0, block)
            logits = _shaped(_load(products + column, column < vocabulary), scale, softcap)
            grad, target = row_weight * tl.exp(logits - log_total), begin
            while target < end:  # before rounding: near certainty, the two terms nearly cancel
                grad -= tl.where(column == tl.load(labels + target), tl.load(weights + target), 0.0)
                target += 1
            if softcap is not None:
                grad *= 1 - (logits / softcap) * (logits / softcap)
            _store(products + column, grad, column < vocabulary)


@triton.jit
def _mix(x: tl.tensor, multiplier: tl.constexpr) -> tl.tensor:
    x = (x ^ ((x >> 16) & 0xFFFF)) * multiplier
    return (x ^ ((x >> 16) & 0xFFFF)) * multiplier


@triton.jit(do_not_specialize=["rows", "row_key", "column_key", "threshold"])
def keep_mask(
    positions: tl.tensor,
    mask: tl.tensor,
    rows: tl.tensor,
    row_key: tl.tensor,
    column_key: tl.tensor,
    threshold: tl.tensor,
    multiplier: tl.constexpr,
    width: tl.constexpr,
    tile_rows: tl.constexpr,
    tile_columns: tl.constexpr,
) -> None:
    row, column, at, is_inside = _tile(tl.program_id(0), rows, width, tile_rows, tile_columns)
    position = tl.load(positions + row, row < rows, other=0).to(tl.int32)
    both = _mix(position ^ row_key, multiplier) ^ _mix(column ^ column_key, multiplier)
    tl.store(mask + at, (_mix(both, multiplier) ^ -(2**31)) >= threshold, is_inside)


@triton.jit
def _heads(index: tl.tensor, is_wanted: tl.tensor, dim: tl.constexpr) -> tl.tensor:
    """The offsets and mask of some heads in a tensor [heads, dim], padded as `tl.dot` needs."""
    column = tl.arange(0, triton.next_power_of_2(dim) if dim > 16 else 16)[None, :]
    return index.to(tl.int64)[:, None] * dim + column, is_wanted[:, None] & (column < dim)


@triton.jit
def _copy_head(
    source: tl.tensor, index: tl.tensor, cache: tl.tensor, to: tl.tensor, dim: tl.constexpr
) -> None:
    column = tl.arange(0, triton.next_power_of_2(dim))
    head = _load(source + index * dim + column, column < dim)
    _store(cache + to * dim + column, head, column < dim)


@triton.jit(
    do_not_specialize=["table_width", "window"],
    do_not_specialize_on_alignment=["lanes", "positions"],
)
def attend_split(
    query: tl.tensor,
    key: tl.tensor,
    value: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    table: tl.tensor,
    lanes: tl.tensor,
    positions: tl.tensor,
    parts: tl.tensor,  # [rows, heads, splits, value_dim] the attention to each split's keys alone
    log_totals: tl.tensor,  # [rows, heads, splits] the logsumexp of each split's scores
    table_width: tl.tensor,
    window: tl.tensor,
    scale: tl.constexpr,
    softcap: tl.constexpr,
    kv_heads: tl.constexpr,
    group: tl.constexpr,
    key_dim: tl.constexpr,
    value_dim: tl.constexpr,
    tile_heads: tl.constexpr,
    block: tl.constexpr,
) -> None:
    """Flash-decoding (Dao et al., 2023), for one row, one KV head and one split of the keys."""
    row, split, splits = tl.program_id(0).to(tl.int64), tl.program_id(2), tl.num_programs(2)
    kv_head = tl.program_id(1) % kv_heads
    member = tl.program_id(1) // kv_heads * tile_heads + tl.arange(0, tile_heads)
    head, is_head = (row * kv_heads + kv_head) * group + member, member < group
    table += tl.load(lanes + row) * table_width
    end = tl.load(positions + row).to(tl.int32) + 1
    share = tl.cdiv(tl.minimum(end, window), splits)
    stop = end - split * share  # so split 0 has the new key, and the last ones may have none
    first = tl.maximum(stop - share, tl.maximum(end - window, 0))
    if split == 0:
        new = tl.load(table + end - 1).to(tl.int64) * kv_heads + kv_head
        _copy_head(key, row * kv_heads + kv_head, keys, new, key_dim)
        _copy_head(value, row * kv_heads + kv_head, values, new, value_dim)
    tl.debug_barrier()  # they are stored before any of this program's threads reads them

    query_at, query_mask = _heads(head, is_head, key_dim)
    q = tl.load(query + query_at, query_mask, other=0.0).to(keys.dtype.element_ty)
    part_at, part_mask = _heads(head * splits + split, is_head, value_dim)
    largest = tl.full([tile_heads], float("-inf"), tl.float32)
    total, weighted = tl.zeros([tile_heads], tl.float32), tl.zeros(part_at.shape, tl.float32)
    for start in range(first, stop, block):
        token = start + tl.arange(0, block)
        stored = tl.load(table + token, token < stop, other=0).to(tl.int64) * kv_heads + kv_head
        key_at, key_mask = _heads(stored, token < stop, key_dim)
        k = tl.load(keys + key_at, key_mask, other=0.0)
        scores = _shaped(tl.dot(q, tl.trans(k), input_precision="ieee"), scale, softcap)
        scores = tl.where((token < stop)[None, :], scores, float("-inf"))
        larger = tl.maximum(largest, tl.max(scores, 1))
        weights, fading = tl.exp(scores - larger[:, None]), tl.exp(largest - larger)
        value_at, value_mask = _heads(stored, token < stop, value_dim)
        v = tl.load(values + value_at, value_mask, other=0.0)
        weighted = weighted * fading[:, None]
        weighted += tl.dot(weights.to(v.dtype), v, input_precision="ieee")
        total, largest = total * fading + tl.sum(weights, 1), larger
    total = tl.maximum(total, 1.0)  # which it is already, unless the split has no keys
    tl.store(parts + part_at, weighted / total[:, None], part_mask)
    tl.store(log_totals + head * splits + split, largest + tl.log(total), is_head)


@triton.jit(do_not_specialize=["splits"])
def join_splits(
    parts: tl.tensor,
    log_totals: tl.tensor,
    sinks: tl.tensor,
    output: tl.tensor,
    splits: tl.tensor,
    heads: tl.constexpr,
    value_dim: tl.constexpr,
    tile_splits: tl.constexpr,
) -> None:
    """One head of one row: the mean of its parts, each weighted by its share of the softmax."""
    head, split = tl.program_id(0).to(tl.int64), tl.arange(0, tile_splits)
    logs = tl.load(log_totals + head * splits + split, split < splits, other=float("-inf"))
    largest = tl.max(logs, 0)
    weights = tl.exp(logs - largest)
    total = tl.sum(weights, 0)
    if sinks is not None:
        total += tl.exp(tl.load(sinks + head % heads).to(tl.float32) - largest)
    at, mask = _heads(head * splits + split, split < splits, value_dim)
    mean = tl.sum(_load(parts + at, mask) * weights[:, None], 0) / total
    column = tl.arange(0, mean.shape[0])
    _store(output + head * value_dim + column, mean, column < value_dim)
