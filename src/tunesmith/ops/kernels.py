"""The operations that a back end may have kernels for: each one's reference, and its trial.

A trial is a short run at a model's own sizes, on which a kernel is checked and timed.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from tunesmith.ops import rowwise
from tunesmith.ops.attention import (
    AttentionKernel,
    AttentionSpec,
    PagedKernel,
    Places,
    attend,
    attend_paged,
)
from tunesmith.ops.convolution import ConvolutionKernel, convolve
from tunesmith.ops.experts import ExpertsKernel, Groups, Projections, one_by_one
from tunesmith.ops.loss import CrossEntropyKernel, Shaping, chunk_cross_entropy
from tunesmith.ops.pack import Pack
from tunesmith.ops.quantized import DequantizeKernel, dequantize, from_fp8, from_mxfp4
from tunesmith.ops.recurrence import Pieces, Recurrence, delta_rule
from tunesmith.ops.rowwise import ACTIVATIONS, GateKernel, NormKernel, NormSpec, rms_norm, rope
from tunesmith.ops.sequence import TokenSequence

_WINDOW = 7
_LONGEST = 384  # tokens in a sequence, about as in a set of chats
_TRIAL_EXPERTS, _WIDEST_EXPERT = 4, 1024
_PIECES = (150, 1, 64, 23)  # of a recurrence, whose kernels work in chunks of 64 tokens
_MOST_LOGITS, _MOST_DRAWN = 2**25, 2**22


@dataclass(frozen=True, slots=True)
class Kernels:
    """An implementation of each operation. The defaults are the references, in plain torch."""

    attention: AttentionKernel = attend
    paged_attention: PagedKernel = attend_paged
    rms_norm: NormKernel = field(default_factory=NormKernel)
    rope: rowwise.RopeKernel = rowwise.rotate
    gate: GateKernel = field(default_factory=GateKernel)
    cross_entropy: CrossEntropyKernel = chunk_cross_entropy
    keep_mask: rowwise.MaskKernel = rowwise.keep_mask
    delta_rule: Recurrence = delta_rule
    convolution: ConvolutionKernel = convolve
    experts: ExpertsKernel = one_by_one
    dequantize: DequantizeKernel = dequantize
    names: Mapping[str, str] = field(default_factory=dict)  # of those that are not the reference

    def __str__(self) -> str:
        operations = defaultdict(list)
        for operation, name in self.names.items():
            operations[name].append(operation)
        phrases = [f"{name} kernels for {', '.join(each)}" for name, each in operations.items()]
        return "; ".join(phrases) or "no fused kernels"


REFERENCE = Kernels()


@dataclass(frozen=True, slots=True)
class Sizes:
    """A model's dimensions. A kernel is compiled for them, so it must be checked at them."""

    width: int
    inner: int  # of the MLP
    heads: int
    kv_heads: int
    key_dim: int
    value_dim: int
    vocabulary: int
    delta_rule: tuple[int, ...] = ()  # if it has one: key heads, heads, key_dim and value_dim
    experts: tuple[int, ...] = ()  # if it has any: their number, and the inner width of one
    has_softcap: bool = False  # in its attention
    has_sinks: bool = False
    convolution: int = 0  # the width of its mixers' convolution, if it has one

    @property
    def operations(self) -> list[str]:
        """The operations that such a model uses."""
        return [name for name in TRIALS if getattr(self, name, True)]


class TrialInputs:
    """Random inputs, with the same values on any device and in any dtype that holds `rounding`."""

    def __init__(
        self, tokens: int, rounding: torch.dtype, device: torch.device, dtype: torch.dtype
    ) -> None:
        """The trial's pack has about `tokens` tokens, and every way of sharing a prefix."""
        self._rounding, self._device, self._dtype = rounding, device, dtype
        self._generator = torch.Generator().manual_seed(0)
        length, rows = min(_LONGEST, tokens // 3), []
        shape = (tokens // (3 * length), 3, length)
        for a, b, c in np.random.default_rng(0).integers(0, 64, shape, np.int32):
            rows += [a, a[: length // 2], np.r_[a[: length // 2], b[3:]], np.r_[a[:2], c], b[::2]]
        trained = [np.arange(len(row)) % 3 == 2 for row in rows]
        self.pack = Pack.of(list(map(TokenSequence, rows, trained))).sent_to(device)
        self.tokens = len(self.pack.ids)

    def random(self, *shape: int, std: float = 1.0) -> Tensor:
        """Normal values. Past a few million they repeat, since drawing more would take seconds."""
        size = math.prod(shape)
        values = torch.randn(min(size, _MOST_DRAWN), generator=self._generator).mul_(std)
        values = values.to(self._rounding).to(self._device, self._dtype)
        return values.repeat(math.ceil(size / len(values)))[:size].view(shape)

    def leaves(self, *shapes: tuple[int, ...]) -> list[Tensor]:
        return [self.random(*shape).requires_grad_() for shape in shapes]


Trial = Callable[[Any], list[Tensor]]
"""Runs a kernel forwards and backwards, and returns all results and gradients."""


def _attention(sizes: Sizes, inputs: TrialInputs) -> Trial:
    heads = [(sizes.heads, sizes.key_dim), (sizes.kv_heads, sizes.key_dim)]
    heads += [(sizes.kv_heads, sizes.value_dim)]
    qkv = inputs.leaves(*((inputs.tokens, *shape) for shape in heads))
    grad = inputs.random(inputs.tokens, sizes.heads, sizes.value_dim)
    scale, softcap = 0.9 * sizes.key_dim**-0.5, 2.0 if sizes.has_softcap else None
    sinks = inputs.leaves((sizes.heads,)) if sizes.has_sinks else []
    specs = [AttentionSpec(scale, window, softcap, *sinks) for window in (None, _WINDOW)]
    return lambda kernel: [
        result
        for spec in specs
        for result in _with_gradients([kernel(*qkv, inputs.pack, spec)], qkv + sinks, [grad])
    ]


def _paged_attention(sizes: Sizes, inputs: TrialInputs) -> Trial:
    pack, stored = inputs.pack.on_host, (inputs.tokens + len(inputs.pack.segments), sizes.kv_heads)
    lineages, rows = pack.lineage.split(pack.lengths), len(pack.segments)
    table = torch.zeros(rows, max(pack.lengths) + 3, dtype=torch.int32)
    for lane, lineage in enumerate(lineages):
        table[lane, : len(lineage) + 1] = torch.tensor([*lineage.tolist(), inputs.tokens + lane])
    indices = (table, torch.arange(rows).flip(0), torch.tensor(pack.lengths).flip(0))
    table, lanes, positions = (x.to(inputs.pack.ids.device) for x in indices)
    places, dims = Places(table, lanes, positions, table.shape[1]), (sizes.key_dim, sizes.value_dim)
    new = [inputs.random(rows, sizes.heads, sizes.key_dim)]
    new += [inputs.random(rows, sizes.kv_heads, dim) for dim in dims]
    cached = [inputs.random(*stored, dim) for dim in dims]
    scale, sinks = 0.9 * sizes.key_dim**-0.5, inputs.random(sizes.heads)
    specs = [AttentionSpec(scale), AttentionSpec(scale, _WINDOW, softcap=2.0, sinks=sinks)]
    return lambda kernel: [*(kernel(*new, *cached, places, spec) for spec in specs), *cached]


def _rms_norm(sizes: Sizes, inputs: TrialInputs) -> Trial:
    shape = (inputs.tokens, sizes.width)
    x, residual, weight, head_weight = inputs.leaves(shape, shape, shape[1:], (sizes.key_dim,))
    (heads,) = inputs.leaves((inputs.tokens, sizes.kv_heads, sizes.key_dim))
    grads = [inputs.random(*like.shape) for like in (x, x, heads)]

    def run(kernel: Any) -> list[Tensor]:
        normed, total = rms_norm(kernel, x, residual, weight.detach(), NormSpec(0.1))
        by_head, _ = rms_norm(kernel, heads, None, head_weight, NormSpec(0.1, offset=1.0))
        return _with_gradients([normed, total, by_head], [x, heads, head_weight], grads)

    return run


def _rope(sizes: Sizes, inputs: TrialInputs) -> Trial:
    shapes = [(inputs.tokens, heads, sizes.key_dim) for heads in (sizes.heads, sizes.kv_heads)]
    query, key = inputs.leaves(*shapes)
    cos, sin = inputs.random(2, inputs.tokens, sizes.key_dim // 2).repeat(1, 1, 2)
    grads = [inputs.random(*shape) for shape in shapes]
    return lambda kernel: _with_gradients(rope(kernel, query, key, cos, sin), [query, key], grads)


def _gate(sizes: Sizes, inputs: TrialInputs) -> Trial:
    gate, up, grad = (inputs.random(inputs.tokens, sizes.inner, std=2) for _ in range(3))
    return lambda kernel: [
        result
        for name in ACTIVATIONS
        for result in (
            kernel.forward(gate, up, name),
            *kernel.backward(grad.clone(), gate, up, name),
        )
    ]


def _cross_entropy(sizes: Sizes, inputs: TrialInputs) -> Trial:
    targets, first = inputs.pack.targets, 1
    rows = min(len(targets.sources) - first, _MOST_LOGITS // sizes.vocabulary)
    products = inputs.random(rows, sizes.vocabulary, std=4)
    weights = inputs.random(len(targets.labels)).float().abs()
    return lambda kernel: [
        result
        for shaping in (Shaping(), Shaping(0.5, softcap=3.0))
        for result in kernel(products.clone(), shaping, targets, first, weights, True)
    ]


def _keep_mask(sizes: Sizes, inputs: TrialInputs) -> Trial:
    return lambda kernel: [kernel(0xFEDCBA9876543210, inputs.pack.positions, sizes.width, 0.3)]


def _delta_rule(sizes: Sizes, inputs: TrialInputs) -> Trial:
    key_heads, heads, key_dim, value_dim = sizes.delta_rule
    tokens, rows = sum(_PIECES), len(_PIECES)
    keys, values = (tokens, key_heads, key_dim), (tokens, heads, value_dim)
    *qkv, gate, beta, state = leaves = inputs.leaves(
        keys, keys, values, values[:2], values[:2], (rows, heads, key_dim, value_dim)
    )
    grads = [inputs.random(*values), inputs.random(*state.shape).float()]

    def run(kernel: Any) -> list[Tensor]:
        def mixed(pieces: Pieces) -> Any:
            given = (*qkv, -gate.float().sigmoid() / 4, beta.sigmoid())
            return kernel(*(x[: sum(pieces.lengths)] for x in given), pieces)

        with torch.no_grad():
            decoded = mixed(Pieces((1,) * rows, state.float()))
        fresh, _ = mixed(Pieces(_PIECES, keeps_states=False))
        return [
            *decoded,
            *_with_gradients([fresh], leaves[:-1], grads[:1]),
            *_with_gradients(mixed(Pieces(_PIECES, state.float())), leaves, grads),
        ]

    return run


def _convolution(sizes: Sizes, inputs: TrialInputs) -> Trial:
    key_heads, heads, key_dim, value_dim = sizes.delta_rule or (0, 1, 0, sizes.width)
    shape = (max(inputs.tokens, _PIECES[0]), 2 * key_heads * key_dim + heads * value_dim)
    x, weight, bias = leaves = inputs.leaves(shape, (shape[1], sizes.convolution), shape[1:])
    grad = inputs.random(*shape)
    kinds = [(None, True)] if sizes.delta_rule else [(bias, True), (None, False)]
    return lambda kernel: _with_gradients(
        [kernel(x, weight, *kind) for kind in kinds], leaves[: 1 + len(kinds)], [grad] * len(kinds)
    )


def _experts(sizes: Sizes, inputs: TrialInputs) -> Trial:
    """The second expert has no rows. The first pass is of few rows, as in decoding."""
    count, rank = _TRIAL_EXPERTS, 2
    outputs, width = min(sizes.experts[1], _WIDEST_EXPERT), sizes.width
    chosen = torch.tensor([0, 2, 2, 2, 2, 3]).repeat_interleave(inputs.tokens // 2 + 1)
    x, weight, bias, a, b = leaves = inputs.leaves(
        (len(chosen), width),
        (count, outputs, width),
        (count, outputs),
        (count, rank, width),
        (count, outputs, rank),
    )
    layers, grad = Projections(weight, bias, a, b, 0.75), inputs.random(len(chosen), outputs)

    def run(kernel: Any, rows: slice) -> list[Tensor]:
        groups = Groups(chosen[rows].contiguous().to(x.device), count)
        output = kernel(x[rows].contiguous(), layers, groups, F.linear)
        return _with_gradients([output], leaves, [grad[rows]])

    return lambda kernel: [*run(kernel, slice(None, None, 29)), *run(kernel, slice(None))]


def _dequantize(sizes: Sizes, inputs: TrialInputs) -> Trial:
    """Two matrices in each form. FP8's blocks do not divide them."""
    scales = inputs.random(2, 3, 2)
    codes = (torch.arange(2 * 40 * 48) * 37 % 251 % 127).byte().view(2, 40, 48).to(scales.device)
    exponents = codes[..., :3] % 4 + 125
    return lambda kernel: [
        from_fp8(scales.dtype, (16, 32), codes, scales, kernel),
        from_mxfp4(scales.dtype, (2 * codes).view(2, 40, 3, 16) + 1, exponents, kernel),
    ]


def _with_gradients(
    outputs: Sequence[Tensor], leaves: Sequence[Tensor], grads: Sequence[Tensor]
) -> list[Tensor]:
    return [*outputs, *torch.autograd.grad(outputs, leaves, grads)]


TRIALS: dict[str, Callable[[Sizes, TrialInputs], Trial]] = {
    "attention": _attention,
    "paged_attention": _paged_attention,
    "rms_norm": _rms_norm,
    "rope": _rope,
    "gate": _gate,
    "cross_entropy": _cross_entropy,
    "keep_mask": _keep_mask,
    "delta_rule": _delta_rule,
    "convolution": _convolution,
    "experts": _experts,
    "dequantize": _dequantize,
}
