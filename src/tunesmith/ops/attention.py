"""Causal attention over a Pack, in which each sequence sees its own tokens and no others."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F

from tunesmith.ops.pack import Pack
from tunesmith.ops.tiles import LONGEST_TILED, attend_in_tiles


@dataclass(frozen=True, slots=True)
class AttentionSpec:
    """One layer's attention settings: scale, sliding window, soft-capping and sinks."""

    scale: float
    window: int | None = None  # a query sees this many keys, its own included
    softcap: float | None = None
    sinks: Tensor | None = None  # [heads] one more logit in each softmax, with no value


AttentionKernel = Callable[[Tensor, Tensor, Tensor, Pack, AttentionSpec], Tensor]
"""An implementation of `attend`."""


def attend(query: Tensor, key: Tensor, value: Tensor, pack: Pack, spec: AttentionSpec) -> Tensor:
    """Causal attention over a pack on any device: in tiles on a CPU, or a sequence at a time.

    `query` and the result are [tokens, heads, head_dim]. `key` and `value` are [tokens, kv_heads,
    head_dim].
    """
    query, key = query.to(value.dtype), key.to(value.dtype)  # autocast leaves RoPE's output in fp32
    if len(pack.lineage) > len(pack.ids):
        key, value = key.index_select(0, pack.lineage), value.index_select(0, pack.lineage)
    if _suits_tiles(query, pack, spec):
        return attend_in_tiles(query, key, value, pack.segments, spec.scale)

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
    """Causal attention, but for blocks whose tokens also see those after them, as Gemma's images.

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
        is_plain = spec.softcap is None and spec.sinks is None
        output = (
            _sdpa(q, k, v, mask, spec.scale) if is_plain else attend_by_hand(q, k, v, mask, spec)
        )
        outputs.append(output[0].transpose(0, 1))
    whole = causal(query, key, value, pack, spec)
    replaced = torch.cat([rows[-own:] for rows, own in blocks])
    return whole.index_copy(0, replaced, torch.cat(outputs).to(whole.dtype))


def _suits_tiles(query: Tensor, pack: Pack, spec: AttentionSpec) -> bool:
    return (
        query.is_cpu
        and query.dtype == torch.float32
        and spec.softcap is None
        and spec.sinks is None
        and max(pack.lengths) <= min(LONGEST_TILED, spec.window or LONGEST_TILED)
    )


def _attend_segment(
    query: Tensor, key: Tensor, value: Tensor, pack: Pack, spec: AttentionSpec
) -> Tensor:
    own, length = len(query), len(key)
    inherited = length - own
    window = spec.window if spec.window is not None and spec.window < length else None
    q, k, v = (x.transpose(0, 1)[None] for x in (query, key, value))  # [1, heads, tokens, dim]

    if spec.softcap is not None or spec.sinks is not None:
        output = attend_by_hand(q, k, v, _mask(pack, own, length, window, q), spec)
    elif window is None and inherited < own:
        # `is_causal` skips half the work and needs no mask, but it wants a query for each key.
        q = F.pad(q, (0, 0, inherited, 0)) if inherited else q
        output = _sdpa(q, k, v, None, spec.scale)[:, :, inherited:]
    else:
        output = _sdpa(q, k, v, _mask(pack, own, length, window, q), spec.scale)
    return output[0].transpose(0, 1)


def _sdpa(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, scale: float) -> Tensor:
    """torch's SDPA with grouped-query attention, on [1, heads, tokens, head_dim].

    `enable_gqa` is avoided. On a GPU it can fall back to the quadratic kernel, and on a CPU its
    backward pass has work for only as many threads as there are KV heads.
    """
    if q.is_cpu:
        q = q[0].unflatten(0, (k.shape[1], -1))  # [kv_heads, group, tokens, head_dim]
        k, v = (x[0, :, None].expand(-1, q.shape[1], -1, -1) for x in (k, v))
    else:
        k, v = _repeat_kv(k, q), _repeat_kv(v, q)
    output = F.scaled_dot_product_attention(q, k, v, mask, is_causal=mask is None, scale=scale)
    return output.flatten(0, 1)[None]


def attend_by_hand(q: Tensor, k: Tensor, v: Tensor, mask: Tensor, spec: AttentionSpec) -> Tensor:
    """Eager attention on [batch, heads, tokens, head_dim], with an additive `mask`.

    No fused kernel in torch has both a backward pass and soft-capping or sinks.
    """
    with torch.autocast(q.device.type, enabled=False):
        weights = weights_of(q.float() @ _repeat_kv(k.float(), q).mT, mask, spec)
    return weights.to(v.dtype) @ _repeat_kv(v, q)


def weights_of(products: Tensor, mask: Tensor, spec: AttentionSpec) -> Tensor:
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
        pack.masks[own, length, window] = like.new_zeros(own, length).masked_fill_(
            masked, -torch.inf
        )
    return pack.masks[own, length, window]
