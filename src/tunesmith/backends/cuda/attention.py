"""Attention over a whole pack in one call, by the two variable-length kernels inside torch.

They are called as ATen operators, whose arguments are the same in every supported torch. The public
`varlen_attn` is absent in 2.9, and has no window or grouped heads in the next releases.
"""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from tunesmith.ops.attention import AttentionSpec, attend, sinks_gradient
from tunesmith.ops.indices import Spans
from tunesmith.ops.pack import Pack

LONG_PACK = 2**15  # keys. Past this one KV head fills a GPU, and flash's workspace is large.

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
        if spec.softcap is not None or not self.suits(value.device, value.dtype, *dims):
            return attend(query, key, value, pack, spec)
        query, key, spans = query.to(value.dtype), key.to(value.dtype), pack.spans
        if max(len(key), len(spans.key_rows)) > len(query):
            key, value = key.index_select(0, spans.key_rows), value.index_select(0, spans.key_rows)
        if spec.window is not None and spec.window >= spans.most_keys:
            spec = replace(spec, window=None)
        if spec.window is None or len(key) == len(query) or self._shifts_windows:
            return self._attend(query, key, value, spans, spec)
        # Give each key a query. A cached key gets any, since the result is not used.
        query = query.index_select(0, spans.key_rows.clamp(max=len(query) - 1))
        square = replace(spans, query_starts=spans.key_starts, most_queries=spans.most_keys)
        return self._attend(query, key, value, square, spec).index_select(0, spans.query_rows)

    @property
    def _shifts_windows(self) -> bool:
        """Whether it places a window rightly when there are more keys than queries.

        ROCm's flash attention does not, nor does the memory-efficient kernel's backward pass.
        """
        return self.is_flash and not torch.version.hip

    def _attend(
        self, query: Tensor, key: Tensor, value: Tensor, spans: Spans, spec: AttentionSpec
    ) -> Tensor:
        if not self.is_flash and (group := query.shape[1] // key.shape[1]) > 1:
            repeated = (x[:, :, None].expand(-1, -1, group, -1) for x in (key, value))
            key, value = (x.flatten(1, 2) for x in repeated)
        is_strided = self.is_flash and all(x.stride(-1) == 1 for x in (query, key, value))
        inputs = (x if is_strided else x.contiguous() for x in (query, key, value))
        kernel = (_Flash if self.is_flash else _Efficient)(spans, spec)
        output: Tensor = _Attention.apply(*inputs, spec.sinks, kernel)
        return output


class _Flash:
    """FlashAttention-2. A side with no limit is None, since ROCm takes -1 and 0 literally."""

    def __init__(self, spans: Spans, spec: AttentionSpec) -> None:
        self.spans, left = spans, None if spec.window is None else spec.window - 1
        self._options = {"scale": spec.scale, "window_size_left": left}
        self._arguments = (*_lengths(spans), 0.0, True)  # no dropout, and causal

    def forward(self, *qkv: Tensor) -> Any:
        return _aten._flash_attention_forward(*qkv, *self._arguments, False, **self._options)[:4]

    def backward(self, grad: Tensor, *saved: Tensor) -> Any:
        """Its workspace has gradients for each query head, so a long pack goes by KV heads."""
        query, key, value, output, logsumexp, *state = saved
        if len(key) <= LONG_PACK:
            return self._backward(grad, *saved)
        grads, heads = [torch.empty_like(x) for x in (query, key, value)], key.shape[1]
        by_head = (x.chunk(heads, -2) for x in (logsumexp, grad, query, key, value, output, *grads))
        for sums, *own in zip(*by_head, strict=True):
            torch._foreach_copy_(own[5:], self._backward(*own[:5], sums.contiguous(), *state))
        return grads

    def _backward(self, grad: Tensor, *saved: Tensor) -> Any:
        *tensors, seed, offset = saved
        arguments = (grad, *tensors, *self._arguments, seed, offset)
        return _aten._flash_attention_backward(*arguments, **self._options)


class _Efficient:
    """The memory-efficient kernel. torch's own backward formula for it forgets the window."""

    def __init__(self, spans: Spans, spec: AttentionSpec) -> None:
        self.spans = spans
        self._options = {"scale": spec.scale, "window_size": spec.window}
        self._options["custom_mask_type"] = _CAUSAL_FROM_BOTTOM_RIGHT

    def forward(self, *qkv: Tensor) -> Any:
        arguments = (*(x[None] for x in qkv), None, *_lengths(self.spans), 0.0)
        results = _aten._efficient_attention_forward(
            *arguments, compute_log_sumexp=True, **self._options
        )
        return results[0][0], *results[1:4]

    def backward(self, grad: Tensor, *saved: Tensor) -> Any:
        *tensors, logsumexp, seed, offset = saved
        *inputs, output = (x[None] for x in (grad.contiguous(), *tensors))
        arguments = (*inputs, None, output, *_lengths(self.spans), logsumexp, 0.0, seed, offset)
        grads = _aten._efficient_attention_backward(
            *arguments, bias_requires_grad=False, **self._options
        )
        return [x[0] for x in grads[:3]]


class _Attention(torch.autograd.Function):
    """Either kernel, with sinks.

    A sink only adds to a softmax's sum, so it scales the kernel's output. The backward kernel
    rebuilds the probabilities from the log of that sum, and is exact if given it with the sink's.
    """

    @staticmethod
    def forward(
        ctx: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        sinks: Tensor | None,
        kernel: _Flash | _Efficient,
    ) -> Any:
        output, logsumexp, *state = kernel.forward(query, key, value)
        if sinks is not None:
            shares = (_by_token(logsumexp, kernel.spans, len(query)) - sinks).sigmoid()
            output.mul_(shares[..., None])
            logsumexp = torch.logaddexp(logsumexp, sinks.float()[:, None])
        ctx.save_for_backward(sinks, query, key, value, output, logsumexp, *state)
        ctx.kernel = kernel
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        sinks, *saved = ctx.saved_tensors
        grad_sinks, (output, logsumexp) = None, saved[3:5]
        if ctx.needs_input_grad[3]:
            logsumexp = _by_token(logsumexp, ctx.kernel.spans, len(grad))
            grad_sinks = sinks_gradient(sinks, logsumexp, output, grad)
        return *ctx.kernel.backward(grad, *saved), grad_sinks, None


def _by_token(logsumexp: Tensor, spans: Spans, tokens: int) -> Tensor:
    """[heads, tokens], or [sequences, heads, most queries or more], as [tokens, heads]."""
    if logsumexp.ndim == 2:
        return logsumexp.T
    rows = torch.arange(tokens, dtype=torch.int32, device=logsumexp.device)
    sequences = torch.bucketize(rows, spans.query_starts, right=True) - 1
    return logsumexp[sequences, :, rows - spans.query_starts[sequences]]


def _lengths(spans: Spans) -> tuple[Tensor, Tensor, int, int]:
    return spans.query_starts, spans.key_starts, spans.most_queries, spans.most_keys
