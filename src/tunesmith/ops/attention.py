"""Causal attention over a Pack, in which each sequence sees its own tokens and no others."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise, starmap
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional as F

from tunesmith.ops.device import send, traits_of
from tunesmith.ops.indices import Tree
from tunesmith.ops.pack import Pack

HOST_BLOCK, DEVICE_BLOCK = 64, 256  # queries that attend together, on a CPU and elsewhere
MOST_KEYS = 1024  # that a block is scored against at once; more would outgrow a CPU's cache
_HIDDEN = -1e30  # a score. It is finite, since all of a query's keys in one run may be hidden.
_LOG2_E = math.log2(math.e)


@dataclass(frozen=True, slots=True)
class AttentionSpec:
    """One layer's attention settings: scale, sliding window, soft-capping and sinks."""

    scale: float
    window: int | None = None  # a query sees this many keys, its own included
    softcap: float | None = None
    sinks: Tensor | None = None  # [heads] one more logit in each softmax, with no value

    @property
    def is_plain(self) -> bool:
        """Whether it has neither soft-capping nor sinks, which some kernels lack."""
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
    # Not `index_copy_`, which on MPS visits the whole cache in all but the latest torch.
    keys[own[:, 0]], values[own[:, 0]] = key.to(keys.dtype), value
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
    """Causal attention over a pack on any device, in blocks. No scores are kept.

    `query` and the result are [tokens, heads, head_dim]. `key` and `value` are [tokens, kv_heads,
    head_dim]. Off the CPU, the blocks have the same few shapes whatever the sequences' lengths.
    """
    query, key = query.to(value.dtype), key.to(value.dtype)  # autocast leaves RoPE's output in fp32
    if traits_of(query.device).is_host and _suits_sdpa(key, value, pack, spec):
        return _by_sequence(query, key, value, pack, spec.scale)
    if (name := ("blocks", spec.window)) not in pack.masks:
        pack.masks[name] = list(_blocks(pack, len(key), spec.window or len(key)))
    output: Tensor = _InBlocks.apply(query, key, value, spec.sinks, pack.masks[name], spec)
    return output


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
        if spec.is_plain:  # `enable_gqa` could fall back to the kernel that keeps the scores
            k, v = _repeat_kv(k, q), _repeat_kv(v, q)
            output = F.scaled_dot_product_attention(q, k, v, mask, scale=spec.scale)
        else:
            output = eager_attention(q, k, v, mask, spec)
        outputs.append(output[0].transpose(0, 1))
    whole = causal(query, key, value, pack, spec)
    replaced = torch.cat([rows[-own:] for rows, own in blocks])
    return whole.index_copy(0, replaced, torch.cat(outputs).to(whole.dtype))


def eager_attention(q: Tensor, k: Tensor, v: Tensor, mask: Tensor, spec: AttentionSpec) -> Tensor:
    """Eager attention on [batch, heads, tokens, head_dim], with an additive `mask`."""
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


def _suits_sdpa(key: Tensor, value: Tensor, pack: Pack, spec: AttentionSpec) -> bool:
    """Whether torch's CPU kernel is faster than blocks are: on long sequences that need no mask."""
    is_long = MOST_KEYS < pack.spans.most_keys <= (spec.window or math.inf)
    shares_little = len(key) == len(pack.ids) > 0.8 * len(pack.spans.key_rows)
    return spec.is_plain and key.shape == value.shape and is_long and shares_little


def _by_sequence(query: Tensor, key: Tensor, value: Tensor, pack: Pack, scale: float) -> Tensor:
    """`is_causal` wants a query for each key, so a shared prefix is computed for each sequence.

    With `enable_gqa`, the backward pass would have work for only one thread for each KV head.
    """
    spans, outputs = pack.spans, []
    repeated = (x.index_select(0, spans.key_rows) for x in (query, key, value))
    for parts in zip(*(x.split(spans.key_starts.diff().tolist()) for x in repeated), strict=True):
        q, k, v = (x.unflatten(1, (key.shape[1], -1)).permute(1, 2, 0, 3) for x in parts)
        k, v = k.expand_as(q), v.expand_as(q)  # [kv_heads, group, tokens, head_dim]
        output = F.scaled_dot_product_attention(q, k, v, is_causal=True, scale=scale)
        outputs.append(output.flatten(0, 1).transpose(0, 1))
    return torch.cat(outputs).index_select(0, spans.query_rows)


class _Block(NamedTuple):
    """Queries that attend together. A run of keys is given by its start and its end."""

    rows: slice
    seen: list[list[int]]  # the runs of keys that any of them may see
    masked: list[list[int]]  # the parts of those that not all of them see
    tree: Tree
    window: int

    def key_slices(self) -> Iterator[slice]:
        for first, end in self.seen:
            yield from (slice(n, min(n + MOST_KEYS, end)) for n in range(first, end, MOST_KEYS))

    def hide(self, scores: Tensor, keys: slice) -> Tensor:
        """Mask `scores` [kv_heads, queries * group, keys] in place."""
        by_query = scores.view(len(scores), self.rows.stop - self.rows.start, -1, scores.shape[2])
        for first, end in self.masked:
            if (first := max(first, keys.start)) < (end := min(end, keys.stop)):
                sees = self.tree.sees((self.rows, None, None), slice(first, end), self.window)
                part = by_query[..., first - keys.start : end - keys.start]
                part.add_(torch.where(sees, 0.0, _HIDDEN))
        return scores


def _blocks(pack: Pack, keys: int, window: int) -> Iterator[_Block]:
    """A CPU gains by skipping every key that it can, and other devices by fewer launches."""
    tree, step = Tree.of(pack.on_host.spans, keys), DEVICE_BLOCK
    starts = list(range(0, len(pack.ids), step))
    if traits_of(pack.ids.device).is_host:
        sequences, step = pairwise(pack.spans.query_starts.tolist()), 1
        starts = [start for first, end in sequences for start in range(first, end, HOST_BLOCK)]
    blocks = list(starmap(slice, pairwise([*starts, len(pack.ids)])))
    sent = Tree(*send(tree, pack.ids.device))
    for rows, (seen, whole) in zip(blocks, tree.seen_by(blocks, step, window), strict=True):
        runs = ((_runs_of(flags) * step).tolist() for flags in (seen, seen & ~whole))
        yield _Block(rows, next(runs), next(runs), sent, window)


def _runs_of(flags: NDArray[np.bool_]) -> NDArray[np.intp]:
    """The start and the end of each run of true values, as [runs, 2]."""
    return np.flatnonzero(np.diff(flags, prepend=False, append=False)).reshape(-1, 2)


class _InBlocks(torch.autograd.Function):
    """FlashAttention's algorithm (Dao et al., 2022) in fp32. A sink starts each softmax's sum.

    The heads that share their keys are rows of one matmul. Scores are logarithms to base 2: on a
    CPU `exp2` is 4 times as fast as `exp`, and 18 times where some are hidden.
    """

    @staticmethod
    def forward(
        ctx: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        sinks: Tensor | None,
        blocks: list[_Block],
        spec: AttentionSpec,
    ) -> Tensor:
        tokens, heads, _ = query.shape
        output = value.new_empty(tokens, heads, value.shape[2])
        log_totals = query.new_full((tokens, heads, 1), _HIDDEN, dtype=torch.float32)
        if sinks is not None:
            log_totals.copy_(sinks.float()[:, None] * _LOG2_E)
        k, v = key.transpose(0, 1), value.transpose(0, 1)
        with torch.autocast(query.device.type, enabled=False):
            for block in blocks:
                q, top = (_grouped(x[block.rows], len(k)) for x in (query, log_totals))
                total, weighted = torch.ones_like(top), None
                for keys in block.key_slices():
                    scores = block.hide(_scores(q, k[:, keys].float(), spec), keys)
                    before, top = top, torch.maximum(top, scores.amax(-1, keepdim=True))
                    weights, decay = scores.sub_(top).exp2_(), (before - top).exp2_()
                    total = weights.sum(-1, keepdim=True).addcmul_(total, decay)
                    part = weights.bmm(v[:, keys].float())
                    weighted = part if weighted is None else part.addcmul_(weighted, decay)
                assert weighted is not None  # a query sees its own key
                _store(output[block.rows], weighted.div_(total))
                _store(log_totals[block.rows], total.log2_().add_(top))
        ctx.save_for_backward(query, key, value, sinks, output, log_totals)
        ctx.blocks, ctx.spec = blocks, spec
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, sinks, output, log_totals = ctx.saved_tensors
        spec, k, v = ctx.spec, key.transpose(0, 1), value.transpose(0, 1)
        grad_query = query.new_empty(query.shape)
        grad_k, grad_v = (x.new_zeros(x.shape, dtype=torch.float32) for x in (k, v))
        with torch.autocast(query.device.type, enabled=False):
            for block in ctx.blocks:
                by_query = (query, grad, output, log_totals)
                q, g, out, log_total = (_grouped(x[block.rows], len(k)) for x in by_query)
                mean, grad_q = (g * out).sum(-1, keepdim=True), q.new_zeros(q.shape)
                for keys in block.key_slices():
                    seen = k[:, keys].float()
                    scores, grad_scores = _scores(q, seen, spec), g.bmm(v[:, keys].float().mT)
                    grad_scores.sub_(mean)
                    if spec.softcap is not None:
                        grad_scores.mul_(1 - (scores / (spec.softcap * _LOG2_E)).square_())
                    weights = block.hide(scores, keys).sub_(log_total).exp2_()
                    grad_q.add_(grad_scores.mul_(weights).bmm(seen), alpha=spec.scale)
                    grad_k[:, keys].add_(grad_scores.mT.bmm(q), alpha=spec.scale)
                    grad_v[:, keys].add_(weights.mT.bmm(g))
                _store(grad_query[block.rows], grad_q)
        grad_sinks = None
        if ctx.needs_input_grad[3]:
            grad_sinks = sinks_gradient(sinks, log_totals[..., 0] / _LOG2_E, output, grad)
        return grad_query, grad_k.transpose(0, 1), grad_v.transpose(0, 1), grad_sinks, None, None


def sinks_gradient(sinks: Tensor, logsumexp: Tensor, output: Tensor, grad: Tensor) -> Tensor:
    """The gradient of `sinks`, given each softmax's `logsumexp` [tokens, heads], sink included."""
    return -((sinks - logsumexp).exp() * (grad * output).sum(-1, dtype=torch.float32)).sum(0)


def _scores(q: Tensor, k: Tensor, spec: AttentionSpec) -> Tensor:
    if spec.softcap is None:
        return (q * (spec.scale * _LOG2_E)).bmm(k.mT)
    return (q * (spec.scale / spec.softcap)).bmm(k.mT).tanh_().mul_(spec.softcap * _LOG2_E)


def _grouped(x: Tensor, kv_heads: int) -> Tensor:
    """[tokens, heads, width] as [kv_heads, tokens * group, width], in fp32."""
    return torch.unflatten(x, 1, (kv_heads, -1)).transpose(0, 1).flatten(1, 2).float()


def _store(place: Tensor, grouped: Tensor) -> None:
    """Undo `_grouped`, into `place`."""
    by_token = torch.unflatten(grouped, 1, (len(place), -1)).transpose(0, 1)
    place.view(by_token.shape).copy_(by_token)
