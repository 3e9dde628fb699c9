"""Causal attention over a whole Pack as one autograd node, a tile of queries at a time.

On sequences of a few hundred tokens, torch's fused CPU kernel multiplies very small blocks, one
query head at a time, and needs padding for an inherited prefix. Here all heads that share their
keys are rows of one matmul, which takes about a quarter less time. Like that kernel, it keeps no
scores and recomputes them in the backward pass.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tunesmith.ops.pack import Segment

LONGEST_TILED = 1024  # past this, the scores of a tile outgrow the cache
_TILE_QUERIES = 64


class _Tile(NamedTuple):
    """A run of up to 64 queries of one segment, and the keys that they attend to."""

    rows: slice  # one for each of its queries and each head in a group
    keys: slice  # its queries are the last of them
    mask: Tensor  # [rows, queries] for those last keys


def attend_in_tiles(
    query: Tensor, key: Tensor, value: Tensor, segments: Sequence[Segment], scale: float
) -> Tensor:
    """Causal attention over packed segments on a CPU, as [tokens, heads, head_dim].

    `query` has that shape too. `key` and `value` are [sum of lengths, kv_heads, head_dim]: each
    segment has its own copy of the prefix that it inherits.
    """
    tiles = list(_tiles(segments, query.shape[1] // key.shape[1]))
    output: Tensor = _TiledAttention.apply(query, key, value, tiles, scale)
    return output


def _tiles(segments: Sequence[Segment], group: int) -> Iterator[_Tile]:
    future = (
        torch.full((_TILE_QUERIES, _TILE_QUERIES), -torch.inf).triu_(1).repeat_interleave(group, 0)
    )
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
    """Tiled attention that saves only q, k and v, and recomputes scores as flash attention does."""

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
