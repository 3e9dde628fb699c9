"""The plain path: stock transformers on one sequence at a time, with all of its logits."""

from dataclasses import dataclass, replace
from typing import Self

from torch import Tensor
from torch.nn import functional as F

from tunesmith.models.forward.base import Forward
from tunesmith.ops.outputs import TopK, top_k_of
from tunesmith.ops.pack import Pack


class PlainForward(Forward):
    """The model's own forward pass. It cannot keep sequences apart, so a pack holds one."""

    name = "plain"

    def _outputs(self, pack: Pack) -> "PlainOutputs":
        (segment,) = pack.segments
        output = self.model(input_ids=pack.ids[None], use_cache=False)
        balance = getattr(output, "aux_loss", None)
        return PlainOutputs(
            output.logits[0, pack.target_rows].float(),
            pack.labels,
            0.0 if balance is None else self.router_weight * segment.trained * balance,
        )


@dataclass(frozen=True, slots=True)
class PlainOutputs:
    """Outputs as the logits themselves. These are the formulas that the fused losses must match."""

    logits: Tensor  # [targets, vocabulary]
    labels: Tensor  # [targets]
    balance: Tensor | float

    def cross_entropy(self, weights: Tensor | None = None) -> Tensor:
        losses = -self.logprobs()
        return (losses if weights is None else losses * weights.detach()).sum()

    def logprobs(self) -> Tensor:
        return -F.cross_entropy(self.logits, self.labels, reduction="none")

    def kl(self, other: Self | TopK, symmetric: bool = False) -> Tensor:
        if isinstance(other, TopK):
            return other.kl_to(top_k_of(self.logits, other.ids, other.vocabulary)).sum()
        return kl_of(self.logits.log_softmax(-1), other.logits.log_softmax(-1), symmetric).sum()

    def tempered(self, temperature: float) -> Self:
        return replace(self, logits=self.logits / temperature)

    def top_k(self, k: int | Tensor, vocabulary: int) -> TopK:
        return top_k_of(self.logits.detach(), k, vocabulary)

    def scores(self) -> tuple[Tensor, Tensor]:
        return self.logprobs().detach(), self.logits.argmax(-1)

    def router_loss(self) -> Tensor | float:
        return self.balance


def kl_of(log_p: Tensor, log_q: Tensor, symmetric: bool) -> Tensor:
    """KL(q || p) over the last dimension, plus KL(p || q) if `symmetric`. `q` is a constant."""
    log_q = log_q.detach()
    weights = log_q.exp() - log_p.exp() if symmetric else log_q.exp()
    return (weights * (log_q - log_p)).sum(-1)
