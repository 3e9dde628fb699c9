"""Cross-entropy and its gradient for one chunk of logits."""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

from tunesmith.ops.indices import Targets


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
        """The products' gradient, but for the factor `scale`. It overwrites both arguments."""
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
    """The weighted sum of a chunk's losses and, if wanted, its gradient as `Shaping.backward` is.

    `products` [rows, vocabulary] are those of the targets' rows from `first` on, and may be
    overwritten. `weights` are fp32, one for each of all the targets.
    """
    span, logits = targets.of_rows(first, len(products)), shaping.logits(products)
    picks, weights = (targets.rows[span] - first, targets.labels[span]), weights[span]
    log_probs = logits.log_softmax(-1)
    loss = -(log_probs[picks] * weights).sum()
    if not wants_grad:
        return loss, None
    row_weights = weights.new_zeros(len(products)).index_add_(0, picks[0], weights)
    grad = log_probs.exp_().mul_(row_weights[:, None]).index_put_(picks, -weights, accumulate=True)
    return loss, shaping.backward(grad, logits)
