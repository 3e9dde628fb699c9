"""Causal attention over a Pack, in which each sequence sees its own tokens and no others."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from tunesmith.ops.device import traits_of
from tunesmith.ops.pack import Pack, Segment

LONGEST_TILED = 1024  # tokens; past this, the scores of a tile outgrow a CPU's cache
_TILE_QUERIES = 64


@dataclass(frozen=True, slots=True)
class AttentionSpec:
    """One layer's attention settings: scale, sliding window, soft-capping and sinks."""

    scale: float
    window: int | None = None  # a query sees this many keys, its own included
    softcap: float | None = None
    sinks: Tensor | None = None  # [heads] one more logit in each softmax, with no value

    @property
    def is_plain(self) -> bool:
        """Whether it has neither soft-capping nor sinks, which the fused kernels lack."""
        return self.softcap is None and self.sinks is None


AttentionKernel = Callable[[Tensor, Tensor, Tensor, Pack, AttentionSpec], Tensor]
"""An implementation of `attend`."""


class Places(NamedTuple):
    """Where the rows of a decoding step have their keys in a paged KV cache."""

    table: Tensor  # [lanes, longest] int32: the slot of each token of the sequence in each lane
    lanes: Tensor  # [rows] int64
    positions: Tensor  # [rows] int64: of each row's new token, whose slot is in the table already
    width: int  # more than any position. A kernel gets the table's whole width.


PagedKernel = Callable[[Tensor, Tensor, Tensor, Tensor, Tensor, Places, AttentionSpec], Tensor]
"""An implementation of `attend_paged`. It must take every `AttentionSpec`."""


def attend_paged(
    query: Tensor,  # [rows, heads, key_dim]
    key: Tensor,  # [rows, kv_heads, key_dim]
    value: Tensor,  # [rows, kv_heads, value_dim]
    keys: Tensor,  # [slots, kv_heads, key_dim], in the dtype of `value`
    values: Tensor,  # [slots, kv_heads, value_dim]
    places: Places,
    spec: AttentionSpec,
) -> Tensor:
    """One decoding step: store each row's key and value, and attend to all of the row's slots.

    Rows may share any slot, even the new one, for which they then have the same key and value.
    Shapes depend on `places.width` alone, and the host reads nothing, so the step can be captured.
    """
    slots = places.table[places.lanes, : places.width].long()
    own = slots.gather(1, places.positions[:, None])
    keys.index_copy_(0, own[:, 0], key.to(keys.dtype))
    values.index_copy_(0, own[:, 0], value)
    distance = places.positions[:, None] - torch.arange(slots.shape[1], device=slots.device)
    is_hidden = (distance < 0) | (distance >= (spec.window or places.width))
    slots = torch.where(is_hidden, own, slots)  # a slot that was never written may hold NaN
    mask = torch.where(is_hidden, -torch.inf, 0.0)[:, None, None]
    grouped = torch.unflatten(query.to(keys.dtype), 1, (keys.shape[1], -1))
    at_once = max(1, traits_of(keys.device).upcast_values // (slots.shape[1] * keys[0].numel()))
    outputs = []
    for q, seen, hidden in zip(*(x.split(at_once) for x in (grouped, slots, mask)), strict=True):
        k, v = keys[seen].transpose(1, 2), values[seen].transpose(1, 2)
        with torch.autocast(q.device.type, enabled=False):
            products = (q.float() @ k.float().mT).flatten(1, 2)[:, :, None]
        weights = attention_weights(products, hidden, spec).to(v.dtype)
        outputs.append((weights.reshape(*q.shape[:3], -1) @ v).flatten(1, 2))
    return outputs[0] if len(outputs) == 1 else torch.cat(outputs)


def attend(query: Tensor, key: Tensor, value: Tensor, pack: Pack, spec: AttentionSpec) -> Tensor:
    """Causal attention over a pack on any device: in tiles on a CPU, or a sequence at a time.

    `query` and the result are [tokens, heads, head_dim]. `key` and `value` are [tokens, kv_heads,
    head_dim].
    """
    query, key = query.to(value.dtype), key.to(value.dtype)  # autocast leaves RoPE's output in fp32
    if len(pack.lineage) > len(pack.ids):
        key, value = key.index_select(0, pack.lineage), value.index_select(0, pack.lineage)
    may_tile = traits_of(query.device).is_host and query.dtype == torch.float32 and spec.is_plain
    if may_tile and max(pack.lengths) <= min(LONGEST_TILED, spec.window or LONGEST_TILED):
        tiles = list(_tiles(pack.segments, query.shape[1] // key.shape[1]))
        tiled: Tensor = _TiledAttention.apply(query, key, value, tiles, spec.scale)
        return tiled

    queries = query.split([segment.own for segment in pack.segments])
    segments = zip(queries, key.split(pack.lengths), value.split(pack.lengths), strict=True)
    return torch.cat([_attend_segment(q, k, v, pack, spec) for q, k, v in segments if len(q)])


def attend_both_ways(
    causal: AttentionKernel,
    blocks: Sequence[tuple[Tensor, int]],
    query: Tensor,
    key: Tensor,
    value: Tensor,
    pack: Pack,
    spec: AttentionSpec,
) -> Tensor:
    """Causal attention, except in blocks whose tokens all see each other, as Gemma's images do.

    A block is given as the rows of its sequence up to its own end, and its number of tokens.
    """
    outputs = []
    for rows, own in blocks:
        q, k, v = (
            x.to(value.dtype).transpose(0, 1)[None]
            for x in (query[rows[-own:]], key[rows], value[rows])
        )
        places = torch.arange(len(rows), device=q.device)
        is_too_old = places[-own:, None] - places >= (spec.window or len(rows))
        mask = q.new_zeros(own, len(rows)).masked_fill_(is_too_old, -torch.inf)
        outputs.append(_attend_masked(q, k, v, mask, spec)[0].transpose(0, 1))
    whole = causal(query, key, value, pack, spec)
    replaced = torch.cat([rows[-own:] for rows, own in blocks])
    return whole.index_copy(0, replaced, torch.cat(outputs).to(whole.dtype))


def _attend_segment(
    query: Tensor, key: Tensor, value: Tensor, pack: Pack, spec: AttentionSpec
) -> Tensor:
    own, length = len(query), len(key)
    inherited = length - own
    window = spec.window if spec.window is not None and spec.window < length else None
    q, k, v = (x.transpose(0, 1)[None] for x in (query, key, value))  # [1, heads, tokens, dim]

    if spec.is_plain and window is None and inherited < own:
        # `is_causal` skips half the work and needs no mask, but it wants a query for each key.
        q = F.pad(q, (0, 0, inherited, 0)) if inherited else q
        output = _sdpa(q, k, v, None, spec.scale)[:, :, inherited:]
    else:
        output = _attend_masked(q, k, v, _mask(pack, own, length, window, q), spec)
    return output[0].transpose(0, 1)


def _attend_masked(q: Tensor, k: Tensor, v: Tensor, mask: Tensor, spec: AttentionSpec) -> Tensor:
    if spec.is_plain:
        return _sdpa(q, k, v, mask, spec.scale)
    return eager_attention(q, k, v, mask, spec)


def _sdpa(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, scale: float) -> Tensor:
    """torch's SDPA with grouped-query attention, on [1, heads, tokens, head_dim].

    `enable_gqa` is avoided. On a GPU it can fall back to the quadratic kernel, and on a CPU its
    backward pass has work for only as many threads as there are KV heads.
    """
    if traits_of(q.device).is_host:
        q = q[0].unflatten(0, (k.shape[1], -1))  # [kv_heads, group, tokens, head_dim]
        k, v = (x[0, :, None].expand(-1, q.shape[1], -1, -1) for x in (k, v))
    else:
        k, v = _repeat_kv(k, q), _repeat_kv(v, q)
    output = F.scaled_dot_product_attention(q, k, v, mask, is_causal=mask is None, scale=scale)
    return output.flatten(0, 1)[None]


def eager_attention(q: Tensor, k: Tensor, v: Tensor, mask: Tensor, spec: AttentionSpec) -> Tensor:
    """Eager attention on [batch, heads, tokens, head_dim], with an additive `mask`.

    No fused kernel in torch has both a backward pass and soft-capping or sinks.
    """
    with torch.autocast(q.device.type, enabled=False):
        weights = attention_weights(q.float() @ _repeat_kv(k.float(), q).mT, mask, spec)
    return weights.to(v.dtype) @ _repeat_kv(v, q)


def attention_weights(products: Tensor, mask: Tensor, spec: AttentionSpec) -> Tensor:
    """Attention probabilities from `q @ k.T`. Both are [batch, heads, queries, keys] in fp32.

    Qwen2's products overflow fp16, and bf16 rounds them by more than they differ.
    """
    scores = products * spec.scale
    if spec.softcap is not None:
        scores = torch.tanh(scores / spec.softcap) * spec.softcap
    scores = scores + mask
    if spec.sinks is not None:
        sinks = spec.sinks.float().view(1, -1, 1, 1).expand(*scores.shape[:-1], 1)
        scores = torch.cat([scores, sinks], dim=-1)
    return scores.softmax(-1)[..., : products.shape[-1]]


def _repeat_kv(grouped: Tensor, q: Tensor) -> Tensor:
    repeats = q.shape[1] // grouped.shape[1]
    return grouped if repeats == 1 else grouped.repeat_interleave(repeats, dim=1)


def _mask(pack: Pack, own: int, length: int, window: int | None, like: Tensor) -> Tensor:
    """The additive causal mask, [own, length], for the last `own` tokens of a sequence."""
    if (own, length, window) not in pack.masks:
        keys = torch.arange(length, device=like.device)
        distance = keys[length - own :, None] - keys
        masked = (distance < 0) | (distance >= (window or length))
        zeros = like.new_zeros(own, length)
        pack.masks[own, length, window] = zeros.masked_fill_(masked, -torch.inf)
    return pack.masks[own, length, window]


class _Tile(NamedTuple):
    """A run of up to 64 queries of one segment, and the keys that they attend to."""

    rows: slice  # one for each of its queries and each head in a group
    keys: slice  # its queries are the last of them
    mask: Tensor  # [rows, queries] for those last keys


def _tiles(segments: Sequence[Segment], group: int) -> Iterator[_Tile]:
    future = torch.full((_TILE_QUERIES, _TILE_QUERIES), -torch.inf).triu_(1)
    future = future.repeat_interleave(group, 0)
    row = first = 0
    for segment in segments:
        count, end = math.ceil(segment.own / _TILE_QUERIES), first + segment.inherited
        for index in range(count):
            size = (segment.own + index) // count  # as equal as they can be
            end, rows = end + size, size * group
            yield _Tile(slice(row, row + rows), slice(first, end), future[:rows, :size])
            row += rows
        first = end


class _TiledAttention(torch.autograd.Function):
    """Attention over a whole pack, a tile of queries at a time. It recomputes the scores.

    On short sequences torch's fused CPU kernel multiplies very small blocks, one head at a time.
    Here all heads that share their keys are rows of one matmul, which takes a quarter less time.
    """

    @staticmethod
    def forward(
        ctx: Any, query: Tensor, key: Tensor, value: Tensor, tiles: list[_Tile], scale: float
    ) -> Tensor:
        q, k, v = _grouped(query * scale, key.shape[1]), key.transpose(0, 1), value.transpose(0, 1)
        ctx.save_for_backward(q, k, v)
        ctx.tiles, ctx.scale = tiles, scale
        return _ungrouped([_probabilities(q, k, tile) @ v[:, tile.keys] for tile in tiles], query)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v = ctx.saved_tensors
        g = _grouped(grad, len(k))
        grad_q, grad_k, grad_v = [], k.new_zeros(k.shape), v.new_zeros(v.shape)
        for tile in ctx.tiles:
            rows, keys, weights = tile.rows, tile.keys, _probabilities(q, k, tile)
            grad_v[:, keys].add_(weights.mT @ g[:, rows])
            grad_weights = g[:, rows] @ v[:, keys].mT
            grad_scores = torch._softmax_backward_data(grad_weights, weights, -1, weights.dtype)
            grad_q.append(grad_scores @ k[:, keys])
            grad_k[:, keys].add_(grad_scores.mT @ q[:, rows])
        grad_query = _ungrouped(grad_q, grad).mul_(ctx.scale)
        return grad_query, grad_k.transpose(0, 1), grad_v.transpose(0, 1), None, None


def _probabilities(q: Tensor, k: Tensor, tile: _Tile) -> Tensor:
    scores = q[:, tile.rows] @ k[:, tile.keys].mT
    scores[..., -tile.mask.shape[1] :].add_(tile.mask)
    return scores.softmax(-1)


def _grouped(x: Tensor, kv_heads: int) -> Tensor:
    """Reshape [tokens, heads, head_dim] to [kv_heads, tokens * group, head_dim]."""
    return torch.unflatten(x, 1, (kv_heads, -1)).transpose(0, 1).flatten(1, 2)


def _ungrouped(parts: list[Tensor], like: Tensor) -> Tensor:
    """Join the tiles' results, and undo `_grouped`."""
    kv_heads, _, head_dim = parts[0].shape
    group = like.shape[1] // kv_heads
    by_token = [part.unflatten(1, (-1, group)).transpose(0, 1) for part in parts]
    return torch.cat(by_token).view(*like.shape[:2], head_dim)
