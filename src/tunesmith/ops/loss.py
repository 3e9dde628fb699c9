"""Cross-entropy from hidden states, without ever holding the logits of a whole pack."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from tunesmith.hardware.matmul import Matmul
from tunesmith.ops.pack import Pack
from tunesmith.ops.widening import multiply

# Logits in one chunk. A CPU is at full speed with fewer rows than a GPU needs.
CHUNK_LOGITS = {"cpu": 2**24, "mps": 2**25, "cuda": 2**27}


@dataclass(frozen=True, slots=True)
class Head:
    """Logits are `softcap * tanh(scale * (hidden @ weight.T + bias) / softcap)`."""

    weight: Tensor  # [vocabulary, width]
    bias: Tensor | None = None
    scale: float = 1.0
    softcap: float | None = None


def summed_loss(
    hidden: Tensor, head: Head, pack: Pack, matmul: Matmul, dtype: torch.dtype
) -> Tensor:
    """The sum of the losses of the pack's targets, in fp32. `hidden` is [tokens, width]."""
    rows, slots = pack.target_rows.unique(return_inverse=True)
    hidden = hidden.index_select(0, rows)
    bias = head.bias
    with torch.autocast(hidden.device.type, enabled=False):
        if not torch.is_grad_enabled():  # a Function is told what requires grad, even here
            hidden, weight = hidden.detach(), head.weight.detach()
            bias = None if bias is None else bias.detach()
        else:
            weight = head.weight
        loss: Tensor = _ChunkedLoss.apply(
            hidden, weight, bias, slots, pack.labels, head, matmul, dtype
        )
    return loss


def summed_divergence(
    hidden: Tensor, reference: Tensor, head: Head, matmul: Matmul, dtype: torch.dtype
) -> Tensor:
    """Kullback-Leibler's between each row's prediction and `reference`'s, in both directions.

    From the reference alone it would hardly mind a new favourite token. The head is frozen.
    """
    with torch.autocast(hidden.device.type, enabled=False):
        divergence: Tensor = _Divergence.apply(hidden, reference, head, matmul, dtype)
    return divergence


@torch.no_grad()
def target_scores(
    hidden: Tensor, head: Head, pack: Pack, matmul: Matmul, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    """Each target's log-probability, and the likeliest token in its place."""
    rows, slots = pack.target_rows.unique(return_inverse=True)
    hidden, bias = hidden.index_select(0, rows).to(dtype), head.bias
    found = [(hidden.new_empty(0, dtype=torch.float32), rows[:0])]
    with torch.autocast(hidden.device.type, enabled=False):
        for chunk, picks in _chunks(hidden, head.weight, slots, pack.labels):
            logits = _logits(hidden[chunk], head.weight, bias, head, matmul)
            found.append(picked(logits, *picks))
    log_probs, likeliest = zip(*found, strict=True)
    return torch.cat(log_probs), torch.cat(likeliest)


def logits_of(hidden: Tensor, head: Head, matmul: Matmul, dtype: torch.dtype) -> Tensor:
    """In fp32, for a few rows."""
    with torch.autocast(hidden.device.type, enabled=False):
        return _logits(hidden.to(dtype), head.weight, head.bias, head, matmul)


def picked(logits: Tensor, rows: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    return logits[rows, labels] - logits.logsumexp(-1)[rows], logits.argmax(-1)[rows]


def _chunks(
    hidden: Tensor, weight: Tensor, slots: Tensor, labels: Tensor
) -> Iterator[tuple[slice, tuple[Tensor, Tensor]]]:
    """Some rows, and the row among them and the label of each of their targets."""
    size = max(1, CHUNK_LOGITS[hidden.device.type] // len(weight))
    starts = range(0, len(hidden) + size, size)
    bounds = torch.searchsorted(slots, torch.tensor(starts, device=slots.device)).tolist()
    for start, (first, end) in zip(starts, pairwise(bounds), strict=False):
        yield slice(start, start + size), (slots[first:end] - start, labels[first:end])


def _logits(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, head: Head, matmul: Matmul
) -> Tensor:
    logits = multiply(
        matmul, hidden, weight, bias if bias is None else bias.to(hidden.dtype)
    ).float()
    if head.scale != 1:
        logits.mul_(head.scale)
    if head.softcap is not None:
        logits.div_(head.softcap).tanh_().mul_(head.softcap)
    return logits


class _ChunkedLoss(torch.autograd.Function):
    """Makes each chunk's gradient while its logits are at hand; `backward` only scales them."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,  # [rows, width]
        weight: Tensor,
        bias: Tensor | None,
        slots: Tensor,  # [targets] the row of each label, ascending
        labels: Tensor,
        head: Head,
        matmul: Matmul,
        dtype: torch.dtype,
    ) -> Tensor:
        grad_hidden, grad_weight, grad_bias = grads = [
            torch.zeros_like(x, dtype=torch.float32) if x is not None and wanted else None
            for x, wanted in zip((hidden, weight, bias), ctx.needs_input_grad, strict=False)
        ]
        hidden = hidden.to(dtype)
        counts = torch.bincount(slots, minlength=len(hidden))
        total = hidden.new_zeros((), dtype=torch.float32)

        for chunk, picks in _chunks(hidden, weight, slots, labels):
            logits = log_probs = grad = total  # let go of the last chunk's before making more
            logits = _logits(hidden[chunk], weight, bias, head, matmul)
            log_probs = logits.log_softmax(-1)
            total -= log_probs[picks].sum()
            if not any(ctx.needs_input_grad):
                continue

            grad = log_probs.exp_().mul_(counts[chunk, None])
            grad.index_put_(picks, grad.new_full((), -1.0), accumulate=True)
            if head.softcap is not None:
                grad.mul_(logits.div_(head.softcap).square_().neg_().add_(1))
            if grad_bias is not None:
                grad_bias += grad.sum(0)
            grad = grad.to(dtype)
            if grad_hidden is not None:
                grad_hidden[chunk] = multiply(matmul, grad, weight.T)
            if grad_weight is not None:
                grad_weight += matmul(grad.T, hidden[chunk].T, None)

        ctx.grads, ctx.scale = grads, head.scale
        return total

    @staticmethod
    def backward(ctx: Any, grad_loss: Tensor) -> tuple[Tensor | None, ...]:
        factor = grad_loss * ctx.scale
        grads = [None if grad is None else grad.mul_(factor) for grad in ctx.grads]
        del ctx.grads  # scaled in place, so they serve once
        return *grads, None, None, None, None, None


class _Divergence(torch.autograd.Function):
    """As `_ChunkedLoss`, in smaller chunks, since it has two sets of logits."""

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, reference: Tensor, head: Head, matmul: Matmul, dtype: torch.dtype
    ) -> Tensor:
        size = max(1, CHUNK_LOGITS[hidden.device.type] // len(head.weight) // 3)
        total, grads = hidden.new_zeros((), dtype=torch.float32), []
        for ours, theirs in zip(hidden.split(size), reference.split(size), strict=True):
            wanted = logits_of(theirs, head, matmul, dtype).log_softmax(-1)
            logits = logits_of(ours, head, matmul, dtype)
            log_probs = logits.log_softmax(-1)
            ratio = log_probs - wanted
            p, q = log_probs.exp_(), wanted.exp_()
            reverse = torch.linalg.vecdot(p, ratio)
            total += (reverse - torch.linalg.vecdot(q, ratio)).sum()
            grad = ratio.sub_(reverse[:, None] - 1).mul_(p).sub_(q)
            if head.softcap is not None:
                grad.mul_(logits.div_(head.softcap).square_().neg_().add_(1))
            grads.append(multiply(matmul, grad.to(dtype), head.weight.T))
        ctx.grad = torch.cat(grads).float().mul_(head.scale)
        return total

    @staticmethod
    def backward(ctx: Any, grad_total: Tensor) -> tuple[Tensor | None, ...]:
        return ctx.grad * grad_total, None, None, None, None
