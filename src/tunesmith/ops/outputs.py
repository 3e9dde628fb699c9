"""Outputs: what every forward pass returns for one pack, and all that an objective sees of it."""

import math
from typing import NamedTuple, Protocol, Self

import torch
from torch import Tensor

_IMPOSSIBLE = -1e4  # as a log-probability. With -inf, the divergence would be NaN.


class TopK(NamedTuple):
    """A model's predictions in brief: the log-probabilities of k tokens, and of all the rest."""

    ids: Tensor  # [targets, k]
    logprobs: Tensor  # [targets, k + 1]
    vocabulary: int  # rows of the head past this are spare, and are left out of the softmax

    def kl_to(self, student: "TopK") -> Tensor:
        """KL(self || student) for each target. Both must have the same `ids`."""
        return (self.logprobs.exp() * (self.logprobs - student.logprobs)).sum(-1)

    def certain_of(self, token: int, targets: Tensor) -> "TopK":
        """A copy that gives all the probability to `token` where the mask `targets` is true."""
        ids = self.ids.clone()
        ids[targets & (ids != token).all(-1), -1] = token
        certain = self.logprobs.new_full(self.logprobs.shape, _IMPOSSIBLE)
        certain[:, :-1].masked_fill_(ids == token, 0)
        return TopK(ids, certain.where(targets[:, None], self.logprobs), self.vocabulary)


def top_k_of(logits: Tensor, k: int | Tensor, vocabulary: int) -> TopK:
    """The `k` likeliest tokens of each row of `logits`, or the tokens that `k` [rows, k] names."""
    logits = logits[:, :vocabulary]
    ids = logits.topk(k).indices if isinstance(k, int) else k
    rest = logits.scatter(1, ids, -math.inf).logsumexp(-1, keepdim=True)
    return TopK(ids, torch.cat([logits.gather(1, ids), rest], 1).log_softmax(-1), vocabulary)


class Outputs(Protocol):
    """A model's predictions at a pack's targets. A [targets] tensor is in `pack.labels`' order."""

    def cross_entropy(self, weights: Tensor | None = None) -> Tensor:
        """The targets' summed cross-entropy, each times its constant weight in `weights`."""

    def logprobs(self) -> Tensor:
        """Each target's log-probability, as [targets], with a gradient."""

    def kl(self, other: Self | TopK, symmetric: bool = False) -> Tensor:
        """KL(other || self), summed over the targets.

        `other` comes from the same pack, and gets no gradient. `symmetric` adds KL(self || other).
        """

    def tempered(self, temperature: float) -> Self:
        """The same predictions, with the logits divided by `temperature`."""

    def top_k(self, k: int | Tensor, vocabulary: int) -> TopK:
        """The targets' predictions as `top_k_of` gives them, with no gradient."""

    def scores(self) -> tuple[Tensor, Tensor]:
        """Each target's log-probability and the likeliest token in its place, with no gradient."""

    def router_loss(self) -> Tensor | float:
        """A mixture of experts' load-balancing loss: each sequence's, once for each target."""
