"""Outputs: what every forward pass returns for one pack, and all that an objective sees of it."""

from typing import Protocol, Self

from torch import Tensor


class Outputs(Protocol):
    """A model's predictions at a pack's targets. A [targets] tensor is in `pack.labels`' order."""

    def cross_entropy(self, weights: Tensor | None = None) -> Tensor:
        """The targets' summed cross-entropy, each times its constant weight in `weights`."""

    def logprobs(self) -> Tensor:
        """Each target's log-probability, as [targets], with a gradient."""

    def kl(self, other: Self, symmetric: bool = False) -> Tensor:
        """KL(other || self), summed over the targets that `other` was asked for.

        `other` comes from the same pack, and gets no gradient. `symmetric` adds KL(self || other).
        """

    def scores(self) -> tuple[Tensor, Tensor]:
        """Each target's log-probability and the likeliest token in its place, with no gradient."""

    def router_loss(self) -> Tensor | float:
        """A mixture of experts' load-balancing loss: each sequence's, once for each target."""
