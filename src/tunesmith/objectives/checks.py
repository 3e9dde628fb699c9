"""Checks on a loss that the user wrote, since a wrong one would often train without an error."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from tunesmith.errors import ConfigError
from tunesmith.models.forward.plain import PlainOutputs
from tunesmith.objectives.base import Loss, LossFunction
from tunesmith.ops.outputs import Outputs
from tunesmith.ops.pack import Pack

_MOCK_VOCABULARY = 64
_SUMS = (
    "Return a sum over the pack, as `tunesmith.Loss(losses.sum())`. tunesmith divides it by the "
    "whole step's count, which `normalizer(batch)` gives."
)


@dataclass(slots=True)
class LossChecker:
    """Calls the user's loss, and raises unless its result is a sum with a gradient."""

    title: str  # of the objective
    reserved: frozenset[str]  # the step's own figures, which no metric may replace
    _has_checked_sums: bool = False

    def __call__(self, function: LossFunction, outputs: Outputs, pack: Pack) -> Loss:
        loss = self._checked(function(outputs, pack))
        if not len(pack.labels):  # a filler, for which even a sound loss may divide 0 by 0
            return Loss(loss.total.nan_to_num())
        if not loss.total.requires_grad:
            raise ConfigError(
                f"The loss of {self.title} has no gradient.",
                "Compute it from `outputs.logprobs()` or `outputs.cross_entropy()`, with no "
                "`detach()`, `item()` or `torch.no_grad()` on the way.",
            )
        if not self._has_checked_sums:
            self._check_sums(function, pack)
            self._has_checked_sums = True
        return loss

    def _checked(self, result: object) -> Loss:
        """The result as a Loss of scalar tensors. A bare tensor is a loss with no metrics."""
        loss = Loss(result) if isinstance(result, Tensor) else result
        if not (isinstance(loss, Loss) and isinstance(loss.total, Tensor)):
            kind = type(getattr(loss, "total", loss)).__name__
            raise ConfigError(f"The loss of {self.title} is a {kind}, not a tensor.", _SUMS)
        device, metrics = loss.total.device, {}
        for name, value in loss.metrics.items():
            is_taken = name in self.reserved or name.startswith("eval_")
            metrics[f"logged/{name}" if is_taken else name] = torch.as_tensor(value, device=device)
        for what, value in _named_values(Loss(loss.total, metrics)).items():
            if value.ndim:
                shape = list(value.shape)
                raise ConfigError(f"{what} of {self.title} has the shape {shape}.", _SUMS)
        return Loss(loss.total, metrics)

    def _check_sums(self, function: LossFunction, pack: Pack) -> None:
        """Raise unless the loss and its metrics double when the pack's sequences are doubled."""
        try:
            once, again, twice = (self._on_mock_outputs(function, pack, n) for n in (1, 1, 2))
        except Exception:  # the loss has just run on real outputs, and need not take mock ones
            return
        for what, value in once.items():
            is_repeatable = again.get(what) == value  # a random loss proves nothing
            doubled = twice.get(what, 2 * value)
            if is_repeatable and not math.isclose(doubled, 2 * value, rel_tol=0.01, abs_tol=1e-3):
                raise ConfigError(
                    f"{what} of {self.title} is not a sum: it went from {value:.4g} to "
                    f"{doubled:.4g} when every sequence was given twice. With a mean, the result "
                    "would depend on how a step is divided into packs.",
                    _SUMS,
                )

    def _on_mock_outputs(self, function: LossFunction, pack: Pack, copies: int) -> dict[str, float]:
        """The loss and its metrics on copies of a pack, with logits that follow from the labels."""
        mock = Pack.of(pack.sequences * copies).to(pack.labels.device)
        labels = mock.labels % _MOCK_VOCABULARY
        tokens = torch.arange(_MOCK_VOCABULARY, device=labels.device)
        logits = torch.outer(labels + 1.0, tokens + 1.0).sin()
        loss = self._checked(function(PlainOutputs(logits, labels, 0.0), mock))
        return {what: value.item() for what, value in _named_values(loss).items()}


def _named_values(loss: Loss) -> dict[str, Tensor]:
    metrics = {f"The metric {name!r}": value for name, value in loss.metrics.items()}
    return {"The loss": loss.total, **metrics}
