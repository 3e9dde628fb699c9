"""Choosing the best step by the held-out set, and stopping once it is long past."""

from dataclasses import dataclass
from typing import Any, Self

from tunesmith.evaluation.loss import Spans, compare, merged
from tunesmith.runs.metrics import Figures

FEWEST_SPANS = 10  # fewer held-out rows cannot show that a later step is worse
_SCORES = ("eval_exact_match", "eval_preference_accuracy", "eval_reward")


@dataclass(frozen=True, slots=True)
class Measured:
    """The evaluation of one step."""

    step: int
    figures: Figures
    spans: Spans

    @classmethod
    def from_json(cls, values: dict[str, Any]) -> Self:
        return cls(values["step"], values["figures"], merged([values["spans"]]))

    def beats(self, other: "Measured") -> bool:
        """Whether it has a higher accuracy or reward, or one as high and a lower loss."""
        return self._rank > other._rank

    def is_proved_better(self, last: "Measured") -> bool:
        """Whether a paired test shows that it beats `last`, which chance alone would often do.

        A classifier's loss rises as it grows surer of its few mistakes, while its accuracy holds.
        So where answers can be exactly right, and some are, the loss is not asked.
        """
        if len(self.spans) < FEWEST_SPANS or not self.beats(last):
            return False
        if self._rank[0] or "eval_loss" not in self.figures:
            return bool((gain := compare(last.spans, self.spans, by_score=True)) and gain.is_higher)
        return bool((rise := compare(self.spans, last.spans)) and rise.is_higher)

    @property
    def _rank(self) -> tuple[float, float]:
        score = next((self.figures[name] for name in _SCORES if name in self.figures), 0)
        return score, -self.figures.get("eval_loss", 0)
