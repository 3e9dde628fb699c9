"""Attention over a whole pack in one call, by the two variable-length kernels inside torch.

They are called as ATen operators, whose arguments are the same in every supported torch. The public
`varlen_attn` is absent in 2.9, and has no window or grouped heads in the next releases.
"""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from tunesmith.ops.attention import AttentionSpec, attend
from tunesmith.ops.indices import Spans
from tunesmith.ops.pack import Pack

_aten = torch.ops.aten
_CAUSAL_FROM_BOTTOM_RIGHT = 2  # the last query sees the last key, as it does in flash attention


@dataclass(frozen=True, slots=True)
class Varlen:
    """An `AttentionKernel`. Layers that it does not suit go to the reference."""

    is_flash: bool  # FlashAttention-2, or else the memory-efficient kernel of xFormers

    def suits(self, device: torch.device, dtype: torch.dtype, key_dim: int, value_dim: int) -> bool:
        """Whether the kernel takes heads of these sizes."""
        if key_dim % 8 or value_dim % 8:
            return False
        is_ampere = torch.cuda.get_device_capability(device) >= (8, 0)
        if not self.is_flash:
            return is_ampere or dtype != torch.bfloat16
        is_built = torch.backends.cuda.is_flash_attention_available()  # not on Windows
        return is_built and is_ampere and dtype != torch.float32 and key_dim == value_dim <= 256

    def __call__(
        self, query: Tensor, key: Tensor, value: Tensor, pack: Pack, spec: AttentionSpec
    ) -> Tensor:
        dims = (key.shape[2], value.shape[2])
        if not (spec.is_plain and self.suits(value.device, value.dtype, *dims)):
            return attend(query, key, value, pack, spec)
        query, key, spans = query.to(value.dtype), key.to(value.dtype), pack.spans
        if len(spans.key_rows) > len(query):
            key, value = key.index_select(0, spans.key_rows), value.index_select(0, spans.key_rows)
        if self.is_flash:
            return _flash(query, key, value, spans, spec)
        if spec.window is None or spec.window >= spans.most_keys:
            return _efficient(query, key, value, spans, replace(spec, window=None))
        if len(key) == len(query):
            return _efficient(query, key, value, spans, spec)
        # The backward kernel misplaces a window unless each key has a query, so repeat the queries.
        square = replace(spans, query_starts=spans.key_starts, most_queries=spans.most_keys)
        output = _efficient(query.index_select(0, spans.key_rows), key, value, square, spec)
        return output.index_select(0, spans.query_rows)


def _flash(query: Tensor, key: Tensor, value: Tensor, spans: Spans, spec: AttentionSpec) -> Tensor:
    output: Tensor = _aten._flash_attention_forward(
        *(x if x.stride(-1) == 1 else x.contiguous() for x in (query, key, value)),
        *_lengths(spans),
        dropout_p=0.0,
        is_causal=True,
        return_debug_mask=False,
        scale=spec.scale,
        window_size_left=-1 if spec.window is None else spec.window - 1,
        window_size_right=0,
    )[0]
    return output


def _efficient(
    query: Tensor, key: Tensor, value: Tensor, spans: Spans, spec: AttentionSpec
) -> Tensor:
    if (group := query.shape[1] // key.shape[1]) > 1:
        key, value = (x[:, :, None].expand(-1, -1, group, -1).flatten(1, 2) for x in (key, value))
    batch = (x.contiguous()[None] for x in (query, key, value))
    output: Tensor = _Efficient.apply(*batch, spans, spec)
    return output.squeeze(0)


class _Efficient(torch.autograd.Function):
    """torch's own backward formula for this kernel forgets the sliding window."""

    @staticmethod
    def forward(
        ctx: Any, query: Tensor, key: Tensor, value: Tensor, spans: Spans, spec: AttentionSpec
    ) -> Tensor:
        ctx.lengths = _lengths(spans)
        ctx.options = {"custom_mask_type": _CAUSAL_FROM_BOTTOM_RIGHT, "scale": spec.scale}
        ctx.options["window_size"] = spec.window
        results: tuple[Tensor, ...] = _aten._efficient_attention_forward(
            query, key, value, None, *ctx.lengths, 0.0, compute_log_sumexp=True, **ctx.options
        )
        output, logsumexp, seed, offset = results[:4]
        ctx.save_for_backward(query, key, value, output, logsumexp, seed, offset)
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, output, logsumexp, seed, offset = ctx.saved_tensors
        tensors = (grad.contiguous(), query, key, value, None, output)
        inputs = (*tensors, *ctx.lengths, logsumexp, 0.0, seed, offset)
        grads = _aten._efficient_attention_backward(
            *inputs, bias_requires_grad=False, **ctx.options
        )
        return *grads[:3], None, None


def _lengths(spans: Spans) -> tuple[Tensor, Tensor, int, int]:
    return spans.query_starts, spans.key_starts, spans.most_queries, spans.most_keys
