"""Fused losses: from hidden states to a loss, without ever holding the logits of a whole pack.

The logits are made a chunk of rows at a time, and each chunk's gradient while they are at hand.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor
from torch.nn import functional as F

from tunesmith.hardware.matmul import Matmul
from tunesmith.ops.widening import multiply

# Logits in one chunk. A CPU is at full speed with fewer rows than a GPU needs.
CHUNK_LOGITS = {"cpu": 2**24, "mps": 2**25, "cuda": 2**27}

# From a chunk's rows and logits to their loss and, if the flag asks for it, the logits' gradient.
_ChunkLoss = Callable[[slice, Tensor, bool], tuple[Tensor, Tensor | None]]


@dataclass(frozen=True, slots=True)
class Head:
    """A language-model head: `softcap * tanh(scale * (hidden @ weight.T + bias) / softcap)`."""

    weight: Tensor  # [vocabulary, width]
    bias: Tensor | None = None
    scale: float = 1.0
    softcap: float | None = None
    matmul: Matmul = F.linear
    dtype: torch.dtype = torch.float32  # of the matmul

    def logits(self, hidden: Tensor) -> Tensor:
        """The fp32 logits [rows, vocabulary] of a few rows, outside autograd."""
        bias = None if self.bias is None else self.bias.to(self.dtype)
        with torch.autocast(hidden.device.type, enabled=False):
            logits = multiply(self.matmul, hidden.to(self.dtype), self.weight, bias).float()
        if self.scale != 1:
            logits.mul_(self.scale)
        if self.softcap is not None:
            logits.div_(self.softcap).tanh_().mul_(self.softcap)
        return logits

    @property
    def chunk_rows(self) -> int:
        """The number of rows whose logits are made at once."""
        return max(1, CHUNK_LOGITS[self.weight.device.type] // len(self.weight))


class Targets(NamedTuple):
    """What the rows of a hidden state should predict. A shared prefix gives one row several."""

    rows: Tensor  # [targets] ascending
    labels: Tensor  # [targets]

    def compacted(self, hidden: Tensor) -> tuple[Tensor, Self]:
        """Only those rows of `hidden` that have a target, and the targets renumbered to match."""
        kept, rows = self.rows.unique(return_inverse=True)
        return hidden.index_select(0, kept), self._replace(rows=rows)

    def by_chunk(self, rows: int, size: int) -> dict[int, slice]:
        """The stretch of targets in each chunk of `size` rows, by the chunk's first row."""
        starts = range(0, rows + size, size)
        bounds = torch.searchsorted(self.rows, torch.tensor(starts, device=self.rows.device))
        return dict(zip(starts, (slice(*pair) for pair in pairwise(bounds.tolist())), strict=False))


def cross_entropy(
    hidden: Tensor, head: Head, targets: Targets, weights: Tensor | None = None
) -> Tensor:
    """The sum of the targets' cross-entropies in fp32, each times its weight if those are given.

    `hidden` is [tokens, width], and `weights` [targets]. No gradient flows into the weights.
    """
    if weights is not None:
        counts = weights != 0  # the others need no logits
        targets = Targets(targets.rows[counts], targets.labels[counts])
        weights = weights.detach()[counts].float()
    hidden, targets = targets.compacted(hidden)
    return _fused(hidden, head, head.chunk_rows, _cross_entropy(hidden, head, targets, weights))


def logprobs(hidden: Tensor, head: Head, targets: Targets) -> Tensor:
    """Each target's log-probability. The backward pass makes the logits a second time."""
    hidden, targets = targets.compacted(hidden)
    found: Tensor = _LogProbs.apply(hidden, head.weight, head.bias, head, targets)
    return found


@torch.no_grad()
def target_scores(hidden: Tensor, head: Head, targets: Targets) -> tuple[Tensor, Tensor]:
    """Each target's log-probability, and the likeliest token in its place."""
    hidden, targets = targets.compacted(hidden)
    found = [(hidden.new_empty(0, dtype=torch.float32), targets.labels[:0])]
    for start, span in targets.by_chunk(len(hidden), head.chunk_rows).items():
        logits = head.logits(hidden[start : start + head.chunk_rows])
        rows, labels = targets.rows[span] - start, targets.labels[span]
        found.append((logits[rows, labels] - logits.logsumexp(-1)[rows], logits.argmax(-1)[rows]))
    chances, likeliest = zip(*found, strict=True)
    return torch.cat(chances), torch.cat(likeliest)


def kl_divergence(
    hidden: Tensor, head: Head, reference: Tensor, reference_head: Head, symmetric: bool
) -> Tensor:
    """KL(reference || model), summed over the rows. `symmetric` adds KL(model || reference)."""

    def chunk_loss(rows: slice, logits: Tensor, _: bool) -> tuple[Tensor, Tensor]:
        log_q = reference_head.logits(reference[rows]).log_softmax(-1)
        log_p = logits.log_softmax(-1)
        ratio = log_p - log_q
        p, q = log_p.exp_(), log_q.exp_()
        forward = -torch.linalg.vecdot(q, ratio)
        if not symmetric:
            return forward.sum(), p.sub_(q)
        reverse = torch.linalg.vecdot(p, ratio)
        return (reverse + forward).sum(), ratio.sub_(reverse[:, None] - 1).mul_(p).sub_(q)

    return _fused(hidden, head, max(1, head.chunk_rows // 3), chunk_loss)  # it holds more tensors


def _cross_entropy(
    hidden: Tensor, head: Head, targets: Targets, weights: Tensor | None
) -> _ChunkLoss:
    if weights is None:
        weights = torch.ones_like(targets.labels, dtype=torch.float32)
    row_weights = weights.new_zeros(len(hidden)).index_add_(0, targets.rows, weights)
    spans = targets.by_chunk(len(hidden), head.chunk_rows)

    def chunk_loss(rows: slice, logits: Tensor, wants_grad: bool) -> tuple[Tensor, Tensor | None]:
        span, log_probs = spans[rows.start], logits.log_softmax(-1)
        picks = (targets.rows[span] - rows.start, targets.labels[span])
        loss = -(log_probs[picks] * weights[span]).sum()
        if not wants_grad:
            return loss, None
        grad = log_probs.exp_().mul_(row_weights[rows, None])
        return loss, grad.index_put_(picks, -weights[span], accumulate=True)

    return chunk_loss


def _fused(hidden: Tensor, head: Head, size: int, chunk_loss: _ChunkLoss) -> Tensor:
    if not torch.is_grad_enabled():  # a Function is told what requires grad, even here
        return _in_chunks(hidden, head, size, chunk_loss, (False, False, False))[0]
    loss: Tensor = _FusedLoss.apply(hidden, head.weight, head.bias, head, size, chunk_loss)
    return loss


def _in_chunks(
    hidden: Tensor, head: Head, size: int, chunk_loss: _ChunkLoss, wanted: Sequence[bool]
) -> tuple[Tensor, list[Tensor | None]]:
    """The summed loss, and the `wanted` gradients of `hidden`, the weight and the bias.

    The gradients still lack the factor `head.scale`.
    """
    grad_hidden, grad_weight, grad_bias = grads = [
        torch.zeros_like(x, dtype=torch.float32) if x is not None and is_wanted else None
        for x, is_wanted in zip((hidden, head.weight, head.bias), wanted, strict=False)
    ]
    hidden, total = hidden.to(head.dtype), hidden.new_zeros((), dtype=torch.float32)

    def add(rows: slice) -> None:  # a function, so that one chunk's logits go before the next come
        logits = head.logits(hidden[rows])
        loss, grad = chunk_loss(rows, logits, any(wanted))
        total.add_(loss)
        if grad is None:
            return
        if head.softcap is not None:
            grad.mul_(logits.div_(head.softcap).square_().neg_().add_(1))
        if grad_bias is not None:
            grad_bias.add_(grad.sum(0))
        grad = grad.to(head.dtype)
        if grad_hidden is not None:
            grad_hidden[rows] = multiply(head.matmul, grad, head.weight.T)
        if grad_weight is not None:
            grad_weight.add_(head.matmul(grad.T, hidden[rows].T, None))

    with torch.autocast(hidden.device.type, enabled=False):
        for rows in _slices(len(hidden), size):
            add(rows)
    return total, grads


def _slices(count: int, size: int) -> Iterator[slice]:
    return (slice(start, start + size) for start in range(0, count, size))


class _FusedLoss(torch.autograd.Function):
    """A summed loss whose gradients are made in the forward pass; `backward` only scales them."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        head: Head,
        size: int,
        chunk_loss: _ChunkLoss,
    ) -> Tensor:
        total, ctx.grads = _in_chunks(hidden, head, size, chunk_loss, ctx.needs_input_grad[:3])
        ctx.scale = head.scale
        return total

    @staticmethod
    def backward(ctx: Any, grad_loss: Tensor) -> tuple[Tensor | None, ...]:
        grads = _scaled(ctx.grads, grad_loss * ctx.scale)
        del ctx.grads  # scaled in place, so they serve once
        return *grads, None, None, None


class _LogProbs(torch.autograd.Function):
    """Log-probabilities. The gradient of any function of them is a weighted cross-entropy's."""

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, head: Head, targets: Targets
    ) -> Tensor:
        ctx.save_for_backward(hidden, weight, bias)
        ctx.head, ctx.targets = head, targets
        return target_scores(hidden, head, targets)[0]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        hidden, weight, bias = ctx.saved_tensors
        head = replace(ctx.head, weight=weight, bias=bias)
        chunk_loss = _cross_entropy(hidden, head, ctx.targets, -grad)
        _, grads = _in_chunks(hidden, head, head.chunk_rows, chunk_loss, ctx.needs_input_grad[:3])
        return *_scaled(grads, head.scale), None, None


def _scaled(grads: list[Tensor | None], factor: Tensor | float) -> list[Tensor | None]:
    return [None if grad is None else grad.mul_(factor) for grad in grads]
