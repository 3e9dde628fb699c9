"""Fused losses: from hidden states to a loss, without ever holding the logits of a whole pack.

The logits are made a chunk of rows at a time, and each chunk's gradient while they are at hand.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from tunesmith.ops.device import traits_of
from tunesmith.ops.indices import Targets
from tunesmith.ops.matmul import FusedMatmul, Matmul, Term, multiply, sum_of
from tunesmith.ops.outputs import TopK, top_k_of

# From a chunk's rows and the head's products, which it may overwrite, to their loss and, if the
# flag asks for it, the products' gradient.
_ChunkLoss = Callable[[slice, Tensor, bool], tuple[Tensor, Tensor | None]]


class Shaping(NamedTuple):
    """What a family does to its head's products: `softcap * tanh(scale * x / softcap)`."""

    scale: float = 1.0
    softcap: float | None = None

    def logits(self, products: Tensor) -> Tensor:
        """The fp32 logits, which may overwrite `products`."""
        logits = products.float()
        if self.scale != 1:
            logits.mul_(self.scale)
        if self.softcap is not None:
            logits.div_(self.softcap).tanh_().mul_(self.softcap)
        return logits

    def tempered(self, temperature: float) -> "Shaping":
        """The shaping whose logits are these, divided by `temperature`."""
        return Shaping(self.scale / temperature, self.softcap and self.softcap / temperature)

    def backward(self, grad: Tensor, logits: Tensor) -> Tensor:
        """The products' gradient, still without the factor `scale`. Overwrites both arguments."""
        if self.softcap is not None:
            grad.mul_(logits.div_(self.softcap).square_().neg_().add_(1))
        return grad


CrossEntropyKernel = Callable[
    [Tensor, Shaping, Targets, int, Tensor, bool], tuple[Tensor, Tensor | None]
]
"""An implementation of `chunk_cross_entropy`."""


def chunk_cross_entropy(
    products: Tensor,
    shaping: Shaping,
    targets: Targets,
    first: int,
    weights: Tensor,
    wants_grad: bool,
) -> tuple[Tensor, Tensor | None]:
    """Each target's loss and, if wanted, `Shaping.backward` of their weighted sum's gradient.

    `products` [rows, vocabulary] are those of the targets' rows from `first` on, and may be
    overwritten. `weights` are fp32, one for each of all the targets.
    """
    span, logits = targets.of_rows(first, len(products)), shaping.logits(products)
    picks, weights = (targets.rows[span] - first, targets.labels[span]), weights[span]
    log_probs = logits.log_softmax(-1)
    losses = -log_probs[picks]
    if not wants_grad:
        return losses, None
    row_weights = weights.new_zeros(len(products)).index_add_(0, picks[0], weights)
    grad = log_probs.exp_().mul_(row_weights[:, None]).index_put_(picks, -weights, accumulate=True)
    return losses, shaping.backward(grad, logits)


@dataclass(frozen=True, slots=True)
class Head:
    """A language-model head: the products `hidden @ weight.T + bias`, shaped into logits."""

    weight: Tensor  # [vocabulary, width]
    bias: Tensor | None = None
    shaping: Shaping = Shaping()  # noqa: RUF009
    matmul: Matmul = F.linear
    dtype: torch.dtype = torch.float32  # of the matmul
    kernel: CrossEntropyKernel = chunk_cross_entropy

    def products(self, hidden: Tensor) -> Tensor:
        """`hidden @ weight.T + bias` [rows, vocabulary], outside autograd."""
        bias = None if self.bias is None else self.bias.to(self.dtype)
        # A fused matmul rounds its operands itself, and can give fp32 for free. Logits in bf16,
        # whose steps are 0.125 at 20, left the held-out loss 0.2% higher.
        dtype = torch.float32 if isinstance(self.matmul, FusedMatmul) else self.dtype
        with torch.autocast(hidden.device.type, enabled=False):
            return multiply(self.matmul, hidden.to(dtype), self.weight, bias)

    def logits(self, hidden: Tensor) -> Tensor:
        """The fp32 logits [rows, vocabulary] of a few rows, outside autograd."""
        return self.shaping.logits(self.products(hidden))

    @property
    def chunk_rows(self) -> int:
        """The number of rows whose logits are made at once."""
        return max(1, traits_of(self.weight.device).chunk_logits // len(self.weight))


def cross_entropy(
    hidden: Tensor, head: Head, targets: Targets, weights: Tensor | None = None
) -> Tensor:
    """The sum of the targets' cross-entropies in fp32, each times its weight if those are given.

    `hidden` is [tokens, width], and `weights` [targets]. No gradient flows into the weights.
    """
    weights = None if weights is None else weights.detach().float()
    # A target of no weight needs no logits, but on a GPU finding those would make the host wait.
    if weights is not None and traits_of(weights.device).is_host:
        counts = weights != 0
        targets = Targets.of(targets.sources[targets.rows[counts]], targets.labels[counts])
        weights = weights[counts]
    hidden = hidden.index_select(0, targets.sources)
    return _fused(hidden, head, head.chunk_rows, _cross_entropy(head, targets, weights))


def logprobs(hidden: Tensor, head: Head, targets: Targets) -> Tensor:
    """Each target's log-probability. A head that trains makes its logits again going backward."""
    is_frozen = not any(x is not None and x.requires_grad for x in (head.weight, head.bias))
    found: Tensor
    if is_frozen and hidden.requires_grad and torch.is_grad_enabled():
        own_rows = hidden.index_select(0, targets.sources[targets.rows])
        found = _FrozenHeadLogProbs.apply(own_rows, head, targets.labels)
    else:
        hidden = hidden.index_select(0, targets.sources)
        found = _LogProbs.apply(hidden, head.weight, head.bias, head, targets)
    return found


@torch.no_grad()
def target_scores(hidden: Tensor, head: Head, targets: Targets) -> tuple[Tensor, Tensor]:
    """Each target's log-probability, and the likeliest token in its place."""
    return _scores(hidden.index_select(0, targets.sources), head, targets, wants_likeliest=True)


def _scores(
    hidden: Tensor, head: Head, targets: Targets, wants_likeliest: bool = False
) -> tuple[Tensor, Tensor]:
    losses, likeliest = [hidden.new_empty(0, dtype=torch.float32)], [targets.labels[:0]]
    weights = torch.ones_like(targets.labels, dtype=torch.float32)
    for chunk in _slices(len(hidden), head.chunk_rows):
        products = head.products(hidden[chunk])
        if wants_likeliest:  # shaping keeps the order
            rows = targets.rows[targets.of_rows(chunk.start, len(products))] - chunk.start
            likeliest.append(products.argmax(-1)[rows])
        losses.append(head.kernel(products, head.shaping, targets, chunk.start, weights, False)[0])
    return -torch.cat(losses), torch.cat(likeliest)


def kl_divergence(
    hidden: Tensor,
    head: Head,
    reference: Tensor,
    reference_head: Head,
    symmetric: bool,
    weights: Tensor | None = None,
) -> Tensor:
    """KL(reference || model), summed over the rows. `symmetric` adds KL(model || reference)."""

    def chunk_loss(rows: slice, products: Tensor, _: bool) -> tuple[Tensor, Tensor]:
        log_q = reference_head.logits(reference[rows]).log_softmax(-1)
        logits = head.shaping.logits(products)
        log_p = logits.log_softmax(-1)
        ratio = log_p - log_q
        p, q = log_p.exp_(), log_q.exp_()
        divergence = -torch.linalg.vecdot(q, ratio)
        if symmetric:
            reverse = torch.linalg.vecdot(p, ratio)
            divergence, p = divergence + reverse, ratio.sub_(reverse[:, None] - 1).mul_(p)
        return _summed(divergence, head.shaping.backward(p.sub_(q), logits), weights, rows)

    return _fused(hidden, head, max(1, head.chunk_rows // 3), chunk_loss)  # it holds more tensors


@torch.no_grad()
def top_k(hidden: Tensor, head: Head, k: int | Tensor, vocabulary: int) -> TopK:
    """`top_k_of` the rows' logits."""
    parts = [
        top_k_of(head.logits(hidden[rows]), k if isinstance(k, int) else k[rows], vocabulary)
        for rows in _slices(max(1, len(hidden)), max(1, head.chunk_rows // 3))
    ]
    ids, logprobs, _ = zip(*parts, strict=True)
    return TopK(torch.cat(ids), torch.cat(logprobs), vocabulary)


def kl_from_top_k(
    hidden: Tensor, head: Head, teacher: TopK, weights: Tensor | None = None
) -> Tensor:
    """KL(teacher || model), summed over the rows, with all tokens but the teacher's top as one."""

    def chunk_loss(rows: slice, products: Tensor, _: bool) -> tuple[Tensor, Tensor]:
        theirs = TopK(teacher.ids[rows], teacher.logprobs[rows], teacher.vocabulary)
        logits = head.shaping.logits(products)
        rest = logits.scatter(1, theirs.ids, -math.inf)
        rest[:, teacher.vocabulary :] = -math.inf
        tail = rest.logsumexp(-1, keepdim=True)
        logprobs = torch.cat([logits.gather(1, theirs.ids), tail], 1).log_softmax(-1)
        excess = logprobs.exp() - theirs.logprobs.exp()
        # The last bucket's gradient goes to its tokens in proportion to their probabilities.
        grad = rest.sub_(tail).exp_().mul_(excess[:, -1:]).scatter_(1, theirs.ids, excess[:, :-1])
        divergence = theirs.kl_to(theirs._replace(logprobs=logprobs))
        return _summed(divergence, head.shaping.backward(grad, logits), weights, rows)

    return _fused(hidden, head, max(1, head.chunk_rows // 3), chunk_loss)


def _summed(
    losses: Tensor, grad: Tensor, weights: Tensor | None, rows: slice
) -> tuple[Tensor, Tensor]:
    """A chunk's loss and gradient, with each row's times its weight if there are any."""
    if weights is None:
        return losses.sum(), grad
    return losses @ weights[rows], grad.mul_(weights[rows, None])


def _cross_entropy(head: Head, targets: Targets, weights: Tensor | None) -> _ChunkLoss:
    if weights is None:
        weights = torch.ones_like(targets.labels, dtype=torch.float32)
    weights = weights.contiguous()

    def chunk_loss(rows: slice, products: Tensor, wants_grad: bool) -> tuple[Tensor, Tensor | None]:
        losses, grad = head.kernel(products, head.shaping, targets, rows.start, weights, wants_grad)
        return losses @ weights[targets.of_rows(rows.start, len(products))], grad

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

    The gradients still lack the factor `head.shaping.scale`.
    """
    grad_hidden, grad_weight, grad_bias = grads = [
        torch.zeros_like(x, dtype=torch.float32) if x is not None and is_wanted else None
        for x, is_wanted in zip((hidden, head.weight, head.bias), wanted, strict=False)
    ]
    hidden, total = hidden.to(head.dtype), hidden.new_zeros((), dtype=torch.float32)
    is_fused = isinstance(head.matmul, FusedMatmul)  # then it adds to a total in any dtype

    def add(rows: slice) -> None:  # a function, so that one chunk's logits go before the next come
        loss, grad = chunk_loss(rows, head.products(hidden[rows]), any(wanted))
        total.add_(loss)
        if grad is None:
            return
        if grad_bias is not None:
            grad_bias.add_(grad.sum(0, dtype=torch.float32))
        grad = grad.to(head.dtype)
        if grad_hidden is not None:
            grad_hidden[rows] = multiply(head.matmul, grad, head.weight.T)
        if grad_weight is not None and (grad.dtype == grad_weight.dtype or is_fused):
            sum_of(head.matmul, [Term(grad.T, hidden[rows].T)], total=grad_weight)
        elif grad_weight is not None:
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
        ctx.scale = head.shaping.scale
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
        return _scores(hidden, head, targets)[0]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        hidden, weight, bias = ctx.saved_tensors
        head = replace(ctx.head, weight=weight, bias=bias)
        chunk_loss = _cross_entropy(head, ctx.targets, -grad)
        _, grads = _in_chunks(hidden, head, head.chunk_rows, chunk_loss, ctx.needs_input_grad[:3])
        return *_scaled(grads, head.shaping.scale), None, None


class _FrozenHeadLogProbs(torch.autograd.Function):
    """Log-probabilities of one label for each row of `hidden`, with the logits made only once.

    A row's gradient has the same direction whatever weight its log-probability is later given.
    """

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, head: Head, labels: Tensor) -> Tensor:
        targets, weights = Targets.one_each(labels), torch.ones_like(labels, dtype=torch.float32)
        losses = torch.empty_like(weights)

        def chunk_loss(rows: slice, products: Tensor, _: bool) -> tuple[Tensor, Tensor | None]:
            own, grad = head.kernel(products, head.shaping, targets, rows.start, weights, True)
            losses[rows] = own
            return own.sum(), grad

        _, grads = _in_chunks(hidden, head, head.chunk_rows, chunk_loss, (True, False, False))
        ctx.directions, ctx.scale = grads[0], head.shaping.scale
        return -losses

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return ctx.directions * (-ctx.scale * grad[:, None]), None, None


def _scaled(grads: list[Tensor | None], factor: Tensor | float) -> list[Tensor | None]:
    return [None if grad is None else grad.mul_(factor) for grad in grads]
